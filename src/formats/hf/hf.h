/* Hugging Face model folders, as save_pretrained writes them: weights in one file or in shards with an index, beside
 * config.json or adapter_config.json. */
#ifndef OST_FORMATS_HF_H
#define OST_FORMATS_HF_H

#include "formats/format.h"

extern const ost_format ost_format_hf;

/* The name of the weights file or index that from_pretrained would take from a folder's entries, or NULL. */
const char *ost_hf_weights_file(const ost_value *entries);
/* optimum-neuron writes the same small files around a folder of shards, which is a format of its own. */
bool ost_hf_has_neuron_shards(const ost_value *entries);
/* The subfolder in which it keeps an adapter's config and shards, or NULL. */
OST_FALLIBLE ost_hf_find_neuron_adapter(ost_arena *arena, const char *folder, const ost_value *entries,
                                        const char **path, optstate_error *error);
/* Fills model/ from that file of the folder, and restores a tie that only config.json records. */
OST_FALLIBLE ost_hf_read_weights(ost_state *state, const char *folder, const char *file, optstate_error *error);
/* The tensors of one file of the folder, by their keys. */
OST_FALLIBLE ost_hf_read_file(ost_state *state, const char *folder, const char *file, ost_value **weights,
                              optstate_error *error);
/* Fails if the folder has the weights that were read from `file` in another form too, and those are not the same. */
OST_FALLIBLE ost_hf_check_other_forms(ost_state *state, const ost_input *input, const char *file,
                                      optstate_error *error);
OST_FALLIBLE ost_hf_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                          optstate_error *error);
/* The same for the Trainer's writer, which keeps the rest of the state itself. The weights keep their names: the stock
 * Trainer resumes by load_state_dict, and passes over those that the live model lacks. */
OST_FALLIBLE ost_hf_write_model(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                optstate_error *error);

#define OST_HF_ADAPTER_CONFIG "adapter_config.json"
#define OST_HF_ADAPTER_FILE "adapter_model.safetensors"

/* PEFT saves the adapter called "default" at the top of a folder, and each other in a subfolder of its name. */
typedef struct ost_hf_adapter {
    const char *name;
    const char *subfolder; /* NULL at the top */
    const char *path;      /* of its folder */
    const char *file;      /* the name of its weights' file; NULL if there is none */
    ost_value *config;
} ost_hf_adapter;

typedef struct ost_hf_adapters {
    ost_hf_adapter *items; /* the one at the top first, then by name */
    size_t count;
} ost_hf_adapters;

OST_FALLIBLE ost_hf_list_adapters(ost_arena *arena, const char *folder, const ost_value *entries,
                                  ost_hf_adapters *adapters, optstate_error *error);
/* The first becomes model/, and each other trainer/framework/adapters/NAME. */
OST_FALLIBLE ost_hf_read_adapters(ost_state *state, const ost_hf_adapters *adapters, optstate_error *error);

OST_FALLIBLE ost_hf_has_file(ost_arena *arena, const char *folder, const char *file, bool *exists,
                             optstate_error *error);
/* A JSON object in the folder. `config` is NULL if there is no such file. */
OST_FALLIBLE ost_hf_read_config(ost_arena *arena, const char *folder, const char *file, ost_value **config,
                                optstate_error *error);
/* Copies the file or folder `name` from `folder` to the same place in the output. */
OST_FALLIBLE ost_hf_copy_entry(ost_output *output, const char *folder, const char *name, optstate_error *error);

/* save_pretrained leaves out an output layer that is tied to the embedding. */
typedef struct ost_hf_tie {
    const char *head; /* the name that was left out, or NULL where the config and the names do not prove one */
    const char *embedding;
    bool is_unnamed; /* the config ties an output layer that is absent, and its name is not known */
} ost_hf_tie;

bool ost_hf_ties_embeddings(const ost_value *config);
/* `weights` maps names to tensors. The one called `ignored`, which may be NULL, is taken to be absent. */
ost_hf_tie ost_hf_find_tie(const ost_value *config, const ost_value *weights, const char *ignored);

#endif

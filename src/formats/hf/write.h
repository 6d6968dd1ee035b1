/* The parts of the Hugging Face writer. */
#ifndef OST_FORMATS_HF_WRITE_H
#define OST_FORMATS_HF_WRITE_H

#include "formats/hf/hf.h"

/* The folder that describes the model: the source's, or that of --assets. */
typedef struct ost_hf_model_folder {
    const char *path; /* NULL if there is none */
    ost_value *entries;
    ost_value *config;        /* config.json, or NULL */
    bool is_config_new;       /* `config` is not the folder's own */
    ost_hf_adapters adapters; /* none for a whole model */
    bool is_given;            /* by --assets, so its weights are another run's */
    const char *assets;       /* where the tokenizer is, if not in `path` */
    bool is_adapter_new;      /* the adapter's config is the state's, and in no file */
} ost_hf_model_folder;

OST_FALLIBLE ost_hf_find_model_folder(ost_state *state, const char *assets, ost_hf_model_folder *folder,
                                      optstate_error *error);
/* Takes the state's `hf_adapter_config` where the folder has no adapter. */
OST_FALLIBLE ost_hf_choose_adapter(ost_state *state, ost_hf_model_folder *folder, optstate_error *error);
/* Takes the config of --hf-config in place of the folder's, and the state's own where there is none. */
OST_FALLIBLE ost_hf_choose_config(ost_state *state, ost_hf_model_folder *folder, optstate_error *error);
/* Replaces the map `weights`, whose entries came from the model's keys `origins`, with what save_pretrained writes.
 * With `keeps_names` it only leaves out tied ones. */
OST_FALLIBLE ost_hf_settle_names(ost_state *state, const ost_value *config, bool keeps_names, ost_value *const *origins,
                                 ost_value **weights, optstate_error *error);
/* Adds its configs, tokenizer and model code. A `dtype` other than OPTSTATE_DTYPE_NONE goes into config.json. */
OST_FALLIBLE ost_hf_carry_files(ost_state *state, const ost_hf_model_folder *folder, optstate_dtype dtype,
                                ost_output *output, optstate_error *error);
/* A list with the tensors of each adapter's file. `trained` has those keys of `weights` that training changes. */
OST_FALLIBLE ost_hf_pick_adapters(ost_state *state, const ost_hf_model_folder *folder, const ost_value *weights,
                                  const ost_value *trained, ost_value **files, optstate_error *error);
/* The same list for a state that has been through ost_edit_for_export, with nothing written. It is NULL if `folder`
 * gets no adapter. */
OST_FALLIBLE ost_hf_export_adapters(ost_state *state, const char *assets, ost_hf_model_folder *folder,
                                    ost_value **files, optstate_error *error);
bool ost_hf_has_tokenizer(const ost_value *entries);
OST_FALLIBLE ost_hf_add_json(ost_output *output, const char *name, const ost_value *value, ost_output_file **file,
                             optstate_error *error);

#endif

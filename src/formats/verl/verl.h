/* The FSDP checkpoints of verl. A run's folder has steps, a step has roles such as actor/ and critic/, and a role has
 * three torch.save files for each rank. The supervised trainer's step is itself a role.
 *
 * The actor has the usual names, and any other role the same ones below its own: critic/model/... */
#ifndef OST_FORMATS_VERL_H
#define OST_FORMATS_VERL_H

#include "formats/format.h"
#include "training/training.h"

#define OST_VERL_TRACKER "latest_checkpointed_iteration.txt"
#define OST_VERL_STEP "global_step_"
#define OST_VERL_ACTOR "actor"
#define OST_VERL_FSDP_CONFIG "fsdp_config.json"
#define OST_VERL_LORA_META "lora_train_meta.json"
#define OST_VERL_HF_FOLDER "huggingface"
#define OST_VERL_DATA "data.pt"
#define OST_VERL_RANK_DATA "data_#.pt"

/* Below a role's root. It has the keys of verl's own config (strategy, use_orig_params, fsdp_size, param_dtype), and:
 *
 *   ranks         of the save
 *   wraps_layers  false where the whole model is one unit of FSDP1, and None for a wrapping of the run's own
 *   dtensor       the dialect of its pickles (codecs/torch_dtensor.h)
 *   rng           by rank
 *   lora          lora_train_meta.json
 *   lora_only     where the frozen weights are absent: the optimizer's `count` of parameters, and the others' `indices`
 *
 * That of the first role also has:
 *
 *   folder        what was opened: "role", "step" with roles in it, "run" of such steps, or "supervised run"
 *   data          data.pt; rank_data has data_RANK.pt by rank */
#define OST_VERL_FACTS OST_TRAINER "/framework/verl"

typedef enum ost_verl_file {
    OST_VERL_MODEL,
    OST_VERL_OPTIM,
    OST_VERL_EXTRA,
    OST_VERL_FILE_KINDS
} ost_verl_file;

/* folder.c */

/* NULL when memory runs out. */
const char *ost_verl_file_name(ost_arena *arena, ost_verl_file kind, int ranks, int rank);
bool ost_verl_parse_name(const char *name, ost_verl_file *kind, int *ranks, int *rank);
bool ost_verl_has_rank_files(const ost_value *entries);
/* A map from the name of each subfolder that is a role to its entries. */
OST_FALLIBLE ost_verl_list_roles(ost_arena *arena, const char *folder, const ost_value *entries, ost_value **roles,
                                 optstate_error *error);
/* -1 if the run has no tracker file. */
OST_FALLIBLE ost_verl_read_tracker(ost_arena *arena, const char *run, int *step, optstate_error *error);
/* By the name of the folder or of the one above it; -1 if neither is a step's. `run` gets the folder that holds that.
 */
OST_FALLIBLE ost_verl_step_of(ost_arena *arena, const char *folder, int *step, const char **run, optstate_error *error);
/* The name of a second step among the entries of a run, or NULL. */
const char *ost_verl_second_step(const ost_value *entries);
OST_FALLIBLE ost_verl_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error);
OST_FALLIBLE ost_verl_find_cut(ost_arena *scratch, const ost_saved_folder *folder, ost_cut *cut, optstate_error *error);

/* units.c: what each index of the optimizer stands for. */

typedef enum ost_verl_wrapping {
    OST_VERL_EACH_PARAMETER, /* FSDP2, and FSDP1 with use_orig_params */
    OST_VERL_EACH_LAYER,     /* verl's default, in which each trained leaf of LoRA is a unit too */
    OST_VERL_WHOLE_MODEL,
} ost_verl_wrapping;

/* A list of maps, from a map of the parameters in module order. NULL when memory runs out. */
ost_value *ost_verl_units(ost_arena *arena, const ost_value *parameters, ost_verl_wrapping wrapping);
/* Of all members of a unit, or -1 if that overflows. */
int64_t ost_verl_unit_elems(const ost_value *unit);
/* With use_orig_params, FSDP1 aligns each parameter in the flat one to 16 bytes of the dtype that it computes in. */
#define OST_VERL_ALIGNMENT(is_fp32) ((is_fp32) ? 4 : 8)
/* Where each member of such units lies, by its name. NULL when memory runs out. No unit may overflow. */
ost_value *ost_verl_places(ost_arena *arena, const ost_value *units, int64_t alignment, int shards);
/* How many of a member's elements fall to that one of the `shards`, if positive, and which is the first. */
int64_t ost_verl_place_share(const ost_value *place, int shard, int64_t *begin);
/* As verl tells what save_lora_only keeps. */
bool ost_verl_is_adapter(const char *name);
size_t ost_verl_count_adapters(const ost_value *weights);

/* adapter.c: the adapter_config.json that a role's weights and lora_train_meta.json, which may be NULL, determine. */
OST_FALLIBLE ost_verl_adapter_config(ost_arena *arena, const ost_value *weights, const ost_value *meta,
                                     ost_value **config, optstate_error *error);

OST_FALLIBLE ost_verl_read(ost_state *state, const ost_input *input, optstate_error *error);
OST_FALLIBLE ost_verl_prepare(ost_state *state, const optstate_convert_options *options, optstate_error *error);
OST_FALLIBLE ost_verl_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                            optstate_error *error);

#endif

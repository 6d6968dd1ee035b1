/* What the steps of reading a DeepSpeed checkpoint share.
 *
 * Each tensor-parallel rank's files are read into a *part*, which has all pipeline stages and all experts under local
 * shapes. The parts are then joined into the state's tree.
 */
#ifndef OST_DEEPSPEED_READER_H
#define OST_DEEPSPEED_READER_H

#include "base/text.h"
#include "codecs/torch_file.h"
#include "config/config.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/deepspeed/read/files.h"
#include "state/transfer.h"

#define OST_DSR_VERSION(major, minor, patch) ((major)*1000000 + (minor)*1000 + (patch))

typedef struct ost_dsr_reader {
    ost_state *state;
    ost_arena *arena;
    const ost_input *input;
    ost_gatherer gatherer;
    ost_dsr_files files;
    int tp;
    int pp;
    ost_torch_file *models; /* data rank 0's model files, at stage * tp + tensor-parallel rank */
    const ost_value *top;   /* the root of the first */
    bool is_pipeline;
    int version;              /* 0 where none is recorded */
    ost_config config;        /* its `engine` is NULL if the files have none */
    ost_value *framework;     /* trainer/framework */
    ost_value *trained;       /* the names in any stage's param_shapes, as a map's keys */
    ost_value *buffers;       /* those in any stage's buffer_names; NULL if the files have none */
    const ost_value *wrapper; /* the state dict of the first rank's optimizer wrapper, or NULL */
    const char *wrapper_path;
    double first_step;   /* the count in that file; negative if it has none */
    uint64_t files_hash; /* of the optimizer files' sizes and times */
} ost_dsr_reader;

/* The maps are keyed by name. */
typedef struct ost_dsr_part {
    int tp_rank;
    ost_value *module;
    ost_value *placeholders;  /* stage 3's stand-ins in `module` that nothing has replaced yet; None once it has */
    ost_value *aliases;       /* to the first name */
    ost_value *moments;       /* to the map that goes under optimizer/state */
    ost_value *groups;        /* a list of maps */
    ost_value *stage_params;  /* see OST_DS_STAGE_PARAMS */
    ost_value *expert_counts; /* from the prefix that an MoE layer's experts share, to their number */
    bool indexed;             /* `moments` and `groups` have indices for names */
    size_t names_used;        /* of --names, by earlier stages */
} ost_dsr_part;

/* One stage's parameter group, while it is being filled. */
typedef struct ost_dsr_group {
    int stage;
    ost_value *fields;  /* its entry in the part's `groups`, which it may share with other stages */
    ost_value *members; /* its entry in the part's `stage_params` */
} ost_dsr_group;

/* A parameter, as param_shapes describes it. */
typedef struct ost_dsr_shape {
    int ndim;
    int64_t shape[OPTSTATE_MAX_DIMS];
    int64_t elems;
} ost_dsr_shape;

static inline const ost_torch_file *ost_dsr_model_of(const ost_dsr_reader *reader, const ost_dsr_part *part,
                                                     int stage) {
    return &reader->models[stage * reader->tp + part->tp_rank];
}

static inline bool ost_dsr_is_placeholder(const ost_dsr_part *part, const ost_value *name) {
    return ost_value_is(ost_map_find(part->placeholders, name), OPTSTATE_TENSOR);
}

/* A string key's text; "" for any other key. */
static inline const char *ost_dsr_text(const ost_value *key) {
    return ost_value_is(key, OPTSTATE_STRING) ? key->text : "";
}

/* What a module's get_extra_state gave: neither parameter nor buffer, and of any type. */
static inline bool ost_dsr_is_extra_state(const char *name) {
    return ost_ends_with(name, "_extra_state");
}

/* The stage that a wrapper's state dict records, as a number or a ZeroStageEnum. */
static inline int64_t ost_dsr_stage_or(const ost_value *fields, int64_t fallback) {
    const ost_value *stage = ost_map_get(fields, "zero_stage");
    return ost_value_int_or(stage, ost_value_int_or(ost_value_item(ost_map_get(stage, "args"), 0), fallback));
}

/* part.c */

OST_FALLIBLE ost_dsr_part_start(ost_dsr_reader *reader, int tp_rank, ost_dsr_part *part, optstate_error *error);
/* Adds the entries of a state dict to the part's module, each under `prefix` + its key, and notes the ties. */
OST_FALLIBLE ost_dsr_add_module(ost_dsr_reader *reader, ost_dsr_part *part, const ost_torch_file *file,
                                const ost_value *state_dict, const char *prefix, optstate_error *error);
OST_FALLIBLE ost_dsr_shape_of(const char *path, const ost_value *name, const ost_value *value, ost_dsr_shape *shape,
                              optstate_error *error);
/* Appends a group of the stage's optimizer. `fields` may be NULL. */
OST_FALLIBLE ost_dsr_add_group(ost_dsr_reader *reader, ost_dsr_part *part, int stage, const ost_value *fields,
                               ost_dsr_group *group, optstate_error *error);
/* Appends a parameter to a group, and makes its weight from the master where the files hold none. */
OST_FALLIBLE ost_dsr_add_parameter(ost_dsr_reader *reader, ost_dsr_part *part, const ost_dsr_group *group,
                                   ost_value *name, ost_value *states, optstate_error *error);
/* Puts a weight in the module, in the place of its stand-in if it has one. */
OST_FALLIBLE ost_dsr_set_weight(ost_dsr_reader *reader, ost_dsr_part *part, ost_value *name, ost_tensor *weight,
                                optstate_error *error);

/* layers.c: pipelines */

OST_FALLIBLE ost_dsr_read_layers(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error);
bool ost_dsr_is_tied_module(const char *name);
/* The first layer tensor that could be this tied module's, by its key and shape, or NULL. */
ost_value *ost_dsr_tied_candidate(const ost_dsr_reader *reader, const ost_dsr_part *part, const char *name,
                                  const ost_dsr_shape *shape);
/* Links a tied module's parameter to the layer files that hold its values. `name` changes if this stage's copy is not
 * the same as an earlier stage's. */
OST_FALLIBLE ost_dsr_link_tied(ost_dsr_reader *reader, ost_dsr_part *part, int stage, ost_tensor *master,
                               ost_value **name, optstate_error *error);
/* Whether a layer's tensor is one of a tied module's buffers. */
bool ost_dsr_is_tied_buffer(const ost_dsr_reader *reader, const char *name);
/* Gives the joined model's tensors their stage. */
OST_FALLIBLE ost_dsr_mark_stages(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error);

/* experts.c */

/* Does nothing for a model without experts. */
OST_FALLIBLE ost_dsr_read_experts(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error);
bool ost_dsr_is_expert(const ost_dsr_part *part, const char *name);
/* Whether the tensor is in the module of rank 0 of `ep`, where local and global names are the same. */
bool ost_dsr_is_on_first_rank(const ost_dsr_part *part, const char *name, int ep);
/* Whether it is one tensor for all of a layer's experts, of which each rank has some rows. */
bool ost_dsr_is_stacked_expert(const ost_dsr_part *part, const char *name);
/* The global name of what rank `ep_rank` of `ep` calls `local`. */
OST_FALLIBLE ost_dsr_global_name(ost_dsr_reader *reader, const ost_dsr_part *part, ost_value *local, int ep_rank,
                                 int ep, ost_value **global, optstate_error *error);
/* Adds the parameters with these local names. states[r][i] is what expert-parallel rank r holds for the ith. */
OST_FALLIBLE ost_dsr_add_parameters(ost_dsr_reader *reader, ost_dsr_part *part, const ost_dsr_group *group,
                                    const ost_value *names, const ost_value *states, optstate_error *error);
/* Refuses a part in which only some experts of a layer have optimizer state. */
OST_FALLIBLE ost_dsr_check_experts(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error);

/* The optimizer of one pipeline stage: zero.c and stage0.c. */

OST_FALLIBLE ost_dsr_read_zero(ost_dsr_reader *reader, ost_dsr_part *part, int stage, optstate_error *error);
OST_FALLIBLE ost_dsr_read_stage0(ost_dsr_reader *reader, ost_dsr_part *part, int stage, optstate_error *error);

/* stage3.c */

OST_FALLIBLE ost_dsr_mark_placeholders(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error);
/* Reads the other data ranks' model files, which hold their slices of the frozen parameters. */
OST_FALLIBLE ost_dsr_read_sharded_model(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error);

/* universal.c */

/* Completes the joined part, whose module has whole tensors, with the optimizer state under zero/. */
OST_FALLIBLE ost_dsr_read_universal(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error);

/* join.c */

/* Leaves whole tensors, with their splits as attributes, in the first part. */
OST_FALLIBLE ost_dsr_join_parts(ost_dsr_reader *reader, ost_dsr_part *parts, optstate_error *error);

/* tree.c */

OST_FALLIBLE ost_dsr_build_tree(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error);

/* scalars.c */

/* Takes the version and the config from a model or optimizer file, unless they are known already. */
OST_FALLIBLE ost_dsr_note_settings(ost_dsr_reader *reader, const ost_value *top, optstate_error *error);
/* Refuses a model file whose counters are not those of the first. */
OST_FALLIBLE ost_dsr_check_same_save(const ost_dsr_reader *reader, const ost_torch_file *model, optstate_error *error);
/* Notes client state that a data rank's model file does not share with `first`, which is the one that is kept. */
OST_FALLIBLE ost_dsr_compare_client_state(ost_dsr_reader *reader, const ost_torch_file *first,
                                          const ost_torch_file *other, ost_arena *scratch, optstate_error *error);
/* Gives `states` a step as a 0-dim fp32 tensor: its own, its group's or the wrapper's. Failing those it is derived
 * from the engine's counters, plus the `start_steps` that the wrapper took with zero gradients before training.
 * From version 0.13.2 on none does. */
#define OST_DSR_NO_COUNT (-1) /* for `start_steps`: this optimizer needs no count, so none is derived */
OST_FALLIBLE ost_dsr_settle_step(ost_dsr_reader *reader, ost_value *states, const ost_value *group, int start_steps,
                                 optstate_error *error);
/* Records the wrapper's class, and the ZeRO stage that goes with it. */
OST_FALLIBLE ost_dsr_note_wrapper(ost_dsr_reader *reader, const char *class_name, int zero_stage,
                                  optstate_error *error);
/* The same, for a ZeRO wrapper with this state dict. */
OST_FALLIBLE ost_dsr_note_zero_wrapper(ost_dsr_reader *reader, const ost_value *fields, optstate_error *error);
/* Fills trainer/, and names the optimizer. */
OST_FALLIBLE ost_dsr_read_scalars(ost_dsr_reader *reader, optstate_error *error);

#endif

/* The parts of the DeepSpeed writer. It settles the target, sorts the state into weights and groups, and then describes
 * the files of one model-parallel rank after another. Every tensor that it writes is a view of the source's. */
#ifndef OST_DEEPSPEED_WRITER_H
#define OST_DEEPSPEED_WRITER_H

#include "config/config.h"
#include "formats/deepspeed/deepspeed.h"
#include "training/roles.h"

/* The release whose layout is written. */
#define OST_DS_WRITTEN_VERSION "0.19.6"

/* The run that will load the checkpoint. */
typedef struct ost_ds_target {
    int dp;
    int tp;
    int pp;
    int stage;
    optstate_dtype dtype;
    optstate_dtype source_dtype;
    bool recasts_weights; /* they are made again, in `dtype`, from the masters */
    bool is_pipeline;
    bool has_experts;
    bool lacks_frozen; /* the source was saved with exclude_frozen_parameters, though a tied name may have stayed */
    bool offloads;
    bool round_robin;
    bool data_before_experts; /* neighbouring ranks hold the same experts */
    int64_t sub_group_size;
    const ost_config *given_config; /* --config, or NULL */
    ost_config run;                 /* that, or else the source's */
    ost_value *config;              /* the run's ds_config, brought up to date */
} ost_ds_target;

typedef enum ost_ds_role {
    OST_DS_TRAINED,
    OST_DS_FROZEN,
    OST_DS_BUFFER,
    OST_DS_EXTRA_STATE
} ost_ds_role;

/* An entry of model/. */
typedef struct ost_ds_weight {
    ost_value *key;
    const ost_tensor *source; /* has the attributes; NULL for a module's extra state */
    ost_value *value;         /* what the module gets */
    ost_ds_role role;
    bool role_is_guessed;
    bool may_be_trainable;                /* it is stored like a frozen one, and nothing says that it is */
    struct ost_ds_weight *first;          /* itself, unless it is tied to another */
    const struct ost_ds_out_group *group; /* NULL outside the optimizer */
    ost_value *states;                    /* of a trained weight: its master and each state of its shape */
    int64_t layer_experts;                /* of an expert: how many its layer has over all ranks */
} ost_ds_weight;

typedef struct ost_ds_out_group {
    ost_value *fields;  /* without `params` */
    ost_value *scalars; /* the state that the members share, such as `step` */
    ost_value *moments; /* a map whose keys are the states with a weight's shape, and whose items are their dtypes */
    optstate_dtype master_dtype;
    bool has_cpu_adagrad; /* which keeps `sum` as `exp_avg_sq` */
    ost_ds_weight **members;
    size_t count;
    int ep; /* 1 unless the members are experts */
} ost_ds_out_group;

typedef struct ost_ds_writer {
    ost_state *state;
    ost_arena *arena; /* the state's, but while a data rank is described, one that lasts only as long as its files */
    ost_output *output;
    const ost_value *model;
    const ost_value *trainer;
    const ost_value *framework; /* what the DeepSpeed reader recorded; NULL for any other source */
    const ost_optimizer *optimizer;
    ost_ds_target target;
    ost_ds_weight *weights; /* in the order of `model` */
    size_t weight_count;
    ost_ds_out_group *groups;
    size_t group_count;
    const char *tag;
    ost_value *engine_state; /* the keys that all model files share: counters, scheduler and client state */
    ost_value *scaler;       /* the loss scaler's attributes, or NULL to leave the new run its own */
} ost_ds_writer;

/* One model-parallel rank. */
typedef struct ost_ds_out_rank {
    ost_ds_writer *writer;
    int number;
    int stage;
    int tp_rank;
    ost_ds_out_group *groups; /* with this stage's members */
    size_t group_count;
    ost_value **values; /* by weight, made on first use in the state's arena: this rank's part */
    ost_value **states;
} ost_ds_out_rank;

/* target.c */
OST_FALLIBLE ost_ds_choose_target(ost_ds_writer *writer, const optstate_convert_options *options,
                                  optstate_error *error);
/* A run in fp32 without ZeRO, whose optimizer has no wrapper and no masters. */
bool ost_ds_target_is_bare(const ost_ds_target *target);
/* The error for a setting that --config leaves to "auto", though the files depend on it. */
OST_FALLIBLE ost_ds_refuse_auto(const ost_ds_target *target, const char *key, const char *way_out,
                                optstate_error *error);

/* weights.c: the first lists them, and the second settles roles and dtypes once the groups are known. */
OST_FALLIBLE ost_ds_list_weights(ost_ds_writer *writer, optstate_error *error);
OST_FALLIBLE ost_ds_settle_weights(ost_ds_writer *writer, optstate_error *error);
ost_ds_weight *ost_ds_weight_named(const ost_ds_writer *writer, const ost_value *name);

/* groups.c, settings.c, engine.c */
OST_FALLIBLE ost_ds_sort_groups(ost_ds_writer *writer, optstate_error *error);
/* Starts one parameter's state from the group's. Its tensors share no storage, since optimizers update them in place.
 */
OST_FALLIBLE ost_ds_copy_scalars(ost_arena *arena, const ost_ds_out_group *group, ost_value **state,
                                 optstate_error *error);
OST_FALLIBLE ost_ds_complete_settings(ost_ds_writer *writer, optstate_error *error);
OST_FALLIBLE ost_ds_gather_engine_state(ost_ds_writer *writer, optstate_error *error);

/* rank.c */
OST_FALLIBLE ost_ds_out_rank_start(ost_ds_writer *writer, int stage, int tp_rank, ost_ds_out_rank *rank,
                                   optstate_error *error);
OST_FALLIBLE ost_ds_out_rank_value(ost_ds_out_rank *rank, const ost_ds_weight *weight, ost_value **value,
                                   optstate_error *error);
OST_FALLIBLE ost_ds_out_rank_states(ost_ds_out_rank *rank, const ost_ds_weight *weight, ost_value **states,
                                    optstate_error *error);
bool ost_ds_out_rank_holds(const ost_ds_out_rank *rank, const ost_ds_weight *weight);
/* Adds the torch file <tag>/<name>. A NULL name stands for memory that ran out. */
OST_FALLIBLE ost_ds_add_file(ost_ds_writer *writer, const char *name, const ost_value *root, optstate_error *error);

/* flat.c: a flat buffer of parameters, which `partitions` ranks share. */
typedef struct ost_ds_flat_member {
    ost_value *name; /* as the rank knows it */
    ost_value *states;
    const ost_tensor *weight;
    int64_t end; /* below stage 3: in the whole buffer */
} ost_ds_flat_member;

typedef struct ost_ds_flat {
    const ost_ds_out_group *group;
    ost_ds_flat_member *members;
    size_t count;
    int partitions;
} ost_ds_flat;

typedef struct ost_ds_flats {
    ost_ds_flat *items;
    size_t count;
    size_t capacity;
} ost_ds_flats;

/* The buffers that a data-parallel rank has a part of, in order. */
OST_FALLIBLE ost_ds_lay_out_flats(ost_ds_out_rank *rank, int dp_rank, ost_ds_flats *flats, optstate_error *error);

typedef struct ost_ds_partition {
    ost_value *master;
    ost_value *state;  /* what the inner optimizer keeps for it */
    ost_value *slices; /* stages 1 and 2: where each parameter lies in it */
    int64_t padding;
} ost_ds_partition;

OST_FALLIBLE ost_ds_cut_partition(const ost_ds_writer *writer, const ost_ds_flat *flat, int dp_rank,
                                  ost_ds_partition *partition, optstate_error *error);
/* A rank's share of one tensor at stage 3. */
OST_FALLIBLE ost_ds_cut_fragment(const ost_ds_writer *writer, const ost_tensor *whole, int dp_rank,
                                 ost_value **fragment, optstate_error *error);

/* optimizer.c */
OST_FALLIBLE ost_ds_add_zero_file(ost_ds_out_rank *rank, const ost_ds_flats *flats, int dp_rank, optstate_error *error);
/* The model file's `optimizer` at stage 0. */
OST_FALLIBLE ost_ds_unpartitioned_optimizer(ost_ds_out_rank *rank, const ost_ds_flats *flats, ost_value **optimizer,
                                            optstate_error *error);

/* model.c: the model file and, except at stage 3, the files of layers and experts. */
OST_FALLIBLE ost_ds_add_model_files(ost_ds_out_rank *rank, const ost_ds_flats *flats, int dp_rank,
                                    optstate_error *error);

#endif

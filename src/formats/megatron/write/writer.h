/* The parts of Megatron's writer. Each adds to the job what the later ones need. */
#ifndef OST_MEGATRON_WRITER_H
#define OST_MEGATRON_WRITER_H

#include "formats/megatron/megatron.h"
#include "training/layout/sizes.h"

#define OST_MEGATRON_COMMON OST_TRAINER "/framework/megatron"
#define OST_MEGATRON_SCHEDULER OST_MEGATRON_COMMON "/opt_param_scheduler"
#define OST_MEGATRON_OLD_FORM "fully_sharded_model_space"
#define OST_MEGATRON_EMBEDDING "embedding.word_embeddings.weight"

/* What a state keeps of a Megatron run. Any of it may be NULL. */
typedef struct ost_megatron_run {
    const ost_value *common;
    const ost_value *args;
    const ost_value *groups;
} ost_megatron_run;

typedef struct ost_megatron_job {
    ost_state *state;
    ost_arena *arena;
    const optstate_convert_options *options;
    bool was_megatron; /* otherwise `source` has only what --set gave */
    ost_megatron_run source;
    ost_megatron_run like;
    const ost_value *config;        /* the model's, or NULL */
    const ost_value *weights;       /* in Megatron's layout, before --dtype */
    const ost_optimizer *optimizer; /* NULL for weights alone */
    bool has_old_form;              /* for 0.14, which lacks fully_reshardable */

    ost_value *args;
    bool keeps_ranks; /* the source's tensor and pipeline ranks, and so their random generators */
    int64_t padded_vocabulary;
    int64_t step;      /* the optimizer's */
    int64_t iteration; /* -1 for a release */
    ost_value *scheduler;
    ost_value *optimizer_values; /* what the common state has under "optimizer" */
} ost_megatron_job;

/* model_args.c: adds the arguments that build the model of `config`, and tells the user those that a run needs. */
OST_FALLIBLE ost_megatron_add_model_args(ost_megatron_job *job, optstate_error *error);

/* args.c: sets `args`, `keeps_ranks` and `padded_vocabulary`. */
OST_FALLIBLE ost_megatron_make_args(ost_megatron_job *job, optstate_error *error);
/* Whether the user gave the argument with --set. */
bool ost_megatron_arg_is_set(const ost_megatron_job *job, const char *name);

/* progress.c: sets `step`, `iteration` and `scheduler`, and the arguments that count samples. */
OST_FALLIBLE ost_megatron_settle_progress(ost_megatron_job *job, optstate_error *error);

/* groups.c: sets `optimizer_values`. */
OST_FALLIBLE ost_megatron_make_groups(ost_megatron_job *job, optstate_error *error);

/* items.c: adds the distributed checkpoint, which has the tensors and the modules' own values. */
OST_FALLIBLE ost_megatron_add_items(ost_megatron_job *job, const char *folder, ost_output *output,
                                    optstate_error *error);
/* How many leading axes of the weight are layers and experts, which the module's own parameter lacks. */
int ost_megatron_stacked_axes(const char *key);

static inline int64_t ost_megatron_arg(const ost_megatron_job *job, const char *name, int64_t fallback) {
    return ost_value_int_or(ost_map_get(job->args, name), fallback);
}

static inline const char *ost_megatron_form_of(const ost_megatron_job *job) {
    return job->has_old_form ? OST_MEGATRON_OLD_FORM : "fully_reshardable";
}

/* Such a run updates its weights themselves, and keeps its optimizer's values one level higher. */
static inline bool ost_megatron_has_no_masters(const ost_megatron_job *job) {
    return !ost_megatron_arg(job, "use_distributed_optimizer", true) && !ost_megatron_arg(job, "bf16", false) &&
           !ost_megatron_arg(job, "fp16", false);
}

#endif

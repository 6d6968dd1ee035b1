/* `args`, Megatron's only record of the model and the run. What --set gives comes first. The rest of the model is the
 * source's, and the rest of the run that of --like. */
#include <inttypes.h>
#include <stdio.h>

#include "base/checked.h"
#include "codecs/torch_objects.h"
#include "formats/megatron/write/writer.h"
#include "training/edit/edits.h"

#define TP "tensor_model_parallel_size"
#define PP "pipeline_model_parallel_size"
#define EXPERT_TP "expert_tensor_parallel_size"
#define DIVISOR "make_vocab_size_divisible_by"
#define USUAL_DIVISOR 128
#define MOST_RANKS (1 << 20)

/* These describe how a run holds the model, so a Megatron source takes them from --like too. */
static const char *const OF_THE_RUN[] = {TP,
                                         PP,
                                         EXPERT_TP,
                                         "expert_model_parallel_size",
                                         "data_parallel_size",
                                         "virtual_pipeline_model_parallel_size",
                                         "num_layers_per_virtual_pipeline_stage",
                                         "use_distributed_optimizer",
                                         "bf16",
                                         "fp16",
                                         NULL};

bool ost_megatron_arg_is_set(const ost_megatron_job *job, const char *name) {
    char path[256];
    snprintf(path, sizeof path, OST_MEGATRON_ARGS "/%s", name);
    return job->was_megatron ? ost_is_set(job->state, path) : ost_map_get(job->source.args, name) != NULL;
}

static bool put_int(const ost_megatron_job *job, const char *name, int64_t integer) {
    return ost_map_set(job->arena, job->args, name, ost_value_int(job->arena, integer));
}

static bool supply(const ost_megatron_job *job, const char *name, ost_value *value) {
    return ost_map_get(job->args, name) || ost_map_set(job->arena, job->args, name, value);
}

/* Megatron reads none of its enums back, and a release refuses a file that has another release's. */
static bool take_plain(const ost_megatron_job *job, const ost_value *from) {
    for (size_t i = 0; ost_value_is(from, OPTSTATE_MAP) && i < from->count; i++) {
        if (ost_torch_tree_trust(from->items[i]) == OST_TORCH_WEIGHTS_ONLY &&
            !ost_map_put(job->arena, job->args, from->keys[i], from->items[i])) {
            return false;
        }
    }
    return true;
}

static bool take_run_of_like(const ost_megatron_job *job) {
    for (const char *const *name = OF_THE_RUN; *name; name++) {
        ost_value *value = ost_map_get(job->like.args, *name);
        if (value && !ost_megatron_arg_is_set(job, *name) && !ost_map_set(job->arena, job->args, *name, value)) {
            return false;
        }
    }
    return true;
}

static optstate_status take_ranks(ost_megatron_job *job, optstate_error *error) {
    const optstate_convert_options *options = job->options;
    const int64_t old_tp = ost_megatron_arg(job, TP, 1);
    const bool experts_follow =
        ost_megatron_arg(job, EXPERT_TP, old_tp) == old_tp && !ost_megatron_arg_is_set(job, EXPERT_TP);
    const int64_t tp = options->tp ? options->tp : old_tp,
                  pp = options->pp ? options->pp : ost_megatron_arg(job, PP, 1);
    const int64_t divisor = ost_megatron_arg(job, DIVISOR, 1);
    if (OST_MIN(OST_MIN(tp, pp), divisor) < 1 || OST_MAX(OST_MAX(tp, pp), divisor) > MOST_RANKS) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, TP ", " PP " and " DIVISOR " must lie between 1 and %d",
                        MOST_RANKS);
    }
    OST_NEED(put_int(job, TP, tp) && put_int(job, PP, pp) && (!experts_follow || put_int(job, EXPERT_TP, tp)) &&
                 (!options->dp || put_int(job, "data_parallel_size", options->dp)),
             error);
    job->keeps_ranks = job->was_megatron && tp == ost_value_int_or(ost_map_get(job->source.args, TP), 0) &&
                       pp == ost_value_int_or(ost_map_get(job->source.args, PP), 0) &&
                       !ost_megatron_arg_is_set(job, TP) && !ost_megatron_arg_is_set(job, PP);
    return OPTSTATE_OK;
}

/* The rows that the new run gives its embedding, unless it is told otherwise. */
static int64_t rows_of_new_run(const ost_megatron_job *job, int64_t rows) {
    const int64_t recorded = ost_megatron_arg(job, "vocab_size", rows);
    const int64_t vocabulary = recorded > 0 && recorded < rows ? recorded : rows;
    const int64_t of_like = ost_value_int_or(ost_map_get(job->like.args, "padded_vocab_size"), 0);
    const int64_t multiple = ost_megatron_arg(job, DIVISOR, USUAL_DIVISOR) * ost_megatron_arg(job, TP, 1);
    if (ost_megatron_arg_is_set(job, "padded_vocab_size")) {
        return ost_megatron_arg(job, "padded_vocab_size", 0);
    }
    if (!job->options->tp && of_like >= vocabulary &&
        ost_value_int_or(ost_map_get(job->like.args, "vocab_size"), 0) == vocabulary) {
        return of_like;
    }
    return job->keeps_ranks && !job->like.args ? rows : OST_DIV_UP(vocabulary, multiple) * multiple;
}

/* Megatron itself drops the rows that it has no room for, and all but 0.14 fill those that it lacks with zeros. */
static optstate_status settle_vocabulary(ost_megatron_job *job, optstate_error *error) {
    const ost_tensor *embedding = ost_value_as_tensor(ost_map_get(job->weights, OST_MEGATRON_EMBEDDING));
    if (!embedding || embedding->ndim != 2) {
        return OPTSTATE_OK;
    }
    const int64_t rows = embedding->shape[0], wanted = rows_of_new_run(job, rows);
    const bool is_asked = ost_megatron_arg_is_set(job, "padded_vocab_size");
    if (is_asked && wanted < rows) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "padded_vocab_size is set to %" PRId64 ", but the embedding has %" PRId64 " rows", wanted,
                        rows);
    }
    const bool pads = is_asked || job->has_old_form || (!job->was_megatron && ost_map_get(job->args, DIVISOR));
    job->padded_vocabulary = pads ? OST_MAX(rows, wanted) : rows;
    OST_NEED(put_int(job, "padded_vocab_size", job->padded_vocabulary), error);
    return wanted == rows || is_asked
               ? OPTSTATE_OK
               : ost_state_warn(
                     job->state, error,
                     "the embedding has %" PRId64 " rows, and the new run will give it %" PRId64
                     ". Padding takes part in the softmax, so the loss moves. To keep the rows, give the run "
                     "--padded-vocab-size %" PRId64 " if its TP divides that",
                     rows, wanted, rows);
}

static optstate_status require_sizes(const ost_megatron_job *job, optstate_error *error) {
    for (const char *const *name = OST_WORDS("num_layers", "hidden_size", "num_attention_heads"); *name; name++) {
        if (!ost_map_get(job->args, *name)) {
            return OST_FAIL(
                error, OPTSTATE_BAD_ARGUMENT,
                "Megatron checks the model's %s, which the source does not record. Pass --hf-config with "
                "the model's config.json, --like with a Megatron checkpoint of it, or --set " OST_MEGATRON_ARGS "/%s=N",
                *name, *name);
        }
    }
    return OPTSTATE_OK;
}

/* Without a run to go by, the optimizer is written as the usual, distributed one reads it. */
static bool supply_defaults(const ost_megatron_job *job) {
    ost_arena *arena = job->arena;
    const ost_tensor *weight = ost_value_as_tensor(ost_map_get(job->weights, OST_MEGATRON_EMBEDDING));
    const optstate_dtype dtype = job->options->dtype || !weight ? job->options->dtype : weight->dtype;
    return supply(job, "bf16", ost_value_bool(arena, dtype == OPTSTATE_BF16)) &&
           supply(job, "fp16", ost_value_bool(arena, dtype == OPTSTATE_F16)) &&
           supply(job, "use_distributed_optimizer", ost_value_bool(arena, true)) &&
           supply(job, "ckpt_format", ost_value_string(arena, "torch_dist"));
}

optstate_status ost_megatron_make_args(ost_megatron_job *job, optstate_error *error) {
    const bool is_recorded = job->was_megatron && ost_map_get(job->source.args, "num_layers");
    OST_NEED(job->args = ost_value_new(job->arena, OPTSTATE_MAP), error);
    OST_NEED(take_plain(job, is_recorded ? NULL : job->like.args) && take_plain(job, job->source.args) &&
                 take_run_of_like(job) && supply_defaults(job),
             error);
    OST_TRY(is_recorded || !job->config ? OPTSTATE_OK : ost_megatron_add_model_args(job, error));
    OST_TRY(require_sizes(job, error));
    OST_TRY(take_ranks(job, error));
    return settle_vocabulary(job, error);
}

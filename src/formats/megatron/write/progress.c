/* Where the run stands. Megatron finds its place in the data and in the schedule from a count of samples. */
#include <inttypes.h>
#include <math.h>

#include "base/checked.h"
#include "base/name_list.h"
#include "formats/megatron/write/writer.h"
#include "state/transfer.h"
#include "training/edit/edits.h"
#include "training/edit/tree.h"

#define ITERATION OST_TRAINER "/global_steps"
#define SAMPLES OST_TRAINER "/global_samples"

/* -1 for NULL. */
static optstate_status read_count(const ost_megatron_job *job, const char *name, const ost_value *value, int64_t *count,
                                  optstate_error *error) {
    double number = -1;
    const optstate_status status = value ? ost_value_read_number(job->arena, value, &number, error) : OPTSTATE_OK;
    OST_TRY(status == OPTSTATE_CORRUPT ? OPTSTATE_OK : status);
    if (value && !(number >= 0 && number < 9e15 && number == floor(number))) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is no count. Give one with --set '%s=N'", name, name);
    }
    *count = (int64_t)number;
    return OPTSTATE_OK;
}

static optstate_status find_step(ost_megatron_job *job, optstate_error *error) {
    const char *first = NULL;
    job->step = -1;
    for (size_t i = 0; i < job->optimizer->count; i++) {
        const ost_parameter *parameter = &job->optimizer->parameters[i];
        int64_t step;
        OST_TRY(read_count(job, OST_OPTIMIZER "/state/*/step", ost_map_get(parameter->states, "step"), &step, error));
        if (first && step >= 0 && step != job->step) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "Megatron counts the steps of all parameters together, but %s has made %" PRId64
                            " and %s %" PRId64 ". Choose a count with --set '" OST_OPTIMIZER "/state/*/step=N'",
                            first, job->step, parameter->name, step);
        }
        first = step >= 0 ? parameter->name : first;
        job->step = OST_MAX(job->step, step);
    }
    return first || !job->optimizer->kind || !job->optimizer->kind->counts_steps
               ? OPTSTATE_OK
               : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "the source does not record how many steps its optimizer has made. Give the count with --set "
                          "'" OST_OPTIMIZER "/state/*/step=N'");
}

static optstate_status find_iteration(ost_megatron_job *job, optstate_error *error) {
    const ost_value *recorded = NULL;
    for (const char *const *name = OST_WORDS(ITERATION, OST_TRAINER "/framework/trainer_state/global_step",
                                             OST_TRAINER "/global_step", "global_steps", "global_step");
         *name && !recorded; name++) {
        recorded = ost_tree_find(job->state->root, *name);
    }
    OST_TRY(read_count(job, ITERATION, recorded, &job->iteration, error));
    if (recorded || !job->optimizer) {
        return OPTSTATE_OK;
    }
    job->iteration = job->step;
    return job->step < 0 ? OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                                    "the source does not record its iteration. Give it with --set " ITERATION "=N")
                         : ost_state_warn(job->state, error,
                                          "the source has no " ITERATION
                                          ", so Megatron resumes at the optimizer's "
                                          "count, %" PRId64 "; --set " ITERATION "=N gives another",
                                          job->step);
}

/* -1 if nothing says. Some trainers save a 0 that they never advance. */
static optstate_status find_samples(const ost_megatron_job *job, int64_t *samples, optstate_error *error) {
    OST_TRY(read_count(job, SAMPLES, ost_tree_find(job->state->root, SAMPLES), samples, error));
    const int64_t batch = ost_megatron_arg(job, "global_batch_size", 0);
    if (ost_megatron_arg_is_set(job, "consumed_train_samples")) {
        *samples = ost_megatron_arg(job, "consumed_train_samples", -1);
    } else if (*samples < 1 && !ost_is_set(job->state, SAMPLES) &&
               ((batch < 1 && job->iteration) || !OST_CHECKED_MUL(job->iteration, batch, samples))) {
        *samples = -1;
    }
    return OPTSTATE_OK;
}

/* The rate before the source's schedule scaled it, if all groups agree on that. */
static ost_value *peak_rate_of(const ost_optimizer *optimizer) {
    ost_value *peak = ost_map_get(optimizer->groups[0].fields, "initial_lr");
    for (size_t g = 1; g < optimizer->group_count; g++) {
        const ost_value *own = ost_map_get(optimizer->groups[g].fields, "initial_lr");
        peak = ost_value_number_or(own, NAN) == ost_value_number_or(peak, NAN) ? peak : NULL;
    }
    return ost_value_is(peak, OPTSTATE_FLOAT) ? peak : NULL;
}

static optstate_status require_schedule(const ost_megatron_job *job, optstate_error *error) {
    ost_name_list missing = {0};
    for (const char *const *field = OST_WORDS("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps"); *field;
         field++) {
        if (isnan(ost_value_number_or(ost_map_get(job->scheduler, *field), NAN))) {
            ost_name_list_add(&missing, *field);
        }
    }
    if (!ost_value_as_string(ost_map_get(job->scheduler, "lr_decay_style"))) {
        ost_name_list_add(&missing, "lr_decay_style");
    }
    if (!missing.count) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "Megatron compares a checkpoint's schedule with its own, and the source cannot know the new run's "
                    "%s. Pass --like with a checkpoint of that run, or give each with --set " OST_MEGATRON_SCHEDULER
                    "/NAME=VALUE, where steps count samples. For the weights alone, pass --exclude " OST_OPTIMIZER,
                    ost_name_list_text(&missing));
}

/* The scheduler sets these in every group as soon as it is loaded. */
static optstate_status refuse_undone_settings(const ost_megatron_job *job, optstate_error *error) {
    static const char *const fields[][2] = {{"lr", "max_lr"}, {"weight_decay", "start_wd and end_wd"}};
    for (size_t g = 0; g < job->optimizer->group_count; g++) {
        for (size_t i = 0; i < OST_COUNT_OF(fields); i++) {
            const char *name = ost_arena_printf(job->arena, OST_OPTIMIZER "/param_groups/%zu/%s", g, fields[i][0]);
            OST_NEED(name, error);
            if (ost_is_set(job->state, name)) {
                return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                                "--set changes %s, which Megatron computes again from its schedule. Set %s "
                                "under " OST_MEGATRON_SCHEDULER " instead",
                                name, fields[i][1]);
            }
        }
    }
    return OPTSTATE_OK;
}

static optstate_status make_scheduler(ost_megatron_job *job, optstate_error *error) {
    const ost_value *own = ost_map_get(job->source.common, "opt_param_scheduler");
    const ost_value *like = ost_map_get(job->like.common, "opt_param_scheduler");
    OST_NEED(
        job->scheduler = ost_map_copy_without(job->arena, ost_value_is(like, OPTSTATE_MAP) ? like : NULL, "num_steps"),
        error);
    for (size_t i = 0; ost_value_is(own, OPTSTATE_MAP) && i < own->count; i++) {
        OST_NEED(ost_map_put(job->arena, job->scheduler, own->keys[i], own->items[i]), error);
    }
    ost_value *peak = peak_rate_of(job->optimizer);
    OST_NEED(!peak || ost_map_get(job->scheduler, "max_lr") || ost_map_set(job->arena, job->scheduler, "max_lr", peak),
             error);
    OST_TRY(require_schedule(job, error));
    OST_TRY(refuse_undone_settings(job, error));
    const double max_lr = ost_value_number_or(ost_map_get(job->scheduler, "max_lr"), 0);
    return !peak || ost_map_get(own, "max_lr") || peak->real == max_lr
               ? OPTSTATE_OK
               : ost_state_warn(job->state, error,
                                "the new run follows the schedule of --like, whose highest rate is %g. The source's "
                                "was %g",
                                max_lr, peak->real);
}

/* A release starts at iteration 0 with a new optimizer, and needs no flag to load. */
static optstate_status settle_weights_alone(ost_megatron_job *job, optstate_error *error) {
    const int64_t iteration = job->iteration;
    if (job->was_megatron && iteration > 0 && ost_value_int_or(ost_map_get(job->source.args, "no_save_optim"), 0)) {
        return OPTSTATE_OK;
    }
    job->iteration = -1;
    return iteration > 0 ? ost_state_warn(job->state, error,
                                          "without an optimizer the result is a release, from which Megatron starts at "
                                          "iteration 0, not %" PRId64,
                                          iteration)
                         : OPTSTATE_OK;
}

optstate_status ost_megatron_settle_progress(ost_megatron_job *job, optstate_error *error) {
    ost_arena *arena = job->arena;
    OST_TRY(job->optimizer ? find_step(job, error) : OPTSTATE_OK);
    OST_TRY(find_iteration(job, error));
    OST_TRY(job->optimizer ? make_scheduler(job, error) : settle_weights_alone(job, error));
    int64_t samples = 0;
    OST_TRY(job->iteration < 0 ? OPTSTATE_OK : find_samples(job, &samples, error));
    if (samples < 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "Megatron finds its place in the data from the count of samples, which the source does not "
                        "record. Give it with --set " SAMPLES "=N, or pass --like with a checkpoint of the new run");
    }
    for (const char *const *name = OST_WORDS("skipped_train_samples", "consumed_valid_samples"); *name; name++) {
        const bool is_own = job->iteration >= 0 && ost_map_get(job->source.args, *name);
        OST_NEED(is_own || ost_map_set(arena, job->args, *name, ost_value_int(arena, 0)), error);
    }
    OST_NEED(ost_map_set(arena, job->args, "consumed_train_samples", ost_value_int(arena, samples)) &&
                 ost_map_set(arena, job->args, "no_save_optim", ost_value_bool(arena, !job->optimizer)) &&
                 (!job->scheduler || ost_map_get(job->scheduler, "num_steps") ||
                  ost_map_set(arena, job->scheduler, "num_steps", ost_value_int(arena, samples))),
             error);
    return OPTSTATE_OK;
}

/* The run's other objects: its counters, its place in the schedule, and its place in the data. */
#include <inttypes.h>

#include "base/checked.h"
#include "formats/torchtitan/torchtitan.h"
#include "state/transfer.h"
#include "training/edit/edits.h"
#include "training/edit/tree.h"

#define STEPS OST_TRAINER "/global_steps"
#define TOKENS "ntokens_seen"

static ost_value *object_of(const ost_state *state, const char *name) {
    ost_value *object = state ? ost_map_get(ost_map_get(state->root, OST_TRAINER), name) : NULL;
    return object || !state ? object : ost_map_get(state->root, name);
}

static ost_value *map_of(const ost_state *state, const char *name) {
    ost_value *object = object_of(state, name);
    return ost_value_is(object, OPTSTATE_MAP) ? object : NULL;
}

optstate_status ost_titan_count_steps(ost_state *state, const ost_optimizer *optimizer, int64_t *step,
                                      optstate_error *error) {
    const ost_value *own = ost_map_get(map_of(state, OST_TITAN_PROGRESS), "step");
    const ost_value *usual = object_of(state, "global_steps");
    const bool is_own_set = ost_is_set(state, OST_TRAINER "/" OST_TITAN_PROGRESS "/step");
    const ost_value *given = usual && !is_own_set ? usual : own ? own : object_of(state, "global_step");
    double count = -1;
    OST_TRY(given ? ost_value_read_number(&state->arena, given, &count, error) : OPTSTATE_OK);
    for (size_t i = 0; !given && i < optimizer->count; i++) {
        const ost_value *taken = ost_map_get(optimizer->parameters[i].states, "step");
        double number = -1;
        OST_TRY(taken ? ost_value_read_number(&state->arena, taken, &number, error) : OPTSTATE_OK);
        count = OST_MAX(count, number);
    }
    if (!(count >= 0 && count <= INT32_MAX && count == (double)(int64_t)count)) {
        return OST_FAIL(
            error, OPTSTATE_BAD_ARGUMENT,
            "torchtitan resumes at a count of steps, which the source does not have. Give it with --set " STEPS "=N");
    }
    *step = (int64_t)count;
    return given
               ? OPTSTATE_OK
               : ost_state_warn(state, error,
                                "the source has no " STEPS ", so torchtitan resumes at the optimizer's count, %" PRId64
                                "; --set " STEPS "=N gives another",
                                *step);
}

static OST_FALLIBLE add_counters(const ost_titan_job *job, int64_t step, optstate_error *error) {
    ost_arena *arena = job->arena;
    const ost_value *like = map_of(job->like, OST_TITAN_PROGRESS);
    ost_value *counters = ost_map_copy_without(arena, map_of(job->state, OST_TITAN_PROGRESS), NULL);
    OST_NEED(ost_map_set(arena, counters, "step", ost_value_int(arena, step)) &&
                 ost_map_set(arena, job->root, OST_TITAN_PROGRESS, counters),
             error);
    for (size_t i = 0; i < ost_value_count(like); i++) {
        const char *key = ost_value_as_string(like->keys[i]);
        if (key && !ost_map_get(counters, key) && strcmp(key, TOKENS) != 0) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "--like's run asks for %s, which the source does not have. Supply it with --set "
                            "trainer/" OST_TITAN_PROGRESS "/%s=VALUE",
                            key, key);
        }
    }
    if (ost_map_get(counters, TOKENS) || (like ? !ost_map_get(like, TOKENS) : job->own != NULL)) {
        return OPTSTATE_OK;
    }
    OST_NEED(ost_map_set(arena, counters, TOKENS, ost_value_int(arena, 0)), error);
    return ost_state_warn(job->state, error,
                          "the count of tokens in torchtitan's log starts at 0; --set trainer/" OST_TITAN_PROGRESS
                          "/" TOKENS "=N gives one rank's");
}

/* Up to release 0.2 the scheduler is a whole LambdaLR's state, with a rate for each of the run's groups. */
static OST_FALLIBLE take_rates(const ost_titan_job *job, const ost_optimizer *optimizer, ost_value *scheduler,
                               optstate_error *error) {
    static const char *const lists[][2] = {{"base_lrs", "initial_lr"}, {"_last_lr", "lr"}};
    for (size_t i = 0; i < OST_COUNT_OF(lists); i++) {
        const size_t count = ost_value_count(ost_map_get(scheduler, lists[i][0]));
        const char *key = ost_arena_printf(job->arena, "param_groups.%s.%s", optimizer->parameters->name, lists[i][1]);
        ost_value *rates = ost_value_new(job->arena, OPTSTATE_LIST);
        OST_NEED(key && rates, error);
        ost_value *rate = ost_map_get(ost_map_get(job->root, OST_OPTIMIZER), key);
        if (rate && count == 1) {
            OST_NEED(ost_list_append(job->arena, rates, rate) && ost_map_set(job->arena, scheduler, lists[i][0], rates),
                     error);
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE add_scheduler(const ost_titan_job *job, const ost_optimizer *optimizer, int64_t step,
                                  optstate_error *error) {
    ost_arena *arena = job->arena;
    const ost_value *own = job->own ? map_of(job->state, OST_TITAN_SCHEDULER) : NULL;
    const ost_value *like = map_of(job->like, OST_TITAN_SCHEDULER);
    own = ost_map_get(own, "last_epoch") ? own : NULL;
    ost_value *scheduler = ost_map_copy_without(arena, like ? like : own, NULL);
    OST_NEED(ost_map_set(arena, job->root, OST_TITAN_SCHEDULER, scheduler), error);
    const bool keeps_place = own && ost_is_set(job->state, OST_TRAINER "/" OST_TITAN_SCHEDULER "/last_epoch");
    const int64_t epoch = keeps_place ? ost_value_int_or(ost_map_get(own, "last_epoch"), step) : step;
    OST_NEED(ost_map_set(arena, scheduler, "last_epoch", ost_value_int(arena, epoch)) &&
                 (!ost_map_get(scheduler, "_step_count") ||
                  ost_map_set(arena, scheduler, "_step_count", ost_value_int(arena, OST_MIN(epoch, INT32_MAX) + 1))),
             error);
    OST_TRY(like ? take_rates(job, optimizer, scheduler, error) : OPTSTATE_OK);

    const bool is_rate_set = ost_is_set(job->state, OST_OPTIMIZER "/param_groups/0/lr") ||
                             ost_is_set(job->state, OST_OPTIMIZER "/param_groups/0/initial_lr");
    if (own && (!is_rate_set || ost_map_get(scheduler, "base_lrs"))) {
        return OPTSTATE_OK;
    }
    return ost_state_warn(
        job->state, error,
        "torchtitan takes one step at the checkpoint's learning rate, and then goes on at step %" PRId64
        " of the schedule in its own config. Set the rate, the warm-up and the decay there",
        epoch + 1);
}

static OST_FALLIBLE warn_of_absent(const ost_titan_job *job, const char *name, const char *outcome,
                                   optstate_error *error) {
    return ost_map_get(job->root, name)
               ? OPTSTATE_OK
               : ost_state_warn(job->state, error,
                                "the source has no state of torchtitan's %s. Pass --checkpoint.exclude_from_loading %s "
                                "until the run has saved a step of its own; %s",
                                name, name, outcome);
}

/* Those of the source's run, and of --like's. Another trainer's data loader may have the same name. */
static OST_FALLIBLE add_objects(const ost_titan_job *job, optstate_error *error) {
    const ost_value *like = job->like ? ost_tree_find(job->like->root, OST_TITAN_FRAMEWORK) : NULL;
    const ost_value *const lists[] = {ost_map_get(job->own, "objects"), ost_map_get(like, "objects")};
    for (size_t list = 0; list < OST_COUNT_OF(lists); list++) {
        for (size_t i = 0; i < ost_value_count(lists[list]); i++) {
            const char *name = ost_value_as_string(lists[list]->items[i]);
            ost_value *object =
                name && (!list || strcmp(name, OST_TITAN_LOADER) != 0) ? object_of(job->state, name) : NULL;
            OST_NEED(!object || ost_map_get(job->root, name) || ost_map_set(job->arena, job->root, name, object),
                     error);
            if (name && list && strcmp(name, OST_TITAN_LOADER) != 0) {
                OST_TRY(warn_of_absent(job, name, "it starts afresh", error));
            }
        }
    }
    const int64_t ranks = ost_value_int_or(ost_map_get(ost_map_get(job->root, OST_TITAN_LOADER), "world_size"), 0);
    if (ranks && like && job->like->layout.dp && job->like->layout.dp != ranks) {
        OST_TRY(ost_state_warn(job->state, error,
                               "the data loader's state is for %" PRId64 " ranks, and --like's run has %d. Pass "
                               "--checkpoint.exclude_from_loading " OST_TITAN_LOADER
                               " until it has saved a step of its own; the data starts over",
                               ranks, job->like->layout.dp));
    }
    return warn_of_absent(job, OST_TITAN_LOADER, "the data starts over", error);
}

optstate_status ost_titan_add_progress(const ost_titan_job *job, const ost_optimizer *optimizer,
                                       optstate_error *error) {
    int64_t step = 0;
    OST_TRY(ost_titan_count_steps(job->state, optimizer, &step, error));
    OST_TRY(add_counters(job, step, error));
    OST_TRY(add_scheduler(job, optimizer, step, error));
    return add_objects(job, error);
}

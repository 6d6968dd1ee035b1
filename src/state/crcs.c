/* Checking the CRCs of the zip entries that are read from a state, mostly from the bytes that went by. */
#include "base/alloc.h"
#include "base/checked.h"
#include "base/pool.h"
#include "state/read_log.h"
#include "state/state.h"

#define MOST_RUNS 200000

struct ost_crc_watch {
    ost_arena arena;
    atomic_long runs_left;
    const ost_check **checks;
    size_t count;
    size_t capacity;
};

static optstate_status start_logs(struct ost_crc_watch *watch, const ost_check *checks, bool shared,
                                  optstate_error *error) {
    watch->runs_left = MOST_RUNS;
    for (const ost_check *check = checks; check; check = check->next) {
        if (check->crcs_of) {
            OST_NEED(OST_GROW(&watch->arena, watch->checks, watch->capacity, watch->count + 1), error);
            watch->checks[watch->count++] = check;
            ost_source *source = check->crcs_of;
            source->log = source->log ? source->log : ost_read_log_create(&watch->arena, &watch->runs_left, shared);
            OST_NEED(source->log, error);
        }
    }
    return OPTSTATE_OK;
}

optstate_status optstate_state_watch_crcs(optstate_state *state, bool shared, optstate_error *error) {
    OST_REQUIRE(state, "a state", error);
    ost_state_unwatch_crcs(state);
    state->crc_watch = ost_calloc(1, sizeof *state->crc_watch);
    OST_NEED(state->crc_watch, error);
    const optstate_status status = start_logs(state->crc_watch, state->checks, shared, error);
    if (status != OPTSTATE_OK) {
        ost_state_unwatch_crcs(state);
    }
    return status;
}

static optstate_status run_check(void *context, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const ost_check *check = ((const struct ost_crc_watch *)context)->checks[index];
    return check->run(check->context, NULL, error);
}

optstate_status optstate_state_check_crcs(optstate_state *state, const optstate_work_options *options,
                                          optstate_error *error) {
    OST_REQUIRE(state && state->crc_watch, "a state that optstate_state_watch_crcs was called on", error);
    struct ost_crc_watch *watch = state->crc_watch;
    for (size_t i = 0; i < watch->count; i++) {
        ost_read_log_close(watch->checks[i]->crcs_of->log);
    }
    const optstate_status status =
        ost_pool_run(ost_work_threads(options, 4 * OST_MIB), watch->count, run_check, watch, error);
    ost_state_unwatch_crcs(state);
    return status;
}

void ost_state_unwatch_crcs(ost_state *state) {
    struct ost_crc_watch *watch = state->crc_watch;
    if (watch) {
        for (size_t i = 0; i < watch->count; i++) {
            watch->checks[i]->crcs_of->log = NULL;
        }
        ost_arena_release(&watch->arena);
        ost_free(watch);
        state->crc_watch = NULL;
    }
}

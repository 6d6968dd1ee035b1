/* Checking the CRCs of the zip entries that are read from a state, mostly from the bytes that went by. */
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/cursor.h"
#include "base/hash.h"
#include "base/pool.h"
#include "state/look_ahead.h"
#include "state/read_log.h"
#include "state/state.h"

#define MOST_RUNS 200000
#define LOT_BITS 48

typedef struct watched {
    const ost_crc_group *group;
    size_t first; /* its place in the arrays that have a number for each entry */
} watched;

struct ost_crc_watch {
    ost_arena arena;
    atomic_long runs_left;
    watched *groups;
    size_t count;
    size_t capacity;
    size_t entry_count;
    int64_t *own;               /* 0 for the entries that this process leaves alone */
    int64_t *bids;              /* what the caller was lent */
    ost_source_reader *readers; /* of each thread: a distributed checkpoint has thousands of groups in a file */
};

static int compare_groups(const void *left, const void *right) {
    const ost_crc_group *a = ((const watched *)left)->group;
    const ost_crc_group *b = ((const watched *)right)->group;
    const int order = strcmp(a->source->path, b->source->path);
    return order ? order : (a->position > b->position) - (a->position < b->position);
}

static optstate_status start_logs(struct ost_crc_watch *watch, const ost_check *checks, optstate_error *error) {
    watch->runs_left = MOST_RUNS;
    for (const ost_check *check = checks; check; check = check->next) {
        if (check->crcs) {
            OST_NEED(OST_GROW(&watch->arena, watch->groups, watch->capacity, watch->count + 1), error);
            watch->groups[watch->count++].group = check->crcs;
            ost_source *source = check->crcs->source;
            source->log = source->log ? source->log : ost_read_log_create(&watch->arena, &watch->runs_left);
            OST_NEED(source->log, error);
        }
    }
    if (watch->count > 1) {
        qsort(watch->groups, watch->count, sizeof *watch->groups, compare_groups);
    }
    for (size_t i = 0; i < watch->count; i++) {
        watch->groups[i].first = watch->entry_count;
        watch->entry_count += watch->groups[i].group->count;
    }
    return OPTSTATE_OK;
}

optstate_status optstate_state_watch_crcs(optstate_state *state, optstate_error *error) {
    OST_REQUIRE(state, "a state", error);
    ost_state_unwatch_crcs(state);
    state->crc_watch = ost_calloc(1, sizeof *state->crc_watch);
    OST_NEED(state->crc_watch, error);
    const optstate_status status = start_logs(state->crc_watch, state->checks, error);
    if (status != OPTSTATE_OK) {
        ost_state_unwatch_crcs(state);
    }
    return status;
}

static optstate_status weigh_group(void *context, size_t index, int worker, optstate_error *error) {
    const struct ost_crc_watch *watch = context;
    const watched *item = &watch->groups[index];
    return item->group->weigh(item->group, &watch->readers[worker], watch->own + item->first, error);
}

static optstate_status test_group(void *context, size_t index, int worker, optstate_error *error) {
    const struct ost_crc_watch *watch = context;
    const watched *item = &watch->groups[index];
    for (size_t i = 0; i < item->group->count; i++) {
        if (watch->own[item->first + i]) {
            return item->group->test(item->group, &watch->readers[worker], watch->own + item->first, error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status visit_groups(struct ost_crc_watch *watch, const optstate_work_options *options,
                                    ost_task_fn visit, optstate_error *error) {
    const optstate_store *store = watch->count ? watch->groups->group->source->store : NULL;
    const int threads =
        store ? ost_request_threads(options, store->request_bytes) : ost_work_threads(options, 4 * OST_MIB);
    OST_NEED(watch->readers = OST_NEW(&watch->arena, ost_source_reader, (size_t)threads), error);
    const optstate_status status = ost_pool_run(threads, watch->count, visit, watch, error);
    for (int i = 0; i < threads; i++) {
        ost_source_reader_close(&watch->readers[i]);
    }
    return status;
}

void ost_crc_watch_close_logs(const struct ost_crc_watch *watch) {
    for (size_t i = 0; watch && i < watch->count; i++) {
        ost_read_log_close(watch->groups[i].group->source->log);
    }
}

static optstate_status weigh_entries(struct ost_crc_watch *watch, const optstate_work_options *options,
                                     optstate_error *error) {
    ost_crc_watch_close_logs(watch);
    watch->bids = NULL;
    watch->own = OST_NEW(&watch->arena, int64_t, watch->entry_count);
    OST_NEED(watch->own, error);
    return visit_groups(watch, options, weigh_group, error);
}

/* The rank that read most of an entry has least to read again. Lots spread the ties over the ranks, but all that read
 * the whole of it win, since it costs them nothing. */
static int64_t bid_for(uint64_t entry, int64_t share, int rank) {
    const uint64_t lot = ost_hash(&entry, sizeof entry, (uint64_t)rank) >> (64 - LOT_BITS);
    return share << LOT_BITS | (share == 0 || share == OST_ALL_READ ? 0 : (int64_t)lot);
}

optstate_status optstate_state_bid_for_crcs(optstate_state *state, int rank, int64_t **bids, size_t *count,
                                            optstate_error *error) {
    OST_REQUIRE(state && state->crc_watch, "a state that optstate_state_watch_crcs was called on", error);
    OST_REQUIRE(bids && count, "a place for the bids and their count", error);
    struct ost_crc_watch *watch = state->crc_watch;
    OST_TRY(weigh_entries(watch, NULL, error));
    *bids = watch->bids = OST_NEW(&watch->arena, int64_t, watch->entry_count);
    OST_NEED(watch->bids, error);
    *count = watch->entry_count;
    for (size_t i = 0; i < watch->entry_count; i++) {
        watch->bids[i] = watch->own[i] = bid_for(i, watch->own[i], rank);
    }
    return OPTSTATE_OK;
}

optstate_status optstate_state_check_crcs(optstate_state *state, const optstate_work_options *options,
                                          optstate_error *error) {
    OST_REQUIRE(state && state->crc_watch, "a state that optstate_state_watch_crcs was called on", error);
    struct ost_crc_watch *watch = state->crc_watch;
    optstate_status status = watch->bids ? OPTSTATE_OK : weigh_entries(watch, options, error);
    for (size_t i = 0; watch->bids && i < watch->entry_count; i++) {
        watch->own[i] = watch->own[i] < watch->bids[i] ? 0 : watch->own[i];
    }
    if (status == OPTSTATE_OK) {
        status = visit_groups(watch, options, test_group, error);
    }
    ost_state_unwatch_crcs(state);
    return status;
}

void ost_state_encode_reads(const ost_state *state, ost_buffer *out) {
    const struct ost_crc_watch *watch = state->crc_watch;
    for (size_t i = 0; watch && i < watch->count; i++) {
        const ost_read_log *log = watch->groups[i].group->source->log;
        if (i == 0 || log != watch->groups[i - 1].group->source->log) {
            ost_read_log_encode(log, i, out);
        }
    }
}

void ost_state_adopt_reads(ost_state *state, const void *data, size_t size) {
    const struct ost_crc_watch *watch = state->crc_watch;
    for (ost_cursor in = ost_cursor_over(data, size); watch && !in.failed && ost_cursor_left(&in) > 0;) {
        const uint64_t group = ost_cursor_varint(&in), begin = ost_cursor_varint(&in), end = ost_cursor_varint(&in);
        const uint32_t crc32 = (uint32_t)ost_cursor_varint(&in);
        if (!in.failed && group < watch->count) {
            ost_read_log_adopt(watch->groups[group].group->source->log, (ost_read_run){begin, end, crc32});
        }
    }
}

void ost_state_unwatch_crcs(ost_state *state) {
    struct ost_crc_watch *watch = state->crc_watch;
    if (watch) {
        for (size_t i = 0; i < watch->count; i++) {
            watch->groups[i].group->source->log = NULL;
        }
        ost_arena_release(&watch->arena);
        ost_free(watch);
        state->crc_watch = NULL;
    }
}

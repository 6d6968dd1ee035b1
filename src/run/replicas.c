#include "run/replicas.h"

#include <string.h>

#include "state/planner.h"
#include "state/view.h"
#include "training/attributes.h"

/* Of one rank, or of one file where ranks are not known. */
typedef struct tally {
    size_t listed;
    size_t trained;
    size_t different; /* of those that are trained */
} tally;

typedef struct replica {
    ost_subject subject;
    const char *path;
    tally *of_rank;
    bool is_trained;
    bool differs;
} replica;

typedef struct listing {
    ost_scan *scan;
    size_t most_a_rank;
    ost_value *writers; /* ranks and files' addresses, as the keys of a map */
    tally **tallies;    /* in the same order */
    size_t capacity;
    const char *name;
    const ost_tensor *tensor;
} listing;

static void compare_chunk(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                          size_t elems) {
    (void)context;
    (void)first;
    bool *differs = span->result;
    *differs |= memcmp(data[0], data[1], elems * optstate_dtype_bytes(span->tensors[0]->dtype)) != 0;
}

static tally *tally_of(listing *run, const ost_piece *piece) {
    ost_arena *arena = &run->scan->arena;
    ost_value writer = {.kind = OPTSTATE_INT, .integer = piece->rank >= 0 ? piece->rank : (intptr_t)piece->source};
    const int64_t known = ost_map_index(run->writers, &writer);
    const size_t count = run->writers->count;
    if (known >= 0) {
        return run->tallies[known];
    }
    ost_value *key = ost_value_int(arena, writer.integer);
    if (!OST_GROW(arena, run->tallies, run->capacity, count + 1) || !ost_map_put(arena, run->writers, key, key)) {
        return NULL;
    }
    return run->tallies[count] = OST_NEW(arena, tally, 1);
}

static optstate_status add_replica(void *context, const ost_piece *piece, optstate_error *error) {
    listing *run = context;
    ost_arena *arena = &run->scan->arena;
    tally *of_rank = tally_of(run, piece);
    OST_NEED(of_rank, error);
    if (run->most_a_rank && of_rank->listed == run->most_a_rank) {
        return OPTSTATE_OK;
    }
    const ost_value *role = ost_attribute(run->tensor, OST_ATTR_ROLE);
    const bool is_trained =
        optstate_dtype_is_float(run->tensor->dtype) && (!role || ost_value_is_string(role, "parameter"));
    const replica *about =
        ost_arena_copy(arena, &(replica){{run->name}, piece->source->path, of_rank, is_trained}, sizeof *about);
    OST_NEED(about, error);
    of_rank->listed++;
    of_rank->trained += is_trained;
    ost_piece alone = *piece;
    memset(alone.box.offset, 0, sizeof alone.box.offset);
    ost_tensor *used = NULL;
    ost_tensor *copy = NULL;
    OST_TRY(ost_view_slice(arena, run->tensor, &piece->box, &used, error));
    OST_TRY(ost_tensor_create(arena, used->dtype, used->ndim, used->shape, &copy, error));
    OST_TRY(ost_tensor_add(arena, copy, &alone, error));
    OST_TRY(ost_tensor_seal(arena, used, error));
    OST_TRY(ost_tensor_seal(arena, copy, error));
    return ost_scan_add(run->scan, used, copy, about, error);
}

optstate_status ost_replicas_list(const ost_state *state, size_t most_a_rank, ost_scan *scan, optstate_error *error) {
    scan->visit = compare_chunk;
    scan->result_bytes = sizeof(bool);
    listing run = {scan, most_a_rank, ost_value_new(&scan->arena, OPTSTATE_MAP)};
    OST_NEED(run.writers, error);
    for (size_t i = 0; i < state->leaves->count; i++) {
        run.name = state->leaves->keys[i]->text;
        run.tensor = ost_value_as_tensor(state->leaves->items[i]);
        if (run.tensor) {
            const ost_box whole = ost_tensor_box(run.tensor);
            OST_TRY(ost_plan_replicas(run.tensor, &whole, add_replica, &run, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_replicas_judge(ost_state *state, const ost_scan *scan, bool is_one_save, optstate_error *error) {
    const char *warned_of = NULL;
    for (size_t i = 0; i < scan->count; i++) {
        replica *about = (replica *)scan->spans[i].subject;
        if (!*(const bool *)scan->spans[i].result || about->differs) {
            continue;
        }
        about->differs = true;
        about->of_rank->different += about->is_trained;
        if (!is_one_save && 2 * about->of_rank->different > about->of_rank->trained) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "most of one rank's copies of trained tensors are not those of the lowest rank, such as %s "
                            "in %s: the files are from two different saves, or the ranks drifted apart",
                            about->subject.name, about->path);
        }
        if (about->subject.name != warned_of) {
            OST_TRY(ost_state_warn(state, error,
                                   "the ranks' copies of %s differ: that in %s is not the one of the lowest rank, "
                                   "which is used",
                                   about->subject.name, about->path));
            warned_of = about->subject.name;
        }
    }
    return OPTSTATE_OK;
}

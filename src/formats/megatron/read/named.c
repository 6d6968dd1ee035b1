/* Optimizer state under its weight's key: fully_reshardable, fully_sharded_model_space, and that of a plain optimizer.
 */
#include <string.h>

#include "formats/megatron/read/modules.h"
#include "state/planner.h"
#include "state/view.h"

#define PREFIX "optimizer.state."

/* fully_sharded_model_space has the count of the ranks' blocks on each axis, and then one block, flattened. */
static bool is_grid_of(const ost_tensor *grid, const ost_tensor *weight, size_t most_blocks) {
    bool fits = grid->ndim == weight->ndim + 1 && grid->elems == weight->elems && grid->elems > 0 &&
                (uint64_t)(grid->elems / grid->shape[weight->ndim]) <= most_blocks;
    for (int axis = 0; fits && axis < weight->ndim; axis++) {
        fits = weight->shape[axis] % grid->shape[axis] == 0;
    }
    return fits;
}

static optstate_status join_blocks(ost_arena *arena, ost_tensor *grid, const ost_tensor *weight, ost_tensor **whole,
                                   optstate_error *error) {
    const int64_t block_elems = grid->shape[weight->ndim];
    OST_TRY(ost_tensor_seal(arena, grid, error));
    OST_TRY(ost_tensor_create(arena, grid->dtype, weight->ndim, weight->shape, whole, error));
    for (int64_t begin = 0; begin < grid->elems; begin += block_elems) {
        ost_box box = {weight->ndim};
        int64_t block = begin / block_elems;
        for (int axis = weight->ndim - 1; axis >= 0; block /= grid->shape[axis--]) {
            box.extent[axis] = weight->shape[axis] / grid->shape[axis];
            box.offset[axis] = block % grid->shape[axis] * box.extent[axis];
        }
        OST_TRY(ost_view_paste_flat(arena, *whole, &box, 0, grid, begin, block_elems, error));
    }
    return OPTSTATE_OK;
}

typedef struct comparison {
    ost_mgr_reader *reader;
    const char *key;
    const ost_tensor *weight;
    const ost_tensor *master;
    ost_mgr_sample sample;
} comparison;

static optstate_status compare_ends(void *context, const ost_piece *piece, optstate_error *error) {
    comparison *at = context;
    const int64_t elems = ost_box_elems(&piece->box);
    const int64_t count = ost_mgr_sample_elems(at->key, at->weight, elems);
    for (int64_t begin = 0;; begin = elems - count) {
        OST_TRY(ost_mgr_sample_span(at->reader, (ost_mgr_span){at->weight, &piece->box, begin},
                                    (ost_mgr_span){at->master, &piece->box, begin}, count, &at->sample, error));
        if (begin == elems - count) {
            return OPTSTATE_OK;
        }
    }
}

/* Megatron can cut this form out of its buffers at the wrong offsets, from any bucket of any rank on. A chunk is one
 * rank's part of one layer's parameter, so each is looked at. */
static optstate_status look_for_shift(ost_mgr_reader *reader, const char *key, const ost_tensor *weight,
                                      ost_tensor *master, optstate_error *error) {
    comparison at = {reader, key, weight, master};
    const ost_box whole = ost_tensor_box(master);
    OST_TRY(ost_tensor_seal(reader->arena, master, error));
    /* A gap is reported when the state is finished. */
    if (reader->damage || !ost_mgr_rounds_from(weight, master->dtype) ||
        ost_tensor_check_coverage(master, NULL) != OPTSTATE_OK) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_plan_overlaps(master, &whole, compare_ends, &at, error));
    if (at.sample.disagrees && ost_mgr_flag(reader, "use_precision_aware_optimizer")) {
        return OST_MGR_UNREAD(reader, error,
                              "the master of %s does not round to its weight, as a precision-aware optimizer's "
                              "remainders do not",
                              key);
    }
    return !at.sample.disagrees
               ? OPTSTATE_OK
               : OST_MGR_DAMAGE(reader, error,
                                "the master of %s does not round to its weight. Megatron saves the form "
                                "fully_reshardable shifted where --overlap-grad-reduce pads its buckets, and that "
                                "cannot be undone; or the files are damaged, or from two different saves",
                                key);
}

static optstate_status take_state(ost_mgr_reader *reader, const ost_dcp_item *item, const char *rest,
                                  optstate_error *error) {
    const size_t kind_size = strcspn(rest, ".");
    const char *kind = ost_arena_copy(&reader->index.scratch, rest, kind_size);
    const char *key = rest + kind_size + (rest[kind_size] != '\0');
    const ost_tensor *weight = ost_value_as_tensor(ost_map_get(reader->weights, key));
    ost_tensor *tensor = item->tensor;
    OST_NEED(kind, error);
    if (!weight) {
        return OST_MGR_UNREAD(reader, error, "%s is the state of no weight in the folder", item->key);
    }
    if (is_grid_of(tensor, weight, reader->index.chunk_count)) {
        OST_TRY(join_blocks(reader->arena, item->tensor, weight, &tensor, error));
    } else if (!ost_tensor_has_shape(tensor, weight->ndim, weight->shape)) {
        return OST_MGR_UNREAD(reader, error, "%s has the shape %s, and its weight %s", item->key,
                              ost_shape_format(tensor->ndim, tensor->shape).text,
                              ost_shape_format(weight->ndim, weight->shape).text);
    }
    ost_value *states = ost_mgr_states_of(reader, key);
    const char *name = ost_mgr_state_name(kind);
    if (ost_map_get(states, name)) {
        return OST_MGR_UNREAD(reader, error, "it has the %s of %s twice", name, key);
    }
    if (strcmp(name, "master") == 0 && !optstate_dtype_is_float(tensor->dtype)) {
        return OST_MGR_UNREAD(reader, error, "the masters are remainders of the weights, as %s", item->key);
    }
    OST_NEED(ost_map_set(reader->arena, states, name, ost_value_tensor(reader->arena, tensor)), error);
    return strcmp(kind, "param") == 0 ? look_for_shift(reader, key, weight, tensor, error) : OPTSTATE_OK;
}

optstate_status ost_mgr_read_named(ost_mgr_reader *reader, optstate_error *error) {
    const ost_dcp_index *index = &reader->index;
    for (size_t i = 0; i < index->keys->count && !reader->unread; i++) {
        const char *key = ost_mgr_unchained(index->items[i].key, NULL);
        if (index->items[i].tensor && ost_starts_with(key, PREFIX)) {
            OST_TRY(take_state(reader, &index->items[i], key + strlen(PREFIX), error));
        }
    }
    return OPTSTATE_OK;
}

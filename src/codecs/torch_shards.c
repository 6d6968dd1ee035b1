#include "codecs/torch_shards.h"

#include "state/view.h"

/* A shard's attribute: the axis on which it has yet to be placed, or -1. With the former, the rank's own tensor. */
#define SHARD_AXIS "torch.shard_axis"
#define SHARD_LOCAL "torch.shard_local"

ost_value *ost_shard_value(ost_arena *arena, const ost_shard_node *node) {
    const bool is_marked =
        ost_attribute_set(arena, node->whole, SHARD_AXIS, ost_value_int(arena, node->unplaced_axis)) &&
        (node->unplaced_axis < 0 || ost_attribute_set(arena, node->whole, SHARD_LOCAL, node->local));
    return is_marked ? ost_value_tensor(arena, node->whole) : NULL;
}

bool ost_is_shard(const ost_tensor *tensor) {
    return ost_attribute(tensor, SHARD_AXIS);
}

/* Only the mesh's last axis cuts it, so the ranks' shards follow each other, and then start over. */
static optstate_status place_next(ost_arena *arena, ost_shard_join *join, ost_tensor *local, int axis, int rank,
                                  optstate_error *error) {
    if (!local->elems || local->ndim != join->whole->ndim) {
        return OPTSTATE_OK;
    }
    if (join->filled == join->whole->shape[axis]) {
        join->filled = 0;
        join->shards = join->shards ? join->shards : rank;
    }
    int64_t at[OPTSTATE_MAX_DIMS] = {0};
    at[axis] = join->filled;
    ost_tensor_set_rank(local, rank);
    OST_TRY(ost_view_paste(arena, join->whole, at, local, NULL, error));
    join->filled += local->shape[axis];
    return OPTSTATE_OK;
}

optstate_status ost_shard_join_add(ost_arena *arena, ost_shard_join *join, ost_tensor *part, int rank,
                                   optstate_error *error) {
    if (!join->whole) {
        OST_TRY(ost_tensor_create(arena, part->dtype, part->ndim, part->shape, &join->whole, error));
        join->is_sharded = ost_is_shard(part);
    }
    const ost_tensor *whole = join->whole;
    if (part->dtype != whole->dtype || !ost_tensor_has_shape(part, whole->ndim, whole->shape) ||
        ost_is_shard(part) != join->is_sharded) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "it is %s %s%s here, and %s %s%s on a lower rank. The files are not of one save",
                        optstate_dtype_torch_name(part->dtype), ost_shape_format(part->ndim, part->shape).text,
                        ost_is_shard(part) ? " in shards" : "", optstate_dtype_torch_name(whole->dtype),
                        ost_shape_format(whole->ndim, whole->shape).text, join->is_sharded ? " in shards" : "");
    }
    ost_tensor *local = ost_value_as_tensor(ost_attribute(part, SHARD_LOCAL));
    if (local) {
        return place_next(arena, join, local, (int)ost_attribute(part, SHARD_AXIS)->integer, rank, error);
    }
    ost_tensor_set_rank(part, rank);
    return ost_view_paste(arena, join->whole, NULL, part, NULL, error);
}

static optstate_status clone_tensors(ost_arena *arena, ost_value *value, optstate_error *error) {
    if (value->kind == OPTSTATE_TENSOR) {
        if (ost_is_shard(value->tensor)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "it holds a distributed tensor in a place where none is joined");
        }
        return ost_view_cast(arena, value->tensor, value->tensor->dtype, &value->tensor, error);
    }
    for (size_t i = 0; i < ost_value_count(value); i++) {
        OST_TRY(ost_value_has_keys(value) ? clone_tensors(arena, value->keys[i], error) : OPTSTATE_OK);
        OST_TRY(clone_tensors(arena, value->items[i], error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_torch_keep(ost_arena *arena, const ost_value *value, ost_value **kept, optstate_error *error) {
    OST_NEED(*kept = ost_value_copy(arena, value), error);
    return clone_tensors(arena, *kept, error);
}

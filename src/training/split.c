#include "training/split.h"

#include <inttypes.h>

#include "base/checked.h"
#include "state/view.h"
#include "training/attributes.h"

ost_split ost_split_of(const ost_tensor *weight) {
    const ost_value *axis = ost_attribute(weight, OST_ATTR_SPLIT_AXIS);
    const int64_t number = ost_value_int_or(axis, OST_REPLICATED);
    const bool is_cut = number >= 0 && number < OPTSTATE_MAX_DIMS;
    return (ost_split){
        .known = is_cut || ost_value_is(axis, OPTSTATE_NONE),
        .axis = is_cut ? (int)number : OST_REPLICATED,
        .fused = ost_attribute(weight, OST_ATTR_FUSED_SIZES),
        .sizes = ost_attribute(weight, OST_ATTR_SPLIT_SIZES),
    };
}

static bool is_replicated(ost_split split, const ost_tensor *tensor) {
    return split.axis == OST_REPLICATED || tensor->ndim == 0;
}

static optstate_status check_axis(ost_split split, const ost_tensor *tensor, optstate_error *error) {
    if (!split.known) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "its split is not known; give it with --plan");
    }
    if (!is_replicated(split, tensor) && split.axis >= tensor->ndim) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "it is split on axis %d, but its shape is %s", split.axis,
                        ost_shape_format(tensor->ndim, tensor->shape).text);
    }
    return OPTSTATE_OK;
}

/* The sum of a list of lengths, or -1 if it is something else. */
static int64_t sum_of(const ost_value *lengths) {
    int64_t sum = 0;
    for (size_t i = 0; i < ost_value_count(lengths); i++) {
        const int64_t length = ost_value_int_or(lengths->items[i], -1);
        if (length < 0 || !OST_CHECKED_ADD(sum, length, &sum)) {
            return -1;
        }
    }
    return sum;
}

static size_t fused_count(ost_split split) {
    return OST_MAX(ost_value_count(split.fused), 1);
}

/* How much of `length`, a rank's or the whole axis, belongs to one fused part. */
static optstate_status fused_share(ost_split split, size_t part, int64_t length, int64_t *share,
                                   optstate_error *error) {
    if (fused_count(split) == 1) {
        *share = length;
        return OPTSTATE_OK;
    }
    const int64_t sum = sum_of(split.fused);
    if (sum <= 0 || !OST_CHECKED_MUL(split.fused->items[part]->integer, length, share) || *share % sum != 0) {
        char sizes[120];
        optstate_value_format(split.fused, sizes, sizeof sizes);
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "a length of %" PRId64 " on axis %d cannot be divided into fused parts in the ratio %s", length,
                        split.axis, sizes);
    }
    *share /= sum;
    return OPTSTATE_OK;
}

static optstate_status record_fused(ost_arena *arena, ost_split split, ost_tensor *weight, optstate_error *error) {
    ost_value *lengths = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t part = 0; part < fused_count(split); part++) {
        int64_t share = 0;
        OST_TRY(fused_share(split, part, weight->shape[split.axis], &share, error));
        OST_NEED(ost_list_append(arena, lengths, ost_value_int(arena, share)), error);
    }
    OST_NEED(ost_attribute_set(arena, weight, OST_ATTR_FUSED_SIZES, lengths), error);
    return OPTSTATE_OK;
}

optstate_status ost_split_record(ost_arena *arena, ost_split split, ost_tensor *const *parts, size_t ranks,
                                 ost_tensor *weight, optstate_error *error) {
    OST_TRY(check_axis(split, weight, error));
    if (is_replicated(split, weight)) {
        OST_NEED(ost_attribute_set(arena, weight, OST_ATTR_SPLIT_AXIS, ost_value_new(arena, OPTSTATE_NONE)), error);
        return OPTSTATE_OK;
    }
    OST_NEED(ost_attribute_set(arena, weight, OST_ATTR_SPLIT_AXIS, ost_value_int(arena, split.axis)), error);
    OST_TRY(fused_count(split) > 1 ? record_fused(arena, split, weight, error) : OPTSTATE_OK);
    bool equal = true;
    for (size_t rank = 0; rank < ranks; rank++) {
        equal &= parts[rank]->shape[split.axis] == parts[0]->shape[split.axis];
    }
    if (equal) {
        return OPTSTATE_OK;
    }
    ost_value *lengths = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t rank = 0; rank < ranks; rank++) {
        OST_NEED(ost_list_append(arena, lengths, ost_value_int(arena, parts[rank]->shape[split.axis])), error);
    }
    OST_NEED(ost_attribute_set(arena, weight, OST_ATTR_SPLIT_SIZES, lengths), error);
    return OPTSTATE_OK;
}

/* Checks that the parts fit together, and gives the box of the whole. */
static optstate_status measure(ost_split split, ost_tensor *const *parts, size_t ranks, ost_box *whole,
                               optstate_error *error) {
    const ost_tensor *first = parts[0];
    const int axis = is_replicated(split, first) ? OST_REPLICATED : split.axis;
    *whole = ost_tensor_box(first);
    for (size_t rank = 1; rank < ranks; rank++) {
        const ost_tensor *part = parts[rank];
        bool fits = part->dtype == first->dtype && part->ndim == first->ndim;
        for (int i = 0; fits && i < first->ndim; i++) {
            fits = i == axis ? OST_CHECKED_ADD(whole->extent[i], part->shape[i], &whole->extent[i])
                             : part->shape[i] == first->shape[i];
        }
        if (!fits) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "it is %s %s on tensor-parallel rank 0 and %s %s on rank %zu, %s",
                            optstate_dtype_name(first->dtype), ost_shape_format(first->ndim, first->shape).text,
                            optstate_dtype_name(part->dtype), ost_shape_format(part->ndim, part->shape).text, rank,
                            axis == OST_REPLICATED ? "but should be replicated" : "which cannot be joined");
        }
    }
    return OPTSTATE_OK;
}

static optstate_status interleave(ost_arena *arena, ost_split split, ost_tensor *const *parts, size_t ranks,
                                  ost_tensor *whole, optstate_error *error) {
    const int axis = split.axis;
    int64_t *taken = OST_NEW(arena, int64_t, ranks);
    OST_NEED(taken, error);
    int64_t at[OPTSTATE_MAX_DIMS] = {0};
    for (size_t part = 0; part < fused_count(split); part++) {
        for (size_t rank = 0; rank < ranks; rank++) {
            ost_box box = ost_tensor_box(parts[rank]);
            box.offset[axis] = taken[rank];
            OST_TRY(fused_share(split, part, parts[rank]->shape[axis], &box.extent[axis], error));
            OST_TRY(ost_view_paste(arena, whole, at, parts[rank], &box, error));
            taken[rank] += box.extent[axis];
            at[axis] += box.extent[axis];
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_split_join(ost_arena *arena, ost_split split, ost_tensor *const *parts, size_t ranks,
                               ost_tensor **whole, optstate_error *error) {
    ost_box box;
    OST_TRY(check_axis(split, parts[0], error));
    OST_TRY(measure(split, parts, ranks, &box, error));
    ost_tensor *joined = NULL;
    OST_TRY(ost_tensor_create(arena, parts[0]->dtype, box.ndim, box.extent, &joined, error));
    if (is_replicated(split, joined)) {
        for (size_t rank = 0; rank < ranks; rank++) {
            OST_TRY(ost_view_paste(arena, joined, NULL, parts[rank], NULL, error));
        }
    } else {
        OST_TRY(interleave(arena, split, parts, ranks, joined, error));
    }
    *whole = joined;
    return OPTSTATE_OK;
}

/* A rank's length on the axis, and the sum of those before it. */
static optstate_status find_share(ost_split split, int64_t total, int rank, int ranks, int64_t *before, int64_t *length,
                                  optstate_error *error) {
    if (ost_value_count(split.sizes) == (size_t)ranks && sum_of(split.sizes) == total) {
        *before = 0;
        for (int lower = 0; lower < rank; lower++) {
            *before += split.sizes->items[lower]->integer;
        }
        *length = split.sizes->items[rank]->integer;
        return OPTSTATE_OK;
    }
    if (total % ranks != 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "its length of %" PRId64
                        " on axis %d cannot be divided among %d tensor-parallel ranks; choose another --tp",
                        total, split.axis, ranks);
    }
    *length = total / ranks;
    *before = *length * rank;
    return OPTSTATE_OK;
}

optstate_status ost_split_cut(ost_arena *arena, ost_split split, const ost_tensor *whole, int rank, int ranks,
                              ost_tensor **part, optstate_error *error) {
    ost_box box = ost_tensor_box(whole);
    OST_TRY(ranks > 1 ? check_axis(split, whole, error) : OPTSTATE_OK);
    if (ranks <= 1 || is_replicated(split, whole)) {
        return ost_view_slice(arena, whole, &box, part, error);
    }
    const int axis = split.axis;
    int64_t before = 0;
    int64_t length = 0;
    OST_TRY(find_share(split, whole->shape[axis], rank, ranks, &before, &length, error));
    box.extent[axis] = length;
    OST_TRY(ost_tensor_create(arena, whole->dtype, box.ndim, box.extent, part, error));
    int64_t at[OPTSTATE_MAX_DIMS] = {0};
    int64_t start = 0;
    for (size_t fused = 0; fused < fused_count(split); fused++) {
        int64_t fused_length = 0;
        OST_TRY(fused_share(split, fused, whole->shape[axis], &fused_length, error));
        OST_TRY(fused_share(split, fused, before, &box.offset[axis], error));
        OST_TRY(fused_share(split, fused, length, &box.extent[axis], error));
        box.offset[axis] += start;
        OST_TRY(ost_view_paste(arena, *part, at, whole, &box, error));
        at[axis] += box.extent[axis];
        start += fused_length;
    }
    return OPTSTATE_OK;
}

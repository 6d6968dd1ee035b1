#include "training/layout/steps.h"

#include <inttypes.h>

#include "base/checked.h"
#include "state/view.h"

static optstate_status check_division(const ost_tensor *tensor, int axis, int64_t groups, int64_t shares,
                                      optstate_error *error) {
    if (axis >= tensor->ndim || groups < 1 || shares < 1 || tensor->shape[axis] % groups ||
        tensor->shape[axis] / groups % shares) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "axis %d of the shape %s cannot be cut into %" PRId64 " x %" PRId64 " equal parts", axis,
                        ost_shape_format(tensor->ndim, tensor->shape).text, groups, shares);
    }
    return OPTSTATE_OK;
}

/* Copies a stretch of `length` from each group, where the groups of the two tensors are of other lengths. */
static optstate_status paste_stretches(ost_arena *arena, ost_tensor *to, int64_t to_begin, const ost_tensor *from,
                                       int64_t from_begin, int axis, int64_t groups, int64_t length,
                                       optstate_error *error) {
    ost_box box = ost_tensor_box(from);
    int64_t at[OPTSTATE_MAX_DIMS] = {0};
    box.extent[axis] = length;
    for (int64_t group = 0; length && group < groups; group++) {
        box.offset[axis] = group * (from->shape[axis] / groups) + from_begin;
        at[axis] = group * (to->shape[axis] / groups) + to_begin;
        OST_TRY(ost_view_paste(arena, to, at, from, &box, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_step_split(ost_arena *arena, const ost_tensor *fused, int axis, int64_t groups,
                               const int64_t *shares, size_t count, ost_tensor **parts, optstate_error *error) {
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        total += shares[i];
    }
    OST_TRY(check_division(fused, axis, groups, total, error));
    ost_box part = ost_tensor_box(fused);
    const int64_t unit = fused->shape[axis] / groups / total;
    int64_t begin = 0;
    for (size_t i = 0; i < count; i++) {
        part.extent[axis] = groups * shares[i] * unit;
        OST_TRY(ost_tensor_create(arena, fused->dtype, part.ndim, part.extent, &parts[i], error));
        OST_TRY(paste_stretches(arena, parts[i], 0, fused, begin, axis, groups, shares[i] * unit, error));
        begin += shares[i] * unit;
    }
    return OPTSTATE_OK;
}

optstate_status ost_step_join(ost_arena *arena, ost_tensor *const *parts, size_t count, int axis, int64_t groups,
                              ost_tensor **fused, optstate_error *error) {
    /* Concatenating checks the parts, and gives the shape. */
    ost_tensor *joined = NULL;
    OST_TRY(ost_view_concat(arena, parts, count, axis, &joined, error));
    if (groups != 1) {
        OST_TRY(ost_tensor_create(arena, joined->dtype, joined->ndim, joined->shape, &joined, error));
        int64_t begin = 0;
        for (size_t i = 0; i < count; i++) {
            OST_TRY(check_division(parts[i], axis, groups, 1, error));
            const int64_t length = parts[i]->shape[axis] / groups;
            OST_TRY(paste_stretches(arena, joined, begin, parts[i], 0, axis, groups, length, error));
            begin += length;
        }
    }
    *fused = joined;
    return OPTSTATE_OK;
}

optstate_status ost_step_permute(ost_arena *arena, const ost_tensor *from, int64_t groups, int64_t across,
                                 ost_tensor **view, optstate_error *error) {
    OST_TRY(check_division(from, 0, groups, across, error));
    const int64_t rows = from->shape[0];
    const int64_t shape[] = {groups, across, rows / groups / across, rows ? from->elems / rows : 0};
    ost_tensor *cube = NULL, *turned = NULL;
    OST_TRY(ost_view_reshape(arena, from, 0, OST_COUNT_OF(shape), shape, &cube, error));
    OST_TRY(ost_view_transpose(arena, cube, 1, 2, &turned, error));
    return ost_view_reshape(arena, turned, 0, from->ndim, from->shape, view, error);
}

optstate_status ost_step_pad(ost_arena *arena, const ost_tensor *from, int64_t rows, ost_tensor **view,
                             optstate_error *error) {
    OST_TRY(check_division(from, 0, 1, 1, error));
    ost_box kept = ost_tensor_box(from), added = kept;
    added.extent[0] = rows;
    OST_TRY(ost_tensor_create(arena, from->dtype, added.ndim, added.extent, view, error));
    added.offset[0] = kept.extent[0] = OST_MIN(rows, from->shape[0]);
    added.extent[0] -= kept.extent[0];
    OST_TRY(ost_view_paste(arena, *view, NULL, from, &kept, error));
    return ost_view_paste_zeros(arena, *view, &added, error);
}

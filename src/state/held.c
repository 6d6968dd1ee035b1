#include "state/held.h"

#include <inttypes.h>

#include "kernels/cast.h"
#include "state/state.h"

static optstate_status check_storage(const ost_tensor *tensor, const optstate_piece *piece, bool wanted,
                                     const ost_region *region, optstate_error *error) {
    const optstate_dtype to = wanted ? region->dtype : tensor->dtype;
    const optstate_dtype from = wanted ? tensor->dtype : region->dtype;
    if (optstate_dtype_bytes(region->dtype) == 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a piece has the unknown dtype number %d", (int)region->dtype);
    }
    if (to != from && !ost_cast_supported(to, from)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "elements of dtype %s cannot be cast to %s",
                        optstate_dtype_name(from), optstate_dtype_name(to));
    }
    if (region->begin == region->end) {
        return OPTSTATE_OK;
    }
    if (!piece->data && (wanted ? !piece->stream.write : !piece->stream.read)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a piece needs either data or a stream that can %s",
                        wanted ? "write" : "read");
    }
    int64_t span;
    if (piece->strides && (piece->flat || !piece->data || !ost_strided_span(&region->box, piece->strides, &span))) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "strides are only for a whole box in memory, and none is negative");
    }
    for (int axis = 0; wanted && piece->strides && axis < region->box.ndim; axis++) {
        if (piece->strides[axis] == 0 && region->box.extent[axis] > 1) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "axis %d has the stride 0, so its elements would overwrite each other; read into a copy",
                            axis);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_region_of(const ost_tensor *tensor, const optstate_piece *piece, bool wanted, ost_region *region,
                              optstate_error *error) {
    if (!tensor || !piece) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a piece and its tensor must not be NULL");
    }
    *region = (ost_region){ost_box_whole(tensor->ndim, piece->extent ? piece->extent : tensor->shape),
                           .dtype = piece->dtype ? piece->dtype : tensor->dtype};
    bool empty = false;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        region->box.offset[axis] = piece->offset ? piece->offset[axis] : 0;
        empty |= region->box.extent[axis] == 0;
    }
    /* Frameworks put an empty shard anywhere, past the end too. */
    if (!empty && !ost_box_fits(&region->box, tensor->ndim, tensor->shape)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the piece %s lies outside its tensor of shape %s",
                        ost_box_format(&region->box).text, ost_shape_format(tensor->ndim, tensor->shape).text);
    }
    const int64_t elems = empty ? 0 : ost_box_elems(&region->box);
    region->begin = piece->flat ? piece->begin : 0;
    region->end = piece->flat ? piece->end : elems;
    if (region->begin < 0 || region->begin > region->end || region->end > elems) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the elements %" PRId64 " to %" PRId64 " are not within the box %s", region->begin, region->end,
                        ost_box_format(&region->box).text);
    }
    return check_storage(tensor, piece, wanted, region, error);
}

optstate_status optstate_tensor_add_piece(optstate_state *state, optstate_tensor *tensor, const optstate_piece *piece,
                                          optstate_error *error) {
    OST_REQUIRE(state, "a state", error);
    ost_region region;
    OST_TRY(ost_region_of(tensor, piece, false, &region, error));
    const int holders = piece->holders ? piece->holders : 1;
    if (piece->holder < 0 || piece->holder >= holders) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a piece cannot have holder %d of %d", piece->holder, holders);
    }
    if (region.begin == region.end) {
        return OPTSTATE_OK;
    }
    ost_arena *arena = &state->arena;
    ost_piece part = {.dtype = region.dtype, .rank = -1};
    part.source = piece->data ? ost_source_memory(arena, "memory", piece->data, UINT64_MAX)
                              : ost_source_stream(arena, "a stream", &piece->stream, UINT64_MAX);
    ost_row_major_strides(tensor->ndim, region.box.extent, part.strides);
    for (int axis = 0; piece->strides && axis < tensor->ndim; axis++) {
        part.strides[axis] = piece->strides[axis];
    }
    state->leaves = NULL;
    while (ost_box_next_part(&region.box, &region.begin, region.end, &part.box)) {
        ost_held *held = OST_NEW(arena, ost_held, 1);
        OST_NEED(held, error);
        OST_TRY(ost_tensor_add(arena, tensor, &part, error));
        *held = (ost_held){part, piece->holder, holders, piece->lazy, piece->stable};
        *(tensor->held ? &tensor->held->last->next : &tensor->held) = held;
        tensor->held->last = held;
        part.byte_offset += (uint64_t)ost_box_elems(&part.box) * optstate_dtype_bytes(part.dtype);
    }
    return OPTSTATE_OK;
}

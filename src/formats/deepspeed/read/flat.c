#include "formats/deepspeed/read/flat.h"

#include "base/checked.h"
#include "state/view.h"

typedef struct placed {
    const ost_dsr_span *spans;
    optstate_dtype dtype;
    ost_dsr_place place;
} placed;

bool ost_dsr_span_of(const ost_torch_file *file, const ost_value *value, ost_dsr_span *span) {
    const ost_tensor *tensor = ost_value_as_tensor(value);
    const ost_torch_view *view = tensor ? ost_torch_view_of(file, tensor) : NULL;
    if (!view) {
        return false;
    }
    int64_t stride = 1;
    for (int axis = tensor->ndim - 1; axis >= 0 && tensor->elems > 0; axis--) {
        if (tensor->shape[axis] > 1 && view->strides[axis] != stride) {
            return false;
        }
        stride *= tensor->shape[axis];
    }
    span->source = view->storage->source;
    span->byte_offset = view->storage->byte_offset + (uint64_t)view->offset * optstate_dtype_bytes(tensor->dtype);
    span->elems = tensor->elems;
    return true;
}

int64_t ost_dsr_flat_elems(const ost_dsr_flat *flat) {
    int64_t elems = 0;
    for (size_t i = 0; i < flat->count; i++) {
        int64_t sum = 0;
        if (!OST_CHECKED_ADD(elems, flat->spans[i].elems, &sum)) {
            break;
        }
        elems = sum;
        if (flat->spans[i].elems < flat->span_elems) {
            break;
        }
    }
    return elems;
}

static optstate_status find_pieces(const ost_tensor *tensor, const ost_box *box, ost_piece_fn visit, void *context,
                                   optstate_error *error) {
    const placed *where = tensor->finder;
    const ost_dsr_place place = where->place;
    if (ost_box_elems(box) == 0) {
        return OPTSTATE_OK;
    }
    const ost_box whole = ost_tensor_box(tensor);
    ost_piece piece = {.dtype = where->dtype};
    ost_row_major_strides(tensor->ndim, tensor->shape, piece.strides);
    const int64_t first = ost_box_distance(&whole, box, piece.strides);
    int64_t last = first;
    for (int axis = 0; axis < box->ndim; axis++) {
        last += (box->extent[axis] - 1) * piece.strides[axis];
    }
    for (int64_t i = (place.begin + first) / place.stride; i <= (place.begin + last) / place.stride; i++) {
        const ost_dsr_span *span = &where->spans[i];
        const int64_t span_begin = i * place.stride - place.begin; /* counted from the tensor's first element */
        const int64_t end = OST_MIN(span_begin + place.stride, tensor->elems);
        int64_t next = OST_MAX(span_begin, 0);
        piece.source = span->source;
        piece.rank = span->rank;
        for (int64_t begin = next; ost_box_next_part(&whole, &next, end, &piece.box); begin = next) {
            const uint64_t position = (uint64_t)(place.offset + begin - span_begin);
            piece.byte_offset = span->byte_offset + position * optstate_dtype_bytes(where->dtype);
            OST_TRY(visit(context, &piece, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_flat_tensor(ost_arena *arena, const ost_dsr_flat *flat, ost_dsr_place place, int ndim,
                                    const int64_t *shape, ost_tensor **tensor, optstate_error *error) {
    placed *where = OST_NEW(arena, placed, 1);
    OST_NEED(where, error);
    *where = (placed){flat->spans, flat->dtype, place};
    OST_TRY(ost_tensor_create(arena, flat->dtype, ndim, shape, tensor, error));
    (*tensor)->finder = where;
    (*tensor)->find_pieces = find_pieces;
    /* A zip that was repacked must be read in order, which the engine learns only from a view's stored pieces. */
    const ost_source *source = flat->spans[0].source;
    const ost_box whole = ost_tensor_box(*tensor);
    return source && source->kind == OST_SOURCE_STREAM ? ost_view_slice(arena, *tensor, &whole, tensor, error)
                                                       : OPTSTATE_OK;
}

optstate_status ost_dsr_flat_whole(ost_arena *arena, const ost_dsr_flat *flat, ost_tensor **tensor,
                                   optstate_error *error) {
    const int64_t elems = ost_dsr_flat_elems(flat);
    OST_TRY(ost_dsr_flat_tensor(arena, flat, (ost_dsr_place){.stride = flat->span_elems}, 1, &elems, tensor, error));
    return ost_tensor_seal(arena, *tensor, error);
}

optstate_status ost_dsr_cast(ost_arena *arena, const ost_tensor *from, optstate_dtype dtype, ost_tensor **view,
                             optstate_error *error) {
    if (from->find_pieces != find_pieces || !optstate_dtype_is_float(dtype) || !optstate_dtype_is_float(from->dtype)) {
        return ost_view_cast(arena, from, dtype, view, error);
    }
    OST_TRY(ost_tensor_create(arena, dtype, from->ndim, from->shape, view, error));
    (*view)->find_pieces = find_pieces;
    (*view)->finder = from->finder;
    if (from->attributes) {
        (*view)->attributes = ost_value_copy(arena, from->attributes);
        OST_NEED((*view)->attributes, error);
    }
    return OPTSTATE_OK;
}

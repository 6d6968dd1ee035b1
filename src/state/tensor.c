#include "state/tensor.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "kernels/cast.h"
#include "state/piece_table.h"

/* Leaves room to add offsets and to widen the dtype without overflow. */
#define MOST_ELEMS ((int64_t)1 << 56)

optstate_status ost_tensor_create(ost_arena *arena, optstate_dtype dtype, int ndim, const int64_t *shape,
                                  ost_tensor **tensor, optstate_error *error) {
    if (ndim < 0 || ndim > OPTSTATE_MAX_DIMS) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "a tensor has %d axes; at most %d are supported", ndim,
                        OPTSTATE_MAX_DIMS);
    }
    if (optstate_dtype_bytes(dtype) == 0) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "a tensor has the unknown dtype number %d", (int)dtype);
    }
    int64_t volume = 1;
    bool empty = false;
    for (int axis = 0; axis < ndim; axis++) {
        empty |= shape[axis] == 0;
        if (shape[axis] < 0 || !OST_CHECKED_MUL(volume, OST_MAX(shape[axis], 1), &volume) || volume > MOST_ELEMS) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "a tensor has the impossible shape %s",
                            ost_shape_format(ndim, shape).text);
        }
    }
    ost_tensor *made = OST_NEW(arena, ost_tensor, 1);
    int64_t *kept_shape = OST_NEW(arena, int64_t, (size_t)ndim);
    OST_NEED(made && kept_shape, error);
    for (int axis = 0; axis < ndim; axis++) {
        kept_shape[axis] = shape[axis];
    }
    *made = (ost_tensor){dtype, ndim, kept_shape, empty ? 0 : volume};
    *tensor = made;
    return OPTSTATE_OK;
}

bool ost_piece_pack(ost_arena *arena, ost_piece_list *list, const ost_piece *piece, uint32_t arrival) {
    const size_t ndim = (size_t)piece->box.ndim;
    ost_packed_piece *packed = ost_arena_alloc(arena, 1, sizeof *packed + 3 * ndim * sizeof(int64_t));
    ost_blocks *blocks = piece->source->block_bytes ? OST_NEW(arena, ost_blocks, 1) : NULL;
    if (!packed || (piece->source->block_bytes && !blocks) ||
        !OST_GROW(arena, list->items, list->capacity, list->count + 1)) {
        return false;
    }
    if (blocks) {
        *blocks = piece->blocks;
    }
    *packed = (ost_packed_piece){piece->source, blocks,       piece->byte_offset, piece->rank,
                                 arrival,       piece->dtype, (uint8_t)ndim};
    for (size_t axis = 0; axis < ndim; axis++) {
        packed->geometry[axis] = piece->box.offset[axis];
        packed->geometry[ndim + axis] = piece->box.extent[axis];
        packed->geometry[2 * ndim + axis] = piece->strides[axis];
    }
    list->items[list->count++] = packed;
    return true;
}

void ost_piece_unpack(const ost_packed_piece *packed, ost_piece *piece) {
    const int ndim = packed->ndim;
    piece->box.ndim = ndim;
    for (int axis = 0; axis < ndim; axis++) {
        piece->box.offset[axis] = packed->geometry[axis];
        piece->box.extent[axis] = packed->geometry[ndim + axis];
        piece->strides[axis] = packed->geometry[2 * ndim + axis];
    }
    piece->source = packed->source;
    piece->byte_offset = packed->byte_offset;
    piece->dtype = packed->dtype;
    piece->rank = packed->rank;
    piece->blocks = packed->blocks ? *packed->blocks : (ost_blocks){0};
}

void ost_piece_of_whole(const ost_tensor *tensor, ost_piece *piece) {
    const ost_whole_piece *whole = tensor->whole;
    piece->box = ost_tensor_box(tensor);
    ost_row_major_strides(tensor->ndim, tensor->shape, piece->strides);
    piece->source = whole->source;
    piece->byte_offset = whole->byte_offset;
    piece->dtype = whole->dtype;
    piece->rank = whole->rank;
    piece->blocks = whole->source->block_bytes ? whole->blocks[0] : (ost_blocks){0};
}

static bool is_whole(const ost_tensor *tensor, const ost_piece *piece) {
    int64_t stride = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; stride *= tensor->shape[axis--]) {
        if (piece->box.extent[axis] != tensor->shape[axis] || piece->strides[axis] != stride) {
            return false;
        }
    }
    return true;
}

static bool keep_whole(ost_arena *arena, ost_tensor *tensor, const ost_piece *piece) {
    const bool has_blocks = piece->source->block_bytes != 0;
    tensor->whole = ost_arena_alloc(arena, 1, sizeof *tensor->whole + has_blocks * sizeof piece->blocks);
    if (tensor->whole) {
        *tensor->whole = (ost_whole_piece){piece->source, piece->byte_offset, piece->rank, piece->dtype};
        memcpy(tensor->whole->blocks, &piece->blocks, has_blocks * sizeof piece->blocks);
    }
    return tensor->whole != NULL;
}

static bool start_table(ost_arena *arena, ost_tensor *tensor) {
    ost_piece_table *table = OST_NEW(arena, ost_piece_table, 1);
    if (!table) {
        return false;
    }
    if (tensor->whole) {
        ost_piece first;
        ost_piece_of_whole(tensor, &first);
        if (!ost_piece_pack(arena, &table->pieces, &first, table->arrivals++)) {
            return false;
        }
    }
    table->sealed = true;
    tensor->whole = NULL;
    tensor->pieces = table;
    return true;
}

bool ost_strided_span(const ost_box *box, const int64_t *strides, int64_t *elems) {
    *elems = 1;
    for (int axis = 0; axis < box->ndim; axis++) {
        int64_t reach;
        if (box->extent[axis] > 1 &&
            (strides[axis] < 0 || !OST_CHECKED_MUL(box->extent[axis] - 1, strides[axis], &reach) ||
             !OST_CHECKED_ADD(*elems, reach, elems))) {
            return false;
        }
    }
    return *elems <= MOST_ELEMS;
}

optstate_status ost_tensor_add(ost_arena *arena, ost_tensor *tensor, const ost_piece *piece, optstate_error *error) {
    OST_NEED(piece->source, error);
    const ost_box *box = &piece->box;
    bool empty = false;
    for (int axis = 0; axis < box->ndim; axis++) {
        empty |= box->extent[axis] == 0;
    }
    if (empty && box->ndim == tensor->ndim) {
        return OPTSTATE_OK;
    }
    if (!ost_box_fits(box, tensor->ndim, tensor->shape)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the piece %s lies outside its tensor of shape %s",
                        piece->source->path, ost_box_format(box).text,
                        ost_shape_format(tensor->ndim, tensor->shape).text);
    }
    if (piece->dtype != tensor->dtype && !ost_cast_supported(tensor->dtype, piece->dtype)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: elements of dtype %s cannot be cast to %s",
                        piece->source->path,
                        optstate_dtype_name(piece->dtype) ? optstate_dtype_name(piece->dtype) : "?",
                        optstate_dtype_name(tensor->dtype));
    }
    int64_t span;
    const uint64_t size = ost_source_piece_bytes(piece->source);
    if (!ost_strided_span(box, piece->strides, &span) ||
        !ost_range_fits(piece->byte_offset, (uint64_t)span * optstate_dtype_bytes(piece->dtype), size)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: truncated or damaged: the piece %s at byte %" PRIu64 " reaches past its %" PRIu64
                        " bytes; restore it or copy it again",
                        piece->source->path, ost_box_format(box).text, piece->byte_offset, size);
    }
    if (!tensor->whole && !tensor->pieces && is_whole(tensor, piece)) {
        return keep_whole(arena, tensor, piece) ? OPTSTATE_OK : OST_NO_MEMORY(error);
    }
    OST_NEED(tensor->pieces || start_table(arena, tensor), error);
    ost_piece_table *table = tensor->pieces;
    OST_NEED(ost_piece_pack(arena, &table->pieces, piece, table->arrivals++), error);
    table->sealed = table->pieces.count == 1;
    table->index = NULL;
    return OPTSTATE_OK;
}

optstate_status ost_tensor_stored(ost_arena *arena, optstate_dtype dtype, int ndim, const int64_t *shape,
                                  const int64_t *strides, const ost_source *source, uint64_t byte_offset,
                                  ost_tensor **tensor, optstate_error *error) {
    OST_TRY(ost_tensor_create(arena, dtype, ndim, shape, tensor, error));
    ost_piece piece = {ost_tensor_box(*tensor), .source = source, .byte_offset = byte_offset, .dtype = dtype,
                       .rank = -1};
    ost_row_major_strides(ndim, shape, piece.strides);
    for (int axis = 0; strides && axis < ndim; axis++) {
        piece.strides[axis] = shape[axis] > 1 ? strides[axis] : piece.strides[axis];
    }
    return ost_tensor_add(arena, *tensor, &piece, error);
}

optstate_status ost_tensor_literal(ost_arena *arena, optstate_dtype dtype, int ndim, const int64_t *shape,
                                   const void *data, ost_tensor **tensor, optstate_error *error) {
    ost_source *source = ost_source_memory(arena, "a constant", NULL, UINT64_MAX);
    OST_NEED(source, error);
    OST_TRY(ost_tensor_stored(arena, dtype, ndim, shape, NULL, source, 0, tensor, error));
    source->size = ost_tensor_bytes(*tensor);
    source->memory = ost_arena_copy(arena, data, source->size);
    OST_NEED(source->memory, error);
    return OPTSTATE_OK;
}

ost_value *ost_value_scalar_tensor(ost_arena *arena, float number) {
    ost_tensor *tensor = NULL;
    const optstate_status status = ost_tensor_literal(arena, OPTSTATE_F32, 0, NULL, &number, &tensor, NULL);
    return status == OPTSTATE_OK ? ost_value_tensor(arena, tensor) : NULL;
}

void ost_tensor_set_rank(ost_tensor *tensor, int rank) {
    if (tensor->whole) {
        tensor->whole->rank = rank;
    }
    for (size_t i = 0; tensor->pieces && i < tensor->pieces->pieces.count; i++) {
        tensor->pieces->pieces.items[i]->rank = rank;
    }
}

bool ost_tensor_has_shape(const ost_tensor *tensor, int ndim, const int64_t *shape) {
    return tensor->ndim == ndim && (ndim == 0 || memcmp(tensor->shape, shape, (size_t)ndim * sizeof *shape) == 0);
}

bool ost_tensor_has_pieces(const ost_tensor *tensor) {
    return tensor->find_pieces || tensor->whole || (tensor->pieces && tensor->pieces->pieces.count > 0);
}

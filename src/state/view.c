#include "state/view.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "state/planner.h"

#define MOST_COPIED_PIECES 16

static const ost_source ZEROS = {OST_SOURCE_ZEROS, "padding", UINT64_MAX};

/* Makes `piece` read `inner`, a sealed tensor of its extent, in row-major order. */
static optstate_status read_through(ost_arena *arena, const ost_tensor *inner, const char *label, ost_piece *piece,
                                    optstate_error *error) {
    ost_source *source = OST_NEW(arena, ost_source, 1);
    OST_NEED(source, error);
    *source = (ost_source){OST_SOURCE_TENSOR, label, ost_tensor_bytes(inner), .tensor = inner};
    piece->source = source;
    piece->byte_offset = 0;
    piece->dtype = inner->dtype;
    ost_row_major_strides(inner->ndim, inner->shape, piece->strides);
    return OPTSTATE_OK;
}

/* The same elements, but presented in row-major order and as `dtype`. */
static optstate_status straighten(ost_arena *arena, ost_piece *piece, optstate_dtype dtype, optstate_error *error) {
    ost_tensor *inner;
    OST_TRY(ost_tensor_create(arena, dtype, piece->box.ndim, piece->box.extent, &inner, error));
    ost_piece whole = *piece;
    whole.box = ost_tensor_box(inner);
    OST_TRY(ost_tensor_add(arena, inner, &whole, error));
    return read_through(arena, inner, piece->source->path, piece, error);
}

static optstate_status count_down(void *left, const ost_piece *piece, optstate_error *error) {
    (void)piece;
    (void)error;
    return --*(int *)left < 0 ? OPTSTATE_CANCELLED : OPTSTATE_OK;
}

/* A tensor that finds its pieces on demand may have one for each rank. Views that copied them all would take memory
 * for ranks x tensors, so they read through it. */
static bool is_scattered(const ost_tensor *tensor, const ost_box *box) {
    int left = MOST_COPIED_PIECES;
    return tensor->find_pieces && ost_plan_overlaps(tensor, box, count_down, &left, NULL) == OPTSTATE_CANCELLED;
}

/* All of the tensor, as one piece. */
static optstate_status read_through_scattered(ost_arena *arena, const ost_tensor *tensor, ost_piece *piece,
                                              optstate_error *error) {
    *piece = (ost_piece){ost_tensor_box(tensor), .rank = -1};
    return read_through(arena, tensor, "several shards", piece, error);
}

typedef struct paste {
    ost_arena *arena;
    ost_tensor *to;
    const ost_tensor *from;
    int64_t shift[OPTSTATE_MAX_DIMS];
    int swapped[2];   /* two axes that trade places */
    int axis;         /* that only one of the two tensors has */
    int64_t index;    /* on that axis, where `to` has it */
    ost_box to_box;   /* of a flat paste */
    int64_t distance; /* from a row-major position in `from` to the one in `to_box` */
} paste;

/* A bf16 weight that is stored as its fp32 master must stay rounded when it is cast again. */
static bool casts_twice(const paste *work, const ost_piece *piece) {
    return piece->dtype != work->from->dtype && work->from->dtype != work->to->dtype;
}

static void swap(int64_t *axes, const int *which) {
    const int64_t first = axes[which[0]];
    axes[which[0]] = axes[which[1]];
    axes[which[1]] = first;
}

/* Both take the axes of a shape, or of a piece, of `ndim` axes. */
static void remove_axis(int64_t *axes, int ndim, int axis) {
    memmove(axes + axis, axes + axis + 1, (size_t)(ndim - axis - 1) * sizeof *axes);
}

static void insert_axis(int64_t *axes, int ndim, int axis, int64_t value) {
    memmove(axes + axis + 1, axes + axis, (size_t)(ndim - axis) * sizeof *axes);
    axes[axis] = value;
}

static void match_axes(const paste *work, ost_piece *piece) {
    const int ndim = piece->box.ndim, axis = work->axis;
    if (work->to->ndim < ndim) {
        remove_axis(piece->box.offset, ndim, axis);
        remove_axis(piece->box.extent, ndim, axis);
        remove_axis(piece->strides, ndim, axis);
    } else if (work->to->ndim > ndim) {
        insert_axis(piece->box.offset, ndim, axis, work->index);
        insert_axis(piece->box.extent, ndim, axis, 1);
        insert_axis(piece->strides, ndim, axis, 0);
    }
    piece->box.ndim = work->to->ndim;
}

static optstate_status paste_piece(void *context, const ost_piece *found, optstate_error *error) {
    const paste *work = context;
    ost_piece piece = *found;
    if (casts_twice(work, &piece)) {
        OST_TRY(straighten(work->arena, &piece, work->from->dtype, error));
    }
    for (int axis = 0; axis < piece.box.ndim; axis++) {
        piece.box.offset[axis] += work->shift[axis];
    }
    if (work->swapped[0] != work->swapped[1]) {
        swap(piece.box.offset, work->swapped);
        swap(piece.box.extent, work->swapped);
        swap(piece.strides, work->swapped);
    }
    match_axes(work, &piece);
    return ost_tensor_add(work->arena, work->to, &piece, error);
}

static optstate_status visit_all(const ost_box *box, ost_piece_fn visit, paste *work, optstate_error *error) {
    OST_TRY(ost_plan_overlaps(work->from, box, visit, work, error));
    return ost_plan_replicas(work->from, box, visit, work, error);
}

static optstate_status check_fit(const ost_box *box, const ost_tensor *tensor, optstate_error *error) {
    if (!ost_box_fits(box, tensor->ndim, tensor->shape)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "the part %s does not fit a tensor of shape %s",
                        ost_box_format(box).text, ost_shape_format(tensor->ndim, tensor->shape).text);
    }
    return OPTSTATE_OK;
}

static optstate_status check_axis(const ost_tensor *tensor, int axis, optstate_error *error) {
    if (axis < 0 || axis >= tensor->ndim) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "a tensor of shape %s has no axis %d",
                        ost_shape_format(tensor->ndim, tensor->shape).text, axis);
    }
    return OPTSTATE_OK;
}

optstate_status ost_view_paste(ost_arena *arena, ost_tensor *to, const int64_t *at, const ost_tensor *from,
                               const ost_box *box, optstate_error *error) {
    const ost_box taken = box ? *box : ost_tensor_box(from);
    OST_TRY(check_fit(&taken, from, error));
    ost_box placed = ost_box_whole(taken.ndim, taken.extent);
    for (int axis = 0; at && axis < OST_MIN(to->ndim, taken.ndim); axis++) {
        placed.offset[axis] = at[axis];
    }
    OST_TRY(check_fit(&placed, to, error));
    paste work = {arena, to, from};
    for (int axis = 0; axis < taken.ndim; axis++) {
        work.shift[axis] = placed.offset[axis] - taken.offset[axis];
    }
    return visit_all(&taken, paste_piece, &work, error);
}

/* `found` is one run of `from`'s row-major order. */
static optstate_status paste_run(void *context, const ost_piece *found, optstate_error *error) {
    const paste *work = context;
    ost_piece piece = *found;
    if (casts_twice(work, &piece) || !ost_box_is_run(&piece.box, piece.strides)) {
        OST_TRY(straighten(work->arena, &piece, work->from->dtype, error));
    }
    const ost_box whole = ost_tensor_box(work->from);
    ost_row_major_strides(whole.ndim, whole.extent, piece.strides);
    int64_t begin = ost_box_distance(&whole, &found->box, piece.strides) + work->distance;
    const int64_t end = begin + ost_box_elems(&found->box);
    ost_row_major_strides(work->to_box.ndim, work->to_box.extent, piece.strides);
    while (ost_box_next_part(&work->to_box, &begin, end, &piece.box)) {
        OST_TRY(ost_tensor_add(work->arena, work->to, &piece, error));
        piece.byte_offset += (uint64_t)ost_box_elems(&piece.box) * optstate_dtype_bytes(piece.dtype);
    }
    return OPTSTATE_OK;
}

static optstate_status require_run(void *context, const ost_piece *piece, optstate_error *error) {
    (void)error;
    const ost_tensor *from = ((const paste *)context)->from;
    int64_t strides[OPTSTATE_MAX_DIMS];
    ost_row_major_strides(from->ndim, from->shape, strides);
    return ost_box_is_run(&piece->box, strides) ? OPTSTATE_OK : OPTSTATE_CANCELLED;
}

static optstate_status paste_part(paste *work, const ost_box *part, optstate_error *error) {
    if (is_scattered(work->from, part)) {
        ost_piece piece;
        OST_TRY(read_through_scattered(work->arena, work->from, &piece, error));
        return ost_piece_clip(&piece, part, &piece) ? paste_run(work, &piece, error) : OPTSTATE_OK;
    }
    const optstate_status runs = work->from->ndim < 2 ? OPTSTATE_OK : visit_all(part, require_run, work, error);
    if (runs != OPTSTATE_CANCELLED) {
        return runs == OPTSTATE_OK ? visit_all(part, paste_run, work, error) : runs;
    }
    /* Column shards would need a piece for every row, so the part is read as a tensor of its own. */
    ost_tensor *inner;
    OST_TRY(ost_view_slice(work->arena, work->from, part, &inner, error));
    OST_TRY(ost_tensor_seal(work->arena, inner, error));
    OST_TRY(ost_tensor_check_coverage(inner, error));
    ost_piece piece = {*part, .rank = -1};
    OST_TRY(read_through(work->arena, inner, "several shards", &piece, error));
    return paste_run(work, &piece, error);
}

optstate_status ost_view_paste_flat(ost_arena *arena, ost_tensor *to, const ost_box *box, int64_t to_begin,
                                    const ost_tensor *from, int64_t from_begin, int64_t count, optstate_error *error) {
    paste work = {arena, to, from, .to_box = box ? *box : ost_tensor_box(to)};
    OST_TRY(check_fit(&work.to_box, to, error));
    const int64_t room = ost_box_elems(&work.to_box);
    if (!ost_range_fits((uint64_t)from_begin, (uint64_t)count, (uint64_t)from->elems) ||
        !ost_range_fits((uint64_t)to_begin, (uint64_t)count, (uint64_t)room)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%" PRId64 " elements from position %" PRId64 " of %" PRId64 " do not fit at position %" PRId64
                        " of %" PRId64,
                        count, from_begin, from->elems, to_begin, room);
    }
    work.distance = to_begin - from_begin;
    const ost_box whole = ost_tensor_box(from);
    const int64_t from_end = from_begin + count;
    for (ost_box part; ost_box_next_part(&whole, &from_begin, from_end, &part);) {
        OST_TRY(paste_part(&work, &part, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_view_paste_zeros(ost_arena *arena, ost_tensor *to, const ost_box *box, optstate_error *error) {
    ost_piece piece = {box ? *box : ost_tensor_box(to), .source = &ZEROS, .dtype = to->dtype, .rank = -1};
    OST_TRY(check_fit(&piece.box, to, error));
    ost_row_major_strides(piece.box.ndim, piece.box.extent, piece.strides);
    return ost_tensor_add(arena, to, &piece, error);
}

optstate_status ost_view_slice(ost_arena *arena, const ost_tensor *from, const ost_box *box, ost_tensor **view,
                               optstate_error *error) {
    OST_TRY(check_fit(box, from, error));
    OST_TRY(ost_tensor_create(arena, from->dtype, box->ndim, box->extent, view, error));
    return ost_view_paste(arena, *view, NULL, from, box, error);
}

optstate_status ost_view_narrow(ost_arena *arena, const ost_tensor *from, int axis, int64_t begin, int64_t length,
                                ost_tensor **view, optstate_error *error) {
    OST_TRY(check_axis(from, axis, error));
    ost_box box = ost_tensor_box(from);
    box.offset[axis] = begin;
    box.extent[axis] = length;
    return ost_view_slice(arena, from, &box, view, error);
}

static optstate_status refuse_parts(ost_tensor *const *parts, size_t odd, int axis, optstate_error *error) {
    const ost_tensor *first = parts[0], *other = parts[odd];
    return OST_FAIL(error, OPTSTATE_CORRUPT, "part 0 (%s %s) and part %zu (%s %s) cannot be joined on axis %d",
                    optstate_dtype_name(first->dtype), ost_shape_format(first->ndim, first->shape).text, odd,
                    optstate_dtype_name(other->dtype), ost_shape_format(other->ndim, other->shape).text, axis);
}

optstate_status ost_view_concat(ost_arena *arena, ost_tensor *const *parts, size_t count, int axis, ost_tensor **view,
                                optstate_error *error) {
    if (count == 0) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "a tensor has no parts to be joined from");
    }
    OST_TRY(check_axis(parts[0], axis, error));
    ost_box joined = ost_tensor_box(parts[0]);
    int64_t length = 0;
    for (size_t i = 0; i < count; i++) {
        joined.extent[axis] = parts[i]->ndim == joined.ndim ? parts[i]->shape[axis] : 0;
        if (parts[i]->dtype != parts[0]->dtype || !ost_tensor_has_shape(parts[i], joined.ndim, joined.extent) ||
            !OST_CHECKED_ADD(length, joined.extent[axis], &length)) {
            return refuse_parts(parts, i, axis, error);
        }
    }
    joined.extent[axis] = length;
    /* `view` may point into `parts`. */
    ost_tensor *made;
    OST_TRY(ost_tensor_create(arena, parts[0]->dtype, joined.ndim, joined.extent, &made, error));
    for (size_t i = 0; i < count; i++) {
        OST_TRY(ost_view_paste(arena, made, joined.offset, parts[i], NULL, error));
        joined.offset[axis] += parts[i]->shape[axis];
    }
    *view = made;
    return OPTSTATE_OK;
}

optstate_status ost_view_select(ost_arena *arena, const ost_tensor *from, int axis, int64_t index, ost_tensor **view,
                                optstate_error *error) {
    OST_TRY(check_axis(from, axis, error));
    ost_box taken = ost_tensor_box(from), left = taken;
    taken.offset[axis] = index;
    taken.extent[axis] = 1;
    OST_TRY(check_fit(&taken, from, error));
    remove_axis(left.extent, from->ndim, axis);
    paste work = {arena, .from = from, .axis = axis};
    OST_TRY(ost_tensor_create(arena, from->dtype, from->ndim - 1, left.extent, &work.to, error));
    *view = work.to;
    return visit_all(&taken, paste_piece, &work, error);
}

optstate_status ost_view_stack(ost_arena *arena, ost_tensor *const *parts, size_t count, int axis, ost_tensor **view,
                               optstate_error *error) {
    if (count == 0 || axis < 0 || axis > parts[0]->ndim || parts[0]->ndim == OPTSTATE_MAX_DIMS) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%zu tensors cannot be stacked on axis %d", count, axis);
    }
    const ost_box whole = ost_tensor_box(parts[0]);
    ost_box stacked = whole;
    insert_axis(stacked.extent, whole.ndim, axis, (int64_t)count);
    paste work = {arena, .axis = axis};
    OST_TRY(ost_tensor_create(arena, parts[0]->dtype, whole.ndim + 1, stacked.extent, &work.to, error));
    for (size_t i = 0; i < count; i++) {
        if (parts[i]->dtype != parts[0]->dtype || !ost_tensor_has_shape(parts[i], whole.ndim, whole.extent)) {
            return refuse_parts(parts, i, axis, error);
        }
        work.from = parts[i];
        work.index = (int64_t)i;
        OST_TRY(visit_all(&whole, paste_piece, &work, error));
    }
    *view = work.to;
    return OPTSTATE_OK;
}

optstate_status ost_view_reshape(ost_arena *arena, const ost_tensor *from, int64_t begin, int ndim,
                                 const int64_t *shape, ost_tensor **view, optstate_error *error) {
    OST_TRY(ost_tensor_create(arena, from->dtype, ndim, shape, view, error));
    if (begin == 0 && ost_tensor_has_shape(from, ndim, shape)) {
        return ost_view_paste(arena, *view, NULL, from, NULL, error);
    }
    return ost_view_paste_flat(arena, *view, NULL, 0, from, begin, (*view)->elems, error);
}

optstate_status ost_view_transpose(ost_arena *arena, const ost_tensor *from, int axis_a, int axis_b, ost_tensor **view,
                                   optstate_error *error) {
    OST_TRY(check_axis(from, axis_a, error));
    OST_TRY(check_axis(from, axis_b, error));
    paste work = {arena, .from = from, .swapped = {axis_a, axis_b}};
    const ost_box whole = ost_tensor_box(from);
    ost_box turned = whole;
    swap(turned.extent, work.swapped);
    OST_TRY(ost_tensor_create(arena, from->dtype, turned.ndim, turned.extent, &work.to, error));
    *view = work.to;
    return visit_all(&whole, paste_piece, &work, error);
}

optstate_status ost_view_cast(ost_arena *arena, const ost_tensor *from, optstate_dtype dtype, ost_tensor **view,
                              optstate_error *error) {
    OST_TRY(ost_tensor_create(arena, dtype, from->ndim, from->shape, view, error));
    (*view)->attributes = ost_value_copy(arena, from->attributes);
    OST_NEED((*view)->attributes || !from->attributes, error);
    ost_piece piece = {ost_tensor_box(from)};
    if (!is_scattered(from, &piece.box)) {
        return ost_view_paste(arena, *view, NULL, from, NULL, error);
    }
    if (dtype == from->dtype) {
        (*view)->find_pieces = from->find_pieces;
        (*view)->finder = from->finder;
        return OPTSTATE_OK;
    }
    OST_TRY(read_through_scattered(arena, from, &piece, error));
    return ost_tensor_add(arena, *view, &piece, error);
}

/* Turns the pieces that a reader added into disjoint, indexed ones, and finds what they leave uncovered. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "state/piece_table.h"
#include "state/planner.h"

/* Pieces that cross each other, as no real layout's do, could take quadratic time and memory to settle. */
#define OVERLAP_STEPS_PER_PIECE 256

static bool wins_over(const ost_packed_piece *a, const ost_packed_piece *b) {
    return a->rank != b->rank ? (unsigned)a->rank < (unsigned)b->rank : a->arrival < b->arrival;
}

static int compare_boxes(const ost_packed_piece *a, const ost_packed_piece *b) {
    for (int i = 0; i < 2 * a->ndim; i++) {
        if (a->geometry[i] != b->geometry[i]) {
            return a->geometry[i] < b->geometry[i] ? -1 : 1;
        }
    }
    return 0;
}

static int compare_pieces(const void *left, const void *right) {
    const ost_packed_piece *a = *(ost_packed_piece *const *)left;
    const ost_packed_piece *b = *(ost_packed_piece *const *)right;
    const int order = compare_boxes(a, b);
    return order ? order : wins_over(b, a) - wins_over(a, b);
}

static bool push(ost_arena *arena, ost_piece_list *list, ost_packed_piece *piece) {
    if (!OST_GROW(arena, list->items, list->capacity, list->count + 1)) {
        return false;
    }
    list->items[list->count++] = piece;
    return true;
}

static void enclose(int64_t *bounds, const int64_t *geometry, int ndim) {
    for (int axis = 0; axis < ndim; axis++) {
        const int64_t end = OST_MAX(bounds[axis] + bounds[ndim + axis], geometry[axis] + geometry[ndim + axis]);
        bounds[axis] = OST_MIN(bounds[axis], geometry[axis]);
        bounds[ndim + axis] = end - bounds[axis];
    }
}

static const int64_t *index_node(ost_piece_table *table, int ndim, size_t node, size_t begin, size_t end) {
    int64_t *bounds = table->index + node * 2 * (size_t)ndim;
    memcpy(bounds, table->pieces.items[begin]->geometry, 2 * (size_t)ndim * sizeof *bounds);
    if (end - begin > OST_INDEX_LEAF) {
        const size_t middle = begin + (end - begin) / 2;
        enclose(bounds, index_node(table, ndim, 2 * node, begin, middle), ndim);
        enclose(bounds, index_node(table, ndim, 2 * node + 1, middle, end), ndim);
        return bounds;
    }
    for (size_t i = begin + 1; i < end; i++) {
        enclose(bounds, table->pieces.items[i]->geometry, ndim);
    }
    return bounds;
}

/* Of pieces with the very same box, all but the winner become replicas. */
static optstate_status sort_and_index(ost_arena *arena, ost_piece_table *table, int ndim, optstate_error *error) {
    ost_piece_list *list = &table->pieces;
    table->index = NULL;
    if (list->count == 0) {
        return OPTSTATE_OK;
    }
    qsort(list->items, list->count, sizeof *list->items, compare_pieces);
    size_t kept = 1;
    for (size_t i = 1; i < list->count; i++) {
        if (compare_boxes(list->items[kept - 1], list->items[i]) == 0) {
            OST_NEED(push(arena, &table->replicas, list->items[i]), error);
        } else {
            list->items[kept++] = list->items[i];
        }
    }
    list->count = kept;
    if (kept > OST_INDEX_LEAF) {
        size_t leaves = 1;
        while (leaves * OST_INDEX_LEAF < kept) {
            leaves *= 2;
        }
        table->index = OST_NEW(arena, int64_t, 2 * leaves * 2 * (size_t)ndim);
        OST_NEED(table->index, error);
        index_node(table, ndim, 1, 0, kept);
    }
    return OPTSTATE_OK;
}

typedef struct settling {
    ost_arena *arena;
    ost_piece_table *table;
    ost_packed_piece *piece;
    ost_piece_list rest; /* of `piece`, once the winners so far are taken out */
    bool any_overlap;
    size_t steps_left;
} settling;

/* Adds to `outside` the parts of `piece` that are not in `hole`, and leaves it as the part that is. */
static bool cut_around(ost_arena *arena, ost_piece *piece, const ost_box *hole, uint32_t arrival,
                       ost_piece_list *outside) {
    for (int axis = 0; axis < hole->ndim; axis++) {
        const int64_t edges[] = {piece->box.offset[axis], hole->offset[axis], hole->offset[axis] + hole->extent[axis],
                                 piece->box.offset[axis] + piece->box.extent[axis]};
        ost_box slab = piece->box;
        for (int side = 0; side <= 2; side += 2) {
            slab.offset[axis] = edges[side];
            slab.extent[axis] = edges[side + 1] - edges[side];
            ost_piece part;
            if (ost_piece_clip(piece, &slab, &part) && !ost_piece_pack(arena, outside, &part, arrival)) {
                return false;
            }
        }
        slab.offset[axis] = hole->offset[axis];
        slab.extent[axis] = hole->extent[axis];
        ost_piece_clip(piece, &slab, piece);
    }
    return true;
}

static optstate_status yield_to(void *context, const ost_packed_piece *other, optstate_error *error) {
    settling *work = context;
    if (!wins_over(other, work->piece)) {
        return OPTSTATE_OK;
    }
    work->any_overlap = true;
    if (work->steps_left <= work->rest.count) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: its pieces of one tensor overlap each other beyond reason",
                        other->source->path);
    }
    work->steps_left -= work->rest.count + 1;
    ost_piece winner;
    ost_piece_unpack(other, &winner);
    ost_piece_list rest = {0};
    for (size_t i = 0; i < work->rest.count; i++) {
        ost_piece part;
        ost_box hole;
        ost_piece_unpack(work->rest.items[i], &part);
        if (ost_box_intersect(&part.box, &winner.box, &hole)) {
            OST_NEED(cut_around(work->arena, &part, &hole, work->piece->arrival, &rest) &&
                         ost_piece_pack(work->arena, &work->table->replicas, &part, work->piece->arrival),
                     error);
        } else {
            OST_NEED(push(work->arena, &rest, work->rest.items[i]), error);
        }
    }
    work->rest = rest;
    return OPTSTATE_OK;
}

optstate_status ost_tensor_seal(ost_arena *arena, ost_tensor *tensor, optstate_error *error) {
    ost_piece_table *table = tensor->pieces;
    if (!table || table->sealed) {
        return OPTSTATE_OK;
    }
    OST_TRY(sort_and_index(arena, table, tensor->ndim, error));
    settling work = {arena, table, .steps_left = table->pieces.count * OVERLAP_STEPS_PER_PIECE};
    ost_piece_list disjoint = {0};
    for (size_t i = 0; i < table->pieces.count; i++) {
        const bool overlap_before = work.any_overlap;
        ost_piece piece;
        work.piece = table->pieces.items[i];
        work.rest = (ost_piece_list){&table->pieces.items[i], 1, 1};
        ost_piece_unpack(work.piece, &piece);
        OST_TRY(ost_piece_search(&table->pieces, table->index, &piece.box, yield_to, &work, error));
        for (size_t j = 0; work.any_overlap && !overlap_before && j < i; j++) {
            OST_NEED(push(arena, &disjoint, table->pieces.items[j]), error);
        }
        for (size_t j = 0; work.any_overlap && j < work.rest.count; j++) {
            OST_NEED(push(arena, &disjoint, work.rest.items[j]), error);
        }
    }
    if (work.any_overlap) {
        table->pieces = disjoint;
        OST_TRY(sort_and_index(arena, table, tensor->ndim, error));
    }
    table->sealed = true;
    return OPTSTATE_OK;
}

static ost_piece_list copy_list(ost_arena *arena, const ost_piece_list *list) {
    return (ost_piece_list){ost_arena_copy(arena, list->items, list->count * sizeof *list->items), list->count,
                            list->count};
}

optstate_status ost_tensor_sealed_copy(ost_arena *arena, const ost_tensor **tensor, optstate_error *error) {
    const ost_piece_table *table = (*tensor)->pieces;
    if (!table || table->sealed) {
        return OPTSTATE_OK;
    }
    const ost_piece_table copied = {copy_list(arena, &table->pieces), copy_list(arena, &table->replicas),
                                    table->arrivals};
    ost_tensor *copy = ost_arena_copy(arena, *tensor, sizeof *copy);
    OST_NEED(copy && copied.pieces.items && copied.replicas.items, error);
    OST_NEED(copy->pieces = ost_arena_copy(arena, &copied, sizeof copied), error);
    *tensor = copy;
    return ost_tensor_seal(arena, copy, error);
}

static optstate_status subtract_elems(void *missing, const ost_piece *piece, optstate_error *error) {
    (void)error;
    *(int64_t *)missing -= ost_box_elems(&piece->box);
    return OPTSTATE_OK;
}

static optstate_status count_missing(const ost_tensor *tensor, const ost_box *box, int64_t *missing,
                                     optstate_error *error) {
    *missing = ost_box_elems(box);
    return ost_plan_overlaps(tensor, box, subtract_elems, missing, error);
}

optstate_status ost_tensor_check_coverage(const ost_tensor *tensor, optstate_error *error) {
    ost_box gap = ost_tensor_box(tensor);
    int64_t missing;
    OST_TRY(count_missing(tensor, &gap, &missing, error));
    if (missing == 0) {
        return OPTSTATE_OK;
    }
    /* Halve the box until it is the first missing element. */
    for (int axis = 0; axis < gap.ndim; axis++) {
        while (gap.extent[axis] > 1) {
            const int64_t length = gap.extent[axis];
            int64_t missing_in_half;
            gap.extent[axis] = length / 2;
            OST_TRY(count_missing(tensor, &gap, &missing_in_half, error));
            if (missing_in_half == 0) {
                gap.offset[axis] += length / 2;
                gap.extent[axis] = length - length / 2;
            }
        }
    }
    return OST_FAIL(error, OPTSTATE_CORRUPT,
                    "a gap: %" PRId64 " of its %" PRId64
                    " elements (shape %s) are in no piece, starting at %s; "
                    "a rank's share is missing",
                    missing, tensor->elems, ost_shape_format(tensor->ndim, tensor->shape).text,
                    ost_shape_format(gap.ndim, gap.offset).text);
}

#include "state/planner.h"

#include "base/alloc.h"
#include "state/piece_table.h"

bool ost_piece_clip(const ost_piece *piece, const ost_box *box, ost_piece *clipped) {
    ost_box shared;
    if (!ost_box_intersect(&piece->box, box, &shared)) {
        return false;
    }
    const int64_t skipped = ost_box_distance(&piece->box, &shared, piece->strides);
    if (clipped != piece) {
        *clipped = *piece;
    }
    clipped->box = shared;
    clipped->byte_offset += (uint64_t)skipped * optstate_dtype_bytes(piece->dtype);
    return true;
}

typedef struct search {
    const ost_piece_list *list;
    const int64_t *index;
    const ost_box *box;
    ost_packed_fn visit;
    void *context;
} search;

static optstate_status search_node(const search *query, size_t node, size_t begin, size_t end, optstate_error *error) {
    if (query->index && !ost_box_touches(query->box, query->index + node * 2 * (size_t)query->box->ndim)) {
        return OPTSTATE_OK;
    }
    if (query->index && end - begin > OST_INDEX_LEAF) {
        const size_t middle = begin + (end - begin) / 2;
        OST_TRY(search_node(query, 2 * node, begin, middle, error));
        return search_node(query, 2 * node + 1, middle, end, error);
    }
    for (size_t i = begin; i < end; i++) {
        if (ost_box_touches(query->box, query->list->items[i]->geometry)) {
            OST_TRY(query->visit(query->context, query->list->items[i], error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_piece_search(const ost_piece_list *list, const int64_t *index, const ost_box *box,
                                 ost_packed_fn visit, void *context, optstate_error *error) {
    return search_node(&(search){list, index, box, visit, context}, 1, 0, list->count, error);
}

typedef struct clipper {
    const ost_box *box;
    ost_piece_fn visit;
    void *context;
} clipper;

static optstate_status visit_clipped(void *context, const ost_piece *piece, optstate_error *error) {
    const clipper *wanted = context;
    ost_piece clipped;
    return ost_piece_clip(piece, wanted->box, &clipped) ? wanted->visit(wanted->context, &clipped, error) : OPTSTATE_OK;
}

static optstate_status visit_packed(void *context, const ost_packed_piece *packed, optstate_error *error) {
    ost_piece piece;
    ost_piece_unpack(packed, &piece);
    return visit_clipped(context, &piece, error);
}

/* A caller may read a tensor that it has just built, on several threads, so a copy of it is sealed. */
static optstate_status plan_unsealed(const ost_tensor *tensor, clipper *wanted, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    OST_TRY_CLEANUP(ost_tensor_sealed_copy(&scratch, &tensor, error));
    status = ost_piece_search(&tensor->pieces->pieces, tensor->pieces->index, wanted->box, visit_packed, wanted, error);
cleanup:
    ost_arena_release(&scratch);
    return status;
}

optstate_status ost_plan_overlaps(const ost_tensor *tensor, const ost_box *box, ost_piece_fn visit, void *context,
                                  optstate_error *error) {
    clipper wanted = {box, visit, context};
    ost_alloc_note_look_up();
    if (tensor->find_pieces) {
        return tensor->find_pieces(tensor, box, visit_clipped, &wanted, error);
    }
    if (tensor->whole) {
        ost_piece piece;
        ost_piece_of_whole(tensor, &piece);
        return ost_piece_clip(&piece, box, &piece) ? visit(context, &piece, error) : OPTSTATE_OK;
    }
    if (!tensor->pieces) {
        return OPTSTATE_OK;
    }
    if (tensor->held && !tensor->pieces->sealed) {
        return plan_unsealed(tensor, &wanted, error);
    }
    return ost_piece_search(&tensor->pieces->pieces, tensor->pieces->index, box, visit_packed, &wanted, error);
}

optstate_status ost_plan_replicas(const ost_tensor *tensor, const ost_box *box, ost_piece_fn visit, void *context,
                                  optstate_error *error) {
    if (!tensor->pieces) {
        return OPTSTATE_OK;
    }
    return ost_piece_search(&tensor->pieces->replicas, NULL, box, visit_packed, &(clipper){box, visit, context}, error);
}

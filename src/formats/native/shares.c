/* Which boxes a rank writes. Every holder of a replica comes to the same answer without asking the others. */
#include <inttypes.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/hash.h"
#include "formats/native/part.h"
#include "state/held.h"
#include "state/storage.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/health.h"

/* A replica is cut among its holders into slabs of no less than this. */
#define SMALLEST_SLAB_BYTES OST_MIB

typedef struct choosing {
    ost_part *part;
    ost_arena *scratch;
    ost_value *tied; /* the names that others are tied to, as keys */
    ost_value *seen; /* from where a share's bytes are to its number */
    ost_health_rules health;
    ost_refused_numbers refused;
    bool may_have_twins;
    uint32_t tensor_number;
    const char *name; /* of the tensor, or of the one that it is tied to */
} choosing;

static optstate_status find_twin(const choosing *work, ost_share *share, optstate_error *error) {
    ost_arena *arena = work->scratch;
    uint64_t fingerprint;
    OST_TRY(ost_tensor_fingerprint(share->view, &fingerprint, error));
    const char *key = ost_arena_printf(arena, "%" PRIx64 "%s", fingerprint, work->name);
    OST_NEED(key, error);
    share->twin = ost_value_int_or(ost_map_get(work->seen, key), -1);
    OST_NEED(
        share->twin >= 0 || ost_map_set(arena, work->seen, key, ost_value_int(arena, (int64_t)work->part->share_count)),
        error);
    return OPTSTATE_OK;
}

/* `whole` holds the box `held` of the tensor. */
static optstate_status take_slab(const choosing *work, ost_tensor *whole, const ost_box *held, int holder, int holders,
                                 bool lazy, optstate_error *error) {
    int axis = 0;
    while (axis + 1 < whole->ndim && whole->shape[axis] == 1) {
        axis++;
    }
    const int64_t length = whole->ndim && !ost_tensor_is_forward_only(whole) ? whole->shape[axis] : 1;
    const int64_t affordable = (int64_t)OST_MAX(ost_tensor_bytes(whole) / SMALLEST_SLAB_BYTES, 1);
    const int64_t slabs = OST_MIN(OST_MIN(length, affordable), holders);
    const uint64_t turn = ost_hash(work->name, strlen(work->name), 0) % (uint64_t)holders;
    const int64_t slab = (int64_t)(((uint64_t)holder + turn) % (uint64_t)holders);
    if (slab >= slabs) {
        return OPTSTATE_OK;
    }
    ost_part *part = work->part;
    ost_share share = {work->tensor_number, lazy,       (uint8_t)work->refused,
                       .view = whole,       .twin = -1, .shard = UINT64_MAX};
    ost_box box = *held;
    if (slabs > 1) {
        const int64_t begin = length / slabs * slab + OST_MIN(slab, length % slabs);
        box.offset[axis] += begin;
        box.extent[axis] = length / slabs + (slab < length % slabs);
        OST_TRY(ost_view_narrow(&part->arena, whole, axis, begin, box.extent[axis], &share.view, error));
    }
    for (int i = 0; i < box.ndim && !share.offset; i++) {
        OST_NEED(box.offset[i] == 0 ||
                     (share.offset = ost_arena_copy(&part->arena, box.offset, (size_t)box.ndim * sizeof *box.offset)),
                 error);
    }
    OST_TRY(work->may_have_twins ? find_twin(work, &share, error) : OPTSTATE_OK);
    OST_NEED(OST_RESERVE(part->shares, part->share_capacity, part->share_count + 1), error);
    part->shares[part->share_count++] = share;
    return OPTSTATE_OK;
}

static optstate_status take_tensor(const choosing *work, ost_tensor *tensor, optstate_error *error) {
    ost_arena *arena = &work->part->arena;
    for (const ost_held *held = tensor->held; held; held = held->next) {
        const ost_piece *piece = &held->piece;
        ost_tensor *whole;
        OST_TRY(ost_tensor_create(arena, tensor->dtype, tensor->ndim, piece->box.extent, &whole, error));
        ost_piece moved = *piece;
        moved.box = ost_tensor_box(whole);
        OST_TRY(ost_tensor_add(arena, whole, &moved, error));
        OST_TRY(take_slab(work, whole, &piece->box, held->holder, held->holders, held->lazy, error));
    }
    if (tensor->held || tensor->elems == 0 || !ost_tensor_has_pieces(tensor)) {
        return OPTSTATE_OK;
    }
    /* It comes from a checkpoint, which every rank can read. */
    const ost_box box = ost_tensor_box(tensor);
    return take_slab(work, tensor, &box, work->part->options.rank, work->part->options.ranks, false, error);
}

static optstate_status take_leaves(choosing *work, const ost_value *leaves, optstate_error *error) {
    OST_NEED(work->tied && work->seen && OST_RESERVE(work->part->shares, work->part->share_capacity, leaves->count),
             error);
    for (uint32_t i = 0; i < leaves->count; i++) {
        ost_value *first = ost_attribute(ost_value_as_tensor(leaves->items[i]), OST_ATTR_ALIAS_OF);
        OST_NEED(!first || ost_map_put(work->scratch, work->tied, first, first), error);
    }
    for (uint32_t i = 0; i < leaves->count; i++) {
        ost_tensor *tensor = ost_value_as_tensor(leaves->items[i]);
        if (tensor) {
            const char *tied_to = ost_value_as_string(ost_attribute(tensor, OST_ATTR_ALIAS_OF));
            work->name = tied_to ? tied_to : leaves->keys[i]->text;
            work->may_have_twins = ost_map_get(work->tied, work->name) || (tensor->held && tensor->held->next);
            work->refused = ost_health_refuses(&work->health, tensor);
            OST_TRY(take_tensor(work, tensor, error));
            work->tensor_number++;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_part_choose_shares(ost_part *part, const ost_state *state, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    choosing work = {part, &scratch, ost_value_new(&scratch, OPTSTATE_MAP), ost_value_new(&scratch, OPTSTATE_MAP)};
    ost_value *leaves;
    OST_TRY_CLEANUP(ost_tree_leaves_again(&scratch, state->root, state->leaves, &leaves, error));
    OST_TRY_CLEANUP(ost_health_rules_of(&scratch, state, &work.health, error));
    status = take_leaves(&work, leaves, error);
cleanup:
    ost_arena_release(&scratch);
    return status;
}

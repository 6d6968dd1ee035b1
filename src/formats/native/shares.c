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

/* `count` of the `length` indices of `axis`, from `begin` on. The axes before it have one index each. */
typedef struct slab {
    int axis;
    int64_t length;
    int64_t begin;
    int64_t count;
} slab;

static slab slab_of(const char *name, int ndim, const int64_t *extent, uint64_t bytes, int holder, int holders) {
    slab own = {0};
    while (own.axis + 1 < ndim && extent[own.axis] == 1) {
        own.axis++;
    }
    own.length = ndim ? extent[own.axis] : 1;
    const int64_t affordable = (int64_t)OST_MAX(bytes / SMALLEST_SLAB_BYTES, 1);
    const int64_t slabs = OST_MIN(OST_MIN(own.length, affordable), holders);
    const uint64_t turn = ost_hash(name, strlen(name), 0) % (uint64_t)holders;
    const int64_t number = (int64_t)(((uint64_t)holder + turn) % (uint64_t)holders);
    if (number < slabs) {
        own.begin = own.length / slabs * number + OST_MIN(number, own.length % slabs);
        own.count = own.length / slabs + (number < own.length % slabs);
    }
    return own;
}

optstate_status optstate_save_share(const char *name, optstate_dtype dtype, int ndim, const int64_t *extent, int holder,
                                    int holders, int64_t *begin, int64_t *end, optstate_error *error) {
    OST_REQUIRE(name && begin && end && (extent || ndim == 0), "a name, an extent and a place for the share", error);
    if (holder < 0 || holder >= holders) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s: a piece cannot have holder %d of %d", name, holder, holders);
    }
    const int64_t elem_bytes = (int64_t)optstate_dtype_bytes(dtype);
    int64_t bytes = elem_bytes;
    bool is_valid = elem_bytes > 0 && ndim >= 0;
    for (int axis = 0; is_valid && axis < ndim; axis++) {
        is_valid = extent[axis] >= 0 && OST_CHECKED_MUL(bytes, extent[axis], &bytes);
    }
    if (!is_valid) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s: no tensor has this dtype and extent", name);
    }
    const slab own = slab_of(name, ndim, extent, (uint64_t)bytes, holder, holders);
    const int64_t stride = own.count ? bytes / elem_bytes / own.length : 0;
    *begin = own.begin * stride;
    *end = *begin + own.count * stride;
    return OPTSTATE_OK;
}

/* `whole` has the elements of `held`'s box of the tensor. */
static optstate_status take_slab(const choosing *work, ost_tensor *whole, const ost_held *held, optstate_error *error) {
    const int ndim = ost_tensor_is_forward_only(whole) ? 0 : whole->ndim; /* such a stream is not cut */
    const slab own = slab_of(work->name, ndim, whole->shape, ost_tensor_bytes(whole), held->holder, held->holders);
    if (own.count == 0) {
        return OPTSTATE_OK;
    }
    ost_part *part = work->part;
    ost_share share = {work->tensor_number, held->lazy, held->stable,       (uint8_t)work->refused,
                       .view = whole,       .twin = -1, .shard = UINT64_MAX};
    ost_box box = held->piece.box;
    if (own.count < own.length) {
        box.offset[own.axis] += own.begin;
        box.extent[own.axis] = own.count;
        OST_TRY(ost_view_narrow(&part->arena, whole, own.axis, own.begin, own.count, &share.view, error));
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
        OST_TRY(take_slab(work, whole, held, error));
    }
    if (tensor->held || tensor->elems == 0 || !ost_tensor_has_pieces(tensor)) {
        return OPTSTATE_OK;
    }
    /* It comes from a checkpoint, which every rank can read. */
    const ost_held all = {{.box = ost_tensor_box(tensor)}, work->part->options.rank, work->part->options.ranks};
    return take_slab(work, tensor, &all, error);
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

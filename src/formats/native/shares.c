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
#include "training/roles.h"

/* A replica is cut among its holders into slabs of no less than this. */
#define SMALLEST_SLAB_BYTES OST_MIB
/* One thread compresses a share, so a larger one is cut. Counting elements cuts a weight where its master is cut. */
#define MOST_COMPRESSED_ELEMS (INT64_C(1) << 23)

typedef struct choosing {
    ost_part *part;
    ost_arena *scratch;
    ost_value *tied; /* the names that others are tied to, as keys */
    ost_value *seen; /* from where a share's bytes are to its number */
    ost_health_rules health;
    ost_training *training; /* only where weights are cut as their masters are */
    ost_value *names;       /* with it: from a tensor's address to its name */
    ost_share next;         /* what the shares of the tensor at hand have in common */
    bool may_have_twins;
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

static optstate_status add_share(const choosing *work, ost_share share, const ost_box *box, optstate_error *error) {
    ost_part *part = work->part;
    const size_t axes_bytes = (size_t)box->ndim * sizeof *box->offset;
    for (int i = 0; i < box->ndim && !share.offset; i++) {
        OST_NEED(box->offset[i] == 0 || (share.offset = ost_arena_copy(&part->arena, box->offset, axes_bytes)), error);
    }
    share.key = ost_hash(box->extent, axes_bytes, ost_hash(box->offset, axes_bytes, share.key));
    share.is_unstable = ost_tensor_is_unstable(share.view);
    OST_TRY(work->may_have_twins ? find_twin(work, &share, error) : OPTSTATE_OK);
    OST_NEED(OST_RESERVE(part->shares, part->share_capacity, part->share_count + 1), error);
    part->shares[part->share_count++] = share;
    return OPTSTATE_OK;
}

/* `whole` has the elements of `held`'s box of the tensor. */
static optstate_status take_slab(const choosing *work, ost_tensor *whole, const ost_held *held, slab own,
                                 optstate_error *error) {
    const int64_t stride = whole->elems / own.length;
    const int64_t step = work->part->options.compress ? OST_MAX(MOST_COMPRESSED_ELEMS / stride, 1) : own.count;
    for (int64_t begin = own.begin, end = own.begin + own.count; begin < end; begin += step) {
        ost_share share = work->next;
        share.lazy = held->lazy;
        share.stable = held->stable;
        share.view = whole;
        ost_box box = held->piece.box;
        const int64_t count = OST_MIN(step, end - begin);
        if (count < own.length) {
            box.offset[own.axis] += begin;
            box.extent[own.axis] = count;
            OST_TRY(ost_view_narrow(&work->part->arena, whole, own.axis, begin, count, &share.view, error));
        }
        OST_TRY(add_share(work, share, &box, error));
    }
    return OPTSTATE_OK;
}

/* A tensor without held pieces comes from a checkpoint, which every rank can read. NULL if this rank has none of it. */
static const ost_held *first_held(const choosing *work, const ost_tensor *tensor, ost_held *all) {
    if (tensor->held || tensor->elems == 0 || !ost_tensor_has_pieces(tensor)) {
        return tensor->held;
    }
    *all = (ost_held){{.box = ost_tensor_box(tensor)}, work->part->options.rank, work->part->options.ranks};
    return all;
}

static optstate_status view_held(ost_arena *arena, ost_tensor *tensor, const ost_held *held, ost_tensor **view,
                                 optstate_error *error) {
    *view = tensor;
    if (!tensor->held) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_tensor_create(arena, tensor->dtype, tensor->ndim, held->piece.box.extent, view, error));
    ost_piece moved = held->piece;
    moved.box = ost_tensor_box(*view);
    return ost_tensor_add(arena, *view, &moved, error);
}

static bool is_same_box(const ost_box *a, const ost_box *b) {
    const size_t size = (size_t)a->ndim * sizeof *a->offset;
    return memcmp(a->offset, b->offset, size) == 0 && memcmp(a->extent, b->extent, size) == 0;
}

/* A weight can be left out only by a rank that writes the same box of its master. So it is cut as that is, wherever
 * each holder of the master has the weight too: where all ranks have it whole, or both are replicated alike. */
static const ost_tensor *master_to_follow(const choosing *work, ost_tensor *weight, const ost_held *held) {
    const bool may_follow = work->training && held && !held->next && held->holders > 1 &&
                            ost_may_be_rounding(weight->dtype) && !ost_tensor_is_forward_only(weight);
    const ost_parameter *parameter = may_follow ? ost_parameter_of(work->training, weight) : NULL;
    const ost_tensor *master = parameter ? parameter->master : NULL;
    if (!master || master->dtype != OPTSTATE_F32 || !ost_tensor_has_shape(master, weight->ndim, weight->shape) ||
        !ost_map_get_int(work->names, (intptr_t)master) || ost_tensor_is_forward_only(master)) {
        return NULL;
    }
    const ost_held *other = master->held;
    const bool is_everywhere =
        held->holders == work->part->options.ranks && ost_box_elems(&held->piece.box) == weight->elems;
    const bool is_alike =
        other && !other->next && other->holders == held->holders && is_same_box(&other->piece.box, &held->piece.box);
    return is_everywhere || is_alike ? master : NULL;
}

static optstate_status follow_master(const choosing *work, ost_tensor *weight, const ost_held *held,
                                     const ost_tensor *master, optstate_error *error) {
    ost_arena *arena = &work->part->arena;
    const char *name = ost_map_get_int(work->names, (intptr_t)master)->text;
    ost_tensor *whole;
    ost_held all;
    OST_TRY(view_held(arena, weight, held, &whole, error));
    for (const ost_held *lead = first_held(work, master, &all); lead; lead = lead->next) {
        const ost_held part = {{.box = lead->piece.box}, .lazy = held->lazy, .stable = held->stable};
        ost_box inside = lead->piece.box;
        for (int axis = 0; axis < inside.ndim; axis++) {
            inside.offset[axis] -= held->piece.box.offset[axis];
        }
        ost_tensor *view;
        OST_TRY(ost_view_slice(arena, whole, &inside, &view, error));
        OST_TRY(ost_tensor_seal(arena, view, error));
        const slab own =
            slab_of(name, view->ndim, view->shape, (uint64_t)view->elems * sizeof(float), lead->holder, lead->holders);
        OST_TRY(take_slab(work, view, &part, own, error));
    }
    return OPTSTATE_OK;
}

static optstate_status take_tensor(const choosing *work, ost_tensor *tensor, optstate_error *error) {
    ost_held all;
    const ost_held *held = first_held(work, tensor, &all);
    const ost_tensor *master = master_to_follow(work, tensor, held);
    if (master) {
        return follow_master(work, tensor, held, master, error);
    }
    for (; held; held = held->next) {
        ost_tensor *whole;
        OST_TRY(view_held(&work->part->arena, tensor, held, &whole, error));
        const int ndim = ost_tensor_is_forward_only(whole) ? 0 : whole->ndim; /* such a stream is not cut */
        const slab own = slab_of(work->name, ndim, whole->shape, ost_tensor_bytes(whole), held->holder, held->holders);
        OST_TRY(take_slab(work, whole, held, own, error));
    }
    return OPTSTATE_OK;
}

/* A state whose tables cannot be made is saved all the same. */
static optstate_status find_masters(choosing *work, ost_state *state, const ost_value *leaves, optstate_error *error) {
    ost_arena *arena = work->scratch;
    ost_training *training = NULL;
    const optstate_status status = ost_training_of(state, &training, error);
    if (status != OPTSTATE_OK) {
        return status == OPTSTATE_NO_MEMORY ? status : OPTSTATE_OK;
    }
    work->training = training;
    work->names = ost_value_new(arena, OPTSTATE_MAP);
    for (uint32_t i = 0; i < leaves->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(leaves->items[i]);
        OST_NEED(!tensor || ost_attribute(tensor, OST_ATTR_ALIAS_OF) ||
                     ost_map_put(arena, work->names, ost_value_int(arena, (intptr_t)tensor), leaves->keys[i]),
                 error);
    }
    return OPTSTATE_OK;
}

static void describe_shares(choosing *work, const ost_tensor *tensor, const char *name) {
    const ost_role role = ost_role_of(tensor);
    ost_share *share = &work->next;
    share->refused = (uint8_t)ost_health_refuses(&work->health, tensor);
    share->key = ost_hash(name, strlen(name), tensor->dtype);
    share->branch = (uint32_t)ost_hash(name, strcspn(name, "/"), 0);
    share->is_frozen = role == OST_ROLE_FROZEN;
    share->is_trained = role == OST_ROLE_UNKNOWN && share->refused == OST_REFUSE_NOT_FINITE;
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
            describe_shares(work, tensor, leaves->keys[i]->text);
            OST_TRY(take_tensor(work, tensor, error));
            work->next.tensor_number++;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_part_choose_shares(ost_part *part, ost_state *state, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    choosing work = {part, &scratch, ost_value_new(&scratch, OPTSTATE_MAP), ost_value_new(&scratch, OPTSTATE_MAP),
                     .next.twin = -1};
    ost_value *leaves;
    OST_TRY_CLEANUP(ost_tree_leaves_again(&scratch, state->root, state->leaves, &leaves, error));
    OST_TRY_CLEANUP(ost_health_rules_of(&scratch, state, &work.health, error));
    OST_TRY_CLEANUP(part->options.compress && part->options.ranks > 1 ? find_masters(&work, state, leaves, error)
                                                                      : OPTSTATE_OK);
    status = take_leaves(&work, leaves, error);
cleanup:
    ost_arena_release(&scratch);
    return status;
}

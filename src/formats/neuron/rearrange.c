/* Between the ranks' stored tensors and whole weights. */
#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "formats/neuron/mapping.h"
#include "state/transfer.h"
#include "state/view.h"
#include "training/layout/steps.h"

static optstate_status check_division(const ost_tensor *tensor, int axis, int64_t count, const char *what,
                                      optstate_error *error) {
    if (axis < 0 || axis >= tensor->ndim || tensor->shape[axis] % count != 0) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "its shape %s does not hold %" PRId64 " %s on axis %d",
                        ost_shape_format(tensor->ndim, tensor->shape).text, count, what, axis);
    }
    return OPTSTATE_OK;
}

/* A part for each copy of the key/value heads, with a stretch of each of `groups`. */
static optstate_status split_by_copy(ost_arena *arena, const ost_tensor *from, int axis, int64_t groups, int64_t copies,
                                     ost_tensor ***parts, optstate_error *error) {
    int64_t *shares = OST_NEW(arena, int64_t, (size_t)copies);
    OST_NEED(shares && (*parts = OST_NEW(arena, ost_tensor *, (size_t)copies)), error);
    for (int64_t copy = 0; copy < copies; copy++) {
        shares[copy] = 1;
    }
    return ost_step_split(arena, from, axis, groups, shares, (size_t)copies, *parts, error);
}

/* Each copy of a key/value head serves a run of that head's queries. The original has the runs head by head, and the
 * stored tensor copy by copy. */
static optstate_status permute_heads(ost_arena *arena, ost_neuron_heads heads, int axis, bool to_stored,
                                     ost_tensor **tensor, optstate_error *error) {
    OST_TRY(check_division(*tensor, axis, heads.query, "heads", error));
    if (heads.copies == 1 || heads.key_value == 1) {
        return OPTSTATE_OK;
    }
    ost_tensor **runs = NULL;
    OST_TRY(ost_tensor_seal(arena, *tensor, error));
    OST_TRY(split_by_copy(arena, *tensor, axis, to_stored ? heads.key_value : 1, heads.copies, &runs, error));
    return ost_step_join(arena, runs, (size_t)heads.copies, axis, to_stored ? 1 : heads.key_value, tensor, error);
}

/* The later copies become replicas, which `verify` compares. */
static optstate_status fold_copies(ost_arena *arena, int64_t copies, ost_tensor **tensor, optstate_error *error) {
    ost_tensor **parts = NULL;
    OST_TRY(check_division(*tensor, 0, copies, "copies", error));
    OST_TRY(split_by_copy(arena, *tensor, 0, 1, copies, &parts, error));
    return ost_split_join(arena, (ost_split){.known = true, .axis = OST_REPLICATED}, parts, (size_t)copies, tensor,
                          error);
}

static optstate_status tile(ost_arena *arena, int64_t copies, ost_tensor **tensor, optstate_error *error) {
    ost_tensor **repeated = OST_NEW(arena, ost_tensor *, (size_t)copies);
    OST_NEED(repeated, error);
    for (int64_t copy = 0; copy < copies; copy++) {
        repeated[copy] = *tensor;
    }
    return ost_view_concat(arena, repeated, (size_t)copies, 0, tensor, error);
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : a;
}

static optstate_status unfuse(ost_arena *arena, const ost_neuron_stored *stored, size_t member, ost_tensor **part,
                              optstate_error *error) {
    if (stored->member_count == 1) {
        return OPTSTATE_OK;
    }
    if (stored->is_shared) {
        return ost_view_cast(arena, *part, (*part)->dtype, part, error);
    }
    /* The members before it, itself, and those after it. The metadata has whole lengths, of which a rank has a part. */
    int64_t shares[3] = {0};
    for (size_t i = 0; i < stored->member_count; i++) {
        shares[(i >= member) + (i > member)] += stored->members[i].share;
    }
    const int64_t unit = common_divisor(common_divisor(shares[0], shares[2]), shares[1]);
    for (size_t i = 0; unit && i < OST_COUNT_OF(shares); i++) {
        shares[i] /= unit;
    }
    ost_tensor *parts[OST_COUNT_OF(shares)];
    OST_TRY(ost_step_split(arena, *part, stored->fuse_axis, 1, shares, OST_COUNT_OF(shares), parts, error));
    *part = parts[1];
    return OPTSTATE_OK;
}

optstate_status ost_neuron_join(ost_arena *arena, const ost_neuron_stored *stored, size_t member,
                                ost_tensor *const *parts, int tp, ost_tensor **whole, optstate_error *error) {
    const ost_neuron_member *wanted = &stored->members[member];
    const int step = wanted->order == OST_NEURON_ADJACENT ? (int)wanted->heads.copies : 1;
    ost_tensor **own = OST_NEW(arena, ost_tensor *, (size_t)tp);
    OST_NEED(own, error);
    size_t count = 0;
    for (int rank = 0; rank < (stored->drifts ? 1 : tp); rank += step) {
        own[count] = parts[rank];
        OST_TRY(unfuse(arena, stored, member, &own[count++], error));
    }
    OST_TRY(ost_split_join(arena, stored->split, own, count, whole, error));
    if (wanted->order == OST_NEURON_QUERY) {
        return permute_heads(arena, wanted->heads, stored->split.axis, false, whole, error);
    }
    return wanted->order == OST_NEURON_TILED ? fold_copies(arena, wanted->heads.copies, whole, error) : OPTSTATE_OK;
}

static optstate_status are_equal(ost_arena *arena, ost_tensor *a, ost_tensor *b, bool *equal, optstate_error *error) {
    *equal = a->dtype == b->dtype && ost_tensor_has_shape(a, b->ndim, b->shape);
    const size_t bytes = *equal ? ost_tensor_bytes(a) : 0;
    ost_arena scratch = {0};
    optstate_status status = OPTSTATE_OK;
    if (bytes) {
        char *both = OST_NEW(&scratch, char, 2 * bytes);
        OST_NEED_CLEANUP(both, error);
        OST_TRY_CLEANUP(ost_tensor_peek(arena, a, 0, a->elems, a->dtype, both, error));
        OST_TRY_CLEANUP(ost_tensor_peek(arena, b, 0, b->elems, b->dtype, both + bytes, error));
        *equal = memcmp(both, both + bytes, bytes) == 0;
    }
cleanup:
    ost_arena_release(&scratch);
    return status;
}

static optstate_status check_shared(ost_arena *arena, const ost_neuron_stored *stored, ost_tensor *const *wholes,
                                    optstate_error *error) {
    for (size_t i = 1; i < stored->member_count; i++) {
        bool equal = false;
        OST_TRY(are_equal(arena, wholes[0], wholes[i], &equal, error));
        if (!equal) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "%s and %s differ, but this model fuses their layers and has one matrix for both. Run "
                            "with a tensor-parallel size that divides the key/value heads, and without fuse_qkv; "
                            "gate_proj and up_proj are always fused",
                            stored->members[0].name, stored->members[i].name);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_neuron_cut(ost_arena *arena, const ost_neuron_stored *stored, ost_tensor *const *wholes, int tp,
                               ost_tensor **parts, optstate_error *error) {
    OST_TRY(stored->is_shared ? check_shared(arena, stored, wholes, error) : OPTSTATE_OK);
    const size_t count = stored->is_shared ? 1 : stored->member_count;
    ost_tensor **shares = OST_NEW(arena, ost_tensor *, count * (size_t)tp);
    OST_NEED(shares, error);
    for (size_t i = 0; i < count; i++) {
        const ost_neuron_member *member = &stored->members[i];
        ost_tensor *arranged = wholes[i];
        if (member->order == OST_NEURON_QUERY) {
            OST_TRY(permute_heads(arena, member->heads, stored->split.axis, true, &arranged, error));
        } else if (member->order == OST_NEURON_TILED) {
            OST_TRY(tile(arena, member->heads.copies, &arranged, error));
        }
        for (int rank = 0; rank < tp; rank++) {
            OST_TRY(ost_split_cut(arena, stored->split, arranged, rank, tp, &shares[rank * count + i], error));
        }
    }
    for (int rank = 0; rank < tp; rank++) {
        parts[rank] = shares[rank * count];
        if (count > 1) {
            OST_TRY(ost_step_join(arena, &shares[rank * count], count, stored->fuse_axis, 1, &parts[rank], error));
        }
    }
    return OPTSTATE_OK;
}

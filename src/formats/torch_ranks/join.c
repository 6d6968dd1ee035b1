#include "formats/torch_ranks/torch_ranks.h"

#include "state/sample.h"
#include "state/view.h"

/* What one rank has at a place in the tree. */
typedef struct held {
    const ost_torch_file *file;
    const ost_value *value;
} held;

typedef struct joining {
    ost_arena *arena;
    ost_arena *scratch;
    size_t ranks;
} joining;

static optstate_status join_place(const joining *job, const held *items, size_t count, bool is_state,
                                  ost_value **joined, optstate_error *error);

static optstate_status join_tensors(const joining *job, const held *items, size_t count, ost_value **joined,
                                    optstate_error *error) {
    ost_shard_join join = {0};
    for (size_t i = 0; i < count; i++) {
        const optstate_status status =
            ost_shard_join_add(job->arena, &join, items[i].value->tensor, items[i].file->mesh.rank, error);
        if (status != OPTSTATE_OK) {
            ost_error_prefix(error, "%s", items[i].file->path);
            return status;
        }
    }
    OST_NEED(*joined = ost_value_tensor(job->arena, join.whole), error);
    return OPTSTATE_OK;
}

static optstate_status join_by_rank(const joining *job, const held *items, size_t count, ost_value **joined,
                                    optstate_error *error) {
    OST_NEED(*joined = ost_value_new(job->arena, OPTSTATE_MAP), error);
    (*joined)->per_rank = true;
    for (size_t i = 0; i < count; i++) {
        ost_value *kept = NULL;
        OST_TRY(ost_torch_keep(job->arena, items[i].value, &kept, error));
        OST_NEED(ost_map_put(job->arena, *joined, ost_value_int(job->arena, items[i].file->mesh.rank), kept), error);
    }
    return OPTSTATE_OK;
}

static optstate_status join_child(const joining *job, const held *items, size_t count, const ost_value *key,
                                  size_t index, bool is_state, ost_value **joined, optstate_error *error) {
    held *children = OST_NEW(job->scratch, held, count);
    size_t found = 0;
    OST_NEED(children, error);
    for (size_t i = 0; i < count; i++) {
        children[found] = (held){items[i].file, key ? ost_map_find(items[i].value, key) : items[i].value->items[index]};
        found += children[found].value != NULL;
    }
    if (!children->value) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s has a key that equals no other, so its ranks cannot be joined",
                        items->file->path);
    }
    const optstate_status status = join_place(job, children, found, is_state, joined, error);
    if (status == OPTSTATE_CORRUPT && key && ost_value_as_string(key)) {
        ost_error_prefix(error, "%s", key->text);
    }
    return status;
}

/* A pipeline's ranks have keys of their own. */
static optstate_status join_branch(const joining *job, const held *items, size_t count, bool is_state,
                                   ost_value **joined, optstate_error *error) {
    const ost_value *first = items[0].value;
    const bool is_map = first->kind == OPTSTATE_MAP;
    OST_NEED(*joined = ost_value_new(job->arena, first->kind), error);
    for (size_t i = 0; i < (is_map ? count : 1); i++) {
        for (size_t k = 0; k < items[i].value->count; k++) {
            const ost_value *key = is_map ? items[i].value->keys[k] : NULL;
            const bool has_states =
                is_state || (ost_value_is_string(key, "state") && ost_map_get(first, "param_groups"));
            ost_value *child = NULL, *own_key = NULL;
            if (key && ost_map_find(*joined, key)) {
                continue;
            }
            OST_TRY(join_child(job, items, count, key, k, has_states, &child, error));
            OST_TRY(key ? ost_torch_keep(job->arena, key, &own_key, error) : OPTSTATE_OK);
            OST_NEED(
                key ? ost_map_put(job->arena, *joined, own_key, child) : ost_list_append(job->arena, *joined, child),
                error);
        }
    }
    return OPTSTATE_OK;
}

/* The generators' states are bytes, and may differ anywhere. */
static optstate_status are_replicas(const joining *job, const held *items, size_t count, bool *alike,
                                    optstate_error *error) {
    ost_tensor *first = items[0].value->tensor;
    *alike = first->dtype != OPTSTATE_U8;
    for (size_t i = 1; *alike && i < count; i++) {
        OST_TRY(ost_tensors_look_alike(job->scratch, first, items[i].value->tensor, alike, error));
    }
    return OPTSTATE_OK;
}

/* A plain tensor among an optimizer's states may be one of FSDP1's flat slices, which can look alike and be no copies.
 */
static optstate_status join_place(const joining *job, const held *items, size_t count, bool is_state,
                                  ost_value **joined, optstate_error *error) {
    const ost_value *first = items[0].value;
    bool is_one_kind = true, is_equal = true;
    for (size_t i = 1; i < count; i++) {
        const ost_value *other = items[i].value;
        is_one_kind &= other->kind == first->kind && (!ost_value_is_sequence(first) || other->count == first->count);
        is_equal = is_equal && first->kind != OPTSTATE_MAP && ost_value_equal(first, other);
    }
    if (is_one_kind && first->kind == OPTSTATE_TENSOR) {
        bool is_whole = ost_is_shard(first->tensor) || job->ranks == 1;
        OST_TRY(is_whole || (is_state && first->tensor->ndim) ? OPTSTATE_OK
                                                              : are_replicas(job, items, count, &is_whole, error));
        return is_whole ? join_tensors(job, items, count, joined, error)
                        : join_by_rank(job, items, count, joined, error);
    }
    if (is_one_kind && (first->kind == OPTSTATE_MAP || (ost_value_is_sequence(first) && !ost_value_is_leaf(first)))) {
        return join_branch(job, items, count, is_state, joined, error);
    }
    return is_equal ? ost_torch_keep(job->arena, first, joined, error) : join_by_rank(job, items, count, joined, error);
}

optstate_status ost_torch_ranks_join(ost_state *state, ost_arena *scratch, const ost_torch_file *files, size_t count,
                                     ost_value **tree, optstate_error *error) {
    held *roots = OST_NEW(scratch, held, count);
    OST_NEED(roots, error);
    for (size_t i = 0; i < count; i++) {
        roots[i] = (held){&files[i], files[i].root};
    }
    return join_place(&(joining){&state->arena, scratch, count}, roots, count, false, tree, error);
}

/* From flat keys back to the tree that was saved. */
#include <string.h>

#include "base/python_class.h"
#include "base/text.h"
#include "formats/dcp/dcp.h"
#include "training/attributes.h"
#include "training/training.h"

typedef struct tree {
    ost_dcp_index *index;
    ost_arena *arena;
    ost_value *lists;  /* maps that are keyed by list indices until all their items are in */
    ost_value *firsts; /* from a range to the name of the first tensor that starts with it */
    ost_buffer name;
} tree;

#define BAD_PATH(t, error, key)                                                                     \
    OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the metadata gives %s a path that is unusable or taken", \
             (t)->index->folder, key)

/* An integer is an index into a list, and a tuple wraps a key. NULL for what is neither that nor a string. */
static const ost_value *key_of(const ost_value *step) {
    if (ost_value_is(step, OPTSTATE_TUPLE)) {
        return ost_value_count(step) == 1 && ost_value_is_leaf(step) ? step->items[0] : NULL;
    }
    return ost_value_is(step, OPTSTATE_STRING) || ost_value_is(step, OPTSTATE_INT) ? step : NULL;
}

static optstate_status put(tree *t, const char *flat_key, const ost_value *path, ost_value *leaf,
                           optstate_error *error) {
    const size_t length = ost_value_is_sequence(path) ? path->count : 0;
    ost_value *branch = t->index->state->root;
    ost_buffer_truncate(&t->name, 0);
    if (!length || length > OST_MAX_DEPTH) {
        return BAD_PATH(t, error, flat_key);
    }
    for (size_t i = 0; i < length; i++) {
        const ost_value *key = key_of(path->items[i]);
        const bool is_last = i + 1 == length;
        ost_value *child = key ? ost_map_find(branch, key) : NULL;
        if (!key || branch->kind != OPTSTATE_MAP || (child && is_last)) {
            return BAD_PATH(t, error, flat_key);
        }
        if (!child) {
            child = is_last ? leaf : ost_value_new(t->arena, OPTSTATE_MAP);
            OST_NEED(ost_map_put(t->arena, branch, ost_value_copy(t->arena, key), child), error);
            if (!is_last && path->items[i + 1]->kind == OPTSTATE_INT) {
                OST_NEED(ost_list_append(&t->index->scratch, t->lists, child), error);
            }
        }
        ost_buffer_text(&t->name, i ? "/" : "");
        ost_name_append_key(&t->name, key);
        branch = child;
    }
    return ost_buffer_check(&t->name, error);
}

/* Our writer stores a tied weight once. PyTorch's stores it twice, and leaves no trace of the tie. */
static optstate_status mark_if_tied(tree *t, const ost_dcp_item *item, optstate_error *error) {
    ost_arena *scratch = &t->index->scratch;
    ost_value *range = ost_value_bytes(scratch, OPTSTATE_BYTES, &item->first_range, sizeof item->first_range);
    OST_NEED(range, error);
    const ost_value *first = ost_map_find(t->firsts, range);
    if (first) {
        OST_NEED(ost_attribute_set(t->arena, item->tensor, OST_ATTR_ALIAS_OF, ost_value_copy(t->arena, first)), error);
    } else {
        OST_NEED(ost_map_put(scratch, t->firsts, range, ost_value_string(scratch, ost_buffer_string(&t->name))), error);
    }
    return OPTSTATE_OK;
}

/* Ranks that each wrote their own metadata also each wrote every value. Those that differ are all kept. */
static ost_value *unite(ost_value *by_rank) {
    for (size_t i = 1; i < by_rank->count; i++) {
        if (!ost_value_equal(by_rank->items[0], by_rank->items[i])) {
            by_rank->per_rank = true;
            return by_rank;
        }
    }
    return ost_value_item(by_rank, 0);
}

static optstate_status put_item(tree *t, const ost_dcp_item *item, const ost_value *path, optstate_error *error) {
    ost_value *leaf = item->tensor ? ost_value_tensor(t->arena, item->tensor) : unite(item->by_rank);
    OST_NEED(leaf, error);
    OST_TRY(put(t, item->key, path, leaf, error));
    return item->tensor && item->first_range.source ? mark_if_tied(t, item, error) : OPTSTATE_OK;
}

/* A list with holes stays a map, so that no name changes. */
static optstate_status make_list(ost_arena *arena, ost_value *map, optstate_error *error) {
    ost_value *list = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(list, error);
    for (size_t i = 0; i < map->count; i++) {
        ost_value *item = ost_map_get_int(map, (int64_t)i);
        if (!item) {
            return OPTSTATE_OK;
        }
        OST_NEED(ost_list_append(arena, list, item), error);
    }
    *map = *list;
    return OPTSTATE_OK;
}

/* The groups of optimizer.state_dict() list integers, and DCP made strings of the same keys of its state. */
static optstate_status restore_indices(ost_arena *arena, ost_value *optimizer, optstate_error *error) {
    const ost_value *states = ost_map_get(optimizer, "state");
    const ost_value *params = ost_map_get(ost_value_item(ost_map_get(optimizer, "param_groups"), 0), "params");
    if (!ost_value_is(states, OPTSTATE_MAP) || !ost_value_is(ost_value_item(params, 0), OPTSTATE_INT)) {
        return OPTSTATE_OK;
    }
    ost_value *indexed = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = 0; i < states->count; i++) {
        const char *key = ost_value_as_string(states->keys[i]);
        int number = 0;
        if (!key || !ost_match_numbers("#", key, &number) || (key[0] == '0' && key[1])) {
            return OPTSTATE_OK;
        }
        OST_NEED(ost_map_put(arena, indexed, ost_value_int(arena, number), states->items[i]), error);
    }
    OST_NEED(ost_map_set(arena, optimizer, "state", indexed), error);
    return OPTSTATE_OK;
}

static optstate_status build(tree *t, optstate_error *error) {
    ost_dcp_index *index = t->index;
    OST_NEED(t->lists && t->firsts, error);
    /* The items are in the order of the ranks that wrote them. Only the paths have that of the state. */
    for (size_t i = 0; i < index->paths->count; i++) {
        const ost_value *position = ost_map_find(index->keys, index->paths->keys[i]);
        if (!position) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the metadata names %s, and does not say where it is stored",
                            index->folder, index->paths->keys[i]->text);
        }
        OST_TRY(put_item(t, &index->items[position->integer], index->paths->items[i], error));
    }
    for (size_t i = 0; i < index->keys->count; i++) {
        if (!ost_map_find(index->paths, index->keys->keys[i])) {
            const ost_value path = {.kind = OPTSTATE_TUPLE, .items = &index->keys->keys[i], .count = 1};
            OST_TRY(put_item(t, &index->items[i], &path, error));
        }
    }
    for (size_t i = 0; i < ost_value_count(index->empty_maps); i++) {
        OST_TRY(put(t, "an empty map", index->empty_maps->items[i], ost_value_new(t->arena, OPTSTATE_MAP), error));
    }
    for (size_t i = 0; i < t->lists->count; i++) {
        OST_TRY(make_list(t->arena, t->lists->items[i], error));
    }
    OST_NEED(ost_classes_restore(t->arena, &index->state->root, index->classes), error);
    ost_training training;
    OST_TRY(ost_training_survey(&index->scratch, index->state, &training, error));
    for (size_t i = 0; i < training.optimizer_count; i++) {
        OST_TRY(restore_indices(t->arena, training.optimizers[i].branch, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_dcp_build_tree(ost_dcp_index *index, optstate_error *error) {
    tree t = {
        .index = index,
        .arena = &index->state->arena,
        .lists = ost_value_new(&index->scratch, OPTSTATE_LIST),
        .firsts = ost_value_new(&index->scratch, OPTSTATE_MAP),
    };
    const optstate_status status = build(&t, error);
    ost_buffer_release(&t.name);
    return status;
}

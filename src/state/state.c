#include "state/state.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/alloc.h"
#include "base/hash.h"
#include "base/text.h"
#include "state/planner.h"

optstate_status optstate_state_create(optstate_state **state, optstate_error *error) {
    OST_REQUIRE(state, "a place for the state", error);
    ost_state *made = ost_calloc(1, sizeof *made);
    *state = NULL;
    OST_NEED(made, error);
    made->root = ost_value_new(&made->arena, OPTSTATE_MAP);
    made->warnings = ost_value_new(&made->arena, OPTSTATE_LIST);
    made->warned = ost_value_new(&made->arena, OPTSTATE_MAP);
    made->format = "memory";
    made->layout = (optstate_layout){-1, -1, -1, -1, -1, -1};
    if (!made->root || !made->warnings || !made->warned) {
        optstate_state_close(made);
        return OST_NO_MEMORY(error);
    }
    *state = made;
    return OPTSTATE_OK;
}

void optstate_state_close(optstate_state *state) {
    if (state) {
        ost_state_unwatch_crcs(state);
        ost_arena_release(&state->arena);
        ost_free(state);
    }
}

optstate_status ost_state_warn(ost_state *state, optstate_error *error, const char *format, ...) {
    char text[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    ost_replace_controls(text);
    if (!ost_map_get(state->warned, text)) {
        ost_value *warning = ost_value_string(&state->arena, text);
        OST_NEED(ost_list_append(&state->arena, state->warnings, warning) &&
                     ost_map_put(&state->arena, state->warned, warning, warning),
                 error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_state_add_check(ost_state *state, const ost_check *check, optstate_error *error) {
    ost_check *copy = ost_arena_copy(&state->arena, check, sizeof *check);
    OST_NEED(copy, error);
    copy->next = state->checks;
    state->checks = copy;
    return OPTSTATE_OK;
}

/* Sizes and times, but no paths: two hosts may mount one folder in different places. */
static optstate_status hash_file(void *context, const ost_piece *piece, optstate_error *error) {
    (void)error;
    const int64_t facts[] = {(int64_t)piece->source->seen.size, (int64_t)piece->source->seen.stamp};
    *(uint64_t *)context += piece->source->seen.exists ? ost_hash(facts, sizeof facts, 0) : 0;
    return OPTSTATE_OK;
}

static optstate_status finish_tensor(ost_state *state, ost_tensor *tensor, uint64_t *files_hash,
                                     optstate_error *error) {
    if (tensor->find_pieces) {
        return OPTSTATE_OK; /* checked at its commit, and again by each read */
    }
    OST_TRY(ost_tensor_seal(&state->arena, tensor, error));
    OST_TRY(ost_tensor_check_coverage(tensor, error));
    const ost_box whole = ost_tensor_box(tensor);
    return state->identity ? OPTSTATE_OK : ost_plan_overlaps(tensor, &whole, hash_file, files_hash, error);
}

optstate_status ost_state_finish(ost_state *state, optstate_error *error) {
    const char *origin = state->path ? state->path : "the state";
    const ost_value *earlier = state->leaves;
    ost_value *leaves;
    state->training = NULL;
    state->leaves = NULL; /* a failure must not leave it looking finished */
    optstate_status status = ost_tree_leaves_again(&state->arena, state->root, earlier, &leaves, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s", origin);
        return status;
    }
    uint64_t files_hash = 0;
    for (uint32_t i = 0; i < leaves->count; i++) {
        ost_tensor *tensor = ost_value_as_tensor(leaves->items[i]);
        status = tensor ? finish_tensor(state, tensor, &files_hash, error) : OPTSTATE_OK;
        if (status != OPTSTATE_OK) {
            ost_error_prefix(error, "%s: %s", origin, leaves->keys[i]->text);
            return status;
        }
    }
    if (!state->identity) {
        state->identity = ost_arena_printf(&state->arena, "%016" PRIx64, files_hash);
        OST_NEED(state->identity, error);
    }
    state->leaves = leaves;
    return OPTSTATE_OK;
}

const char *optstate_state_format(const optstate_state *state) {
    return state->format;
}

optstate_health optstate_state_health(const optstate_state *state, const char **name) {
    if (name) {
        *name = state ? state->not_finite : NULL;
    }
    return state ? state->health : OPTSTATE_HEALTH_UNKNOWN;
}

const char *optstate_state_identity(const optstate_state *state) {
    return state->identity ? state->identity : "";
}

optstate_layout optstate_state_layout(const optstate_state *state) {
    return state->layout;
}

const char *optstate_state_optimizer(const optstate_state *state) {
    return state->optimizer;
}

const optstate_value *optstate_state_warnings(const optstate_state *state) {
    return state->warnings;
}

optstate_value *optstate_state_root(const optstate_state *state) {
    return state->root;
}

const optstate_value *optstate_state_find(const optstate_state *state, const char *name) {
    if (!state || !name) {
        return NULL;
    }
    const ost_value *leaf = ost_map_get(state->leaves, name);
    return leaf ? leaf : ost_tree_find(state->root, name);
}

const optstate_value *optstate_state_leaves(const optstate_state *state) {
    return state->leaves;
}

optstate_status optstate_state_put(optstate_state *state, const char *name, optstate_value *value,
                                   optstate_error *error) {
    OST_REQUIRE(state && name, "a state and a name", error);
    state->leaves = NULL;
    return ost_tree_put(&state->arena, state->root, name, value, error);
}

void optstate_state_set_layout(optstate_state *state, optstate_layout layout) {
    state->layout = layout;
}

optstate_status optstate_state_set_optimizer(optstate_state *state, const char *name, optstate_error *error) {
    OST_REQUIRE(state, "a state", error);
    state->optimizer = ost_arena_strdup(&state->arena, name);
    OST_NEED(state->optimizer || !name, error);
    return OPTSTATE_OK;
}

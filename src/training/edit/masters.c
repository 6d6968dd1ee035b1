#include "training/edit/masters.h"

#include <string.h>

#include "base/text.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/optimizer_tree.h"

#define MODEL "model/"
#define STATES "optimizer/state/"
#define MASTER "/master"

typedef struct rewrite {
    ost_arena *arena;
    ost_value *masters; /* by the full name of their weight */
    optstate_dtype dtype;
    size_t count;
} rewrite;

static bool is_master(const char *name, const ost_value *leaf) {
    return ost_value_is(leaf, OPTSTATE_TENSOR) && ost_starts_with(name, STATES) &&
           ost_ends_with(name + strlen(STATES), MASTER);
}

static optstate_status replace_by_cast(ost_arena *arena, const ost_tensor *from, optstate_dtype dtype, ost_value **leaf,
                                       optstate_error *error) {
    ost_tensor *view = NULL;
    OST_TRY(ost_view_cast(arena, from, dtype, &view, error));
    view->attributes = (*leaf)->tensor->attributes;
    OST_NEED(*leaf = ost_value_tensor(arena, view), error);
    return OPTSTATE_OK;
}

static optstate_status promote_master(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    const rewrite *job = context;
    const ost_tensor *weight = ost_value_as_tensor(*leaf);
    if (is_master(name, *leaf)) {
        *leaf = NULL;
        return OPTSTATE_OK;
    }
    const char *original = ost_value_as_string(ost_attribute(weight, OST_ATTR_ALIAS_OF));
    const ost_value *own = ost_map_get(job->masters, name);
    const ost_tensor *master = ost_value_as_tensor(own || !original ? own : ost_map_get(job->masters, original));
    if (!weight || !master || !ost_starts_with(name, MODEL)) {
        return OPTSTATE_OK;
    }
    if (!ost_tensor_has_shape(master, weight->ndim, weight->shape)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s has shape %s, but its master has %s", name,
                        ost_shape_format(weight->ndim, weight->shape).text,
                        ost_shape_format(master->ndim, master->shape).text);
    }
    return replace_by_cast(job->arena, master, master->dtype, leaf, error);
}

/* A weight that the source lacks is added, so that no master is lost. One that the user left out stays out. */
static optstate_status collect_masters(ost_state *state, ost_value *masters, optstate_error *error) {
    const ost_value *leaves = state->leaves;
    for (size_t i = 0; i < leaves->count; i++) {
        const char *name = leaves->keys[i]->text;
        if (!is_master(name, leaves->items[i])) {
            continue;
        }
        const int size = (int)(strlen(name) - strlen(STATES) - strlen(MASTER));
        const char *weight = ost_arena_printf(&state->arena, MODEL "%.*s", size, name + strlen(STATES));
        OST_NEED(weight && ost_map_set(&state->arena, masters, weight, leaves->items[i]), error);
        if (!ost_map_get(leaves, weight) && !ost_map_get(state->left_out, weight)) {
            OST_TRY(ost_tree_put(&state->arena, state->root, weight, leaves->items[i], error));
        }
    }
    return OPTSTATE_OK;
}

static bool has_masters(const ost_value *leaves) {
    for (size_t i = 0; i < ost_value_count(leaves); i++) {
        if (is_master(leaves->keys[i]->text, leaves->items[i])) {
            return true;
        }
    }
    return false;
}

/* The masters that --include or --exclude dropped while keeping their weights, by name. */
static optstate_status find_dropped_masters(ost_state *state, ost_value **masters, optstate_error *error) {
    OST_NEED(*masters = ost_value_new(&state->arena, OPTSTATE_MAP), error);
    for (size_t i = 0; state->left_out && i < state->leaves->count; i++) {
        const char *weight = state->leaves->keys[i]->text;
        if (!ost_starts_with(weight, MODEL)) {
            continue;
        }
        const char *name = ost_master_name(&state->arena, weight);
        OST_NEED(name, error);
        ost_value *master = ost_map_get(state->left_out, name);
        OST_NEED(!is_master(name, master) || ost_map_set(&state->arena, *masters, name, master), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_weights_warn_of_dropped_masters(ost_state *state, optstate_error *error) {
    ost_value *dropped = NULL;
    OST_TRY(find_dropped_masters(state, &dropped, error));
    return dropped->count ? ost_state_warn(state, error,
                                           "--include or --exclude left out the fp32 masters, so the model's own, "
                                           "rounded weights are exported; add --weights master to take the masters")
                          : OPTSTATE_OK;
}

static optstate_status restore_dropped_masters(ost_state *state, optstate_error *error) {
    ost_value *dropped = NULL;
    OST_TRY(find_dropped_masters(state, &dropped, error));
    for (size_t i = 0; i < dropped->count; i++) {
        OST_TRY(ost_tree_put(&state->arena, state->root, dropped->keys[i]->text, dropped->items[i], error));
    }
    return dropped->count ? ost_state_finish(state, error) : OPTSTATE_OK;
}

optstate_status ost_weights_from_master(ost_state *state, optstate_error *error) {
    OST_TRY(restore_dropped_masters(state, error));
    if (!has_masters(state->leaves)) {
        return ost_state_warn(
            state, error, "--weights master changed nothing: %s, so the weights are written as they are",
            has_masters(state->left_out) ? "no master is named after a weight that is kept (--names FILE names them)"
                                         : "there is no optimizer/state/*/master");
    }
    rewrite job = {.arena = &state->arena, .masters = ost_value_new(&state->arena, OPTSTATE_MAP)};
    OST_NEED(job.masters, error);
    OST_TRY(ost_optimizer_require_names(state, "--weights master", error));
    OST_TRY(ost_state_finish(state, error));
    OST_TRY(collect_masters(state, job.masters, error));
    OST_TRY(ost_tree_rewrite(&state->arena, &state->root, promote_master, &job, error));
    return ost_state_finish(state, error);
}

/* A key-value table keeps its optimizer state under model/, beside its weight. */
static optstate_status cast_weight(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    rewrite *job = context;
    const ost_tensor *weight = ost_value_as_tensor(*leaf);
    const ost_value *table_part = ost_attribute(weight, OST_ATTR_TABLE);
    if (!weight || !ost_starts_with(name, MODEL) || !optstate_dtype_is_float(weight->dtype) ||
        (table_part && !ost_value_is_string(table_part, "weight"))) {
        return OPTSTATE_OK;
    }
    job->count++;
    const optstate_status status =
        weight->dtype == job->dtype ? OPTSTATE_OK : replace_by_cast(job->arena, weight, job->dtype, leaf, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "--dtype: %s", name);
    }
    return status;
}

optstate_status ost_weights_cast(ost_state *state, optstate_dtype dtype, optstate_error *error) {
    rewrite job = {.arena = &state->arena, .dtype = dtype};
    OST_TRY(ost_tree_rewrite(&state->arena, &state->root, cast_weight, &job, error));
    if (!job.count) {
        OST_TRY(ost_state_warn(state, error,
                               "--dtype changed nothing: it applies to floating tensors under model/, and the source "
                               "has none"));
    }
    return ost_state_finish(state, error);
}

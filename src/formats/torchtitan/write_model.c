/* The entries that torchtitan's live model asks for. */
#include <string.h>

#include "base/name_list.h"
#include "formats/torchtitan/torchtitan.h"
#include "state/view.h"
#include "training/edit/tree.h"
#include "training/layout/layout.h"
#include "training/roles.h"

#define ROUTER "router.gate.weight"

static const ost_value *weights_of(const ost_state *state) {
    return state ? ost_map_get(state->root, OST_MODEL) : NULL;
}

static const ost_value *states_of(const ost_state *state) {
    return state ? ost_tree_find(state->root, OST_OPTIMIZER "/state") : NULL;
}

/* A name without its layer's number, so that --like may be a model of another depth. NULL when memory runs out. */
static const char *kind_of(ost_arena *arena, const ost_value *key) {
    const char *name = key->kind == OPTSTATE_STRING ? key->text : "";
    const char *rest = key->kind == OPTSTATE_STRING && ost_starts_with(key->text, "layers.")
                           ? strchr(key->text + strlen("layers."), '.')
                           : NULL;
    return rest ? ost_arena_printf(arena, "layers.*%s", rest) : name;
}

optstate_status ost_titan_list_lacking(ost_arena *arena, const ost_value *map, const ost_value *other,
                                       ost_name_list *names, optstate_error *error) {
    ost_value *kinds = ost_value_new(arena, OPTSTATE_MAP);
    const ost_value *const both[] = {other, map};
    OST_NEED(kinds, error);
    for (size_t side = 0; side < OST_COUNT_OF(both); side++) {
        for (size_t i = 0; ost_value_is(both[side], OPTSTATE_MAP) && i < both[side]->count; i++) {
            const char *kind = kind_of(arena, both[side]->keys[i]);
            OST_NEED(kind, error);
            if (side && !ost_map_get(kinds, kind) && !ost_titan_is_buffer(kind)) {
                ost_name_list_add(names, kind);
            }
            OST_NEED(ost_map_set(arena, kinds, kind, both[side]->keys[i]), error);
        }
    }
    return OPTSTATE_OK;
}

/* A run of torchtitan's needs no table of its family to stay one. */
static OST_FALLIBLE is_laid_out(const ost_titan_job *job, bool *is, optstate_error *error) {
    const ost_value *weights = weights_of(job->state), *states = states_of(job->state);
    if (!job->like) {
        *is = ost_map_get(weights, OST_TITAN_EMBEDDING) || (job->own && !ost_map_get(weights, "model.norm.weight"));
        return OPTSTATE_OK;
    }
    ost_name_list names = {0};
    OST_TRY(ost_titan_list_lacking(job->arena, weights, weights_of(job->like), &names, error));
    OST_TRY(states_of(job->like) ? ost_titan_list_lacking(job->arena, states, states_of(job->like), &names, error)
                                 : OPTSTATE_OK);
    *is = !names.count;
    return OPTSTATE_OK;
}

static OST_FALLIBLE check_like(const ost_titan_job *job, optstate_error *error) {
    const ost_value *weights = weights_of(job->state), *wanted = weights_of(job->like);
    ost_name_list lacking = {0}, extra = {0};
    OST_TRY(ost_titan_list_lacking(job->arena, wanted, weights, &lacking, error));
    OST_TRY(ost_titan_list_lacking(job->arena, weights, wanted, &extra, error));
    if (lacking.count || extra.count) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--like %s is of another model: only %s has %s. Pass a step of the run that will resume",
                        job->like->path, lacking.count ? "it" : "the source",
                        ost_name_list_text(lacking.count ? &lacking : &extra));
    }
    for (size_t i = 0; i < weights->count; i++) {
        const ost_tensor *own = ost_value_as_tensor(weights->items[i]);
        const ost_tensor *other = ost_value_as_tensor(ost_map_find(wanted, weights->keys[i]));
        if (own && !ost_titan_is_buffer(weights->keys[i]->text) &&
            !(other && ost_tensor_has_shape(own, other->ndim, other->shape))) {
            return ost_state_warn(job->state, error,
                                  "--like %s has other sizes than the source, as %s shows, so it gives only the "
                                  "spelling. The run that resumes must have the source's",
                                  job->like->path, weights->keys[i]->text);
        }
    }
    return OPTSTATE_OK;
}

/* A router's buffers, as --like's layers have them or else as today's release does. Zeros leave its choice as it is. */
static OST_FALLIBLE add_router_buffers(const ost_titan_job *job, const ost_value *kinds, ost_value *weights,
                                       size_t router, ost_name_list *added, optstate_error *error) {
    const char *name = weights->keys[router]->text;
    const ost_tensor *gate = weights->items[router]->tensor;
    for (size_t i = 0; i < kinds->count; i++) {
        const char *key =
            ost_arena_printf(job->arena, "%.*s%s", (int)(strlen(name) - strlen(ROUTER)), name, kinds->keys[i]->text);
        ost_tensor *zeros = NULL;
        OST_NEED(key, error);
        if (!ost_map_get(weights, key)) {
            OST_TRY(ost_tensor_create(job->arena, OPTSTATE_F32, 1, gate->shape, &zeros, error));
            const ost_box whole = ost_tensor_box(zeros);
            OST_TRY(ost_view_paste_zeros(job->arena, zeros, &whole, error));
            OST_NEED(ost_map_set(job->arena, weights, key, ost_value_tensor(job->arena, zeros)), error);
            ost_name_list_add(added, key);
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE add_buffers(const ost_titan_job *job, optstate_error *error) {
    ost_arena *arena = job->arena;
    const ost_value *wanted = weights_of(job->like);
    ost_value *weights = ost_map_copy_without(arena, weights_of(job->state), NULL);
    ost_value *kinds = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(weights && kinds && (job->like || ost_map_branch(arena, kinds, "expert_bias_E")), error);
    for (size_t i = 0; i < ost_value_count(wanted); i++) {
        const char *name = ost_value_as_string(wanted->keys[i]);
        if (name && ost_titan_is_buffer(name) && strchr(name, '.')) {
            OST_NEED(ost_map_set(arena, kinds, strrchr(name, '.') + 1, wanted->keys[i]), error);
        } else if (name && ost_titan_is_buffer(name)) { /* RoPE's table, which follows from the run's settings */
            OST_NEED(ost_map_put(arena, weights, wanted->keys[i], wanted->items[i]), error);
        }
    }
    ost_name_list added = {0};
    for (size_t i = 0, count = weights->count; i < count; i++) {
        const ost_tensor *weight = ost_value_as_tensor(weights->items[i]);
        if (weight && weight->ndim == 2 && ost_ends_with(weights->keys[i]->text, ".moe." ROUTER)) {
            OST_TRY(add_router_buffers(job, kinds, weights, i, &added, error));
        }
    }
    OST_TRY(ost_branch_replace(job->state, OST_MODEL, weights, error));
    return added.count ? ost_state_warn(job->state, error,
                                        "torchtitan balances its experts' load with buffers that the source lacks. "
                                        "They start at zero, which routes as the source does: %s",
                                        ost_name_list_text(&added))
                       : OPTSTATE_OK;
}

/* Its Llama would take these names too, pass over the biases, and rotate other pairs. */
static OST_FALLIBLE warn_of_family(const ost_titan_job *job, optstate_error *error) {
    const ost_value *config = NULL;
    OST_TRY(ost_model_config(job->state, &config, error));
    const char *type = ost_model_sizes_of(config).model_type;
    return !type || ost_is_among(type, OST_WORDS("llama", "mistral", "qwen3", "qwen3_moe"))
               ? OPTSTATE_OK
               : ost_state_warn(job->state, error,
                                "torchtitan ships no %s. The run's model must have a place for each of the weights, "
                                "and rotate as transformers does, with CosSinRoPE",
                                type);
}

optstate_status ost_titan_settle_model(const ost_titan_job *job, optstate_error *error) {
    const ost_value *weights = NULL;
    bool is_ready = false;
    OST_TRY(ost_training_weights(job->state, OST_TITAN, &weights, error));
    if (!ost_holds_tensor(weights)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "torchtitan needs a model's weights, and the source has none. Name its model with --model KEY");
    }
    OST_TRY(is_laid_out(job, &is_ready, error));
    if (!is_ready) {
        const ost_layout_target target = {OST_LAYOUT_TORCHTITAN, weights_of(job->like), states_of(job->like)};
        OST_TRY(ost_edit_model_layout(job->state, &target, error));
        OST_TRY(warn_of_family(job, error));
    }
    OST_TRY(job->like ? check_like(job, error) : OPTSTATE_OK);
    return is_ready && !job->like ? OPTSTATE_OK : add_buffers(job, error);
}

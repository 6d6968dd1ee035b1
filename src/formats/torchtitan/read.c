/* From the tree that torchtitan stored to the usual one. Names and shapes stay, so the state of a fused projection is
 * under a name that no weight has. */
#include <string.h>

#include "base/checked.h"
#include "formats/torchtitan/torchtitan.h"
#include "state/transfer.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/edit/tree.h"

#define SAMPLED_ROWS 64
#define SAMPLED_ELEMS 64

bool ost_titan_is_buffer(const char *name) {
    return ost_glob_match_any(OST_WORDS("freqs_cis", "*.moe.expert_bias*", "*.moe.tokens_per_expert*"), name);
}

ost_value *ost_titan_head(const ost_value *weights) {
    ost_value *head = ost_map_get(weights, "lm_head.weight");
    return head ? head : ost_map_get(weights, "output.weight");
}

static bool has_key(const ost_value *map, const char *glob) {
    for (size_t i = 0; ost_value_is(map, OPTSTATE_MAP) && i < map->count; i++) {
        if (map->keys[i]->kind == OPTSTATE_STRING && ost_glob_match(glob, map->keys[i]->text)) {
            return true;
        }
    }
    return false;
}

static bool is_whole_run(const ost_value *root) {
    return ost_map_get(ost_map_get(root, OST_TITAN_PROGRESS), "step") &&
           has_key(ost_map_get(root, OST_OPTIMIZER), "param_groups.*.lr") && !ost_map_get(root, OST_TRAINER);
}

/* A seed, or the last step. With a record of its models it is our own `dcp`, which keeps its tree. */
static bool is_weights_alone(const ost_state *state) {
    const ost_value *root = state->root;
    bool fits = !ost_map_get(state->record, "models") && ost_map_get(root, OST_TITAN_EMBEDDING) &&
                has_key(root, "layers.*_norm.weight");
    for (size_t i = 0; fits && i < root->count; i++) {
        fits = root->items[i]->kind == OPTSTATE_TENSOR;
    }
    return fits;
}

static OST_FALLIBLE take_weights(ost_state *state, bool is_nested, optstate_error *error) {
    OST_TRY(is_nested || !has_key(state->root, "*.*") ? OPTSTATE_OK : ost_edit_take_model(state, "/", error));
    const ost_value *weights = ost_map_get(state->root, OST_MODEL);
    for (size_t i = 0; ost_value_is(weights, OPTSTATE_MAP) && i < weights->count; i++) {
        ost_tensor *weight = ost_value_as_tensor(weights->items[i]);
        if (weight && weights->keys[i]->kind == OPTSTATE_STRING && ost_titan_is_buffer(weights->keys[i]->text)) {
            OST_NEED(ost_attribute_set(&state->arena, weight, OST_ATTR_ROLE, ost_value_string(&state->arena, "buffer")),
                     error);
        }
    }
    return OPTSTATE_OK;
}

/* A tensor that cannot be read is left for finishing, which --exclude can get past. */
static OST_FALLIBLE compare_rows(ost_arena *arena, ost_tensor *a, ost_tensor *b, bool *same, optstate_error *error) {
    const int64_t rows = OST_MIN(a->shape[0], SAMPLED_ROWS), count = OST_MIN(a->shape[1], SAMPLED_ELEMS);
    optstate_status status = ost_tensor_seal(arena, a, error);
    status = status == OPTSTATE_OK ? ost_tensor_seal(arena, b, error) : status;
    status = status == OPTSTATE_OK ? ost_tensor_check_coverage(a, error) : status;
    status = status == OPTSTATE_OK ? ost_tensor_check_coverage(b, error) : status;
    ost_gatherer gatherer = {0};
    *same = true;
    for (int64_t row = 0; status == OPTSTATE_OK && *same && row < rows; row++) {
        const int64_t begin = a->shape[0] / rows * row * a->shape[1];
        unsigned char left[SAMPLED_ELEMS * sizeof(double)] = {0}, right[sizeof left] = {0};
        status = ost_gather_range(&gatherer, a, NULL, begin, begin + count, a->dtype, left, error);
        if (status == OPTSTATE_OK) {
            status = ost_gather_range(&gatherer, b, NULL, begin, begin + count, a->dtype, right, error);
        }
        *same = memcmp(left, right, sizeof left) == 0;
    }
    ost_gatherer_release(&gatherer);
    *same &= status == OPTSTATE_OK;
    return status == OPTSTATE_CORRUPT ? OPTSTATE_OK : status;
}

/* A tied head is stored again. It is one that no optimizer lists, and that has kept up with a trained embedding. */
static OST_FALLIBLE find_tie(ost_state *state, optstate_error *error) {
    ost_arena *arena = &state->arena;
    const ost_value *weights = ost_map_get(state->root, OST_MODEL);
    ost_tensor *embedding = ost_value_as_tensor(ost_map_get(weights, OST_TITAN_EMBEDDING));
    ost_tensor *head = ost_value_as_tensor(ost_titan_head(weights));
    if (!embedding || !head || embedding->ndim != 2 || !embedding->elems || head->dtype != embedding->dtype ||
        !optstate_dtype_is_float(head->dtype) || !ost_tensor_has_shape(head, 2, embedding->shape)) {
        return OPTSTATE_OK;
    }
    ost_training *training = NULL;
    bool is_tied = false;
    OST_TRY(ost_training_of(state, &training, error));
    if (ost_parameter_of(training, embedding) && !ost_parameter_of(training, head)) {
        OST_TRY(compare_rows(arena, embedding, head, &is_tied, error));
    }
    return is_tied ? ost_weight_retie(arena, head, OST_MODEL "/" OST_TITAN_EMBEDDING, error) : OPTSTATE_OK;
}

/* An object whose name means something else under trainer/ stays at the top. */
static OST_FALLIBLE take_objects(ost_state *state, bool is_nested, optstate_error *error) {
    ost_arena *arena = &state->arena;
    const ost_value *stored = state->root;
    ost_value *root = ost_value_new(arena, OPTSTATE_MAP), *trainer = ost_value_new(arena, OPTSTATE_MAP);
    ost_value *objects = ost_value_new(arena, OPTSTATE_LIST), *step = ost_tree_find(stored, "train_state/step");
    OST_NEED(root && trainer && objects, error);
    if (ost_value_as_tensor(step) && step->tensor->elems == 1) {
        int64_t count = 0;
        OST_TRY(ost_tensor_peek(arena, step->tensor, 0, 1, OPTSTATE_I64, &count, error));
        step = ost_value_int(arena, count);
    }
    OST_NEED(ost_map_set(arena, trainer, "global_steps", step), error);
    for (const char *const *name = OST_WORDS(OST_MODEL, OST_OPTIMIZER); *name; name++) {
        OST_NEED(!ost_map_get(stored, *name) || ost_map_set(arena, root, *name, ost_map_get(stored, *name)), error);
    }
    for (size_t i = 0; i < stored->count; i++) {
        ost_value *key = stored->keys[i];
        if (!ost_map_find(root, key)) {
            const bool is_taken = ost_is_among(ost_value_as_string(key), OST_WORDS("global_steps", "framework"));
            OST_NEED(ost_map_put(arena, is_taken ? root : trainer, key, stored->items[i]) &&
                         ost_list_append(arena, objects, key),
                     error);
        }
    }
    ost_value *own = ost_map_branch(arena, ost_map_branch(arena, trainer, "framework"), OST_TITAN);
    OST_NEED(ost_map_set(arena, own, "objects", objects) &&
                 ost_map_set(arena, own, "nests_model", ost_value_bool(arena, is_nested)) &&
                 ost_map_set(arena, root, OST_TRAINER, trainer),
             error);
    const int64_t ranks = ost_value_int_or(ost_tree_find(trainer, OST_TITAN_LOADER "/world_size"), 0);
    state->layout.dp = ranks > 0 && ranks <= INT32_MAX ? (int)ranks : state->layout.dp;
    return ost_branch_replace(state, "", root, error);
}

bool ost_titan_is_its_run(const ost_state *state) {
    return is_whole_run(state->root) || is_weights_alone(state);
}

optstate_status ost_titan_adopt(ost_state *state, optstate_error *error) {
    const bool is_run = is_whole_run(state->root);
    const bool is_nested = ost_value_is(ost_map_get(state->root, OST_MODEL), OPTSTATE_MAP);
    OST_TRY(take_weights(state, is_nested, error));
    if (!is_run) {
        return OPTSTATE_OK;
    }
    OST_TRY(take_objects(state, is_nested, error));
    OST_TRY(optstate_state_record_optimizer(state, OST_OPTIMIZER, &(optstate_optimizer_class){0}, OST_MODEL, error));
    OST_TRY(ost_edit_take_optimizer(state, OST_OPTIMIZER, OST_OPTIMIZER, error));
    return find_tie(state, error);
}

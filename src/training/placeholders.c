#include "training/placeholders.h"

#include "base/name_list.h"
#include "base/text.h"
#include "training/training.h"

typedef struct tally {
    size_t tensors;
    size_t real_floats;
    size_t weights; /* placeholders by that name */
    size_t biases;
    ost_name_list placeholders;
} tally;

/* A layer without inputs or outputs still has two axes. */
static bool is_like_placeholder(const ost_tensor *tensor) {
    return tensor->ndim == 1 && tensor->elems == 0 && optstate_dtype_is_float(tensor->dtype);
}

static void count(const ost_value *leaves, tally *found) {
    for (size_t i = 0; i < ost_value_count(leaves); i++) {
        const ost_tensor *tensor = ost_value_as_tensor(leaves->items[i]);
        found->tensors += tensor != NULL;
        found->real_floats += tensor && tensor->elems && optstate_dtype_is_float(tensor->dtype);
        if (tensor && is_like_placeholder(tensor)) {
            ost_name_list_add(&found->placeholders, leaves->keys[i]->text);
            found->weights += ost_ends_with(leaves->keys[i]->text, "weight");
            found->biases += ost_ends_with(leaves->keys[i]->text, "bias");
        }
    }
}

optstate_status ost_state_check_not_hollow(const ost_state *state, bool is_own_save, optstate_error *error) {
    tally found = {state->dropped_tensors, state->dropped_tensors};
    count(state->leaves, &found);
    /* A trainer's own tensors, such as its random state, do not make up for a model without any. */
    const ost_value *model = ost_map_get(state->leaves, OST_MODEL);
    const bool has_empty_model = ost_value_is(model, OPTSTATE_MAP) && model->count == 0;
    if ((!found.tensors || has_empty_model) && !is_own_save) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s holds no tensors%s. If it should have weights, its save went wrong: under ZeRO-3 or FSDP, "
                        "gather them first, or use the framework's own checkpoint. `optstate inspect` shows its values",
                        state->path, found.tensors ? " in its model" : "");
    }
    /* Models do have empty buffers. They have no empty weight, and not more empty tensors than others. */
    const bool is_hollow = is_own_save ? found.weights && found.weights + found.biases > 1
                                       : found.weights || found.placeholders.count > found.real_floats;
    if (!is_hollow) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_CORRUPT,
                    "%s has empty placeholders in place of weights, as state_dict() of a live ZeRO-3 model gives: %s. "
                    "Use the checkpoint that engine.save_checkpoint wrote, or save again with "
                    "stage3_gather_16bit_weights_on_model_save. If they are meant to be empty, --exclude them",
                    state->path, ost_name_list_text(&found.placeholders));
}

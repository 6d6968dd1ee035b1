#include "training/roles.h"

#include <string.h>

#include "training/attributes.h"

ost_role ost_role_of(const ost_tensor *weight) {
    const ost_value *role = ost_attribute(weight, OST_ATTR_ROLE);
    return ost_value_is_string(role, "parameter") ? OST_ROLE_PARAMETER
           : ost_value_is_string(role, "frozen")  ? OST_ROLE_FROZEN
           : ost_value_is_string(role, "buffer")  ? OST_ROLE_BUFFER
                                                  : OST_ROLE_UNKNOWN;
}

optstate_status ost_training_weights(ost_state *state, const char *target, const ost_value **weights,
                                     optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    const ost_model *model = ost_model_named(training, OST_MODEL);
    *weights = model ? model->branch : NULL;
    for (size_t i = 0; i < ost_value_count(*weights); i++) {
        const ost_value *key = (*weights)->keys[i];
        if (key->kind != OPTSTATE_STRING || strlen(key->text) != key->size) {
            const char *name = ost_name_in(&state->arena, OST_MODEL, key);
            OST_NEED(name, error);
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "%s names each weight by text without a zero byte, and cannot hold %.200s. Leave it out "
                            "with --exclude",
                            target, name);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_weights_first(ost_state *state, const ost_value *weights, size_t index, size_t *first,
                                  optstate_error *error) {
    ost_tensor *weight = ost_value_as_tensor(weights->items[index]);
    const char *name = ost_value_as_string(ost_attribute(weight, OST_ATTR_ALIAS_OF));
    *first = index;
    if (!name) {
        return OPTSTATE_OK;
    }
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    const ost_value *path = ost_name_split(&state->arena, name);
    OST_NEED(path, error);
    const int64_t at = ost_map_index(weights, path->items[path->count - 1]);
    const ost_tensor *other = ost_weight_first(training, weight);
    if (at >= 0 && other && ost_value_as_tensor(weights->items[at]) == other &&
        !ost_attribute(other, OST_ATTR_ALIAS_OF) && other->dtype == weight->dtype &&
        ost_tensor_has_shape(other, weight->ndim, weight->shape)) {
        *first = (size_t)at;
    }
    return OPTSTATE_OK;
}

/* optstate/value.h, over base/value.h. */
#include <stdio.h>

#include "base/python_class.h"
#include "state/state.h"

optstate_kind optstate_value_kind(const optstate_value *value) {
    return value ? value->kind : OPTSTATE_NONE;
}

int64_t optstate_value_int(const optstate_value *value) {
    return ost_value_int_or(value, 0);
}

double optstate_value_float(const optstate_value *value) {
    return ost_value_number_or(value, 0);
}

const char *optstate_value_bytes(const optstate_value *value, size_t *size) {
    const bool present = ost_value_has_text(value);
    if (size) {
        *size = present ? value->size : 0;
    }
    return present ? value->text : NULL;
}

const optstate_tensor *optstate_value_tensor(const optstate_value *value) {
    return ost_value_as_tensor(value);
}

size_t optstate_value_count(const optstate_value *container) {
    return ost_value_count(container);
}

const optstate_value *optstate_value_item(const optstate_value *container, size_t index) {
    return ost_value_item(container, index);
}

const optstate_value *optstate_value_key(const optstate_value *map, size_t index) {
    return ost_value_has_keys(map) && index < map->count ? map->keys[index] : NULL;
}

const optstate_value *optstate_value_get(const optstate_value *map, const char *key) {
    return ost_map_get(map, key);
}

bool optstate_value_is_per_rank(const optstate_value *map) {
    return map && map->per_rank;
}

const char *optstate_value_class(const optstate_value *value, const optstate_value **factory) {
    if (factory) {
        *factory = value ? ost_value_factory(value) : NULL;
    }
    return value ? ost_class_name(value->python_class) : NULL;
}

void optstate_value_format(const optstate_value *value, char *text, size_t capacity) {
    /* Leaves room for the "..." and the closing brackets. */
    const size_t margin = 16;
    ost_buffer printed = {0};
    ost_value_format(&printed, value, capacity > 2 * margin ? capacity - margin : capacity);
    snprintf(text, capacity, "%s", ost_buffer_string(&printed));
    ost_buffer_release(&printed);
}

optstate_value *optstate_value_new(optstate_state *state, optstate_kind none_or_container) {
    const bool valid = none_or_container == OPTSTATE_NONE || ost_value_is_container(&(ost_value){none_or_container});
    return state && valid ? ost_value_new(&state->arena, none_or_container) : NULL;
}

optstate_value *optstate_value_new_bool(optstate_state *state, bool boolean) {
    return state ? ost_value_bool(&state->arena, boolean) : NULL;
}

optstate_value *optstate_value_new_int(optstate_state *state, int64_t integer) {
    return state ? ost_value_int(&state->arena, integer) : NULL;
}

optstate_value *optstate_value_new_float(optstate_state *state, double real) {
    return state ? ost_value_float(&state->arena, real) : NULL;
}

optstate_value *optstate_value_new_string(optstate_state *state, const char *text) {
    return state ? ost_value_string(&state->arena, text) : NULL;
}

optstate_value *optstate_value_new_bytes(optstate_state *state, optstate_kind kind, const void *data, size_t size) {
    const bool valid = ost_value_has_text(&(ost_value){kind}) && (data || size == 0);
    return state && valid ? ost_value_bytes(&state->arena, kind, data, size) : NULL;
}

optstate_value *optstate_value_new_tensor(optstate_state *state, optstate_tensor *tensor) {
    return state ? ost_value_tensor(&state->arena, tensor) : NULL;
}

optstate_value *optstate_value_new_per_rank(optstate_state *state, int rank, optstate_value *item) {
    ost_value *map = optstate_value_new(state, OPTSTATE_MAP);
    if (!map || !ost_map_put(&state->arena, map, ost_value_int(&state->arena, rank), item)) {
        return NULL;
    }
    map->per_rank = true;
    return map;
}

optstate_status optstate_value_append(optstate_state *state, optstate_value *sequence, optstate_value *item,
                                      optstate_error *error) {
    OST_REQUIRE(state, "a state", error);
    if (sequence && (!ost_value_is_container(sequence) || ost_value_has_keys(sequence))) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "only a list, a tuple or a set can be appended to");
    }
    state->leaves = NULL;
    OST_NEED(ost_list_append(&state->arena, sequence, item), error);
    return OPTSTATE_OK;
}

optstate_status optstate_value_put(optstate_state *state, optstate_value *map, optstate_value *key,
                                   optstate_value *item, optstate_error *error) {
    OST_REQUIRE(state, "a state", error);
    if (map && !ost_value_has_keys(map)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "only a map or an object has keys");
    }
    state->leaves = NULL;
    OST_NEED(ost_map_put(&state->arena, map, key, item), error);
    return OPTSTATE_OK;
}

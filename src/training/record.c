#include "training/record.h"

/* The map under `key`, in place of whatever else a file had there. */
static ost_value *map_under(ost_arena *arena, ost_value *parent, const char *key) {
    ost_value *map = ost_map_get(parent, key);
    if (ost_value_is(map, OPTSTATE_MAP)) {
        return map;
    }
    map = ost_value_new(arena, OPTSTATE_MAP);
    return ost_map_set(arena, parent, key, map) ? map : NULL;
}

static ost_value *record_of(ost_state *state) {
    if (!ost_value_is(state->record, OPTSTATE_MAP)) {
        state->record = ost_value_new(&state->arena, OPTSTATE_MAP);
    }
    return state->record;
}

static ost_value *section_of(ost_state *state, const char *section) {
    return map_under(&state->arena, record_of(state), section);
}

optstate_status ost_record_put(ost_state *state, const char *key, const ost_value *value, optstate_error *error) {
    OST_NEED(ost_map_set(&state->arena, record_of(state), key, ost_value_copy(&state->arena, value)), error);
    return OPTSTATE_OK;
}

static ost_value *entry_of(ost_state *state, const char *optimizer) {
    return map_under(&state->arena, section_of(state, "optimizers"), optimizer);
}

static ost_value *string_or_none(ost_arena *arena, const char *text) {
    return text ? ost_value_string(arena, text) : ost_value_new(arena, OPTSTATE_NONE);
}

optstate_status ost_record_set(ost_state *state, const char *optimizer, const char *key, ost_value *value,
                               optstate_error *error) {
    OST_NEED(ost_map_set(&state->arena, entry_of(state, optimizer), key, value), error);
    return OPTSTATE_OK;
}

static optstate_status record_text(ost_state *state, const char *optimizer, const char *key, const char *text,
                                   optstate_error *error) {
    return text ? ost_record_set(state, optimizer, key, ost_value_string(&state->arena, text), error) : OPTSTATE_OK;
}

static optstate_status record_model(ost_state *state, const char *name, optstate_error *error) {
    OST_NEED(ost_map_set(&state->arena, section_of(state, "models"), name, ost_value_bool(&state->arena, true)), error);
    return OPTSTATE_OK;
}

optstate_status optstate_state_record_model(optstate_state *state, const char *name, optstate_error *error) {
    OST_REQUIRE(state && name, "a state and the model's name", error);
    state->training = NULL;
    return record_model(state, name, error);
}

optstate_status optstate_state_record_optimizer(optstate_state *state, const char *name,
                                                const optstate_optimizer_class *ran, const char *model,
                                                optstate_error *error) {
    OST_REQUIRE(state && name && ran, "a state, the optimizer's name and its class", error);
    if (ran->kind && !optstate_optimizer_kind_named(ran->kind)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s: no kind of optimizer is called \"%s\"; give an unknown optimizer only a name", name,
                        ran->kind);
    }
    state->training = NULL;
    OST_TRY(record_text(state, name, "kind", ran->kind, error));
    OST_TRY(record_text(state, name, "class", ran->name, error));
    OST_NEED(entry_of(state, name), error);
    return record_text(state, name, "model", model, error);
}

optstate_status optstate_state_record_owner(optstate_state *state, const char *optimizer, const char *key,
                                            const char *weight, optstate_error *error) {
    OST_REQUIRE(state && optimizer && key && weight, "a state, an optimizer, its parameter and a weight", error);
    ost_arena *arena = &state->arena;
    state->training = NULL;
    ost_value *weights = map_under(arena, entry_of(state, optimizer), "weights");
    OST_NEED(ost_map_set(arena, weights, key, ost_value_string(arena, weight)), error);
    return OPTSTATE_OK;
}

optstate_status optstate_state_record_scheduler(optstate_state *state, const char *name, const char *optimizer,
                                                optstate_error *error) {
    OST_REQUIRE(state && name && optimizer, "a state, a scheduler and its optimizer", error);
    ost_arena *arena = &state->arena;
    ost_value *schedulers = map_under(arena, entry_of(state, optimizer), "schedulers");
    OST_NEED(ost_map_set(arena, schedulers, name, ost_value_bool(arena, true)), error);
    return OPTSTATE_OK;
}

static optstate_status record_owners(ost_state *state, const ost_optimizer *optimizer, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_value *weights = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(weights, error);
    for (size_t i = 0; i < optimizer->count; i++) {
        const ost_parameter *parameter = &optimizer->parameters[i];
        if (parameter->name && parameter->model != optimizer->model) {
            const char *weight = ost_parameter_weight_name(arena, parameter);
            OST_NEED((weight || !parameter->model) &&
                         ost_map_put(arena, weights, parameter->key, string_or_none(arena, weight)),
                     error);
        }
    }
    OST_TRY(ost_record_set(state, optimizer->name, "model", string_or_none(arena, optimizer->model), error));
    ost_map_remove(entry_of(state, optimizer->name), "weights");
    return weights->count ? ost_record_set(state, optimizer->name, "weights", weights, error) : OPTSTATE_OK;
}

optstate_status ost_record_tables(ost_state *state, const ost_training *training, optstate_error *error) {
    if (ost_value_is(state->record, OPTSTATE_MAP)) {
        ost_map_remove(state->record, "models");
    }
    for (size_t i = 0; i < training->model_count; i++) {
        OST_TRY(record_model(state, training->models[i].name, error));
    }
    for (size_t i = 0; i < training->optimizer_count; i++) {
        const ost_optimizer *optimizer = &training->optimizers[i];
        const char *kind = optimizer->kind ? optimizer->kind->name : NULL;
        OST_NEED(entry_of(state, optimizer->name), error);
        OST_TRY(record_text(state, optimizer->name, optimizer->is_certain ? "kind" : "resembles", kind, error));
        OST_TRY(record_text(state, optimizer->name, "class", optimizer->class_name, error));
        OST_TRY(optimizer->is_owned ? record_owners(state, optimizer, error) : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

optstate_status ost_record_rename_optimizer(ost_state *state, const char *from, const char *to, optstate_error *error) {
    ost_value *entry = entry_of(state, from);
    OST_NEED(entry, error);
    ost_value *optimizers = ost_map_get(state->record, "optimizers");
    ost_map_remove(optimizers, from);
    OST_NEED(ost_map_set(&state->arena, optimizers, to, entry), error);
    return OPTSTATE_OK;
}

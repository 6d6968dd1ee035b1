/* The tables, as optstate/training.h gives them. */
#include "training/training.h"

optstate_status optstate_state_training(optstate_state *state, optstate_training *training, optstate_error *error) {
    OST_REQUIRE(state && training, "a state and a place for the answer", error);
    ost_training *tables = NULL;
    OST_TRY(ost_training_of(state, &tables, error));
    const char **models = OST_NEW(&state->arena, const char *, tables->model_count + 1);
    optstate_optimizer_info *optimizers = OST_NEW(&state->arena, optstate_optimizer_info, tables->optimizer_count + 1);
    OST_NEED(models && optimizers, error);
    for (size_t i = 0; i < tables->model_count; i++) {
        models[i] = tables->models[i].name;
    }
    for (size_t i = 0; i < tables->optimizer_count; i++) {
        const ost_optimizer *from = &tables->optimizers[i];
        optimizers[i] = (optstate_optimizer_info){from->name,         from->kind,   from->is_certain, from->is_indexed,
                                                  from->is_flattened, from->states, from->group_list, from->class_name};
    }
    *training = (optstate_training){models, tables->model_count, optimizers, tables->optimizer_count};
    return OPTSTATE_OK;
}

static optstate_status add_master(ost_arena *arena, const char *weight, const ost_optimizer *optimizer,
                                  const ost_parameter *parameter, ost_value *masters, optstate_error *error) {
    const char *master = ost_parameter_state_name(arena, optimizer, parameter, "master");
    OST_NEED(weight && master && ost_map_set(arena, masters, weight, ost_value_string(arena, master)), error);
    return OPTSTATE_OK;
}

static optstate_status add_tied_names(ost_arena *arena, const ost_training *training, const ost_model *model,
                                      ost_value *masters, optstate_error *error) {
    for (size_t i = 0; i < model->branch->count; i++) {
        ost_tensor *weight = ost_value_as_tensor(model->branch->items[i]);
        const ost_parameter *parameter = ost_parameter_of(training, weight);
        if (parameter && parameter->master && parameter->group && parameter->weight != weight) {
            OST_TRY(add_master(arena, ost_name_in(arena, model->name, model->branch->keys[i]),
                               parameter->group->optimizer, parameter, masters, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status optstate_state_masters(optstate_state *state, const optstate_value **masters, optstate_error *error) {
    OST_REQUIRE(state && masters, "a state and a place for the answer", error);
    ost_arena *arena = &state->arena;
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    ost_value *map = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(map, error);
    for (size_t o = 0; o < training->optimizer_count; o++) {
        const ost_optimizer *optimizer = &training->optimizers[o];
        for (size_t i = 0; i < optimizer->count; i++) {
            const ost_parameter *parameter = &optimizer->parameters[i];
            if (parameter->master && parameter->weight) {
                OST_TRY(
                    add_master(arena, ost_parameter_weight_name(arena, parameter), optimizer, parameter, map, error));
            }
        }
    }
    for (size_t i = 0; map->count && i < training->model_count; i++) {
        OST_TRY(add_tied_names(arena, training, &training->models[i], map, error));
    }
    *masters = map;
    return OPTSTATE_OK;
}

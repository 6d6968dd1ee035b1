/* From the joined part to the state's model/ and optimizer/. */
#include "base/name_list.h"
#include "formats/deepspeed/read/flat.h"
#include "formats/deepspeed/read/reader.h"
#include "training/attributes.h"
#include "training/build.h"

/* NULL where the files do not say. */
static const char *role_of(const ost_dsr_reader *reader, const ost_dsr_part *part, const ost_value *name) {
    if (ost_map_find(part->moments, name) || ost_map_find(reader->trained, name)) {
        return "parameter";
    }
    if (ost_map_find(reader->buffers, name) || ost_dsr_is_tied_buffer(reader, name->text)) {
        return "buffer";
    }
    const bool knows_trained = !part->indexed && (part->moments->count > 0 || reader->trained->count > 0);
    const ost_value *unfrozen = ost_map_get(ost_map_get(reader->config.engine, OST_DS_OWN), OST_DS_OWN_UNFROZEN);
    /* exclude_frozen_parameters leaves a frozen weight's second name, and takes its first. */
    const ost_value *first = ost_map_find(ost_map_get(reader->top, "shared_params"), name);
    if ((ost_map_find(ost_map_get(reader->top, "frozen_param_shapes"), name) && !ost_map_find(unfrozen, name)) ||
        (first && !ost_map_find(part->module, first))) {
        return "frozen";
    }
    return knows_trained && reader->buffers && !ost_dsr_is_extra_state(name->text) ? "parameter" : NULL;
}

static optstate_status set_roles(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error) {
    for (size_t i = 0; i < part->module->count; i++) {
        ost_tensor *tensor = ost_value_as_tensor(part->module->items[i]);
        const ost_value *name = part->module->keys[i];
        const char *role = tensor && !ost_map_find(part->aliases, name) ? role_of(reader, part, name) : NULL;
        OST_NEED(
            !role || ost_attribute_set(reader->arena, tensor, OST_ATTR_ROLE, ost_value_string(reader->arena, role)),
            error);
    }
    return OPTSTATE_OK;
}

/* `item` is NULL if the files hold only a stand-in. */
static optstate_status resolve(ost_dsr_reader *reader, const ost_dsr_part *part, const ost_value *name,
                               ost_value **item, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_value *first = ost_map_find(part->aliases, name);
    const ost_value *stored = first ? first : name;
    *item = ost_dsr_is_placeholder(part, stored) ? NULL : ost_map_find(part->module, stored);
    ost_tensor *tensor = ost_value_as_tensor(*item);
    if (!first || !tensor) {
        return OPTSTATE_OK;
    }
    const char *full_name = ost_name_join(arena, OST_MODEL, first->text);
    OST_TRY(ost_dsr_cast(arena, tensor, tensor->dtype, &tensor, error));
    *item = ost_value_tensor(arena, tensor);
    OST_NEED(
        *item && full_name && ost_attribute_set(arena, tensor, OST_ATTR_ALIAS_OF, ost_value_string(arena, full_name)),
        error);
    return OPTSTATE_OK;
}

static optstate_status build_model(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error) {
    ost_value *model = ost_state_model(reader->state);
    ost_name_list absent = {0};
    ost_value *unsaved = ost_value_new(reader->arena, OPTSTATE_LIST);
    OST_NEED(model && unsaved, error);
    OST_TRY(set_roles(reader, part, error));
    /* A pipeline's tied modules come before its layers. */
    for (int tied = reader->is_pipeline; tied >= 0; tied--) {
        for (size_t i = 0; i < part->module->count; i++) {
            ost_value *name = part->module->keys[i];
            ost_value *item = NULL;
            if (tied == (reader->is_pipeline && ost_dsr_is_tied_module(name->text))) {
                OST_TRY(resolve(reader, part, name, &item, error));
                OST_NEED(!item || ost_map_put(reader->arena, model, name, item), error);
                if (!item) {
                    ost_name_list_add(&absent, name->text);
                    OST_NEED(ost_list_append(reader->arena, unsaved, name), error);
                }
            }
        }
    }
    if (absent.count == 0) {
        return OPTSTATE_OK;
    }
    OST_NEED(ost_map_set(reader->arena, reader->framework, OST_DS_UNSAVED, unsaved), error);
    return ost_state_warn(reader->state, error,
                          "stage 3 saved no values for these parameters, so they are absent: %s. They were outside the "
                          "optimizer, frozen in a version that did not save those, or frozen and on NVMe",
                          ost_name_list_text(&absent));
}

/* DeepSpeedCPUAdagrad gives its sum the name of Adam's second moment. */
static bool is_cpu_adagrad(const ost_value *group, const ost_value *states) {
    return ost_map_get(states, "exp_avg_sq") && !ost_map_get(states, "exp_avg") && ost_map_get(group, "amsgrad") &&
           ost_map_get(group, "eps") && !ost_map_get(group, "betas");
}

static optstate_status build_optimizer(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error) {
    ost_arena *arena = reader->arena;
    if (part->groups->count == 0) {
        return OPTSTATE_OK;
    }
    ost_value *optimizer = ost_state_optimizer(reader->state);
    ost_value *states = optimizer ? ost_map_branch(arena, optimizer, "state") : NULL;
    OST_NEED(states && ost_map_set(arena, optimizer, "param_groups", part->groups), error);
    for (size_t i = 0; i < part->moments->count; i++) {
        ost_value *own = part->moments->items[i];
        if (is_cpu_adagrad(part->groups->items[0], own)) {
            OST_NEED(ost_map_set(arena, own, "sum", ost_map_get(own, "exp_avg_sq")), error);
            ost_map_remove(own, "exp_avg_sq");
            reader->state->optimizer = "adagrad";
        }
        OST_NEED(own->count == 0 || ost_map_put(arena, states, part->moments->keys[i], own), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_build_tree(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error) {
    OST_TRY(build_model(reader, part, error));
    OST_TRY(build_optimizer(reader, part, error));
    return reader->is_pipeline ? ost_dsr_mark_stages(reader, part, error) : OPTSTATE_OK;
}

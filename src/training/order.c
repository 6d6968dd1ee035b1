#include "training/order.h"

#include <stdlib.h>
#include <string.h>

#include "training/attributes.h"
#include "training/steps.h"
#include "training/wrappers.h"

typedef struct fit {
    ost_arena scratch;
    const ost_optimizer *optimizer;
    const ost_model *model;
    ost_value **keys;
} fit;

static ost_tensor *weight_at(const fit *at, const ost_value *key) {
    return ost_map_find(at->model->branch, key)->tensor;
}

static bool may_be(const ost_parameter *parameter, const ost_value *model, size_t position) {
    const ost_tensor *weight = ost_value_as_tensor(model->items[position]);
    const ost_value *role = ost_attribute(weight, OST_ATTR_ROLE);
    return weight && model->keys[position]->kind == OPTSTATE_STRING && optstate_dtype_is_float(weight->dtype) &&
           !ost_attribute(weight, OST_ATTR_ALIAS_OF) && (!role || ost_value_is_string(role, "parameter")) &&
           ost_parameter_fits(parameter, weight);
}

/* A group is a subsequence of the model. It fits in one way only if the earliest fit is also the latest. */
static bool fit_group(const ost_group *group, const ost_value *model, ost_value **keys) {
    size_t position = 0;
    for (size_t i = 0; i < group->count; i++) {
        while (position < model->count && !may_be(&group->parameters[i], model, position)) {
            position++;
        }
        if (position == model->count) {
            return false;
        }
        keys[i] = model->keys[position++];
    }
    position = model->count;
    for (size_t i = group->count; i-- > 0;) {
        do {
            position--;
        } while (!may_be(&group->parameters[i], model, position));
        if (keys[i] != model->keys[position]) {
            return false;
        }
    }
    return true;
}

static optstate_status fit_groups(fit *at, bool *fits, optstate_error *error) {
    const ost_optimizer *optimizer = at->optimizer;
    *fits = !optimizer->fault;
    for (size_t g = 0; *fits && g < optimizer->group_count; g++) {
        const ost_group *group = &optimizer->groups[g];
        *fits = group->fields &&
                fit_group(group, at->model->branch, at->keys + (group->parameters - optimizer->parameters));
    }
    ost_value *distinct = ost_value_new(&at->scratch, OPTSTATE_MAP);
    OST_NEED(distinct, error);
    for (size_t i = 0; *fits && i < optimizer->count; i++) {
        OST_NEED(ost_map_put(&at->scratch, distinct, at->keys[i], at->keys[i]), error);
    }
    *fits &= distinct->count == optimizer->count;
    return OPTSTATE_OK;
}

static optstate_status sample_masters(ost_state *state, const fit *at, ost_master_sample *sample,
                                      optstate_error *error) {
    for (size_t i = 0; !sample->disagrees && i < at->optimizer->count; i++) {
        ost_tensor *master = at->optimizer->parameters[i].master;
        OST_TRY(master ? ost_sample_master(&state->arena, master, weight_at(at, at->keys[i]), sample, error)
                       : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp((*(ost_value *const *)a)->text, (*(ost_value *const *)b)->text);
}

/* As minGPT and the scripts that copy it build their groups. */
static optstate_status fits_sorted(fit *at, bool *fits, optstate_error *error) {
    const ost_optimizer *optimizer = at->optimizer;
    ost_value **sorted = ost_arena_copy(&at->scratch, at->keys, optimizer->count * sizeof *sorted);
    OST_NEED(sorted, error);
    for (size_t g = 0; g < optimizer->group_count; g++) {
        const ost_group *group = &optimizer->groups[g];
        qsort(sorted + (group->parameters - optimizer->parameters), group->count, sizeof *sorted, compare_keys);
    }
    bool differs = false;
    *fits = true;
    for (size_t i = 0; i < optimizer->count; i++) {
        differs |= sorted[i] != at->keys[i] && optimizer->parameters[i].states;
        *fits &= ost_parameter_fits(&optimizer->parameters[i], weight_at(at, sorted[i]));
    }
    *fits &= differs;
    return OPTSTATE_OK;
}

/* As in [*decoder.parameters(), *encoder.parameters()]: two of the model's own modules that have the same shapes. */
static optstate_status fits_swapped(fit *at, const ost_group *group, bool *fits, optstate_error *error) {
    ost_arena *scratch = &at->scratch;
    ost_value *const *keys = at->keys + (group->parameters - at->optimizer->parameters);
    ost_value *modules = ost_value_new(scratch, OPTSTATE_MAP), *seen = ost_value_new(scratch, OPTSTATE_MAP);
    OST_NEED(modules && seen, error);
    bool has_states = false;
    for (size_t i = 0; i < group->count; i++) {
        const ost_value *plain = ost_plain_name(scratch, keys[i], SIZE_MAX);
        OST_NEED(plain, error);
        ost_value *module = ost_value_bytes(scratch, OPTSTATE_STRING, plain->text, strcspn(plain->text, "."));
        ost_value *shapes = ost_map_find(modules, module);
        const ost_tensor *weight = weight_at(at, keys[i]);
        shapes = shapes ? shapes : ost_value_new(scratch, OPTSTATE_LIST);
        OST_NEED(ost_map_put(scratch, modules, module, shapes) &&
                     ost_list_append(scratch, shapes,
                                     ost_value_ints(scratch, OPTSTATE_TUPLE, weight->shape, (size_t)weight->ndim)),
                 error);
        has_states |= group->parameters[i].states != NULL;
    }
    for (size_t i = 0; i < modules->count; i++) {
        OST_NEED(ost_map_put(scratch, seen, modules->items[i], modules->items[i]), error);
    }
    *fits = has_states && seen->count < modules->count;
    return OPTSTATE_OK;
}

static optstate_status try_fit(ost_state *state, fit *at, ost_order order, bool *fits, optstate_error *error) {
    ost_master_sample sample = {0};
    bool has_rival = false;
    OST_TRY(fit_groups(at, fits, error));
    OST_TRY(*fits ? sample_masters(state, at, &sample, error) : OPTSTATE_OK);
    *fits &= !sample.disagrees;
    if (!*fits || sample.compared || order == OST_ORDER_OF_MODEL) {
        return OPTSTATE_OK;
    }
    OST_TRY(fits_sorted(at, &has_rival, error));
    for (size_t g = 0; !has_rival && g < at->optimizer->group_count; g++) {
        OST_TRY(fits_swapped(at, &at->optimizer->groups[g], &has_rival, error));
    }
    *fits = !has_rival;
    return OPTSTATE_OK;
}

optstate_status ost_fit_in_order(ost_state *state, const ost_optimizer *optimizer, const ost_model *model,
                                 ost_order order, ost_value **keys, bool *fits, optstate_error *error) {
    fit at = {.optimizer = optimizer, .model = model, .keys = keys};
    const optstate_status status = try_fit(state, &at, order, fits, error);
    ost_arena_release(&at.scratch);
    return status;
}

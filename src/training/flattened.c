/* An optimizer as flatten_optimizer_state_dict gives it: state.<parameter>.<state> and
 * param_groups.<parameter>.<field>. That form does not say which parameters shared a group, so those whose fields are
 * all equal get one. */
#include <string.h>

#include "base/text.h"
#include "state/transfer.h"
#include "training/steps.h"

bool ost_is_flattened_key(const ost_value *key) {
    const char *text = ost_value_as_string(key);
    return text && (ost_starts_with(text, OST_FLAT_STATE) || ost_starts_with(text, OST_FLAT_GROUP)) &&
           strchr(strchr(text, '.') + 1, '.');
}

/* Where the parameter's name ends. A state's own name may have dots, so a name that has a group goes first. */
static const char *end_of_name(const char *text, const ost_value *known) {
    const char *last = strrchr(text, '.');
    for (const char *dot = last; known && dot; dot = memrchr(text, '.', (size_t)(dot - text))) {
        if (ost_map_find(known, &(ost_value){OPTSTATE_STRING, .text = text, .size = (size_t)(dot - text)})) {
            return dot;
        }
    }
    return last;
}

/* Gives a map from each parameter's name to a map of its entries under `prefix`. */
static optstate_status gather(ost_arena *arena, const ost_value *branch, const char *prefix, const ost_value *known,
                              ost_value **by_parameter, optstate_error *error) {
    OST_NEED(*by_parameter = ost_value_new(arena, OPTSTATE_MAP), error);
    for (size_t i = 0; i < branch->count; i++) {
        if (!ost_is_flattened_key(branch->keys[i]) || !ost_starts_with(branch->keys[i]->text, prefix)) {
            continue;
        }
        const char *text = branch->keys[i]->text + strlen(prefix), *dot = end_of_name(text, known);
        const size_t size = (size_t)(dot - text);
        ost_value *entries = ost_map_find(*by_parameter, &(ost_value){OPTSTATE_STRING, .text = text, .size = size});
        if (!entries) {
            entries = ost_value_new(arena, OPTSTATE_MAP);
            OST_NEED(ost_map_put(arena, *by_parameter, ost_value_bytes(arena, OPTSTATE_STRING, text, size), entries),
                     error);
        }
        OST_NEED(ost_map_set(arena, entries, dot + 1, branch->items[i]), error);
    }
    return OPTSTATE_OK;
}

/* The fields as a map's key. A tensor, such as a learning rate, stands there by its number. */
static optstate_status signature_of(ost_arena *arena, ost_arena *scratch, const ost_value *fields,
                                    ost_value **signature, optstate_error *error) {
    OST_NEED(*signature = ost_value_new(scratch, OPTSTATE_MAP), error);
    for (size_t i = 0; i < fields->count; i++) {
        ost_value *item = fields->items[i];
        if (item->kind == OPTSTATE_TENSOR && item->tensor->elems == 1 && optstate_dtype_is_float(item->tensor->dtype)) {
            double number = 0;
            OST_TRY(ost_value_read_number(arena, item, &number, error));
            item = ost_value_float(scratch, number);
        }
        OST_NEED(ost_map_put(scratch, *signature, fields->keys[i], item), error);
    }
    return OPTSTATE_OK;
}

static optstate_status make_groups(ost_arena *arena, ost_arena *scratch, const ost_value *fields, ost_value *groups,
                                   optstate_error *error) {
    ost_value *by_signature = ost_value_new(scratch, OPTSTATE_MAP);
    OST_NEED(by_signature, error);
    for (size_t i = 0; i < fields->count; i++) {
        ost_value *signature = NULL;
        OST_TRY(signature_of(arena, scratch, fields->items[i], &signature, error));
        ost_value *group = ost_map_find(by_signature, signature);
        if (!group) {
            group = fields->items[i];
            OST_NEED(ost_map_set(arena, group, "params", ost_value_new(arena, OPTSTATE_LIST)) &&
                         ost_map_put(scratch, by_signature, signature, group) && ost_list_append(arena, groups, group),
                     error);
        }
        OST_NEED(ost_list_append(arena, ost_map_get(group, "params"), fields->keys[i]), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_optimizer_unflatten(ost_arena *arena, ost_optimizer *optimizer, optstate_error *error) {
    ost_value *fields = NULL;
    OST_TRY(gather(arena, optimizer->branch, OST_FLAT_GROUP, NULL, &fields, error));
    OST_TRY(gather(arena, optimizer->branch, OST_FLAT_STATE, fields, &optimizer->states, error));
    if (!fields->count) {
        return OPTSTATE_OK;
    }
    OST_NEED(optimizer->group_list = ost_value_new(arena, OPTSTATE_LIST), error);
    ost_arena scratch = {0};
    const optstate_status status = make_groups(arena, &scratch, fields, optimizer->group_list, error);
    ost_arena_release(&scratch);
    return status;
}

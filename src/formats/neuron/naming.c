#include "formats/neuron/naming.h"

#include <string.h>

typedef enum candidates {
    ANY,
    DECAYED,
    UNDECAYED,
} candidates;

bool ost_neuron_shape_fits(const ost_tensor *tensor, const ost_value *shape) {
    int64_t lengths[OPTSTATE_MAX_DIMS];
    int ndim = 0;
    return ost_value_is(shape, OPTSTATE_NONE) ||
           (ost_value_as_ints(shape, lengths, OPTSTATE_MAX_DIMS, &ndim) && ost_tensor_has_shape(tensor, ndim, lengths));
}

static bool fits(const ost_value *parameters, size_t position, const ost_value *shape, candidates allowed) {
    const char *name = parameters->keys[position]->text;
    const bool undecayed = strstr(name, "bias") || strcasestr(name, "norm") || strstr(name, "ln_");
    return (allowed == ANY || undecayed == (allowed == UNDECAYED)) &&
           ost_neuron_shape_fits(parameters->items[position]->tensor, shape);
}

/* A group fits in one way only if taking the first parameter that fits, and the last, come to the same. */
static bool place_group(const ost_value *parameters, const ost_value *shapes, candidates allowed, size_t *positions) {
    size_t position = 0;
    for (size_t i = 0; i < shapes->count; i++) {
        while (position < parameters->count && !fits(parameters, position, shapes->items[i], allowed)) {
            position++;
        }
        if (position == parameters->count) {
            return false;
        }
        positions[i] = position++;
    }
    position = parameters->count;
    for (size_t i = shapes->count; i-- > 0;) {
        while (!fits(parameters, --position, shapes->items[i], allowed)) {
        }
        if (position != positions[i]) {
            return false;
        }
    }
    return true;
}

static optstate_status place_groups(ost_arena *arena, const ost_value *parameters, const ost_value *groups,
                                    bool by_trainer_rule, ost_value **names, optstate_error *error) {
    size_t *positions = OST_NEW(arena, size_t, parameters->count + 1);
    bool *taken = OST_NEW(arena, bool, parameters->count + 1);
    ost_value *found = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(positions && taken && found, error);
    for (size_t group = 0; group < groups->count; group++) {
        const ost_value *shapes = groups->items[group];
        if (!place_group(parameters, shapes, !by_trainer_rule ? ANY : group == 0 ? DECAYED : UNDECAYED, positions)) {
            return OPTSTATE_OK;
        }
        for (size_t i = 0; i < shapes->count; i++) {
            if (taken[positions[i]]) {
                return OPTSTATE_OK;
            }
            taken[positions[i]] = true;
            OST_NEED(ost_list_append(arena, found, parameters->keys[positions[i]]), error);
        }
    }
    *names = found;
    return OPTSTATE_OK;
}

optstate_status ost_neuron_infer_names(ost_arena *arena, const ost_value *parameters, const ost_value *groups,
                                       ost_value **names, optstate_error *error) {
    *names = NULL;
    OST_TRY(place_groups(arena, parameters, groups, false, names, error));
    return *names || groups->count != 2 ? OPTSTATE_OK : place_groups(arena, parameters, groups, true, names, error);
}

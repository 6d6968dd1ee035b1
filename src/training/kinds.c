/* Which kind of optimizer a state is: by the record, or by its states and the fields of its groups. */
#include "training/kinds.h"

#include <ctype.h>

#include "base/words.h"
#include "training/record.h"
#include "training/steps.h"

bool ost_kind_is(const optstate_optimizer_kind *kind, const char *name) {
    return kind && strcmp(kind->name, name) == 0;
}

bool ost_kind_is_adam(const optstate_optimizer_kind *kind) {
    return ost_kind_is(kind, "adamw") || ost_kind_is(kind, "adam");
}

static const optstate_kind_state *state_named(const optstate_optimizer_kind *kind, const char *name) {
    for (const optstate_kind_state *state = kind->states; name && state->name; state++) {
        if (strcmp(state->name, name) == 0) {
            return state;
        }
    }
    return NULL;
}

const optstate_kind_state *ost_kind_state(const optstate_optimizer_kind *kind, const char *name) {
    const optstate_kind_state *found = kind ? state_named(kind, name) : NULL;
    for (size_t i = 0; !kind && !found && optstate_optimizer_kind_at(i); i++) {
        found = state_named(optstate_optimizer_kind_at(i), name);
    }
    return found;
}

bool ost_is_neutral_field(const char *field) {
    static const char *const neutral[] = {"params",        "param_names", "name",       "step",
                                          "foreach",       "fused",       "capturable", "differentiable",
                                          "initial_lr",    "max_lr",      "min_lr",     "max_momentum",
                                          "base_momentum", "swa_lr",      "moe",        NULL};
    return ost_is_among(field, neutral) ||
           ost_is_among(field, OST_WORDS("lr_mult", "wd_mult", "is_expert_parallel", "is_decoupled_lr",
                                         "default_config")); /* Megatron's */
}

/* Any optimizer may keep these. */
static bool is_neutral_state(const char *name) {
    return ost_is_among(name, (const char *const[]){"step", "master", NULL});
}

typedef bool (*key_test)(const char *key, const void *context);

/* Whether a key of one of the maps passes the test. A key that is no string is tested as NULL. */
static bool any_key(const ost_value *maps, key_test test, const void *context) {
    for (size_t i = 0; i < ost_value_count(maps); i++) {
        const ost_value *map = maps->items[i];
        for (size_t k = 0; ost_value_has_keys(map) && k < map->count; k++) {
            if (test(ost_value_as_string(map->keys[k]), context)) {
                return true;
            }
        }
    }
    return false;
}

static bool is_key(const char *key, const void *wanted) {
    return key && strcmp(key, wanted) == 0;
}

/* With no kind, every state that says something about the optimizer. */
static bool is_foreign_state(const char *key, const void *kind) {
    return !is_neutral_state(key) && !(kind && state_named(kind, key));
}

static bool is_foreign_field(const char *key, const void *context) {
    const optstate_optimizer_kind *kind = context;
    return !ost_is_neutral_field(key) &&
           !(kind &&
             (ost_is_among(key, kind->settings) || ost_is_among(key, kind->options) ||
              ost_is_among(key, kind->run_settings) || ost_is_among(key, kind->switches) || is_key(key, "maximize")));
}

bool ost_optimizer_has_field(const ost_optimizer *optimizer, const char *field) {
    return any_key(optimizer->group_list, field ? is_key : is_foreign_field, field);
}

bool ost_optimizer_has_state(const ost_optimizer *optimizer, const char *state) {
    return any_key(optimizer->states, state ? is_key : is_foreign_state, state);
}

bool ost_kind_knows_fields(const optstate_optimizer_kind *kind, const ost_optimizer *optimizer) {
    return !any_key(optimizer->group_list, is_foreign_field, kind);
}

bool ost_kind_fits_states(const optstate_optimizer_kind *kind, const ost_optimizer *optimizer) {
    if (any_key(optimizer->states, is_foreign_state, kind)) {
        return false;
    }
    const bool has_stepped = ost_optimizer_has_state(optimizer, NULL);
    for (const optstate_kind_state *state = kind->states; has_stepped && state->name; state++) {
        if (!state->optional && !state->enabled_by && !ost_optimizer_has_state(optimizer, state->name)) {
            return false;
        }
    }
    return true;
}

static bool has_settings(const optstate_optimizer_kind *kind, const ost_optimizer *optimizer) {
    for (const char *const *field = kind->settings; *field; field++) {
        if (!ost_optimizer_has_field(optimizer, *field)) {
            return false;
        }
    }
    return true;
}

/* What else it takes to be sure. Before the first step only PyTorch's own full set of fields tells. RAdam has Adam's
 * states and all of its fields but `amsgrad`, and other optimizers have SGD's but `dampening`. */
static bool is_told_apart(const optstate_optimizer_kind *kind, const ost_optimizer *optimizer) {
    const bool is_pytorchs = kind->torch_class && ost_optimizer_has_field(optimizer, "foreach");
    const bool is_radam = ost_optimizer_has_field(optimizer, "differentiable") &&
                          ost_optimizer_has_field(optimizer, "decoupled_weight_decay") &&
                          !ost_optimizer_has_field(optimizer, "amsgrad");
    return (is_pytorchs || ost_optimizer_has_state(optimizer, NULL)) &&
           (ost_kind_is(kind, "radam") ? is_radam : !(is_radam && ost_kind_is_adam(kind))) &&
           (!ost_kind_is(kind, "sgd") || ost_optimizer_has_field(optimizer, "dampening"));
}

/* The one row that has all of the optimizer's states and fields. Adam and AdamW count as one. */
static const optstate_optimizer_kind *exact_kind(const ost_optimizer *optimizer) {
    const optstate_optimizer_kind *found = NULL;
    for (size_t i = 0; optstate_optimizer_kind_at(i); i++) {
        const optstate_optimizer_kind *kind = optstate_optimizer_kind_at(i);
        if (has_settings(kind, optimizer) && ost_kind_knows_fields(kind, optimizer) &&
            ost_kind_fits_states(kind, optimizer) && is_told_apart(kind, optimizer)) {
            if (found && !ost_kind_is_adam(kind)) {
                return NULL;
            }
            found = found ? found : kind;
        }
    }
    return found;
}

static size_t count_foreign_fields(const optstate_optimizer_kind *kind, const ost_value *group) {
    size_t count = 0;
    for (size_t i = 0; i < ost_value_count(group); i++) {
        count += is_foreign_field(ost_value_as_string(group->keys[i]), kind);
    }
    return count;
}

/* Of the rows whose states fit, the first that knows the most fields. The groups may have others, or none at all. */
static const optstate_optimizer_kind *likely_kind(const ost_optimizer *optimizer) {
    const ost_value *group = ost_value_item(optimizer->group_list, 0);
    const bool has_fields = ost_optimizer_has_field(optimizer, NULL);
    const bool has_states = ost_optimizer_has_state(optimizer, NULL);
    const optstate_optimizer_kind *found = NULL;
    for (size_t i = 0; (has_fields || has_states) && optstate_optimizer_kind_at(i); i++) {
        const optstate_optimizer_kind *kind = optstate_optimizer_kind_at(i);
        if ((!has_fields || has_settings(kind, optimizer)) && (has_states || kind->torch_class) &&
            (!found || count_foreign_fields(kind, group) < count_foreign_fields(found, group)) &&
            ost_kind_fits_states(kind, optimizer)) {
            found = kind;
        }
    }
    return found;
}

/* The groups' own word on Adam or AdamW, or NULL. */
static const optstate_optimizer_kind *adam_variant(const ost_optimizer *optimizer) {
    const optstate_optimizer_kind *variant = NULL;
    for (size_t i = 0; i < ost_value_count(optimizer->group_list); i++) {
        const ost_value *group = optimizer->group_list->items[i];
        const ost_value *flag = ost_map_get(group, "decoupled_weight_decay");
        const int64_t decoupled = ost_value_int_or(flag, ost_value_int_or(ost_map_get(group, "adam_w_mode"), -1));
        if (decoupled > 0 || (decoupled == 0 && !variant)) {
            variant = optstate_optimizer_kind_named(decoupled ? "adamw" : "adam");
        }
    }
    return variant;
}

static const optstate_optimizer_kind *if_states_fit(const char *name, const ost_optimizer *optimizer) {
    const optstate_optimizer_kind *kind = optstate_optimizer_kind_named(name);
    return kind && ost_kind_fits_states(kind, optimizer) ? kind : NULL;
}

static void settle(ost_optimizer *optimizer, const optstate_optimizer_kind *kind, bool is_certain) {
    const optstate_optimizer_kind *variant = ost_kind_is_adam(kind) ? adam_variant(optimizer) : NULL;
    optimizer->kind = variant ? variant : kind;
    optimizer->is_certain = kind && (is_certain || (variant && ost_kind_knows_fields(kind, optimizer)));
}

void ost_optimizer_identify(const ost_state *state, ost_optimizer *optimizer) {
    const ost_value *entry = ost_recorded(state, "optimizers", optimizer->name);
    const char *said = entry ? NULL : state->optimizer;
    optimizer->class_name = entry ? ost_value_as_string(ost_map_get(entry, "class")) : said;
    const optstate_optimizer_kind *kind =
        optstate_optimizer_kind_named(ost_value_as_string(ost_map_get(entry, "kind")));
    if (kind) {
        settle(optimizer, kind, true);
        return;
    }
    kind = exact_kind(optimizer);
    settle(optimizer, kind, !ost_kind_is_adam(kind));
    /* A config's type, or a class's name, counts only where the state is in doubt and does not contradict it. */
    const optstate_optimizer_kind *named = if_states_fit(said, optimizer);
    if (named && !optimizer->is_certain && (!kind || ost_kind_is_adam(named))) {
        settle(optimizer, named, true);
    }
    if (!optimizer->kind) {
        kind = if_states_fit(ost_value_as_string(ost_map_get(entry, "resembles")), optimizer);
        settle(optimizer, kind ? kind : likely_kind(optimizer), false);
    }
    if (optstate_optimizer_kind_named(said)) {
        optimizer->class_name = NULL;
    }
}

bool ost_kind_is_evident(const ost_optimizer *optimizer) {
    ost_optimizer unrecorded = {
        .name = optimizer->name, .states = optimizer->states, .group_list = optimizer->group_list};
    ost_optimizer_identify(&(ost_state){0}, &unrecorded);
    return optimizer->is_certain ? unrecorded.is_certain && unrecorded.kind == optimizer->kind : !optimizer->class_name;
}

optstate_status ost_optimizer_label(ost_arena *arena, const ost_optimizer *optimizer, const char **label,
                                    optstate_error *error) {
    *label = optimizer->is_certain ? optimizer->kind->name : NULL;
    if (*label || !optimizer->class_name) {
        return OPTSTATE_OK;
    }
    char *name = ost_arena_strdup(arena, optimizer->class_name);
    OST_NEED(name, error);
    for (char *letter = name; *letter; letter++) {
        *letter = (char)tolower((unsigned char)*letter);
    }
    *label = optstate_optimizer_kind_named(name) ? NULL : name;
    return OPTSTATE_OK;
}

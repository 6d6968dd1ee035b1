/* Chooses among the tables of live_families.c. */
#include "training/layout/live.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/words.h"
#include "training/layout/live_families.h"
#include "training/layout/pattern.h"
#include "training/layout/sizes.h"

#define TRAINER_STATE OST_TRAINER "/framework/trainer_state"

static bool has_word(const char *words, const char *word) {
    const size_t size = word ? strlen(word) : 0;
    for (const char *at = size ? strstr(words, word) : NULL; at; at = strstr(at + 1, word)) {
        if ((at == words || at[-1] == ' ') && (at[size] == ' ' || at[size] == '\0')) {
            return true;
        }
    }
    return false;
}

static const char *type_of(const ost_value *config) {
    return ost_value_as_string(ost_map_get(config, "model_type"));
}

/* The first of `types` that the config has, or that of a part such as `text_config`. */
static const char *find_type(const ost_value *config, const char *types) {
    const char *found = has_word(types, type_of(config)) ? type_of(config) : NULL;
    for (size_t i = 0; !found && type_of(config) && i < config->count; i++) {
        found = find_type(config->items[i], types);
    }
    return found;
}

/* 0 if the config does not say. */
static int release_of(const ost_value *config) {
    const char *version = ost_value_as_string(ost_map_get(config, "transformers_version"));
    char *dot = NULL;
    const long major = version ? strtol(version, &dot, 10) : 0,
               minor = dot && *dot == '.' ? strtol(dot + 1, NULL, 10) : 0;
    return major > 0 && major < 1000 && minor >= 0 && minor < 1000 ? OST_RELEASE((int)major, (int)minor) : 0;
}

static bool is_before_5(const ost_value *config) {
    return release_of(config) && release_of(config) < OST_RELEASE(5, 0);
}

const char *ost_live_type_without_table(const ost_value *config) {
    return is_before_5(config) || ost_map_get(config, "auto_map") ? NULL
                                                                  : find_type(config, ost_live_types_without_table);
}

static bool has_type(const ost_live_family *family, const char *const *types) {
    while (types && *types && !has_word(family->model_types, *types)) {
        types++;
    }
    return types && *types;
}

bool ost_live_has_table(const char *const *types) {
    const ost_live_family *family = ost_live_families;
    while (family->rules && !has_type(family, types)) {
        family++;
    }
    return family->rules != NULL;
}

/* from_pretrained loads a model that is all in one form, and loses weights that are mapped halfway. So nothing is
 * mapped unless the tables have the whole: not an unknown model around a known part, nor a quantized one's scales. */
static bool is_covered(const ost_value *config) {
    return ost_live_has_table(OST_WORDS(type_of(config))) && !find_type(config, ost_live_types_without_table) &&
           !ost_value_is(ost_map_get(config, "quantization_config"), OPTSTATE_MAP);
}

static bool has_family(const ost_model_rows *model, const ost_value *config, const ost_live_family *family) {
    return type_of(config) ? is_covered(config) && find_type(config, family->model_types)
                           : family->proof && ost_model_rows_match(model, family->proof);
}

static const ost_live_family *end_of_families(void) {
    const ost_live_family *end = ost_live_families;
    while (end->rules) {
        end++;
    }
    return end;
}

optstate_status ost_live_to_saved(ost_model_rows *model, const ost_value *config, optstate_error *error) {
    /* A model's own code saves its names as they are. */
    for (const ost_live_family *family = end_of_families();
         !ost_map_get(config, "auto_map") && family-- > ost_live_families;) {
        if (!family->is_older_form && has_family(model, config, family) &&
            (!family->live_mark || ost_model_rows_match(model, family->live_mark))) {
            OST_TRY(ost_mapping_to_hf(&(ost_mapping){family->rules, family->count}, model, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_live_from_saved(ost_model_rows *model, const ost_value *config, optstate_error *error) {
    const bool is_of_run = ost_tree_find(model->state->root, TRAINER_STATE) != NULL;
    const int release = is_of_run && release_of(config) ? release_of(config) : INT_MAX;
    const char *architecture = ost_value_as_string(ost_value_item(ost_map_get(config, "architectures"), 0));
    const bool has_head = !architecture || !ost_ends_with(architecture, "Model");
    for (const ost_live_family *family = ost_live_families; !ost_map_get(config, "auto_map") && family->rules;
         family++) {
        if (release >= family->since && has_family(model, config, family) &&
            (!family->saved_mark || (has_head && ost_model_rows_match(model, family->saved_mark)))) {
            OST_TRY(ost_mapping_from_hf(&(ost_mapping){family->rules, family->count}, model, error));
        }
    }
    return OPTSTATE_OK;
}

/* A live model of transformers 4 has the names of its files, and a run of one may lie in any format. */
static bool is_saved_form(const ost_state *state, const ost_training *training, const ost_value *config) {
    const ost_optimizer *optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
    if (ost_map_get(state->record, OST_RECORDED_CONFIG)) {
        return true;
    }
    if (ost_tree_find(state->root, TRAINER_STATE)) {
        return state->has_saved_names || (optimizer && optimizer->is_indexed);
    }
    return state->has_saved_names && !is_before_5(config);
}

optstate_status ost_edit_live_names(ost_state *state, optstate_error *error) {
    ost_training *training = NULL;
    const ost_value *config = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    OST_TRY(ost_model_config(state, &config, error));
    if (!is_saved_form(state, training, config)) {
        return OPTSTATE_OK;
    }
    ost_model_rows model;
    OST_TRY(ost_model_rows_lift(state, NULL, false, &model, error));
    OST_TRY(ost_live_from_saved(&model, config, error));
    state->has_saved_names &= !model.is_changed;
    return ost_model_rows_store(&model, error);
}

static bool has_key(const char *const *keys, const char *pattern) {
    while (*keys && !ost_pattern_match(pattern, *keys, &(ost_captures){0})) {
        keys++;
    }
    return *keys != NULL;
}

/* Applies the rules of which the live model has one side, and the state the other. */
static optstate_status fit_family(ost_model_rows *model, const ost_live_family *family, const char *const *keys,
                                  bool to_saved, optstate_error *error) {
    ost_mapping_rule *rules = OST_NEW(&model->state->arena, ost_mapping_rule, family->count);
    ost_mapping mapping = {rules};
    OST_NEED(rules, error);
    for (const ost_mapping_rule *rule = family->rules; rule < family->rules + family->count; rule++) {
        const char *from = to_saved ? rule->own : rule->hf[0], *to = to_saved ? rule->hf[0] : rule->own;
        if (ost_model_rows_match(model, from) && has_key(keys, to) && !has_key(keys, from)) {
            rules[mapping.count++] = *rule;
        }
    }
    return !mapping.count ? OPTSTATE_OK
           : to_saved     ? ost_mapping_to_hf(&mapping, model, error)
                          : ost_mapping_from_hf(&mapping, model, error);
}

optstate_status ost_live_fit(ost_model_rows *model, const char *const *types, const char *const *keys,
                             optstate_error *error) {
    for (const ost_live_family *family = ost_live_families; family->rules; family++) {
        if (has_type(family, types)) {
            OST_TRY(fit_family(model, family, keys, false, error));
            OST_TRY(fit_family(model, family, keys, true, error));
        }
    }
    return OPTSTATE_OK;
}

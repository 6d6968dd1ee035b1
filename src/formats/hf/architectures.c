#include "formats/hf/architectures.h"

#include <string.h>

#include "base/text.h"

#define MAX_TYPE_BYTES 64
#define LLAVA_ORDER "vision_tower multi_modal_projector language_model | linear_1 linear_2 | model lm_head"

static const char *next_word(const char *word) {
    const char *space = strchr(word, ' ');
    return space ? space + 1 : NULL;
}

static bool is_word(const char *at, const char *word) {
    const size_t size = strlen(word);
    return strcspn(at, " ") == size && strncmp(at, word, size) == 0;
}

static const char *facts_of(const ost_hf_row *row, const char *name) {
    for (; name && row->names; row++) {
        for (const char *at = row->names; at; at = next_word(at)) {
            if (is_word(at, name)) {
                return row->facts;
            }
        }
    }
    return NULL;
}

/* The table has the name of the model's folder in transformers: gemma3 for gemma3_text, xlm_roberta for xlm-roberta. */
static const char *order_of_type(const char *type, size_t size) {
    char name[MAX_TYPE_BYTES] = {0};
    if (size >= sizeof name) {
        return NULL;
    }
    for (size_t i = 0; i < size; i++) {
        name[i] = (char)(type[i] == '-' ? '_' : type[i]);
    }
    name[ost_ends_with(name, "_text") ? size - strlen("_text") : size] = '\0';
    return facts_of(ost_hf_orders, name);
}

static const char *order_of_part(const ost_value *config) {
    const char *type = ost_value_as_string(ost_map_get(config, "model_type"));
    const size_t ending = type && ost_ends_with(type, "_vision_model") ? strlen("_vision_model") : 0;
    return type && !ost_map_get(config, "auto_map") ? order_of_type(type, strlen(type) - ending) : NULL;
}

optstate_status ost_hf_order_of_config(ost_arena *arena, const ost_value *config, const char **order,
                                       optstate_error *error) {
    *order = order_of_part(config);
    if (!ost_value_is_string(ost_map_get(config, "model_type"), "llava") || ost_map_get(config, "auto_map")) {
        return OPTSTATE_OK;
    }
    /* LLaVA joins any two models. */
    const char *text = order_of_part(ost_map_get(config, "text_config"));
    const char *vision = order_of_part(ost_map_get(config, "vision_config"));
    if (text && vision) {
        OST_NEED(*order = ost_arena_printf(arena, "%s | %s | %s", LLAVA_ORDER, text, vision), error);
    }
    return OPTSTATE_OK;
}

const char *ost_hf_order_of_adapter(const ost_value *config) {
    static const char package[] = "transformers.models.";
    const char *module = ost_value_as_string(ost_map_get(ost_map_get(config, "auto_mapping"), "parent_library"));
    const char *type = module && ost_starts_with(module, package) ? module + strlen(package) : NULL;
    return type ? order_of_type(type, strcspn(type, ".")) : NULL;
}

static ost_value *word_value(ost_arena *arena, const char *word) {
    return ost_value_bytes(arena, OPTSTATE_STRING, word, strcspn(word, " "));
}

ost_value *ost_hf_ties_of_config(ost_arena *arena, const ost_value *config) {
    const char *name = ost_value_as_string(ost_value_item(ost_map_get(config, "architectures"), 0));
    const char *pair = ost_map_get(config, "auto_map") ? NULL : facts_of(ost_hf_ties, name);
    ost_value *ties = ost_value_new(arena, OPTSTATE_MAP);
    for (const char *first; pair && (first = next_word(pair)); pair = next_word(first)) {
        if (!ost_map_put(arena, ties, word_value(arena, pair), word_value(arena, first))) {
            return NULL;
        }
    }
    return ties;
}

const char *ost_hf_runs_with(ost_arena *arena, const char *runs, const char *const *words, size_t count) {
    const char *kept = "", *run = runs;
    size_t found = 0;
    for (const char *at = runs; at && kept; at = next_word(at)) {
        for (size_t i = 0; i < count; i++) {
            found += is_word(at, words[i]);
        }
        if (*at == '|' || !next_word(at)) {
            const int size = (int)(at + strcspn(at, " ") - run);
            kept = found == count ? ost_arena_printf(arena, "%s%.*s ", kept, size, run) : kept;
            run = next_word(at);
            found = 0;
        }
    }
    return !kept || *kept ? kept : runs;
}

int ost_hf_compare_siblings(const char *runs, const char *a, const char *b) {
    bool has_a = false, has_b = false, is_before = false, is_after = false;
    for (const char *at = runs; at; at = next_word(at)) {
        if (*at == '|') {
            has_a = has_b = false;
        } else if (is_word(at, a)) {
            has_a = true;
            is_after |= has_b;
        } else if (is_word(at, b)) {
            has_b = true;
            is_before |= has_a;
        }
    }
    return is_after - is_before;
}

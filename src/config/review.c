/* The keys of a config that an optimizer does not act on. */
#include <string.h>

#include "config/config.h"

static bool is_switched_on(const ost_value *value) {
    if (ost_value_is(value, OPTSTATE_MAP) && ost_map_get(value, "device")) {
        return !ost_value_is_string(ost_map_get(value, "device"), "none");
    }
    return ost_value_count(value) > 0 || ost_value_int_or(value, 0);
}

/* Of the settings that are not honoured, these would have changed the optimizer's work. */
static optstate_status warn_of_effects(const ost_section *engine, const ost_section *zero) {
    static const struct {
        bool in_zero;
        const char *key;
        const char *effect;
    } settings[] = {
        {true, "offload_param", "the parameters stay where the model has them"},
        {true, "cpu_offload_param", "the parameters stay where the model has them"},
        {true, "cpu_offload_params", "the parameters stay where the model has them"},
        {true, "zenflow", "every step updates all parameters"},
        {false, "scheduler", "make the learning-rate scheduler yourself"},
    };
    for (size_t i = 0; i < OST_COUNT_OF(settings); i++) {
        const ost_section *section = settings[i].in_zero ? zero : engine;
        if (is_switched_on(ost_section_get(section, settings[i].key))) {
            OST_TRY(ost_config_warn(engine->reader, "%s%s is not honoured: %s", section->path, settings[i].key,
                                    settings[i].effect));
        }
    }
    if (ost_value_int_or(ost_map_get(ost_section_get(engine, "bf16"), "bf16_optimizer_states"), 0)) {
        return ost_config_warn(engine->reader,
                               "%sbf16.bf16_optimizer_states is not honoured: for bf16 moments, give the optimizer "
                               "state_dtype",
                               engine->path);
    }
    return OPTSTATE_OK;
}

/* Warns of each offload setting in or under `section` that sits at a level where DeepSpeed does not look for it. */
static optstate_status find_misplaced(const ost_section *section, const ost_section *engine) {
    ost_config_reader *reader = section->reader;
    const bool is_zero = section->map == ost_section_get(engine, OST_ZERO);
    for (size_t i = 0; i < section->map->count; i++) {
        const char *key = section->map->keys[i]->text;
        const bool is_offload = strcmp(key, "cpu_offload") == 0 || strcmp(key, "offload_optimizer") == 0;
        if ((is_offload && !is_zero) || (strcmp(key, OST_ZERO) == 0 && section->map != engine->map)) {
            OST_TRY(ost_config_warn(
                reader, "%.200s%s has no effect there, in DeepSpeed either; the real key is %s" OST_ZERO "%s",
                section->path, key, engine->path, is_offload ? ".offload_optimizer.device" : ""));
        } else if (ost_value_is(ost_map_get(section->map, key), OPTSTATE_MAP)) {
            ost_section child;
            OST_TRY(ost_section_child(section, key, &child));
            OST_TRY(find_misplaced(&child, engine));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status review_top_level(const ost_section *root, const ost_section *engine) {
    if (!root->reader->is_arctic) {
        return ost_section_review(root,
                                  (const char *const[]){"optimizer", "zero_optimization", "gradient_clipping", NULL});
    }
    if (ost_section_get(engine, "optimizer")) {
        OST_TRY(ost_config_warn(root->reader,
                                "deepspeed.optimizer is not honoured: ArcticTraining makes its optimizer "
                                "from the block `optimizer` at the top level"));
    }
    OST_TRY(ost_section_review(engine, (const char *const[]){"zero_optimization", "gradient_clipping", NULL}));
    return ost_section_review(root, (const char *const[]){"optimizer", "deepspeed", NULL});
}

optstate_status ost_config_review(const ost_section *root, const ost_section *engine, const ost_section *zero) {
    OST_TRY(ost_section_review(zero, (const char *const[]){"stage", "offload_optimizer", "cpu_offload", NULL}));
    OST_TRY(warn_of_effects(engine, zero));
    OST_TRY(find_misplaced(root, engine));
    return review_top_level(root, engine);
}

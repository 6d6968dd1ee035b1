/* Where a config puts the optimizer's state: ZeRO's stage, and offload. */
#include <math.h>
#include <string.h>
#include <strings.h>

#include "config/choice.h"

#define ZERO "zero_optimization"

static optstate_status read_stage(const ost_section *zero, ost_placement *placement) {
    ost_value *stage = NULL;
    OST_TRY(ost_section_number(zero, "stage", 3, &stage));
    if (ost_value_is(stage, OPTSTATE_FLOAT)) {
        if (stage->real != floor(stage->real)) {
            return OST_SECTION_REFUSE(zero, "stage", "0, 1, 2 or 3");
        }
        *stage = (ost_value){OPTSTATE_INT, .integer = (int64_t)stage->real};
    }
    placement->stage = stage ? stage : placement->stage;
    return OPTSTATE_OK;
}

static optstate_status read_device(const ost_section *offload, ost_placement *placement) {
    static const char *const devices[] = {"none", "cpu", "nvme", "auto"};
    const ost_value *given = ost_map_get(offload->map, "device");
    const char *text = given ? ost_value_as_string(given) : "none";
    for (size_t i = 0; text && i < OST_COUNT_OF(devices); i++) {
        if (strcasecmp(text, devices[i]) == 0) {
            placement->offload = devices[i];
            return strcmp(text, devices[i]) == 0
                       ? OPTSTATE_OK
                       : ost_config_warn(offload->reader, "%sdevice is '%s', which DeepSpeed takes only as '%s'",
                                         offload->path, text, devices[i]);
        }
    }
    return OST_SECTION_REFUSE(offload, "device", "none, cpu or nvme");
}

static optstate_status review_offload(const ost_section *offload, const ost_placement *placement) {
    ost_config_reader *reader = offload->reader;
    const bool is_nvme = strcmp(placement->offload, "nvme") == 0;
    const int64_t stage = ost_value_int_or(placement->stage, 3);
    ost_value *ratio = NULL;
    OST_TRY(ost_section_number(offload, "ratio", 1, &ratio));
    if (placement->offload_key && ost_value_number_or(ratio, 1) < 1) {
        OST_TRY(ost_config_warn(reader, "%sratio is not honoured: all of the optimizer's state is offloaded%s",
                                offload->path, stage < 3 ? " (and DeepSpeed refuses it below stage 3)" : ""));
    }
    if (is_nvme && !placement->offload_dir) {
        OST_TRY(ost_config_warn(reader, "offload to nvme needs a folder; set %snvme_path", offload->path));
    }
    if (is_nvme && stage < 3) {
        OST_TRY(ost_config_warn(reader,
                                "%sdevice is nvme, which optstate honours, but below stage 3 DeepSpeed itself keeps "
                                "the state in RAM",
                                offload->path));
    }
    if (strcmp(placement->offload, "auto") == 0) {
        OST_TRY(ost_config_warn(reader, "%sdevice is \"auto\"; unless the trainer fills it in, nothing is offloaded",
                                offload->path));
    }
    return ost_section_review(offload, (const char *const[]){"device", "nvme_path", NULL});
}

static optstate_status read_offload(const ost_section *zero, ost_placement *placement) {
    ost_config_reader *reader = zero->reader;
    ost_section offload;
    OST_TRY(ost_section_child(zero, "offload_optimizer", &offload));
    OST_TRY(read_device(&offload, placement));
    if (strcmp(placement->offload, "nvme") == 0) {
        OST_TRY(ost_section_text(&offload, "nvme_path", &placement->offload_dir));
    }
    if (strcmp(placement->offload, "cpu") == 0 || strcmp(placement->offload, "nvme") == 0) {
        OST_NEED(placement->offload_key = ost_arena_printf(reader->arena, "%sdevice", offload.path), reader->error);
    }
    return review_offload(&offload, placement);
}

static optstate_status read_deprecated_offload(const ost_section *zero, ost_placement *placement) {
    ost_config_reader *reader = zero->reader;
    const ost_value *given = ost_section_get(zero, "cpu_offload");
    bool is_on = false;
    if (!given) {
        return OPTSTATE_OK;
    }
    if (ost_section_get(zero, "offload_optimizer")) {
        return OST_CONFIG_FAIL(
            reader, "%scpu_offload and %soffload_optimizer are both set; remove cpu_offload, which is deprecated",
            zero->path, zero->path);
    }
    OST_TRY(ost_config_is_auto(given) ? OPTSTATE_OK : ost_section_flag(zero, "cpu_offload", &is_on));
    placement->offload = is_on ? "cpu" : ost_config_is_auto(given) ? "auto" : "none";
    if (is_on) {
        OST_NEED(placement->offload_key = ost_arena_printf(reader->arena, "%scpu_offload", zero->path), reader->error);
    }
    return ost_config_warn(reader, "%scpu_offload is deprecated; write %soffload_optimizer: {\"device\": \"%s\"}",
                           zero->path, zero->path, placement->offload);
}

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

optstate_status ost_config_read_placement(const ost_section *engine, ost_placement *placement) {
    ost_config_reader *reader = engine->reader;
    const ost_value *given = ost_section_get(engine, ZERO);
    const int default_stage = reader->is_arctic && !given ? 2 : 0;
    *placement = (ost_placement){.stage = ost_value_int(reader->arena, ost_value_int_or(given, default_stage)),
                                 .offload = "none"};
    OST_NEED(placement->stage, reader->error);
    /* The oldest configs say `zero_optimization: true` for stage 1. */
    ost_section zero = {reader, NULL, ""};
    OST_TRY(ost_value_is(given, OPTSTATE_BOOLEAN) ? OPTSTATE_OK : ost_section_child(engine, ZERO, &zero));
    OST_TRY(read_stage(&zero, placement));
    OST_TRY(read_offload(&zero, placement));
    OST_TRY(read_deprecated_offload(&zero, placement));
    OST_TRY(ost_section_review(&zero, (const char *const[]){"stage", "offload_optimizer", "cpu_offload", NULL}));

    if (reader->is_arctic) {
        OST_NEED(placement->max_grad_norm = ost_value_float(reader->arena, 1), reader->error);
    }
    OST_TRY(ost_section_number(engine, "gradient_clipping", INFINITY, &placement->max_grad_norm));
    if (ost_value_number_or(placement->max_grad_norm, 1) == 0) {
        placement->max_grad_norm = NULL;
    }
    return warn_of_effects(engine, &zero);
}

optstate_status ost_config_find_misplaced(const ost_section *section, const ost_section *engine) {
    ost_config_reader *reader = section->reader;
    const bool is_zero = section->map == ost_section_get(engine, ZERO);
    for (size_t i = 0; i < section->map->count; i++) {
        const char *key = section->map->keys[i]->text;
        const bool is_offload = strcmp(key, "cpu_offload") == 0 || strcmp(key, "offload_optimizer") == 0;
        if ((is_offload && !is_zero) || (strcmp(key, ZERO) == 0 && section->map != engine->map)) {
            OST_TRY(ost_config_warn(reader,
                                    "%.200s%s has no effect there, in DeepSpeed either; the real key is %s" ZERO "%s",
                                    section->path, key, engine->path, is_offload ? ".offload_optimizer.device" : ""));
        } else if (ost_value_is(ost_map_get(section->map, key), OPTSTATE_MAP)) {
            ost_section child;
            OST_TRY(ost_section_child(section, key, &child));
            OST_TRY(ost_config_find_misplaced(&child, engine));
        }
    }
    return OPTSTATE_OK;
}

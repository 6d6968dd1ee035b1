/* Where a config puts the optimizer's state: ZeRO's stage, and offload. */
#include <math.h>
#include <string.h>
#include <strings.h>

#include "config/config.h"

static optstate_status read_stage(const ost_section *zero, ost_placement *placement) {
    ost_value *stage = NULL;
    OST_TRY(ost_section_number(zero, "stage", 3, &stage));
    const double number = ost_value_number_or(stage, stage ? OST_AUTO : placement->stage);
    if (number != floor(number)) {
        return OST_SECTION_REFUSE(zero, "stage", "0, 1, 2 or 3");
    }
    placement->stage = (int)number;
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
    const int stage = placement->stage == OST_AUTO ? 3 : placement->stage;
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
    return ost_section_review(offload, (const char *const[]){"device", "nvme_path", NULL});
}

static optstate_status read_offload(const ost_section *zero, ost_placement *placement) {
    ost_config_reader *reader = zero->reader;
    ost_section offload;
    OST_TRY(ost_section_child(zero, "offload_optimizer", &offload));
    OST_TRY(read_device(&offload, placement));
    if (strcmp(placement->offload, "nvme") == 0 || strcmp(placement->offload, "auto") == 0) {
        OST_TRY(ost_section_text(&offload, "nvme_path", &placement->offload_dir));
    }
    if (strcmp(placement->offload, "cpu") == 0 || strcmp(placement->offload, "nvme") == 0) {
        OST_NEED(placement->offload_key = ost_arena_printf(reader->arena, "%sdevice", offload.path), reader->error);
    }
    return reader->is_saved ? OPTSTATE_OK : review_offload(&offload, placement);
}

static optstate_status read_deprecated_offload(const ost_section *zero, ost_placement *placement) {
    ost_config_reader *reader = zero->reader;
    const ost_value *given = ost_section_get(zero, "cpu_offload");
    int setting = 0;
    if (!given || (reader->is_saved && placement->offload_key)) {
        return OPTSTATE_OK;
    }
    if (!reader->is_saved && ost_section_get(zero, "offload_optimizer")) {
        return OST_CONFIG_FAIL(
            reader, "%scpu_offload and %soffload_optimizer are both set; remove cpu_offload, which is deprecated",
            zero->path, zero->path);
    }
    OST_TRY(ost_section_switch(zero, "cpu_offload", &setting));
    placement->offload = setting == OST_AUTO ? "auto" : setting ? "cpu" : "none";
    if (setting == 1) {
        OST_NEED(placement->offload_key = ost_arena_printf(reader->arena, "%scpu_offload", zero->path), reader->error);
    }
    return ost_config_warn(reader, "%scpu_offload is deprecated; write %soffload_optimizer: {\"device\": \"%s\"}",
                           zero->path, zero->path, placement->offload);
}

optstate_status ost_config_read_placement(const ost_section *engine, const ost_section *zero,
                                          ost_placement *placement) {
    /* The oldest configs say `zero_optimization: true` for stage 1. */
    const ost_value *given = ost_section_get(engine, OST_ZERO);
    const int default_stage = engine->reader->is_arctic && !given ? 2 : ost_value_int_or(given, 0) != 0;
    *placement = (ost_placement){.stage = default_stage, .offload = "none"};
    OST_TRY(read_stage(zero, placement));
    OST_TRY(read_offload(zero, placement));
    return read_deprecated_offload(zero, placement);
}

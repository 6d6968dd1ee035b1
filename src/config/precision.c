/* The dtype that a config trains in, and its loss scaler. */
#include <math.h>

#include "base/names.h"
#include "base/text.h"
#include "config/config.h"

static optstate_status read_dtype_name(const ost_section *section, const char *key, optstate_dtype *dtype) {
    const ost_value *value = ost_section_get(section, key);
    if (!value || ost_config_is_auto(value)) {
        return OPTSTATE_OK;
    }
    const char *name = ost_value_is(value, OPTSTATE_STRING) ? value->text : "";
    const optstate_dtype named = optstate_dtype_parse(ost_starts_with(name, "torch.") ? name + 6 : name);
    if (named != OPTSTATE_F32 && named != OPTSTATE_F16 && named != OPTSTATE_BF16) {
        return OST_SECTION_REFUSE(section, key, "bf16, fp16 or fp32");
    }
    *dtype = named;
    return OPTSTATE_OK;
}

/* ArcticTraining switches on the mode of its model's dtype, unless the config has that mode's section. */
static optstate_status read_model_dtype(const ost_section *root, optstate_dtype *dtype) {
    const ost_value *map = ost_section_get(root, "model");
    const ost_section model = {root->reader, ost_value_is(map, OPTSTATE_MAP) ? map : NULL, "model."};
    *dtype = ost_config_is_auto(ost_section_get(&model, "dtype")) ? OPTSTATE_DTYPE_NONE : OPTSTATE_BF16;
    return read_dtype_name(&model, "dtype", dtype);
}

static optstate_status read_mode(const ost_section *mode, optstate_dtype of_mode, optstate_dtype of_model,
                                 int *enabled) {
    *enabled = mode->map ? 0 : of_model == OPTSTATE_DTYPE_NONE ? OST_AUTO : of_model == of_mode;
    return ost_section_switch(mode, "enabled", enabled);
}

/* No trainer fills these in, and DeepSpeed takes "auto" for the default. */
static optstate_status read_scaler(const ost_section *fp16, ost_precision *precision) {
    const struct {
        const char *key;
        double *number;
        double fallback;
        double most;
    } settings[] = {
        {"loss_scale", &precision->loss_scale, 0, INFINITY},
        {"initial_scale_power", &precision->initial_scale_power, 16, 1023},
        {"loss_scale_window", &precision->loss_scale_window, 1000, INFINITY},
        {"min_loss_scale", &precision->min_loss_scale, 1, INFINITY},
        {"hysteresis", &precision->hysteresis, 2, INFINITY},
    };
    for (size_t i = 0; i < OST_COUNT_OF(settings); i++) {
        ost_value *number = NULL;
        OST_TRY(ost_section_number(fp16, settings[i].key, settings[i].most, &number));
        *settings[i].number = ost_value_number_or(number, settings[i].fallback);
    }
    int consecutive = 0;
    OST_TRY(ost_section_switch(fp16, "consecutive_hysteresis", &consecutive));
    precision->consecutive_hysteresis = consecutive == 1;
    return OPTSTATE_OK;
}

static optstate_status read_accumulation(const ost_section *engine, ost_precision *precision) {
    ost_section types;
    optstate_dtype dtype = OPTSTATE_DTYPE_NONE;
    OST_TRY(ost_section_child(engine, "data_types", &types));
    OST_TRY(read_dtype_name(&types, "grad_accum_dtype", &dtype));
    precision->accumulates_in_fp32 =
        ost_config_is_auto(ost_section_get(&types, "grad_accum_dtype")) ? OST_AUTO : dtype == OPTSTATE_F32;
    return OPTSTATE_OK;
}

static bool lets_weights_leave_masters(const ost_section *engine) {
    static const char *const switches[] = {"quantize_training/enabled",
                                           "compression_training/weight_quantization/shared_parameters/enabled"};
    bool leave = ost_value_is(ost_map_get(ost_section_get(engine, OST_ZERO), "zenflow"), OPTSTATE_MAP);
    for (size_t i = 0; engine->map && i < OST_COUNT_OF(switches); i++) {
        leave |= ost_value_int_or(ost_tree_find(engine->map, switches[i]), 0) != 0;
    }
    return leave;
}

optstate_status ost_config_read_precision(const ost_section *root, const ost_section *engine,
                                          ost_precision *precision) {
    ost_config_reader *reader = engine->reader;
    optstate_dtype of_model = OPTSTATE_F32;
    ost_section fp16, bf16;
    int in_fp16 = 0, in_bf16 = 0;
    OST_TRY(reader->is_arctic ? read_model_dtype(root, &of_model) : OPTSTATE_OK);
    OST_TRY(ost_section_child(engine, "fp16", &fp16));
    OST_TRY(ost_section_child(engine, ost_section_get(engine, "bf16") ? "bf16" : "bfloat16", &bf16));
    OST_TRY(read_mode(&fp16, OPTSTATE_F16, of_model, &in_fp16));
    OST_TRY(read_mode(&bf16, OPTSTATE_BF16, of_model, &in_bf16));
    if (in_fp16 == 1 && in_bf16 == 1 && !reader->is_saved) {
        return OST_CONFIG_FAIL(reader, "%s and %s are both on, which DeepSpeed refuses; keep one",
                               fp16.map ? "fp16.enabled" : "model.dtype fp16",
                               bf16.map ? "bf16.enabled" : "model.dtype bf16 (the default)");
    }
    const bool is_open = in_fp16 == OST_AUTO || in_bf16 == OST_AUTO;
    *precision = (ost_precision){.dtype = in_bf16 == 1   ? OPTSTATE_BF16
                                          : in_fp16 == 1 ? OPTSTATE_F16
                                          : is_open      ? OPTSTATE_DTYPE_NONE
                                                         : OPTSTATE_F32,
                                 .excludes_fp16 = fp16.map && in_fp16 == 0,
                                 .excludes_bf16 = bf16.map && in_bf16 == 0,
                                 .weights_leave_masters = lets_weights_leave_masters(engine)};
    OST_TRY(read_accumulation(engine, precision));
    return read_scaler(&fp16, precision);
}

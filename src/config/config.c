/* A config's dialect, and the order in which its parts are read. */
#include "config/config.h"

#include <math.h>
#include <string.h>

#include "config/document.h"

/* Of DeepSpeed 0.20.3, and of ArcticTraining. */
#define DEFAULT_MAX_GRAD_NORM 1.0

static bool has_any(const ost_value *map, const char *const *keys) {
    while (*keys && !ost_map_get(map, *keys)) {
        keys++;
    }
    return *keys != NULL;
}

static optstate_status choose_dialect(ost_config_reader *reader, const ost_document *document, ost_config *config) {
    static const char *const deepspeed_keys[] = {"zero_optimization",
                                                 "train_batch_size",
                                                 "train_micro_batch_size_per_gpu",
                                                 "gradient_clipping",
                                                 "fp16",
                                                 "bf16",
                                                 NULL};
    static const char *const arctic_keys[] = {"model", "data", "micro_batch_size", "type", NULL};
    const ost_value *root = document->root;
    const ost_value *engine = ost_map_get(root, "deepspeed");
    const ost_value *optimizer = ost_map_get(root, "optimizer");
    if (root->kind != OPTSTATE_MAP) {
        return OST_CONFIG_FAIL(reader, "%s",
                               "this is no DeepSpeed or ArcticTraining config, which is a mapping of settings");
    }
    if (ost_value_is(engine, OPTSTATE_STRING) && strstr(engine->text, ".json")) {
        return OST_CONFIG_FAIL(reader, "this only points to a DeepSpeed config; pass that file, %.200s", engine->text);
    }
    if (ost_map_get(root, "compute_environment") || ost_map_get(root, "deepspeed_config")) {
        return OST_CONFIG_FAIL(
            reader, "%s",
            "this is Accelerate's launch config; pass the DeepSpeed config that its deepspeed_config_file names");
    }
    const bool like_deepspeed = has_any(root, deepspeed_keys) || ost_map_get(optimizer, "params");
    const bool like_arctic = has_any(root, arctic_keys) || ost_map_get(optimizer, "learning_rate");
    reader->is_arctic = engine || (ost_map_get(root, "model") && ost_map_get(root, "data")) ||
                        (!like_deepspeed && (like_arctic || document->is_yaml));
    config->is_recognised = engine || optimizer || like_deepspeed || like_arctic;
    if (root->count && !config->is_recognised) {
        return ost_config_warn(
            reader, "none of the usual keys of a DeepSpeed or ArcticTraining config is here; is it the right file?");
    }
    return OPTSTATE_OK;
}

static optstate_status read_clipping(const ost_section *engine, ost_value **max_grad_norm) {
    if (!ost_map_get(engine->map, "gradient_clipping")) {
        OST_NEED(*max_grad_norm = ost_value_float(engine->reader->arena, DEFAULT_MAX_GRAD_NORM), engine->reader->error);
    }
    OST_TRY(ost_section_number(engine, "gradient_clipping", INFINITY, max_grad_norm));
    if (ost_value_number_or(*max_grad_norm, 1) == 0) {
        *max_grad_norm = NULL;
    }
    return OPTSTATE_OK;
}

static optstate_status read_parts(ost_config_reader *reader, const ost_value *settings, ost_config *config) {
    const ost_section root = {reader, settings, ""};
    ost_section engine = root, zero = {reader, NULL, ""};
    OST_TRY(reader->is_arctic ? ost_section_child(&root, "deepspeed", &engine) : OPTSTATE_OK);
    if (!ost_value_is(ost_section_get(&engine, OST_ZERO), OPTSTATE_BOOLEAN)) {
        OST_TRY(ost_section_child(&engine, OST_ZERO, &zero));
    }
    config->engine = engine.map;
    config->engine_path = engine.path;
    config->is_arctic = reader->is_arctic;
    config->has_scheduler = reader->is_arctic || ost_section_get(&engine, "scheduler");
    OST_TRY(ost_config_read_placement(&engine, &zero, &config->placement));
    OST_TRY(ost_config_read_partitioning(&engine, &zero, &config->partitioning));
    OST_TRY(ost_config_read_precision(&root, &engine, &config->precision));
    OST_TRY(read_clipping(&engine, &config->max_grad_norm));
    OST_TRY(ost_config_read_optimizer(&root, &config->placement, &config->optimizer));
    return reader->is_saved ? OPTSTATE_OK : ost_config_review(&root, &engine, &zero);
}

optstate_status ost_config_read(ost_arena *arena, const char *path, const char *text, ost_config *config,
                                optstate_error *error) {
    *config = (ost_config){path, .warnings = ost_value_new(arena, OPTSTATE_LIST),
                           .not_honoured = ost_value_new(arena, OPTSTATE_LIST)};
    OST_NEED(config->warnings && config->not_honoured, error);
    ost_config_reader reader = {arena, path, .warnings = config->warnings, .not_honoured = config->not_honoured,
                                .error = error};
    ost_document document;
    OST_TRY(ost_document_read(arena, path, text, &document, error));
    OST_TRY(choose_dialect(&reader, &document, config));
    return read_parts(&reader, document.root, config);
}

optstate_status ost_config_read_saved(ost_arena *arena, const ost_value *saved, ost_config *config,
                                      optstate_error *error) {
    *config = (ost_config){"the source's config", .is_recognised = ost_value_is(saved, OPTSTATE_MAP)};
    ost_config_reader reader = {arena, config->label, .is_saved = true, .error = error};
    OST_TRY(read_parts(&reader, config->is_recognised ? saved : NULL, config));
    if (!config->is_recognised) {
        config->placement.stage = OST_AUTO;
        config->precision.dtype = OPTSTATE_DTYPE_NONE;
    }
    return OPTSTATE_OK;
}

#include "formats/hf/lora.h"

#include <inttypes.h>
#include <math.h>

#include "base/words.h"

#define DEFAULT_RANK 8
#define DEFAULT_ALPHA 8

/* Read here, or of no account once the adapter is trained. Any other field that is set selects a variant. */
static const char *const *const known_fields = OST_WORDS(
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "corda_config", "ensure_weight_tying",
    "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern",
    "layers_to_transform", "loftq_config", "lora_alpha", "lora_bias", "lora_dropout", "megatron_core",
    "modules_to_save", "modules_to_tie", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern",
    "revision", "runtime_config", "target_modules", "target_modules_to_tie", "task_type", "use_rslora");
/* The others, such as PiSSA, also change the base model when the adapter is loaded. */
static const char *const *const plain_starts = OST_WORDS("gaussian", "eva", "orthogonal");

static bool is_set(const ost_value *value) {
    const bool is_whole = ost_value_is(value, OPTSTATE_BOOLEAN) || ost_value_is(value, OPTSTATE_INT);
    return ost_value_is_container(value) ? value->count > 0
           : is_whole                    ? value->integer != 0
                                         : value && value->kind != OPTSTATE_NONE;
}

static optstate_status read_patterns(ost_arena *arena, const ost_value *given, ost_regexes *patterns,
                                     optstate_error *error) {
    for (size_t i = 0; ost_value_has_keys(given) && i < given->count; i++) {
        const char *pattern = ost_arena_printf(arena, "(.*\\.)?(%s)$", given->keys[i]->text);
        ost_value *text = pattern ? ost_value_string(arena, pattern) : NULL;
        OST_NEED(text, error);
        OST_TRY(ost_regexes_add(arena, patterns, text, given->items[i], error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_lora_read(ost_arena *arena, const char *path, const ost_value *config, ost_lora *lora,
                              optstate_error *error) {
    *lora = (ost_lora){path, config, {path}, {path}};
    const char *type = ost_value_as_string(ost_map_get(config, "peft_type"));
    if (!type || strcmp(type, "LORA") != 0) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s: its peft_type is %s, and only LORA is merged; " OST_MERGE_WAY_OUT, path,
                        type ? type : "missing");
    }
    for (size_t i = 0; i < config->count; i++) {
        const char *field = ost_value_as_string(config->keys[i]);
        if (field && !ost_is_among(field, known_fields) && is_set(config->items[i])) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "%s sets %s, which plain LoRA does not have. If it is only a note, take it out; "
                            "otherwise " OST_MERGE_WAY_OUT,
                            path, field);
        }
    }
    const char *start = ost_value_as_string(ost_map_get(config, "init_lora_weights"));
    if (start && !ost_is_among(start, plain_starts)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s: init_lora_weights is %s, which changes the base model too; " OST_MERGE_WAY_OUT, path,
                        start);
    }
    OST_TRY(read_patterns(arena, ost_map_get(config, "rank_pattern"), &lora->ranks, error));
    return read_patterns(arena, ost_map_get(config, "alpha_pattern"), &lora->alphas, error);
}

/* NaN if it is no number. */
static optstate_status look_up(const ost_lora *lora, const ost_regexes *patterns, const char *module, const char *field,
                               double fallback, double *number, optstate_error *error) {
    const ost_value *value = NULL;
    OST_TRY(ost_regexes_find(patterns, module, &value, error));
    value = value ? value : ost_map_get(lora->config, field);
    *number = value ? ost_value_number_or(value, NAN) : fallback;
    return OPTSTATE_OK;
}

optstate_status ost_lora_scale(const ost_lora *lora, const char *module, int64_t rank, float *scale,
                               optstate_error *error) {
    double told_rank = 0, alpha = 0;
    OST_TRY(look_up(lora, &lora->ranks, module, "r", DEFAULT_RANK, &told_rank, error));
    OST_TRY(look_up(lora, &lora->alphas, module, "lora_alpha", DEFAULT_ALPHA, &alpha, error));
    if (!isfinite(told_rank) || !isfinite(alpha)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the %s of %s is no number; write it as one, without quotes",
                        lora->path, isfinite(alpha) ? "r" : "lora_alpha", module);
    }
    if (told_rank != (double)rank) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s gives %s the rank %g, and its matrices have %" PRId64
                        "; put the config that was saved with them beside them",
                        lora->path, module, told_rank, rank);
    }
    *scale = (float)(alpha / (is_set(ost_map_get(lora->config, "use_rslora")) ? sqrt(told_rank) : told_rank));
    return OPTSTATE_OK;
}

/* PEFT wraps each module whose name ends with an entry. */
bool ost_lora_unties(const ost_lora *lora, const char *weight) {
    const ost_value *modules = ost_map_get(lora->config, "modules_to_save");
    for (size_t i = 0; i < ost_value_count(modules); i++) {
        const char *module = ost_value_as_string(modules->items[i]);
        for (const char *at = module && *module ? strstr(weight, module) : NULL; at; at = strstr(at + 1, module)) {
            if (at[strlen(module)] == '.') {
                return !is_set(ost_map_get(lora->config, "ensure_weight_tying"));
            }
        }
    }
    return false;
}

/* A config's syntax and dialect, and the answer as a whole. */
#include "optstate/config.h"

#include <string.h>
#include <strings.h>

#include "base/alloc.h"
#include "codecs/hjson.h"
#include "codecs/text_file.h"
#include "codecs/yaml.h"
#include "config/choice.h"

struct optstate_config {
    ost_arena arena;
    ost_value *choice;
};

static bool has_ending(const char *name, const char *ending) {
    const char *dot = strrchr(name, '.');
    return dot && strcasecmp(dot, ending) == 0;
}

/* Hjson takes nearly any text, YAML's nesting as a bare string, so a file that may be YAML is tried as that first. */
static optstate_status parse_syntax(ost_config_reader *reader, const char *text, ost_value **root, bool *is_yaml) {
    const char first = text[strspn(text, " \t\n")];
    const bool says_json = has_ending(reader->label, ".json") || has_ending(reader->label, ".hjson");
    const bool says_yaml = has_ending(reader->label, ".yaml") || has_ending(reader->label, ".yml");
    *is_yaml = says_yaml || (!says_json && first != '{' && first != '/');
    if (!*is_yaml) {
        return ost_hjson_parse(reader->arena, reader->label, text, root, reader->error);
    }
    const optstate_status status = ost_yaml_parse(reader->arena, reader->label, text, root, reader->error);
    if (status == OPTSTATE_BAD_ARGUMENT && strchr(text, '{') && (!says_yaml || first == '{' || first == '/')) {
        const optstate_status retried = ost_hjson_parse(reader->arena, reader->label, text, root, NULL);
        *is_yaml = false;
        OST_NEED(retried != OPTSTATE_NO_MEMORY, reader->error);
        return retried;
    }
    return status;
}

static bool has_any(const ost_value *map, const char *const *keys) {
    while (*keys && !ost_map_get(map, *keys)) {
        keys++;
    }
    return *keys != NULL;
}

static optstate_status choose_dialect(ost_config_reader *reader, const ost_value *root, bool is_yaml) {
    static const char *const deepspeed_keys[] = {"zero_optimization",
                                                 "train_batch_size",
                                                 "train_micro_batch_size_per_gpu",
                                                 "gradient_clipping",
                                                 "fp16",
                                                 "bf16",
                                                 NULL};
    static const char *const arctic_keys[] = {"model", "data", "micro_batch_size", "type", NULL};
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
                        (!like_deepspeed && (like_arctic || is_yaml));
    if (root->count && !engine && !optimizer && !like_deepspeed && !like_arctic) {
        return ost_config_warn(
            reader, "none of the usual keys of a DeepSpeed or ArcticTraining config is here; is it the right file?");
    }
    return OPTSTATE_OK;
}

static ost_value *text_or_none(ost_arena *arena, const char *text) {
    return text ? ost_value_string(arena, text) : ost_value_new(arena, OPTSTATE_NONE);
}

static ost_value *or_none(ost_arena *arena, ost_value *value) {
    return value ? value : ost_value_new(arena, OPTSTATE_NONE);
}

static ost_value *names_without_decay(const ost_config_reader *reader) {
    static const char *const arctic[] = {"bias", "norm.weight", "ln_f.weight"};
    ost_value *names = ost_value_new(reader->arena, OPTSTATE_LIST);
    for (size_t i = 0; reader->is_arctic && i < OST_COUNT_OF(arctic); i++) {
        if (!ost_list_append(reader->arena, names, ost_value_string(reader->arena, arctic[i]))) {
            return NULL;
        }
    }
    return names;
}

static optstate_status describe(const ost_config_reader *reader, const ost_placement *placement,
                                const ost_optimizer_choice *chosen, ost_value **choice) {
    ost_arena *arena = reader->arena;
    const struct {
        const char *key;
        ost_value *value;
    } entries[] = {
        {"optimizer", ost_value_string(arena, chosen->algorithm)},
        {"implementation", ost_value_string(arena, chosen->on_cpu ? "cpu" : "device")},
        {"offload", ost_value_string(arena, placement->offload)},
        {"offload_dir", text_or_none(arena, placement->offload_dir)},
        {"zero_stage", placement->stage},
        {"lr", or_none(arena, chosen->lr)},
        {"betas", or_none(arena, chosen->betas)},
        {"eps", or_none(arena, chosen->eps)},
        {"weight_decay", or_none(arena, chosen->weight_decay)},
        {"max_grad_norm", or_none(arena, placement->max_grad_norm)},
        {"options", chosen->options},
        {"no_decay", names_without_decay(reader)},
        {"dialect", ost_value_string(arena, reader->is_arctic ? "arctic" : "deepspeed")},
        {"reason", ost_value_string(arena, chosen->reason)},
        {"not_honoured", reader->not_honoured},
        {"warnings", reader->warnings},
    };
    *choice = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = 0; i < OST_COUNT_OF(entries); i++) {
        OST_NEED(ost_map_set(arena, *choice, entries[i].key, entries[i].value), reader->error);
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

static optstate_status interpret(optstate_config *config, const char *label, const char *text, optstate_error *error) {
    ost_arena *arena = &config->arena;
    ost_config_reader reader = {arena, label, .warnings = ost_value_new(arena, OPTSTATE_LIST),
                                .not_honoured = ost_value_new(arena, OPTSTATE_LIST), .error = error};
    OST_NEED(reader.warnings && reader.not_honoured, error);
    ost_value *parsed = NULL;
    bool is_yaml = false;
    OST_TRY(parse_syntax(&reader, text, &parsed, &is_yaml));
    OST_TRY(choose_dialect(&reader, parsed, is_yaml));

    const ost_section root = {&reader, parsed, ""};
    ost_section engine = root;
    OST_TRY(reader.is_arctic ? ost_section_child(&root, "deepspeed", &engine) : OPTSTATE_OK);
    ost_placement placement;
    ost_optimizer_choice chosen;
    OST_TRY(ost_config_read_placement(&engine, &placement));
    OST_TRY(ost_config_read_optimizer(&root, &placement, &chosen));
    OST_TRY(ost_config_find_misplaced(&root, &engine));
    OST_TRY(review_top_level(&root, &engine));
    return describe(&reader, &placement, &chosen, &config->choice);
}

/* Without `data`, the text is that of the file `name`. */
static optstate_status make_config(const char *name, const void *data, size_t size, optstate_config **config,
                                   optstate_error *error) {
    if (!name || !*name || !config) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the path of the config is empty");
    }
    *config = ost_calloc(1, sizeof **config);
    OST_NEED(*config, error);
    const char *text = NULL;
    optstate_status status = data ? ost_text_decode(&(*config)->arena, name, data, size, &text, error)
                                  : ost_text_load(&(*config)->arena, name, &text, error);
    if (status == OPTSTATE_OK) {
        status = interpret(*config, name, text, error);
    }
    if (status != OPTSTATE_OK) {
        optstate_config_close(*config);
        *config = NULL;
    }
    return status;
}

optstate_status optstate_config_open(const char *path, optstate_config **config, optstate_error *error) {
    return make_config(path, NULL, 0, config, error);
}

optstate_status optstate_config_parse(const char *name, const void *text, size_t size, optstate_config **config,
                                      optstate_error *error) {
    return make_config(name && *name ? name : "the config", text ? text : "", text ? size : 0, config, error);
}

void optstate_config_close(optstate_config *config) {
    if (config) {
        ost_arena_release(&config->arena);
        ost_free(config);
    }
}

const optstate_value *optstate_config_choice(const optstate_config *config) {
    return config->choice;
}

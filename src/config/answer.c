/* What a config says about the optimizer, as the map of the public calls. */
#include "optstate/config.h"

#include "base/alloc.h"
#include "codecs/text_file.h"
#include "config/config.h"

struct optstate_config {
    ost_arena arena;
    ost_value *choice;
};

static ost_value *text_or_none(ost_arena *arena, const char *text) {
    return text ? ost_value_string(arena, text) : ost_value_new(arena, OPTSTATE_NONE);
}

static ost_value *or_none(ost_arena *arena, ost_value *value) {
    return value ? value : ost_value_new(arena, OPTSTATE_NONE);
}

static ost_value *list_of(ost_arena *arena, const char *const *words) {
    ost_value *list = ost_value_new(arena, OPTSTATE_LIST);
    for (; *words; words++) {
        if (!ost_list_append(arena, list, ost_value_string(arena, *words))) {
            return NULL;
        }
    }
    return list;
}

static optstate_status describe(ost_arena *arena, const ost_config *config, ost_value **choice, optstate_error *error) {
    const ost_placement *placement = &config->placement;
    const ost_optimizer_choice *chosen = &config->optimizer;
    const struct {
        const char *key;
        ost_value *value;
    } entries[] = {
        {"optimizer", ost_value_string(arena, chosen->algorithm)},
        {"implementation", ost_value_string(arena, chosen->on_cpu ? "cpu" : "device")},
        {"offload", ost_value_string(arena, placement->offload)},
        {"offload_dir", text_or_none(arena, placement->offload_dir)},
        {"zero_stage",
         placement->stage == OST_AUTO ? ost_value_string(arena, "auto") : ost_value_int(arena, placement->stage)},
        {"lr", or_none(arena, chosen->lr)},
        {"betas", or_none(arena, chosen->betas)},
        {"eps", or_none(arena, chosen->eps)},
        {"weight_decay", or_none(arena, chosen->weight_decay)},
        {"max_grad_norm", or_none(arena, config->max_grad_norm)},
        {"options", chosen->options},
        {"no_decay", list_of(arena, chosen->no_decay)},
        {"dialect", ost_value_string(arena, config->is_arctic ? "arctic" : "deepspeed")},
        {"reason", ost_value_string(arena, chosen->reason)},
        {"not_honoured", config->not_honoured},
        {"warnings", config->warnings},
    };
    *choice = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = 0; i < OST_COUNT_OF(entries); i++) {
        OST_NEED(ost_map_set(arena, *choice, entries[i].key, entries[i].value), error);
    }
    return OPTSTATE_OK;
}

static optstate_status interpret(optstate_config *config, const char *name, const void *data, size_t size,
                                 optstate_error *error) {
    const char *text = NULL;
    ost_config read;
    OST_TRY(data ? ost_text_decode(&config->arena, name, data, size, &text, error) : OPTSTATE_OK);
    OST_TRY(ost_config_read(&config->arena, name, text, &read, error));
    return describe(&config->arena, &read, &config->choice, error);
}

/* Without `data`, the text is that of the file `name`. */
static optstate_status make_config(const char *name, const void *data, size_t size, optstate_config **config,
                                   optstate_error *error) {
    if (!name || !*name || !config) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the path of the config is empty");
    }
    *config = ost_calloc(1, sizeof **config);
    OST_NEED(*config, error);
    const optstate_status status = interpret(*config, name, data, size, error);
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

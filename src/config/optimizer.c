/* Which optimizer a config's type stands for, where it runs, and with which settings. */
#include <ctype.h>
#include <math.h>
#include <string.h>

#include "base/words.h"
#include "config/config.h"

#define MAX_KEYS 24
#define NONE NAN

typedef struct algorithm {
    const char *name;
    double lr; /* the defaults; NONE where it has no such setting, or has it by another rule */
    double eps;
    double weight_decay;
    bool has_betas;
    bool has_cpu_version;
    const char *options[6]; /* its other arguments; where there is no CPU version, all are passed on */
} algorithm;

static const algorithm algorithms[] = {
    {"adamw", 1e-3, 1e-8, 0, true, true, {"amsgrad", "maximize", "bias_correction"}},
    {"adam", 1e-3, 1e-8, 0, true, true, {"amsgrad", "maximize", "bias_correction"}},
    {"sgd", 1e-3, NONE, 0, false, true, {"momentum", "dampening", "nesterov", "maximize"}},
    {"adagrad", 1e-2, 1e-10, 0, false, true, {"lr_decay", "initial_accumulator_value", "maximize"}},
    {"lion", 1e-3, NONE, 0, true, true},
    {"lamb", 1e-3, 1e-8, 0, true},
    {"onebitadam", 1e-3, 1e-8, 0, true},
    {"zerooneadam", 1e-3, 1e-8, 0, true},
    {"onebitlamb", 1e-3, 1e-8, 0, true},
    {"muon", NONE, NONE, NONE},
    {"muadam", NONE, NONE, NONE},
    {"muadamw", NONE, NONE, NONE},
    {"musgd", NONE, NONE, NONE},
    {"adadelta", 1, 1e-6, 0},
    {"adafactor", 1e-2, NONE, 0},
    {"adamax", 2e-3, 1e-8, 0, true},
    {"asgd", 1e-2, NONE, 0},
    {"lbfgs", 1, NONE, NONE},
    {"nadam", 2e-3, 1e-8, 0, true},
    {"radam", 1e-3, 1e-8, 0, true},
    {"rmsprop", 1e-2, 1e-8, 0},
    {"rprop", 1e-2, NONE, NONE},
    {"sparseadam", 1e-3, 1e-8, NONE, true},
};

typedef enum place {
    EITHER,
    CPU_ONLY,
    DEVICE_ONLY
} place;

/* Types that name an implementation too, without their case and separators. */
static const struct {
    const char *type;
    const char *algorithm;
    place place;
} implementations[] = {
    {"fusedadam", "adam", DEVICE_ONLY},    {"fusedadamw", "adamw", DEVICE_ONLY},
    {"fusedadammoe", "adam", DEVICE_ONLY}, {"fusedlion", "lion", DEVICE_ONLY},
    {"cpuadam", "adam", CPU_ONLY},         {"cpuadamw", "adamw", CPU_ONLY},
    {"cpuadammoe", "adam", CPU_ONLY},      {"deepspeedcpuadam", "adam", CPU_ONLY},
    {"cpulion", "lion", CPU_ONLY},         {"deepspeedcpulion", "lion", CPU_ONLY},
    {"cpuadagrad", "adagrad", CPU_ONLY},   {"deepspeedcpuadagrad", "adagrad", CPU_ONLY},
};

typedef struct request {
    ost_config_reader *reader;
    ost_section block;  /* `optimizer` */
    ost_section params; /* DeepSpeed's optimizer.params; in ArcticTraining, the block itself */
    const char *type;   /* as written; NULL if there is none */
    const algorithm *algorithm;
    place place;
    bool is_moe;
} request;

static const algorithm *algorithm_named(const char *name) {
    for (size_t i = 0; i < OST_COUNT_OF(algorithms); i++) {
        if (strcmp(name, algorithms[i].name) == 0) {
            return &algorithms[i];
        }
    }
    return NULL;
}

static optstate_status resolve_type(request *asked) {
    char plain[32] = {0};
    size_t size = 0;
    for (const char *c = asked->type ? asked->type : "adamw"; *c && size + 1 < sizeof plain; c++) {
        if (!strchr("_- ", *c)) {
            plain[size++] = (char)tolower((unsigned char)*c);
        }
    }
    asked->algorithm = algorithm_named(plain);
    asked->is_moe = strstr(plain, "moe") != NULL;
    for (size_t i = 0; i < OST_COUNT_OF(implementations); i++) {
        if (strcmp(plain, implementations[i].type) == 0) {
            asked->algorithm = algorithm_named(implementations[i].algorithm);
            asked->place = implementations[i].place;
        }
    }
    if (asked->algorithm || asked->reader->is_saved) {
        return OPTSTATE_OK;
    }
    static const char *const common[] = {"AdamW", "Adam", "cpu_adam", "fused_adam", "SGD", "Adagrad", "Lion", NULL};
    ost_section_explain(&asked->block, "type",
                        "AdamW, Adam, cpu_adam, fused_adam, SGD, Adagrad, Lion, or another optimizer that DeepSpeed or "
                        "torch.optim has");
    const char *meant = ost_config_nearest(plain, common);
    if (meant) {
        ost_error_append(asked->reader->error, "; did you mean %s?", meant);
    }
    return OPTSTATE_BAD_ARGUMENT;
}

static optstate_status review_type(const request *asked) {
    ost_config_reader *reader = asked->reader;
    if (!asked->block.map) {
        return ost_config_warn(reader, "there is no optimizer block, so the answer is AdamW with %s's defaults",
                               reader->is_arctic ? "ArcticTraining" : "DeepSpeed");
    }
    if (!asked->type && !reader->is_arctic) {
        return ost_config_warn(reader, "optimizer has no type, so the answer is AdamW");
    }
    if (asked->place != EITHER && !reader->is_arctic) {
        OST_TRY(ost_config_warn(reader,
                                "DeepSpeed itself does not know optimizer.type '%s'; it takes the plain algorithm's "
                                "name, and picks the CPU version under offload",
                                asked->type));
    }
    return asked->is_moe
               ? ost_config_warn(reader, "optimizer.type '%s': its separate groups for experts are not honoured",
                                 asked->type)
               : OPTSTATE_OK;
}

static optstate_status choose_place(const request *asked, const ost_placement *placement,
                                    ost_optimizer_choice *choice) {
    ost_config_reader *reader = asked->reader;
    const char *key = placement->offload_key;
    const char *name = asked->algorithm->name;
    if (key && asked->place == DEVICE_ONLY) {
        return OST_CONFIG_FAIL(reader,
                               "optimizer.type is '%s', which runs only on the device, but %s offloads the optimizer "
                               "to %s. Set optimizer.type to %s, or remove the type line so that offload selects it",
                               asked->type, key, placement->offload,
                               strcmp(name, "lion") == 0 ? "cpu_lion" : "cpu_adam");
    }
    choice->on_cpu = asked->algorithm->has_cpu_version && (key || asked->place == CPU_ONLY);
    const char *type = asked->type ? ost_arena_printf(reader->arena, "optimizer.type is '%s'", asked->type)
                                   : "no optimizer type is given";
    OST_NEED(type, reader->error);
    choice->reason =
        key ? ost_arena_printf(reader->arena, "%s, and %s offloads the optimizer to %s", type, key, placement->offload)
            : ost_arena_printf(reader->arena, "%s, %s", type,
                               choice->on_cpu ? "which runs on the CPU" : "and nothing offloads the optimizer");
    OST_NEED(choice->reason, reader->error);
    if (key && !choice->on_cpu) {
        return ost_config_warn(reader, "%s is not honoured: there is no CPU version of %s", key, name);
    }
    return OPTSTATE_OK;
}

static optstate_status default_to(ost_config_reader *reader, double number, ost_value **setting) {
    OST_NEED(*setting || isnan(number) || (*setting = ost_value_float(reader->arena, number)), reader->error);
    return OPTSTATE_OK;
}

static optstate_status fill_defaults(const request *asked, bool is_torch_adamw, ost_optimizer_choice *choice) {
    ost_config_reader *reader = asked->reader;
    const algorithm *of = asked->algorithm;
    OST_TRY(default_to(reader, reader->is_arctic ? 5e-4 : of->lr, &choice->lr));
    OST_TRY(default_to(reader, of->eps, &choice->eps));
    OST_TRY(default_to(reader,
                       reader->is_arctic ? 0.1
                       : is_torch_adamw  ? 0.01
                                         : of->weight_decay,
                       &choice->weight_decay));
    if (!choice->betas && of->has_betas) {
        choice->betas = ost_value_new(reader->arena, OPTSTATE_LIST);
        OST_NEED(ost_list_append(reader->arena, choice->betas, ost_value_float(reader->arena, 0.9)) &&
                     ost_list_append(reader->arena, choice->betas, ost_value_float(reader->arena, 0.999)),
                 reader->error);
    }
    return OPTSTATE_OK;
}

/* The keys that have been read. */
typedef struct key_list {
    const char *keys[MAX_KEYS];
    size_t count;
} key_list;

static const char *use(key_list *used, const char *key) {
    return used->keys[used->count++] = key;
}

static optstate_status read_numbers(const request *asked, key_list *used, ost_optimizer_choice *choice) {
    const ost_section *params = &asked->params;
    const algorithm *of = asked->algorithm;
    /* DeepSpeed hands a null on to the optimizer, which fails; the default would be a guess. */
    static const char *const keys[] = {"lr", "learning_rate", "betas", "eps", "weight_decay"};
    for (size_t i = 0; i < OST_COUNT_OF(keys); i++) {
        if (ost_value_is(ost_map_get(params->map, keys[i]), OPTSTATE_NONE)) {
            return OST_CONFIG_FAIL(asked->reader, "%s%s has no value; give it one, or remove it for the default",
                                   params->path, keys[i]);
        }
    }
    OST_TRY(ost_section_number(params, use(used, "lr"), INFINITY, &choice->lr));
    if (asked->reader->is_arctic) {
        if (choice->lr && ost_section_get(params, "learning_rate")) {
            return OST_CONFIG_FAIL(asked->reader, "%slr and %slearning_rate are one setting; remove one of the two",
                                   params->path, params->path);
        }
        OST_TRY(ost_section_number(params, use(used, "learning_rate"), INFINITY, &choice->lr));
    }
    OST_TRY(ost_section_number(params, use(used, "weight_decay"), INFINITY, &choice->weight_decay));
    OST_TRY(of->has_betas ? ost_section_betas(params, use(used, "betas"), &choice->betas) : OPTSTATE_OK);
    return isnan(of->eps) ? OPTSTATE_OK : ost_section_number(params, use(used, "eps"), INFINITY, &choice->eps);
}

static optstate_status read_option(const ost_section *params, const char *key, ost_value *options) {
    static const char *const flags[] = {"amsgrad", "maximize", "bias_correction", "nesterov", NULL};
    ost_config_reader *reader = params->reader;
    ost_value *value = NULL;
    if (!ost_section_get(params, key)) {
        return OPTSTATE_OK;
    }
    if (ost_is_among(key, flags)) {
        bool flag = false;
        OST_TRY(ost_section_flag(params, key, &flag));
        value = ost_value_bool(reader->arena, flag);
    } else {
        OST_TRY(ost_section_number(params, key, INFINITY, &value));
    }
    OST_NEED(ost_map_set(reader->arena, options, key, value), reader->error);
    return OPTSTATE_OK;
}

/* Any key of the block is meant for the optimizer, so each that is left over is worth a warning. */
static optstate_status review_keys(const ost_section *section, const key_list *used, const char *advice) {
    ost_config_reader *reader = section->reader;
    OST_TRY(ost_section_review(section, used->keys));
    for (size_t i = 0; i < ost_value_count(section->map); i++) {
        const char *key = section->map->keys[i]->text;
        if (!ost_is_among(key, used->keys) && !ost_config_meant_key(key, used->keys)) {
            OST_TRY(ost_config_warn(reader, "%s%.200s is not honoured%s", section->path, key, advice));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status read_options(const request *asked, key_list *used, ost_value *options) {
    const ost_section *params = &asked->params;
    for (const char *const *key = asked->algorithm->options; *key; key++) {
        OST_TRY(read_option(params, use(used, *key), options));
    }
    if (asked->algorithm->has_cpu_version) {
        return review_keys(params, used, "");
    }
    for (size_t i = 0; i < ost_value_count(params->map); i++) {
        if (!ost_is_among(params->map->keys[i]->text, used->keys)) {
            OST_NEED(ost_map_put(asked->reader->arena, options, params->map->keys[i], params->map->items[i]),
                     asked->reader->error);
        }
    }
    return OPTSTATE_OK;
}

/* In both dialects Adam means AdamW, unless a flag says otherwise. */
static optstate_status read_adam_flags(const request *asked, key_list *used, bool *is_torch,
                                       ost_optimizer_choice *choice) {
    ost_config_reader *reader = asked->reader;
    const bool is_adam = strcmp(choice->algorithm, "adam") == 0;
    if (!is_adam && strcmp(choice->algorithm, "adamw") != 0) {
        return OPTSTATE_OK;
    }
    bool is_decoupled = true;
    OST_TRY(ost_section_flag(&asked->params, use(used, "adam_w_mode"), &is_decoupled));
    OST_TRY(ost_section_flag(&asked->params, use(used, "torch_adam"), is_torch));
    choice->algorithm = is_adam && !is_decoupled ? "adam" : "adamw";
    /* Under offload, DeepSpeed wants a script's own optimizer to be its CPU Adam. */
    choice->is_deepspeed_adam = !*is_torch && (choice->is_named || choice->on_cpu);
    if (is_adam && is_decoupled && asked->place == EITHER) {
        choice->reason = ost_arena_printf(reader->arena, "%s; Adam means AdamW unless %sadam_w_mode is false",
                                          choice->reason, asked->params.path);
        OST_NEED(choice->reason, reader->error);
    }
    return OPTSTATE_OK;
}

static optstate_status read_settings(const request *asked, ost_optimizer_choice *choice) {
    ost_config_reader *reader = asked->reader;
    key_list used = {0};
    if (ost_map_get(asked->params.map, "max_grad_norm")) {
        return OST_CONFIG_FAIL(reader,
                               "%smax_grad_norm is refused by DeepSpeed; remove it, and set %sgradient_clipping",
                               asked->params.path, reader->is_arctic ? "deepspeed." : "");
    }
    if (reader->is_arctic) {
        use(&used, "type");
    }
    bool is_torch = false;
    OST_TRY(read_adam_flags(asked, &used, &is_torch, choice));
    OST_TRY(read_numbers(asked, &used, choice));
    OST_TRY(read_options(asked, &used, choice->options));
    return fill_defaults(asked, is_torch && strcmp(choice->algorithm, "adamw") == 0, choice);
}

/* A type that is unknown today, as a fork's may be, keeps its name. */
static optstate_status read_saved_algorithm(const request *asked, ost_optimizer_choice *choice) {
    char *name = ost_arena_strdup(asked->reader->arena, asked->algorithm ? asked->algorithm->name : asked->type);
    OST_NEED(name, asked->reader->error);
    for (char *c = name; *c; c++) {
        *c = (char)tolower((unsigned char)*c);
    }
    choice->algorithm = name;
    bool is_torch = false;
    return read_adam_flags(asked, &(key_list){0}, &is_torch, choice);
}

optstate_status ost_config_read_optimizer(const ost_section *root, const ost_placement *placement,
                                          ost_optimizer_choice *choice) {
    static const char *const arctic_no_decay[] = {"bias", "norm.weight", "ln_f.weight", NULL};
    static const char *const none[] = {NULL};
    ost_config_reader *reader = root->reader;
    request asked = {.reader = reader};
    OST_TRY(ost_section_child(root, "optimizer", &asked.block));
    OST_TRY(ost_section_text(&asked.block, "type", &asked.type));
    OST_TRY(resolve_type(&asked));
    asked.params = asked.block;
    OST_TRY(reader->is_arctic ? OPTSTATE_OK : ost_section_child(&asked.block, "params", &asked.params));
    *choice = (ost_optimizer_choice){.is_named = reader->is_arctic || (asked.type && asked.type[0]),
                                     .reason = "",
                                     .options = ost_value_new(reader->arena, OPTSTATE_MAP),
                                     .no_decay = reader->is_arctic ? arctic_no_decay : none};
    OST_NEED(choice->options, reader->error);
    if (reader->is_saved) {
        return read_saved_algorithm(&asked, choice);
    }
    choice->algorithm = asked.algorithm->name;
    OST_TRY(review_type(&asked));
    if (!reader->is_arctic) {
        OST_TRY(review_keys(&asked.block, &(key_list){{"type", "params"}, 2},
                            "; the optimizer's settings go under optimizer.params"));
    }
    OST_TRY(choose_place(&asked, placement, choice));
    return read_settings(&asked, choice);
}

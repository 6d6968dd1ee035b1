/* The flattened optimizer: state.<name>.<state>, and param_groups.<name>.<field> for each parameter. The live run
 * makes its own groups, and overwrites all fields of each with those of its first parameter. */
#include "base/name_list.h"
#include "formats/torchtitan/torchtitan.h"
#include "state/transfer.h"
#include "state/view.h"
#include "training/kinds.h"

#define SETTINGS OST_WORDS("lr", "initial_lr", "betas", "eps", "weight_decay")

typedef struct flattener {
    const ost_titan_job *job;
    const ost_optimizer *optimizer;
    const ost_value *weights;
    ost_value *flat;
    ost_value *like_groups;      /* from a parameter's name to its group's fields in --like */
    const ost_value *like_first; /* the fields of --like's first group, or NULL */
    ost_name_list borrowed;      /* settings that come from --like */
    ost_name_list unstepped;
} flattener;

static OST_FALLIBLE put(const flattener *at, const char *section, const ost_parameter *parameter, const char *key,
                        ost_value *value, optstate_error *error) {
    const char *name = ost_arena_printf(at->job->arena, "%s.%s.%s", section, parameter->name, key);
    OST_NEED(name && ost_map_set(at->job->arena, at->flat, name, value), error);
    return OPTSTATE_OK;
}

static OST_FALLIBLE put_all(const flattener *at, const char *section, const ost_parameter *parameter,
                            const ost_value *entries, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(entries); i++) {
        const char *key = ost_value_as_string(entries->keys[i]);
        if (key && !ost_is_among(key, OST_WORDS("params", "param_names"))) {
            OST_TRY(put(at, section, parameter, key, entries->items[i], error));
        }
    }
    return OPTSTATE_OK;
}

/* The weight, or for a fused parameter the first of its parts. */
static OST_FALLIBLE require_weight(const flattener *at, const ost_parameter *parameter, optstate_error *error) {
    static const char *const parts[][2] = {
        {"wqkv.weight", "wq.weight"}, {"wqkv.bias", "wq.bias"}, {"w13", "w1.weight"}, {"w13", "w1_EFD"}};
    bool is_found = parameter->weight;
    for (size_t i = 0; !is_found && i < OST_COUNT_OF(parts); i++) {
        if (ost_ends_with(parameter->name, parts[i][0])) {
            const int stem = (int)(strlen(parameter->name) - strlen(parts[i][0]));
            const char *part = ost_arena_printf(at->job->arena, "%.*s%s", stem, parameter->name, parts[i][1]);
            OST_NEED(part, error);
            is_found = ost_map_get(at->weights, part);
        }
    }
    return is_found ? OPTSTATE_OK
                    : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                               "the optimizer trains %s, which the model does not have. Keep its weights, or leave "
                               "the optimizer out with --exclude optimizer",
                               parameter->name);
}

/* Adam makes its state at a parameter's first gradient, and torchtitan asks for it at once. */
static OST_FALLIBLE begin_states(flattener *at, const ost_parameter *parameter, bool has_maximum,
                                 optstate_error *error) {
    ost_arena *arena = at->job->arena;
    const ost_tensor *weight = parameter->weight;
    if (!weight) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the source has no optimizer state for %s, which torchtitan asks for. Keep all of it, or leave "
                        "the optimizer out with --exclude optimizer",
                        parameter->name);
    }
    ost_name_list_add(&at->unstepped, parameter->name);
    OST_TRY(put(at, "state", parameter, "step", ost_value_scalar_tensor(arena, 0), error));
    for (const char *const *key = OST_WORDS("exp_avg", "exp_avg_sq", has_maximum ? "max_exp_avg_sq" : NULL); *key;
         key++) {
        ost_tensor *zeros = NULL;
        const ost_box whole = ost_tensor_box(weight);
        OST_TRY(ost_tensor_create(arena, weight->dtype, weight->ndim, weight->shape, &zeros, error));
        OST_TRY(ost_view_paste_zeros(arena, zeros, &whole, error));
        OST_TRY(put(at, "state", parameter, *key, ost_value_tensor(arena, zeros), error));
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE put_adam_states(flattener *at, const ost_parameter *parameter, bool has_maximum,
                                    optstate_error *error) {
    if (!ost_value_count(parameter->states) && !at->job->state->dropped_tensors) {
        return begin_states(at, parameter, has_maximum, error);
    }
    const ost_value *step = ost_map_get(parameter->states, "step");
    double count = 0;
    if (!step && ost_value_count(parameter->states)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the source does not record the optimizer's step count for %s. Supply it with --set "
                        "'optimizer/state/*/step=N'",
                        parameter->name);
    }
    OST_TRY(step ? ost_value_read_number(at->job->arena, step, &count, error) : OPTSTATE_OK);
    OST_TRY(put(at, "state", parameter, "step", ost_value_scalar_tensor(at->job->arena, (float)count), error));
    for (const char *const *key = OST_WORDS("exp_avg", "exp_avg_sq", has_maximum ? "max_exp_avg_sq" : NULL); *key;
         key++) {
        ost_value *moment = ost_map_get(parameter->states, *key);
        const ost_tensor *tensor = ost_value_as_tensor(moment), *weight = parameter->weight;
        if (!tensor || !optstate_dtype_is_float(tensor->dtype) ||
            (weight && !ost_tensor_has_shape(tensor, weight->ndim, weight->shape))) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "torchtitan asks for an %s of %s in its weight's shape, which the source does not have. "
                            "Keep all of the optimizer's state, or leave it out with --exclude optimizer",
                            *key, parameter->name);
        }
        OST_TRY(put(at, "state", parameter, *key, moment, error));
    }
    return OPTSTATE_OK;
}

/* The live fields are Python's numbers and tuples, and DCP fills a value only from a value. */
static OST_FALLIBLE make_plain(ost_arena *arena, ost_value **setting, optstate_error *error) {
    const ost_value *given = *setting;
    double number = 0;
    if (ost_value_is_sequence(given)) {
        OST_NEED(*setting = ost_value_new(arena, OPTSTATE_TUPLE), error);
        for (size_t i = 0; i < given->count; i++) {
            ost_value *item = given->items[i];
            OST_TRY(make_plain(arena, &item, error));
            OST_NEED(ost_list_append(arena, *setting, item), error);
        }
    } else if (given->kind != OPTSTATE_INT) {
        OST_TRY(ost_value_read_number(arena, given, &number, error));
        OST_NEED(*setting = ost_value_float(arena, number), error);
    }
    return OPTSTATE_OK;
}

/* The scheduler took its base rates before the load, so nothing reads initial_lr, and `lr` will do for it. */
static OST_FALLIBLE take_setting(flattener *at, const ost_value *own, const ost_value *like, const char *key,
                                 ost_value *fields, optstate_error *error) {
    const bool is_unread = strcmp(key, "initial_lr") == 0;
    ost_value *setting = ost_map_get(own, key);
    if (!setting && (setting = ost_map_get(like, key)) && !is_unread && !strstr(at->borrowed.text, key)) {
        ost_name_list_add(&at->borrowed, key);
    }
    setting = !setting && is_unread ? ost_map_get(fields, "lr") : setting;
    if (!setting) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "torchtitan takes the optimizer's %s from the checkpoint, and the source does not record it. "
                        "Supply it with --set 'optimizer/param_groups/*/%s=VALUE', or --like a step of the new run",
                        key, key);
    }
    OST_TRY(make_plain(at->job->arena, &setting, error));
    OST_NEED(ost_map_set(at->job->arena, fields, key, setting), error);
    return OPTSTATE_OK;
}

/* Those that change the update follow the source. Those that choose its code follow the run that resumes. */
static OST_FALLIBLE take_switches(const flattener *at, const ost_value *own, const ost_value *like, ost_value *fields,
                                  optstate_error *error) {
    ost_arena *arena = at->job->arena;
    const ost_optimizer *optimizer = at->optimizer;
    const ost_value *run = like ? like : at->job->own ? own : NULL;
    const bool has_maximum = ost_optimizer_has_state(optimizer, "max_exp_avg_sq");
    OST_NEED(ost_map_set(arena, fields, "amsgrad", ost_value_bool(arena, has_maximum)) &&
                 ost_map_set(arena, fields, "maximize",
                             ost_value_bool(arena, ost_value_int_or(ost_map_get(own, "maximize"), false))),
             error);
    for (const char *const *key = OST_WORDS("foreach", "capturable", "differentiable", "fused"); *key; key++) {
        ost_value *value = ost_map_get(run, *key);
        OST_NEED(ost_map_set(arena, fields, *key, value ? value : ost_value_bool(arena, strcmp(*key, "fused") == 0)),
                 error);
    }
    /* Given None, Adam and AdamW each go on as themselves. */
    ost_value *decoupled = ost_map_get(own, "decoupled_weight_decay");
    decoupled = decoupled               ? decoupled
                : optimizer->is_certain ? ost_value_bool(arena, ost_kind_is(optimizer->kind, "adamw"))
                                        : ost_value_new(arena, OPTSTATE_NONE);
    OST_NEED(ost_map_set(arena, fields, "decoupled_weight_decay", decoupled), error);
    for (size_t i = 0; i < ost_value_count(run); i++) {
        ost_value *value = ost_map_find(own, run->keys[i]);
        OST_NEED(ost_map_find(fields, run->keys[i]) ||
                     ost_map_put(arena, fields, run->keys[i], value ? value : run->items[i]),
                 error);
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE put_adam(flattener *at, const ost_parameter *parameter, optstate_error *error) {
    const ost_value *own = parameter->group->fields, *like = ost_map_find(at->like_groups, parameter->key);
    ost_value *fields = ost_value_new(at->job->arena, OPTSTATE_MAP);
    OST_NEED(fields, error);
    like = like ? like : at->like_first;
    for (const char *const *key = SETTINGS; *key; key++) {
        OST_TRY(take_setting(at, own, like, *key, fields, error));
    }
    OST_TRY(take_switches(at, own, like, fields, error));
    OST_TRY(put_adam_states(at, parameter, ost_map_get(fields, "amsgrad")->integer, error));
    return put_all(at, "param_groups", parameter, fields, error);
}

/* A run whose head is tied would load two weights into one, and say nothing. */
static OST_FALLIBLE require_same_parameters(const flattener *at, optstate_error *error) {
    ost_arena *arena = at->job->arena;
    ost_value *own = ost_value_new(arena, OPTSTATE_MAP);
    ost_name_list lacking = {0}, extra = {0};
    for (size_t i = 0; i < at->optimizer->count; i++) {
        ost_value *key = at->optimizer->parameters[i].key;
        OST_NEED(ost_map_put(arena, own, key, key), error);
    }
    OST_TRY(ost_titan_list_lacking(arena, at->like_groups, own, &lacking, error));
    OST_TRY(ost_titan_list_lacking(arena, own, at->like_groups, &extra, error));
    if (!lacking.count && !extra.count) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "only %s trains %s, which is tied or frozen in the other. Pass --like a step of a run that trains "
                    "what the source does",
                    lacking.count ? "--like's run" : "the source",
                    ost_name_list_text(lacking.count ? &lacking : &extra));
}

static OST_FALLIBLE index_like(flattener *at, optstate_error *error) {
    const ost_optimizer *like = NULL;
    OST_NEED(at->like_groups = ost_value_new(at->job->arena, OPTSTATE_MAP), error);
    if (!at->job->like) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_training_optimizer(at->job->like, &like, error));
    if (like->count && ost_kind_is_adam(like->kind) != ost_kind_is_adam(at->optimizer->kind)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--like %s ran another kind of optimizer than the source. Pass a step of a run with the same, "
                        "or leave the optimizer out with --exclude optimizer",
                        at->job->like->path);
    }
    for (size_t i = 0; i < like->count; i++) {
        const ost_parameter *parameter = &like->parameters[i];
        OST_NEED(!parameter->group->fields ||
                     ost_map_put(at->job->arena, at->like_groups, parameter->key, parameter->group->fields),
                 error);
    }
    at->like_first = like->count ? like->groups[0].fields : NULL;
    return like->count ? require_same_parameters(at, error) : OPTSTATE_OK;
}

/* The first setting in which two groups differ, or NULL. */
static const char *difference(const ost_value *a, const ost_value *b) {
    const char *found = NULL;
    for (const char *const *key = SETTINGS; !found && *key; key++) {
        const ost_value *left = ost_map_get(a, *key), *right = ost_map_get(b, *key);
        found = left && right && !ost_value_equal(left, right) ? *key : NULL;
    }
    return found;
}

/* The run has one group, unless --like shows more. */
static OST_FALLIBLE warn_of_merged_groups(const flattener *at, optstate_error *error) {
    ost_arena *arena = at->job->arena;
    const ost_parameter *parameters = at->optimizer->parameters;
    ost_value *firsts = ost_value_new(arena, OPTSTATE_MAP); /* from a group of the run to a parameter's position */
    OST_NEED(firsts, error);
    for (size_t i = 0; i < at->optimizer->count; i++) {
        ost_value *group = ost_value_int(arena, (intptr_t)ost_map_find(at->like_groups, parameters[i].key));
        OST_NEED(group && (ost_map_find(firsts, group) ||
                           ost_map_put(arena, firsts, group, ost_value_int(arena, (int64_t)i))),
                 error);
        const ost_parameter *first = &parameters[ost_map_find(firsts, group)->integer];
        const char *field = difference(first->group->fields, parameters[i].group->fields);
        if (field) {
            return ost_state_warn(at->job->state, error,
                                  "%s and %s differ in %s, and torchtitan gives each of its groups the settings of its "
                                  "first parameter. Give the run optimizer.param_groups whose patterns part them as "
                                  "the source's %zu groups do",
                                  first->name, parameters[i].name, field, at->optimizer->group_count);
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE warn_of_frozen(const flattener *at, optstate_error *error) {
    ost_training *training = NULL;
    ost_name_list frozen = {0};
    OST_TRY(ost_training_of(at->job->state, &training, error));
    for (size_t i = 0; i < at->weights->count; i++) {
        const char *name = at->weights->keys[i]->text;
        ost_tensor *weight = ost_value_as_tensor(at->weights->items[i]);
        const bool may_be_fused = ost_glob_match_any(OST_WORDS("*.qkv_linear.w?.*", "*.w1*", "*.w3*"), name);
        if (weight && !may_be_fused && !ost_titan_is_buffer(name) && !ost_parameter_of(training, weight)) {
            ost_name_list_add(&frozen, name);
        }
    }
    return frozen.count ? ost_state_warn(at->job->state, error,
                                         "the source trains only a part of the model, so torchtitan loads the result "
                                         "only if it freezes the rest too, such as %s",
                                         ost_name_list_text(&frozen))
                        : OPTSTATE_OK;
}

static OST_FALLIBLE warn_of_update(const flattener *at, optstate_error *error) {
    const ost_optimizer *optimizer = at->optimizer;
    for (const ost_group *group = optimizer->groups; group < optimizer->groups + optimizer->group_count; group++) {
        if (!ost_value_int_or(ost_map_get(group->fields, "bias_correction"), true) ||
            !ost_value_int_or(ost_map_get(group->fields, "correct_bias"), true)) {
            OST_TRY(ost_state_warn(at->job->state, error,
                                   "the source ran without bias correction, which torchtitan always applies"));
        }
        if (optimizer->is_certain && ost_kind_is(optimizer->kind, "adam") &&
            ost_value_number_or(ost_map_get(group->fields, "weight_decay"), 0) != 0) {
            OST_TRY(ost_state_warn(at->job->state, error,
                                   "the source ran Adam, whose weight decay is not AdamW's. Give the run's groups "
                                   "optimizer_name \"Adam\""));
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE warn(flattener *at, optstate_error *error) {
    ost_state *state = at->job->state;
    if (at->borrowed.count) {
        OST_TRY(ost_state_warn(state, error, "the source does not record these settings, so they are --like's: %s",
                               ost_name_list_text(&at->borrowed)));
    }
    if (at->unstepped.count) {
        OST_TRY(ost_state_warn(state, error, "these never had a gradient, and get the state that Adam begins with: %s",
                               ost_name_list_text(&at->unstepped)));
    }
    if (at->job->own && !at->job->like) {
        return OPTSTATE_OK;
    }
    OST_TRY(warn_of_merged_groups(at, error));
    OST_TRY(at->job->own ? OPTSTATE_OK : warn_of_frozen(at, error));
    return at->job->own ? OPTSTATE_OK : warn_of_update(at, error);
}

optstate_status ost_titan_add_optimizer(const ost_titan_job *job, const ost_optimizer *optimizer,
                                        optstate_error *error) {
    flattener at = {job, optimizer, ost_map_get(job->state->root, OST_MODEL),
                    ost_map_branch(job->arena, job->root, OST_OPTIMIZER)};
    const bool is_adam = ost_kind_is_adam(optimizer->kind);
    OST_NEED(at.flat, error);
    if (!is_adam && !job->own) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "torchtitan goes on from Adam's or AdamW's state, and the source's optimizer is %s. To take "
                        "the weights alone, pass --exclude optimizer",
                        optimizer->kind ? optimizer->kind->name : "of no known kind");
    }
    OST_TRY(index_like(&at, error));
    for (const ost_parameter *next = optimizer->parameters; next < optimizer->parameters + optimizer->count; next++) {
        OST_TRY(require_weight(&at, next, error));
        OST_TRY(is_adam ? put_adam(&at, next, error) : put_all(&at, "state", next, next->states, error));
        OST_TRY(is_adam ? OPTSTATE_OK : put_all(&at, "param_groups", next, next->group->fields, error));
    }
    return warn(&at, error);
}

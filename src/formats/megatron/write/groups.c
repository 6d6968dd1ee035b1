/* The optimizer's groups. They list no members: Megatron makes its own, and replaces each by the saved one that has the
 * same values in a few fields. Experts that are spread over ranks of their own have a second optimizer. */
#include <math.h>
#include <string.h>

#include "base/name_list.h"
#include "formats/megatron/write/writer.h"
#include "training/edit/edits.h"
#include "training/edit/tree.h"
#include "training/kinds.h"

#define EP "expert_model_parallel_size"
#define EXPERT_TP "expert_tensor_parallel_size"
#define IS_EXPERT "is_expert_parallel"
#define MOST_GROUPS 1024

static const char *const IDENTITY[] = {"wd_mult",  "lr_mult", "max_lr",    "min_lr", "is_decoupled_lr",
                                       "start_wd", "end_wd",  "optimizer", NULL};

static bool flag_of(const ost_value *group, const char *field, bool fallback) {
    return ost_value_int_or(ost_map_get(group, field), fallback) != 0;
}

static bool is_expert(const char *key) {
    return key && strstr(key, ".experts.");
}

static bool are_megatrons(const ost_value *groups) {
    bool are_all = ost_value_count(groups) > 0;
    for (size_t g = 0; g < ost_value_count(groups); g++) {
        are_all = are_all && ost_map_get(groups->items[g], "wd_mult");
    }
    return are_all;
}

static bool has_same_identity(const ost_value *a, const ost_value *b) {
    bool is_same = true;
    for (const char *const *field = IDENTITY; is_same && *field; field++) {
        const ost_value *one = ost_map_get(a, *field), *other = ost_map_get(b, *field);
        is_same = one && other ? ost_value_equal(one, other) : one == other;
    }
    return is_same;
}

/* Whether the new run has the second optimizer. A run's own groups show that better than its arguments do. */
static bool separates_experts(const ost_megatron_job *job, const ost_value *shown) {
    if (!shown || ost_megatron_arg_is_set(job, EP) || ost_megatron_arg_is_set(job, EXPERT_TP)) {
        return ost_megatron_arg(job, EP, 1) > 1 ||
               ost_megatron_arg(job, EXPERT_TP, 1) != ost_megatron_arg(job, "tensor_model_parallel_size", 1);
    }
    bool found = false;
    for (size_t g = 0; g < shown->count; g++) {
        found |= flag_of(shown->items[g], IS_EXPERT, false);
    }
    return found;
}

static optstate_status require_adam(const ost_megatron_job *job, optstate_error *error) {
    const ost_optimizer *optimizer = job->optimizer;
    bool is_plain = ost_kind_is_adam(optimizer->kind) && !ost_optimizer_has_state(optimizer, "max_exp_avg_sq") &&
                    (optimizer->is_certain || ost_kind_knows_fields(optimizer->kind, optimizer));
    bool decays = false;
    for (size_t g = 0; g < optimizer->group_count; g++) {
        is_plain = is_plain && !flag_of(optimizer->groups[g].fields, "maximize", false);
        decays |= ost_value_number_or(ost_map_get(optimizer->groups[g].fields, "weight_decay"), 0) != 0;
    }
    if (!is_plain) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "Megatron takes another trainer's state only from Adam or AdamW, without amsgrad or maximize, "
                        "and the source's optimizer is not that. For the weights alone, pass --exclude " OST_OPTIMIZER);
    }
    return decays && optimizer->is_certain && ost_kind_is(optimizer->kind, "adam")
               ? ost_state_warn(
                     job->state, error,
                     "the source ran Adam, which adds weight decay to the gradient. Megatron goes on as AdamW")
               : OPTSTATE_OK;
}

/* The value that all of the source's groups have, or NULL if none has the field. */
static optstate_status shared_field(const ost_megatron_job *job, const char *field, ost_value **value,
                                    optstate_error *error) {
    *value = NULL;
    for (size_t g = 0; g < job->optimizer->group_count; g++) {
        ost_value *own = ost_map_get(job->optimizer->groups[g].fields, field);
        if (own && *value && !ost_value_equal(own, *value)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "Megatron's groups are not the source's, which differ in their %s. Choose one with --set "
                            "'" OST_OPTIMIZER "/param_groups/*/%s=VALUE'",
                            field, field);
        }
        *value = own ? own : *value;
    }
    return OPTSTATE_OK;
}

static optstate_status take_hyperparameters(const ost_megatron_job *job, ost_value *group, optstate_error *error) {
    static const char *const fields[][2] = {{"betas", "betas"},
                                            {"eps", "eps"},
                                            {"bias_correction", "bias_correction"},
                                            {"correct_bias", "bias_correction"}};
    for (size_t i = 0; i < OST_COUNT_OF(fields); i++) {
        ost_value *value;
        OST_TRY(shared_field(job, fields[i][0], &value, error));
        OST_NEED(!value || ost_map_set(job->arena, group, fields[i][1], value), error);
    }
    for (const char *const *field = OST_WORDS("betas", "eps"); *field; field++) {
        if (!ost_map_get(group, *field)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "Megatron takes the optimizer's %s from the checkpoint, and the source does not record it. "
                            "Pass --like with a checkpoint of the new run, or --set '" OST_OPTIMIZER
                            "/param_groups/*/%s=VALUE'",
                            *field, *field);
        }
    }
    return OPTSTATE_OK;
}

static ost_value *stock_group(const ost_megatron_job *job, double wd_mult) {
    ost_arena *arena = job->arena;
    ost_value *group = ost_value_new(arena, OPTSTATE_MAP);
    const bool is_made = ost_map_set(arena, group, "wd_mult", ost_value_float(arena, wd_mult)) &&
                         ost_map_set(arena, group, "lr_mult", ost_value_float(arena, 1)) &&
                         ost_map_set(arena, group, "is_decoupled_lr", ost_value_bool(arena, false)) &&
                         ost_map_set(arena, group, "default_config", ost_value_bool(arena, true));
    return is_made ? group : NULL;
}

static bool is_decayed(const ost_parameter *parameter) {
    return parameter->weight && parameter->weight->ndim - ost_megatron_stacked_axes(parameter->name) > 1 &&
           !ost_ends_with(parameter->name, ".bias");
}

static double decay_of(const ost_group *group) {
    return ost_value_number_or(ost_map_get(group->fields, "weight_decay"), NAN);
}

static optstate_status warn_of_decay(const ost_megatron_job *job, double decay, optstate_error *error) {
    ost_name_list changed = {0};
    for (size_t i = 0; i < job->optimizer->count; i++) {
        const ost_parameter *parameter = &job->optimizer->parameters[i];
        const double own = decay_of(parameter->group);
        if (!isnan(own) && own != (is_decayed(parameter) ? decay : 0)) {
            ost_name_list_add(&changed, parameter->name);
        }
    }
    return changed.count ? ost_state_warn(job->state, error,
                                          "Megatron decays matrices by %g, and norms and biases not at all. That is a "
                                          "change for %s",
                                          decay, ost_name_list_text(&changed))
                         : OPTSTATE_OK;
}

/* Those of --like, or else the stock two, with the source's hyperparameters. */
static optstate_status make_foreign_groups(const ost_megatron_job *job, ost_value **groups, optstate_error *error) {
    ost_arena *arena = job->arena;
    const ost_value *like = are_megatrons(job->like.groups) ? job->like.groups : NULL;
    OST_TRY(require_adam(job, error));
    double decay = 0;
    for (size_t g = 0; g < job->optimizer->group_count; g++) {
        decay = fmax(decay, decay_of(&job->optimizer->groups[g]));
    }
    decay = ost_value_number_or(ost_map_get(job->scheduler, "end_wd"), decay);
    ost_value *rate = ost_map_get(job->optimizer->groups[0].fields, "lr");
    rate = ost_value_is(rate, OPTSTATE_FLOAT) ? rate : ost_map_get(job->scheduler, "max_lr");
    OST_NEED(*groups = ost_value_new(arena, OPTSTATE_LIST), error);
    for (size_t g = 0; g < (like ? like->count : 2); g++) {
        ost_value *group = like ? ost_map_copy_without(arena, like->items[g], "params") : stock_group(job, g == 0);
        const double wd_mult = ost_value_number_or(ost_map_get(group, "wd_mult"), 1);
        OST_NEED(ost_map_set(arena, group, "lr", rate) &&
                     ost_map_set(arena, group, "weight_decay", ost_value_float(arena, decay * wd_mult)) &&
                     ost_list_append(arena, *groups, group),
                 error);
        OST_TRY(take_hyperparameters(job, group, error));
    }
    return warn_of_decay(job, decay, error);
}

/* From 0.19 on, a group is found by the run's highest and lowest rates too. */
static bool take_rates(const ost_megatron_job *job, ost_value *group, bool is_foreign) {
    static const char *const names[][2] = {{"max_lr", OST_MEGATRON_SCHEDULER "/max_lr"},
                                           {"min_lr", OST_MEGATRON_SCHEDULER "/min_lr"}};
    const bool follows = flag_of(group, "default_config", true) && !flag_of(group, "is_decoupled_lr", false);
    for (size_t i = 0; follows && i < OST_COUNT_OF(names); i++) {
        const double rate = ost_value_number_or(ost_map_get(job->scheduler, names[i][0]), 0);
        if ((is_foreign || ost_is_set(job->state, names[i][1])) &&
            !ost_map_set(job->arena, group, names[i][0], ost_value_float(job->arena, rate))) {
            return false;
        }
    }
    return true;
}

/* Transformer Engine's Adam needs `bias_correction`, and an integer for the step. */
static optstate_status add_group(const ost_megatron_job *job, const ost_value *from, bool is_foreign, bool of_experts,
                                 ost_value *list, optstate_error *error) {
    ost_arena *arena = job->arena;
    ost_value *group = ost_map_copy_without(arena, from, "params");
    OST_NEED(group && take_rates(job, group, is_foreign), error);
    for (size_t g = 0; g < list->count; g++) {
        if (has_same_identity(list->items[g], group)) {
            return OPTSTATE_OK;
        }
    }
    OST_NEED(ost_map_set(arena, group, IS_EXPERT, ost_value_bool(arena, of_experts)) &&
                 (job->step < 0 || ost_map_set(arena, group, "step", ost_value_int(arena, job->step))) &&
                 (!ost_kind_is_adam(job->optimizer->kind) || ost_map_get(group, "bias_correction") ||
                  ost_map_set(arena, group, "bias_correction", ost_value_bool(arena, true))) &&
                 ost_list_append(arena, list, group),
             error);
    return OPTSTATE_OK;
}

static bool holds_experts(const ost_value *group) {
    const ost_value *members = ost_map_get(group, "params");
    bool found = flag_of(group, IS_EXPERT, false) || (!members && flag_of(group, "default_config", true) &&
                                                      ost_value_number_or(ost_map_get(group, "wd_mult"), 0) == 1);
    for (size_t i = 0; !found && i < ost_value_count(members); i++) {
        found = is_expert(ost_value_as_string(members->items[i]));
    }
    return found;
}

/* NULL unless the new run scales its loss. The trackers of a new scaler count from the start. */
static optstate_status make_scaler(const ost_megatron_job *job, ost_value **scaler, optstate_error *error) {
    ost_arena *arena = job->arena;
    const ost_value *scale = ost_tree_find(job->state->root, OST_TRAINER "/loss_scale");
    const float number = (float)ost_value_number_or(scale, 0);
    *scaler = ost_map_get(job->source.common, OST_MEGATRON_GRAD_SCALER);
    if (!ost_megatron_arg(job, "fp16", false) || !(number > 1) || (*scaler && !ost_map_get(*scaler, "scale"))) {
        return OPTSTATE_OK;
    }
    ost_tensor *tensor;
    OST_TRY(ost_tensor_literal(arena, OPTSTATE_F32, 1, &(int64_t){1}, &number, &tensor, error));
    const bool is_new = !*scaler;
    *scaler = ost_map_copy_without(arena, *scaler, NULL);
    OST_NEED(ost_map_set(arena, *scaler, "scale", ost_value_tensor(arena, tensor)) &&
                 (!is_new || (ost_map_set(arena, *scaler, "growth_tracker", ost_value_int(arena, 0)) &&
                              ost_map_set(arena, *scaler, "hysteresis_tracker",
                                          ost_value_int(arena, ost_megatron_arg(job, "hysteresis", 2))))),
             error);
    return OPTSTATE_OK;
}

/* What one optimizer's state_dict() has beside its tensors. Without the distributed optimizer, torch's Adam, whose
 * groups have `amsgrad`, takes its step from `common_step`. */
static optstate_status make_values(const ost_megatron_job *job, ost_value *groups, ost_value **values,
                                   optstate_error *error) {
    ost_arena *arena = job->arena;
    ost_value *inner = ost_value_new(arena, OPTSTATE_MAP), *scaler;
    OST_NEED(ost_map_set(arena, inner, "param_groups", groups), error);
    if (!ost_megatron_arg(job, "use_distributed_optimizer", true) &&
        ost_map_get(ost_value_item(groups, 0), "amsgrad")) {
        OST_NEED(ost_map_set(arena, ost_map_branch(arena, inner, "state"), "common_step",
                             ost_value_scalar_tensor(arena, (float)job->step)),
                 error);
    }
    *values = inner;
    if (ost_megatron_has_no_masters(job)) {
        return OPTSTATE_OK;
    }
    OST_TRY(make_scaler(job, &scaler, error));
    *values = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, *values, "optimizer", inner) &&
                 ost_map_set(arena, *values, "param_state_sharding_type",
                             ost_value_string(arena, ost_megatron_form_of(job))) &&
                 (!scaler || ost_map_set(arena, *values, "grad_scaler", scaler)),
             error);
    return OPTSTATE_OK;
}

static optstate_status advise_on_experts(const ost_megatron_job *job, bool is_separate, optstate_error *error) {
    if (job->like.args || ost_megatron_arg_is_set(job, EP)) {
        return OPTSTATE_OK;
    }
    return ost_state_warn(
        job->state, error,
        "the result is for a run %s expert parallelism. For one %s, pass --set " OST_MEGATRON_ARGS "/" EP "=%s",
        is_separate ? "with" : "without", is_separate ? "without" : "with it", is_separate ? "1" : "N");
}

optstate_status ost_megatron_make_groups(ost_megatron_job *job, optstate_error *error) {
    ost_arena *arena = job->arena;
    const bool is_foreign = !job->was_megatron || !are_megatrons(job->optimizer->group_list);
    ost_value *groups = job->optimizer->group_list;
    OST_TRY(is_foreign ? make_foreign_groups(job, &groups, error) : OPTSTATE_OK);
    if (groups->count > MOST_GROUPS) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "the optimizer has more than %d groups", MOST_GROUPS);
    }
    bool has_experts = false;
    for (size_t i = 0; i < job->optimizer->count; i++) {
        has_experts |= is_expert(job->optimizer->parameters[i].name);
    }
    const ost_value *shown = are_megatrons(job->like.groups) ? job->like.groups
                             : is_foreign || job->like.args  ? NULL
                                                             : groups;
    const bool is_separate = has_experts && separates_experts(job, shown);
    OST_TRY(has_experts ? advise_on_experts(job, is_separate, error) : OPTSTATE_OK);

    ost_value *lists[2] = {ost_value_new(arena, OPTSTATE_LIST), ost_value_new(arena, OPTSTATE_LIST)};
    OST_NEED(lists[0] && lists[1], error);
    for (size_t g = 0; g < groups->count; g++) {
        const ost_value *group = groups->items[g];
        const bool has_dense = !is_separate || !flag_of(group, IS_EXPERT, false);
        OST_TRY(has_dense ? add_group(job, group, is_foreign, false, lists[0], error) : OPTSTATE_OK);
        OST_TRY(is_separate && holds_experts(group) ? add_group(job, group, is_foreign, true, lists[1], error)
                                                    : OPTSTATE_OK);
    }
    if (!is_separate) {
        return make_values(job, lists[0], &job->optimizer_values, error);
    }
    OST_NEED(job->optimizer_values = ost_value_new(arena, OPTSTATE_MAP), error);
    for (size_t i = 0; i < OST_COUNT_OF(lists); i++) {
        ost_value *values;
        OST_TRY(make_values(job, lists[i], &values, error));
        OST_NEED(ost_map_put(arena, job->optimizer_values, ost_value_int(arena, (int64_t)i), values), error);
    }
    return OPTSTATE_OK;
}

/* Optimizers load by position, so the files must have the new run's groups. The Trainer makes two, the first with
 * weight decay. DeepSpeed drops an empty one, and makes a single group itself where its config names an optimizer. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "formats/trainer/write/writer.h"
#include "training/attributes.h"
#include "training/edit/tree.h"
#include "training/roles.h"
#include "training/wrappers.h"

/* The fields of a group that say who is in it, and not how they are updated. */
static const char *const NO_SETTINGS[] = {"params", "param_names", "name", "is_expert_parallel", NULL};

typedef struct grouping {
    ost_trainer_weights *groups;
    size_t count;
} grouping;

typedef struct sorter {
    ost_trainer_job *job;
    const ost_optimizer *optimizer;
    const ost_value *model;
    ost_trainer_weights weights; /* the optimizer's, in the order of the model's branch */
    grouping own;                /* as the source has them */
} sorter;

static bool is_frozen(const ost_parameter *parameter) {
    return !ost_value_count(parameter->states) && ost_role_of(parameter->weight) == OST_ROLE_FROZEN;
}

static int compare_by_optimizer(const void *a, const void *b) {
    const ost_parameter *one = ((const ost_trainer_weight *)a)->parameter,
                        *other = ((const ost_trainer_weight *)b)->parameter;
    return (one > other) - (one < other);
}

static optstate_status list_weights(sorter *at, const ost_training *training, const ost_model *model,
                                    optstate_error *error) {
    ost_arena *arena = at->job->arena;
    const ost_optimizer *optimizer = at->optimizer;
    const size_t depth = ost_model_wrapper_depth(model);
    ost_trainer_weight *own = OST_NEW(arena, ost_trainer_weight, optimizer->count);
    at->weights.items = OST_NEW(arena, ost_trainer_weight, optimizer->count);
    at->own = (grouping){OST_NEW(arena, ost_trainer_weights, optimizer->group_count), optimizer->group_count};
    OST_NEED(own && at->weights.items && at->own.groups, error);
    for (size_t i = 0; i < at->model->count; i++) {
        ost_tensor *tensor = ost_value_as_tensor(at->model->items[i]);
        ost_parameter *parameter = ost_parameter_of(training, tensor);
        const size_t row = parameter && parameter->group->optimizer == optimizer
                               ? (size_t)(parameter - optimizer->parameters)
                               : SIZE_MAX;
        if (row != SIZE_MAX && !own[row].parameter && at->model->keys[i]->kind == OPTSTATE_STRING) {
            const ost_value *name = ost_plain_name(arena, at->model->keys[i], depth);
            OST_NEED(name, error);
            own[row] = (ost_trainer_weight){name->text, at->model->keys[i], tensor, parameter};
            at->weights.items[at->weights.count] = own[row];
            at->weights.count += !is_frozen(parameter);
        }
    }
    for (size_t g = 0; g < optimizer->group_count; g++) {
        const ost_group *group = &optimizer->groups[g];
        at->own.groups[g] = (ost_trainer_weights){own + (group->parameters - optimizer->parameters), group->count};
    }
    for (size_t i = 0; i < optimizer->count; i++) {
        if (!own[i].parameter) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the optimizer holds %s, but model/ has no such tensor of its own. The Trainer loads a "
                            "group by position, so none of it can be left out",
                            optimizer->parameters[i].name ? optimizer->parameters[i].name : "a parameter");
        }
    }
    return OPTSTATE_OK;
}

/* `group` comes in the order of the model's branch. */
static optstate_status put_in_order(const sorter *at, ost_trainer_weights group, optstate_error *error) {
    ost_trainer_job *job = at->job;
    const char *order;
    bool is_proved;
    OST_TRY(ost_trainer_is_model_order(at->weights, &is_proved, error));
    if (is_proved && (job->was_deepspeed || job->state->keeps_model_order)) {
        return OPTSTATE_OK;
    }
    bool is_known;
    OST_TRY(ost_trainer_find_order(job->state, job->options->assets_folder, &job->adapter, &order, error));
    OST_TRY(ost_trainer_sort(group, order, NULL, &is_known, error));
    if (is_known || is_proved) {
        return OPTSTATE_OK;
    }
    qsort(group.items, group.count, sizeof *group.items, compare_by_optimizer);
    if (group.items[0].parameter->group != group.items[group.count - 1].parameter->group) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the new run has %s and %s in one group, in the model's order, which the source does not keep. "
                        "Give --assets a folder with the model's config.json, or build the new run's optimizer with "
                        "the source's groups%s",
                        group.items[0].name, group.items[group.count - 1].name,
                        job->is_plain ? " and give --like a checkpoint of it" : ", without one in DeepSpeed's config");
    }
    return job->was_deepspeed || job->was_trainer
               ? OPTSTATE_OK
               : ost_state_warn(job->state, error,
                                "the source does not keep the model's order, so the optimizer's stands in for it. If "
                                "that got its parameters in another order, give --assets the model's config.json");
}

static optstate_status split(const sorter *at, ost_layer_norms norms, grouping *made, optstate_error *error) {
    *made = (grouping){OST_NEW(at->job->arena, ost_trainer_weights, 2), 2};
    OST_NEED(made->groups, error);
    OST_TRY(ost_trainer_split(at->job->arena, at->model, at->weights, norms, made->groups, error));
    OST_TRY(put_in_order(at, made->groups[0], error));
    return put_in_order(at, made->groups[1], error);
}

static bool is_alike(const ost_value *a, const ost_value *b, const char **field) {
    for (size_t i = 0; a != b && i < ost_value_count(a); i++) {
        *field = ost_value_as_string(a->keys[i]);
        const ost_value *own = a->items[i], *other = ost_map_find(b, a->keys[i]);
        if (*field && !ost_is_among(*field, NO_SETTINGS) &&
            !(other &&
              (ost_value_equal(own, other) || ost_value_number_or(own, NAN) == ost_value_number_or(other, NAN)))) {
            return false;
        }
    }
    return true;
}

static optstate_status make_group(const sorter *at, ost_trainer_weights members, const ost_group *from,
                                  ost_value **group, optstate_error *error) {
    ost_arena *arena = at->job->arena;
    ost_value *keys = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED((*group = ost_map_copy_without(arena, from->fields, "param_names")) &&
                 ost_map_set(arena, *group, "params", keys),
             error);
    for (size_t i = 0; i < members.count; i++) {
        const char *field;
        if (!is_alike(members.items[i].parameter->group->fields, from->fields, &field)) {
            return OST_FAIL(
                error, OPTSTATE_BAD_ARGUMENT,
                "the new run has %s and %s in one group, but they differ in their %s. Choose one with --set "
                "'optimizer/param_groups/*/%s=VALUE', or %s",
                members.items[0].name, members.items[i].name, field, field,
                at->job->is_plain ? "build its optimizer with the source's groups and give --like a checkpoint of it"
                                  : "leave the optimizer out of DeepSpeed's config");
        }
        OST_NEED(ost_list_append(arena, keys, members.items[i].parameter->key), error);
    }
    return OPTSTATE_OK;
}

static optstate_status store(const sorter *at, grouping made, optstate_error *error) {
    ost_trainer_job *job = at->job;
    const ost_optimizer *optimizer = at->optimizer;
    ost_value *list = ost_value_new(job->arena, OPTSTATE_LIST);
    size_t *from = OST_NEW(job->arena, size_t, made.count);
    OST_NEED(list && from, error);
    for (size_t g = 0; g < made.count; g++) {
        const ost_trainer_weights members = made.groups[g];
        if (!members.count && !job->is_plain) {
            continue;
        }
        const ost_group *source =
            members.count ? members.items[0].parameter->group : &optimizer->groups[g < optimizer->group_count ? g : 0];
        ost_value *group;
        OST_TRY(make_group(at, members, source, &group, error));
        from[list->count] = (size_t)(source - optimizer->groups);
        OST_NEED((members.count || g != 1 ||
                  ost_map_set(job->arena, group, "weight_decay", ost_value_float(job->arena, 0))) &&
                     ost_list_append(job->arena, list, group),
                 error);
    }
    ost_value *branch = ost_map_copy_without(job->arena, optimizer->branch, NULL);
    OST_NEED(ost_map_set(job->arena, branch, "param_groups", list), error);
    OST_TRY(ost_branch_replace(job->state, OST_OPTIMIZER, branch, error));
    return ost_trainer_regroup_schedule(job, optimizer->group_count, from, list->count, error);
}

static bool fits(grouping made, const ost_optimizer *like) {
    bool fits = made.count == like->group_count;
    for (size_t g = 0; fits && g < made.count; g++) {
        fits = made.groups[g].count == like->groups[g].count;
        for (size_t i = 0; fits && i < made.groups[g].count; i++) {
            fits = ost_parameter_fits(&like->groups[g].parameters[i], made.groups[g].items[i].tensor);
        }
    }
    return fits;
}

static optstate_status group_like(const sorter *at, const ost_optimizer *like, bool is_trainers,
                                  optstate_error *error) {
    if (fits(at->own, like) && (is_trainers || like->group_count != 2)) {
        return OPTSTATE_OK;
    }
    for (int norms = 0; like->group_count == 2 && norms < OST_NORMS_GUESSES; norms++) {
        grouping made;
        OST_TRY(split(at, norms, &made, error));
        if (fits(made, like)) {
            return store(at, made, error);
        }
    }
    return fits(at->own, like)
               ? OPTSTATE_OK
               : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "neither the source's groups nor the Trainer's usual two have the shapes of those in --like "
                          "%s. Give a checkpoint of a plain Trainer that trains the same parameters",
                          at->job->options->like->path ? at->job->options->like->path : "");
}

static optstate_status warn_of_norms(const sorter *at, grouping made, optstate_error *error) {
    ost_trainer_job *job = at->job;
    const char *order;
    ost_trainer_weights none[2], all[2];
    OST_TRY(ost_trainer_find_order(job->state, job->options->assets_folder, &job->adapter, &order, error));
    OST_TRY(ost_trainer_split(job->arena, at->model, at->weights, OST_NORMS_NONE, none, error));
    OST_TRY(ost_trainer_split(job->arena, at->model, at->weights, OST_NORMS_ALL, all, error));
    return order || none[1].count == all[1].count
               ? OPTSTATE_OK
               : ost_state_warn(job->state, error,
                                "the Trainer groups LayerNorm's weights apart, and names do not show which they are: "
                                "the groups have %zu and %zu parameters. If it reports other sizes, give --like one of "
                                "its checkpoints",
                                made.groups[0].count, made.groups[1].count);
}

static optstate_status group_for_trainer(const sorter *at, optstate_error *error) {
    ost_trainer_job *job = at->job;
    const bool is_trainers = job->was_trainer && !job->saved.optimizer.is_named;
    if (job->options->like) {
        ost_training *training;
        ost_optimizer *like;
        OST_TRY(ost_training_of(job->options->like, &training, error));
        OST_TRY(ost_training_choose_optimizer(training, &like, error));
        if (like) {
            return group_like(at, like, is_trainers, error);
        }
    }
    /* What a Trainer made, it makes again; only DeepSpeed may have dropped an empty group. */
    if (is_trainers && (!job->was_deepspeed || at->own.count > 1)) {
        return OPTSTATE_OK;
    }
    grouping made;
    OST_TRY(split(at, OST_NORMS_WITH_BIAS, &made, error));
    if (is_trainers && made.groups[0].count && made.groups[1].count) {
        return OPTSTATE_OK;
    }
    OST_TRY(warn_of_norms(at, made, error));
    return store(at, made, error);
}

static optstate_status group_for_deepspeed(const sorter *at, optstate_error *error) {
    const ost_trainer_job *job = at->job;
    size_t filled = 0;
    for (size_t g = 0; g < at->own.count; g++) {
        filled += at->own.groups[g].count > 0;
    }
    if (job->given && job->given->optimizer.is_named && filled > 1) {
        ost_trainer_weights all = at->weights;
        OST_TRY(put_in_order(at, all, error));
        return store(at, (grouping){&all, 1}, error);
    }
    if (job->given && !job->given->optimizer.is_named && job->saved.optimizer.is_named) {
        grouping made;
        OST_TRY(split(at, OST_NORMS_WITH_BIAS, &made, error));
        return store(at, made, error);
    }
    return filled < at->own.count && !job->was_deepspeed ? store(at, at->own, error) : OPTSTATE_OK;
}

optstate_status ost_trainer_regroup(ost_trainer_job *job, optstate_error *error) {
    if (!job->is_plain && job->was_deepspeed && !job->given) {
        return OPTSTATE_OK;
    }
    ost_training *training;
    OST_TRY(ost_training_of(job->state, &training, error));
    sorter at = {job, ost_optimizer_named(training, OST_OPTIMIZER)};
    const ost_model *model = ost_model_named(training, OST_MODEL);
    if (!model || !at.optimizer || !at.optimizer->count) {
        return OPTSTATE_OK;
    }
    at.model = model->branch;
    OST_TRY(list_weights(&at, training, model, error));
    return job->is_plain ? group_for_trainer(&at, error) : group_for_deepspeed(&at, error);
}

/* The optimizer's groups as ZeRO holds them: trainable parameters only, with one set of states and one step count. */
#include <math.h>
#include <string.h>

#include "base/name_list.h"
#include "base/text.h"
#include "base/words.h"
#include "formats/deepspeed/write/writer.h"
#include "state/transfer.h"
#include "state/view.h"

typedef struct group_sorter {
    ost_ds_writer *writer;
    bool has_state; /* some parameter has, so one that has none was not being trained */
    ost_name_list undecided;
    ost_name_list never_stepped;
} group_sorter;

/* What the source has for each member, beside the member. */
typedef struct source_group {
    ost_ds_out_group *group;
    const ost_value **states;
    size_t number;
} source_group;

static bool is_trained(group_sorter *sorter, const ost_parameter *entry) {
    if (entry->weight->elems == 0) {
        return false;
    }
    if (ost_value_count(entry->states) > 0) {
        return true;
    }
    /* A bare optimizer holds frozen parameters too, and starts a missing state by itself. */
    if (ost_ds_target_is_bare(&sorter->writer->target)) {
        return false;
    }
    const ost_role role = ost_role_of(entry->weight);
    const bool trained = role == OST_ROLE_UNKNOWN ? !sorter->has_state : role == OST_ROLE_PARAMETER;
    if (sorter->has_state && (trained || role == OST_ROLE_UNKNOWN)) {
        ost_name_list_add(trained ? &sorter->never_stepped : &sorter->undecided, entry->name);
    }
    return trained;
}

static OST_FALLIBLE collect_members(group_sorter *sorter, const ost_group *from, source_group *source,
                                    optstate_error *error) {
    ost_ds_writer *writer = sorter->writer;
    ost_ds_out_group *group = source->group;
    group->members = OST_NEW(writer->arena, ost_ds_weight *, from->count);
    source->states = OST_NEW(writer->arena, const ost_value *, from->count);
    OST_NEED(group->members && source->states, error);
    for (size_t i = 0; i < from->count; i++) {
        const ost_parameter *entry = &from->parameters[i];
        ost_ds_weight *weight = ost_ds_weight_named(writer, entry->key);
        if (!weight || !entry->weight) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "optimizer group %zu holds %s, but model/ has no such tensor. DeepSpeed loads a group by "
                            "position, so none of it can be left out",
                            source->number, entry->name ? entry->name : "a parameter");
        }
        weight = weight->first;
        if (weight->group) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is tied to %s, and the optimizer holds both", entry->name,
                            weight->key->text);
        }
        weight->group = group;
        weight->role = is_trained(sorter, entry) ? OST_DS_TRAINED : OST_DS_FROZEN;
        if (weight->role == OST_DS_TRAINED || ost_ds_target_is_bare(&writer->target)) {
            source->states[group->count] = weight->role == OST_DS_TRAINED ? entry->states : NULL;
            group->members[group->count++] = weight;
        }
    }
    return OPTSTATE_OK;
}

/* The member whose states show best which are kept per element: a 0-dim parameter would not tell. */
static size_t typical_member(const source_group *source) {
    size_t typical = 0;
    for (size_t i = 1; i < source->group->count; i++) {
        const size_t best = ost_value_count(source->states[typical]), count = ost_value_count(source->states[i]);
        if (count > best || (count == best && source->group->members[typical]->source->ndim == 0)) {
            typical = i;
        }
    }
    return typical;
}

static OST_FALLIBLE fail_missing(const source_group *source, size_t member, const char *key, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "optimizer/state/%s has no %s, but others in group %zu do, and DeepSpeed keeps one for the group. "
                    "--exclude 'optimizer/*' writes the weights alone",
                    source->group->members[member]->key->text, key, source->number);
}

/* PyTorch's optimizers turn an integer count into a tensor on loading, and DeepSpeed's own take no tensor. */
static ost_value *step_value(ost_arena *arena, double step) {
    const bool is_count = step == floor(step) && fabs(step) < 9e18;
    return is_count ? ost_value_int(arena, (int64_t)step) : ost_value_float(arena, step);
}

static OST_FALLIBLE take_scalar(ost_arena *arena, const source_group *source, size_t typical, const char *key,
                                optstate_error *error) {
    ost_value *value = ost_map_get(source->states[typical], key);
    const bool is_step = strcmp(key, "step") == 0, is_number = is_step || ost_value_is(value, OPTSTATE_TENSOR);
    double number = 0;
    if (is_number) {
        OST_TRY(ost_value_read_number(arena, value, &number, error));
    }
    for (size_t i = 0; i < source->group->count; i++) {
        const ost_value *other = ost_map_get(source->states[i], key);
        double other_number = 0;
        if (ost_value_count(source->states[i]) == 0) {
            continue;
        }
        if (!other) {
            return fail_missing(source, i, key, error);
        }
        if (is_number) {
            OST_TRY(ost_value_read_number(arena, other, &other_number, error));
        }
        if (is_number ? other_number != number : !ost_value_equal(value, other)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "%s and %s differ in their %s, and DeepSpeed keeps one for all of group %zu. Choose it "
                            "with --set 'optimizer/state/*/%s=VALUE'",
                            source->group->members[typical]->key->text, source->group->members[i]->key->text, key,
                            source->number, key);
        }
    }
    OST_NEED(ost_map_set(arena, source->group->scalars, key, is_step ? step_value(arena, number) : value), error);
    return OPTSTATE_OK;
}

/* What stands in for a state that a member lacks: its weight for a master, and for a parameter that was never stepped
 * the zeros that its optimizer would start from. */
static OST_FALLIBLE stand_in(ost_arena *arena, const source_group *source, size_t member, const char *key,
                             ost_tensor **tensor, optstate_error *error) {
    const ost_tensor *weight = source->group->members[member]->source;
    if (strcmp(key, "master") == 0) {
        return ost_view_cast(arena, weight, OPTSTATE_F32, tensor, error);
    }
    if (ost_value_count(source->states[member]) > 0) {
        return fail_missing(source, member, key, error);
    }
    const ost_box box = ost_tensor_box(weight);
    OST_TRY(ost_tensor_create(arena, OPTSTATE_F32, weight->ndim, weight->shape, tensor, error));
    return ost_view_paste_zeros(arena, *tensor, &box, error);
}

/* Gives each trained member its tensor for `key`. `dtype` is theirs if they agree, and fp32 otherwise. */
static OST_FALLIBLE take_tensors(ost_arena *arena, const source_group *source, const char *key, optstate_dtype *dtype,
                                 optstate_error *error) {
    *dtype = OPTSTATE_DTYPE_NONE;
    for (size_t i = 0; i < source->group->count; i++) {
        ost_ds_weight *weight = source->group->members[i];
        if (weight->role != OST_DS_TRAINED) {
            continue;
        }
        const ost_value *stored = ost_map_get(source->states[i], key);
        ost_tensor *tensor = ost_value_as_tensor(stored);
        if (!stored) {
            OST_TRY(stand_in(arena, source, i, key, &tensor, error));
        }
        if (!tensor || !optstate_dtype_is_float(tensor->dtype) ||
            !ost_tensor_has_shape(tensor, weight->source->ndim, weight->source->shape)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "optimizer/state/%s/%s is not a float tensor of its weight's shape, so ZeRO cannot "
                            "partition it. Factored and quantized optimizers have no ZeRO form. --exclude "
                            "'optimizer/*' writes the weights alone",
                            weight->key->text, key);
        }
        *dtype = !*dtype || *dtype == tensor->dtype ? tensor->dtype : OPTSTATE_F32;
        OST_TRY(ost_tensor_seal(arena, tensor, error));
        weight->states = weight->states ? weight->states : ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(ost_map_set(arena, weight->states, key, ost_value_tensor(arena, tensor)), error);
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE take_states(ost_arena *arena, const source_group *source, optstate_error *error) {
    /* Paddle's powers of the betas only restate the step count. */
    static const char *const not_moments[] = {"master", "beta1_pow_acc", "beta2_pow_acc", NULL};
    ost_ds_out_group *group = source->group;
    group->scalars = ost_value_new(arena, OPTSTATE_MAP);
    group->moments = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(group->scalars && group->moments, error);
    if (group->count == 0) {
        return OPTSTATE_OK;
    }
    OST_TRY(take_tensors(arena, source, "master", &group->master_dtype, error));
    const size_t typical = typical_member(source);
    for (size_t i = 0; i < group->count; i++) {
        for (size_t k = 0; k < ost_value_count(source->states[i]); k++) {
            const char *key = ost_value_as_string(optstate_value_key(source->states[i], k));
            if (!key) {
                return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "optimizer/state/%s is not a map of named states",
                                group->members[i]->key->text);
            }
            if (ost_is_among(key, not_moments) || ost_map_get(group->scalars, key) ||
                ost_map_get(group->moments, key)) {
                continue;
            }
            const ost_value *value = ost_map_get(source->states[typical], key);
            const ost_tensor *tensor = ost_value_as_tensor(value);
            optstate_dtype dtype;
            if (!value) {
                return fail_missing(source, typical, key, error);
            }
            if (!tensor || strcmp(key, "step") == 0 ||
                (tensor->ndim == 0 && group->members[typical]->source->ndim > 0)) {
                OST_TRY(take_scalar(arena, source, typical, key, error));
                continue;
            }
            OST_TRY(take_tensors(arena, source, key, &dtype, error));
            OST_NEED(ost_map_set(arena, group->moments, key, ost_value_int(arena, dtype)), error);
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE take_fields(ost_ds_writer *writer, const ost_value *fields, const source_group *source,
                                optstate_error *error) {
    ost_ds_out_group *group = source->group;
    group->fields = fields ? ost_value_copy(writer->arena, fields) : ost_value_new(writer->arena, OPTSTATE_MAP);
    OST_NEED(group->fields, error);
    ost_map_remove(group->fields, "params");
    ost_map_remove(group->fields, "param_names");

    group->ep = 1;
    if (group->count == 0 || group->members[0]->layer_experts == 0) {
        return OPTSTATE_OK;
    }
    const char *name = ost_value_as_string(ost_map_get(fields, "name"));
    if (!name || !ost_match_numbers("ep_size_#", name, &group->ep)) {
        group->ep = writer->state->layout.ep;
    }
    for (size_t i = 0; i < group->count; i++) {
        const ost_ds_weight *member = group->members[i];
        if (group->ep < 1 || member->layer_experts == 0 || member->layer_experts % group->ep != 0) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s does not fit the expert group %zu, whose ep size is %d",
                            member->key->text, source->number, group->ep);
        }
    }
    if (writer->target.dp % group->ep != 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the experts are spread over %d ranks, so --dp must be a multiple of %d, and %d is not",
                        group->ep, group->ep, writer->target.dp);
    }
    return OPTSTATE_OK;
}

/* DeepSpeed drops a group that has no parameters. One whose parameters are all frozen stays, but only stage 3 runs
 * with it. The reader gives such a group of stage 3 without its members. */
static bool keeps_empty_group(const ost_ds_writer *writer, const ost_group *from) {
    return writer->target.stage == 3 && (from->count > 0 || writer->framework);
}

static OST_FALLIBLE check_members(group_sorter *sorter, optstate_error *error) {
    ost_state *state = sorter->writer->state;
    if (sorter->undecided.count > 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "these are in the optimizer but have no state, so they are frozen or were never used: %s. "
                        "ZeRO's buffers leave out only the frozen. Give --plan a file with {\"role\": {\"NAME\": "
                        "\"frozen\"}}, or \"parameter\"",
                        ost_name_list_text(&sorter->undecided));
    }
    if (sorter->never_stepped.count > 0) {
        OST_TRY(ost_state_warn(state, error,
                               "these parameters have no optimizer state, and start from zero moments at their "
                               "group's step: %s",
                               ost_name_list_text(&sorter->never_stepped)));
    }
    if (sorter->writer->optimizer->group_count > 0 && !sorter->writer->optimizer->groups[0].fields) {
        OST_TRY(ost_state_warn(state, error,
                               "the source records no parameter groups, so one is written, in the order of "
                               "optimizer/state. DeepSpeed loads by position: the new optimizer must have that order"));
    }
    return OPTSTATE_OK;
}

optstate_status ost_ds_copy_scalars(ost_arena *arena, const ost_ds_out_group *group, ost_value **state,
                                    optstate_error *error) {
    *state = ost_value_copy(arena, group->scalars);
    OST_NEED(*state, error);
    for (size_t i = 0; i < (*state)->count; i++) {
        ost_tensor *tensor = ost_value_as_tensor((*state)->items[i]);
        if (tensor) {
            OST_TRY(ost_view_cast(arena, tensor, tensor->dtype, &tensor, error));
            (*state)->items[i] = ost_value_tensor(arena, tensor);
            OST_NEED((*state)->items[i], error);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_ds_sort_groups(ost_ds_writer *writer, optstate_error *error) {
    const ost_optimizer *optimizer = writer->optimizer;
    group_sorter sorter = {.writer = writer};
    for (size_t i = 0; i < optimizer->count; i++) {
        sorter.has_state |= ost_value_count(optimizer->parameters[i].states) > 0;
    }
    writer->groups = OST_NEW(writer->arena, ost_ds_out_group, optimizer->group_count);
    OST_NEED(writer->groups, error);
    for (size_t g = 0; g < optimizer->group_count && optimizer->count > 0; g++) {
        source_group source = {.group = &writer->groups[writer->group_count], .number = g};
        OST_TRY(collect_members(&sorter, &optimizer->groups[g], &source, error));
        if (source.group->count == 0 && !keeps_empty_group(writer, &optimizer->groups[g])) {
            OST_TRY(ost_state_warn(writer->state, error,
                                   "optimizer group %zu has nothing to train and is left out, as in DeepSpeed", g));
            continue;
        }
        OST_TRY(take_states(writer->arena, &source, error));
        OST_TRY(take_fields(writer, optimizer->groups[g].fields, &source, error));
        writer->group_count++;
    }
    return check_members(&sorter, error);
}

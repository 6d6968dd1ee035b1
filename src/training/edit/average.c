#include "training/edit/average.h"

#include <math.h>
#include <string.h>

#include "base/name_list.h"
#include "base/words.h"
#include "state/computed.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/edit/tree.h"
#include "training/layout/sizes.h"
#include "training/names.h"
#include "training/record.h"
#include "training/roles.h"

typedef struct source {
    ost_state *state;
    const ost_value *stored; /* its leaves before the masters took the weights' places */
    ost_training *training;
    const ost_model *model; /* NULL where all of its models are averaged */
    ost_value *weights;     /* from a name, without the model's, to the tensor */
} source;

typedef struct averaging {
    const ost_average *options;
    ost_arena *arena;
    source *sources;
    size_t count;
    double *factors;
    double divisor;
    const ost_tensor **inputs;
    ost_value *means; /* from the addresses of the inputs to their mean, which tied weights share */
    ost_value *left_out;
} averaging;

static const char *path_of(const source *from) {
    return from->state->path ? from->state->path : "the state";
}

static optstate_status take_factors(averaging *job, optstate_error *error) {
    for (size_t i = 0; i < job->count; i++) {
        job->divisor += job->factors[i] = job->options->coefficients ? job->options->coefficients[i] : 1;
    }
    if (!isfinite(job->divisor) || job->divisor <= 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "a weighted mean is divided by the sum of --coefficients, which must be above zero, not %g",
                        job->divisor);
    }
    return OPTSTATE_OK;
}

static optstate_status take_masters(const averaging *job, ost_state *state, bool *has_masters, optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    bool has_any = job->options->takes_dropped_masters && ost_count_dropped_masters(state);
    if (!has_any && ost_count_dropped_masters(state)) {
        state->left_out = NULL;
        OST_TRY(ost_state_warn(state, error,
                               "--include or --exclude left out the fp32 masters, so the model's own, rounded weights "
                               "are averaged; add --weights master to take the masters"));
    }
    for (size_t i = 0; i < training->optimizer_count; i++) {
        if (ost_optimizer_has_masters(&training->optimizers[i])) {
            has_any = true;
            OST_TRY(ost_optimizer_need_names(state, training, &training->optimizers[i], "average", error));
        }
    }
    *has_masters |= has_any;
    OST_TRY(has_any ? ost_edit_masters(state, error) : OPTSTATE_OK);
    return state->leaves ? OPTSTATE_OK : ost_state_finish(state, error);
}

/* What follows the model's name, or NULL for a leaf that is not the model's. */
static const char *within(const ost_model *model, const char *name) {
    const size_t length = strlen(model->name);
    if (length) {
        return strncmp(name, model->name, length) == 0 && name[length] == '/' ? name + length + 1 : NULL;
    }
    const char *at = name;
    for (; *at && *at != '/'; at++) {
        at += *at == '\\' && at[1];
    }
    return *at ? NULL : name;
}

static const char *weight_name(const source *from, const char *name) {
    for (size_t i = 0; !from->model && i < from->training->model_count; i++) {
        if (within(&from->training->models[i], name)) {
            return name;
        }
    }
    return from->model ? within(from->model, name) : NULL;
}

/* Where none of several models has the usual name, as with a generator and a discriminator, all are taken. */
static optstate_status list_weights(const averaging *job, source *from, optstate_error *error) {
    ost_model *model = NULL;
    OST_TRY(ost_training_of(from->state, &from->training, error));
    const optstate_status status = ost_training_choose_model(from->training, &model, error);
    OST_TRY(ost_holds_tensor(ost_map_get(from->state->root, OST_MODEL)) ? status : OPTSTATE_OK);
    from->model = model;
    OST_NEED(from->weights = ost_value_new(job->arena, OPTSTATE_MAP), error);
    const ost_value *leaves = from->state->leaves;
    for (size_t i = 0; i < leaves->count; i++) {
        const char *name = ost_value_as_tensor(leaves->items[i]) ? weight_name(from, leaves->keys[i]->text) : NULL;
        if (name && ost_attribute(leaves->items[i]->tensor, OST_ATTR_TABLE)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "%s: %s is a key-value table's, whose rows differ from save to save; leave the table out "
                            "with --exclude",
                            path_of(from), leaves->keys[i]->text);
        }
        OST_NEED(!name || ost_map_set(job->arena, from->weights, name, leaves->items[i]), error);
    }
    return from->weights->count ? OPTSTATE_OK
                                : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                                           "%s has no weights to average: no branch of it is a state dict. `optstate "
                                           "inspect` shows its names, and --model KEY takes a branch as the model",
                                           path_of(from));
}

static optstate_status require_names(const source *holder, const source *other, optstate_error *error) {
    ost_name_list absent = {0};
    for (size_t i = 0; i < holder->weights->count; i++) {
        if (!ost_map_find(other->weights, holder->weights->keys[i])) {
            ost_name_list_add(&absent, holder->weights->keys[i]->text);
        }
    }
    return absent.count == 0 ? OPTSTATE_OK
                             : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                                        "%s has weights that %s lacks: %s. Average checkpoints of one model, or leave "
                                        "these out with --exclude",
                                        path_of(holder), path_of(other), ost_name_list_text(&absent));
}

static bool is_averaged(optstate_dtype dtype) {
    return optstate_dtype_is_float(dtype) && optstate_dtype_bytes(dtype) > 1;
}

/* Quantized weights, and the parts of a sparse tensor, mean nothing beside another save's scales or values. */
static bool is_plain_buffer(const char *name, const ost_tensor *tensor) {
    const ost_role role = ost_role_of(tensor);
    return tensor->dtype >= OPTSTATE_I8 && tensor->dtype <= OPTSTATE_BOOL && !strstr(name, "/args/") &&
           !strstr(name, "/state/") && (role == OST_ROLE_BUFFER || role == OST_ROLE_UNKNOWN) &&
           !ost_ends_with_any(name, OST_WORDS("weight", "qzeros", "g_idx", "_packed", "_blocks", "_scales", "absmax"));
}

/* Fills `inputs`. A weight that is tied alike in every source is read under its first name. */
static optstate_status find_inputs(const averaging *job, const char *name, bool *is_tied, optstate_error *error) {
    const source *last = &job->sources[job->count - 1];
    const ost_tensor *own = ost_map_get(last->weights, name)->tensor;
    const char *tie = ost_value_as_string(ost_attribute(own, OST_ATTR_ALIAS_OF));
    const char *first = tie ? weight_name(last, tie) : NULL;
    *is_tied = first && ost_map_get(last->weights, first);
    for (size_t i = 0; i < job->count; i++) {
        const source *from = &job->sources[i];
        const ost_tensor *input = job->inputs[i] = ost_map_get(from->weights, name)->tensor;
        if (!ost_tensor_has_shape(input, own->ndim, own->shape) ||
            (input->dtype != own->dtype && !(is_averaged(input->dtype) && is_averaged(own->dtype)))) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "%s is %s %s in %s, and %s %s in %s. Average checkpoints of one model, or leave it out "
                            "with --exclude",
                            name, optstate_dtype_name(input->dtype), ost_shape_format(input->ndim, input->shape).text,
                            path_of(from), optstate_dtype_name(own->dtype),
                            ost_shape_format(own->ndim, own->shape).text, path_of(last));
        }
        tie = ost_value_as_string(ost_attribute(input, OST_ATTR_ALIAS_OF));
        tie = tie ? weight_name(from, tie) : NULL;
        *is_tied = *is_tied && tie && strcmp(tie, first) == 0;
    }
    for (size_t i = 0; *is_tied && i < job->count; i++) {
        job->inputs[i] = ost_map_get(job->sources[i].weights, first)->tensor;
    }
    return OPTSTATE_OK;
}

static optstate_status compute(const averaging *job, const char *name, const ost_tensor *own, ost_tensor **result,
                               optstate_error *error) {
    if (!is_averaged(own->dtype)) {
        const char *refusal = ost_arena_printf(job->arena,
                                               "%s differs between the sources, and is %s, as quantized weights are, "
                                               "so it has no mean; leave it out with --exclude",
                                               name, optstate_dtype_torch_name(own->dtype));
        return ost_computed_common(job->arena, job->inputs, job->count, refusal, result, error);
    }
    const ost_tensor *stored = ost_value_as_tensor(ost_map_get(job->sources[job->count - 1].stored, name));
    const optstate_dtype dtype = job->options->dtype                           ? job->options->dtype
                                 : stored && !job->options->keeps_master_dtype ? stored->dtype
                                                                               : own->dtype;
    return ost_computed_mean(job->arena, job->inputs, job->factors, job->count, job->divisor, dtype, result, error);
}

static optstate_status average_leaf(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    const averaging *job = context;
    const char *relative = weight_name(&job->sources[job->count - 1], name);
    const ost_tensor *own = ost_value_as_tensor(*leaf);
    if (!relative) {
        OST_NEED(
            !own || ost_map_branch(job->arena, job->left_out, ost_arena_copy(job->arena, name, strcspn(name, "/"))),
            error);
        *leaf = NULL;
        return OPTSTATE_OK;
    }
    bool is_tied = false;
    OST_TRY(own ? find_inputs(job, relative, &is_tied, error) : OPTSTATE_OK);
    if (!own || is_plain_buffer(relative, own)) {
        return OPTSTATE_OK;
    }
    ost_value *key =
        ost_value_bytes(job->arena, OPTSTATE_BYTES, (const void *)job->inputs, job->count * sizeof(void *));
    OST_NEED(key, error);
    ost_tensor *mean = ost_value_as_tensor(ost_map_find(job->means, key));
    OST_TRY(mean ? ost_view_cast(job->arena, mean, mean->dtype, &mean, error) : compute(job, name, own, &mean, error));
    mean->attributes = own->attributes;
    OST_TRY(!is_tied && ost_attribute(own, OST_ATTR_ALIAS_OF) ? ost_weight_retie(job->arena, mean, NULL, error)
                                                              : OPTSTATE_OK);
    OST_NEED(ost_map_put(job->arena, job->means, key, *leaf = ost_value_tensor(job->arena, mean)), error);
    return OPTSTATE_OK;
}

static optstate_status warn_of_rest(const averaging *job, ost_state *state, optstate_error *error) {
    ost_name_list names = {0};
    for (size_t i = 0; i < job->left_out->count; i++) {
        ost_name_list_add(&names, job->left_out->keys[i]->text);
    }
    return names.count ? ost_state_warn(state, error, "an average has only the model's weights, and leaves out: %s",
                                        ost_name_list_text(&names))
                       : OPTSTATE_OK;
}

optstate_status ost_edit_average(ost_state *last, const ost_average *average, bool *has_masters,
                                 optstate_error *error) {
    ost_arena *arena = &last->arena;
    const size_t count = average->earlier_count + 1;
    averaging job = {average,
                     arena,
                     OST_NEW(arena, source, count),
                     count,
                     OST_NEW(arena, double, count),
                     .inputs = OST_NEW(arena, const ost_tensor *, count),
                     ost_value_new(arena, OPTSTATE_MAP),
                     ost_value_new(arena, OPTSTATE_MAP)};
    OST_NEED(job.sources && job.factors && job.inputs && job.means && job.left_out, error);
    OST_TRY(take_factors(&job, error));
    *has_masters = false;
    for (size_t i = 0; i < count; i++) {
        ost_state *state = i < average->earlier_count ? average->earlier[i] : last;
        job.sources[i] = (source){state, state->leaves};
        OST_TRY(take_masters(&job, state, has_masters, error));
        OST_TRY(list_weights(&job, &job.sources[i], error));
        OST_TRY(require_names(&job.sources[i], job.sources, error));
        OST_TRY(require_names(job.sources, &job.sources[i], error));
    }
    const ost_value *config = NULL;
    OST_TRY(ost_model_config(last, &config, error));
    OST_TRY(config ? ost_record_put(last, OST_RECORDED_CONFIG, config, error) : OPTSTATE_OK);
    OST_TRY(ost_tree_rewrite(arena, &last->root, average_leaf, &job, error));
    ost_forget_training(last);
    OST_TRY(warn_of_rest(&job, last, error));
    return ost_state_finish(last, error);
}

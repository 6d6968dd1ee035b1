/* Whose state is whose: the record says, or else the evidence, or else the usual names. */
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "kernels/cast.h"
#include "state/transfer.h"
#include "training/attributes.h"
#include "training/record.h"
#include "training/rounding.h"
#include "training/steps.h"
#include "training/wrappers.h"

#define SAMPLED_MASTERS 16
#define SAMPLED_ELEMS 64

typedef struct finder {
    ost_state *state;
    ost_arena scratch;
    ost_training *training;
    ost_value **plain_keys; /* for each model, a map from plain name to key for those that differ; made on demand */
    const char *last_branch;
} finder;

optstate_status ost_sample_master(ost_arena *arena, ost_tensor *master, ost_tensor *weight, ost_master_sample *sample,
                                  optstate_error *error) {
    if (!ost_tensor_has_shape(master, weight->ndim, weight->shape) || !optstate_dtype_is_float(weight->dtype) ||
        !ost_cast_supported(weight->dtype, master->dtype)) {
        return OPTSTATE_OK;
    }
    /* From the middle: an embedding's first rows are often those of tokens that never train. */
    const int64_t count = OST_MIN(weight->elems, SAMPLED_ELEMS), begin = (weight->elems - count) / 2;
    const size_t elem_bytes = optstate_dtype_bytes(weight->dtype);
    double rounded[SAMPLED_ELEMS], stored[SAMPLED_ELEMS];
    OST_TRY(ost_tensor_peek(arena, master, begin, begin + count, weight->dtype, rounded, error));
    OST_TRY(ost_tensor_peek(arena, weight, begin, begin + count, weight->dtype, stored, error));
    for (size_t at = 0; at < (size_t)count * elem_bytes; at += elem_bytes) {
        sample->equal += memcmp((char *)rounded + at, (char *)stored + at, elem_bytes) == 0;
    }
    sample->compared += (size_t)count;
    sample->disagrees |= ost_count_off_master(stored, rounded, weight->dtype, (size_t)count) > 0;
    return OPTSTATE_OK;
}

static optstate_status list_plain_keys(finder *at, const ost_model *model, ost_value **keys, optstate_error *error) {
    ost_value *map = ost_value_new(&at->scratch, OPTSTATE_MAP);
    OST_NEED(map, error);
    for (size_t i = 0; i < model->branch->count; i++) {
        ost_value *key = model->branch->keys[i], *plain = ost_plain_name(&at->scratch, key, SIZE_MAX);
        OST_NEED(plain == key || ost_map_put(&at->scratch, map, plain, key), error);
    }
    *keys = map;
    return OPTSTATE_OK;
}

/* The model's key for a parameter's name, or NULL. Either may have been taken from a wrapped model. */
static optstate_status find_key(finder *at, const ost_model *model, ost_value *name, ost_value **key,
                                optstate_error *error) {
    *key = name;
    if (!name || ost_value_as_tensor(ost_map_find(model->branch, name))) {
        return OPTSTATE_OK;
    }
    ost_value **plain_keys = &at->plain_keys[model - at->training->models];
    OST_TRY(*plain_keys ? OPTSTATE_OK : list_plain_keys(at, model, plain_keys, error));
    const ost_value *plain = ost_plain_name(&at->scratch, name, SIZE_MAX);
    OST_NEED(plain, error);
    const int64_t position = ost_map_index(model->branch, plain);
    *key = position < 0 ? ost_map_find(*plain_keys, plain) : model->branch->keys[position];
    *key = ost_value_as_tensor(ost_map_find(model->branch, *key)) ? *key : NULL;
    return OPTSTATE_OK;
}

/* `branch` need not be a model any more, or be there at all. */
static optstate_status attach_in(finder *at, ost_parameter *parameter, const char *branch, const ost_model *model,
                                 optstate_error *error) {
    ost_value *name = ost_parameter_given_name(parameter), *key = NULL;
    OST_TRY(model ? find_key(at, model, name, &key, error) : OPTSTATE_OK);
    parameter->model = name ? branch : NULL;
    parameter->weight_key = key ? key : name;
    parameter->weight = key ? ost_map_find(model->branch, key)->tensor : NULL;
    return OPTSTATE_OK;
}

/* Such a parameter's `model` is never the optimizer's own pointer, which is how the record tells an exception. */
static optstate_status attach_named(finder *at, ost_parameter *parameter, const char *weight, optstate_error *error) {
    ost_arena *arena = &at->state->arena;
    const char *last = weight;
    for (const char *letter = weight; *letter; letter++) {
        last = *letter == '/' ? letter + 1 : last;
        letter += *letter == '\\' && letter[1];
    }
    const size_t size = last == weight ? 0 : (size_t)(last - weight) - 1;
    if (!at->last_branch || strlen(at->last_branch) != size || memcmp(at->last_branch, weight, size) != 0) {
        OST_NEED(at->last_branch = ost_arena_copy(arena, weight, size), error);
    }
    const ost_value *keys = ost_name_split(&at->scratch, last);
    OST_NEED(keys && (parameter->weight_key = ost_value_copy(arena, keys->items[0])), error);
    parameter->model = at->last_branch;
    parameter->weight = ost_value_as_tensor(ost_tree_find(at->state->root, weight));
    return OPTSTATE_OK;
}

static optstate_status follow_record(finder *at, ost_optimizer *optimizer, const ost_value *entry,
                                     optstate_error *error) {
    optimizer->is_owned = true;
    optimizer->model = ost_value_as_string(ost_map_get(entry, "model"));
    const ost_model *model = optimizer->model ? ost_model_named(at->training, optimizer->model) : NULL;
    const ost_value *exceptions = ost_map_get(entry, "weights");
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        const ost_value *weight = ost_map_find(exceptions, ost_parameter_given_name(parameter));
        if (ost_value_is(weight, OPTSTATE_STRING)) {
            OST_TRY(attach_named(at, parameter, weight->text, error));
        } else if (!weight && optimizer->model) {
            OST_TRY(attach_in(at, parameter, optimizer->model, model, error));
        }
    }
    return OPTSTATE_OK;
}

/* The full name that a key spells, as ost.save names the parameters of several modules ("head.weight" for head/weight)
 * and tensors that are in none. NULL if no tensor has it. */
static optstate_status spelled_name(finder *at, const ost_parameter *parameter, const char **weight,
                                    optstate_error *error) {
    const ost_training *training = at->training;
    const char *name = parameter->name;
    *weight = ost_value_as_string(ost_attribute(parameter->master, OST_ATTR_MASTER_OF));
    for (size_t i = 0; name && !*weight && i < OST_MIN(training->model_count, OST_MAX_SEARCHED_MODELS); i++) {
        const ost_model *model = &training->models[i];
        const size_t size = strlen(model->name);
        if (size && ost_starts_with(name, model->name) && name[size] == '.' &&
            ost_value_as_tensor(ost_map_get(model->branch, name + size + 1))) {
            OST_NEED(*weight = ost_name_join(&at->scratch, model->name, name + size + 1), error);
        }
    }
    if (name && !*weight && ost_value_as_tensor(ost_tree_find(training->root, name))) {
        *weight = name;
    }
    return OPTSTATE_OK;
}

/* What speaks for a model, the weightiest first. */
enum {
    FOUND,     /* parameters that it has a weight of that name for */
    FITTING,   /* those whose shape is their state's */
    ROUNDINGS, /* sampled elements that are their master's rounding */
    TRAINABLE, /* those not recorded as frozen */
    CLUES
};

static optstate_status count_clues(finder *at, const ost_optimizer *optimizer, const ost_model *model, bool samples,
                                   size_t *clues, optstate_error *error) {
    memset(clues, 0, CLUES * sizeof *clues);
    size_t masters = 0;
    ost_master_sample sample = {0};
    for (size_t i = 0; samples && i < optimizer->count; i++) {
        masters += optimizer->parameters[i].master != NULL;
    }
    for (size_t i = 0, nth = 0; i < optimizer->count; i++) {
        const ost_parameter *parameter = &optimizer->parameters[i];
        const bool is_sampled = samples && parameter->master && nth++ % (masters / SAMPLED_MASTERS + 1) == 0;
        ost_value *key = NULL;
        OST_TRY(find_key(at, model, ost_parameter_given_name(parameter), &key, error));
        ost_tensor *weight = ost_value_as_tensor(ost_map_find(model->branch, key));
        if (!weight) {
            continue;
        }
        const ost_value *role = ost_attribute(weight, OST_ATTR_ROLE);
        clues[FOUND]++;
        clues[FITTING] += ost_parameter_fits(parameter, weight);
        clues[TRAINABLE] += !role || ost_value_is_string(role, "parameter");
        OST_TRY(is_sampled ? ost_sample_master(&at->state->arena, parameter->master, weight, &sample, error)
                           : OPTSTATE_OK);
    }
    clues[ROUNDINGS] = sample.equal;
    return OPTSTATE_OK;
}

static int compare_clues(const size_t *a, const size_t *b) {
    for (int i = 0; i < CLUES; i++) {
        if (a[i] != b[i]) {
            return a[i] > b[i] ? 1 : -1;
        }
    }
    return 0;
}

typedef struct verdict {
    const ost_model *model; /* the best, or of equals the one of the usual name */
    size_t clues[CLUES];
    size_t equals;
} verdict;

static optstate_status weigh_models(finder *at, const ost_optimizer *optimizer, bool samples, verdict *best,
                                    optstate_error *error) {
    const ost_training *training = at->training;
    *best = (verdict){0};
    const ost_model *usual = ost_model_named(training, OST_MODEL);
    const bool are_too_many = training->model_count > OST_MAX_SEARCHED_MODELS;
    for (size_t i = 0; i < (are_too_many ? usual != NULL : training->model_count); i++) {
        const ost_model *model = are_too_many ? usual : &training->models[i];
        const bool is_usual = model == usual;
        verdict next = {model, .equals = 1};
        OST_TRY(count_clues(at, optimizer, model, samples, next.clues, error));
        const int order = best->model ? compare_clues(next.clues, best->clues) : 1;
        if (order > 0) {
            *best = next;
        } else if (order == 0) {
            best->model = is_usual ? model : best->model;
            best->equals++;
        }
    }
    return OPTSTATE_OK;
}

static optstate_status choose_owner(finder *at, ost_optimizer *optimizer, optstate_error *error) {
    const ost_training *training = at->training;
    size_t spelled = 0;
    verdict best;
    OST_TRY(
        weigh_models(at, optimizer, training->model_count > 1 && ost_optimizer_has_masters(optimizer), &best, error));
    for (size_t i = 0; best.clues[FOUND] < optimizer->count && i < optimizer->count; i++) {
        const char *weight = NULL;
        OST_TRY(spelled_name(at, &optimizer->parameters[i], &weight, error));
        spelled += weight != NULL;
    }
    if (spelled && spelled == optimizer->count) {
        optimizer->is_owned = true;
        return OPTSTATE_OK;
    }
    optimizer->is_owned = best.equals == 1 && best.clues[FOUND] && best.clues[FOUND] + spelled >= optimizer->count;
    const bool is_usual = strcmp(optimizer->name, OST_OPTIMIZER) == 0 || training->optimizer_count == 1;
    if (optimizer->is_owned) {
        optimizer->model = best.model->name;
    } else if (is_usual && (!best.model || strcmp(best.model->name, OST_MODEL) == 0)) {
        optimizer->model = OST_MODEL;
    }
    return OPTSTATE_OK;
}

static optstate_status follow_evidence(finder *at, ost_optimizer *optimizer, optstate_error *error) {
    OST_TRY(choose_owner(at, optimizer, error));
    const ost_model *model = optimizer->model ? ost_model_named(at->training, optimizer->model) : NULL;
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        OST_TRY(optimizer->model ? attach_in(at, parameter, optimizer->model, model, error) : OPTSTATE_OK);
        if (!parameter->weight || ost_attribute(parameter->master, OST_ATTR_MASTER_OF)) {
            const char *weight = NULL;
            OST_TRY(spelled_name(at, parameter, &weight, error));
            OST_TRY(weight ? attach_named(at, parameter, weight, error) : OPTSTATE_OK);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_find_owners(ost_state *state, ost_training *training, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    finder at = {.state = state, .training = training};
    OST_NEED_CLEANUP(at.plain_keys = OST_NEW(&at.scratch, ost_value *, training->model_count + 1), error);
    for (size_t i = 0; i < training->optimizer_count; i++) {
        ost_optimizer *optimizer = &training->optimizers[i];
        const ost_value *entry = ost_recorded(state, "optimizers", optimizer->name);
        OST_TRY_CLEANUP(ost_map_get(entry, "model") || ost_map_get(entry, "weights")
                            ? follow_record(&at, optimizer, entry, error)
                            : follow_evidence(&at, optimizer, error));
    }
cleanup:
    ost_arena_release(&at.scratch);
    return status;
}

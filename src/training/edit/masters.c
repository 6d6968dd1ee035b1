/* --weights master. */
#include "state/view.h"
#include "training/edit/edits.h"
#include "training/edit/tree.h"
#include "training/names.h"
#include "training/record.h"

typedef struct promotion {
    ost_state *state;
    const ost_training *training;
    size_t count;
    size_t restored; /* masters that --include or --exclude had dropped */
} promotion;

static optstate_status promote(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    promotion *job = context;
    ost_tensor *weight = ost_value_as_tensor(*leaf);
    const ost_parameter *parameter = ost_parameter_of(job->training, weight);
    ost_tensor *dropped = weight ? ost_value_as_tensor(ost_map_get(job->state->left_out, name)) : NULL;
    ost_tensor *master = parameter && parameter->master ? parameter->master : dropped, *view = NULL;
    job->restored += dropped != NULL;
    if (!weight || !master) {
        return OPTSTATE_OK;
    }
    if (!ost_tensor_has_shape(master, weight->ndim, weight->shape)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s has shape %s, but its master has %s", name,
                        ost_shape_format(weight->ndim, weight->shape).text,
                        ost_shape_format(master->ndim, master->shape).text);
    }
    job->count++;
    OST_TRY(ost_view_cast(&job->state->arena, master, master->dtype, &view, error));
    view->attributes = weight->attributes;
    OST_NEED(*leaf = ost_value_tensor(&job->state->arena, view), error);
    return OPTSTATE_OK;
}

/* A weight that the source lacks is added, so that no master is lost. One that the user left out stays out. */
static optstate_status add_weight(promotion *job, ost_optimizer *optimizer, ost_parameter *parameter,
                                  optstate_error *error) {
    ost_state *state = job->state;
    if (!parameter->model && !job->training->model_count && parameter->name) {
        parameter->model = optimizer->model = OST_MODEL;
        parameter->weight_key = parameter->key;
    }
    if (!parameter->model) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--weights master: nothing shows whose weight the master of %s in %s is. Name its model with "
                        "--model KEY, or leave the masters out with --exclude '%s/*master'",
                        parameter->name ? parameter->name : "an index", optimizer->name, optimizer->name);
    }
    const char *name = ost_parameter_weight_name(&state->arena, parameter);
    ost_value *leaf = ost_value_tensor(&state->arena, parameter->master);
    OST_NEED(name && leaf, error);
    job->count++;
    if (ost_map_get(state->left_out, name)) {
        return OPTSTATE_OK;
    }
    if (ost_tree_find(state->root, name)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s has a master, but is no tensor", name);
    }
    return ost_tree_put(&state->arena, state->root, name, leaf, error);
}

static optstate_status release_masters(promotion *job, ost_optimizer *optimizer, optstate_error *error) {
    OST_TRY(ost_optimizer_require_sound(optimizer, error));
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        if (parameter->master) {
            OST_TRY(parameter->weight ? OPTSTATE_OK : add_weight(job, optimizer, parameter, error));
            OST_NEED(parameter->states = ost_map_copy_without(&job->state->arena, parameter->states, "master"), error);
            parameter->states = parameter->states->count ? parameter->states : NULL;
        }
    }
    return ost_optimizer_store(job->state, optimizer, error);
}

size_t ost_count_dropped_masters(const ost_state *state) {
    const ost_value *map = state->left_out;
    size_t count = 0;
    for (size_t i = 0; i < ost_value_count(map); i++) {
        count += map->items[i]->kind == OPTSTATE_TENSOR;
    }
    return count;
}

optstate_status ost_edit_masters(ost_state *state, optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    for (size_t i = 0; i < training->optimizer_count; i++) {
        if (ost_optimizer_has_masters(&training->optimizers[i])) {
            OST_TRY(ost_optimizer_need_names(state, training, &training->optimizers[i], "--weights master", error));
        }
    }
    OST_TRY(ost_training_of(state, &training, error));
    promotion job = {state, training};
    OST_TRY(ost_tree_rewrite(&state->arena, &state->root, promote, &job, error));
    ost_training_changed(state);
    for (size_t i = 0; i < training->optimizer_count; i++) {
        if (ost_optimizer_has_masters(&training->optimizers[i])) {
            OST_TRY(release_masters(&job, &training->optimizers[i], error));
        }
    }
    if (job.restored < ost_count_dropped_masters(state)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--weights master: nothing shows whose masters --include or --exclude left out. Name their "
                        "parameters with --names, or their model with --model KEY");
    }
    OST_TRY(ost_record_tables(state, training, error));
    return job.count ? OPTSTATE_OK
                     : ost_state_warn(state, error,
                                      "--weights master changed nothing: the source has no masters, so the weights are "
                                      "written as they are");
}

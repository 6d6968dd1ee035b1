/* One step of torchtitan's, which loads on any layout. DCP's load fails on a key that is missing, and passes over one
 * too many, so the keys must be exactly those of the live run. */
#include "formats/dcp/write.h"

#include "base/name_list.h"
#include "formats/torchtitan/torchtitan.h"
#include "training/edit/edits.h"
#include "training/layout/sizes.h"
#include "training/pytorch_target.h"
#include "training/record.h"
#include "training/roles.h"

optstate_status ost_titan_prepare(ost_state *state, const optstate_convert_options *options, optstate_error *error) {
    const ost_state *like = options->like;
    if (like && !(like->format && strcmp(like->format, OST_TITAN) == 0)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--like %s is a checkpoint in the format %s; pass a step that torchtitan saved",
                        like->path ? like->path : "", like->format ? like->format : "of none");
    }
    /* A run may have saved its tree in another container, through ost.StorageWriter. */
    OST_TRY(ost_titan_is_its_run(state) ? ost_titan_adopt(state, error) : OPTSTATE_OK);
    return ost_edit_for_framework(state, OST_TITAN, error);
}

/* A tied weight is stored once, under both names. */
static OST_FALLIBLE add_weights(const ost_titan_job *job, bool is_nested, optstate_error *error) {
    const ost_value *weights = NULL;
    ost_value *branch = is_nested ? ost_map_branch(job->arena, job->root, OST_MODEL) : job->root;
    OST_NEED(branch, error);
    OST_TRY(ost_training_weights(job->state, OST_TITAN, &weights, error));
    for (size_t i = 0; i < weights->count; i++) {
        size_t first = i;
        OST_TRY(ost_weights_first(job->state, weights, i, &first, error));
        OST_NEED(ost_map_put(job->arena, branch, weights->keys[i], weights->items[first]), error);
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE list_left_out(const ost_titan_job *job, const char *branch, const char *const *taken,
                                  ost_name_list *names, optstate_error *error) {
    const ost_value *map = *branch ? ost_map_get(job->state->root, branch) : job->state->root;
    for (size_t i = 0; ost_value_is(map, OPTSTATE_MAP) && i < map->count; i++) {
        const bool is_written = ost_map_find(job->root, map->keys[i]);
        if (!is_written && !ost_is_among(ost_value_as_string(map->keys[i]), taken)) {
            const char *name = ost_name_in(job->arena, branch, map->keys[i]);
            OST_NEED(name, error);
            ost_name_list_add(names, name);
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE warn_of_left_out(const ost_titan_job *job, optstate_error *error) {
    ost_name_list names = {0};
    OST_TRY(list_left_out(job, "", OST_WORDS(OST_MODEL, OST_OPTIMIZER, OST_TRAINER, "global_step", "global_steps"),
                          &names, error));
    OST_TRY(list_left_out(job, OST_TRAINER, OST_WORDS("framework", "global_step", "global_steps"), &names, error));
    return names.count ? ost_state_warn(job->state, error, "torchtitan has no place for these, which are left out: %s",
                                        ost_name_list_text(&names))
                       : OPTSTATE_OK;
}

/* torchtitan's weights are its masters. */
static OST_FALLIBLE settle_state(const ost_titan_job *job, optstate_dtype dtype, optstate_error *error) {
    const ost_optimizer *optimizer = NULL;
    OST_TRY(ost_training_optimizer(job->state, &optimizer, error));
    OST_TRY(ost_optimizer_has_masters(optimizer) ? ost_edit_masters(job->state, error) : OPTSTATE_OK);
    OST_TRY(ost_titan_settle_model(job, error));
    OST_TRY(dtype == OPTSTATE_DTYPE_NONE ? OPTSTATE_OK : ost_edit_cast(job->state, dtype, error));
    return ost_state_finish(job->state, error);
}

/* The record speaks of the usual names, which the files lack. Only the config stays, to spare --hf-config later. */
static OST_FALLIBLE write_files(const ost_titan_job *job, ost_output *output, optstate_error *error) {
    ost_state *state = job->state;
    ost_value *record = state->record;
    const ost_value *config = NULL;
    OST_TRY(ost_model_config(state, &config, error));
    state->record = NULL;
    optstate_status status = config ? ost_record_put(state, OST_RECORDED_CONFIG, config, error) : OPTSTATE_OK;
    status = status == OPTSTATE_OK ? ost_dcp_write_tree(state, job->root, NULL, output, error) : status;
    state->record = record;
    return status;
}

optstate_status ost_titan_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                optstate_error *error) {
    const ost_titan_job job = {state, &state->arena, options->like, ost_tree_find(state->root, OST_TITAN_FRAMEWORK),
                               ost_value_new(&state->arena, OPTSTATE_MAP)};
    const ost_optimizer *optimizer = NULL;
    OST_NEED(job.root, error);
    OST_TRY(settle_state(&job, options->dtype, error));
    OST_TRY(ost_training_optimizer(state, &optimizer, error));
    const ost_value *form = job.like ? ost_tree_find(job.like->root, OST_TITAN_FRAMEWORK) : job.own;
    OST_TRY(add_weights(&job, optimizer->count && ost_value_int_or(ost_map_get(form, "nests_model"), false), error));
    if (optimizer->count) {
        OST_TRY(ost_titan_add_optimizer(&job, optimizer, error));
        OST_TRY(ost_titan_add_progress(&job, optimizer, error));
    }
    OST_TRY(warn_of_left_out(&job, error));
    /* torchtitan would have run its own step's objects anyway. */
    const bool is_trusted = options->trust_objects || ost_is_among(state->format, OST_WORDS(OST_TITAN));
    OST_TRY(is_trusted ? OPTSTATE_OK : ost_pytorch_refuse_code(job.root, error));
    return write_files(&job, output, error);
}

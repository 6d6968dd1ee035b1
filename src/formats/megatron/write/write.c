/* A run's folder with one step in it. Its optimizer state is stored by name and in the weights' shapes, so the files do
 * not depend on the ranks. The common state goes into common.pt, which every release since 0.14 reads. */
#include "formats/megatron/write/write.h"

#include <inttypes.h>
#include <string.h>

#include "codecs/torch_file.h"
#include "codecs/torch_objects.h"
#include "formats/megatron/write/writer.h"
#include "io/folder.h"
#include "training/edit/edits.h"
#include "training/edit/tree.h"
#include "training/layout/layout.h"
#include "training/remainder.h"
#include "training/roles.h"

#define FORM "distrib_optim_sharding_type"

static ost_megatron_run run_of(const ost_state *state) {
    const ost_value *common = state ? ost_tree_find(state->root, OST_MEGATRON_COMMON) : NULL;
    return (ost_megatron_run){common, ost_map_get(common, "args"),
                              state ? ost_tree_find(state->root, OST_OPTIMIZER "/param_groups") : NULL};
}

static bool is_megatrons(const ost_state *state) {
    return ost_is_among(state->format, OST_WORDS("megatron")) ||
           ost_map_get(run_of(state).common, "checkpoint_version");
}

static const ost_value *content_of(ost_megatron_run run, const char *key) {
    return ost_map_get(ost_map_get(run.common, "content_metadata"), key);
}

static optstate_status choose_form(ost_megatron_job *job, optstate_error *error) {
    const bool is_set = ost_is_set(job->state, OST_MEGATRON_COMMON "/content_metadata/" FORM);
    const bool was_old = ost_value_is_string(content_of(job->source, FORM), OST_MEGATRON_OLD_FORM);
    job->has_old_form =
        job->optimizer && (is_set ? was_old : ost_value_is_string(content_of(job->like, FORM), OST_MEGATRON_OLD_FORM));
    return job->optimizer && was_old && !is_set && !job->options->like
               ? ost_state_warn(job->state, error,
                                "the result is for Megatron 0.15 and later. For 0.14, pass --like with a checkpoint of "
                                "that release, such as the source")
               : OPTSTATE_OK;
}

/* A model that only Megatron has keeps its names. */
static optstate_status take_layout(ost_megatron_job *job, optstate_error *error) {
    ost_state *state = job->state, *like = job->options->like;
    OST_TRY(ost_model_config(state, &job->config, error));
    if (!job->config && like && !job->was_megatron) {
        OST_TRY(ost_model_config(like, &job->config, error));
        state->hf_config = job->config;
    }
    if (!job->was_megatron || ost_tree_find(state->root, OST_MODEL "/model.embed_tokens.weight")) {
        /* Keys that follow from the metadata of --like do not hold for a result with other metadata. */
        const bool takes_keys = like && !ost_value_int_or(content_of(job->like, "singleton_local_shards"), false);
        const ost_layout_target target = {OST_LAYOUT_MEGATRON, takes_keys ? ost_map_get(like->root, OST_MODEL) : NULL};
        OST_TRY(ost_edit_model_layout(state, &target, error));
        OST_TRY(ost_state_finish(state, error));
    }
    OST_TRY(ost_training_weights(state, "megatron", &job->weights, error));
    OST_TRY(ost_training_optimizer(state, &job->optimizer, error));
    bool has_state = false;
    for (size_t i = 0; i < job->optimizer->count; i++) {
        const ost_parameter *parameter = &job->optimizer->parameters[i];
        if (!parameter->weight && ost_value_count(parameter->states)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the optimizer has state for %s, but the model has no such weight. Pass --weights master, "
                            "or --exclude " OST_OPTIMIZER,
                            parameter->name);
        }
        has_state |= ost_value_count(parameter->states) > 0;
    }
    job->optimizer = has_state ? job->optimizer : NULL;
    return OPTSTATE_OK;
}

static ost_value *make_content_metadata(const ost_megatron_job *job) {
    ost_arena *arena = job->arena;
    const ost_value *own = ost_map_get(job->source.common, "content_metadata");
    ost_value *metadata = ost_map_copy_without(arena, ost_value_is(own, OPTSTATE_MAP) ? own : NULL, FORM);
    const bool is_made = ost_map_set(arena, metadata, "chained_optim_avoid_prefix", ost_value_bool(arena, true)) &&
                         (ost_megatron_has_no_masters(job) ||
                          ost_map_set(arena, metadata, FORM, ost_value_string(arena, ost_megatron_form_of(job))));
    return is_made ? metadata : NULL;
}

static optstate_status make_common(const ost_megatron_job *job, ost_value **common, optstate_error *error) {
    ost_arena *arena = job->arena;
    const ost_value *own = job->source.common;
    OST_NEED(*common = ost_value_new(arena, OPTSTATE_MAP), error);
    for (size_t i = 0; ost_value_is(own, OPTSTATE_MAP) && i < own->count; i++) {
        ost_value *plain = NULL;
        if (!ost_is_among(ost_value_as_string(own->keys[i]),
                          OST_WORDS("args", OST_MEGATRON_OBJECTS, OST_MEGATRON_GRAD_SCALER, "opt_param_scheduler",
                                    "rerun_state_machine"))) {
            OST_TRY(ost_torch_as_data(arena, own->items[i], &plain, error));
            OST_NEED(ost_map_put(arena, *common, own->keys[i], plain), error);
        }
    }
    ost_value *args = ost_value_object(arena, "argparse", "Namespace", "new");
    OST_NEED(
        ost_map_set(arena, args, "state", job->args) && ost_map_set(arena, *common, "args", args) &&
            ost_map_set(arena, *common, "checkpoint_version", ost_value_float(arena, 3)) &&
            ost_map_set(arena, *common, "iteration", ost_value_int(arena, job->iteration < 0 ? 0 : job->iteration)) &&
            ost_map_set(arena, *common, "content_metadata", make_content_metadata(job)),
        error);
    if (!job->optimizer) {
        return OPTSTATE_OK;
    }
    ost_value *optimizer, *scheduler;
    OST_TRY(ost_torch_as_data(arena, job->optimizer_values, &optimizer, error));
    OST_TRY(ost_torch_as_data(arena, job->scheduler, &scheduler, error));
    OST_NEED(ost_map_set(arena, *common, "optimizer", optimizer) &&
                 ost_map_set(arena, *common, "opt_param_scheduler", scheduler),
             error);
    return OPTSTATE_OK;
}

static optstate_status take_out(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    (void)error;
    const ost_megatron_job *job = context;
    const bool is_held = ost_starts_with(name, OST_MODEL "/")
                             ? (*leaf)->kind == OPTSTATE_TENSOR
                             : ost_glob_match_any(OST_WORDS(OST_OPTIMIZER, OST_OPTIMIZER "/*", OST_MEGATRON_COMMON "/*",
                                                            OST_TRAINER "/global_steps", OST_TRAINER "/global_samples"),
                                                  name) ||
                                   (strcmp(name, OST_TRAINER "/loss_scale") == 0 &&
                                    (job->was_megatron || ost_megatron_arg(job, "fp16", false)));
    *leaf = is_held ? NULL : *leaf;
    return OPTSTATE_OK;
}

static optstate_status add_remainder(ost_megatron_job *job, const char *folder, ost_output *output,
                                     optstate_error *error) {
    const ost_output_file *before = output->last;
    OST_TRY(ost_remainder_write(job->state, "Megatron", take_out, job, output, error));
    OST_NEED(output->last == before || (output->last->name = ost_path_join(job->arena, folder, OST_REMAINDER_FILE)),
             error);
    return OPTSTATE_OK;
}

static optstate_status add_marker(ost_output *output, const char *name, const char *text, optstate_error *error) {
    ost_output_file *file;
    OST_NEED(name && text, error);
    OST_TRY(ost_output_add_file(output, name, &file, error));
    file->is_marker = true;
    return ost_output_bytes(file, text, strlen(text), error);
}

static optstate_status add_files(ost_megatron_job *job, ost_output *output, optstate_error *error) {
    ost_arena *arena = job->arena;
    const char *folder =
        job->iteration < 0 ? OST_MEGATRON_RELEASE : ost_arena_printf(arena, "iter_%07" PRId64, job->iteration);
    const char *common_name = folder ? ost_path_join(arena, folder, OST_MEGATRON_COMMON_FILE) : NULL;
    ost_value *common;
    ost_output_file *file;
    OST_NEED(common_name, error);
    OST_TRY(ost_megatron_add_items(job, folder, output, error));
    OST_TRY(make_common(job, &common, error));
    OST_TRY(ost_output_add_file(output, common_name, &file, error));
    OST_TRY(ost_torch_write(file, common, error));
    OST_TRY(add_remainder(job, folder, output, error));
    OST_TRY(add_marker(output, ost_path_join(arena, folder, OST_MEGATRON_MARKER),
                       "{\"sharded_backend\": \"torch_dist\", \"sharded_backend_version\": 1}", error));
    return add_marker(output, OST_MEGATRON_TRACKER,
                      job->iteration < 0 ? folder : ost_arena_printf(arena, "%" PRId64, job->iteration), error);
}

optstate_status ost_megatron_place(ost_state *state, const char **destination, optstate_error *error) {
    const char *name = ost_path_name(&state->arena, *destination);
    int iteration;
    OST_NEED(name, error);
    return ost_match_numbers("iter_#", name, &iteration)
               ? OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "%s is named like one step, but Megatron loads a run's folder, whose tracker names the "
                          "step. Give a new folder for that, and the step is made inside it",
                          *destination)
               : OPTSTATE_OK;
}

optstate_status ost_megatron_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                   optstate_error *error) {
    if (options->like && !is_megatrons(options->like)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--to megatron takes a Megatron checkpoint for --like, and %s is none",
                        options->like->path ? options->like->path : "this");
    }
    ost_megatron_job job = {state, &state->arena, options, is_megatrons(state), run_of(state), run_of(options->like)};
    OST_TRY(take_layout(&job, error));
    OST_TRY(choose_form(&job, error));
    OST_TRY(ost_megatron_make_args(&job, error));
    OST_TRY(ost_megatron_settle_progress(&job, error));
    OST_TRY(job.optimizer ? ost_megatron_make_groups(&job, error) : OPTSTATE_OK);
    return add_files(&job, output, error);
}

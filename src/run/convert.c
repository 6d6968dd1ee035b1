#include "optstate/convert.h"

#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "formats/model_config.h"
#include "formats/registry.h"
#include "io/folder.h"
#include "io/listings.h"
#include "optstate/formats.h"
#include "optstate/save.h"
#include "run/convert_part.h"
#include "run/left_out.h"
#include "run/other_sources.h"
#include "state/metadata.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/layout/layout.h"
#include "training/lightning.h"
#include "training/omissions.h"

#define LEFT_OUT "files of the source that are left out"

static void append_targets(unsigned options, optstate_error *error) {
    const char *separator = "";
    for (size_t i = 0; ost_format_at(i); i++) {
        const ost_format *format = ost_format_at(i);
        if (optstate_format_is_written(format->name) && (format->options & options) == options) {
            ost_error_append(error, "%s%s", separator, format->name);
            separator = options ? " or " : ", ";
        }
    }
}

static optstate_status check_options(const ost_format *to, const ost_format *writer,
                                     const optstate_convert_options *options, optstate_error *error) {
    const struct {
        const char *flag;
        bool is_given;
        unsigned option;
    } flags[] = {
        {"--dp", options->dp != 0, OST_TAKES_RANKS},
        {"--tp", options->tp != 0, OST_TAKES_RANKS},
        {"--pp", options->pp != 0, OST_TAKES_PIPELINE},
        {"--stage", options->stage != 0, OST_TAKES_ZERO},
        {"--config", options->config_file != NULL, OST_TAKES_ZERO},
        {"--max-shard-size", options->max_shard_bytes != 0, OST_TAKES_SHARDS},
        {"--like", options->like != NULL, OST_TAKES_LIKE},
        {"--assets", options->assets_folder && !options->lora_base, OST_TAKES_ASSETS},
        {"--compress", options->compress, OST_TAKES_COMPRESSION},
    };
    const unsigned taken = to->options | (writer != to ? writer->options_as : 0);
    for (size_t i = 0; i < OST_COUNT_OF(flags); i++) {
        if (flags[i].is_given && !(taken & flags[i].option)) {
            ost_error_set(error, OPTSTATE_BAD_ARGUMENT,
                          "%s means nothing to the format %s%s; leave it out, or pass --to ", flags[i].flag, to->name,
                          flags[i].option == OST_TAKES_RANKS ? ", which loads on any number of ranks" : "");
            append_targets(flags[i].option, error);
            return OPTSTATE_BAD_ARGUMENT;
        }
    }
    if (options->dp < 0 || options->tp < 0 || options->pp < 0 || options->stage < 0 || options->stage > 3) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--dp, --tp and --pp must be at least 1, and --stage 1, 2 or 3");
    }
    if (options->dtype != OPTSTATE_DTYPE_NONE && !optstate_dtype_is_float(options->dtype)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--dtype must be a floating type, such as fp32, bf16 or fp16");
    }
    return OPTSTATE_OK;
}

static optstate_status choose_target(const char *path, const optstate_convert_options *options, const ost_format **to,
                                     optstate_error *error) {
    if (options->format && !optstate_format_is_written(options->format)) {
        ost_error_set(error, OPTSTATE_BAD_ARGUMENT, "cannot write the format '%s'; --to takes ", options->format);
        append_targets(0, error);
        return OPTSTATE_BAD_ARGUMENT;
    }
    const ost_format *suggested = options->format ? NULL : ost_format_of_ending(path);
    *to = options->format ? ost_format_named(options->format) : ost_format_default();
    *to = suggested && ost_ends_with_any(path, suggested->implied_endings) ? suggested : *to;
    return OPTSTATE_OK;
}

/* The format that stands in for the target, or else the target. */
static const ost_format *choose_writer(const ost_state *state, const ost_state *like, const ost_format *to) {
    const ost_format *from = ost_format_named((like ? like : state)->format);
    if (from && from->written_as == to) {
        return from;
    }
    for (size_t i = 0; ost_format_at(i); i++) {
        const ost_format *format = ost_format_at(i);
        if (format->written_as == to && format->is_its_run && format->is_its_run(state)) {
            return format;
        }
    }
    return to;
}

/* Gives the folder or file to write to. */
static optstate_status prepare(ost_conversion *job, const ost_format *format, const char **path,
                               optstate_error *error) {
    const bool claims = optstate_path_is_url(job->destination.path) && !job->namesakes.count;
    OST_TRY(claims ? ost_claimed_folder_begin(&job->state->arena, &job->destination, format, NULL, &job->claimed, error)
                   : ost_destination_prepare(job->state, &job->destination, error));
    *path = claims ? job->claimed.path : job->destination.temporary;
    return OPTSTATE_OK;
}

/* Whoever has taken the folder over must not find this conversion's files arriving in it. */
static optstate_status confirm_claim(void *context, optstate_error *error) {
    ost_conversion *job = context;
    return job->claimed.lease.is_lost ? ost_lease_renew(&job->claimed.lease, NULL, error) : OPTSTATE_OK;
}

static optstate_status confirm_file(void *job, optstate_error *error) {
    OST_TRY(ost_conversion_check_source(job, error));
    OST_TRY(confirm_claim(job, error));
    return ost_destination_check_still_free(&((const ost_conversion *)job)->destination, error);
}

static optstate_status write_file_at_url(ost_conversion *job, optstate_error *error) {
    job->output.confirm = confirm_file;
    OST_TRY(ost_conversion_watch_source(job, error));
    /* A file appears whole by itself. Its claim lies beside it, and only keeps other conversions out. */
    const char *lock = ost_destination_beside(&job->state->arena, &job->destination, "claim");
    OST_TRY(ost_lease_lock(&job->state->arena, &job->claimed.lease, lock, job->destination.given, error));
    const optstate_status status = ost_output_write(&job->output, job->destination.path, &job->options->work, error);
    ost_lease_unlock(&job->state->arena, &job->claimed.lease);
    return status;
}

static optstate_status write_output(ost_conversion *job, bool is_one_file, optstate_error *error) {
    const optstate_work_options *work = &job->options->work;
    job->output.confirm_context = job;
    if (is_one_file && optstate_path_is_url(job->destination.path)) {
        return write_file_at_url(job, error);
    }
    const char *path = NULL;
    job->output.confirm = confirm_claim;
    OST_TRY(prepare(job, job->writer, &path, error));
    OST_TRY(ost_conversion_watch_source(job, error));
    OST_TRY(ost_output_write(&job->output, path, work, error));
    OST_TRY(ost_conversion_check_source(job, error));
    return ost_conversion_publish(job, ost_output_size(&job->output), error);
}

static uint64_t tensor_bytes(const ost_value *leaves) {
    uint64_t total = 0;
    for (size_t i = 0; i < leaves->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(leaves->items[i]);
        if (tensor && !OST_CHECKED_ADD(total, ost_tensor_bytes(tensor), &total)) {
            return UINT64_MAX;
        }
    }
    return total;
}

static optstate_status write_beside(ost_conversion *job, const ost_format *to, optstate_error *error) {
    ost_state *state = job->state;
    const ost_format *format = job->writer;
    ost_carried carried = {{&state->arena, state->path}, job->files, format};
    job->output.liked_file_bytes =
        job->options->job ? ost_part_file_bytes(job->options, tensor_bytes(state->leaves)) : 0;
    ost_open_log *outer = ost_open_log_swap(state->files_read ? &carried.opened : NULL);
    ost_listings_keep();
    const optstate_status status = (job->namesakes.count ? to->write_namesakes
                                    : format == to       ? format->write
                                                         : format->write_as)(state, job->options, &job->output, error);
    ost_listings_release();
    ost_open_log_swap(outer);
    OST_TRY(status);
    for (const ost_output_file *file = job->output.first; file; file = file->next) {
        const char *name = job->namesakes.count ? ost_namesakes_note(&job->namesakes, file->name)
                           : *file->name        ? file->name
                                                : job->destination.name;
        OST_TRY(ost_conversion_list_file(job, name, file->size, error));
    }
    OST_TRY(ost_namesakes_check(&job->namesakes, error));
    OST_TRY(ost_warn_of_left_out_files(state, &carried, LEFT_OUT, error));
    const bool is_one_file = job->output.first && !*job->output.first->name;
    OST_TRY(job->namesakes.count ? OPTSTATE_OK
                                 : ost_destination_check_replaceable(&state->arena, &job->destination, format,
                                                                     job->files, is_one_file, error));
    if (job->options->job) {
        return ost_convert_part(job, 0, error);
    }
    OST_TRY(ost_destination_check_room(&state->arena, &job->destination, ost_output_size(&job->output), error));
    return job->options->dry_run ? OPTSTATE_OK : write_output(job, is_one_file, error);
}

/* A save replaces the checkpoint that was there when it began, which may be later than the look at the destination. */
static optstate_status refuse_newcomer(const ost_conversion *job, optstate_error *error) {
    ost_destination commit = job->destination;
    OST_NEED(commit.path = ost_path_join(&job->state->arena, commit.path, job->writer->commit_file), error);
    return ost_destination_check_still_free(&commit, error);
}

static optstate_status save_checked(ost_conversion *job, const char *folder, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    optstate_save_options save = {.work = job->options->work, .compress = job->options->compress};
    OST_TRY(optstate_save_id_create(&save.id, error));
    OST_TRY(ost_conversion_watch_source(job, error));
    OST_TRY(optstate_save_part(job->state, folder, &save, error));
    OST_TRY_CLEANUP(ost_conversion_check_source(job, error));
    OST_TRY_CLEANUP(folder == job->destination.path ? refuse_newcomer(job, error) : OPTSTATE_OK);
    OST_TRY_CLEANUP(optstate_save_commit(folder, &save, error));
    return ost_conversion_list_saved_files(job, folder, error);
cleanup:
    optstate_save_discard(folder, &save);
    return status;
}

static optstate_status write_in_place(ost_conversion *job, const ost_format *format, optstate_error *error) {
    ost_state *state = job->state;
    ost_destination *destination = &job->destination;
    const uint64_t bytes = tensor_bytes(state->leaves), least_bytes = job->options->compress ? 0 : bytes;
    OST_TRY(ost_warn_of_left_out_files(state, NULL, LEFT_OUT, error));
    destination->is_in_place &= !job->options->job;
    OST_TRY(destination->is_in_place
                ? ost_format_refuse_sharing(format, destination->path, error)
                : ost_destination_check_replaceable(&state->arena, destination, format, NULL, false, error));
    if (job->options->job) {
        return ost_convert_part(job, least_bytes, error);
    }
    OST_TRY(ost_destination_check_room(&state->arena, destination, least_bytes, error));
    if (job->options->dry_run) {
        return ost_conversion_list_file(job, job->options->compress ? "(before compression)" : format->data_files,
                                        bytes, error);
    }
    if (destination->is_in_place || (!destination->found.exists && optstate_path_is_url(destination->path))) {
        return save_checked(job, destination->path, error);
    }
    const char *path = NULL;
    OST_TRY(prepare(job, format, &path, error));
    OST_TRY(save_checked(job, path, error));
    return ost_conversion_publish(job, bytes, error);
}

static optstate_status edit_if_lightning(const ost_conversion *job, const ost_format *to, optstate_error *error) {
    ost_state *state = job->state;
    if (to->holds == OST_HOLDS_TREE && !to->loads_by_name) {
        return ost_ends_with(job->destination.name, OST_LIGHTNING_ENDING) ? ost_lightning_arrange(state, error)
                                                                          : OPTSTATE_OK;
    }
    OST_TRY(ost_lightning_name_parameters(state, to->loads_by_name, error));
    return to->has_hf_names ? ost_lightning_unwrap(state, error) : OPTSTATE_OK;
}

static optstate_status edit_names(const ost_conversion *job, const ost_format *to, optstate_error *error) {
    ost_state *state = job->state, *like = job->options->like;
    if (to->holds != OST_HOLDS_TRAINING) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_find_model_config(state, job->options->assets_folder, error));
    if (!to->loads_live_names) {
        return ost_find_optimizer_names(state, job->options->assets_folder, error);
    }
    const ost_value *config = NULL;
    OST_TRY(ost_model_config(state, &config, error));
    if (!config && like) {
        OST_TRY(ost_find_model_config(like, NULL, error));
        OST_NEED(!like->hf_config || (state->hf_config = ost_value_copy(&state->arena, like->hf_config)), error);
    }
    return ost_edit_for_live_model(state, to->has_hf_names, error);
}

static optstate_status edit_for_target(const ost_conversion *job, const ost_format *to, optstate_error *error) {
    ost_state *state = job->state;
    const optstate_convert_options *options = job->options;
    OST_TRY(edit_if_lightning(job, to, error));
    OST_TRY(edit_names(job, to, error));
    OST_TRY(job->writer->prepare              ? job->writer->prepare(state, options, error)
            : to->holds == OST_HOLDS_TRAINING ? ost_edit_for_framework(state, to->name, error)
            : to->holds == OST_HOLDS_MODEL    ? ost_edit_for_export(state, error)
                                              : ost_edit_for_container(state, error));
    OST_TRY(options->weights_from_master && !options->averaged_count ? ost_edit_masters(state, error) : OPTSTATE_OK);
    if (options->dtype != OPTSTATE_DTYPE_NONE && !to->casts_itself) {
        OST_TRY(ost_edit_cast(state, options->dtype, error));
    }
    return state->leaves ? OPTSTATE_OK : ost_state_finish(state, error);
}

static optstate_status check_other_sources(const ost_state *state, const optstate_convert_options *options,
                                           optstate_error *error) {
    OST_REQUIRE(options->averaged_count ? options->averaged != NULL : !options->coefficients,
                "the states to average, if it is given their number or their coefficients", error);
    for (size_t i = 0; i < options->averaged_count; i++) {
        OST_REQUIRE(options->averaged[i] && options->averaged[i] != state, "other open states to average", error);
    }
    OST_REQUIRE(!options->lora_base || (options->lora_base != state && options->lora_base->path),
                "a base model that was opened from a checkpoint", error);
    return OPTSTATE_OK;
}

optstate_status optstate_convert(optstate_state *state, const char *destination,
                                 const optstate_convert_options *options, const optstate_value **files,
                                 optstate_error *error) {
    if (!state || !destination || !*destination) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a conversion needs a state, and a path to write it to");
    }
    OST_TRY(optstate_path_check(destination, error));
    optstate_convert_options own = options ? *options : (optstate_convert_options){0};
    options = &own;
    OST_TRY(check_other_sources(state, options, error));
    const bool is_combined = ost_other_source(options, 0);
    ost_conversion job = {state, options, .output.arena = &state->arena,
                          .files = ost_value_new(&state->arena, OPTSTATE_MAP)};
    OST_NEED(job.files, error);
    const ost_format *to = NULL;
    OST_TRY(choose_target(destination, options, &to, error));
    job.writer = choose_writer(state, options->like, to);
    OST_TRY(check_options(to, job.writer, options, error));
    OST_TRY(state->leaves ? OPTSTATE_OK : ost_state_finish(state, error));
    OST_TRY(ost_state_refuse_unread(state, to->holds == OST_HOLDS_MODEL || is_combined, error));
    OST_TRY(to->place ? to->place(state, &destination, error) : OPTSTATE_OK);
    bool may_replace = options->force;
    OST_TRY(ost_part_check_options(state, destination, options, &may_replace, error));
    OST_TRY(ost_destination_look(state, destination, may_replace, &job.destination, error));
    OST_TRY(ost_namesakes_look(state, to, destination, options->force, &job.namesakes, error));
    OST_TRY(ost_conversion_verify_source(state, options, error));
    OST_TRY(is_combined ? ost_combine_sources(state, to, &job.destination, &own, error) : OPTSTATE_OK);
    OST_TRY(to->keeps_metadata ? OPTSTATE_OK : ost_metadata_warn_of_loss(state, error));
    OST_TRY(edit_for_target(&job, to, error));
    const optstate_status status = to->commit_file ? write_in_place(&job, to, error) : write_beside(&job, to, error);
    if (status != OPTSTATE_OK) {
        ost_claimed_folder_abandon(&job.claimed, &job.output, error);
    }
    ost_destination_discard(&job.destination);
    ost_state_unwatch_crcs(state);
    for (size_t i = 0; ost_other_source(options, i); i++) {
        ost_state_unwatch_crcs(ost_other_source(options, i));
    }
    if (files) {
        *files = status == OPTSTATE_OK ? job.files : NULL;
    }
    return status;
}

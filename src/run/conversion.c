#include "run/conversion.h"

#include "io/folder.h"
#include "io/listings.h"
#include "run/other_sources.h"
#include "run/verify.h"

optstate_status ost_conversion_list_file(ost_conversion *job, const char *name, uint64_t size, optstate_error *error) {
    ost_arena *arena = &job->state->arena;
    OST_NEED(ost_map_set(arena, job->files, name, ost_value_int(arena, (int64_t)size)), error);
    return OPTSTATE_OK;
}

/* Syncing can take long, so the caller gets one more chance to cancel before the result counts. */
optstate_status ost_conversion_publish(ost_conversion *job, uint64_t bytes, optstate_error *error) {
    const optstate_work_options *work = &job->options->work;
    if (work->progress && !work->progress(work->progress_context, bytes, bytes)) {
        return OST_FAIL(error, OPTSTATE_CANCELLED, "cancelled");
    }
    return job->claimed.path ? ost_claimed_folder_publish(&job->claimed, &job->output, error)
           : job->namesakes.count
               ? ost_namesakes_publish(job->state, &job->namesakes, job->destination.temporary, error)
               : ost_destination_publish(job->state, &job->destination, error);
}

static optstate_status watch(ost_state *state, const optstate_convert_options *options, optstate_error *error) {
    return options->ignore_crcs ? OPTSTATE_OK : optstate_state_watch_crcs(state, error);
}

static optstate_status check(ost_state *state, const optstate_convert_options *options, optstate_error *error) {
    const optstate_status status =
        options->ignore_crcs ? OPTSTATE_OK : optstate_state_check_crcs(state, &options->work, error);
    if (status == OPTSTATE_CORRUPT) {
        ost_error_append(error, "\nNothing was written. To convert the damaged data as it is, pass --ignore-crcs");
    }
    return status;
}

/* A flipped bit makes a weight disagree with its master too, and then the CRC names the true cause. Of a job's parts
 * one looks, since nothing is published without it. */
optstate_status ost_conversion_verify_source(ost_state *state, const optstate_convert_options *options,
                                             optstate_error *error) {
    if (options->ignore_checks || !state->path || options->part > 0) {
        return OPTSTATE_OK;
    }
    OST_TRY(watch(state, options, error));
    const optstate_status status = ost_verify_source(state, options, error);
    OST_TRY(status == OPTSTATE_CORRUPT ? check(state, options, error) : OPTSTATE_OK);
    ost_state_unwatch_crcs(state);
    return status;
}

/* Damage in a source must not be copied under fresh checksums. */
optstate_status ost_conversion_watch_source(const ost_conversion *job, optstate_error *error) {
    for (size_t i = 0; ost_other_source(job->options, i); i++) {
        OST_TRY(watch(ost_other_source(job->options, i), job->options, error));
    }
    return watch(job->state, job->options, error);
}

optstate_status ost_conversion_check_other_sources(const ost_conversion *job, optstate_error *error) {
    for (size_t i = 0; ost_other_source(job->options, i); i++) {
        OST_TRY(check(ost_other_source(job->options, i), job->options, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_conversion_check_source(const ost_conversion *job, optstate_error *error) {
    OST_TRY(ost_conversion_check_other_sources(job, error));
    return check(job->state, job->options, error);
}

static optstate_status list_folder(ost_conversion *job, const char *folder, optstate_error *error) {
    ost_value *names = NULL;
    OST_TRY(ost_folder_list(&job->state->arena, folder, &names, error));
    for (size_t i = 0; i < names->count; i++) {
        const char *path = ost_path_join(&job->state->arena, folder, names->keys[i]->text);
        ost_file_info info;
        OST_NEED(path, error);
        OST_TRY(ost_path_info(path, &info, error));
        OST_TRY(info.is_regular && info.size ? ost_conversion_list_file(job, names->keys[i]->text, info.size, error)
                                             : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

optstate_status ost_conversion_list_saved_files(ost_conversion *job, const char *folder, optstate_error *error) {
    ost_listings_keep();
    const optstate_status status = list_folder(job, folder, error);
    ost_listings_release();
    return status;
}

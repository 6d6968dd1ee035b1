#include "run/convert_part.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/text.h"
#include "io/folder.h"
#include "io/listings.h"
#include "optstate/save.h"
#include "run/health.h"
#include "run/other_sources.h"
#include "run/part_records.h"

#define LONGEST_JOB 64
#define MOST_PARTS 100000
#define FILES_A_PART 8
#define JOB_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
#define NO_PART (-1)

typedef struct dealt_file {
    ost_output_file *file;
    size_t position;
    int part; /* NO_PART for a marker */
} dealt_file;

typedef struct sharing {
    ost_conversion *job;
    ost_part_records records;
    dealt_file *files;
    size_t file_count;
} sharing;

optstate_status ost_part_check_options(ost_state *state, const char *destination,
                                       const optstate_convert_options *options, bool *may_replace,
                                       optstate_error *error) {
    const char *job = options->job;
    if (options->parts_left) {
        *options->parts_left = 0;
    }
    if (!job) {
        OST_REQUIRE(!options->part && !options->parts, "a job, if it is given a part", error);
        return OPTSTATE_OK;
    }
    OST_REQUIRE(state->path, "a state that was opened from a checkpoint, if it is given a job", error);
    if (!*job || strlen(job) > LONGEST_JOB || job[strspn(job, JOB_LETTERS)]) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--job takes up to %d letters, digits, dots, dashes and underscores", LONGEST_JOB);
    }
    if (options->part < 0 || options->part >= options->parts || options->parts > MOST_PARTS) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "there is no part %d/%d; parts count from 0, and are at most %d",
                        options->part, options->parts, MOST_PARTS);
    }
    if (options->dry_run) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--dry-run shows the whole conversion; leave out --job and --part");
    }
    ost_destination named;
    ost_claim claim = {0};
    OST_TRY(ost_destination_name(&state->arena, destination, &named, error));
    if (strcmp(named.path, named.parent) == 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a job's parts meet beside %s, so write to a folder inside it",
                        destination);
    }
    const char *prefix = ost_path_name(&state->arena, ost_part_records_prefix(&state->arena, &named, job));
    OST_NEED(prefix, error);
    OST_TRY(optstate_path_is_url(named.path) ? ost_claim_read(&state->arena, named.path, &claim, error) : OPTSTATE_OK);
    *may_replace |= claim.info.exists && ost_starts_with(claim.writing, prefix);
    return OPTSTATE_OK;
}

uint64_t ost_part_file_bytes(const optstate_convert_options *options, uint64_t total_bytes) {
    return OST_MAX(total_bytes / (uint64_t)options->parts / FILES_A_PART, OST_MIB);
}

static uint64_t hash_text(const char *text, uint64_t hash) {
    return ost_hash(text ? text : "", text ? strlen(text) + 1 : 0, hash);
}

/* Of the source, the edited tree, the options and the files. */
static optstate_status hash_plan(const ost_conversion *job, uint64_t *plan, optstate_error *error) {
    const optstate_convert_options *options = job->options;
    const ost_value *leaves = job->state->leaves;
    const int numbers[] = {options->parts,       (int)options->dtype,    options->weights_from_master,
                           options->ignore_crcs, options->trust_objects, options->compress};
    uint64_t hash = ost_hash(numbers, sizeof numbers, hash_text(job->writer->name, hash_text(job->state->identity, 0)));
    hash = hash_text(options->like ? options->like->identity : NULL, hash_text(optstate_version(), hash));
    for (size_t i = 0; ost_other_source(options, i); i++) {
        hash = hash_text(ost_other_source(options, i)->identity, hash);
    }
    hash = options->coefficients ? ost_hash(options->coefficients, (options->averaged_count + 1) * sizeof(double), hash)
                                 : hash;
    ost_buffer text = {0};
    for (size_t i = 0; i < leaves->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(leaves->items[i]);
        const ost_value *value = tensor ? tensor->attributes : leaves->items[i];
        ost_buffer_truncate(&text, 0);
        if (value) {
            ost_value_format(&text, value, SIZE_MAX);
        }
        hash = ost_hash(text.data, text.size, hash_text(leaves->keys[i]->text, hash));
        hash =
            tensor ? ost_hash(tensor->shape, (size_t)tensor->ndim * sizeof *tensor->shape, hash + tensor->dtype) : hash;
    }
    for (const ost_output_file *file = job->output.first; file; file = file->next) {
        hash = hash_text(file->name, hash + file->size);
        for (const ost_extent *extent = file->first; extent; extent = extent->next) {
            hash = extent->bytes ? ost_hash(extent->bytes, extent->size, hash) : hash;
        }
    }
    *plan = hash;
    const optstate_status status = ost_buffer_check(&text, error);
    ost_buffer_release(&text);
    return status;
}

static int largest_first(const void *left, const void *right) {
    const dealt_file *a = left, *b = right;
    return a->file->size != b->file->size ? (a->file->size < b->file->size ? 1 : -1)
                                          : (a->position > b->position) - (a->position < b->position);
}

/* Each file goes to the part that has least so far. */
static optstate_status deal_files(sharing *work, optstate_error *error) {
    ost_arena *arena = &work->job->state->arena;
    const int parts = work->job->options->parts;
    size_t capacity = 0;
    for (ost_output_file *file = work->job->output.first; file; file = file->next) {
        if (!*file->name) {
            return OST_FAIL(
                error, OPTSTATE_BAD_ARGUMENT,
                "%s is one file, which one process writes; leave out --job, or convert to a format of several files",
                work->job->destination.given);
        }
        OST_NEED(OST_GROW(arena, work->files, capacity, work->file_count + 1), error);
        work->files[work->file_count] = (dealt_file){file, work->file_count, NO_PART};
        work->file_count++;
    }
    uint64_t *loads = OST_NEW(arena, uint64_t, (size_t)parts);
    OST_NEED(loads, error);
    if (work->files) {
        qsort(work->files, work->file_count, sizeof *work->files, largest_first);
    }
    for (size_t i = 0; work->files && i < work->file_count; i++) {
        int least = 0;
        for (int part = 1; part < parts && loads[least]; part++) {
            least = loads[part] < loads[least] ? part : least;
        }
        if (!work->files[i].file->is_marker) {
            work->files[i].part = least;
            loads[least] += work->files[i].file->size;
        }
    }
    return OPTSTATE_OK;
}

static optstate_status remove_file(const sharing *work, const char *name, optstate_error *error) {
    return ost_path_remove(ost_path_join(&work->job->state->arena, work->records.files, name), error);
}

/* A part that died may have left any of them cut short. */
static optstate_status write_files(const sharing *work, int part, optstate_error *error) {
    ost_conversion *job = work->job;
    for (size_t i = 0; i < work->file_count; i++) {
        ost_output_file *file = work->files[i].file;
        file->is_left_out = work->files[i].part != part;
        OST_TRY(file->is_left_out || optstate_path_is_url(work->records.files) ? OPTSTATE_OK
                                                                               : remove_file(work, file->name, error));
    }
    OST_TRY(ost_destination_check_room(&job->state->arena, &job->destination, ost_output_size(&job->output), error));
    return ost_output_write(&job->output, work->records.files, &job->options->work, error);
}

static optstate_save_options save_options(const sharing *work, int part) {
    const optstate_convert_options *options = work->job->options;
    optstate_save_options save = {
        .rank = part, .ranks = options->parts, .work = options->work, .compress = options->compress};
    const uint64_t halves[] = {work->records.plan, hash_text(options->job, 0)};
    memcpy(save.id.bytes, halves, sizeof save.id.bytes);
    return save;
}

static optstate_status save_part(const sharing *work, int part, uint64_t saved_bytes, optstate_error *error) {
    ost_conversion *job = work->job;
    const optstate_save_options save = save_options(work, part);
    OST_TRY(remove_file(work, job->writer->commit_file, error));
    optstate_save_discard(work->records.files, &save);
    OST_TRY(
        ost_destination_check_room(&job->state->arena, &job->destination, saved_bytes / (uint64_t)save.ranks, error));
    return optstate_save_part(job->state, work->records.files, &save, error);
}

static optstate_status write_share(const sharing *work, int part, uint64_t saved_bytes, optstate_error *error) {
    return work->job->writer->commit_file ? save_part(work, part, saved_bytes, error) : write_files(work, part, error);
}

static optstate_status find_size(const sharing *work, const char *name, ost_file_info *info, optstate_error *error) {
    return ost_file_stat(ost_path_join(&work->job->state->arena, work->records.files, name), info, error);
}

static optstate_status check_sizes(const sharing *work, optstate_error *error) {
    ost_file_info info;
    OST_TRY(ost_path_info(work->records.files, &info, error));
    bool has_all = info.exists;
    for (size_t i = 0; i < work->file_count && has_all; i++) {
        const ost_output_file *file = work->files[i].file;
        OST_TRY(find_size(work, file->name, &info, error));
        has_all = file->is_marker || (info.exists && info.size == file->size);
    }
    return has_all ? OPTSTATE_OK
                   : OST_FAIL(error, OPTSTATE_IO, "%s: something has removed files from it; run this part again",
                              work->records.files);
}

/* Commits, unless a part that died has. */
static optstate_status commit(const sharing *work, optstate_error *error) {
    const optstate_save_options save = save_options(work, 0);
    ost_file_info info;
    ost_health health;
    OST_TRY(find_size(work, work->job->writer->commit_file, &info, error));
    if (!info.exists) {
        return optstate_save_commit(work->records.files, &save, error);
    }
    OST_TRY(ost_health_check(work->records.files, NULL, NULL, &(optstate_latest_options){0}, &health, error));
    OST_TRY(optstate_save_sweep(work->records.files, 0, error));
    return health.condition == OST_STEP_DAMAGED ? OST_FAIL(error, OPTSTATE_CORRUPT, "%s", health.cause.message)
                                                : OPTSTATE_OK;
}

static optstate_status gather_shares(const sharing *work, optstate_error *error) {
    ost_listings_keep();
    const optstate_status status = check_sizes(work, error);
    ost_listings_release();
    return status == OPTSTATE_OK && work->job->writer->commit_file ? commit(work, error) : status;
}

/* Files that are gone are written again here, so that it takes only this part to end the job. */
static optstate_status complete(const sharing *work, uint64_t saved_bytes, optstate_error *error) {
    ost_conversion *job = work->job;
    OST_TRY(ost_conversion_watch_source(job, error));
    optstate_status status = gather_shares(work, error);
    if (status == OPTSTATE_IO || status == OPTSTATE_CORRUPT) {
        for (int part = 0; part < job->options->parts; part++) {
            OST_TRY(write_share(work, part, saved_bytes, error));
        }
        status = gather_shares(work, error);
    }
    OST_TRY(status);
    OST_TRY(ost_part_records_adopt_reads(&work->records, error));
    status = ost_conversion_check_source(job, error);
    if (status == OPTSTATE_CORRUPT) {
        ost_error_append(error, " and another --job. Remove %s and %s", work->records.files, work->records.folder);
    }
    OST_TRY(status);
    return job->writer->commit_file ? OPTSTATE_OK : write_files(work, NO_PART, error);
}

/* On a disk the folder first leaves its name. After an exchange it holds the old checkpoint, which no later run of a
 * part may take for the new one. */
static optstate_status publish(sharing *work, optstate_error *error) {
    ost_conversion *job = work->job;
    ost_arena *arena = &job->state->arena;
    ost_destination *destination = &job->destination;
    const char *files = work->records.files;
    OST_TRY(job->writer->commit_file ? ost_conversion_list_saved_files(job, files, error) : OPTSTATE_OK);
    if (optstate_path_is_url(files) && !job->namesakes.count) {
        OST_TRY(ost_claimed_folder_begin(arena, destination, job->writer, files, &job->claimed, error));
    } else if (job->namesakes.count) {
        destination->temporary = files;
    } else {
        const char *last = ost_arena_printf(arena, "%s-last", files);
        OST_NEED(last, error);
        OST_TRY(ost_path_remove_tree(last, error));
        OST_TRY(ost_replacement_try_link(arena, &destination->replacement, last, error));
        OST_TRY(ost_path_rename(files, last, error));
        destination->temporary = last;
    }
    OST_TRY(ost_conversion_publish(job, 0, error));
    return ost_part_records_remove(&work->records, error);
}

static optstate_status run_part(sharing *work, uint64_t saved_bytes, optstate_error *error) {
    ost_conversion *job = work->job;
    bool has_own = false, is_published = false;
    int missing = 0;
    OST_TRY(deal_files(work, error));
    OST_TRY(hash_plan(job, &work->records.plan, error));
    OST_TRY(ost_part_records_open(&work->records, &has_own, error));
    if (!has_own) {
        OST_TRY(ost_conversion_watch_source(job, error));
        OST_TRY(write_share(work, job->options->part, saved_bytes, error));
        OST_TRY(ost_conversion_check_other_sources(job, error));
        OST_TRY(ost_part_records_add(&work->records, error));
    }
    OST_TRY(ost_part_records_claim_last(&work->records, &missing, &is_published, error));
    if (job->options->parts_left) {
        *job->options->parts_left = missing;
    }
    if (is_published) {
        return job->writer->commit_file ? ost_conversion_list_saved_files(job, job->destination.path, error)
                                        : OPTSTATE_OK;
    }
    OST_TRY(missing ? OPTSTATE_OK : complete(work, saved_bytes, error));
    return missing ? OPTSTATE_OK : publish(work, error);
}

optstate_status ost_convert_part(ost_conversion *job, uint64_t saved_bytes, optstate_error *error) {
    sharing work = {job, {job->state, job->options, &job->destination}};
    const optstate_status status = run_part(&work, saved_bytes, error);
    ost_part_records_close(&work.records);
    return status;
}

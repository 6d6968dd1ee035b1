/* Saving from start to end, and how ranks with no communicator meet through the folder. */
#include <errno.h>
#include <time.h>

#include "base/checked.h"
#include "formats/native/files.h"
#include "formats/native/part.h"
#include "formats/registry.h"
#include "io/listings.h"

#define SHORTEST_PAUSE_SECONDS 0.0005
#define SHORTEST_URL_PAUSE_SECONDS 0.02
#define LONGEST_PAUSE_SECONDS 0.5
#define MOST_RANKS_NAMED 8

typedef struct rendezvous {
    const char *folder;
    const optstate_save_options *options;
    bool told_by_another; /* the failure is one that another rank reported */
} rendezvous;

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static optstate_status check_failure_note(ost_arena *scratch, rendezvous *meet, optstate_error *error) {
    const char *path = ost_path_join(scratch, meet->folder, ost_failure_name(scratch, &meet->options->id));
    OST_NEED(path, error);
    ost_file_info info;
    OST_TRY(ost_file_stat(path, &info, error));
    if (!info.exists) {
        return OPTSTATE_OK;
    }
    meet->told_by_another = true;
    const char *note = "";
    OST_IGNORE(ost_file_slurp(scratch, path, 2 * sizeof error->message, &note, NULL, NULL));
    if (*note < '0' + OPTSTATE_BAD_ARGUMENT || *note > '0' + OPTSTATE_CANCELLED) {
        return OST_FAIL(error, OPTSTATE_IO, "%s: the save failed on another rank; its own error says why",
                        meet->folder);
    }
    const optstate_status status = (optstate_status)(*note - '0');
    return OST_FAIL(error, status, "%s", note + 1);
}

static void leave_failure_note(const rendezvous *meet, optstate_status status, const optstate_error *error) {
    ost_arena scratch = {0};
    ost_buffer note = {0};
    ost_buffer_printf(&note, "%dthe save failed on rank %d: %s", (int)status, meet->options->rank, error->message);
    const char *name = ost_failure_name(&scratch, &meet->options->id);
    const char *path = ost_path_join(&scratch, meet->folder, name);
    OST_IGNORE(ost_folder_create(meet->folder, NULL));
    /* A full disk may still take an empty file. */
    if (path && ost_publish_file(&scratch, meet->folder, meet->options, name, &note, NULL) != OPTSTATE_OK) {
        OST_IGNORE(ost_file_store(path, "", 0, NULL));
    }
    ost_buffer_release(&note);
    ost_arena_release(&scratch);
}

/* Rank 0 waits for every part. `awaited` gets the ranks that it lacks, and stays empty once there are none. */
static optstate_status look_for_parts(ost_arena *scratch, const rendezvous *meet, ost_buffer *awaited,
                                      optstate_error *error) {
    ost_value *entries;
    OST_TRY(ost_folder_list(scratch, meet->folder, &entries, error));
    for (int rank = 0, missing = 0; rank < meet->options->ranks && missing <= MOST_RANKS_NAMED; rank++) {
        const char *name = ost_part_name(scratch, &meet->options->id, rank);
        OST_NEED(name, error);
        if (ost_map_get(entries, name)) {
            continue;
        }
        if (++missing > MOST_RANKS_NAMED) {
            ost_buffer_text(awaited, " and more");
        } else {
            ost_buffer_printf(awaited, "%s %d", missing == 1 ? "the part of rank" : ",", rank);
        }
    }
    return OPTSTATE_OK;
}

/* The others wait for their own part to go, which is the last thing that a commit does. */
static optstate_status look_for_commit(ost_arena *scratch, const rendezvous *meet, ost_buffer *awaited,
                                       optstate_error *error) {
    const optstate_save_options *options = meet->options;
    const char *path = ost_path_join(scratch, meet->folder, ost_part_name(scratch, &options->id, options->rank));
    OST_NEED(path, error);
    /* NFS answers a stat from its cache for up to a minute, and an open from the server. */
    ost_file part;
    const optstate_status opened = ost_file_open_read(path, &part, NULL, error);
    if (opened == OPTSTATE_OK) {
        ost_file_close(&part);
        ost_buffer_text(awaited, "rank 0 to commit it");
        return OPTSTATE_OK;
    }
    if (opened != OPTSTATE_CORRUPT && errno != ESTALE) {
        return opened;
    }
    ost_folder_revalidate(meet->folder, false);
    optstate_save_id committed;
    OST_TRY(ost_committed_id(scratch, meet->folder, &committed, error));
    if (!ost_same_id(&committed, &options->id)) {
        return OST_FAIL(error, OPTSTATE_IO,
                        "%s: another job replaced this save, or swept it as abandoned; give each job its own folder",
                        meet->folder);
    }
    return OPTSTATE_OK;
}

static optstate_status look_once(rendezvous *meet, bool last_chance, bool *done, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_buffer awaited = {0};
    ost_folder_revalidate(meet->folder, meet->options->rank == 0);
    OST_TRY_CLEANUP(check_failure_note(&scratch, meet, error));
    OST_TRY_CLEANUP((meet->options->rank == 0 ? look_for_parts : look_for_commit)(&scratch, meet, &awaited, error));
    OST_TRY_CLEANUP(ost_buffer_check(&awaited, error));
    *done = awaited.size == 0;
    if (!*done && last_chance) {
        status =
            OST_FAIL(error, OPTSTATE_IO,
                     "%s: the save timed out after waiting %g s for %s; a rank has died or cannot see this folder. "
                     "Any earlier checkpoint there is untouched",
                     meet->folder, meet->options->timeout_seconds, awaited.data);
    }
cleanup:
    ost_buffer_release(&awaited);
    ost_arena_release(&scratch);
    return status;
}

static optstate_status wait_for_others(rendezvous *meet, optstate_error *error) {
    const double start = seconds_now();
    for (;;) {
        const double waited = seconds_now() - start;
        bool done = false;
        OST_TRY(look_once(meet, waited >= meet->options->timeout_seconds, &done, error));
        if (done) {
            return OPTSTATE_OK;
        }
        /* The pause adds a few percent to the wait at most, and many ranks do not flood a shared file system. */
        const double shortest =
            optstate_path_is_url(meet->folder) ? SHORTEST_URL_PAUSE_SECONDS : SHORTEST_PAUSE_SECONDS;
        const double pause = OST_MIN(shortest * (1 + meet->options->ranks / 8.0) + waited / 32, LONGEST_PAUSE_SECONDS);
        nanosleep(&(struct timespec){0, (long)(pause * 1e9)}, NULL);
    }
}

optstate_status ost_save_conclude(const char *folder, const optstate_save_options *options, optstate_status status,
                                  optstate_error *error) {
    rendezvous meet = {folder, options};
    const bool published = status == OPTSTATE_OK;
    if (published && options->ranks > 1) {
        status = wait_for_others(&meet, error);
    }
    if (status == OPTSTATE_OK && options->rank == 0) {
        status = optstate_save_commit(folder, options, error);
    }
    if (status == OPTSTATE_OK) {
        return OPTSTATE_OK;
    }
    /* The note comes after the withdrawal, which frees the space for it and settles a race with the commit. */
    if (ost_save_withdraw(folder, options) && published && options->rank != 0 && !meet.told_by_another) {
        return ost_folder_sync(folder, error); /* rank 0 may not have come to that yet */
    }
    if (options->ranks > 1 && !meet.told_by_another) {
        leave_failure_note(&meet, status, error);
    }
    return status;
}

optstate_status ost_part_check_folder(ost_part *part, optstate_error *error) {
    if (part->options.rank != 0) {
        return OPTSTATE_OK;
    }
    ost_file_info manifest = {0};
    ost_listings_keep();
    optstate_status status = ost_format_refuse_sharing(ost_format_default(), part->folder, error);
    if (status == OPTSTATE_OK && optstate_path_is_url(part->folder)) {
        status = ost_file_stat(ost_path_join(&part->arena, part->folder, OST_MANIFEST_NAME), &manifest, error);
    }
    ost_listings_release();
    part->manifest.replaces = manifest.stamp;
    return status;
}

static optstate_status write_part(ost_state *state, const char *folder, const optstate_save_options *options,
                                  optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_part part = {.options = *options};
    OST_TRY_CLEANUP(ost_part_plan(&part, state, folder, error));
    OST_TRY_CLEANUP(ost_part_check_folder(&part, error));
    OST_TRY_CLEANUP(ost_part_write_unstable(&part, folder, error));
    OST_TRY_CLEANUP(ost_part_write_stable(&part, folder, &options->reuse, error));
    status = ost_part_publish(&part, folder, error);
cleanup:
    ost_part_release(&part);
    return status;
}

optstate_status optstate_save_part(optstate_state *state, const char *path, const optstate_save_options *options,
                                   optstate_error *error) {
    optstate_save_options settled;
    OST_TRY(ost_save_options_settle(path, options, false, &settled, error));
    const optstate_status status = write_part(state, path, &settled, error);
    if (status != OPTSTATE_OK) {
        ost_save_withdraw(path, &settled);
    }
    return status;
}

optstate_status optstate_save(optstate_state *state, const char *path, const optstate_save_options *options,
                              optstate_error *error) {
    optstate_error unwanted;
    error = error ? error : &unwanted;
    optstate_save_options settled;
    OST_TRY(ost_save_options_settle(path, options, true, &settled, error));
    return ost_save_conclude(path, &settled, write_part(state, path, &settled, error), error);
}

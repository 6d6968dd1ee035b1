#include "run/claimed_folder.h"

#include <string.h>

#include "base/pool.h"
#include "formats/registry.h"
#include "io/folder.h"
#include "io/requests.h"

static bool is_beside(const char *name) {
    return *name && strcmp(name, ".") != 0;
}

static bool writes_in_place(const ost_claimed_folder *folder) {
    return folder->path == folder->destination->path;
}

static optstate_status remove_beside(const ost_claimed_folder *folder, const char *name, optstate_error *error) {
    return is_beside(name) && !(folder->written && strcmp(name, folder->written) == 0)
               ? ost_path_remove_tree(ost_path_join(folder->arena, folder->destination->parent, name), error)
               : OPTSTATE_OK;
}

static bool is_of_a_checkpoint(const ost_value *formats, const char *name) {
    for (size_t i = 0; i < formats->count; i++) {
        const char *format = ost_value_as_string(formats->items[i]);
        if (format && ost_format_place(ost_format_named(format), name) != OST_NOT_OWN) {
            return true;
        }
    }
    return false;
}

/* Removes the files of the formats that the claim lists, the markers before the rest. The user's other files stay. */
static optstate_status clear(const ost_claimed_folder *folder, const ost_value *markers, optstate_error *error) {
    ost_arena *arena = folder->arena;
    const char *path = folder->destination->path;
    ost_value *files = NULL, *rounds[] = {ost_value_new(arena, OPTSTATE_MAP), ost_value_new(arena, OPTSTATE_MAP)};
    OST_NEED(rounds[0] && rounds[1], error);
    OST_TRY(ost_url_list_files(arena, path, &files, error));
    for (uint32_t i = 0; i < files->count; i++) {
        ost_value *name = files->keys[i];
        if (ost_map_find(markers, name) || is_of_a_checkpoint(folder->lease.claim.formats, name->text)) {
            OST_NEED(ost_map_put(arena, rounds[!ost_map_find(markers, name)], name, name), error);
        }
    }
    OST_TRY(ost_files_remove(path, rounds[0], error));
    return ost_files_remove(path, rounds[1], error);
}

/* Another conversion may have run from start to end since the destination was looked at. */
static optstate_status check_unchanged(const ost_claimed_folder *folder, optstate_error *error) {
    const ost_destination *destination = folder->destination;
    ost_value *files = NULL;
    OST_TRY(ost_url_list_files(folder->arena, destination->path, &files, error));
    ost_map_remove(files, OST_CLAIM_NAME);
    if (destination->files ? !ost_value_equal(files, destination->files) : files->count > 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "something else wrote to %s just now; it was left as it is",
                        destination->given);
    }
    return OPTSTATE_OK;
}

static optstate_status make_claim(ost_claimed_folder *folder, ost_claim *claim, optstate_error *error) {
    ost_arena *arena = folder->arena;
    const ost_destination *destination = folder->destination;
    const ost_claim *before = &destination->claim;
    const ost_format *old = before->info.exists ? NULL : destination->replacement.old;
    ost_value *formats =
        before->info.exists ? ost_value_copy(arena, before->formats) : ost_value_new(arena, OPTSTATE_LIST);
    const char *name = NULL;
    OST_NEED((!old || ost_list_append(arena, formats, ost_value_string(arena, old->name))) &&
                 ost_list_append(arena, formats, ost_value_string(arena, folder->target->name)),
             error);
    OST_TRY(ost_destination_name_unfinished(arena, destination, &name, error));
    const char *id = strrchr(name, '-') + 1;
    name = folder->written ? folder->written : name;
    folder->whole_before = before->info.exists ? before->whole : old ? "." : "";
    /* A save refuses a folder that is claimed. */
    const bool is_in_place = !*folder->whole_before && !folder->target->commit_file && !folder->written;
    if (!is_in_place && strcmp(destination->parent, destination->path) == 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s is the top of a bucket, which cannot be replaced; write to a folder inside it",
                        destination->given);
    }
    OST_NEED(folder->path = is_in_place ? destination->path : ost_path_join(arena, destination->parent, name), error);
    *claim = (ost_claim){before->info, id, 0, folder->whole_before, is_in_place ? "" : name, formats};
    return OPTSTATE_OK;
}

static optstate_status release(ost_claimed_folder *folder, optstate_error *error) {
    ost_lease_end(&folder->lease);
    return ost_path_remove(ost_path_join(folder->arena, folder->destination->path, OST_CLAIM_NAME), error);
}

optstate_status ost_claimed_folder_begin(ost_arena *arena, const ost_destination *destination, const ost_format *target,
                                         const char *written, ost_claimed_folder *folder, optstate_error *error) {
    const ost_claim *before = &destination->claim;
    ost_claim claim;
    *folder = (ost_claimed_folder){arena, destination, target};
    OST_NEED(!written || (folder->written = ost_path_name(arena, written)), error);
    OST_TRY(make_claim(folder, &claim, error));
    OST_TRY(ost_lease_take(&folder->lease, destination->path, destination->given, &claim, error));
    if (!before->info.exists) {
        const optstate_status status = check_unchanged(folder, error);
        OST_IGNORE(status == OPTSTATE_OK ? OPTSTATE_OK : release(folder, NULL));
        return status;
    }
    OST_TRY(strcmp(before->writing, before->whole) != 0 ? remove_beside(folder, before->writing, error) : OPTSTATE_OK);
    return *before->whole ? OPTSTATE_OK : clear(folder, NULL, error);
}

typedef struct copying {
    const ost_claimed_folder *folder;
    const ost_value *files;
    const ost_value *markers;
    bool takes_markers;
} copying;

static optstate_status copy_file(void *context, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const copying *work = context;
    const ost_value *name = work->files->keys[index];
    if (work->folder->lease.is_lost || (ost_map_find(work->markers, name) != NULL) != work->takes_markers) {
        return OPTSTATE_OK;
    }
    ost_arena scratch = {0};
    const optstate_status status =
        ost_file_copy(ost_path_join(&scratch, work->folder->path, name->text),
                      ost_path_join(&scratch, work->folder->destination->path, name->text), error);
    ost_arena_release(&scratch);
    return status;
}

static optstate_status copy_over(ost_claimed_folder *folder, const ost_output *output, optstate_error *error) {
    ost_arena *arena = folder->arena;
    ost_value *files = NULL, *markers = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(markers && (!folder->target->commit_file || ost_map_branch(arena, markers, folder->target->commit_file)),
             error);
    for (const ost_output_file *file = output->first; file; file = file->next) {
        OST_NEED(!file->is_marker || ost_map_branch(arena, markers, file->name), error);
    }
    OST_TRY(ost_url_list_files(arena, folder->path, &files, error));
    folder->is_switched = true;
    OST_TRY(ost_lease_renew(&folder->lease, folder->lease.claim.writing, error));
    OST_TRY(remove_beside(folder, folder->whole_before, error));
    OST_TRY(clear(folder, markers, error));
    for (int takes_markers = 0; takes_markers <= 1; takes_markers++) {
        copying work = {folder, files, markers, takes_markers};
        OST_TRY(ost_pool_run(OST_REQUESTS_AT_ONCE / 2, files->count, copy_file, &work, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_claimed_folder_publish(ost_claimed_folder *folder, const ost_output *output,
                                           optstate_error *error) {
    OST_TRY(writes_in_place(folder) ? OPTSTATE_OK : copy_over(folder, output, error));
    /* The claim goes last, so that it names the folder beside until that is gone. */
    folder->is_switched = true;
    OST_TRY(ost_lease_renew(&folder->lease, ".", error));
    OST_TRY(remove_beside(folder, folder->lease.claim.writing, error));
    return release(folder, error);
}

static optstate_status undo(ost_claimed_folder *folder, const ost_output *output) {
    OST_TRY(ost_lease_renew(&folder->lease, NULL, NULL));
    OST_TRY(remove_beside(folder, folder->lease.claim.writing, NULL));
    if (!*folder->whole_before) {
        ost_value *written = ost_value_new(folder->arena, OPTSTATE_MAP);
        for (const ost_output_file *file = output->first; file && writes_in_place(folder); file = file->next) {
            OST_NEED(ost_map_branch(folder->arena, written, file->name), NULL);
        }
        OST_TRY(clear(folder, written, NULL));
    }
    return is_beside(folder->whole_before) ? OPTSTATE_OK : release(folder, NULL);
}

void ost_claimed_folder_abandon(ost_claimed_folder *folder, const ost_output *output, optstate_error *error) {
    if (folder->lease.is_renewing && !folder->is_switched) {
        OST_IGNORE(undo(folder, output));
    } else if (folder->is_switched && !folder->lease.is_lost) {
        ost_error_append(error, "\nThe new files are written, and nothing is lost. To finish, %s",
                         folder->written ? "run this part again" : "convert again with --force");
    }
    ost_lease_end(&folder->lease);
}

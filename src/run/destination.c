#include "run/destination.h"

#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "formats/registry.h"
#include "io/access.h"
#include "io/folder.h"
#include "io/listings.h"
#include "optstate/save.h"

static bool lies_in(const char *path, const char *folder) {
    const size_t size = strlen(folder);
    return ost_starts_with(path, folder) && (path[size] == '/' || !path[size] || size == 1);
}

typedef struct source_files {
    ost_arena *arena;
    ost_value *paths;
    const char *last;
    bool failed;
} source_files;

static void note_file(void *context, const optstate_place *place) {
    source_files *files = context;
    if (place->file && place->file != files->last && !ost_map_get(files->paths, place->file)) {
        files->failed |= !ost_map_set(files->arena, files->paths, place->file, ost_value_bool(files->arena, true));
    }
    files->last = place->file;
}

/* The source's files may be symbolic links into the destination. */
static optstate_status check_source_files(ost_state *state, const ost_destination *destination, optstate_error *error) {
    source_files files = {.arena = &state->arena, .paths = ost_value_new(&state->arena, OPTSTATE_MAP)};
    for (size_t i = 0; i < state->leaves->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(state->leaves->items[i]);
        OST_TRY(tensor ? optstate_tensor_places(tensor, note_file, &files, error) : OPTSTATE_OK);
    }
    OST_NEED(files.paths && !files.failed, error);
    for (size_t i = 0; i < files.paths->count; i++) {
        const char *file = NULL;
        OST_TRY(ost_path_resolve(&state->arena, files.paths->keys[i]->text, &file, error));
        if (lies_in(file, destination->path)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the source's file %s is kept in %s; write somewhere else",
                            files.paths->keys[i]->text, destination->given);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_destination_check_source(ost_state *state, const ost_destination *destination,
                                             optstate_error *error) {
    if (!state->path) {
        return OPTSTATE_OK;
    }
    const char *source = NULL;
    ost_file_info info;
    OST_TRY(ost_path_resolve(&state->arena, state->path, &source, error));
    OST_TRY(ost_path_info(source, &info, error));
    const ost_file_info *found = &destination->found;
    const bool is_same = strcmp(source, destination->path) == 0 ||
                         (found->inode && found->device == info.device && found->inode == info.inode);
    const char *relation = is_same                              ? "is"
                           : lies_in(destination->path, source) ? "lies inside"
                           : lies_in(source, destination->path) ? "holds"
                                                                : NULL;
    if (relation) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the destination %s %s the source %s, which is never changed; write somewhere else",
                        destination->given, relation, state->path);
    }
    return found->exists ? check_source_files(state, destination, error) : OPTSTATE_OK;
}

optstate_status ost_destination_name(ost_arena *arena, const char *path, ost_destination *destination,
                                     optstate_error *error) {
    *destination = (ost_destination){.given = path};
    OST_TRY(ost_path_resolve(arena, path, &destination->path, error));
    destination->name = ost_path_name(arena, destination->path);
    destination->parent = ost_path_parent(arena, destination->path);
    OST_NEED(destination->name && destination->parent, error);
    return OPTSTATE_OK;
}

static optstate_status look(ost_state *state, const char *path, bool force, ost_destination *destination,
                            optstate_error *error) {
    OST_TRY(ost_destination_name(&state->arena, path, destination, error));
    OST_TRY(ost_path_info(destination->path, &destination->found, error));
    OST_TRY(ost_destination_check_source(state, destination, error));
    if (!destination->found.exists) {
        return OPTSTATE_OK;
    }
    if (!destination->found.is_folder && !destination->found.is_regular) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is a pipe or a device; write to a file or a folder", path);
    }
    if (!force) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s already exists; pass --force to replace it", path);
    }
    const ost_format *format = NULL;
    ost_bid bid = OST_BID_NO;
    OST_TRY(ost_format_of_path(destination->path, &format, &bid, error));
    /* A checkpoint may be too damaged to recognise, and is then known by its name. */
    if (destination->found.is_regular && destination->found.size && !format && !ost_format_of_ending(path)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s is a file other than a checkpoint, and --force replaces only a checkpoint; write somewhere "
                        "else, or remove the file yourself",
                        path);
    }
    if (destination->found.is_folder && optstate_path_is_url(path)) {
        ost_value *files = NULL;
        OST_TRY(ost_claim_read(&state->arena, destination->path, &destination->claim, error));
        OST_TRY(ost_url_list_files(&state->arena, destination->path, &files, error));
        destination->files = files;
    }
    destination->is_in_place =
        destination->found.is_folder && format && format->commit_file && !destination->claim.info.exists;
    destination->replacement = (ost_replacement){path, destination->path, format};
    return OPTSTATE_OK;
}

optstate_status ost_destination_look(ost_state *state, const char *path, bool force, ost_destination *destination,
                                     optstate_error *error) {
    ost_listings_keep();
    const optstate_status status = look(state, path, force, destination, error);
    ost_listings_release();
    return status;
}

optstate_status ost_destination_check_still_free(const ost_destination *destination, optstate_error *error) {
    ost_file_info now = {0};
    OST_TRY(destination->found.exists ? OPTSTATE_OK : ost_path_info(destination->path, &now, error));
    if (now.exists) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "something else made %s during the conversion; it was left as it is", destination->given);
    }
    return OPTSTATE_OK;
}

optstate_status ost_destination_check_replaceable(ost_arena *arena, ost_destination *destination,
                                                  const ost_format *target, const ost_value *files, bool is_one_file,
                                                  optstate_error *error) {
    const bool is_url = optstate_path_is_url(destination->path);
    if (is_url && destination->found.exists && destination->found.is_folder == is_one_file) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s is a %s, which in a bucket cannot be replaced by a %s; write somewhere else, or remove it",
                        destination->given, is_one_file ? "folder" : "file", is_one_file ? "file" : "folder");
    }
    /* A claim says what a conversion has left there. */
    if (!destination->found.is_folder || destination->claim.info.exists) {
        return OPTSTATE_OK;
    }
    destination->replacement.written = files;
    ost_listings_keep();
    const optstate_status status = ost_replacement_survey(arena, &destination->replacement, target, error);
    ost_listings_release();
    if (status != OPTSTATE_OK || is_url) {
        return status;
    }
    ost_file_info parent;
    OST_TRY(ost_path_info(destination->parent, &parent, error));
    if (parent.device != destination->found.device) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s is a mount point, which cannot be replaced; write to a new folder inside it",
                        destination->given);
    }
    return OPTSTATE_OK;
}

optstate_status ost_destination_check_room(ost_arena *arena, const ost_destination *destination, uint64_t bytes,
                                           optstate_error *error) {
    if (optstate_path_is_url(destination->path)) {
        return OPTSTATE_OK;
    }
    const char *folder = destination->found.is_folder ? destination->path : destination->parent;
    ost_file_info info;
    OST_TRY(ost_path_info(folder, &info, error));
    while (!info.exists && strlen(folder) > 1) {
        OST_NEED(folder = ost_path_parent(arena, folder), error);
        OST_TRY(ost_path_info(folder, &info, error));
    }
    if (!info.is_folder) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "cannot write %s: %s is not a folder", destination->given,
                        folder);
    }
    if (ost_folder_is_read_only(folder)) {
        return OST_FAIL(error, OPTSTATE_IO,
                        "cannot write %s: the folder %s is read-only for this user; write somewhere else, or change "
                        "its permissions",
                        destination->given, folder);
    }
    uint64_t free_bytes = 0;
    OST_TRY(ost_folder_free_bytes(folder, &free_bytes, error));
    if (bytes > free_bytes) {
        return OST_FAIL(error, OPTSTATE_IO,
                        "not enough free space for %s: it needs %" PRIu64 " MiB, and %s has %" PRIu64
                        " MiB free%s; make room, or write to another disk",
                        destination->given, OST_DIV_UP(bytes, OST_MIB), folder, free_bytes / OST_MIB,
                        destination->found.exists ? " (the old one stays until the new one is whole)" : "");
    }
    return OPTSTATE_OK;
}

static const char *unfinished_prefix(ost_arena *arena, const ost_destination *destination) {
    /* A bucket takes only whole characters. */
    int size = (int)OST_MIN(strlen(destination->name), 100);
    while (size > 0 && (destination->name[size] & 0xC0) == 0x80) {
        size--;
    }
    return ost_arena_printf(arena, ".%.*s.unfinished-", size, destination->name);
}

const char *ost_destination_beside(ost_arena *arena, const ost_destination *destination, const char *ending) {
    const char *prefix = ending ? unfinished_prefix(arena, destination) : NULL;
    return prefix ? ost_path_join(arena, destination->parent, ost_arena_printf(arena, "%s%s", prefix, ending)) : NULL;
}

optstate_status ost_destination_name_unfinished(ost_arena *arena, const ost_destination *destination, const char **name,
                                                optstate_error *error) {
    const char *prefix = unfinished_prefix(arena, destination);
    optstate_save_id id;
    uint64_t random = 0;
    OST_TRY(optstate_save_id_create(&id, error));
    memcpy(&random, id.bytes, sizeof random);
    OST_NEED(prefix && (*name = ost_arena_printf(arena, "%s%016" PRIx64, prefix, random)), error);
    return OPTSTATE_OK;
}

optstate_status ost_destination_prepare(ost_state *state, ost_destination *destination, optstate_error *error) {
    ost_arena *arena = &state->arena;
    const char *prefix = unfinished_prefix(arena, destination);
    OST_NEED(prefix, error);
    OST_TRY(ost_folder_create(destination->parent, error));
    ost_value *siblings = NULL;
    OST_TRY(ost_folder_list(arena, destination->parent, &siblings, error));
    for (size_t i = 0; i < siblings->count; i++) {
        if (ost_starts_with(siblings->keys[i]->text, prefix)) {
            OST_TRY(ost_state_warn(state, error,
                                   "%s/%s is left from a conversion that was killed, unless it still "
                                   "runs; delete it to free its space",
                                   destination->parent, siblings->keys[i]->text));
        }
    }
    const char *name = NULL;
    OST_TRY(ost_destination_name_unfinished(arena, destination, &name, error));
    OST_NEED(destination->temporary = ost_path_join(arena, destination->parent, name), error);
    return ost_replacement_try_link(arena, &destination->replacement, destination->temporary, error);
}

/* Where the file system cannot swap two paths, there is a moment in which the old one has only its other name. */
static optstate_status replace_in_two_steps(ost_arena *arena, const ost_destination *destination, const char **old,
                                            optstate_error *error) {
    const char *suffix = strrchr(destination->temporary, '-');
    OST_NEED(*old = ost_arena_printf(arena, "%s/%.100s.replaced%s", destination->parent, destination->name, suffix),
             error);
    OST_TRY(ost_path_rename(destination->path, *old, error));
    const optstate_status status = ost_path_rename(destination->temporary, destination->path, error);
    if (status != OPTSTATE_OK && ost_path_rename(*old, destination->path, NULL) != OPTSTATE_OK) {
        ost_error_append(error, "; what was there is now %s", *old);
    }
    return status;
}

optstate_status ost_destination_publish(ost_state *state, ost_destination *destination, optstate_error *error) {
    ost_file_info now;
    ost_file_info made;
    OST_TRY(ost_path_info(destination->path, &now, error));
    OST_TRY(ost_path_info(destination->temporary, &made, error));
    OST_TRY(now.exists ? ost_destination_check_still_free(destination, error) : OPTSTATE_OK);
    if (now.is_folder && !destination->found.is_folder) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "something else made %s a folder during the conversion; it was left as it is",
                        destination->given);
    }
    OST_TRY(now.is_folder && made.is_folder
                ? ost_replacement_link(&destination->replacement, destination->temporary, error)
                : OPTSTATE_OK);
    const char *old = NULL;
    if (!now.exists || (now.is_regular && made.is_regular)) {
        OST_TRY(ost_path_rename(destination->temporary, destination->path, error));
    } else {
        old = destination->temporary;
        const optstate_status status = ost_path_exchange(destination->temporary, destination->path, error);
        OST_TRY(status == OPTSTATE_UNSUPPORTED ? replace_in_two_steps(&state->arena, destination, &old, error)
                                               : status);
    }
    destination->temporary = NULL;
    /* The old one goes only once the new name is on the disk. */
    const optstate_status status = ost_folder_sync(destination->parent, error);
    if (old && status != OPTSTATE_OK) {
        ost_error_append(error, "; the checkpoint that was replaced is kept as %s", old);
    } else if (old && (now.is_folder ? ost_replacement_remove_old(&destination->replacement, old, NULL)
                                     : ost_path_remove(old, NULL)) != OPTSTATE_OK) {
        return ost_state_warn(state, error, "%s is left from what was replaced; look through it, and delete it", old);
    }
    return status;
}

void ost_destination_discard(const ost_destination *destination) {
    if (destination->temporary) {
        OST_IGNORE(ost_path_remove_tree(destination->temporary, NULL));
    }
}

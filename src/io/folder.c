#include "io/folder.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "io/listings.h"
#include "io/requests.h"
#include "io/system.h"

optstate_status ost_path_info(const char *path, ost_file_info *info, optstate_error *error) {
    if (!optstate_path_is_url(path)) {
        return ost_file_stat(path, info, error);
    }
    ost_address address;
    *info = (ost_file_info){0};
    OST_TRY(ost_address_of(path, &address, error));
    return ost_listed_path(&address, info, error);
}

optstate_status ost_link_info(const char *path, ost_file_info *info, optstate_error *error) {
    return optstate_path_is_url(path) ? ost_path_info(path, info, error)
                                      : ost_examine(path, AT_SYMLINK_NOFOLLOW, info, error);
}

optstate_status ost_path_rename(const char *from, const char *to, optstate_error *error) {
    ost_address source, target;
    OST_TRY(ost_address_of(from, &source, error));
    OST_TRY(ost_address_of(to, &target, error));
    if (!source.store->rename) {
        OST_TRY(ost_file_copy(from, to, error));
        return ost_path_remove(from, error);
    }
    ost_listings_forget();
    return OST_STORE_CALL(source.store, rename, error, source.path, target.path);
}

optstate_status ost_file_store_whole(const char *path, const char *draft, const void *data, size_t size,
                                     optstate_error *error) {
    if (!draft || optstate_path_is_url(path)) {
        return ost_file_store(path, data, size, error);
    }
    optstate_status status = ost_file_store(draft, data, size, error);
    status = status == OPTSTATE_OK ? ost_path_rename(draft, path, error) : status;
    if (status != OPTSTATE_OK) {
        OST_IGNORE(ost_path_remove(draft, NULL));
    }
    return status;
}

optstate_status ost_path_exchange(const char *a, const char *b, optstate_error *error) {
    ost_io_call call = {OST_IO_EXCHANGE, a, b};
    int result;
    OST_SYSTEM_CALL(result, &call, renameat2(AT_FDCWD, a, AT_FDCWD, b, RENAME_EXCHANGE));
    if (result < 0 && (errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: this file system cannot swap two paths", b);
    }
    return result < 0 ? OST_FAIL_ERRNO(error, errno, "cannot put %s in the place of %s", a, b) : OPTSTATE_OK;
}

optstate_status ost_path_remove(const char *path, optstate_error *error) {
    ost_address address;
    OST_TRY(ost_address_of(path, &address, error));
    ost_listings_forget();
    return OST_STORE_CALL(address.store, remove, error, &address.path, 1);
}

optstate_status ost_files_remove(const char *folder, const ost_value *names, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_address address;
    OST_TRY(ost_address_of(folder, &address, error));
    const char **paths = OST_NEW(&scratch, const char *, names->count + 1);
    OST_NEED_CLEANUP(paths, error);
    for (uint32_t i = 0; i < names->count; i++) {
        OST_NEED_CLEANUP(paths[i] = ost_path_join(&scratch, address.path, names->keys[i]->text), error);
    }
    ost_listings_forget();
    status = names->count ? OST_STORE_CALL(address.store, remove, error, paths, names->count) : OPTSTATE_OK;
cleanup:
    ost_arena_release(&scratch);
    return status;
}

typedef struct tree_listing {
    ost_arena *arena;
    const char *root;
    const char *relative;
    ost_value *files;
} tree_listing;

static optstate_status list_tree(tree_listing listing, optstate_error *error);

static optstate_status add_to_tree(void *context, const char *name, const ost_file_info *info, optstate_error *error) {
    const tree_listing *outer = context;
    ost_arena *arena = outer->arena;
    const char *relative = ost_path_join(arena, outer->relative, name);
    OST_NEED(relative, error);
    if (info->is_folder) {
        return list_tree((tree_listing){arena, outer->root, relative, outer->files}, error);
    }
    OST_NEED(ost_map_set(arena, outer->files, relative, ost_value_int(arena, (int64_t)info->size)), error);
    return OPTSTATE_OK;
}

static optstate_status list_tree(tree_listing listing, optstate_error *error) {
    ost_address address;
    OST_TRY(ost_address_of(ost_path_join(listing.arena, listing.root, listing.relative), &address, error));
    return ost_listed_names(&address, add_to_tree, &listing, error);
}

optstate_status ost_url_list_files(ost_arena *arena, const char *folder, ost_value **files, optstate_error *error) {
    OST_NEED(*files = ost_value_new(arena, OPTSTATE_MAP), error);
    return list_tree((tree_listing){arena, folder, "", *files}, error);
}

optstate_status ost_path_remove_tree(const char *path, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_value *names = NULL;
    if (optstate_path_is_url(path)) {
        OST_TRY_CLEANUP(ost_url_list_files(&scratch, path, &names, error));
        status = ost_files_remove(path, names, error);
        goto cleanup;
    }
    /* With a slash at its end, lstat would follow a link. */
    char *bare = ost_arena_strdup(&scratch, path);
    OST_NEED_CLEANUP(bare, error);
    for (size_t size = strlen(bare); size > 1 && bare[size - 1] == '/'; size--) {
        bare[size - 1] = '\0';
    }
    struct stat facts;
    if (lstat(bare, &facts) == 0 && S_ISDIR(facts.st_mode)) {
        OST_TRY_CLEANUP(ost_folder_list(&scratch, bare, &names, error));
    }
    for (size_t i = 0; i < ost_value_count(names); i++) {
        const char *inner = ost_path_join(&scratch, bare, names->keys[i]->text);
        OST_NEED_CLEANUP(inner, error);
        OST_TRY_CLEANUP(ost_path_remove_tree(inner, error));
    }
    status = ost_path_remove(bare, error);
cleanup:
    ost_arena_release(&scratch);
    return status;
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(ost_value *const *)a)->text, (*(ost_value *const *)b)->text);
}

typedef struct name_listing {
    ost_arena *arena;
    ost_value *names;
} name_listing;

static optstate_status add_name(void *context, const char *name, const ost_file_info *info, optstate_error *error) {
    (void)info;
    const name_listing *listing = context;
    OST_NEED(ost_list_append(listing->arena, listing->names, ost_value_string(listing->arena, name)), error);
    return OPTSTATE_OK;
}

optstate_status ost_folder_list(ost_arena *arena, const char *path, ost_value **names, optstate_error *error) {
    ost_value *found = ost_value_new(arena, OPTSTATE_LIST);
    ost_value *none = ost_value_new(arena, OPTSTATE_NONE);
    *names = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(path && found && none && *names, error);
    ost_address address;
    name_listing listing = {arena, found};
    OST_TRY(ost_address_of(path, &address, error));
    OST_TRY(address.store == &ost_local_store ? OST_STORE_CALL(address.store, list, error, path, add_name, &listing)
                                              : ost_listed_names(&address, add_name, &listing, error));
    if (found->count > 1) {
        qsort(found->items, found->count, sizeof *found->items, compare_names);
    }
    for (uint32_t i = 0; i < found->count; i++) {
        OST_NEED(ost_map_put(arena, *names, found->items[i], none), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_folder_create(const char *path, optstate_error *error) {
    if (optstate_path_is_url(path)) {
        return optstate_path_check(path, error);
    }
    ost_file_info info;
    OST_TRY(ost_path_info(path, &info, error));
    if (info.exists || *path == '\0') {
        return info.is_folder
                   ? OPTSTATE_OK
                   : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "'%s' is not a folder; choose another path", path);
    }
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    const char *parent = ost_path_parent(&scratch, path);
    OST_NEED_CLEANUP(parent, error);
    /* Only a path that ends in dots has a longer parent, and following those would never end. */
    if (strlen(parent) <= strlen(path)) {
        OST_TRY_CLEANUP(ost_folder_create(parent, error));
    }
    ost_io_call call = {OST_IO_MAKE_FOLDER, path};
    int result;
    OST_SYSTEM_CALL(result, &call, mkdir(path, 0777));
    if (result < 0 && errno != EEXIST) {
        OST_TRY_CLEANUP(OST_FAIL_ERRNO(error, errno, "%s: cannot create this folder", path));
    }
    status = ost_folder_sync(parent, error);
cleanup:
    ost_arena_release(&scratch);
    return status;
}

optstate_status ost_folder_sync(const char *path, optstate_error *error) {
    if (optstate_path_is_url(path)) {
        return OPTSTATE_OK;
    }
    ost_file folder;
    if (ost_file_open(path, O_RDONLY | O_DIRECTORY, &folder, error) != OPTSTATE_OK) {
        return errno == EACCES ? OPTSTATE_OK : OPTSTATE_IO; /* a folder that we may enter but not read has no sync */
    }
    ost_io_call call = {OST_IO_SYNC_FOLDER, path};
    int result;
    OST_SYSTEM_CALL(result, &call, fsync(folder.fd));
    const int code = errno;
    ost_file_close(&folder);
    /* Some network file systems have no such call, and make a rename durable by themselves. */
    if (result < 0 && code != EINVAL && code != ENOSYS && code != EOPNOTSUPP) {
        return OST_FAIL_ERRNO(error, code, "%s: cannot sync this folder to the disk", path);
    }
    return OPTSTATE_OK;
}

void ost_folder_revalidate(const char *path, bool touch) {
    ost_file folder;
    if (ost_file_open(path, O_RDONLY | O_DIRECTORY, &folder, NULL) == OPTSTATE_OK) {
        if (touch) {
            futimens(folder.fd, NULL);
        }
        ost_file_close(&folder);
    }
}

void ost_folder_remove_if_empty(const char *path) {
    ost_io_call call = {OST_IO_REMOVE, path};
    int result;
    OST_SYSTEM_CALL(result, &call, optstate_path_is_url(path) ? 0 : rmdir(path));
}

optstate_status ost_folder_free_bytes(const char *path, uint64_t *bytes, optstate_error *error) {
    ost_io_call call = {OST_IO_STAT, path};
    struct statvfs facts = {0};
    int result;
    OST_SYSTEM_CALL(result, &call, statvfs(path, &facts));
    if (result < 0) {
        return OST_FAIL_ERRNO(error, errno, "%s: cannot find its free space", path);
    }
    /* A file system that reports no size at all has no limit that we could know. */
    *bytes = facts.f_blocks ? (uint64_t)facts.f_bavail * facts.f_frsize : UINT64_MAX;
    return OPTSTATE_OK;
}

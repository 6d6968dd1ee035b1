/* The local file system's row of the table of stores. Its listings give names alone, and it has locks in place of
 * conditions. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "io/store.h"
#include "io/system.h"

optstate_status ost_examine(const char *path, int flags, ost_file_info *info, optstate_error *error) {
    ost_io_call call = {OST_IO_STAT, path};
    struct stat facts = {0};
    int result;
    OST_SYSTEM_CALL(result, &call, fstatat(AT_FDCWD, path, &facts, flags));
    *info = result < 0 ? (ost_file_info){0} : ost_file_info_of(&facts);
    if (result < 0 && errno != ENOENT && errno != ENOTDIR) {
        return OST_FAIL_ERRNO(error, errno, "%s: cannot examine it", path);
    }
    return OPTSTATE_OK;
}

static optstate_status stat_file(void *context, const char *path, ost_file_info *info, optstate_error *error) {
    (void)context;
    return ost_examine(path, 0, info, error);
}

static optstate_status read_entries(DIR *folder, const char *path, optstate_entry_fn visit, void *listing,
                                    optstate_error *error) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry) {
            return errno ? OST_FAIL_ERRNO(error, errno, "%s: cannot list it", path) : OPTSTATE_OK;
        }
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) {
            OST_TRY(visit(listing, entry->d_name, NULL, error));
        }
    }
}

static optstate_status list_folder(void *context, const char *path, optstate_entry_fn visit, void *listing,
                                   optstate_error *error) {
    (void)context;
    ost_io_call call = {OST_IO_LIST, path};
    DIR *folder = NULL;
    int result;
    OST_SYSTEM_CALL(result, &call, (folder = opendir(path)) ? 0 : -1);
    if (!folder) {
        return OST_FAIL_ERRNO(error, errno, "%s: cannot list it", path);
    }
    const optstate_status status = read_entries(folder, path, visit, listing, error);
    closedir(folder);
    return status;
}

static optstate_status put_file(void *context, const char *path, const void *data, size_t size,
                                const ost_file_info *expected, bool *is_refused, optstate_error *error) {
    (void)context;
    OST_REQUIRE(!expected, "a store with conditions", error);
    *is_refused = false;
    ost_file file;
    OST_TRY(ost_file_open(path, O_WRONLY | O_CREAT | O_TRUNC, &file, error));
    optstate_status status = ost_file_write(&file, 0, data, size, error);
    if (status == OPTSTATE_OK) {
        status = ost_file_sync(&file, error);
    }
    ost_file_close(&file);
    return status;
}

static optstate_status remove_files(void *context, const char *const *paths, size_t count, optstate_error *error) {
    (void)context;
    for (size_t i = 0; i < count; i++) {
        ost_io_call call = {OST_IO_REMOVE, paths[i]};
        int result;
        OST_SYSTEM_CALL(result, &call, remove(paths[i]));
        if (result < 0 && errno != ENOENT) {
            return OST_FAIL_ERRNO(error, errno, "%s: cannot remove it", paths[i]);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status rename_file(void *context, const char *from, const char *to, optstate_error *error) {
    (void)context;
    ost_io_call call = {OST_IO_RENAME, from, to};
    int result;
    OST_SYSTEM_CALL(result, &call, rename(from, to));
    return result < 0 ? OST_FAIL_ERRNO(error, errno, "cannot rename %s to %s", from, to) : OPTSTATE_OK;
}

const optstate_store ost_local_store = {
    .stat = stat_file, .list = list_folder, .put = put_file, .remove = remove_files, .rename = rename_file};

/* Stores: where files live. A path such as "s3://bucket/run" goes to the store that was registered for its scheme, and
 * every other path to the local file system. The Python package registers s3, gs and az. A C program may add its own.
 *
 * A store holds whole files under names, and has no folders: one exists while a file's name begins with it. A file
 * appears whole or not at all, and is seen by the next call from any process. The functions are called from many
 * threads at once, with whole paths that have no empty, "." or ".." component. They retry what is worth retrying. Any
 * failure is OPTSTATE_IO unless said otherwise, with a message that names the path; `error` is never NULL.
 */
#ifndef OPTSTATE_STORE_H
#define OPTSTATE_STORE_H

#include "optstate/base.h"

typedef struct optstate_file_info {
    bool exists;
    bool is_folder;
    bool is_regular;
    uint64_t size;
    int64_t modified_ns; /* since 1970 */
    uint64_t stamp;      /* changes when the contents do, such as a hash of an ETag; not 0 */
    /* Only local files have these. */
    unsigned mode;
    uint64_t device;
    uint64_t inode;
} optstate_file_info;

/* Takes one entry of a listing. `name` has no '/'. */
typedef optstate_status (*optstate_entry_fn)(void *listing, const char *name, const optstate_file_info *info,
                                             optstate_error *error);
/* Gives a file's bytes. Each call goes on where the last one ended, or starts again at 0. It may read from a store. */
typedef optstate_status (*optstate_fill_fn)(void *writer, uint64_t offset, void *data, size_t size,
                                            optstate_error *error);

typedef struct optstate_store {
    void *context;
    size_t request_bytes; /* the size of read that it likes; 16 MiB by default */

    /* Of a file. One that is known to be missing is no failure, and leaves `info` zero. */
    optstate_status (*stat)(void *context, const char *path, optstate_file_info *info, optstate_error *error);
    /* The files and folders directly inside, in any order. A missing folder has none. */
    optstate_status (*list)(void *context, const char *folder, optstate_entry_fn visit, void *listing,
                            optstate_error *error);
    /* A range that lies inside the file. Unless `stamp` is 0, it fails if that has another by now: with
     * OPTSTATE_CORRUPT if it is missing. The library joins ranges, and keeps many of these calls in flight. */
    optstate_status (*read)(void *context, const char *path, uint64_t stamp, uint64_t offset, void *data, size_t size,
                            optstate_error *error);
    /* Makes or replaces a file, through buffers of about `memory_bytes`. If `fill` fails, the file stays as it was,
     * nothing else is left behind, and that status is returned. */
    optstate_status (*write)(void *context, const char *path, uint64_t size, uint64_t memory_bytes,
                             optstate_fill_fn fill, void *writer, optstate_error *error);
    /* The same for a small file. Unless `expected` is NULL, the file must be missing or have that stamp, as it says;
     * otherwise nothing is written and `*is_refused` is set. After a lost answer it may be set wrongly. */
    optstate_status (*put)(void *context, const char *path, const void *data, size_t size,
                           const optstate_file_info *expected, bool *is_refused, optstate_error *error);
    /* Missing files are no failure. */
    optstate_status (*remove)(void *context, const char *const *paths, size_t count, optstate_error *error);
    /* Inside one bucket. If it is NULL or gives OPTSTATE_UNSUPPORTED, the library reads and writes the file. */
    optstate_status (*copy)(void *context, const char *from, const char *to, uint64_t size, optstate_error *error);
    /* Of a file, in one step. If it is NULL, the library copies and removes. */
    optstate_status (*rename)(void *context, const char *from, const char *to, optstate_error *error);
} optstate_store;

/* Keeps a copy of the table for the life of the process. `scheme` is up to 15 lower-case letters and digits, such as
 * "s3", and has no store yet. There is room for 15 stores. */
OPTSTATE_FALLIBLE optstate_store_register(const char *scheme, const optstate_store *store, optstate_error *error);

/* Whether the path begins with a scheme and "://". */
OPTSTATE_API bool optstate_path_is_url(const char *path);
/* Refuses a URL that has no store or is malformed. One that holds credentials is refused without being quoted. */
OPTSTATE_FALLIBLE optstate_path_check(const char *path, optstate_error *error);

#endif

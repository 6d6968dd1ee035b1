/* The one seam to open files. Short transfers and EINTR are retried here, and every error names the file. */
#ifndef OST_IO_FILE_H
#define OST_IO_FILE_H

#include "base/arena.h"
#include "io/store.h"

/* {0} is a closed file. */
typedef struct ost_file {
    bool is_open;
    int fd;
    const char *path; /* borrowed */
    /* A file at a URL has these in place of a descriptor, and can only be read. */
    const optstate_store *store;
    uint64_t size;
    uint64_t stamp;
} ost_file;

typedef optstate_file_info ost_file_info;

/* As ost_path_info, for what can only be a file: a bucket is not asked whether it is a folder. */
OST_FALLIBLE ost_file_stat(const char *path, ost_file_info *info, optstate_error *error);
/* A local file. `flags` are open(2)'s; O_CLOEXEC is added. After a failure errno holds the cause. */
OST_FALLIBLE ost_file_open(const char *path, int flags, ost_file *file, optstate_error *error);
/* Opens a regular file read-only. One that is missing, or is something else, is OPTSTATE_CORRUPT. */
OST_FALLIBLE ost_file_open_read(const char *path, ost_file *file, ost_file_info *info, optstate_error *error);
/* Makes a file without a name in `folder`. Messages call it by `description`, which is borrowed. */
OST_FALLIBLE ost_file_open_unnamed(const char *folder, const char *description, ost_file *file, optstate_error *error);
void ost_file_close(ost_file *file);
/* Frees its space even if a child that was forked in the meantime, such as a data loader, has it open. */
void ost_file_close_unnamed(ost_file *file);
/* Turns the kernel's read-ahead off. */
void ost_file_expect_random_reads(const ost_file *file);
/* Doubles the kernel's read-ahead. Reads that fit a core's cache are too short to keep a drive busy without it. */
void ost_file_expect_long_reads(const ost_file *file);

/* Reads all `size` bytes. A file that ends sooner is OPTSTATE_CORRUPT. */
OST_FALLIBLE ost_file_read(const ost_file *file, uint64_t offset, void *data, size_t size, optstate_error *error);
OST_FALLIBLE ost_file_write(const ost_file *file, uint64_t offset, const void *data, size_t size,
                            optstate_error *error);
/* Grows a file that has no name from `offset` bytes by `size`, so that no write there finds the disk full. */
OST_FALLIBLE ost_file_reserve(const ost_file *file, uint64_t offset, uint64_t size, optstate_error *error);
OST_FALLIBLE ost_file_sync(const ost_file *file, optstate_error *error);

/* A whole file of at most `limit` bytes. A zero byte follows the data. */
OST_FALLIBLE ost_file_slurp(ost_arena *arena, const char *path, uint64_t limit, const char **data, size_t *size,
                            optstate_error *error);
/* Creates or empties the file, writes it and syncs it. */
OST_FALLIBLE ost_file_store(const char *path, const void *data, size_t size, optstate_error *error);
/* The same at a URL, if the file is still as `expected` says. No other writer may have the same contents. After a
 * failure it may yet be written; once it is known that it was not, it never will be. */
OST_FALLIBLE ost_file_store_if(const char *path, const void *data, size_t size, const ost_file_info *expected,
                               bool *is_stored, optstate_error *error);

#endif

/* What the files of the I/O seam share. */
#ifndef OST_IO_SYSTEM_H
#define OST_IO_SYSTEM_H

#include <errno.h>
#include <sys/stat.h>

#include "io/file.h"
#include "io/hook.h"

/* Sets `result` to what the system call returns, or to -1 with errno set by the hook. Retries on EINTR. */
#define OST_SYSTEM_CALL(result, call, expression)    \
    do {                                             \
        const int injected = ost_io_intercept(call); \
        errno = injected;                            \
        (result) = injected ? -1 : (expression);     \
    } while ((result) < 0 && errno == EINTR)

/* OPTSTATE_IO, with "<path>: cannot <action>", what errno says, and the way out. errno is kept. */
OST_FALLIBLE ost_file_fail(optstate_error *error, const char *path, const char *action);

/* `flags` are fstatat(2)'s. A missing path is no error. */
OST_FALLIBLE ost_examine(const char *path, int flags, ost_file_info *info, optstate_error *error);

static inline ost_file_info ost_file_info_of(const struct stat *facts) {
    const uint64_t modified_ns = (uint64_t)facts->st_mtim.tv_sec * 1000000000 + (uint64_t)facts->st_mtim.tv_nsec;
    return (ost_file_info){
        .exists = true,
        .is_folder = S_ISDIR(facts->st_mode),
        .is_regular = S_ISREG(facts->st_mode),
        .mode = facts->st_mode & 07777,
        .size = (uint64_t)facts->st_size,
        .device = facts->st_dev,
        .inode = facts->st_ino,
        .modified_ns = (int64_t)modified_ns,
        .stamp = modified_ns,
    };
}

#endif

#include "io/file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "io/listings.h"
#include "io/open_log.h"
#include "io/requests.h"
#include "io/system.h"

optstate_status ost_file_fail(optstate_error *error, const char *path, const char *action) {
    const int code = errno;
    ost_error_set_errno(error, code, "%s: cannot %s", path, action);
    if (code == ENOSPC || code == EDQUOT) {
        ost_error_append(error, "; free some space or choose another folder");
    } else if (code == ESTALE) {
        ost_error_append(error, "; another host replaced or removed it, so try again");
    } else if (code == EMFILE) {
        ost_error_append(error, "; raise the limit with ulimit -n, or use fewer threads");
    }
    errno = code;
    return OPTSTATE_IO;
}

optstate_status ost_file_stat(const char *path, ost_file_info *info, optstate_error *error) {
    ost_address address;
    *info = (ost_file_info){0};
    OST_TRY(ost_address_of(path, &address, error));
    return address.store == &ost_local_store ? OST_STORE_CALL(address.store, stat, error, path, info)
                                             : ost_listed_file(&address, info, error);
}

optstate_status ost_file_open(const char *path, int flags, ost_file *file, optstate_error *error) {
    if (optstate_path_is_url(path)) {
        *file = (ost_file){0};
        errno = EINVAL;
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s: this needs a local disk, not a bucket", path);
    }
    const bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    ost_io_call call = {creates ? OST_IO_CREATE : OST_IO_OPEN, path};
    int fd;
    OST_SYSTEM_CALL(fd, &call, open(path, flags | O_CLOEXEC, 0666));
    *file = (ost_file){.is_open = fd >= 0, .fd = fd, .path = path};
    return fd < 0 ? ost_file_fail(error, path, creates ? "create it" : "open it") : OPTSTATE_OK;
}

#define MISSING(path, error) \
    OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the file is missing; restore it or copy it again", path)

static optstate_status open_url(const char *path, ost_file *file, ost_file_info *info, optstate_error *error) {
    ost_address address;
    *file = (ost_file){0};
    OST_TRY(ost_address_of(path, &address, error));
    OST_TRY(ost_listed_file(&address, info, error));
    errno = ENOENT;
    OST_TRY(info->exists ? OPTSTATE_OK : MISSING(path, error));
    *file = (ost_file){true, -1, path, address.store, info->size, info->stamp};
    return OPTSTATE_OK;
}

optstate_status ost_file_open_read(const char *path, ost_file *file, ost_file_info *info, optstate_error *error) {
    ost_open_log_note(path);
    if (optstate_path_is_url(path)) {
        return open_url(path, file, info ? info : &(ost_file_info){0}, error);
    }
    /* Without O_NONBLOCK, a named pipe in a file's place would hang the open. */
    optstate_status status = ost_file_open(path, O_RDONLY | O_NONBLOCK, file, error);
    if (status != OPTSTATE_OK) {
        const int code = errno;
        if (code == ENOENT || code == ENOTDIR) {
            status = MISSING(path, error);
        }
        errno = code;
        return status;
    }
    struct stat facts;
    if (fstat(file->fd, &facts) != 0) {
        status = ost_file_fail(error, path, "examine it");
    } else if (!S_ISREG(facts.st_mode)) {
        status = OST_FAIL(error, OPTSTATE_CORRUPT, "%s: expected a file, found %s", path,
                          S_ISDIR(facts.st_mode) ? "a folder" : "a device or a pipe");
    } else if (info) {
        *info = ost_file_info_of(&facts);
    }
    if (status != OPTSTATE_OK) {
        ost_file_close(file);
    }
    return status;
}

void ost_file_expect_long_reads(const ost_file *file) {
    (void)posix_fadvise(file->fd, 0, 0, POSIX_FADV_SEQUENTIAL);
}

void ost_file_expect_random_reads(const ost_file *file) {
    (void)posix_fadvise(file->fd, 0, 0, POSIX_FADV_RANDOM);
}

void ost_file_close(ost_file *file) {
    if (file->is_open && !file->store) {
        close(file->fd);
    }
    *file = (ost_file){0};
}

static optstate_status report_truncation(const ost_file *file, uint64_t needed, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_CORRUPT,
                    "%s: the file is truncated: it should have at least %" PRIu64 " bytes; restore it or copy it again",
                    file->path, needed);
}

optstate_status ost_file_read(const ost_file *file, uint64_t offset, void *data, size_t size, optstate_error *error) {
    if (file->store) {
        return ost_range_fits(offset, size, file->size) ? ost_request_read(file, offset, data, size, error)
                                                        : report_truncation(file, offset + size, error);
    }
    for (size_t done = 0; done < size;) {
        ost_io_call call = {OST_IO_READ, file->path, .offset = offset + done, .size = size - done};
        ssize_t moved;
        OST_SYSTEM_CALL(moved, &call, pread(file->fd, (char *)data + done, call.size, (off_t)call.offset));
        if (moved < 0) {
            return ost_file_fail(error, file->path, "read it");
        }
        if (moved == 0) {
            return report_truncation(file, offset + size, error);
        }
        done += (size_t)moved;
    }
    return OPTSTATE_OK;
}

optstate_status ost_file_write(const ost_file *file, uint64_t offset, const void *data, size_t size,
                               optstate_error *error) {
    for (size_t done = 0; done < size;) {
        ost_io_call call = {OST_IO_WRITE, file->path, .offset = offset + done, .size = size - done};
        ssize_t moved;
        OST_SYSTEM_CALL(moved, &call, pwrite(file->fd, (const char *)data + done, call.size, (off_t)call.offset));
        if (moved <= 0) {
            errno = moved == 0 ? ENOSPC : errno;
            return ost_file_fail(error, file->path, "write it");
        }
        done += (size_t)moved;
    }
    return OPTSTATE_OK;
}

optstate_status ost_file_sync(const ost_file *file, optstate_error *error) {
    ost_io_call call = {OST_IO_SYNC, file->path};
    int result;
    OST_SYSTEM_CALL(result, &call, fsync(file->fd));
    return result < 0 ? ost_file_fail(error, file->path, "sync it to the disk") : OPTSTATE_OK;
}

optstate_status ost_file_slurp(ost_arena *arena, const char *path, uint64_t limit, const char **data, size_t *size,
                               optstate_error *error) {
    ost_file file;
    ost_file_info info = {0};
    OST_TRY(ost_file_open_read(path, &file, &info, error));
    optstate_status status = OPTSTATE_OK;
    if (info.size > limit) {
        OST_TRY_CLEANUP(OST_FAIL(error, OPTSTATE_CORRUPT,
                                 "%s: it has %" PRIu64 " bytes, but a file of its kind may have at most %" PRIu64, path,
                                 info.size, limit));
    }
    char *bytes = ost_arena_alloc(arena, info.size + 1, 1);
    OST_NEED_CLEANUP(bytes, error);
    OST_TRY_CLEANUP(ost_file_read(&file, 0, bytes, info.size, error));
    *data = bytes;
    if (size) {
        *size = info.size;
    }
cleanup:
    ost_file_close(&file);
    return status;
}

static optstate_status put(const char *path, const void *data, size_t size, const ost_file_info *expected,
                           bool *is_refused, optstate_error *error) {
    ost_address address;
    OST_TRY(ost_address_of(path, &address, error));
    ost_listings_forget();
    return OST_STORE_CALL(address.store, put, error, address.path, data, size, expected, is_refused);
}

optstate_status ost_file_store(const char *path, const void *data, size_t size, optstate_error *error) {
    return put(path, data, size, NULL, &(bool){false}, error);
}

optstate_status ost_file_store_if(const char *path, const void *data, size_t size, const ost_file_info *expected,
                                  bool *is_stored, optstate_error *error) {
    bool is_refused = false;
    OST_TRY(put(path, data, size, expected, &is_refused, error));
    *is_stored = !is_refused;
    if (*is_stored) {
        return OPTSTATE_OK;
    }
    /* A first try may have arrived, and only its answer been lost. */
    ost_arena scratch = {0};
    const char *found = NULL;
    size_t found_size = 0;
    const optstate_status status = ost_file_slurp(&scratch, path, size, &found, &found_size, error);
    *is_stored = status == OPTSTATE_OK && found_size == size && memcmp(found, data, size) == 0;
    ost_arena_release(&scratch);
    return status == OPTSTATE_CORRUPT ? OPTSTATE_OK : status;
}

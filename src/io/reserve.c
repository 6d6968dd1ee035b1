#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "io/system.h"

/* Only the new range, since allocating from the start would walk all of the file's extents for every array. Where the
 * file system cannot reserve space, posix_fallocate writes to each block. */
optstate_status ost_file_reserve(const ost_file *file, uint64_t offset, uint64_t size, optstate_error *error) {
    int code;
    do {
        ost_io_call call = {.op = OST_IO_ALLOCATE, .path = file->path, .offset = offset, .size = size};
        code = ost_io_intercept(&call);
        code = code ? code : posix_fallocate(file->fd, (off_t)offset, (off_t)size);
    } while (code == EINTR);
    if (code == 0) {
        return OPTSTATE_OK;
    }
    ost_error_set_errno(error, code, "cannot reserve another %" PRIu64 " bytes for %s", size, file->path);
    ost_error_append(error, ". Free some space there, or choose another folder");
    /* A failed call keeps the blocks that it got, which may be all that the disk had. */
    if (ftruncate(file->fd, (off_t)offset) != 0) {
        ost_error_append(error, "; the space taken so far is freed when the file is closed");
    }
    return OPTSTATE_IO;
}

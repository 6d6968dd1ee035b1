/* Locks on local files. */
#include <fcntl.h>

#include "io/folder.h"
#include "io/system.h"

static optstate_status wait_for_lock(const char *path, ost_file *lock, bool *held, optstate_error *error) {
    OST_TRY(ost_file_open(path, O_RDWR | O_CREAT, lock, error));
    ost_io_call call = {OST_IO_LOCK, path};
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    int result;
    OST_SYSTEM_CALL(result, &call, fcntl(lock->fd, F_OFD_SETLKW, &whole));
    if (result < 0) {
        /* Lustre without its flock option, and many FUSE mounts, have no locks. One job at a time is safe there. */
        *held = errno == ENOSYS || errno == EOPNOTSUPP || errno == ENOLCK || errno == EINVAL;
        return *held ? OPTSTATE_OK : OST_FAIL_ERRNO(error, errno, "%s: cannot lock it", path);
    }
    /* The last holder removed the file that we waited on, unless it died. */
    struct stat locked;
    ost_file_info now;
    OST_TRY(ost_path_info(path, &now, error));
    *held = now.exists && fstat(lock->fd, &locked) == 0 && locked.st_ino == now.inode;
    return OPTSTATE_OK;
}

/* Closing is not enough: a child forked in the meantime, such as a data loader, shares the lock. */
static void unlock(ost_file *lock) {
    if (lock->is_open) {
        struct flock whole = {.l_type = F_UNLCK, .l_whence = SEEK_SET};
        fcntl(lock->fd, F_OFD_SETLK, &whole);
    }
    ost_file_close(lock);
}

optstate_status ost_lock_acquire(const char *path, ost_file *lock, optstate_error *error) {
    if (optstate_path_is_url(path)) {
        *lock = (ost_file){0};
        return OPTSTATE_OK;
    }
    for (;;) {
        bool held = false;
        const optstate_status status = wait_for_lock(path, lock, &held, error);
        if (status == OPTSTATE_OK && held) {
            return OPTSTATE_OK;
        }
        unlock(lock);
        OST_TRY(status);
    }
}

bool ost_lock_is_free(const char *path) {
    ost_file lock;
    if (ost_file_open(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW, &lock, NULL) != OPTSTATE_OK) {
        return errno == ENOENT;
    }
    ost_io_call call = {OST_IO_LOCK, path};
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    int result;
    OST_SYSTEM_CALL(result, &call, fcntl(lock.fd, F_OFD_GETLK, &whole));
    ost_file_close(&lock);
    return result == 0 && whole.l_type == F_UNLCK;
}

void ost_lock_release(ost_file *lock) {
    if (lock->is_open) {
        OST_IGNORE(ost_path_remove(lock->path, NULL));
    }
    unlock(lock);
}

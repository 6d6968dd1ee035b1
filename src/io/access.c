#include "io/access.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

bool ost_folder_is_read_only(const char *path) {
    return faccessat(AT_FDCWD, path, W_OK | X_OK, AT_EACCESS) != 0 && (errno == EACCES || errno == EROFS);
}

/* Asking for permission before the work that needs it. */
#ifndef OST_IO_ACCESS_H
#define OST_IO_ACCESS_H

#include <stdbool.h>

/* True only if the system says that this process may not make entries in the folder. */
bool ost_folder_is_read_only(const char *path);

#endif

/* Giving what is in one folder a second name in another. */
#ifndef OST_IO_LINK_H
#define OST_IO_LINK_H

#include "io/file.h"

/* As ost_path_info, but of a symbolic link itself, which is neither a folder nor regular. */
OST_FALLIBLE ost_link_info(const char *path, ost_file_info *info, optstate_error *error);
/* Makes a hard link, to a symbolic link itself too. */
OST_FALLIBLE ost_link_create(const char *existing, const char *path, optstate_error *error);
OST_FALLIBLE ost_path_set_mode(const char *path, unsigned mode, optstate_error *error);

#endif

/* Giving what is in one folder a second name in another. */
#ifndef OST_IO_LINK_H
#define OST_IO_LINK_H

#include "io/file.h"

/* Makes a hard link, to a symbolic link itself too. */
OST_FALLIBLE ost_link_create(const char *existing, const char *path, optstate_error *error);
/* A hard link, or at a URL a copy that the store makes itself. It never reads the file. */
OST_FALLIBLE ost_file_share(const char *existing, const char *path, uint64_t size, optstate_error *error);
OST_FALLIBLE ost_path_set_mode(const char *path, unsigned mode, optstate_error *error);

#endif

/* The process's cache of small reads from stores, at most 32 MiB. A page goes by its file's stamp, so it is never
 * stale. */
#ifndef OST_IO_PAGES_H
#define OST_IO_PAGES_H

#include "io/file.h"

/* The first read of such a file fetches all of it. */
#define OST_SMALL_FILE_BYTES (256 * OST_KIB)

typedef optstate_status (*ost_fetch_fn)(const ost_file *file, uint64_t offset, void *data, size_t size,
                                        optstate_error *error);

/* The range lies inside the file. Threads that miss the same page fetch it once. */
OST_FALLIBLE ost_pages_read(const ost_file *file, uint64_t offset, void *data, size_t size, ost_fetch_fn fetch,
                            optstate_error *error);

#endif

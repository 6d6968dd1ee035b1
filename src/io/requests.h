/* Reading and copying files whose every read is a request to a store. */
#ifndef OST_IO_REQUESTS_H
#define OST_IO_REQUESTS_H

#include "base/value.h"
#include "io/file.h"

/* A read of less goes through a cache that the process shares, since a request costs as much as many such reads. */
#define OST_SMALL_READ_BYTES (64 * OST_KIB)

/* ost_file_read of a range that lies inside the file. */
OST_FALLIBLE ost_request_read(const ost_file *file, uint64_t offset, void *data, size_t size, optstate_error *error);
/* Brings small files of a listed folder into the cache, all at once. `paths` is a list. Failures are left for the
 * reads. */
void ost_files_expect(const ost_value *paths);

/* Within one store. */
OST_FALLIBLE ost_file_copy(const char *from, const char *to, optstate_error *error);

#endif

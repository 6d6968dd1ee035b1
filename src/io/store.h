/* The table of stores. The local file system is its first row. That row has no `read` and `write`: a local file is
 * opened once (io/file.h), and written at any offset by several threads (io/new_file.h). */
#ifndef OST_IO_STORE_H
#define OST_IO_STORE_H

#include "base/checked.h"
#include "base/error.h"
#include "optstate/store.h"

#define OST_LONGEST_URL_BYTES 2048
/* How many small requests one thread of work keeps in flight. */
#define OST_REQUESTS_AT_ONCE 16

extern const optstate_store ost_local_store;

/* A path as its store takes it. */
typedef struct ost_address {
    const optstate_store *store;
    const char *path;
    char url[OST_LONGEST_URL_BYTES]; /* holds `path` if that is a URL */
} ost_address;

OST_FALLIBLE ost_address_of(const char *path, ost_address *address, optstate_error *error);
/* The length of a URL's "scheme://bucket", or 0 for a local path. */
size_t ost_url_root_bytes(const char *path);
/* False until this process has used a URL, so that local work need not look for any. */
bool ost_urls_were_used(void);

/* Calls one of the store's functions, which are never given a NULL error. */
#define OST_STORE_CALL(store, function, error, ...) \
    (store)->function((store)->context, __VA_ARGS__, (error) ? (error) : ost_unwanted_error())
optstate_error *ost_unwanted_error(void);

#endif

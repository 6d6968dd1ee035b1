#include "io/store.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <strings.h>

#define MOST_STORES 16
#define DEFAULT_REQUEST_BYTES (16 * OST_MIB)
#define LOWER_CASE "abcdefghijklmnopqrstuvwxyz0123456789"

static struct {
    char scheme[16];
    const optstate_store *store;
    optstate_store copy;
} rows[MOST_STORES] = {{"", &ost_local_store}};
static atomic_size_t row_count = 1;
static pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool urls_were_used;

static size_t scheme_bytes(const char *path) {
    return *path == '/' ? 0 : strspn(path, LOWER_CASE "ABCDEFGHIJKLMNOPQRSTUVWXYZ+");
}

static size_t row_of(const char *scheme, size_t size) {
    for (size_t i = 1; i < row_count; i++) {
        if (strlen(rows[i].scheme) == size && strncasecmp(rows[i].scheme, scheme, size) == 0) {
            return i;
        }
    }
    return 0;
}

bool optstate_path_is_url(const char *path) {
    const size_t size = path ? scheme_bytes(path) : 0;
    return size && strncmp(path + size, "://", 3) == 0;
}

size_t ost_url_root_bytes(const char *path) {
    const size_t start = optstate_path_is_url(path) ? scheme_bytes(path) + 3 : 0;
    return start ? start + strcspn(path + start, "/") : 0;
}

bool ost_urls_were_used(void) {
    return atomic_load_explicit(&urls_were_used, memory_order_relaxed);
}

optstate_error *ost_unwanted_error(void) {
    static _Thread_local optstate_error unwanted;
    return &unwanted;
}

optstate_status optstate_store_register(const char *scheme, const optstate_store *store, optstate_error *error) {
    OST_REQUIRE(scheme && *scheme && strlen(scheme) < sizeof rows->scheme && !scheme[strspn(scheme, LOWER_CASE)],
                "a scheme of 1 to 15 lower-case letters and digits", error);
    OST_REQUIRE(store && store->stat && store->list && store->read && store->write && store->put && store->remove,
                "a store with stat, list, read, write, put and remove", error);
    pthread_mutex_lock(&registering);
    const size_t row = row_count;
    const bool has_room = row < MOST_STORES && !row_of(scheme, strlen(scheme));
    if (has_room) {
        memcpy(rows[row].scheme, scheme, strlen(scheme) + 1);
        rows[row].copy = *store;
        rows[row].copy.request_bytes = store->request_bytes ? store->request_bytes : DEFAULT_REQUEST_BYTES;
        rows[row].store = &rows[row].copy;
        row_count = row + 1;
    }
    pthread_mutex_unlock(&registering);
    return has_room ? OPTSTATE_OK
                    : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s:// has a store already, or %d others have one", scheme,
                               MOST_STORES - 1);
}

static optstate_status refuse_scheme(const char *path, optstate_error *error) {
    ost_error_set(error, OPTSTATE_BAD_ARGUMENT, "%s is not a local path", path);
    for (size_t i = 1; i < row_count; i++) {
        ost_error_append(error, "%s%s://", i == 1 ? ", and begins with none of " : ", ", rows[i].scheme);
    }
    ost_error_append(error, row_count > 1 ? "; use a local copy"
                                          : ". For a bucket use the Python package, with optstate[cloud], or register "
                                            "a store (optstate/store.h)");
    return OPTSTATE_BAD_ARGUMENT;
}

/* A secret key may hold a '/', so the '@' after it need not come before the first one. */
static bool holds_credentials(const char *rest) {
    const size_t host_bytes = strcspn(rest, "/");
    const char *at = strchr(rest, '@'), *query = strchr(rest, '?');
    return (at && (at < rest + host_bytes || memchr(rest, ':', host_bytes))) || (query && strchr(query, '='));
}

/* Appends the components of `rest` to the root in `url`. */
static optstate_status append_components(const char *path, const char *rest, char *url, optstate_error *error) {
    const size_t root = strlen(url);
    size_t end = root;
    for (size_t size; *(rest += strspn(rest, "/")); rest += size) {
        size = strcspn(rest, "/");
        const bool is_dots = size <= 2 && strspn(rest, ".") >= size;
        if (is_dots && size == 2 && end == root) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s leads out of its bucket", path);
        }
        if (is_dots && size == 2) {
            end = (size_t)((char *)memrchr(url, '/', end) - url);
        } else if (!is_dots) {
            url[end++] = '/';
            memcpy(url + end, rest, size);
            end += size;
        }
    }
    url[end] = '\0';
    return OPTSTATE_OK;
}

optstate_status ost_address_of(const char *path, ost_address *address, optstate_error *error) {
    OST_NEED(path, error);
    const size_t scheme = scheme_bytes(path), root = ost_url_root_bytes(path);
    const size_t row = scheme && strncmp(path + scheme, ":/", 2) == 0 ? row_of(path, scheme) : 0;
    address->store = rows[row].store;
    address->path = path;
    if (!root && !row) {
        return OPTSTATE_OK;
    }
    if (holds_credentials(path + scheme + (root ? 3 : 2))) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "a %.*s:// path holds a user, a key or a query, which would end up in logs. Pass only the "
                        "bucket and the name in it, and give credentials in the cloud's environment variables",
                        (int)scheme, path);
    }
    if (!root) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s lacks a slash after its scheme; pathlib.Path drops it, so pass a URL as a string", path);
    }
    OST_TRY(row ? OPTSTATE_OK : refuse_scheme(path, error));
    if (root == scheme + 3 || strlen(path) >= sizeof address->url) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%.200s names no bucket, or is longer than a bucket allows",
                        path);
    }
    memcpy(address->url, path, root);
    memcpy(address->url, rows[row].scheme, scheme);
    address->url[root] = '\0';
    address->path = address->url;
    urls_were_used = true;
    return append_components(path, path + root, address->url, error);
}

optstate_status optstate_path_check(const char *path, optstate_error *error) {
    OST_REQUIRE(path, "a path", error);
    ost_address address;
    return ost_address_of(path, &address, error);
}

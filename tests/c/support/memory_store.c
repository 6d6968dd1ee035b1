#include "support/memory_store.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "optstate/store.h"
#include "support/testing.h"

#define MOST_FILES 4096
#define NAME_BYTES 256
#define PART_BYTES 50001

typedef struct stored {
    char path[NAME_BYTES];
    char *data;
    optstate_file_info info;
} stored;

static stored files[MOST_FILES];
static size_t file_count;
static uint64_t last_stamp;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int calls_left;
static bool is_armed, is_lasting, fails_after;

static optstate_status report(optstate_status status, const char *path, const char *cause, optstate_error *error) {
    snprintf(error->message, sizeof error->message, "%s: %s", path, cause);
    return error->status = status;
}

static optstate_status fate(const char *path, optstate_error *error) {
    const int left = is_armed ? --calls_left : 1;
    return left == 0 || (left < 0 && is_lasting) ? report(OPTSTATE_IO, path, "the store is down", error) : OPTSTATE_OK;
}

static stored *find(const char *path) {
    for (size_t i = 0; i < file_count; i++) {
        if (strcmp(files[i].path, path) == 0) {
            return &files[i];
        }
    }
    return NULL;
}

static optstate_status stat_file(UNUSED void *context, const char *path, optstate_file_info *info,
                                 optstate_error *error) {
    pthread_mutex_lock(&lock);
    const stored *file = find(path);
    *info = file ? file->info : (optstate_file_info){0};
    pthread_mutex_unlock(&lock);
    return fate(path, error);
}

static optstate_status list_folder(UNUSED void *context, const char *folder, optstate_entry_fn visit, void *listing,
                                   optstate_error *error) {
    optstate_status status = fate(folder, error);
    const size_t size = strlen(folder);
    pthread_mutex_lock(&lock);
    for (const stored *file = files; file < files + file_count && status == OPTSTATE_OK; file++) {
        if (strncmp(file->path, folder, size) == 0 && file->path[size] == '/') {
            char name[NAME_BYTES];
            const char *rest = file->path + size + 1;
            snprintf(name, sizeof name, "%.*s", (int)strcspn(rest, "/"), rest);
            status = visit(listing, name, strchr(rest, '/') ? &(optstate_file_info){true, true} : &file->info, error);
        }
    }
    pthread_mutex_unlock(&lock);
    return status;
}

static optstate_status read_range(UNUSED void *context, const char *path, uint64_t stamp, uint64_t offset, void *data,
                                  size_t size, optstate_error *error) {
    pthread_mutex_lock(&lock);
    const stored *file = find(path);
    const optstate_status status = !file ? report(OPTSTATE_CORRUPT, path, "it is missing", error)
                                   : stamp && file->info.stamp != stamp
                                       ? report(OPTSTATE_IO, path, "it has changed", error)
                                       : fate(path, error);
    if (file && status == OPTSTATE_OK) {
        memcpy(data, file->data + offset, size);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

static optstate_status put_file(UNUSED void *context, const char *path, const void *data, size_t size,
                                const optstate_file_info *expected, bool *is_refused, optstate_error *error) {
    const optstate_status status = fate(path, error);
    pthread_mutex_lock(&lock);
    stored *file = find(path);
    *is_refused = expected && (file ? file->info.stamp : 0) != (expected->exists ? expected->stamp : 0);
    if (!*is_refused && (status == OPTSTATE_OK || fails_after)) {
        file = file ? file : &files[file_count++];
        snprintf(file->path, sizeof file->path, "%s", path);
        free(file->data);
        file->data = malloc(size + 1);
        memcpy(file->data, size ? data : "", size);
        file->info = (optstate_file_info){true, false, true, size, INT64_MAX, ++last_stamp};
    }
    pthread_mutex_unlock(&lock);
    return status;
}

/* It begins again after the first part, as a store that retries does. */
static optstate_status write_file(void *context, const char *path, uint64_t size, UNUSED uint64_t memory_bytes,
                                  optstate_fill_fn fill, void *writer, optstate_error *error) {
    char *data = malloc(size + 1);
    optstate_status status = size > PART_BYTES ? fill(writer, 0, data, PART_BYTES, error) : OPTSTATE_OK;
    for (uint64_t at = 0; at < size && status == OPTSTATE_OK; at += PART_BYTES) {
        status = fill(writer, at, data + at, size - at < PART_BYTES ? size - at : PART_BYTES, error);
    }
    status = status == OPTSTATE_OK ? put_file(context, path, data, size, NULL, &(bool){false}, error) : status;
    free(data);
    return status;
}

static void drop(stored *file) {
    free(file->data);
    *file = files[--file_count];
    files[file_count].data = NULL;
}

static optstate_status remove_files(UNUSED void *context, const char *const *paths, size_t count,
                                    optstate_error *error) {
    const optstate_status status = fate(paths[0], error);
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count && (status == OPTSTATE_OK || fails_after); i++) {
        stored *file = find(paths[i]);
        if (file) {
            drop(file);
        }
    }
    pthread_mutex_unlock(&lock);
    return status;
}

void memory_store_reset(void) {
    static const optstate_store store = {NULL,       100000,     stat_file, list_folder,
                                         read_range, write_file, put_file,  remove_files};
    if (!last_stamp++) {
        assert_ok(optstate_store_register("mem", &store, &test_error));
    }
    while (file_count) {
        drop(files);
    }
}

size_t memory_store_file_count(void) {
    return file_count;
}

void memory_store_fail(int nth, bool lasting, bool after) {
    calls_left = nth;
    is_armed = true;
    is_lasting = lasting;
    fails_after = after;
}

bool memory_store_recover(void) {
    is_armed = false;
    return calls_left <= 0;
}

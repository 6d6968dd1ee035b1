#include "io/requests.h"

#include <string.h>

#include "base/alloc.h"
#include "base/pool.h"
#include "io/listings.h"
#include "io/pages.h"

static optstate_status send(const ost_file *file, uint64_t offset, void *data, size_t size, optstate_error *error) {
    ost_address address;
    OST_TRY(ost_address_of(file->path, &address, error));
    return OST_STORE_CALL(address.store, read, error, address.path, file->stamp, offset, data, size);
}

typedef struct long_read {
    const ost_file *file;
    uint64_t offset;
    char *data;
    size_t size;
    size_t step; /* of one request */
} long_read;

static optstate_status send_step(void *context, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const long_read *read = context;
    const size_t at = index * read->step;
    return send(read->file, read->offset + at, read->data + at, OST_MIN(read->step, read->size - at), error);
}

optstate_status ost_request_read(const ost_file *file, uint64_t offset, void *data, size_t size,
                                 optstate_error *error) {
    if (size < OST_SMALL_READ_BYTES || file->size <= OST_SMALL_FILE_BYTES) {
        return ost_pages_read(file, offset, data, size, send, error);
    }
    /* A range that is a little too long is not worth a second request. */
    const size_t liked = file->store->request_bytes, cuts = OST_DIV_UP(size, liked + liked / 8);
    long_read read = {file, offset, data, size, OST_DIV_UP(size, cuts)};
    return ost_pool_run(OST_REQUESTS_AT_ONCE, OST_DIV_UP(size, read.step), send_step, &read, error);
}

static optstate_status touch(void *files, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const ost_file *file = (const ost_file *)files + index;
    return file->size ? ost_pages_read(file, 0, &(char){0}, 1, send, error) : OPTSTATE_OK;
}

void ost_files_expect(const ost_value *paths) {
    const size_t count = ost_value_count(paths);
    ost_file *files = count > 1 ? ost_calloc(count, sizeof *files) : NULL;
    for (size_t i = 0; files && i < count; i++) {
        if (optstate_path_is_url(paths->items[i]->text)) {
            OST_IGNORE(ost_file_open_read(paths->items[i]->text, &files[i], NULL, NULL));
        }
    }
    OST_IGNORE(ost_pool_run(OST_REQUESTS_AT_ONCE, files ? count : 0, touch, files, NULL));
    ost_free(files);
}

static optstate_status fill_from_file(void *file, uint64_t offset, void *data, size_t size, optstate_error *error) {
    return ost_file_read(file, offset, data, size, error);
}

optstate_status ost_file_copy(const char *from, const char *to, optstate_error *error) {
    ost_address source, target;
    ost_file file;
    OST_TRY(ost_address_of(from, &source, error));
    OST_TRY(ost_address_of(to, &target, error));
    OST_TRY(ost_file_open_read(source.path, &file, NULL, error));
    ost_listings_forget();
    const optstate_store *store = target.store;
    const optstate_status status =
        store->copy ? OST_STORE_CALL(store, copy, error, source.path, target.path, file.size) : OPTSTATE_UNSUPPORTED;
    return status == OPTSTATE_UNSUPPORTED ? OST_STORE_CALL(store, write, error, target.path, file.size,
                                                           store->request_bytes, fill_from_file, &file)
                                          : status;
}

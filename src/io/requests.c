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

static optstate_status send_one(void *requests, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const ost_request *request = (const ost_request *)requests + index;
    return send(&request->file, request->offset, request->data, request->size, error);
}

/* A range that is a little too long is not worth a second request. */
static size_t cuts_of(const ost_request *request) {
    const size_t liked = request->file.store->request_bytes;
    return OST_DIV_UP(request->size, liked + liked / 8);
}

optstate_status ost_requests_run(const ost_request *requests, size_t count, optstate_error *error) {
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        total += cuts_of(&requests[i]);
    }
    ost_request *cut = ost_calloc(total, sizeof *cut);
    OST_NEED(cut, error);
    total = 0;
    for (const ost_request *whole = requests; whole < requests + count; whole++) {
        const size_t step = whole->size ? OST_DIV_UP(whole->size, cuts_of(whole)) : 0;
        for (size_t at = 0; at < whole->size; at += step) {
            cut[total++] = (ost_request){whole->file, whole->offset + at, (char *)whole->data + at,
                                         OST_MIN(step, whole->size - at)};
        }
    }
    const optstate_status status = ost_pool_run(OST_REQUESTS_AT_ONCE, total, send_one, cut, error);
    ost_free(cut);
    return status;
}

optstate_status ost_request_read(const ost_file *file, uint64_t offset, void *data, size_t size,
                                 optstate_error *error) {
    return size < OST_SMALL_READ_BYTES || file->size <= OST_SMALL_FILE_BYTES
               ? ost_pages_read(file, offset, data, size, send, error)
               : ost_requests_run(&(ost_request){*file, offset, data, size}, 1, error);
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

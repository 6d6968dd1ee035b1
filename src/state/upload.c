#include "state/upload.h"

#include <string.h>

#include "base/alloc.h"
#include "io/listings.h"
#include "state/compressor.h"

#define STEP_BYTES (256 * OST_KIB)
#define LEAST_SHARE_BYTES OST_MIB

typedef struct uploading {
    const ost_output *output;
    const ost_upload *uploads;
    ost_progress *progress;
    uint64_t largest_share;
    pthread_mutex_t lock;
    pthread_cond_t memory_freed;
    uint64_t free_bytes;
} uploading;

typedef struct sender {
    const uploading *work;
    const ost_output_file *plan;
    ost_extent **extents;
    uint64_t *digests;
    ost_agenda agenda;
    bool fetches;
    ost_gatherer gatherer;
    char *buffer;
    size_t buffer_bytes;

    size_t item; /* the extent at hand */
    uint64_t at; /* in it, of the next step */
    const char *left;
    uint64_t left_bytes; /* of the last step, which the store has not taken yet */
    uint64_t reported_bytes;
    ost_crc_patch *patches;
    size_t patch_count;
    size_t next_patch;
    ost_compressor compressor; /* if it has a plan, it takes the steps */
    uint64_t size;
} sender;

/* A transposed source is fetched whole for each step, so its steps are as large as memory allows. */
static uint64_t step_bytes(const sender *file, const ost_extent *extent) {
    const bool is_turned = file->fetches && extent->size > STEP_BYTES && ost_tensor_is_turned(extent->tensor);
    return is_turned ? OST_ROUND_UP(OST_MIN(file->agenda.window_bytes, extent->size), OST_MIB) : STEP_BYTES;
}

static void describe(const void *context, size_t item, ost_wanted *wanted) {
    const sender *file = context;
    const ost_extent *extent = file->extents[item];
    if (extent->tensor) {
        *wanted = ost_extent_wanted(extent, 0, extent->size, step_bytes(file, extent));
    }
}

static optstate_status gather_step(sender *file, const ost_extent *extent, uint64_t size, optstate_error *error) {
    if (size > file->buffer_bytes) {
        ost_free(file->buffer);
        file->buffer_bytes = OST_MAX(size, STEP_BYTES);
        OST_NEED(file->buffer = ost_malloc(file->buffer_bytes), error);
    }
    file->left = file->buffer;
    return ost_extent_gather(&file->gatherer, file->fetches ? &file->agenda : NULL, file->item, extent, file->at, size,
                             file->buffer, error);
}

static optstate_status report_change(const sender *file, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_IO, "%s: its tensors changed while they were being written; save again",
                    file->plan->name);
}

static optstate_status take_step(sender *file, optstate_error *error) {
    if (file->compressor.plan) {
        OST_TRY(ost_compressor_next(&file->compressor, &file->left, &file->left_bytes, error));
        return file->left_bytes ? OPTSTATE_OK : report_change(file, error);
    }
    while (file->at == file->extents[file->item]->size) {
        file->item++;
        file->at = 0;
    }
    ost_extent *extent = file->extents[file->item];
    const char *memory = extent == file->plan->digests ? (const char *)file->digests
                         : extent->tensor              ? ost_tensor_memory(extent->tensor)
                                                       : extent->bytes;
    const uint64_t size = OST_MIN(extent->size - file->at, memory ? STEP_BYTES : step_bytes(file, extent));
    if (memory) {
        file->left = memory + file->at;
    } else {
        OST_TRY(gather_step(file, extent, size, error));
    }
    extent->crc32 = file->at ? extent->crc32 : 0;
    ost_extent_take_in(file->plan, extent, file->at, file->left, size, &extent->crc32, file->digests);
    file->left_bytes = size;
    file->at += size;
    return OPTSTATE_OK;
}

/* A CRC's place comes after the bytes that it is of, and may lie across two calls. */
static void place_crcs(sender *file, uint64_t offset, char *data, size_t size) {
    for (; file->next_patch < file->patch_count; file->next_patch++) {
        const ost_crc_patch *patch = &file->patches[file->next_patch];
        const uint64_t begin = OST_MAX(patch->offset, offset), end = patch->offset + sizeof *patch->crc32;
        if (begin < offset + size) {
            memcpy(data + (begin - offset), (const char *)patch->crc32 + (begin - patch->offset),
                   OST_MIN(end, offset + size) - begin);
        }
        if (end > offset + size) {
            return;
        }
    }
}

static optstate_status fill(void *context, uint64_t offset, void *data, size_t size, optstate_error *error) {
    sender *file = context;
    if (offset == 0) {
        file->item = file->next_patch = file->agenda.planned_item = 0;
        file->at = file->left_bytes = 0;
        file->agenda.planned_at = 0;
        ost_compressor_rewind(&file->compressor);
    }
    OST_REQUIRE(ost_range_fits(offset, size, file->size), "a range inside the file", error);
    for (size_t done = 0, step; done < size; done += step) {
        OST_TRY(file->left_bytes ? OPTSTATE_OK : take_step(file, error));
        step = OST_MIN(size - done, file->left_bytes);
        memcpy((char *)data + done, file->left, step);
        file->left += step;
        file->left_bytes -= step;
    }
    place_crcs(file, offset, data, size);
    const uint64_t before = file->reported_bytes;
    const uint64_t taken = file->compressor.plan ? file->compressor.taken_bytes : offset + size;
    if (offset + size == file->size && (file->left_bytes || taken != file->plan->size)) {
        return report_change(file, error);
    }
    file->reported_bytes = OST_MAX(before, taken);
    OST_TRY(ost_progress_add(file->work->progress, file->reported_bytes - before, error));
    const ost_output *output = file->work->output;
    return offset + size == file->size && output->confirm ? output->confirm(output->confirm_context, error)
                                                          : OPTSTATE_OK;
}

/* A store wants a file's size first, so a compressed one is encoded twice, and never held whole. */
static optstate_status measure(sender *file, optstate_error *error) {
    ost_compressor *compressor = &file->compressor;
    *compressor = (ost_compressor){file->plan, file->agenda.window_bytes};
    while (compressor->taken_bytes < file->plan->size) {
        OST_TRY(ost_compressor_next(compressor, &file->left, &(uint64_t){0}, error));
        OST_TRY(ost_progress_add(file->work->progress, 0, error));
    }
    file->size = *file->plan->compressed_size = compressor->given_bytes;
    return OPTSTATE_OK;
}

static optstate_status send(sender *file, ost_arena *arena, const char *path, uint64_t share, optstate_error *error) {
    const ost_output_file *plan = file->plan;
    size_t capacity = 0;
    for (ost_extent *extent = plan->first; extent; extent = extent->next) {
        OST_NEED(OST_GROW(arena, file->extents, capacity, file->agenda.end + 1), error);
        file->extents[file->agenda.end++] = extent;
        file->fetches = file->fetches || ost_tensor_request_bytes(extent->tensor);
    }
    OST_TRY(ost_crc_patches(arena, plan, &file->patches, &file->patch_count, error));
    OST_NEED(!plan->digests || (file->digests = ost_arena_alloc(arena, plan->digests->size / 8 + 1, 8)), error);
    file->agenda.window_bytes = file->fetches ? share / 2 : 0;
    file->size = plan->size;
    OST_TRY(plan->compressed_size ? measure(file, error) : OPTSTATE_OK);
    ost_address address;
    OST_TRY(ost_address_of(path, &address, error));
    return OST_STORE_CALL(address.store, write, error, address.path, file->size, share - file->agenda.window_bytes,
                          fill, file);
}

static void change_free_memory(uploading *work, uint64_t taken, uint64_t freed) {
    pthread_mutex_lock(&work->lock);
    while (work->free_bytes < taken) {
        pthread_cond_wait(&work->memory_freed, &work->lock);
    }
    work->free_bytes += freed - taken;
    pthread_cond_broadcast(&work->memory_freed);
    pthread_mutex_unlock(&work->lock);
}

static optstate_status upload_file(void *context, size_t index, int worker, optstate_error *error) {
    (void)worker;
    uploading *work = context;
    const ost_upload *upload = &work->uploads[index];
    ost_arena arena = {0};
    sender file = {work, upload->plan, .agenda = {describe, &file}, .gatherer.refuses_overflow = true};
    const uint64_t share = OST_MIN(2 * upload->plan->size + LEAST_SHARE_BYTES, work->largest_share);
    change_free_memory(work, share, 0);
    /* Nothing more is begun once the work is cancelled. */
    optstate_status status = ost_progress_add(work->progress, 0, error);
    status = status == OPTSTATE_OK ? send(&file, &arena, upload->path, share, error) : status;
    ost_gatherer_release(&file.gatherer);
    ost_compressor_release(&file.compressor);
    ost_free(file.buffer);
    ost_arena_release(&arena);
    if (status != OPTSTATE_OK && status != OPTSTATE_CANCELLED) {
        ost_progress_stop(work->progress, error);
    }
    change_free_memory(work, 0, share);
    return status;
}

optstate_status ost_uploads_run(const ost_output *output, const ost_upload *uploads, size_t count,
                                const optstate_work_options *options, ost_progress *progress, optstate_error *error) {
    const uint64_t memory = OST_MAX(ost_request_memory(options), 2 * LEAST_SHARE_BYTES);
    size_t large = 0;
    for (size_t i = 0; i < count; i++) {
        large += uploads[i].plan->size > memory / 4;
    }
    uploading work = {
        output, uploads, progress, large > 1 ? memory / 2 : memory, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
        memory};
    ost_listings_forget();
    return ost_pool_run(OST_REQUESTS_AT_ONCE, count, upload_file, &work, error);
}

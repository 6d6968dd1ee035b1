#include "io/new_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/alloc.h"
#include "io/system.h"

#define SMALLEST_DIRECT_BYTES (8 * OST_MIB)
#define SLOT_BYTES (OST_RANGE_MEMORY_BYTES / OST_RANGE_SLOTS)

struct ost_unaligned_tail {
    struct ost_unaligned_tail *next;
    uint64_t offset;
    size_t size;
    char data[];
};

static atomic_bool forced_direct;

void ost_new_file_force_direct(bool always) {
    forced_direct = always;
}

static bool is_in_ram(const ost_file *file) {
    struct statfs facts;
    return fstatfs(file->fd, &facts) == 0 && (facts.f_type == TMPFS_MAGIC || facts.f_type == RAMFS_MAGIC);
}

/* Direct writes that extend a file would run one at a time. */
static optstate_status set_size(const ost_new_file *target, optstate_error *error) {
    ost_io_call call = {OST_IO_ALLOCATE, target->path, .size = target->size};
    int result;
    OST_SYSTEM_CALL(result, &call, fallocate(target->file.fd, 0, 0, (off_t)target->size));
    if (result < 0 && (errno == EOPNOTSUPP || errno == ENOSYS || errno == EINVAL)) {
        OST_SYSTEM_CALL(result, &call, ftruncate(target->file.fd, (off_t)target->size));
    }
    return result < 0 ? ost_file_fail(error, target->path, "reserve its space") : OPTSTATE_OK;
}

static optstate_status create(ost_new_file *target, optstate_error *error) {
    OST_TRY(ost_file_open(target->path, O_WRONLY | O_CREAT | O_EXCL, &target->file, error));
    if (forced_direct || (target->size >= SMALLEST_DIRECT_BYTES && !is_in_ram(&target->file))) {
        target->direct = ost_file_set_direct(&target->file, true) || forced_direct;
    }
    return target->direct && !target->is_open_ended ? set_size(target, error) : OPTSTATE_OK;
}

optstate_status ost_new_file_settle(ost_new_file *file, optstate_error *error) {
    if (file->direct) {
        ost_file_set_direct(&file->file, false);
    }
    for (const struct ost_unaligned_tail *tail = file->unaligned_tails; tail; tail = tail->next) {
        OST_TRY(ost_file_write(&file->file, tail->offset, tail->data, tail->size, error));
    }
    return OPTSTATE_OK;
}

void ost_new_file_close(ost_new_file *file) {
    ost_file_close(&file->file);
    while (file->unaligned_tails) {
        struct ost_unaligned_tail *next = file->unaligned_tails->next;
        ost_free(file->unaligned_tails);
        file->unaligned_tails = next;
    }
}

static char *current_slot(const ost_range *range) {
    return range->slots + (size_t)range->slot * SLOT_BYTES;
}

/* Keeps the bytes [begin, end) of the current slot for ost_new_file_settle. */
static optstate_status put_off(const ost_range *range, size_t begin, size_t end, optstate_error *error) {
    if (begin >= end) {
        return OPTSTATE_OK;
    }
    struct ost_unaligned_tail *tail = ost_malloc(sizeof *tail + end - begin);
    OST_NEED(tail, error);
    memcpy(tail->data, current_slot(range) + begin, end - begin);
    tail->offset = range->offset + begin;
    tail->size = end - begin;
    pthread_mutex_lock(&range->target->lock);
    tail->next = range->target->unaligned_tails;
    range->target->unaligned_tails = tail;
    pthread_mutex_unlock(&range->target->lock);
    return OPTSTATE_OK;
}

/* How many of the current slot's first bytes are another range's. */
static size_t foreign_bytes(const ost_range *range) {
    return range->begin > range->offset ? range->begin - range->offset : 0;
}

/* Submits the slot's whole pages, and carries the rest over to the next slot. */
static optstate_status flush_direct(ost_range *range, optstate_error *error) {
    const size_t end = range->filled / OST_DIRECT_ALIGNMENT * OST_DIRECT_ALIGNMENT;
    const size_t begin = OST_ROUND_UP(foreign_bytes(range), OST_DIRECT_ALIGNMENT);
    if (end == 0) {
        return OPTSTATE_OK;
    }
    OST_TRY(put_off(range, foreign_bytes(range), begin, error));
    char *slot = current_slot(range);
    if (begin < end) {
        range->requests[range->slot] = (ost_io_request){.file = &range->target->file,
                                                        .offset = range->offset + begin,
                                                        .data = slot + begin,
                                                        .size = end - begin,
                                                        .write = true};
        ost_queue_submit(range->queue, &range->requests[range->slot]);
    }
    range->slot = (range->slot + 1) % OST_RANGE_SLOTS;
    OST_TRY(ost_queue_wait(range->queue, &range->requests[range->slot], error));
    range->offset += end;
    range->filled -= end;
    memcpy(current_slot(range), slot + end, range->filled);
    return OPTSTATE_OK;
}

static optstate_status write_buffered(ost_range *range, const void *data, size_t size, optstate_error *error) {
    OST_TRY(ost_file_write(&range->target->file, range->offset, data, size, error));
    range->offset += size;
    range->filled = 0;
    return OPTSTATE_OK;
}

static optstate_status flush(ost_range *range, optstate_error *error) {
    return range->target->direct ? flush_direct(range, error)
                                 : write_buffered(range, current_slot(range), range->filled, error);
}

optstate_status ost_range_begin(ost_range *range, ost_new_file *file, uint64_t offset, optstate_error *error) {
    pthread_mutex_lock(&file->lock);
    const optstate_status created = file->file.is_open ? OPTSTATE_OK : create(file, error);
    pthread_mutex_unlock(&file->lock);
    OST_TRY(created);
    if (file->direct && !range->queue) {
        ost_free(range->slots);
        range->slots = ost_malloc_pages(OST_RANGE_MEMORY_BYTES);
        OST_NEED(range->slots, error);
        OST_TRY(ost_queue_create(OST_RANGE_SLOTS, &range->queue, error));
    }
    range->slots = range->slots ? range->slots : ost_malloc_pages(OST_RANGE_STEP_BYTES);
    OST_NEED(range->slots, error);
    range->target = file;
    range->slot = 0;
    range->begin = offset;
    range->filled = file->direct ? offset % OST_DIRECT_ALIGNMENT : 0;
    range->offset = offset - range->filled;
    return OPTSTATE_OK;
}

optstate_status ost_range_reserve(ost_range *range, size_t size, char **room, optstate_error *error) {
    if (range->filled + size > (range->target->direct ? SLOT_BYTES : OST_RANGE_STEP_BYTES)) {
        OST_TRY(flush(range, error));
    }
    *room = current_slot(range) + range->filled;
    range->filled += size;
    return OPTSTATE_OK;
}

optstate_status ost_range_append(ost_range *range, const void *data, size_t size, optstate_error *error) {
    if (!range->target->direct && size > OST_RANGE_STEP_BYTES / 4) {
        OST_TRY(flush(range, error));
        return write_buffered(range, data, size, error);
    }
    for (size_t done = 0, step; done < size; done += step) {
        char *room;
        step = OST_MIN(size - done, OST_RANGE_STEP_BYTES);
        OST_TRY(ost_range_reserve(range, step, &room, error));
        memcpy(room, (const char *)data + done, step);
    }
    return OPTSTATE_OK;
}

optstate_status ost_range_end(ost_range *range, optstate_error *error) {
    OST_TRY(flush(range, error));
    if (range->target->direct) {
        OST_TRY(put_off(range, foreign_bytes(range), range->filled, error));
        return ost_queue_wait(range->queue, NULL, error);
    }
    /* The device starts now, so that the sync finds little left to do. */
    sync_file_range(range->target->file.fd, (off_t)range->begin, (off_t)(range->offset - range->begin),
                    SYNC_FILE_RANGE_WRITE);
    return OPTSTATE_OK;
}

void ost_range_release(ost_range *range) {
    ost_queue_destroy(range->queue);
    ost_free(range->slots);
    *range = (ost_range){0};
}

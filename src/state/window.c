#include "state/window.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/pool.h"
#include "io/requests.h"

/* A range is joined at once only to one of the last few, which is enough for a tensor whose columns lie in many files.
 */
#define RECENT_RANGES 64
#define MOST_RANGES 4096
#define READ_AHEAD_GROWTH 4

/* A file is known by the address of its path, which all copies of its source share. */
static bool is_near(const ost_fetched *a, const ost_fetched *b, uint64_t gap) {
    return a->file.path == b->file.path && a->begin <= b->end + gap && b->begin <= a->end + gap;
}

/* Returns the bytes that `range` has gained. */
static uint64_t widen(ost_fetched *range, const ost_fetched *other) {
    const uint64_t before = range->end - range->begin;
    range->begin = OST_MIN(range->begin, other->begin);
    range->end = OST_MAX(range->end, other->end);
    return range->end - range->begin - before;
}

static bool add(ost_ranges *ranges, const ost_fetched *range, uint64_t *bytes) {
    for (size_t i = ranges->count; i > 0 && ranges->count - i < RECENT_RANGES; i--) {
        if (is_near(&ranges->items[i - 1], range, OST_JOINED_GAP_BYTES)) {
            *bytes += widen(&ranges->items[i - 1], range);
            return true;
        }
    }
    if (!OST_RESERVE(ranges->items, ranges->capacity, ranges->count + 1)) {
        return false;
    }
    ranges->items[ranges->count++] = *range;
    *bytes += range->end - range->begin;
    return true;
}

void ost_window_clear(ost_window *window) {
    window->planned.count = window->step.count = 0;
    window->planned_bytes = 0;
    window->is_fetched = false;
}

optstate_status ost_window_want(ost_window *window, const ost_file *file, uint64_t begin, uint64_t end,
                                optstate_error *error) {
    const ost_fetched range = {*file, begin, OST_MIN(end, file->size)};
    const bool is_kept = range.begin < range.end && window->step.count <= MOST_RANGES;
    OST_NEED(!is_kept || add(&window->step, &range, &(uint64_t){0}), error);
    return OPTSTATE_OK;
}

optstate_status ost_window_plan_step(ost_window *window, uint64_t most_bytes, bool *fits, optstate_error *error) {
    ost_ranges *planned = &window->planned;
    const size_t count = planned->count, recent = OST_MIN(count, RECENT_RANGES), steps = window->step.count;
    uint64_t before[RECENT_RANGES][2], bytes = window->planned_bytes;
    for (size_t i = 0; i < recent; i++) {
        before[i][0] = planned->items[count - 1 - i].begin;
        before[i][1] = planned->items[count - 1 - i].end;
    }
    window->step.count = 0;
    for (size_t i = 0; i < steps; i++) {
        OST_NEED(add(planned, &window->step.items[i], &bytes), error);
    }
    if ((*fits = bytes <= most_bytes && planned->count <= MOST_RANGES)) {
        window->planned_bytes = bytes;
        return OPTSTATE_OK;
    }
    planned->count = count;
    for (size_t i = 0; i < recent; i++) {
        planned->items[count - 1 - i].begin = before[i][0];
        planned->items[count - 1 - i].end = before[i][1];
    }
    return OPTSTATE_OK;
}

static int compare_ranges(const void *left, const void *right) {
    const ost_fetched *a = left, *b = right;
    const uintptr_t a_file = (uintptr_t)a->file.path, b_file = (uintptr_t)b->file.path;
    return a_file != b_file ? (a_file > b_file) - (a_file < b_file) : (a->begin > b->begin) - (a->begin < b->begin);
}

size_t ost_window_join(ost_window *window) {
    ost_ranges *ranges = &window->planned;
    uint64_t spare_bytes = window->planned_bytes / 8;
    if (ranges->count == 0) {
        return 0;
    }
    qsort(ranges->items, ranges->count, sizeof *ranges->items, compare_ranges);
    size_t kept = 0, bytes = 0;
    for (const ost_fetched *range = ranges->items; range < ranges->items + ranges->count; range++) {
        if (kept && is_near(&ranges->items[kept - 1], range, OST_MIN(spare_bytes, OST_JOINED_GAP_BYTES))) {
            ost_fetched *last = &ranges->items[kept - 1];
            spare_bytes -= range->begin - OST_MIN(last->end, range->begin);
            bytes += widen(last, range);
        } else {
            bytes += range->end - range->begin;
            ranges->items[kept++] = *range;
        }
    }
    ranges->count = kept;
    return bytes;
}

static optstate_status reserve(char **memory, size_t *capacity, size_t size, optstate_error *error) {
    if (size > *capacity) {
        ost_free(*memory);
        *capacity = OST_ROUND_UP(size, 2 * OST_MIB);
        *memory = ost_malloc_pages(*capacity);
        *capacity = *memory ? *capacity : 0;
    }
    OST_NEED(*memory, error);
    return OPTSTATE_OK;
}

static optstate_status fetch_one(void *context, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const ost_fetched *range = (const ost_fetched *)context + index;
    return ost_file_read(&range->file, range->begin, range->data, range->end - range->begin, error);
}

optstate_status ost_window_fetch(ost_window *window, optstate_error *error) {
    ost_ranges *planned = &window->planned;
    if (planned->count == 0) {
        return OPTSTATE_OK;
    }
    OST_TRY(reserve(&window->memory, &window->memory_bytes, ost_window_join(window), error));
    char *next = window->memory;
    for (ost_fetched *range = planned->items; range < planned->items + planned->count; range++) {
        range->data = next;
        next += range->end - range->begin;
    }
    OST_TRY(ost_pool_run(OST_REQUESTS_AT_ONCE, planned->count, fetch_one, planned->items, error));
    window->is_fetched = true;
    return OPTSTATE_OK;
}

static bool holds(const ost_fetched *range, const ost_file *file, uint64_t offset) {
    return range->file.path == file->path && range->begin <= offset && offset < range->end;
}

static const ost_fetched *find(const ost_window *window, const ost_file *file, uint64_t offset) {
    const ost_fetched wanted = {*file, offset};
    size_t low = 0;
    for (size_t high = window->is_fetched ? window->planned.count : 0; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (compare_ranges(&window->planned.items[middle], &wanted) <= 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low && holds(&window->planned.items[low - 1], file, offset) ? &window->planned.items[low - 1]
           : holds(&window->ahead, file, offset)                       ? &window->ahead
                                                                       : NULL;
}

/* How much to fetch for a read that was not planned. */
static uint64_t read_ahead_bytes(ost_window *window, const ost_file *file, uint64_t offset, size_t size) {
    const bool goes_on = window->ahead.file.path == file->path && offset == window->last_end;
    window->last_begin = goes_on ? window->last_begin : offset;
    const uint64_t so_far = offset - window->last_begin;
    const uint64_t likely = holds(&window->piece, file, offset) ? window->piece.end - offset
                            : so_far >= OST_SMALL_READ_BYTES    ? so_far * (READ_AHEAD_GROWTH - 1)
                                                                : 0;
    const uint64_t bytes = OST_MAX(OST_MIN(OST_MIN(likely, file->store->request_bytes), file->size - offset), size);
    window->last_end = offset + bytes;
    return bytes;
}

static optstate_status read_unplanned(ost_window *window, const ost_file *file, uint64_t offset, char *data,
                                      size_t size, optstate_error *error) {
    /* Checksums are read between the bytes that they belong to, and must not cost those their read-ahead. */
    const bool is_aside = window->piece.file.path == file->path && !holds(&window->piece, file, offset);
    if (is_aside && size < OST_SMALL_READ_BYTES) {
        return ost_file_read(file, offset, data, size, error);
    }
    const uint64_t bytes = read_ahead_bytes(window, file, offset, size);
    ost_fetched *ahead = &window->ahead;
    *ahead = (ost_fetched){*file, offset, offset, ahead->data};
    if (bytes == size) {
        return ost_file_read(file, offset, data, size, error);
    }
    OST_TRY(reserve(&ahead->data, &window->ahead_capacity, bytes, error));
    OST_TRY(ost_file_read(file, offset, ahead->data, bytes, error));
    ahead->end = offset + bytes;
    memcpy(data, ahead->data, size);
    return OPTSTATE_OK;
}

optstate_status ost_window_read(ost_window *window, const ost_file *file, uint64_t offset, void *data, size_t size,
                                optstate_error *error) {
    for (size_t done = 0, step; done < size; done += step) {
        const ost_fetched *range = find(window, file, offset + done);
        if (!range) {
            return read_unplanned(window, file, offset + done, (char *)data + done, size - done, error);
        }
        step = OST_MIN(size - done, range->end - (offset + done));
        memcpy((char *)data + done, range->data + (offset + done - range->begin), step);
    }
    return OPTSTATE_OK;
}

void ost_window_release(ost_window *window) {
    ost_free(window->planned.items);
    ost_free(window->step.items);
    ost_free(window->memory);
    ost_free(window->ahead.data);
    *window = (ost_window){0};
}

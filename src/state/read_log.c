#include "state/read_log.h"

#include <libdeflate.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "base/alloc.h"
#include "base/checked.h"

/* A read that continues one of this many newest runs joins it: there is about one such run for each thread. */
#define OPEN_RUNS 16
/* A checkpoint may have a file for each tensor, so a short log takes nothing from the heap. */
#define FIRST_RUNS 4

struct ost_read_log {
    pthread_mutex_t lock;
    atomic_long *runs_left;
    ost_read_run *runs;
    size_t count;
    size_t capacity; /* on the heap */
    bool incomplete; /* a run was not kept, which costs a second read and no more */
    bool closed;
    ost_read_run first_runs[FIRST_RUNS];
};

static void free_runs(void *context) {
    const ost_read_log *log = context;
    ost_free(log->capacity ? log->runs : NULL);
}

static bool make_room(ost_read_log *log) {
    if (log->count < FIRST_RUNS) {
        return true;
    }
    ost_read_run *runs = log->capacity ? log->runs : NULL;
    if (!OST_RESERVE(runs, log->capacity, log->count + 1)) {
        return false;
    }
    log->runs = log->count == FIRST_RUNS ? memcpy(runs, log->first_runs, sizeof log->first_runs) : runs;
    return true;
}

ost_read_log *ost_read_log_create(ost_arena *arena, atomic_long *runs_left) {
    ost_read_log *log = OST_NEW(arena, ost_read_log, 1);
    if (!log) {
        return NULL;
    }
    *log = (ost_read_log){PTHREAD_MUTEX_INITIALIZER, runs_left, log->first_runs};
    return ost_arena_defer(arena, free_runs, log) ? log : NULL;
}

static void keep(ost_read_log *log, ost_read_run run) {
    for (size_t i = log->count; i > 0 && log->count - i < OPEN_RUNS; i--) {
        ost_read_run *open = &log->runs[i - 1];
        if (open->end == run.begin) {
            open->crc32 = (uint32_t)crc32_combine(open->crc32, run.crc32, (z_off_t)(run.end - run.begin));
            open->end = run.end;
            return;
        }
    }
    if (--*log->runs_left >= 0 && make_room(log)) {
        log->runs[log->count++] = run;
    } else {
        log->incomplete = true;
    }
}

void ost_read_log_add(ost_read_log *log, uint64_t offset, const void *data, size_t size) {
    if (!log->closed) {
        const ost_read_run run = {offset, offset + size, libdeflate_crc32(0, data, size)};
        pthread_mutex_lock(&log->lock);
        keep(log, run);
        pthread_mutex_unlock(&log->lock);
    }
}

void ost_read_log_adopt(ost_read_log *log, ost_read_run run) {
    if (run.begin < run.end) {
        keep(log, run);
    } else {
        log->incomplete = true;
    }
}

void ost_read_log_encode(const ost_read_log *log, uint64_t tag, ost_buffer *out) {
    for (size_t i = 0; i < log->count + log->incomplete; i++) {
        const ost_read_run run = i < log->count ? log->runs[i] : (ost_read_run){0};
        const uint64_t numbers[] = {tag, run.begin, run.end, run.crc32};
        for (size_t j = 0; j < OST_COUNT_OF(numbers); j++) {
            ost_buffer_varint(out, numbers[j]);
        }
    }
}

/* Of runs that begin together, the longest comes first. */
static int compare_runs(const void *left, const void *right) {
    const ost_read_run *a = left;
    const ost_read_run *b = right;
    return a->begin != b->begin ? (a->begin > b->begin) - (a->begin < b->begin) : (a->end < b->end) - (a->end > b->end);
}

void ost_read_log_close(ost_read_log *log) {
    if (!log->closed && log->count > 1) {
        qsort(log->runs, log->count, sizeof *log->runs, compare_runs);
    }
    for (size_t i = 0; !log->closed && i < log->count; i++) {
        log->runs[i].reach = OST_MAX(log->runs[i].end, i > 0 ? log->runs[i - 1].reach : 0);
    }
    log->closed = true;
}

static size_t first_from(const ost_read_log *log, uint64_t offset) {
    size_t low = 0;
    for (size_t high = log->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (log->runs[middle].begin < offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

int ost_read_log_share(const ost_read_log *log, uint64_t begin, uint64_t end) {
    size_t i = first_from(log, begin);
    uint64_t at = OST_MIN(OST_MAX(i > 0 ? log->runs[i - 1].reach : 0, begin), end);
    uint64_t read_bytes = at - begin;
    for (; i < log->count && log->runs[i].begin < end; i++) {
        const uint64_t reach = OST_MIN(log->runs[i].reach, end);
        read_bytes += reach - OST_MAX(log->runs[i].begin, at);
        at = reach;
    }
    if (read_bytes == 0) {
        return log->incomplete;
    }
    const double fraction = (double)read_bytes / (double)(end - begin);
    return read_bytes == end - begin ? OST_ALL_READ : 1 + (int)(fraction * (OST_ALL_READ - 2));
}

ost_read_run ost_read_log_next(const ost_read_log *log, uint64_t begin, uint64_t end) {
    for (size_t i = log ? first_from(log, begin) : 0; log && i < log->count && log->runs[i].begin < end; i++) {
        if (log->runs[i].end <= end) {
            return log->runs[i];
        }
    }
    return (ost_read_run){end, end};
}

/* optstate_state_guard_reads: each zip entry's CRC is tested before the first read from it. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "codecs/zip.h"

/* Bytes of a file. It leads the structs below, so that one search serves both. */
typedef struct span {
    uint64_t begin;
    uint64_t end;
    uint64_t reach; /* the furthest end of this span and those that begin before it */
} span;

typedef struct guarded_entry {
    span data;
    ost_zip_entry entry;
    pthread_mutex_t testing;
    atomic_bool passed;
} guarded_entry;

typedef struct guarded_zip {
    span archive;
    ost_source *source;
    /* From the first read on: a checkpoint may have a zip for each chunk, and few of them may be read. */
    atomic_bool listed;
    uint64_t directory_offset;
    guarded_entry *entries;
    size_t count;
} guarded_zip;

typedef struct listings {
    pthread_mutex_t lock;
    ost_arena arena;
} listings;

typedef struct guarded_file {
    ost_read_guard guard;
    ost_source unguarded; /* for the tests' own reads */
    listings *listings;
    guarded_zip *zips;
    size_t count;
} guarded_file;

static int compare_spans(const void *left, const void *right) {
    const span *a = left, *b = right;
    return (a->begin > b->begin) - (a->begin < b->begin);
}

static span *span_at(void *items, size_t item_bytes, size_t index) {
    return (span *)((char *)items + index * item_bytes);
}

static void sort_spans(void *items, size_t count, size_t item_bytes) {
    qsort(items, count, item_bytes, compare_spans);
    uint64_t reach = 0;
    for (size_t i = 0; i < count; i++) {
        span *each = span_at(items, item_bytes, i);
        each->reach = reach = OST_MAX(reach, each->end);
    }
}

static size_t first_reaching_past(void *items, size_t count, size_t item_bytes, uint64_t offset) {
    size_t low = 0;
    for (size_t high = count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (span_at(items, item_bytes, middle)->reach <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static ost_zip view_of(const guarded_file *file, const guarded_zip *zip, ost_source_reader *reader) {
    return (ost_zip){.reader = reader,
                     .source = &file->unguarded,
                     .offset = zip->archive.begin,
                     .size = zip->archive.end - zip->archive.begin,
                     .has_crcs = true,
                     .directory_offset = zip->directory_offset};
}

static optstate_status keep_entries(ost_arena *arena, const ost_zip *opened, guarded_zip *zip, optstate_error *error) {
    zip->directory_offset = opened->directory_offset;
    zip->count = 0;
    OST_NEED(zip->entries = OST_NEW(arena, guarded_entry, opened->count), error);
    for (size_t i = 0; i < opened->count; i++) {
        ost_zip_entry entry = opened->entries[i];
        uint64_t begin = 0;
        const optstate_status status = ost_zip_find_data(opened, &entry, &begin, error);
        if (status == OPTSTATE_CORRUPT) {
            continue; /* opening would have failed if a tensor lay in it */
        }
        OST_TRY(status);
        OST_NEED(entry.name = ost_arena_strdup(arena, entry.name), error);
        zip->entries[zip->count++] =
            (guarded_entry){{begin, begin + entry.stored_bytes}, entry, PTHREAD_MUTEX_INITIALIZER};
    }
    sort_spans(zip->entries, zip->count, sizeof *zip->entries);
    return OPTSTATE_OK;
}

static optstate_status list_entries(const guarded_file *file, guarded_zip *zip, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_source_reader reader = {0};
    pthread_mutex_lock(&file->listings->lock);
    if (!zip->listed) {
        ost_zip opened = view_of(file, zip, &reader);
        opened.arena = &scratch;
        OST_TRY_CLEANUP(ost_zip_open(&opened, error));
        OST_TRY_CLEANUP(keep_entries(&file->listings->arena, &opened, zip, error));
        zip->listed = true;
    }
cleanup:
    pthread_mutex_unlock(&file->listings->lock);
    ost_source_reader_close(&reader);
    ost_arena_release(&scratch);
    return status;
}

/* It reads through the window of the reader that asks, which may have the bytes already. */
static optstate_status test_entry(const guarded_file *file, const guarded_zip *zip, guarded_entry *entry,
                                  const ost_source_reader *asking, optstate_error *error) {
    ost_source_reader reader = {.window = asking->window};
    pthread_mutex_lock(&entry->testing);
    const ost_zip opened = view_of(file, zip, &reader);
    const optstate_status status =
        entry->passed ? OPTSTATE_OK : ost_zip_check_entry(&opened, &entry->entry, NULL, error);
    entry->passed = status == OPTSTATE_OK;
    pthread_mutex_unlock(&entry->testing);
    reader.window = asking->window ? NULL : reader.window;
    ost_source_reader_close(&reader);
    return status;
}

static optstate_status admit_to_zip(const guarded_file *file, guarded_zip *zip, const ost_source_reader *asking,
                                    uint64_t begin, uint64_t end, optstate_error *error) {
    OST_TRY(zip->listed ? OPTSTATE_OK : list_entries(file, zip, error));
    size_t i = first_reaching_past(zip->entries, zip->count, sizeof *zip->entries, begin);
    for (; i < zip->count && zip->entries[i].data.begin < end; i++) {
        if (!zip->entries[i].passed && zip->entries[i].data.end > begin) {
            OST_TRY(test_entry(file, zip, &zip->entries[i], asking, error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status admit(const ost_read_guard *guard, ost_source_reader *reader, uint64_t begin, uint64_t end,
                             optstate_error *error) {
    const guarded_file *file = (const guarded_file *)guard;
    size_t i = first_reaching_past(file->zips, file->count, sizeof *file->zips, begin);
    for (; i < file->count && file->zips[i].archive.begin < end; i++) {
        if (file->zips[i].archive.end > begin) {
            OST_TRY(admit_to_zip(file, &file->zips[i], reader, begin, end, error));
        }
    }
    return OPTSTATE_OK;
}

static int compare_sources(const void *left, const void *right) {
    const uintptr_t a = (uintptr_t)((const guarded_zip *)left)->source;
    const uintptr_t b = (uintptr_t)((const guarded_zip *)right)->source;
    return (a > b) - (a < b);
}

/* The zips whose files have no guard yet. Those of one file are neighbours. */
static optstate_status find_zips(ost_state *state, guarded_zip **zips, size_t *count, optstate_error *error) {
    uint64_t offset = 0, size = 0;
    size_t room = 0;
    for (const ost_check *check = state->checks; check; check = check->next) {
        room += check->crcs && ost_zip_starts_with(check->crcs, &offset, &size);
    }
    OST_NEED(*zips = OST_NEW(&state->arena, guarded_zip, room), error);
    for (const ost_check *check = state->checks; check; check = check->next) {
        if (check->crcs && !check->crcs->source->guard && ost_zip_starts_with(check->crcs, &offset, &size)) {
            (*zips)[(*count)++] = (guarded_zip){{offset, offset + size}, check->crcs->source};
        }
    }
    qsort(*zips, *count, sizeof **zips, compare_sources);
    return OPTSTATE_OK;
}

static void release_listings(void *shared) {
    ost_arena_release(&((listings *)shared)->arena);
}

optstate_status optstate_state_guard_reads(optstate_state *state, optstate_error *error) {
    OST_REQUIRE(state, "a state", error);
    guarded_zip *zips = NULL;
    size_t count = 0;
    OST_TRY(find_zips(state, &zips, &count, error));
    listings *shared = OST_NEW(&state->arena, listings, 1);
    OST_NEED(shared, error);
    *shared = (listings){PTHREAD_MUTEX_INITIALIZER};
    OST_NEED(ost_arena_defer(&state->arena, release_listings, shared), error);
    for (size_t first = 0, end = 0; first < count; first = end) {
        ost_source *source = zips[first].source;
        while (end < count && zips[end].source == source) {
            end++;
        }
        guarded_file *file = OST_NEW(&state->arena, guarded_file, 1);
        OST_NEED(file, error);
        *file = (guarded_file){{admit}, *source, shared, zips + first, end - first};
        file->unguarded.log = NULL;
        sort_spans(file->zips, file->count, sizeof *file->zips);
        source->guard = &file->guard;
    }
    return OPTSTATE_OK;
}

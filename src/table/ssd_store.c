/* The SSD tier: a write-back cache in front of the database.
 *
 * A batch's misses become one exchange: the dirty rows that make way are copied out and written, while the missing
 * rows are read. A prefetch leaves its exchange running on a thread of its own, which touches only the exchange and
 * the records of LOADING lines. Whoever needs the database next settles it first. Rows whose write failed stay in the
 * exchange and are tried again, so a full disk loses nothing.
 */
#include "table/store.h"

#ifdef OST_HAVE_ROCKSDB

#include <pthread.h>
#include <string.h>

#include "base/alloc.h"
#include "base/pool.h"
#include "table/cache.h"
#include "table/database.h"

#define READS_PER_TASK 512
#define READERS_PER_THREAD 4 /* reads block, and an SSD is fast only with many at once */
#define FLUSH_BYTES (4 * OST_MIB)

typedef struct record_list {
    ost_keyed_record *items;
    size_t count;
    size_t capacity;
} record_list;

typedef struct ssd_store {
    ost_store base;
    ost_database *database;
    int threads;
    ost_cache cache;
    record_list reads;
    record_list writes;
    uint8_t *write_bytes;
    size_t write_bytes_capacity;
    bool written; /* the outcome of an exchange */
    bool read;
    bool is_running;
    pthread_t runner;
} ssd_store;

typedef struct ssd_frozen {
    ost_frozen base;
    ost_moment *moment;
} ssd_frozen;

static ost_keyed_record keyed(const ssd_store *ssd, int64_t id, uint8_t *record) {
    return (ost_keyed_record){.id = id, .bucket = (uint32_t)ost_bucket_of(&ssd->base.buckets, id), .record = record};
}

static optstate_status exchange_task(void *context, size_t task, int worker, optstate_error *error) {
    (void)worker;
    ssd_store *ssd = context;
    if (task == 0) {
        ost_keyed_records_sort(ssd->writes.items, ssd->writes.count);
        OST_TRY(ost_database_write(ssd->database, ssd->writes.items, ssd->writes.count, error));
        ssd->written = true;
        return OPTSTATE_OK;
    }
    const size_t first = (task - 1) * READS_PER_TASK;
    return ost_database_read(ssd->database, ssd->reads.items + first, OST_MIN(ssd->reads.count - first, READS_PER_TASK),
                             error);
}

static optstate_status run_exchange(ssd_store *ssd, optstate_error *error) {
    ssd->written = false;
    ost_keyed_records_sort(ssd->reads.items, ssd->reads.count);
    const optstate_status status =
        ost_pool_run(ssd->threads, 1 + OST_DIV_UP(ssd->reads.count, READS_PER_TASK), exchange_task, ssd, error);
    ssd->read = status == OPTSTATE_OK;
    return status;
}

/* A failure is not lost: whoever needs those rows repeats the work and reports it. */
static void *run_in_background(void *ssd) {
    run_exchange(ssd, NULL);
    return NULL;
}

static void finish_exchange(ssd_store *ssd) {
    for (size_t i = 0; i < ssd->reads.count; i++) {
        const ost_keyed_record *read = &ssd->reads.items[i];
        if (ssd->read) {
            ssd->cache.lines[read->slot].state = read->found ? OST_LINE_CLEAN : OST_LINE_ABSENT;
        } else {
            ost_cache_forget(&ssd->cache, read->id);
        }
    }
    ssd->base.reads += ssd->reads.count;
    ssd->reads.count = 0;
    if (ssd->written) {
        ssd->base.writes += ssd->writes.count;
        ssd->writes.count = 0;
    }
}

static void join_runner(ssd_store *ssd) {
    if (ssd->is_running) {
        pthread_join(ssd->runner, NULL);
        ssd->is_running = false;
        finish_exchange(ssd);
    }
}

static optstate_status exchange_now(ssd_store *ssd, optstate_error *error) {
    const optstate_status status = run_exchange(ssd, error);
    finish_exchange(ssd);
    return status;
}

/* Afterwards every row is in the cache or the database. */
static optstate_status settle(ssd_store *ssd, optstate_error *error) {
    join_runner(ssd);
    return ssd->writes.count ? exchange_now(ssd, error) : OPTSTATE_OK;
}

static optstate_status reserve_writes(ssd_store *ssd, size_t count, optstate_error *error) {
    OST_NEED(OST_RESERVE(ssd->writes.items, ssd->writes.capacity, count), error);
    OST_NEED(OST_RESERVE(ssd->write_bytes, ssd->write_bytes_capacity, count * ssd->base.record_bytes), error);
    return OPTSTATE_OK;
}

/* Returns the record for the caller to fill. */
static uint8_t *queue_write(ssd_store *ssd, int64_t id) {
    uint8_t *record = ssd->write_bytes + ssd->writes.count * ssd->base.record_bytes;
    ssd->writes.items[ssd->writes.count++] = keyed(ssd, id, record);
    return record;
}

static optstate_status plan_exchange(ssd_store *ssd, ost_row_request *request, size_t misses, ost_purpose purpose,
                                     optstate_error *error) {
    OST_TRY(reserve_writes(ssd, misses, error));
    OST_NEED(OST_RESERVE(ssd->reads.items, ssd->reads.capacity, misses), error);
    OST_TRY(ost_cache_make_room(&ssd->cache, request->count - misses, misses, error));
    ssd->base.cache_bytes = ost_cache_bytes(&ssd->cache);
    for (size_t i = 0; i < request->count; i++) {
        if (request->slots[i] == OST_NO_SLOT) { /* unless the id came up before */
            request->slots[i] = ost_index_probe(&ssd->cache.index, request->ids[i])->slot;
        }
        if (request->slots[i] != OST_NO_SLOT) {
            continue;
        }
        ost_line old;
        request->slots[i] = ost_cache_take(&ssd->cache, request->ids[i], purpose, &old);
        uint8_t *record = ost_slab_record(&ssd->cache.slab, request->slots[i]);
        if (old.state == OST_LINE_DIRTY) {
            memcpy(queue_write(ssd, old.id), record, ssd->base.record_bytes);
        }
        ssd->reads.items[ssd->reads.count] = keyed(ssd, request->ids[i], record);
        ssd->reads.items[ssd->reads.count++].slot = request->slots[i];
    }
    return OPTSTATE_OK;
}

/* Gives every id a line. If that has planned an exchange, the caller runs it. */
static optstate_status find_lines(ssd_store *ssd, ost_row_request *request, ost_purpose purpose, bool *planned,
                                  optstate_error *error) {
    *planned = false;
    ost_cache_outcome found = ost_cache_find(&ssd->cache, request->ids, request->count, purpose, request->slots);
    if (!found.misses && !found.any_loading) {
        return OPTSTATE_OK;
    }
    join_runner(ssd);
    if (found.any_loading && !ssd->read) {
        found = ost_cache_find(&ssd->cache, request->ids, request->count, OST_FOR_REPEAT, request->slots);
    }
    if (found.misses) {
        OST_TRY(settle(ssd, error));
        OST_TRY(plan_exchange(ssd, request, found.misses, purpose, error));
        *planned = true;
    }
    return OPTSTATE_OK;
}

/* A load passes the cache by, and so needs no memory for it. */
static optstate_status append(ssd_store *ssd, ost_row_request *request, optstate_error *error) {
    OST_TRY(settle(ssd, error));
    OST_TRY(reserve_writes(ssd, request->count, error));
    for (size_t i = 0; i < request->count; i++) {
        request->records[i] = queue_write(ssd, request->ids[i]);
        request->missing[request->missing_count++] = (uint32_t)i;
    }
    return OPTSTATE_OK;
}

static optstate_status acquire(ost_store *store, ost_row_request *request, optstate_error *error) {
    ssd_store *ssd = (ssd_store *)store;
    OST_TRY(ost_database_check_process(error));
    request->missing_count = 0;
    if (request->access == OST_ACCESS_APPEND && !ssd->cache.line_count) {
        return append(ssd, request, error);
    }
    bool planned = false;
    const ost_purpose purpose = request->access == OST_ACCESS_WRITE ? OST_FOR_REPEAT : OST_FOR_LOOKUP;
    OST_TRY(find_lines(ssd, request, purpose, &planned, error));
    if (planned) {
        OST_TRY(exchange_now(ssd, error));
    }
    for (size_t i = 0; i < request->count; i++) {
        ost_line *line = &ssd->cache.lines[request->slots[i]];
        const bool absent = line->state == OST_LINE_ABSENT;
        if (absent) {
            request->missing[request->missing_count++] = (uint32_t)i;
        }
        if (request->access >= (absent ? OST_ACCESS_CREATE : OST_ACCESS_WRITE)) {
            line->state = OST_LINE_DIRTY;
        }
        request->records[i] =
            line->state == OST_LINE_ABSENT ? NULL : ost_slab_record(&ssd->cache.slab, request->slots[i]);
    }
    return OPTSTATE_OK;
}

static optstate_status prefetch(ost_store *store, ost_row_request *request, optstate_error *error) {
    ssd_store *ssd = (ssd_store *)store;
    OST_TRY(ost_database_check_process(error));
    bool planned = false;
    OST_TRY(find_lines(ssd, request, OST_FOR_PREFETCH, &planned, error));
    if (!planned) {
        return OPTSTATE_OK;
    }
    ssd->is_running = ost_thread_start(&ssd->runner, run_in_background, ssd) == 0;
    return ssd->is_running ? OPTSTATE_OK : exchange_now(ssd, error);
}

static optstate_status remove_ids(ost_store *store, const int64_t *ids, size_t count, optstate_error *error) {
    ssd_store *ssd = (ssd_store *)store;
    OST_TRY(settle(ssd, error));
    OST_NEED(OST_RESERVE(ssd->writes.items, ssd->writes.capacity, count), error);
    for (size_t i = 0; i < count; i++) {
        ssd->writes.items[i] = keyed(ssd, ids[i], NULL);
    }
    OST_TRY(ost_database_write(ssd->database, ssd->writes.items, count, error));
    for (size_t i = 0; i < count; i++) {
        ost_cache_forget(&ssd->cache, ids[i]);
    }
    return OPTSTATE_OK;
}

static optstate_status flush(ssd_store *ssd, optstate_error *error) {
    const size_t window = FLUSH_BYTES / ssd->base.record_bytes + 1;
    OST_TRY(settle(ssd, error));
    OST_TRY(reserve_writes(ssd, OST_MIN(window, ssd->cache.line_count), error));
    for (uint32_t slot = 0; slot < ssd->cache.line_count; slot++) {
        ost_line *line = &ssd->cache.lines[slot];
        if (line->state == OST_LINE_DIRTY) {
            memcpy(queue_write(ssd, line->id), ost_slab_record(&ssd->cache.slab, slot), ssd->base.record_bytes);
            line->state = OST_LINE_CLEAN;
        }
        if (ssd->writes.count == window) {
            OST_TRY(settle(ssd, error));
        }
    }
    return settle(ssd, error);
}

static optstate_status freeze(ost_store *store, const int64_t *starts, bool sorted, ost_frozen **result,
                              optstate_error *error) {
    (void)sorted;
    ssd_store *ssd = (ssd_store *)store;
    OST_TRY(ost_database_check_process(error));
    OST_TRY(flush(ssd, error));
    ssd_frozen *frozen = ost_malloc(sizeof *frozen);
    OST_NEED(frozen, error);
    *frozen = (ssd_frozen){{store, starts}, ost_database_hold(ssd->database)};
    *result = &frozen->base;
    return OPTSTATE_OK;
}

/* The child of a fork releases nothing: it all belongs to the parent. */
static bool is_ours(void) {
    return ost_database_check_process(NULL) == OPTSTATE_OK;
}

static void thaw(ost_frozen *frozen) {
    if (is_ours()) {
        ost_database_let_go(((ssd_store *)frozen->store)->database, ((ssd_frozen *)frozen)->moment);
        ost_free(frozen);
    }
}

static void close_cursor(ost_frozen *frozen, ost_row_cursor *cursor) {
    (void)frozen;
    if (is_ours()) {
        ost_scan_close(cursor->scan);
    }
    *cursor = (ost_row_cursor){0};
}

/* Counted from this rank's first. */
static int64_t bucket_of_row(const ost_frozen *frozen, int64_t row) {
    int64_t low = 0;
    int64_t high = frozen->store->buckets.end - frozen->store->buckets.first;
    while (high - low > 1) {
        const int64_t middle = low + (high - low) / 2;
        *(frozen->starts[middle] <= row ? &low : &high) = middle;
    }
    return low;
}

static optstate_status move_cursor(ost_frozen *frozen, ost_row_cursor *cursor, int64_t row, optstate_error *error) {
    if (!cursor->scan) {
        OST_TRY(ost_database_check_process(error));
        cursor->scan = ost_scan_open(((ssd_store *)frozen->store)->database, ((ssd_frozen *)frozen)->moment);
        OST_NEED(cursor->scan, error);
        cursor->row = INT64_MAX;
    }
    if (row < cursor->row || row > cursor->row + 1) {
        const int64_t bucket = bucket_of_row(frozen, row);
        if (row < cursor->row || cursor->row < frozen->starts[bucket]) {
            ost_scan_seek(cursor->scan, (uint32_t)(frozen->store->buckets.first + bucket));
            cursor->row = frozen->starts[bucket];
        }
    }
    const optstate_status status = ost_scan_read(cursor->scan, row - cursor->row, &cursor->id, &cursor->record, error);
    if (status != OPTSTATE_OK) {
        cursor->row = INT64_MAX;
    }
    return status;
}

static void destroy(ost_store *store) {
    ssd_store *ssd = (ssd_store *)store;
    if (!is_ours()) {
        return;
    }
    join_runner(ssd);
    ost_database_close(ssd->database);
    ost_cache_release(&ssd->cache);
    ost_free(ssd->reads.items);
    ost_free(ssd->writes.items);
    ost_free(ssd->write_bytes);
    ost_free(ssd);
}

optstate_status ost_ssd_store_create(const ost_buckets *buckets, size_t record_bytes, const char *path,
                                     uint64_t cache_bytes, int threads, ost_store **store, optstate_error *error) {
    static const ost_store_ops ops = {acquire, prefetch, remove_ids, freeze, thaw, move_cursor, close_cursor, destroy};
    ost_database *database = NULL;
    OST_TRY(ost_database_create(path, record_bytes, &database, error));
    ssd_store *ssd = ost_malloc(sizeof *ssd);
    if (!ssd) {
        ost_database_close(database);
        return OST_NO_MEMORY(error);
    }
    *ssd = (ssd_store){.base = {.ops = &ops, .buckets = *buckets, .record_bytes = record_bytes},
                       .database = database,
                       .threads = ost_pool_threads(threads) * READERS_PER_THREAD,
                       .cache = ost_cache_start(record_bytes, cache_bytes)};
    *store = &ssd->base;
    return OPTSTATE_OK;
}

#else

optstate_status ost_ssd_store_create(const ost_buckets *buckets, size_t record_bytes, const char *path,
                                     uint64_t cache_bytes, int threads, ost_store **store, optstate_error *error) {
    (void)buckets, (void)record_bytes, (void)cache_bytes, (void)threads, (void)store;
    return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                    "%s: the SSD tier needs RocksDB, and optstate was built without it; install librocksdb-dev and "
                    "build again, or use the RAM tier",
                    path);
}

#endif

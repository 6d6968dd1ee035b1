#include "io/pages.h"

#include <pthread.h>
#include <string.h>

#include "base/alloc.h"
#include "base/hash.h"

#define PAGE_BYTES (8 * OST_KIB)
#define SETS 1024
#define WAYS 4
/* Enough for the end of one zip and the headers of the next. */
#define LEAST_FETCH_BYTES (24 * OST_KIB)
/* Zips keep their directories at a file's end, and shards their checksums. */
#define TAIL_BYTES (128 * OST_KIB)
#define FETCH_LOCKS 256

typedef struct page {
    uint64_t file;
    uint64_t number;
    uint64_t last_use; /* 0 if it is empty */
} page;

/* Memory that is never touched costs nothing, so a process that uses no store pays nothing for this. */
static struct {
    pthread_mutex_t lock;
    pthread_mutex_t fetching[FETCH_LOCKS];
    uint64_t uses;
    page pages[SETS * WAYS];
    char bytes[SETS * WAYS][PAGE_BYTES];
} cache;

/* In a forked child, another thread may have held a lock, and have been filling a page. */
static void reset(void) {
    pthread_mutex_init(&cache.lock, NULL);
    for (size_t i = 0; i < FETCH_LOCKS; i++) {
        pthread_mutex_init(&cache.fetching[i], NULL);
    }
    memset(cache.pages, 0, sizeof cache.pages);
}

static void set_up(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

/* The page's place, or else that of the one to evict. The lock is held. */
static size_t place_of(uint64_t file, uint64_t number, bool *is_there) {
    const size_t first = ost_hash(&number, sizeof number, file) % SETS * WAYS;
    size_t oldest = first;
    for (size_t i = first; i < first + WAYS; i++) {
        const page *each = &cache.pages[i];
        if ((*is_there = each->last_use && each->file == file && each->number == number)) {
            return i;
        }
        oldest = each->last_use < cache.pages[oldest].last_use ? i : oldest;
    }
    return oldest;
}

/* Copies up to the first page that is missing, and returns how much. */
static size_t take(uint64_t file, uint64_t offset, char *data, size_t size) {
    size_t done = 0;
    pthread_mutex_lock(&cache.lock);
    for (bool is_there = true; is_there && done < size;) {
        const size_t place = place_of(file, (offset + done) / PAGE_BYTES, &is_there);
        const size_t skipped = (offset + done) % PAGE_BYTES, step = OST_MIN(PAGE_BYTES - skipped, size - done);
        if (is_there) {
            cache.pages[place].last_use = ++cache.uses;
            memcpy(data + done, cache.bytes[place] + skipped, step);
            done += step;
        }
    }
    pthread_mutex_unlock(&cache.lock);
    return done;
}

static void keep(uint64_t file, uint64_t offset, const char *data, size_t size) {
    pthread_mutex_lock(&cache.lock);
    for (size_t done = 0; done < size; done += PAGE_BYTES) {
        const uint64_t number = (offset + done) / PAGE_BYTES;
        const size_t place = place_of(file, number, &(bool){false});
        cache.pages[place] = (page){file, number, ++cache.uses};
        memcpy(cache.bytes[place], data + done, OST_MIN(PAGE_BYTES, size - done));
    }
    pthread_mutex_unlock(&cache.lock);
}

static uint64_t start_of_tail(const ost_file *file) {
    return file->size <= OST_SMALL_FILE_BYTES ? 0 : (file->size - TAIL_BYTES) / PAGE_BYTES * PAGE_BYTES;
}

static optstate_status fetch_around(const ost_file *file, uint64_t key, uint64_t offset, char *data, size_t size,
                                    ost_fetch_fn fetch, optstate_error *error) {
    const uint64_t tail = start_of_tail(file), begin = OST_MIN(offset / PAGE_BYTES * PAGE_BYTES, tail);
    const uint64_t least = OST_ROUND_UP(OST_MAX(offset + size, begin + LEAST_FETCH_BYTES), PAGE_BYTES);
    const uint64_t end = least > tail ? file->size : least;
    char *fetched = ost_malloc(end - begin);
    OST_NEED(fetched, error);
    const optstate_status status = fetch(file, begin, fetched, end - begin, error);
    if (status == OPTSTATE_OK) {
        keep(key, begin, fetched, end - begin);
        memcpy(data, fetched + (offset - begin), size);
    }
    ost_free(fetched);
    return status;
}

optstate_status ost_pages_read(const ost_file *file, uint64_t offset, void *data, size_t size, ost_fetch_fn fetch,
                               optstate_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    const uint64_t version[] = {file->stamp, file->size};
    const uint64_t key = ost_hash(version, sizeof version, ost_hash(file->path, strlen(file->path), 0));
    size_t done = take(key, offset, data, size);
    if (done == size) {
        return OPTSTATE_OK;
    }
    const uint64_t region = OST_MIN(offset + done, start_of_tail(file)) / TAIL_BYTES;
    pthread_mutex_t *fetching = &cache.fetching[ost_hash(&region, sizeof region, key) % FETCH_LOCKS];
    pthread_mutex_lock(fetching);
    done += take(key, offset + done, (char *)data + done, size - done);
    const optstate_status status =
        done == size ? OPTSTATE_OK
                     : fetch_around(file, key, offset + done, (char *)data + done, size - done, fetch, error);
    pthread_mutex_unlock(fetching);
    return status;
}

/* A second heap, in a mapped scratch file, for the metadata of very large checkpoints. The kernel can write its pages
 * out and drop them, which it cannot do with the ordinary heap's, so the memory that the process needs stays bounded.
 *
 * The kernel does so only under pressure, while job schedulers go by resident size. So the pages are also unmapped
 * once many are resident: by a thread that watches, and by look-ups, which could outrun it on a busy machine. They stay
 * in the page cache, and the next access maps them again. */
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/pool.h"
#include "optstate/spill.h"

/* The heap's share is what the transfer's buffers leave. With the mapped pages, that keeps a margin below 128 MiB. */
#define PRIVATE_BYTES (96 * OST_MIB)
#define TRANSFER_BYTES_A_THREAD (10 * OST_MIB)
#define MOST_TRANSFER_BYTES (64 * OST_MIB)
#define MAPPED_BYTES (16 * OST_MIB) /* may always stay, and more while the process is below the next */
#define RESIDENT_BYTES (64 * OST_MIB)
/* Requests of this size count as resident for good: several could be granted before any of them is. */
#define LARGE_BYTES (4 * OST_MIB)
#define BYTES_BETWEEN_LOOKS OST_MIB
#define NANOSECONDS_BETWEEN_LOOKS 250000
#define LARGEST_FILE_BYTES (64 * OST_GIB)
#define GROWTH_BYTES (16 * OST_MIB)
/* Blocks come in sizes of four significant bits, and a free one waits for a request of its size. */
#define SIZE_BITS 4
#define SIZE_CLASSES (64 << SIZE_BITS)

typedef struct block {
    size_t wanted_bytes;
    struct block *next_free;
    _Alignas(16) char bytes[];
} block;

static struct {
    pthread_mutex_t lock;
    char path[PATH_MAX];
    int statm;
    atomic_size_t bytes_since_look;
    size_t heap_bytes;
    atomic_size_t private_bytes; /* at the last look */
    atomic_size_t large_bytes;   /* granted so far */
    bool was_opened;
    int file;
    char *_Atomic base; /* NULL until the file is mapped */
    atomic_size_t file_bytes;
    size_t used_bytes;
    block *free[SIZE_CLASSES];
} spill = {PTHREAD_MUTEX_INITIALIZER};

typedef struct residency {
    size_t private_bytes;
    size_t mapped_bytes;
} residency;

static residency look(void) {
    char text[128] = "";
    if (pread(spill.statm, text, sizeof text - 1, 0) <= 0) {
        return (residency){0};
    }
    char *next = text + strcspn(text, " ");
    const size_t resident = strtoull(next, &next, 10);
    const size_t mapped = strtoull(next, NULL, 10);
    const size_t page_bytes = (size_t)getpagesize();
    return (residency){(resident - mapped) * page_bytes, mapped * page_bytes};
}

/* Mapping the file anew drops its pages. Unlike madvise, it holds up the threads that would map more meanwhile. */
static void *map_file(void *at, size_t size) {
    void *base = mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), spill.file, 0);
    /* Reading ahead makes large pages, and each access would map megabytes. */
    madvise(base, size, MADV_RANDOM);
    return base;
}

/* On a busy machine, a thread that asks for short turns gets them sooner. The C library has no wrapper for this. */
static void ask_for_short_turns(void) {
    const struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } wish = {sizeof wish, .nice = getpriority(PRIO_PROCESS, 0), .runtime_ns = 100000};
    syscall(SYS_sched_setattr, 0, &wish, 0);
}

static void trim(void) {
    const residency now = spill.base ? look() : (residency){0};
    if (now.mapped_bytes > MAPPED_BYTES && now.private_bytes + now.mapped_bytes > RESIDENT_BYTES) {
        map_file(spill.base, spill.file_bytes);
    }
}

static void *watch(void *unused) {
    ask_for_short_turns();
    for (;;) {
        trim();
        nanosleep(&(struct timespec){0, NANOSECONDS_BETWEEN_LOOKS}, NULL);
    }
    return unused;
}

static void open_file(void) {
    spill.was_opened = true;
    spill.file = mkostemp(spill.path, O_CLOEXEC);
    if (spill.file < 0) {
        return;
    }
    unlink(spill.path);
    void *base = map_file(NULL, LARGEST_FILE_BYTES);
    if (base == MAP_FAILED) {
        close(spill.file);
        return;
    }
    spill.base = base;
    pthread_t watcher;
    if (ost_thread_start(&watcher, watch, NULL) == 0) {
        pthread_detach(watcher);
    }
}

/* The size of the block for a request, and the list of the free ones of that size. */
static size_t block_bytes(size_t wanted_bytes, block ***list) {
    const size_t last = wanted_bytes + sizeof(block) - 1;
    const int shift = 64 - SIZE_BITS - __builtin_clzll(last);
    *list = &spill.free[((size_t)shift << SIZE_BITS) + (last >> shift)];
    return ((last >> shift) + 1) << shift;
}

/* Space is reserved before it is used, since a full disk would otherwise end the process at some later store. */
static block *append(size_t size) {
    const size_t end = OST_ROUND_UP(spill.used_bytes + size, GROWTH_BYTES);
    if (end > spill.file_bytes) {
        if (end > LARGEST_FILE_BYTES ||
            fallocate(spill.file, 0, (off_t)spill.file_bytes, (off_t)(end - spill.file_bytes)) != 0) {
            return NULL;
        }
        spill.file_bytes = end;
    }
    spill.used_bytes += size;
    return (block *)(spill.base + (spill.used_bytes - size));
}

static bool belongs_in_file(size_t size) {
    if (atomic_fetch_add(&spill.bytes_since_look, size) + size >= BYTES_BETWEEN_LOOKS) {
        spill.bytes_since_look = 0;
        spill.private_bytes = look().private_bytes;
    }
    if (size < LARGE_BYTES) {
        return spill.private_bytes + spill.large_bytes > spill.heap_bytes;
    }
    if (size < spill.heap_bytes && spill.private_bytes + spill.large_bytes + size <= spill.heap_bytes) {
        spill.large_bytes += size;
        return false;
    }
    return size < LARGEST_FILE_BYTES;
}

static void *allocate(size_t size) {
    if (!belongs_in_file(size)) {
        return NULL;
    }
    block **list;
    const size_t rounded = block_bytes(size, &list);
    pthread_mutex_lock(&spill.lock);
    if (!spill.was_opened) {
        open_file();
    }
    block *reused = *list;
    block *found = reused || !spill.base ? reused : append(rounded);
    *list = reused ? reused->next_free : NULL;
    pthread_mutex_unlock(&spill.lock);
    if (!found) {
        return NULL;
    }
    found->wanted_bytes = size;
    return reused ? memset(found->bytes, 0, size) : found->bytes;
}

static block *block_of(void *memory) {
    return (block *)((char *)memory - sizeof(block));
}

static size_t size_of(void *memory) {
    const char *base = spill.base;
    return base && (uintptr_t)memory - (uintptr_t)base < LARGEST_FILE_BYTES ? block_of(memory)->wanted_bytes : 0;
}

static void release(void *memory) {
    block *freed = block_of(memory);
    block **list;
    block_bytes(freed->wanted_bytes, &list);
    pthread_mutex_lock(&spill.lock);
    freed->next_free = *list;
    *list = freed;
    pthread_mutex_unlock(&spill.lock);
}

static size_t heap_budget(void) {
    const size_t threads = (size_t)optstate_default_threads();
    const size_t budget = PRIVATE_BYTES - OST_MIN(threads * TRANSFER_BYTES_A_THREAD, MOST_TRANSFER_BYTES);
    /* `ulimit -d` also counts stacks and what is not resident, so the heap gets less than half of it. */
    struct rlimit limit;
    return getrlimit(RLIMIT_DATA, &limit) == 0 ? OST_MIN(budget, limit.rlim_cur / 5 * 2) : budget;
}

void optstate_spill_metadata(const char *folder) {
    static const ost_heap heap = {allocate, size_of, release, trim};
    pthread_mutex_lock(&spill.lock);
    if (!*spill.path && folder) {
        spill.heap_bytes = heap_budget();
        spill.statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
        snprintf(spill.path, sizeof spill.path, "%s/optstate-XXXXXX", folder);
        ost_alloc_set_second_heap(&heap);
    }
    pthread_mutex_unlock(&spill.lock);
}

#include "base/alloc.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/checked.h"

#define PAGE_BYTES 4096
#define HUGE_PAGE_BYTES (2 * OST_MIB)

static bool (*_Atomic hook)(void);

void ost_alloc_set_hook(bool (*refuse)(void)) {
    hook = refuse;
}

static bool refused(void) {
    bool (*refuse)(void) = atomic_load_explicit(&hook, memory_order_acquire);
    return refuse && refuse();
}

void *ost_malloc(size_t size) {
    return refused() ? NULL : malloc(size ? size : 1);
}

void *ost_calloc(size_t count, size_t size) {
    size_t total;
    return !OST_CHECKED_MUL(count, size, &total) || refused() ? NULL : calloc(total ? total : 1, 1);
}

void *ost_realloc(void *memory, size_t size) {
    return refused() ? NULL : realloc(memory, size ? size : 1);
}

void *ost_malloc_pages(size_t size) {
    const bool huge = size >= HUGE_PAGE_BYTES;
    void *memory = NULL;
    if (refused() || posix_memalign(&memory, huge ? HUGE_PAGE_BYTES : PAGE_BYTES, size ? size : 1) != 0) {
        return NULL;
    }
    if (huge) {
        madvise(memory, size / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
        /* Memory that the heap has used before would keep its small pages, which slow down direct I/O. */
        madvise(memory, size / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_DONTNEED);
    }
    return memory;
}

char *ost_strdup(const char *text) {
    const size_t size = strlen(text) + 1;
    char *copy = ost_malloc(size);
    return copy ? memcpy(copy, text, size) : NULL;
}

void ost_free(void *memory) {
    free(memory);
}

bool ost_reserve(void *items_pointer, size_t *capacity, size_t wanted, size_t item_bytes) {
    if (wanted <= *capacity) {
        return true;
    }
    const size_t grown = OST_MAX(wanted, OST_MAX(*capacity * 2, 8));
    size_t bytes;
    void *items;
    memcpy(&items, items_pointer, sizeof items);
    items = OST_CHECKED_MUL(grown, item_bytes, &bytes) ? ost_realloc(items, bytes) : NULL;
    if (!items) {
        return false;
    }
    memcpy(items_pointer, &items, sizeof items);
    *capacity = grown;
    return true;
}

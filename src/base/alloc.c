#include "base/alloc.h"

#include <malloc.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/checked.h"

#define PAGE_BYTES 4096
#define HUGE_PAGE_BYTES (2 * OST_MIB)
#define LOOK_UPS_BETWEEN_TRIMS 32

static bool (*_Atomic hook)(void);
static const ost_heap *_Atomic second_heap;

void ost_alloc_set_hook(bool (*refuse)(void)) {
    hook = refuse;
}

void ost_alloc_set_second_heap(const ost_heap *heap) {
    second_heap = heap;
}

void ost_alloc_note_look_up(void) {
    static _Thread_local unsigned count;
    const ost_heap *heap = second_heap;
    if (heap && ++count % LOOK_UPS_BETWEEN_TRIMS == 0) {
        heap->trim();
    }
}

static void *from_second_heap(size_t size) {
    const ost_heap *heap = second_heap;
    return heap && size >= PAGE_BYTES / 2 ? heap->allocate(size) : NULL;
}

static size_t size_in_second_heap(void *memory) {
    const ost_heap *heap = second_heap;
    return heap ? heap->size_of(memory) : 0;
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
    if (!OST_CHECKED_MUL(count, size, &total) || refused()) {
        return NULL;
    }
    void *memory = from_second_heap(total);
    return memory ? memory : calloc(total ? total : 1, 1);
}

void *ost_realloc(void *memory, size_t size) {
    if (refused()) {
        return NULL;
    }
    const size_t second_size = size_in_second_heap(memory);
    void *moved = from_second_heap(size);
    if (!moved && !second_size) {
        return realloc(memory, size ? size : 1);
    }
    moved = moved ? moved : malloc(size ? size : 1);
    if (moved && memory) {
        memcpy(moved, memory, OST_MIN(size, second_size ? second_size : malloc_usable_size(memory)));
        ost_free(memory);
    }
    return moved;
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
    if (size_in_second_heap(memory)) {
        second_heap->release(memory);
    } else {
        free(memory);
    }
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

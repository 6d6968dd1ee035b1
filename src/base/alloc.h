/* The one seam to the heap. A size of zero is no failure. */
#ifndef OST_BASE_ALLOC_H
#define OST_BASE_ALLOC_H

#include <stdbool.h>
#include <stddef.h>

void *ost_malloc(size_t size);
void *ost_calloc(size_t count, size_t size);
void *ost_realloc(void *memory, size_t size);
/* Page-aligned and not zeroed; large blocks ask for huge pages. */
void *ost_malloc_pages(size_t size);
char *ost_strdup(const char *text);
void ost_free(void *memory);

/* Makes room for `wanted` items in a heap array, doubling it. */
#define OST_RESERVE(items, capacity, wanted) ost_reserve((void *)&(items), &(capacity), wanted, sizeof *(items))
bool ost_reserve(void *items_pointer, size_t *capacity, size_t wanted, size_t item_bytes);

/* A heap that ost_calloc and ost_realloc ask first, for a few KiB or more. Metadata is allocated with those two, and
 * buffers for tensors' data with the others. */
typedef struct ost_heap {
    void *(*allocate)(size_t size);  /* zeroed; NULL leaves the request to malloc */
    size_t (*size_of)(void *memory); /* 0 for memory that is not its own */
    void (*release)(void *memory);
    void (*trim)(void); /* drops resident pages, if there are many */
} ost_heap;
/* It stays for the life of the process. */
void ost_alloc_set_second_heap(const ost_heap *heap);
/* For look-ups, which may each touch other pages of the second heap. Every so many calls, it is trimmed. */
void ost_alloc_note_look_up(void);

/* For tests: while set, every allocation first asks `refuse`. */
void ost_alloc_set_hook(bool (*refuse)(void));

#endif

#include "base/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"

#define SMALLEST_BLOCK_BYTES (4 * OST_KIB)
/* Below malloc's threshold for mapping pages, so that a released block is reused without page faults. */
#define LARGEST_BLOCK_BYTES (96 * OST_KIB)

/* AddressSanitizer sees only whole blocks, unless it is told of the allocations in them and of a gap after each. */
#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
#define GAP_BYTES 8
#else
#define ASAN_POISON_MEMORY_REGION(memory, size) ((void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(memory, size) ((void)(size))
#define GAP_BYTES 0
#endif

struct ost_arena_block {
    struct ost_arena_block *next;
    size_t used;
    size_t size;
    _Alignas(8) char bytes[];
};

struct ost_arena_cleanup {
    struct ost_arena_cleanup *next;
    void (*run)(void *);
    void *argument;
};

static struct ost_arena_block *add_block(ost_arena *arena, size_t needed) {
    const size_t usual = OST_MIN(OST_MAX(arena->total_bytes, SMALLEST_BLOCK_BYTES), LARGEST_BLOCK_BYTES);
    const bool dedicated = needed > usual / 4;
    const size_t size = dedicated ? needed : usual;
    struct ost_arena_block *block = ost_calloc(1, sizeof *block + size);
    if (!block) {
        return NULL;
    }
    block->size = size;
    ASAN_POISON_MEMORY_REGION(block->bytes, size);
    arena->total_bytes += size;
    struct ost_arena_block **link = dedicated && arena->block ? &arena->block->next : &arena->block;
    block->next = *link;
    *link = block;
    return block;
}

void *ost_arena_alloc(ost_arena *arena, size_t count, size_t item_bytes) {
    size_t size;
    if (!OST_CHECKED_MUL(count, item_bytes, &size) || size > SIZE_MAX / 4) {
        return NULL;
    }
    const size_t wanted = size;
    size = (size + 7 + GAP_BYTES) & ~(size_t)7;
    struct ost_arena_block *block = arena->block;
    if (!block || size > block->size - block->used) {
        block = add_block(arena, size);
        if (!block) {
            return NULL;
        }
    }
    ASAN_UNPOISON_MEMORY_REGION(block->bytes + block->used, wanted);
    block->used += size;
    return block->bytes + (block->used - size);
}

void *ost_arena_copy(ost_arena *arena, const void *data, size_t size) {
    void *copy = size < SIZE_MAX ? ost_arena_alloc(arena, size + 1, 1) : NULL;
    return copy && size ? memcpy(copy, data, size) : copy;
}

char *ost_arena_strdup(ost_arena *arena, const char *text) {
    return text ? ost_arena_copy(arena, text, strlen(text)) : NULL;
}

char *ost_arena_printf(ost_arena *arena, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int size = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = size < 0 ? NULL : ost_arena_alloc(arena, (size_t)size + 1, 1);
    if (text) {
        va_start(arguments, format);
        vsnprintf(text, (size_t)size + 1, format, arguments);
        va_end(arguments);
    }
    return text;
}

bool ost_arena_grow(ost_arena *arena, void *items_pointer, size_t *capacity, size_t wanted, size_t item_bytes) {
    if (wanted <= *capacity) {
        return true;
    }
    const size_t grown = OST_MAX(wanted, *capacity * 2);
    void *larger = ost_arena_alloc(arena, grown, item_bytes);
    if (!larger) {
        return false;
    }
    void *items;
    memcpy(&items, items_pointer, sizeof items);
    if (*capacity) {
        memcpy(larger, items, *capacity * item_bytes);
    }
    memcpy(items_pointer, &larger, sizeof larger);
    *capacity = grown;
    return true;
}

bool ost_arena_defer(ost_arena *arena, void (*cleanup)(void *), void *argument) {
    struct ost_arena_cleanup *entry = OST_NEW(arena, struct ost_arena_cleanup, 1);
    if (!entry) {
        cleanup(argument);
        return false;
    }
    *entry = (struct ost_arena_cleanup){arena->cleanups, cleanup, argument};
    arena->cleanups = entry;
    return true;
}

void ost_arena_adopt(ost_arena *arena, ost_arena *from) {
    struct ost_arena_block **block = &from->block;
    while (*block) {
        block = &(*block)->next;
    }
    *block = arena->block;
    arena->block = from->block;

    struct ost_arena_cleanup **cleanup = &from->cleanups;
    while (*cleanup) {
        cleanup = &(*cleanup)->next;
    }
    *cleanup = arena->cleanups;
    arena->cleanups = from->cleanups;

    arena->total_bytes += from->total_bytes;
    *from = (ost_arena){0};
}

void ost_arena_release(ost_arena *arena) {
    for (const struct ost_arena_cleanup *entry = arena->cleanups; entry; entry = entry->next) {
        entry->run(entry->argument);
    }
    for (struct ost_arena_block *block = arena->block; block;) {
        struct ost_arena_block *next = block->next;
        ASAN_UNPOISON_MEMORY_REGION(block->bytes, block->size); /* the second heap reuses it unknown to the sanitizer */
        ost_free(block);
        block = next;
    }
    *arena = (ost_arena){0};
}

/* Memory that is released all at once. Start from {0}. One thread at a time. */
#ifndef OST_BASE_ARENA_H
#define OST_BASE_ARENA_H

#include "base/error.h"

typedef struct ost_arena {
    struct ost_arena_block *block;
    struct ost_arena_cleanup *cleanups;
    size_t total_bytes;            /* taken from the heap so far, for parsers that cap expansion */
    struct optstate_value **words; /* short strings that were made lately; see base/value.c */
} ost_arena;

/* Zeroed and aligned to 8 bytes. These return NULL when memory runs out or the size overflows. */
void *ost_arena_alloc(ost_arena *arena, size_t count, size_t item_bytes);
#define OST_NEW(arena, type, count) ((type *)ost_arena_alloc(arena, count, sizeof(type)))
/* A zero byte follows the copy. */
void *ost_arena_copy(ost_arena *arena, const void *data, size_t size);
char *ost_arena_strdup(ost_arena *arena, const char *text);
OST_PRINTF(2) char *ost_arena_printf(ost_arena *arena, const char *format, ...);

/* Makes room for `wanted` items in an arena array, doubling it. */
#define OST_GROW(arena, items, capacity, wanted) \
    ost_arena_grow(arena, (void *)&(items), &(capacity), wanted, sizeof *(items))
bool ost_arena_grow(ost_arena *arena, void *items_pointer, size_t *capacity, size_t wanted, size_t item_bytes);

/* Runs `cleanup` at release, last in first out. If memory runs out, runs it now and returns false. */
OPTSTATE_MUST_USE bool ost_arena_defer(ost_arena *arena, void (*cleanup)(void *), void *argument);
/* Hands everything in `from` over to `arena`, as after work on several threads. */
void ost_arena_adopt(ost_arena *arena, ost_arena *from);
/* The arena can be used again afterwards. */
void ost_arena_release(ost_arena *arena);

#endif

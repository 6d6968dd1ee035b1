/* The SSD tier's row cache: which ids are in memory, and which to give up. It does no I/O. */
#ifndef OST_TABLE_CACHE_H
#define OST_TABLE_CACHE_H

#include "table/index.h"
#include "table/slab.h"

typedef enum ost_line_state {
    OST_LINE_UNUSED,
    OST_LINE_LOADING,
    OST_LINE_ABSENT, /* the database is known not to have the id */
    OST_LINE_CLEAN,
    OST_LINE_DIRTY,
} ost_line_state;

typedef struct ost_line {
    int64_t id;
    uint64_t round : 48; /* a line of the current round is never given up */
    uint64_t state : 7;
    uint64_t is_expected : 1; /* a prefetch has already counted the next lookup */
    uint64_t credit : 8;      /* passes of the clock's hand that it survives */
} ost_line;

typedef struct ost_cache {
    ost_index index;
    ost_slab slab;
    ost_line *lines;
    size_t line_count;
    size_t line_capacity;
    size_t line_budget;
    size_t hand;
    uint64_t round;
} ost_cache;

ost_cache ost_cache_start(size_t record_bytes, uint64_t budget_bytes);
void ost_cache_release(ost_cache *cache);
uint64_t ost_cache_bytes(const ost_cache *cache);

/* Why ids are sought. Each use of a row earns it credit once, at its prefetch or else at its lookup. */
typedef enum ost_purpose {
    OST_FOR_PREFETCH,
    OST_FOR_LOOKUP,
    OST_FOR_REPEAT,
} ost_purpose;

typedef struct ost_cache_outcome {
    size_t misses;
    bool any_loading;
} ost_cache_outcome;

/* Starts a round with these ids, giving each one's slot or OST_NO_SLOT. */
ost_cache_outcome ost_cache_find(ost_cache *cache, const int64_t *ids, size_t count, ost_purpose purpose,
                                 uint32_t *slots);
/* Makes sure that the round's misses can each take a line, going over the budget only if the round does. */
OST_FALLIBLE ost_cache_make_room(ost_cache *cache, size_t hits, size_t misses, optstate_error *error);
/* Gives the id a line that is LOADING. `old` is what the line was; its record is still in place. */
uint32_t ost_cache_take(ost_cache *cache, int64_t id, ost_purpose purpose, ost_line *old);
void ost_cache_forget(ost_cache *cache, int64_t id);

#endif

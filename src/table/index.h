/* A hash map from id to slot number, with linear probing. Start from {0}. */
#ifndef OST_TABLE_INDEX_H
#define OST_TABLE_INDEX_H

#include "base/error.h"
#include "table/buckets.h"

#define OST_NO_SLOT UINT32_MAX

typedef struct __attribute__((packed, aligned(4))) ost_index_entry {
    int64_t id;
    uint32_t slot; /* OST_NO_SLOT where the entry is empty */
} ost_index_entry;

/* Two entries in three are used at most. */
#define OST_INDEX_BYTES_PER_ID (sizeof(ost_index_entry) * 3 / 2)

typedef struct ost_index {
    ost_index_entry *entries;
    size_t capacity;
    size_t count;
} ost_index;

/* The mix's high bits: its low ones chose the bucket, so they are not evenly spread over one rank's ids. */
static inline size_t ost_index_home(size_t capacity, int64_t id) {
    return (size_t)((unsigned __int128)ost_mix((uint64_t)id) * capacity >> 64);
}

static inline void ost_index_prefetch(const ost_index *index, int64_t id) {
    const char *home = (const char *)&index->entries[ost_index_home(index->capacity, id)];
    __builtin_prefetch(home);
    __builtin_prefetch(home + 2 * sizeof(ost_index_entry)); /* the probe often goes on into the next cache line */
}

/* The id's entry, or the empty one where it would go. Room must have been reserved. */
static inline ost_index_entry *ost_index_probe(const ost_index *index, int64_t id) {
    size_t at = ost_index_home(index->capacity, id);
    while (index->entries[at].slot != OST_NO_SLOT && index->entries[at].id != id) {
        at = at + 1 == index->capacity ? 0 : at + 1;
    }
    return &index->entries[at];
}

/* Adds the id, or gives it another slot. */
static inline void ost_index_put(ost_index *index, int64_t id, uint32_t slot) {
    ost_index_entry *entry = ost_index_probe(index, id);
    index->count += entry->slot == OST_NO_SLOT;
    *entry = (ost_index_entry){id, slot};
}

/* Makes room for `wanted` ids in all. It doubles, but not beyond `ceiling` ids unless more are wanted. */
OPTSTATE_MUST_USE bool ost_index_reserve(ost_index *index, size_t wanted, size_t ceiling);
/* Each id's slot or OST_NO_SLOT. It prefetches, so that the cache misses overlap. */
void ost_index_find(const ost_index *index, const int64_t *ids, size_t count, uint32_t *slots);
/* Returns the slot that the id had, or OST_NO_SLOT. */
uint32_t ost_index_remove(ost_index *index, int64_t id);
void ost_index_release(ost_index *index);

#endif

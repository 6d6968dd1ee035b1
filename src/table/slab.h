/* Numbered records of one size, which never move. */
#ifndef OST_TABLE_SLAB_H
#define OST_TABLE_SLAB_H

#include "base/error.h"

typedef struct ost_slab {
    size_t record_bytes;
    unsigned shift; /* a chunk holds 2 ^ shift records */
    uint8_t **chunks;
    size_t chunk_count;
    size_t chunk_capacity;
} ost_slab;

/* `expected_bytes` keeps the chunks of a small slab small. */
ost_slab ost_slab_start(size_t record_bytes, uint64_t expected_bytes);
/* Makes the records below `count` exist. */
OST_FALLIBLE ost_slab_reserve(ost_slab *slab, size_t count, optstate_error *error);
void ost_slab_release(ost_slab *slab);

static inline uint8_t *ost_slab_record(const ost_slab *slab, uint32_t slot) {
    return slab->chunks[slot >> slab->shift] + (slot & ((1u << slab->shift) - 1)) * slab->record_bytes;
}

#endif

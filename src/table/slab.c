#include "table/slab.h"

#include "base/alloc.h"
#include "table/index.h"

/* Large enough that nearly all of a chunk lies in huge pages. What is not touched costs nothing. */
#define CHUNK_BYTES (32 * OST_MIB)

ost_slab ost_slab_start(size_t record_bytes, uint64_t expected_bytes) {
    ost_slab slab = {.record_bytes = record_bytes, .shift = 4};
    while (record_bytes << (slab.shift + 1) <= OST_MIN(expected_bytes, CHUNK_BYTES)) {
        slab.shift++;
    }
    return slab;
}

optstate_status ost_slab_reserve(ost_slab *slab, size_t count, optstate_error *error) {
    if (count >= OST_NO_SLOT) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "one rank keeps at most 2^32 rows of a table in memory; use more ranks or the SSD tier");
    }
    while (slab->chunk_count << slab->shift < count) {
        OST_NEED(OST_RESERVE(slab->chunks, slab->chunk_capacity, slab->chunk_count + 1), error);
        slab->chunks[slab->chunk_count] = ost_malloc_pages(slab->record_bytes << slab->shift);
        OST_NEED(slab->chunks[slab->chunk_count], error);
        slab->chunk_count++;
    }
    return OPTSTATE_OK;
}

void ost_slab_release(ost_slab *slab) {
    for (size_t i = 0; i < slab->chunk_count; i++) {
        ost_free(slab->chunks[i]);
    }
    ost_free(slab->chunks);
    *slab = (ost_slab){0};
}

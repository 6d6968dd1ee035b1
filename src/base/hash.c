#include "base/hash.h"

#include <xxhash.h>

#include "base/alloc.h"
#include "base/checked.h"

#define PART_BYTES (64 * OST_KIB)

uint64_t ost_hash(const void *data, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(data, size, seed);
}

optstate_status ost_hash_parts(ost_hash_read_fn read, const void *context, uint64_t size, uint64_t *hash,
                               optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    void *part = ost_malloc(OST_MIN(size, PART_BYTES));
    XXH3_state_t *state = XXH3_createState();
    OST_NEED_CLEANUP(part && state, error);
    XXH3_64bits_reset(state);
    for (uint64_t at = 0; at < size; at += PART_BYTES) {
        const size_t part_bytes = OST_MIN(size - at, PART_BYTES);
        OST_TRY_CLEANUP(read(context, at, part, part_bytes, error));
        XXH3_64bits_update(state, part, part_bytes);
    }
    *hash = XXH3_64bits_digest(state);
cleanup:
    XXH3_freeState(state);
    ost_free(part);
    return status;
}

/* What writing an extent takes, to a local file or to a URL. */
#ifndef OST_STATE_EXTENT_H
#define OST_STATE_EXTENT_H

#include "state/look_ahead.h"
#include "state/output.h"

/* The bytes [begin, end) of an extent that has a tensor. */
ost_wanted ost_extent_wanted(const ost_extent *extent, uint64_t begin, uint64_t end, uint64_t step_bytes);
/* How much of a transposed source to gather at once. At a URL it is fetched whole for each step. */
#define OST_TURNED_STEP_BYTES (4 * OST_MIB)
static inline uint64_t ost_turned_step_bytes(uint64_t window_bytes) {
    return OST_MAX(OST_TURNED_STEP_BYTES, window_bytes / OST_MIB * OST_MIB);
}
/* Reads `size` bytes at `at` of its tensor. It is number `item` on the agenda, which may be NULL. */
OST_FALLIBLE ost_extent_gather(ost_gatherer *gatherer, ost_agenda *agenda, size_t item, const ost_extent *extent,
                               uint64_t at, uint64_t size, void *out, optstate_error *error);
/* Adds those bytes to the checksums that the extent has, and looks for the numbers that it refuses. */
void ost_extent_take_in(const ost_output_file *file, ost_extent *extent, uint64_t at, const char *data, uint64_t size,
                        uint32_t *crc32, uint64_t *digests);
void ost_extent_look_for_refused(ost_extent *extent, const char *data, uint64_t size);

typedef struct ost_crc_patch {
    uint64_t offset;
    const uint32_t *crc32;
} ost_crc_patch;

/* The places of all of a file's CRCs, in order. */
OST_FALLIBLE ost_crc_patches(ost_arena *arena, const ost_output_file *file, ost_crc_patch **patches, size_t *count,
                             optstate_error *error);

#endif

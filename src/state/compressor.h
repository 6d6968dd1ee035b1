/* Turns the plan of a file with checksums into the bytes of its compressed form, in order. The extents with digests are
 * encoded block by block, and a table of ost_block_entry takes the place of the digests, which end the file. */
#ifndef OST_STATE_COMPRESSOR_H
#define OST_STATE_COMPRESSOR_H

#include "state/extent.h"

/* Start from {plan, window_bytes}. The window is 0 unless the source is at a URL. */
typedef struct ost_compressor {
    const ost_output_file *plan;
    uint64_t window_bytes;
    uint64_t taken_bytes; /* of the plan */
    uint64_t given_bytes;

    ost_extent **extents;
    size_t extent_capacity;
    size_t item;
    ost_agenda agenda;
    ost_gatherer gatherer;
    ost_block_codec codec;
    ost_block_entry *entries;
    char *gathered;
    size_t gathered_capacity;
    uint8_t *encoded;
    size_t encoded_capacity;
} ost_compressor;

/* Lends the next bytes until the next call. Their size is 0 at the end. */
OST_FALLIBLE ost_compressor_next(ost_compressor *work, const char **data, uint64_t *size, optstate_error *error);
void ost_compressor_rewind(ost_compressor *work);
void ost_compressor_release(ost_compressor *work);

#endif

/* Reading a run of a file that is checksummed, and perhaps compressed, in blocks. */
#ifndef OST_STATE_BLOCKS_H
#define OST_STATE_BLOCKS_H

#include "base/checked.h"
#include "kernels/digest.h"
#include "state/block_codec.h"
#include "state/tensor.h"

#define OST_LARGEST_BLOCK_BYTES OST_MIB

/* The seed takes in the block's place, so a good block in the wrong place, file or save fails too. */
static inline uint64_t ost_block_digest(const void *data, size_t size, uint64_t file_seed, uint64_t file_offset) {
    return OST_ISA_PICK(ost_digests)->digest(data, size, file_seed + file_offset);
}

/* What a compressed file stores for each block, where another has only the digest. */
typedef struct ost_block_entry {
    uint64_t digest; /* of the decoded block, at its offset in the decoded file */
    uint64_t offset;
    uint32_t size;
    uint32_t encoded_digest; /* the low half */
} ost_block_entry;

static inline uint64_t ost_block_entry_bytes(const ost_source *source) {
    return source->decoded_size ? sizeof(ost_block_entry) : sizeof(uint64_t);
}

/* Where the digest, or the entry, of the piece's block that holds `offset` is. */
static inline uint64_t ost_block_entry_offset(const ost_piece *piece, uint64_t offset) {
    const uint64_t block = (offset - piece->blocks.data_offset) / piece->source->block_bytes;
    return piece->blocks.digests_offset + block * ost_block_entry_bytes(piece->source);
}

typedef struct ost_cached_block {
    char *data;
    size_t capacity;
    const ost_source *source;
    uint64_t offset;
    uint64_t size;
} ost_cached_block;

/* For each of the last few files, the last block that was wanted only in part. Start from {0}. */
typedef struct ost_block_cache {
    ost_cached_block blocks[OST_OPEN_FILES];
    unsigned next;
    ost_block_codec codec;
    uint8_t *encoded;
    size_t encoded_capacity;
} ost_block_cache;

void ost_block_cache_release(ost_block_cache *cache);

/* Reads bytes of a piece's source, and checks every block that they touch. */
OST_FALLIBLE ost_blocks_read(ost_source_reader *reader, ost_block_cache *cache, const ost_piece *piece, uint64_t offset,
                             void *data, size_t size, optstate_error *error);

#endif

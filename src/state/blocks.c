#include "state/blocks.h"

#include <inttypes.h>
#include <string.h>

#include "base/alloc.h"
#include "state/copies.h"

/* Small enough that the bytes are still in the core's cache when they are hashed. */
#define READ_BYTES (256 * OST_KIB)
#define DIGESTS_AT_ONCE 256

/* `offset` starts a block, and the range ends with one. */
static optstate_status read_checked(ost_source_reader *reader, const ost_source *source, const ost_piece *piece,
                                    uint64_t offset, char *data, uint64_t size, optstate_error *error) {
    const uint64_t block_bytes = source->block_bytes;
    const uint64_t first_block = (offset - piece->blocks.data_offset) / block_bytes;
    const uint64_t count = OST_DIV_UP(size, block_bytes);
    uint64_t digests[DIGESTS_AT_ONCE];
    uint64_t loaded = 0;
    for (uint64_t block = 0; block < count; block++) {
        const uint64_t at = block * block_bytes;
        if (block % DIGESTS_AT_ONCE == 0) {
            OST_TRY(ost_source_read(reader, source,
                                    piece->blocks.digests_offset + (first_block + block) * sizeof *digests, digests,
                                    OST_MIN(count - block, DIGESTS_AT_ONCE) * sizeof *digests, error));
        }
        if (at == loaded) {
            loaded = OST_MIN(at + OST_ROUND_UP(READ_BYTES, block_bytes), size);
            OST_TRY(ost_source_read(reader, source, offset + at, data + at, loaded - at, error));
        }
        const uint64_t length = OST_MIN(block_bytes, size - at);
        if (ost_block_digest(data + at, length, source->checksum_seed, offset + at) !=
            digests[block % DIGESTS_AT_ONCE]) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s: damaged: bytes %" PRIu64 " to %" PRIu64
                            " do not match their checksum; restore the file from a copy, or use an earlier checkpoint",
                            source->path, offset + at, offset + at + length);
        }
    }
    return OPTSTATE_OK;
}

/* From the first copy that has them undamaged. */
static optstate_status read_whole_blocks(ost_source_reader *reader, const ost_piece *piece, uint64_t offset, char *data,
                                         uint64_t size, optstate_error *error) {
    ost_copy *copy = piece->source->copy;
    optstate_status status = read_checked(reader, piece->source, piece, offset, data, size, error);
    while (status != OPTSTATE_OK && copy && copy->source && ost_copy_has_failed(copy, status) && copy->next) {
        copy = copy->next;
        status = read_checked(reader, copy->source, piece, offset, data, size, error);
    }
    if (status == OPTSTATE_OK && copy) {
        atomic_fetch_add_explicit(&copy->read_bytes, size, memory_order_relaxed);
    }
    if (status == OPTSTATE_OK || !copy || !copy->source || !ost_copy_has_failed(copy, status)) {
        return status;
    }
    /* Each may be damaged in other blocks. */
    const uint64_t half = OST_DIV_UP(size, piece->source->block_bytes) / 2 * piece->source->block_bytes;
    if (half && piece->source->copy->next) {
        OST_TRY(read_whole_blocks(reader, piece, offset, data, half, error));
        return read_whole_blocks(reader, piece, offset + half, data + half, size - half, error);
    }
    if (error) {
        error->status = OPTSTATE_CORRUPT;
    }
    return OPTSTATE_CORRUPT;
}

static ost_cached_block *entry_for(ost_block_cache *cache, const ost_source *source) {
    for (size_t i = 0; i < OST_COUNT_OF(cache->blocks); i++) {
        if (cache->blocks[i].source == source) {
            return &cache->blocks[i];
        }
    }
    return &cache->blocks[cache->next++ % OST_COUNT_OF(cache->blocks)];
}

static optstate_status fill_entry(ost_source_reader *reader, ost_cached_block *entry, const ost_piece *piece,
                                  uint64_t offset, uint64_t size, optstate_error *error) {
    if (entry->source == piece->source && entry->offset == offset && entry->size == size) {
        return OPTSTATE_OK;
    }
    entry->source = NULL;
    OST_NEED(OST_RESERVE(entry->data, entry->capacity, piece->source->block_bytes), error);
    OST_TRY(read_whole_blocks(reader, piece, offset, entry->data, size, error));
    entry->source = piece->source;
    entry->offset = offset;
    entry->size = size;
    return OPTSTATE_OK;
}

void ost_block_cache_release(ost_block_cache *cache) {
    for (size_t i = 0; i < OST_COUNT_OF(cache->blocks); i++) {
        ost_free(cache->blocks[i].data);
    }
    *cache = (ost_block_cache){0};
}

optstate_status ost_blocks_read(ost_source_reader *reader, ost_block_cache *cache, const ost_piece *piece,
                                uint64_t offset, void *data, size_t size, optstate_error *error) {
    const uint64_t block_bytes = piece->source->block_bytes;
    const uint64_t run_end = piece->blocks.data_offset + piece->blocks.data_bytes;
    const uint64_t end = offset + size;
    for (char *out = data; offset < end;) {
        const uint64_t skipped = (offset - piece->blocks.data_offset) % block_bytes;
        const uint64_t whole = end == run_end ? end - offset : (end - offset) / block_bytes * block_bytes;
        uint64_t taken = whole;
        if (skipped == 0 && whole > 0) {
            OST_TRY(read_whole_blocks(reader, piece, offset, out, whole, error));
        } else {
            const uint64_t length = OST_MIN(block_bytes, run_end - (offset - skipped));
            ost_cached_block *entry = entry_for(cache, piece->source);
            OST_TRY(fill_entry(reader, entry, piece, offset - skipped, length, error));
            taken = OST_MIN(length - skipped, end - offset);
            memcpy(out, entry->data + skipped, taken);
        }
        out += taken;
        offset += taken;
    }
    return OPTSTATE_OK;
}

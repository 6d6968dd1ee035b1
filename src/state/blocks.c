#include "state/blocks.h"

#include <inttypes.h>
#include <string.h>

#include "base/alloc.h"
#include "state/copies.h"

/* Small enough that the bytes are still in the core's cache when they are hashed. */
#define READ_BYTES (256 * OST_KIB)
#define DIGESTS_AT_ONCE 256

static optstate_status report_damage(const ost_source *source, uint64_t offset, uint64_t size, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_CORRUPT,
                    "%s: damaged: bytes %" PRIu64 " to %" PRIu64
                    " do not match their checksum; restore the file from a copy, or use an earlier checkpoint",
                    source->path, offset, offset + size);
}

/* In all of these `offset` starts a block, and the range ends with one. */
static optstate_status read_plain(ost_source_reader *reader, const ost_source *source, const ost_piece *piece,
                                  uint64_t offset, char *data, uint64_t size, optstate_error *error) {
    const uint64_t block_bytes = source->block_bytes;
    const uint64_t count = OST_DIV_UP(size, block_bytes);
    uint64_t digests[DIGESTS_AT_ONCE];
    uint64_t loaded = 0;
    for (uint64_t block = 0; block < count; block++) {
        const uint64_t at = block * block_bytes;
        if (block % DIGESTS_AT_ONCE == 0) {
            OST_TRY(ost_source_read(reader, source, ost_block_entry_offset(piece, offset + at), digests,
                                    OST_MIN(count - block, DIGESTS_AT_ONCE) * sizeof *digests, error));
        }
        if (at == loaded) {
            loaded = OST_MIN(at + OST_ROUND_UP(READ_BYTES, block_bytes), size);
            OST_TRY(ost_source_read(reader, source, offset + at, data + at, loaded - at, error));
        }
        const uint64_t length = OST_MIN(block_bytes, size - at);
        if (ost_block_digest(data + at, length, source->checksum_seed, offset + at) !=
            digests[block % DIGESTS_AT_ONCE]) {
            return report_damage(source, offset + at, length, error);
        }
    }
    return OPTSTATE_OK;
}

/* The end of the first of these blocks, and of those that follow it in the file and are worth reading with it. */
static uint64_t end_of_run(const ost_source *source, const ost_block_entry *entries, size_t count) {
    uint64_t end = entries[0].offset + entries[0].size;
    for (size_t i = 1; i < count && entries[i].offset == end && entries[i].size <= source->size - end &&
                       end + entries[i].size - entries[0].offset <= READ_BYTES;
         i++) {
        end += entries[i].size;
    }
    return end;
}

static optstate_status decode(ost_block_codec *codec, const ost_source *source, const ost_block_entry *entry,
                              const uint8_t *encoded, uint64_t offset, char *data, size_t size, optstate_error *error) {
    const uint64_t seed = source->checksum_seed;
    const optstate_status status =
        (uint32_t)ost_block_digest(encoded, entry->size, seed, entry->offset) == entry->encoded_digest
            ? ost_block_decode(codec, encoded, entry->size, data, size, error)
            : OPTSTATE_CORRUPT;
    if (status == OPTSTATE_CORRUPT ||
        (status == OPTSTATE_OK && ost_block_digest(data, size, seed, offset) != entry->digest)) {
        return report_damage(source, entry->offset, entry->size, error);
    }
    return status;
}

static optstate_status read_compressed(ost_source_reader *reader, ost_block_cache *cache, const ost_source *source,
                                       const ost_piece *piece, uint64_t offset, char *data, uint64_t size,
                                       optstate_error *error) {
    const uint64_t block_bytes = source->block_bytes, count = OST_DIV_UP(size, block_bytes);
    ost_block_entry entries[DIGESTS_AT_ONCE];
    uint64_t begin = 0, end = 0; /* of what has been read */
    for (uint64_t block = 0; block < count; block++) {
        const uint64_t at = block * block_bytes, length = OST_MIN(block_bytes, size - at);
        const uint64_t entry_offset = ost_block_entry_offset(piece, offset + at);
        const size_t entries_left = OST_MIN(count - block, DIGESTS_AT_ONCE - block % DIGESTS_AT_ONCE);
        const ost_block_entry *entry = &entries[block % DIGESTS_AT_ONCE];
        OST_TRY(entry == entries
                    ? ost_source_read(reader, source, entry_offset, entries, entries_left * sizeof *entry, error)
                    : OPTSTATE_OK);
        if (!entry->size || entry->size > OST_ENCODED_BOUND(length) ||
            !ost_range_fits(entry->offset, entry->size, source->size)) {
            return report_damage(source, entry_offset, sizeof *entry, error);
        }
        if (entry->offset < begin || entry->offset + entry->size > end) {
            begin = entry->offset;
            end = end_of_run(source, entry, entries_left);
            OST_NEED(OST_RESERVE(cache->encoded, cache->encoded_capacity, end - begin), error);
            OST_TRY(ost_source_read(reader, source, begin, cache->encoded, end - begin, error));
        }
        OST_TRY(decode(&cache->codec, source, entry, cache->encoded + (entry->offset - begin), offset + at, data + at,
                       length, error));
    }
    return OPTSTATE_OK;
}

static optstate_status read_checked(ost_source_reader *reader, ost_block_cache *cache, const ost_source *source,
                                    const ost_piece *piece, uint64_t offset, char *data, uint64_t size,
                                    optstate_error *error) {
    return source->decoded_size ? read_compressed(reader, cache, source, piece, offset, data, size, error)
                                : read_plain(reader, source, piece, offset, data, size, error);
}

/* From the first copy that has them undamaged. */
static optstate_status read_whole_blocks(ost_source_reader *reader, ost_block_cache *cache, const ost_piece *piece,
                                         uint64_t offset, char *data, uint64_t size, optstate_error *error) {
    ost_copy *copy = piece->source->copy;
    optstate_status status = read_checked(reader, cache, piece->source, piece, offset, data, size, error);
    while (status != OPTSTATE_OK && copy && copy->source && ost_copy_has_failed(copy, status) && copy->next) {
        copy = copy->next;
        status = read_checked(reader, cache, copy->source, piece, offset, data, size, error);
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
        OST_TRY(read_whole_blocks(reader, cache, piece, offset, data, half, error));
        return read_whole_blocks(reader, cache, piece, offset + half, data + half, size - half, error);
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

static optstate_status fill_entry(ost_source_reader *reader, ost_block_cache *cache, ost_cached_block *entry,
                                  const ost_piece *piece, uint64_t offset, uint64_t size, optstate_error *error) {
    if (entry->source == piece->source && entry->offset == offset && entry->size == size) {
        return OPTSTATE_OK;
    }
    entry->source = NULL;
    OST_NEED(OST_RESERVE(entry->data, entry->capacity, piece->source->block_bytes), error);
    OST_TRY(read_whole_blocks(reader, cache, piece, offset, entry->data, size, error));
    entry->source = piece->source;
    entry->offset = offset;
    entry->size = size;
    return OPTSTATE_OK;
}

void ost_block_cache_release(ost_block_cache *cache) {
    for (size_t i = 0; i < OST_COUNT_OF(cache->blocks); i++) {
        ost_free(cache->blocks[i].data);
    }
    ost_block_codec_release(&cache->codec);
    ost_free(cache->encoded);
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
            OST_TRY(read_whole_blocks(reader, cache, piece, offset, out, whole, error));
        } else {
            const uint64_t length = OST_MIN(block_bytes, run_end - (offset - skipped));
            ost_cached_block *entry = entry_for(cache, piece->source);
            OST_TRY(fill_entry(reader, cache, entry, piece, offset - skipped, length, error));
            taken = OST_MIN(length - skipped, end - offset);
            memcpy(out, entry->data + skipped, taken);
        }
        out += taken;
        offset += taken;
    }
    return OPTSTATE_OK;
}

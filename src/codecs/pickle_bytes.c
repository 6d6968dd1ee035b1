#include "codecs/pickle_bytes.h"

#include <pthread.h>
#include <string.h>

#include "base/checked.h"

#define BLOCK_BYTES (16 * OST_KIB)

/* Text has no fixed width, so where each block starts is learned by decoding those before it, once. */
typedef struct spelled_bytes {
    const ost_source *text;
    uint64_t text_end;
    uint64_t size;
    pthread_mutex_t lock;
    uint64_t *block_starts;
    size_t known_blocks;
} spelled_bytes;

void ost_pickle_bytes_encode(ost_buffer *text, const void *bytes, size_t size) {
    for (const uint8_t *byte = bytes; size > 0; size--, byte++) {
        if (*byte < 0x80) {
            ost_buffer_uint(text, *byte, 1);
        } else {
            ost_buffer_uint(text, 0xc0 | *byte >> 6, 1);
            ost_buffer_uint(text, *byte & 0xbf, 1);
        }
    }
}

/* Decodes in place until `*size` bytes are made or `*used` are read, and lowers both to what was. */
static bool decode(uint8_t *text, size_t *used, size_t *size) {
    size_t from = 0;
    size_t to = 0;
    while (from < *used && to < *size) {
        uint8_t byte = text[from++];
        if (byte >= 0x80) {
            if ((byte & 0xfe) != 0xc2 || from == *used || (text[from] & 0xc0) != 0x80) {
                return false;
            }
            byte = (uint8_t)(byte << 6 | (text[from++] & 0x3f));
        }
        text[to++] = byte;
    }
    *used = from;
    *size = to;
    return true;
}

bool ost_pickle_bytes_decode(char *text, size_t *size) {
    size_t used = *size;
    return decode((uint8_t *)text, &used, size);
}

static optstate_status decode_block(spelled_bytes *spelled, ost_source_reader *reader, size_t block, uint8_t *bytes,
                                    optstate_error *error) {
    const uint64_t start = spelled->block_starts[block];
    const uint64_t left = spelled->size - block * BLOCK_BYTES;
    const size_t wanted = OST_MIN(BLOCK_BYTES, left);
    size_t size = wanted;
    size_t used = OST_MIN(2 * wanted, spelled->text_end - start);
    OST_TRY(ost_source_read(reader, spelled->text, start, bytes, used, error));
    if (!decode(bytes, &used, &size) || size != wanted || (size == left && start + used != spelled->text_end)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: its pickle is damaged: an array's bytes do not fit its shape",
                        spelled->text->path);
    }
    spelled->block_starts[block + 1] = start + used;
    spelled->known_blocks = OST_MAX(spelled->known_blocks, block + 2);
    return OPTSTATE_OK;
}

static optstate_status read_spelled(void *context, uint64_t offset, void *data, size_t size, optstate_error *error) {
    spelled_bytes *spelled = context;
    ost_source_reader reader = {0};
    uint8_t bytes[2 * BLOCK_BYTES];
    optstate_status status = OPTSTATE_OK;
    pthread_mutex_lock(&spelled->lock);
    for (size_t done = 0; done < size;) {
        const size_t block = (offset + done) / BLOCK_BYTES;
        const size_t next = OST_MIN(block, spelled->known_blocks - 1);
        OST_TRY_CLEANUP(decode_block(spelled, &reader, next, bytes, error));
        if (next == block) {
            const size_t within = (offset + done) % BLOCK_BYTES;
            const size_t part = OST_MIN(BLOCK_BYTES - within, size - done);
            memcpy((char *)data + done, bytes + within, part);
            done += part;
        }
    }
cleanup:
    pthread_mutex_unlock(&spelled->lock);
    ost_source_reader_close(&reader);
    return status;
}

ost_source *ost_pickle_bytes_source(ost_arena *arena, const ost_source *text, uint64_t text_offset, uint64_t text_bytes,
                                    uint64_t size) {
    spelled_bytes *spelled = OST_NEW(arena, spelled_bytes, 1);
    uint64_t *block_starts = OST_NEW(arena, uint64_t, size / BLOCK_BYTES + 2);
    if (!spelled || !block_starts) {
        return NULL;
    }
    block_starts[0] = text_offset;
    *spelled = (spelled_bytes){.text = text,
                               .text_end = text_offset + text_bytes,
                               .size = size,
                               .lock = PTHREAD_MUTEX_INITIALIZER,
                               .block_starts = block_starts,
                               .known_blocks = 1};
    return ost_source_stream(arena, text->path, &(optstate_stream){.read = read_spelled, .context = spelled}, size);
}

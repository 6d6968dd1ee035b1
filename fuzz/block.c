/* The codec of compressed blocks, without the checksums that guard it in a shard. */
#include <stdlib.h>
#include <string.h>

#include "io/file.h"
#include "state/block_codec.h"
#include "targets.h"

#define SEED_ELEMS 512

static const optstate_dtype dtypes[] = {OPTSTATE_F32, OPTSTATE_BF16, OPTSTATE_F16, OPTSTATE_U8};
static optstate_error error;

static void write_seeds(ost_block_codec *codec, const char *folder) {
    ost_arena arena = {0};
    float numbers[SEED_ELEMS];
    uint8_t seed[2 + OST_ENCODED_BOUND(sizeof numbers)] = {(sizeof numbers - 1) % 256, (sizeof numbers - 1) / 256};
    for (size_t kind = 0; kind < 2 * OST_COUNT_OF(dtypes); kind++) {
        size_t size = 0;
        for (int i = 0; i < SEED_ELEMS; i++) {
            numbers[i] = (float)(i * i % 97 - (kind % 2 ? 40 : 0));
        }
        fuzz_require(ost_block_encode(codec, dtypes[kind / 2], numbers, sizeof numbers, seed + 2, &size, &error),
                     &error);
        fuzz_require(ost_file_store(ost_arena_printf(&arena, "%s/%zu", folder, kind), seed, 2 + size, &error), &error);
    }
    ost_arena_release(&arena);
}

/* Each buffer has its exact size, so that the sanitizer sees any step outside. */
static void come_back(ost_block_codec *codec, optstate_dtype dtype, const uint8_t *data, size_t size) {
    uint8_t *encoded = malloc(OST_ENCODED_BOUND(size)), *back = malloc(size);
    size_t encoded_size = 0;
    fuzz_require(ost_block_encode(codec, dtype, data, size, encoded, &encoded_size, &error), &error);
    fuzz_require(ost_block_decode(codec, encoded, encoded_size, back, size, &error), &error);
    if (!back || memcmp(back, data, size) != 0) {
        abort();
    }
    free(encoded);
    free(back);
}

void fuzz_block(const uint8_t *data, size_t size) {
    static ost_block_codec codec; /* as a reader's does, it goes on after a block that it has refused */
    const char *seeds = getenv("FUZZ_SEEDS");
    if (seeds) {
        write_seeds(&codec, seeds);
    }
    if (size >= 2) {
        const size_t block_bytes = 1 + data[0] + (size_t)data[1] * 256;
        void *block = malloc(block_bytes);
        OST_IGNORE(ost_block_decode(&codec, data + 2, size - 2, block, block_bytes, &error));
        free(block);
    }
    if (size >= sizeof(float)) {
        come_back(&codec, dtypes[size % OST_COUNT_OF(dtypes)], data, size - size % sizeof(float));
    }
}

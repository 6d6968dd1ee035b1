/* The codec of compressed shards, on one core and between buffers in memory.
 * Usage: block_codec CHECKPOINT. Prints the seconds of the fastest pass in, and of the fastest out.
 *
 * A bf16 tensor counts as the rounding of the fp32 tensor before it: going in it is compared with that, and coming out
 * it is cast. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels/cast.h"
#include "state/block_codec.h"
#include "state/state.h"

#define PASSES 100
#define BLOCK_BYTES (64 * OST_KIB)

typedef struct block {
    char *data, *back;
    char *rounded, *rounded_back; /* NULL unless it is a master */
    uint8_t *encoded;
    size_t size, encoded_size;
} block;

static block *blocks;
static size_t count, capacity;
static optstate_error error;

static void require(bool holds, const char *complaint) {
    if (!holds) {
        fprintf(stderr, "%s\n", complaint);
        exit(1);
    }
}

static char *touched(size_t size) {
    char *memory = malloc(size);
    require(memory, "out of memory");
    return memset(memory, 1, size);
}

static char *read_whole(const ost_tensor *tensor) {
    char *data = touched(ost_tensor_bytes(tensor));
    const optstate_read read = {tensor, {.data = data}};
    require(optstate_tensors_read(&read, 1, NULL, &error) == OPTSTATE_OK, error.message);
    return data;
}

static void add_blocks(ost_arena *arena, const ost_tensor *tensor, const ost_tensor *weight) {
    const size_t size = ost_tensor_bytes(tensor);
    char *data = read_whole(tensor), *back = touched(size), *encoded = touched(size + size / BLOCK_BYTES + 1);
    char *rounded = weight ? read_whole(weight) : NULL, *rounded_back = weight ? touched(size / 2) : NULL;
    for (size_t at = 0; at < size; at += BLOCK_BYTES) {
        require(OST_GROW(arena, blocks, capacity, count + 1), "out of memory");
        blocks[count++] = (block){data + at,
                                  back + at,
                                  weight ? rounded + at / 2 : NULL,
                                  weight ? rounded_back + at / 2 : NULL,
                                  (uint8_t *)encoded + at + at / BLOCK_BYTES,
                                  OST_MIN(BLOCK_BYTES, size - at)};
    }
}

static void encode(ost_block_codec *codec, block *each) {
    static char rounded[BLOCK_BYTES / 2];
    if (each->rounded) {
        ost_cast(rounded, OPTSTATE_BF16, each->data, OPTSTATE_F32, each->size / 4);
        require(memcmp(rounded, each->rounded, each->size / 2) == 0, "a weight is not its master's rounding");
    }
    require(ost_block_encode(codec, OPTSTATE_F32, each->data, each->size, each->encoded, &each->encoded_size, &error) ==
                OPTSTATE_OK,
            error.message);
}

static void decode(ost_block_codec *codec, block *each) {
    require(ost_block_decode(codec, each->encoded, each->encoded_size, each->back, each->size, &error) == OPTSTATE_OK,
            "a block does not decode");
    if (each->rounded) {
        ost_cast(each->rounded_back, OPTSTATE_BF16, each->back, OPTSTATE_F32, each->size / 4);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double fastest(void (*work)(ost_block_codec *, block *)) {
    ost_block_codec codec = {0};
    double best = 1e9;
    for (int pass = 0; pass < PASSES; pass++) {
        const double start = now();
        for (size_t i = 0; i < count; i++) {
            work(&codec, &blocks[i]);
        }
        const double seconds = now() - start;
        best = OST_MIN(best, seconds);
    }
    ost_block_codec_release(&codec);
    return best;
}

int main(int argc, char **argv) {
    optstate_state *state = NULL;
    require(argc == 2, "Usage: block_codec CHECKPOINT");
    require(optstate_state_open(argv[1], NULL, &state, &error) == OPTSTATE_OK, error.message);
    for (size_t i = 0; i < state->leaves->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(state->leaves->items[i]);
        const ost_tensor *next = i + 1 < state->leaves->count ? ost_value_as_tensor(state->leaves->items[i + 1]) : NULL;
        if (tensor && tensor->dtype == OPTSTATE_F32) {
            add_blocks(&state->arena, tensor, next && next->dtype == OPTSTATE_BF16 ? next : NULL);
        }
    }
    const double in = fastest(encode), out = fastest(decode);
    for (const block *each = blocks; each < blocks + count; each++) {
        require(memcmp(each->data, each->back, each->size) == 0, "a block came back changed");
    }
    printf("%g %g\n", in, out);
    optstate_state_close(state);
    return 0;
}

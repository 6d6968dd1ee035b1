/* Lossless compression of one block of a tensor. docs/native-format.md has the encoding. */
#ifndef OST_STATE_BLOCK_CODEC_H
#define OST_STATE_BLOCK_CODEC_H

#include "base/error.h"

/* One thread's. Start from {0}. */
typedef struct ost_block_codec {
    struct ZSTD_CCtx_s *encoder;
    struct ZSTD_DCtx_s *decoder;
    uint8_t *plane;
    size_t plane_capacity;
} ost_block_codec;

/* A block is never larger than itself and the byte that says how it is encoded. */
#define OST_ENCODED_BOUND(size) ((size) + 1)

/* `size` is a whole number of elements, and not 0. */
OST_FALLIBLE ost_block_encode(ost_block_codec *codec, optstate_dtype dtype, const void *data, size_t size,
                              uint8_t *encoded, size_t *encoded_size, optstate_error *error);
/* OPTSTATE_CORRUPT, with no message, unless the bytes encode a block of exactly `size`. */
OST_FALLIBLE ost_block_decode(ost_block_codec *codec, const uint8_t *encoded, size_t encoded_size, void *data,
                              size_t size, optstate_error *error);
void ost_block_codec_release(ost_block_codec *codec);

#endif

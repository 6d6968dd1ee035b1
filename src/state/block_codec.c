#include "state/block_codec.h"

#include <string.h>
#define ZSTD_STATIC_LINKING_ONLY /* for the number of one parameter */
#include <zstd.h>
#include <zstd_errors.h>

#include "base/alloc.h"
#include "kernels/finite.h"
#include "kernels/planes.h"

#define SIGNS_OF_16_BITS UINT64_C(0x8000800080008000)
#define SIGNS_OF_32_BITS UINT64_C(0x8000000080000000)

/* These numbers are stored. */
enum {
    ZEROS,
    RAW,
    WHOLE,
    TOP_OF_2,
    ROTATED_TOP_OF_2,
    TOP_OF_4,
    ROTATED_TOP_OF_4,
    METHOD_COUNT
};

/* WHOLE is the case of elements of one byte. */
static ost_plane_shape shape_of(int method, size_t size) {
    const size_t elem_bytes = method >= TOP_OF_4 ? 4 : method >= TOP_OF_2 ? 2 : 1;
    return (ost_plane_shape){size / elem_bytes, elem_bytes, method == ROTATED_TOP_OF_2 || method == ROTATED_TOP_OF_4};
}

/* Where no number is negative, as in a second moment, the sign costs nothing where it is. */
static int choose_method(optstate_dtype dtype, const void *data, size_t size) {
    const uint64_t bits = OST_ISA_PICK(ost_finites)->or_of_sums(data, size, UINT64_MAX, 0);
    if (!bits) {
        return ZEROS;
    }
    switch (dtype) {
    case OPTSTATE_F32:
    case OPTSTATE_C64:
        return bits & SIGNS_OF_32_BITS ? ROTATED_TOP_OF_4 : TOP_OF_4;
    case OPTSTATE_BF16:
        return bits & SIGNS_OF_16_BITS ? ROTATED_TOP_OF_2 : TOP_OF_2;
    case OPTSTATE_F16:
    case OPTSTATE_C32:
        return TOP_OF_2;
    default:
        return WHOLE;
    }
}

/* Exponents do not repeat in runs, so matching is all but off and Huffman coding does the work. That is smaller than
 * level 1, and several times as fast. */
static optstate_status make_encoder(ost_block_codec *codec, optstate_error *error) {
    ZSTD_CCtx *encoder = ZSTD_createCCtx();
    OST_NEED(encoder, error);
    if (ZSTD_isError(ZSTD_CCtx_setParameter(encoder, ZSTD_c_compressionLevel, ZSTD_minCLevel())) ||
        ZSTD_isError(ZSTD_CCtx_setParameter(encoder, ZSTD_c_hashLog, ZSTD_HASHLOG_MIN)) ||
        ZSTD_isError(ZSTD_CCtx_setParameter(encoder, ZSTD_c_literalCompressionMode, ZSTD_ps_enable))) {
        ZSTD_freeCCtx(encoder);
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "zstd %s lacks a setting that compression needs; use zstd 1.5, or save uncompressed",
                        ZSTD_versionString());
    }
    codec->encoder = encoder;
    return OPTSTATE_OK;
}

optstate_status ost_block_encode(ost_block_codec *codec, optstate_dtype dtype, const void *data, size_t size,
                                 uint8_t *encoded, size_t *encoded_size, optstate_error *error) {
    const int method = choose_method(dtype, data, size);
    encoded[0] = (uint8_t)method;
    *encoded_size = 1;
    if (method == ZEROS) {
        return OPTSTATE_OK;
    }
    OST_TRY(codec->encoder ? OPTSTATE_OK : make_encoder(codec, error));
    const ost_plane_shape shape = shape_of(method, size);
    const size_t rest_bytes = size - shape.elems;
    if (method != WHOLE) {
        OST_NEED(OST_RESERVE(codec->plane, codec->plane_capacity, shape.elems), error);
        OST_ISA_PICK(ost_planes)->split(data, shape, codec->plane, encoded + 1);
    }
    const size_t frame_bytes = ZSTD_compress2(codec->encoder, encoded + 1 + rest_bytes, shape.elems,
                                              method == WHOLE ? data : codec->plane, shape.elems);
    OST_NEED(ZSTD_getErrorCode(frame_bytes) != ZSTD_error_memory_allocation, error);
    if (ZSTD_isError(frame_bytes)) { /* it would be no smaller */
        encoded[0] = RAW;
        memcpy(encoded + 1, data, size);
    }
    *encoded_size += encoded[0] == RAW ? size : rest_bytes + frame_bytes;
    return OPTSTATE_OK;
}

optstate_status ost_block_decode(ost_block_codec *codec, const uint8_t *encoded, size_t encoded_size, void *data,
                                 size_t size, optstate_error *error) {
    const int method = encoded_size ? encoded[0] : METHOD_COUNT;
    if (method == ZEROS && encoded_size == 1) {
        memset(data, 0, size);
        return OPTSTATE_OK;
    }
    if (method == RAW && encoded_size == 1 + size) {
        memcpy(data, encoded + 1, size);
        return OPTSTATE_OK;
    }
    const ost_plane_shape shape = shape_of(method, size);
    const size_t rest_bytes = size - shape.elems;
    if (method < WHOLE || method >= METHOD_COUNT || size % shape.elem_bytes || encoded_size <= 1 + rest_bytes) {
        return OPTSTATE_CORRUPT;
    }
    OST_NEED(codec->decoder = codec->decoder ? codec->decoder : ZSTD_createDCtx(), error);
    OST_NEED(method == WHOLE || OST_RESERVE(codec->plane, codec->plane_capacity, shape.elems), error);
    if (ZSTD_decompressDCtx(codec->decoder, method == WHOLE ? data : codec->plane, shape.elems,
                            encoded + 1 + rest_bytes, encoded_size - 1 - rest_bytes) != shape.elems) {
        return OPTSTATE_CORRUPT;
    }
    if (method != WHOLE) {
        OST_ISA_PICK(ost_planes)->join(data, shape, codec->plane, encoded + 1);
    }
    return OPTSTATE_OK;
}

void ost_block_codec_release(ost_block_codec *codec) {
    ZSTD_freeCCtx(codec->encoder);
    ZSTD_freeDCtx(codec->decoder);
    ost_free(codec->plane);
    *codec = (ost_block_codec){0};
}

#include "training/rounding.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/error.h"
#include "kernels/cast.h"

#define BLOCK_ELEMS 1024

/* The element's place among the dtype's numbers, in which both zeros are 0. */
static int64_t ordinal(const char *elems, size_t index, size_t elem_bytes) {
    uint64_t bits = 0;
    memcpy(&bits, elems + index * elem_bytes, elem_bytes);
    const uint64_t sign = (uint64_t)1 << (8 * elem_bytes - 1);
    return bits & sign ? -(int64_t)(bits ^ sign) : (int64_t)bits;
}

static bool are_neighbours(const char *a, const char *b, size_t index, size_t elem_bytes) {
    const int64_t left = ordinal(a, index, elem_bytes);
    const int64_t right = ordinal(b, index, elem_bytes);
    return (uint64_t)OST_MAX(left, right) - (uint64_t)OST_MIN(left, right) <= 1;
}

static bool are_both_nan(const char *a, const char *b, size_t index, optstate_dtype dtype) {
    double numbers[2];
    ost_cast(&numbers[0], OPTSTATE_F64, a + index * optstate_dtype_bytes(dtype), dtype, 1);
    ost_cast(&numbers[1], OPTSTATE_F64, b + index * optstate_dtype_bytes(dtype), dtype, 1);
    return isnan(numbers[0]) && isnan(numbers[1]);
}

static void forgive_cast_from(optstate_dtype half, const char *weights, const char *masters, optstate_dtype dtype,
                              size_t elems, bool *is_off) {
    char narrow_weights[BLOCK_ELEMS * sizeof(uint16_t)];
    char narrow_masters[BLOCK_ELEMS * sizeof(uint16_t)];
    char widened[BLOCK_ELEMS * sizeof(double)];
    ost_cast(narrow_weights, half, weights, dtype, elems);
    ost_cast(widened, dtype, narrow_weights, half, elems);
    if (memcmp(widened, weights, elems * optstate_dtype_bytes(dtype)) == 0) {
        ost_cast(narrow_masters, half, masters, dtype, elems);
        for (size_t i = 0; i < elems; i++) {
            is_off[i] = is_off[i] && !are_neighbours(narrow_weights, narrow_masters, i, sizeof(uint16_t));
        }
    }
}

static int64_t count_block(const char *weights, const char *masters, optstate_dtype dtype, size_t elems) {
    bool is_off[BLOCK_ELEMS];
    bool is_any_off = false;
    for (size_t i = 0; i < elems; i++) {
        is_off[i] = !are_neighbours(weights, masters, i, optstate_dtype_bytes(dtype));
        is_any_off |= is_off[i];
    }
    if (!is_any_off) {
        return 0;
    }
    forgive_cast_from(OPTSTATE_BF16, weights, masters, dtype, elems, is_off);
    forgive_cast_from(OPTSTATE_F16, weights, masters, dtype, elems, is_off);
    int64_t count = 0;
    for (size_t i = 0; i < elems; i++) {
        count += is_off[i] && !are_both_nan(weights, masters, i, dtype);
    }
    return count;
}

int64_t ost_count_off_master(const void *weights, const void *masters, optstate_dtype dtype, size_t elems) {
    const size_t elem_bytes = optstate_dtype_bytes(dtype);
    int64_t count = 0;
    for (size_t at = 0; at < elems; at += BLOCK_ELEMS) {
        const char *of_weights = (const char *)weights + at * elem_bytes;
        const char *of_masters = (const char *)masters + at * elem_bytes;
        const size_t length = OST_MIN(BLOCK_ELEMS, elems - at);
        if (memcmp(of_weights, of_masters, length * elem_bytes) != 0) {
            count += count_block(of_weights, of_masters, dtype, length);
        }
    }
    return count;
}

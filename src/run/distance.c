#include "run/distance.h"

#include <math.h>

#include "base/checked.h"
#include "kernels/cast.h"
#include "kernels/cast_floats.h"
#include "state/scan.h"

#define BLOCK_ELEMS 1024

void ost_distance_merge(ost_distance *total, const ost_distance *part) {
    total->sum_a += part->sum_a;
    total->squares_a += part->squares_a;
    total->squares_b += part->squares_b;
    total->squares_apart += part->squares_apart;
    total->largest = OST_MAX(total->largest, part->largest);
    total->a_is_not_finite |= part->a_is_not_finite;
}

static ost_distance measure_exactly(const void *a, const void *b, optstate_dtype dtype, size_t count) {
    double left[BLOCK_ELEMS], right[BLOCK_ELEMS];
    ost_cast(left, OPTSTATE_F64, a, dtype, count);
    ost_cast(right, OPTSTATE_F64, b, dtype, count);
    ost_distance total = {0};
    for (size_t i = 0; i < count; i++) {
        const double x = isfinite(left[i]) ? left[i] : 0, y = isfinite(right[i]) ? right[i] : 0;
        const bool is_same = left[i] == right[i] || (isnan(left[i]) && isnan(right[i]));
        const double gap = is_same ? 0 : isfinite(left[i]) && isfinite(right[i]) ? fabs(x - y) : INFINITY;
        ost_distance_merge(&total, &(ost_distance){x, x * x, y * y, gap * gap, gap, !isfinite(left[i])});
    }
    return total;
}

void ost_distance_add(ost_distance *total, const void *a, const void *b, optstate_dtype dtype, size_t elems) {
    const optstate_dtype real = ost_real_dtype(dtype);
    const size_t real_bytes = optstate_dtype_bytes(real), count = elems * (optstate_dtype_bytes(dtype) / real_bytes);
    for (size_t at = 0; at < count; at += BLOCK_ELEMS) {
        const char *left = (const char *)a + at * real_bytes, *right = (const char *)b + at * real_bytes;
        const size_t length = OST_MIN(count - at, BLOCK_ELEMS);
        ost_distance part = ost_dtype_has_vectors(real)
                                ? OST_ISA_PICK(ost_distances)->measure(left, right, real, length)
                                : (ost_distance){.squares_apart = NAN};
        part = isfinite(part.squares_apart) ? part : measure_exactly(left, right, real, length);
        ost_distance_merge(total, &part);
    }
}

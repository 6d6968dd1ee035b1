/* The sums' last bits depend on the number of lanes. They are shown to people, and never stored. */
#include "kernels/distance.h"

#include "base/checked.h"
#include "kernels/simd.h"

typedef int64_t vl __attribute__((vector_size(sizeof(vd))));

typedef struct sums {
    vd a, squares_a, squares_b, squares_apart, largest;
} sums;

OST_INLINE void add_half(sums *total, vd a, vd b) {
    const vd gap = (vd)((vl)(a - b) & INT64_MAX);
    const vl is_larger = (vl)(gap > total->largest);
    total->a += a;
    total->squares_a += a * a;
    total->squares_b += b * b;
    total->squares_apart += gap * gap;
    total->largest = (vd)(((vl)gap & is_larger) | ((vl)total->largest & ~is_larger));
}

OST_INLINE void add_vector(sums *total, const void *a, const void *b, optstate_dtype dtype, size_t at, size_t count) {
    const vf left = vf_load_as(a, dtype, at, count), right = vf_load_as(b, dtype, at, count);
    add_half(total, vd_from_low(left), vd_from_low(right));
    add_half(total, vd_from_high(left), vd_from_high(right));
}

OST_INLINE ost_distance measure_all(const void *a, const void *b, optstate_dtype dtype, size_t count) {
    sums lanes = {0};
    size_t at = 0;
    for (; at + OST_LANES <= count; at += OST_LANES) {
        add_vector(&lanes, a, b, dtype, at, OST_LANES);
    }
    if (at < count) {
        add_vector(&lanes, a, b, dtype, at, count - at);
    }
    ost_distance total = {0};
    for (int lane = 0; lane < OST_LANES / 2; lane++) {
        total.sum_a += lanes.a[lane];
        total.squares_a += lanes.squares_a[lane];
        total.squares_b += lanes.squares_b[lane];
        total.squares_apart += lanes.squares_apart[lane];
        total.largest = OST_MAX(total.largest, lanes.largest[lane]);
    }
    return total;
}

static ost_distance measure(const void *a, const void *b, optstate_dtype dtype, size_t count) {
    return dtype == OPTSTATE_F32    ? measure_all(a, b, OPTSTATE_F32, count)
           : dtype == OPTSTATE_BF16 ? measure_all(a, b, OPTSTATE_BF16, count)
                                    : measure_all(a, b, OPTSTATE_F16, count);
}

const ost_distance_kernels OST_ISA_NAME(ost_distances) = {measure};

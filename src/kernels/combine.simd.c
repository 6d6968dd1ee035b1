#include "kernels/combine.h"

#include "base/checked.h"
#include "kernels/simd.h"

#define HALF_LANES (OST_LANES / 2)
#define TILE_VECTORS 4

typedef float half_vf __attribute__((vector_size(2 * OST_LANES)));

OST_INLINE void add_half(double *sums, vd terms, bool is_first) {
    vd before;
    if (!is_first) {
        memcpy(&before, sums, sizeof before);
        terms += before;
    }
    memcpy(sums, &terms, sizeof terms);
}

OST_INLINE void add_vector(double *sums, vf terms, double factor, bool is_first) {
    add_half(sums, vd_from_low(terms) * factor, is_first);
    add_half(sums + HALF_LANES, vd_from_high(terms) * factor, is_first);
}

OST_INLINE void add_all(double *sums, const void *terms, optstate_dtype dtype, size_t count, double factor,
                        bool is_first) {
    size_t at = 0;
    for (; at + OST_LANES <= count; at += OST_LANES) {
        add_vector(sums + at, vf_load_as(terms, dtype, at, OST_LANES), factor, is_first);
    }
    if (at < count) {
        add_vector(sums + at, vf_load_as(terms, dtype, at, count - at), factor, is_first);
    }
}

static void add_terms(double *sums, const void *terms, optstate_dtype dtype, size_t count, double factor,
                      bool is_first) {
    if (dtype == OPTSTATE_F32) {
        add_all(sums, terms, OPTSTATE_F32, count, factor, is_first);
    } else if (dtype == OPTSTATE_BF16) {
        add_all(sums, terms, OPTSTATE_BF16, count, factor, is_first);
    } else {
        add_all(sums, terms, OPTSTATE_F16, count, factor, is_first);
    }
}

OST_INLINE void divide_half(float *out, const double *sums, size_t count, double divisor) {
    vd sum = {0};
    memcpy(&sum, sums, count * sizeof *sums);
    const half_vf quotient = __builtin_convertvector(sum / divisor, half_vf);
    memcpy(out, &quotient, count * sizeof *out);
}

static void divide(float *out, const double *sums, size_t count, double divisor) {
    size_t at = 0;
    for (; at + HALF_LANES <= count; at += HALF_LANES) {
        divide_half(out + at, sums + at, HALF_LANES, divisor);
    }
    divide_half(out + at, sums + at, count - at, divisor);
}

/* Of `vectors` vectors of `count` lanes, in every row. Those columns of `right` stay in the nearest cache meanwhile. */
OST_INLINE void add_tile(const ost_product *work, size_t column, size_t vectors, size_t count) {
    for (size_t row = 0; row < work->rows; row++) {
        vf sums[TILE_VECTORS] = {0};
        for (size_t k = 0; k < work->rank; k++) {
            const vf left = vf_set(work->left[row * work->rank + k]);
#pragma GCC unroll 4
            for (size_t v = 0; v < vectors; v++) {
                sums[v] =
                    vf_fma(left, vf_load(work->right + k * work->stride + column + v * OST_LANES, count), sums[v]);
            }
        }
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++) {
            float *out = work->out + row * work->stride + column + v * OST_LANES;
            const vf delta = sums[v] * work->scale;
            const vf rounded = work->rounds_to == OPTSTATE_F32 ? delta : vf_round_to(delta, work->rounds_to);
            vf_store(out, vf_load(out, count) + rounded, count);
        }
    }
}

static void add_product(const ost_product *work) {
    size_t column = 0;
    for (; column + (size_t)TILE_VECTORS * OST_LANES <= work->columns; column += (size_t)TILE_VECTORS * OST_LANES) {
        add_tile(work, column, TILE_VECTORS, OST_LANES);
    }
    for (; column < work->columns; column += OST_LANES) {
        add_tile(work, column, 1, OST_MIN(work->columns - column, OST_LANES));
    }
}

const ost_combine_kernels OST_ISA_NAME(ost_combines) = {add_terms, divide, add_product};

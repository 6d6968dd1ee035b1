/* Arithmetic on whole tensors: sums for an average, and a low-rank product. */
#ifndef OST_KERNELS_COMBINE_H
#define OST_KERNELS_COMBINE_H

#include "kernels/isa.h"

/* out[i, j] += round(scale * sum over k of left[i, k] * right[k, j]), in fp32 and in the order of k. */
typedef struct ost_product {
    float *out;
    const float *left;
    const float *right;
    size_t rows;
    size_t columns;
    size_t rank;
    size_t stride; /* of the rows of `out` and `right` */
    float scale;
    optstate_dtype rounds_to; /* fp32, bf16 or fp16 */
} ost_product;

typedef struct ost_combine_kernels {
    /* sums = (is_first ? 0 : sums) + factor * terms, of fp32, bf16 or fp16. `sums` has room for 16 more. */
    void (*add_terms)(double *sums, const void *terms, optstate_dtype dtype, size_t count, double factor,
                      bool is_first);
    void (*divide)(float *out, const double *sums, size_t count, double divisor);
    void (*add_product)(const ost_product *product);
} ost_combine_kernels;

OST_ISA_DECLARE(ost_combine_kernels, ost_combines);

#endif

/* Tensors whose elements are worked out from other tensors as they are read. Like views, they hold no data. The inputs
 * must outlive them. They are computed in fp32 or wider, and rounded to `dtype` once. */
#ifndef OST_STATE_COMPUTED_H
#define OST_STATE_COMPUTED_H

#include "state/tensor.h"

/* The sum of each input times its factor, over `divisor`. The inputs are floating, and have one shape. */
OST_FALLIBLE ost_computed_mean(ost_arena *arena, const ost_tensor *const *inputs, const double *factors, size_t count,
                               double divisor, optstate_dtype dtype, ost_tensor **mean, optstate_error *error);
/* The elements that the inputs, of one dtype and shape, have in common. Reading one that differs fails with
 * `refusal`, which is borrowed. */
OST_FALLIBLE ost_computed_common(ost_arena *arena, const ost_tensor *const *inputs, size_t count, const char *refusal,
                                 ost_tensor **common, optstate_error *error);

/* base + scale * left @ right, where `base` counts as a matrix with the rows of `left`. */
typedef struct ost_low_rank {
    const ost_tensor *base;
    const ost_tensor *left;  /* its first axis has the rows, and the others the rank */
    const ost_tensor *right; /* its first axis has the rank */
    float scale;
    optstate_dtype rounds_to; /* the scaled product is rounded to this before it is added: fp32, bf16 or fp16 */
} ost_low_rank;

OST_FALLIBLE ost_computed_low_rank(ost_arena *arena, const ost_low_rank *terms, optstate_dtype dtype, ost_tensor **sum,
                                   optstate_error *error);
/* The memory that each thread which reads that sum keeps. */
uint64_t ost_low_rank_bytes(const ost_low_rank *terms);

#endif

/* Norms of two arrays and of their difference, in double precision. */
#ifndef OST_KERNELS_DISTANCE_H
#define OST_KERNELS_DISTANCE_H

#include "kernels/isa.h"

typedef struct ost_distance {
    double sum_a;
    double squares_a;
    double squares_b;
    double squares_apart;
    double largest; /* of |a - b| */
    bool a_is_not_finite;
} ost_distance;

typedef struct ost_distance_kernels {
    /* Of fp32, bf16 or fp16. A NaN or an infinity spoils `squares_apart`, and the rest is then of no use. */
    ost_distance (*measure)(const void *a, const void *b, optstate_dtype dtype, size_t count);
} ost_distance_kernels;

OST_ISA_DECLARE(ost_distance_kernels, ost_distances);

#endif

/* Finding NaNs and infinities, at the speed of the cache. */
#ifndef OST_KERNELS_FINITE_H
#define OST_KERNELS_FINITE_H

#include "kernels/isa.h"

typedef enum ost_refused_numbers {
    OST_REFUSE_NONE,
    OST_REFUSE_NAN,
    OST_REFUSE_NOT_FINITE,
} ost_refused_numbers;

/* `size` counts bytes. False for a dtype that has no such numbers. */
bool ost_has_refused_number(const void *data, size_t size, optstate_dtype dtype, ost_refused_numbers refused);

typedef struct ost_finite_kernels {
    /* The OR of (word & mask) + addend over the 64-bit words of `data`, the last one filled up with zeros. */
    uint64_t (*or_of_sums)(const void *data, size_t size, uint64_t mask, uint64_t addend);
} ost_finite_kernels;

OST_ISA_DECLARE(ost_finite_kernels, ost_finites);

#endif

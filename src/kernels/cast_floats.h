/* The vector path of ost_cast: between any two of fp32, bf16 and fp16. */
#ifndef OST_KERNELS_CAST_FLOATS_H
#define OST_KERNELS_CAST_FLOATS_H

#include "kernels/isa.h"

typedef struct ost_cast_kernels {
    void (*cast)(void *to, optstate_dtype to_dtype, const void *from, optstate_dtype from_dtype, size_t elems);
} ost_cast_kernels;

OST_ISA_DECLARE(ost_cast_kernels, ost_cast_floats);

static inline bool ost_dtype_has_vectors(optstate_dtype dtype) {
    return dtype == OPTSTATE_F32 || dtype == OPTSTATE_BF16 || dtype == OPTSTATE_F16;
}

#endif

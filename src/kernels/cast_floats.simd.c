#include "kernels/cast_floats.h"

#include "kernels/simd.h"

OST_INLINE void cast_all(void *to, optstate_dtype to_dtype, const void *from, optstate_dtype from_dtype, size_t elems) {
    size_t at = 0;
    for (; at + OST_LANES <= elems; at += OST_LANES) {
        vf_store_as(to, to_dtype, at, vf_load_as(from, from_dtype, at, OST_LANES), OST_LANES);
    }
    if (at < elems) {
        vf_store_as(to, to_dtype, at, vf_load_as(from, from_dtype, at, elems - at), elems - at);
    }
}

/* The two dtypes differ. */
static void cast(void *to, optstate_dtype to_dtype, const void *from, optstate_dtype from_dtype, size_t elems) {
    if (from_dtype == OPTSTATE_F32 && to_dtype == OPTSTATE_BF16) {
        cast_all(to, OPTSTATE_BF16, from, OPTSTATE_F32, elems);
    } else if (from_dtype == OPTSTATE_F32) {
        cast_all(to, OPTSTATE_F16, from, OPTSTATE_F32, elems);
    } else if (from_dtype == OPTSTATE_BF16 && to_dtype == OPTSTATE_F32) {
        cast_all(to, OPTSTATE_F32, from, OPTSTATE_BF16, elems);
    } else if (from_dtype == OPTSTATE_BF16) {
        cast_all(to, OPTSTATE_F16, from, OPTSTATE_BF16, elems);
    } else if (to_dtype == OPTSTATE_F32) {
        cast_all(to, OPTSTATE_F32, from, OPTSTATE_F16, elems);
    } else {
        cast_all(to, OPTSTATE_BF16, from, OPTSTATE_F16, elems);
    }
}

const ost_cast_kernels OST_ISA_NAME(ost_cast_floats) = {.cast = cast};

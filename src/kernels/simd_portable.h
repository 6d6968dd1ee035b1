/* The part of kernels/simd.h that is for any CPU. */
#ifndef OST_KERNELS_SIMD_PORTABLE_H
#define OST_KERNELS_SIMD_PORTABLE_H

#include <math.h>

#define OST_ISA_NAME(name) name##_portable

OST_INLINE vf vf_fma(vf a, vf b, vf c) {
    vf result = {0};
    for (int lane = 0; lane < OST_LANES; lane++) {
        result[lane] = fmaf(a[lane], b[lane], c[lane]);
    }
    return result;
}

OST_INLINE vf vf_sqrt(vf value) {
    vf result = {0};
    for (int lane = 0; lane < OST_LANES; lane++) {
        result[lane] = sqrtf(value[lane]);
    }
    return result;
}

OST_INLINE vd vd_from_low(vf value) {
    return (vd){value[0], value[1]};
}

OST_INLINE vd vd_from_high(vf value) {
    return (vd){value[2], value[3]};
}

OST_INLINE vd vd_add_square(vd sum, vd value) {
    return sum + value * value;
}

OST_INLINE vu vu_widen(vh value) {
    return __builtin_convertvector(value, vu);
}

OST_INLINE vh vh_narrow(vu value) {
    return __builtin_convertvector(value, vh);
}

OST_INLINE vf vf_from_f16(vh value) {
    vf result = {0};
    for (int lane = 0; lane < OST_LANES; lane++) {
        result[lane] = ost_f16_to_f32(value[lane]);
    }
    return result;
}

OST_INLINE vh vh_to_f16(vf value) {
    vh result = {0};
    for (int lane = 0; lane < OST_LANES; lane++) {
        result[lane] = ost_f32_to_f16(value[lane]);
    }
    return result;
}

#endif

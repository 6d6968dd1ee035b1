/* The part of kernels/simd.h that is written in NEON. */
#ifndef OST_KERNELS_SIMD_NEON_H
#define OST_KERNELS_SIMD_NEON_H

#include <arm_neon.h>

#define OST_ISA_NAME(name) name##_neon

OST_INLINE vf vf_fma(vf a, vf b, vf c) {
    return vfmaq_f32(c, a, b);
}

OST_INLINE vf vf_sqrt(vf value) {
    return vsqrtq_f32(value);
}

OST_INLINE vd vd_from_low(vf value) {
    return vcvt_f64_f32(vget_low_f32(value));
}

OST_INLINE vd vd_from_high(vf value) {
    return vcvt_high_f64_f32(value);
}

OST_INLINE vd vd_add_square(vd sum, vd value) {
    return vfmaq_f64(sum, value, value);
}

OST_INLINE vu vu_widen(vh value) {
    return vmovl_u16(value);
}

OST_INLINE vh vh_narrow(vu value) {
    return vmovn_u32(value);
}

OST_INLINE vf vf_from_f16(vh value) {
    return vcvt_f32_f16(vreinterpret_f16_u16(value));
}

OST_INLINE vh vh_to_f16(vf value) {
    return vreinterpret_u16_f16(vcvt_f16_f32(value));
}

#endif

/* The part of kernels/simd.h that is written in AVX2, FMA and F16C. */
#ifndef OST_KERNELS_SIMD_AVX2_H
#define OST_KERNELS_SIMD_AVX2_H

#include <immintrin.h>

#define OST_ISA_NAME(name) name##_avx2

OST_INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

OST_INLINE vf vf_sqrt(vf value) {
    return _mm256_sqrt_ps(value);
}

OST_INLINE vd vd_from_low(vf value) {
    return _mm256_cvtps_pd(_mm256_castps256_ps128(value));
}

OST_INLINE vd vd_from_high(vf value) {
    return _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
}

OST_INLINE vd vd_add_square(vd sum, vd value) {
    return _mm256_fmadd_pd(value, value, sum);
}

OST_INLINE vu vu_widen(vh value) {
    return (vu)_mm256_cvtepu16_epi32((__m128i)value);
}

OST_INLINE vh vh_narrow(vu value) {
    return (vh)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)value), _mm256_extracti128_si256((__m256i)value, 1));
}

OST_INLINE vf vf_from_f16(vh value) {
    return _mm256_cvtph_ps((__m128i)value);
}

OST_INLINE vh vh_to_f16(vf value) {
    return (vh)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

#endif

/* The part of kernels/simd.h that is written in AVX-512. Its bf16 instructions flush subnormals, so they are left out.
 */
#ifndef OST_KERNELS_SIMD_AVX512_H
#define OST_KERNELS_SIMD_AVX512_H

#include <immintrin.h>

#define OST_ISA_NAME(name) name##_avx512

OST_INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

OST_INLINE vf vf_sqrt(vf value) {
    return _mm512_sqrt_ps(value);
}

OST_INLINE vd vd_from_low(vf value) {
    return _mm512_cvtps_pd(_mm512_castps512_ps256(value));
}

OST_INLINE vd vd_from_high(vf value) {
    return _mm512_cvtps_pd(_mm512_extractf32x8_ps(value, 1));
}

OST_INLINE vd vd_add_square(vd sum, vd value) {
    return _mm512_fmadd_pd(value, value, sum);
}

OST_INLINE vu vu_widen(vh value) {
    return (vu)_mm512_cvtepu16_epi32((__m256i)value);
}

OST_INLINE vh vh_narrow(vu value) {
    return (vh)_mm512_cvtepi32_epi16((__m512i)value);
}

OST_INLINE vf vf_from_f16(vh value) {
    return _mm512_cvtph_ps((__m256i)value);
}

OST_INLINE vh vh_to_f16(vf value) {
    return (vh)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
}

#define OST_HAS_MASKED_MOVES

OST_INLINE __mmask16 first_lanes(size_t count) {
    return (__mmask16)((1u << count) - 1);
}

OST_INLINE vf vf_load(const void *from, size_t count) {
    return count == OST_LANES ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps(first_lanes(count), from);
}

OST_INLINE void vf_store(void *to, vf value, size_t count) {
    if (count == OST_LANES) {
        _mm512_storeu_ps(to, value);
    } else {
        _mm512_mask_storeu_ps(to, first_lanes(count), value);
    }
}

OST_INLINE vh vh_load(const void *from, size_t count) {
    return (vh)(count == OST_LANES ? _mm256_loadu_si256(from) : _mm256_maskz_loadu_epi16(first_lanes(count), from));
}

OST_INLINE void vh_store(void *to, vh value, size_t count) {
    if (count == OST_LANES) {
        _mm256_storeu_si256(to, (__m256i)value);
    } else {
        _mm256_mask_storeu_epi16(to, first_lanes(count), (__m256i)value);
    }
}

#endif

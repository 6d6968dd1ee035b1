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

/* AVX2 widens and narrows cheaply only inside each half of a register. A pair holds 16 elements in the order that this
 * gives, which vu_pair_numbers tells. */
#define OST_HAS_PAIRS

typedef struct vf_pair {
    vf low, high;
} vf_pair;

OST_INLINE vu vu_pair_numbers(bool high) {
    return (vu){0, 1, 2, 3, 8, 9, 10, 11} + (high ? 4u : 0u);
}

OST_INLINE vf_pair vf_pair_load(const float *from) {
    return (vf_pair){_mm256_loadu2_m128(from + 8, from), _mm256_loadu2_m128(from + 12, from + 4)};
}

OST_INLINE void vf_pair_store(float *to, vf_pair pair) {
    _mm256_storeu_ps(to, _mm256_insertf128_ps(pair.low, _mm256_castps256_ps128(pair.high), 1));
    _mm256_storeu_ps(to + 8, _mm256_permute2f128_ps(pair.low, pair.high, 0x31));
}

OST_INLINE vf_pair vf_pair_load_bf16(const uint16_t *from) {
    const __m256i halves = _mm256_loadu_si256((const void *)from), zero = _mm256_setzero_si256();
    return (vf_pair){(vf)_mm256_unpacklo_epi16(zero, halves), (vf)_mm256_unpackhi_epi16(zero, halves)};
}

/* Adds the biases to the bits, of a NaN too, and stores the upper halves. */
OST_INLINE void vf_pair_store_bf16(uint16_t *to, vf_pair pair, vu low_bias, vu high_bias) {
    const vu low = ((vu)pair.low + low_bias) >> 16, high = ((vu)pair.high + high_bias) >> 16;
    _mm256_storeu_si256((void *)to, _mm256_packus_epi32((__m256i)low, (__m256i)high));
}

/* Whether no master is a NaN, and each is less than half a bf16's place from its weight. */
OST_INLINE bool vf_pairs_are_near(vf_pair masters, vf_pair weights) {
    const __m256i low = _mm256_abs_epi32((__m256i)((vu)masters.low - (vu)weights.low));
    const __m256i high = _mm256_abs_epi32((__m256i)((vu)masters.high - (vu)weights.high));
    const __m256i nans = (__m256i)_mm256_cmp_ps(masters.low, masters.high, _CMP_UNORD_Q);
    return _mm256_testz_si256(low | high | nans, _mm256_set1_epi32((int)0xffff8000u));
}

#endif

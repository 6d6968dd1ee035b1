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

/* A pair holds 32 elements, the even ones and the odd ones: those are a shift and a mask away from 32 bf16s. */
#define OST_HAS_PAIRS

typedef struct vf_pair {
    vf low, high;
} vf_pair;

OST_INLINE vu vu_pair_numbers(bool high) {
    return (vu){0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30} + (high ? 1u : 0u);
}

OST_INLINE vf_pair vf_pair_load(const float *from) {
    const vf first = _mm512_loadu_ps(from), second = _mm512_loadu_ps(from + OST_LANES);
    return (vf_pair){_mm512_permutex2var_ps(first, (__m512i)vu_pair_numbers(false), second),
                     _mm512_permutex2var_ps(first, (__m512i)vu_pair_numbers(true), second)};
}

OST_INLINE void vf_pair_store(float *to, vf_pair pair) {
    const vu woven = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    _mm512_storeu_ps(to, _mm512_permutex2var_ps(pair.low, (__m512i)woven, pair.high));
    _mm512_storeu_ps(to + OST_LANES, _mm512_permutex2var_ps(pair.low, (__m512i)(woven + 8), pair.high));
}

OST_INLINE vf_pair vf_pair_load_bf16(const uint16_t *from) {
    const vu halves = (vu)_mm512_loadu_si512(from);
    return (vf_pair){(vf)(halves << 16), (vf)(halves & 0xffff0000u)};
}

/* Adds the biases to the bits, of a NaN too, and stores the upper halves. */
OST_INLINE void vf_pair_store_bf16(uint16_t *to, vf_pair pair, vu low_bias, vu high_bias) {
    const vu low = ((vu)pair.low + low_bias) >> 16, high = (vu)pair.high + high_bias;
    _mm512_storeu_si512(to, (__m512i)(low | (high & 0xffff0000u)));
}

/* Whether no master is a NaN, and each is less than half a bf16's place from its weight. */
OST_INLINE bool vf_pairs_are_near(vf_pair masters, vf_pair weights) {
    const __m512i low = _mm512_abs_epi32((__m512i)((vu)masters.low - (vu)weights.low));
    const __m512i high = _mm512_abs_epi32((__m512i)((vu)masters.high - (vu)weights.high));
    return _kortestz_mask16_u8(_mm512_test_epi32_mask(low | high, _mm512_set1_epi32((int)0xffff8000u)),
                               _mm512_cmp_ps_mask(masters.low, masters.high, _CMP_UNORD_Q));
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

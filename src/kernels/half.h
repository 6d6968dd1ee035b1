/* One value at a time between fp32 and the 16-bit floats, rounding to nearest even. */
#ifndef OST_KERNELS_HALF_H
#define OST_KERNELS_HALF_H

#include <stdint.h>
#include <string.h>

#define OST_F32_SIGN 0x80000000u
#define OST_F32_INFINITY 0x7f800000u
#define OST_BF16_NAN 0x7fc0u

static inline uint32_t ost_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float ost_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The exponent and mantissa fields of the nearest value in a smaller format, were its exponent unbounded above. */
static inline uint32_t ost_narrow_magnitude(uint32_t magnitude, int mantissa_bits, int bias) {
    const int dropped = 23 - mantissa_bits;
    const uint32_t rebias = (uint32_t)(127 - bias) << 23;
    if (magnitude <= rebias + (1u << 23)) {
        /* The last place of this sum is the format's smallest subnormal, so the addition does the rounding. */
        const uint32_t anchor = rebias + ((uint32_t)(dropped + 1) << 23);
        return ost_f32_bits(ost_f32_from_bits(magnitude) + ost_f32_from_bits(anchor)) - anchor;
    }
    return (magnitude - rebias + (1u << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1)) >> dropped;
}

/* The value of a smaller format's exponent and mantissa fields, taken as finite. */
static inline float ost_widen_magnitude(uint32_t fields, int mantissa_bits, int bias) {
    if (fields >> mantissa_bits == 0) {
        return (float)fields * ost_f32_from_bits((uint32_t)(128 - bias - mantissa_bits) << 23);
    }
    return ost_f32_from_bits((fields << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23));
}

static inline float ost_f16_to_f32(uint16_t half) {
    const uint32_t fields = half & 0x7fffu;
    const uint32_t quiet = fields > 0x7c00 ? 0x400000 : 0;
    const uint32_t magnitude =
        fields >= 0x7c00 ? OST_F32_INFINITY | quiet | fields << 13 : ost_f32_bits(ost_widen_magnitude(fields, 10, 15));
    return ost_f32_from_bits((uint32_t)(half & 0x8000) << 16 | magnitude);
}

static inline uint16_t ost_f32_to_f16(float value) {
    const uint32_t bits = ost_f32_bits(value);
    const uint32_t sign = bits >> 16 & 0x8000;
    const uint32_t magnitude = bits & ~OST_F32_SIGN;
    if (magnitude > OST_F32_INFINITY) {
        return (uint16_t)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
    }
    const uint32_t fields = ost_narrow_magnitude(magnitude, 10, 15);
    return (uint16_t)(sign | (fields < 0x7c00 ? fields : 0x7c00));
}

#endif

#include "kernels/fp8.h"

#include <math.h>

#include "kernels/half.h"

#define SIGN 0x80u
#define E8M0_NAN 0xffu

typedef struct fp8_format {
    int mantissa_bits;
    int bias;
    uint32_t largest;  /* the code of the largest finite value */
    uint32_t overflow; /* what anything larger becomes */
    uint32_t nan;      /* SIGN where the format has one zero and one NaN */
} fp8_format;

static fp8_format format_of(optstate_dtype dtype) {
    switch (dtype) {
    case OPTSTATE_F8_E4M3:
        return (fp8_format){3, 7, .largest = 0x7e, .overflow = 0x7e, .nan = 0x7f};
    case OPTSTATE_F8_E5M2:
        return (fp8_format){2, 15, .largest = 0x7b, .overflow = 0x7c, .nan = 0x7f};
    case OPTSTATE_F8_E4M3FNUZ:
        return (fp8_format){3, 8, .largest = 0x7f, .overflow = SIGN, .nan = SIGN};
    default:
        return (fp8_format){2, 16, .largest = 0x7f, .overflow = SIGN, .nan = SIGN};
    }
}

bool ost_dtype_is_fp8(optstate_dtype dtype) {
    return dtype >= OPTSTATE_F8_E4M3 && dtype <= OPTSTATE_F8_E8M0;
}

float ost_fp8_to_f32(uint8_t code, optstate_dtype dtype) {
    if (dtype == OPTSTATE_F8_E8M0) {
        return code == E8M0_NAN ? NAN : ldexpf(1, code - 127);
    }
    const fp8_format format = format_of(dtype);
    const uint32_t fields = code & ~SIGN;
    float magnitude = ost_widen_magnitude(fields, format.mantissa_bits, format.bias);
    if (code == format.nan || fields > format.largest) {
        magnitude = fields == format.overflow ? INFINITY : NAN;
    }
    return code & SIGN ? -magnitude : magnitude;
}

/* A bare exponent. The sign is dropped and a tie goes up, but for 2^-127, which is the code 0 itself. */
static uint8_t to_e8m0(uint32_t magnitude) {
    const uint32_t half = 1u << 22;
    if (magnitude >= OST_F32_INFINITY) {
        return E8M0_NAN;
    }
    return magnitude == half ? 0 : (uint8_t)((magnitude + half) >> 23);
}

uint8_t ost_f32_to_fp8(float value, optstate_dtype dtype) {
    const uint32_t magnitude = ost_f32_bits(value) & ~OST_F32_SIGN;
    if (dtype == OPTSTATE_F8_E8M0) {
        return to_e8m0(magnitude);
    }
    const fp8_format format = format_of(dtype);
    const uint32_t sign = ost_f32_bits(value) >> 24 & SIGN;
    if (magnitude > OST_F32_INFINITY) {
        return (uint8_t)(sign | format.nan);
    }
    const uint32_t fields = ost_narrow_magnitude(magnitude, format.mantissa_bits, format.bias);
    if (fields == 0 && format.nan == SIGN) {
        return 0;
    }
    return (uint8_t)(sign | (fields > format.largest ? format.overflow : fields));
}

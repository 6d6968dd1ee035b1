#include "kernels/cast.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "kernels/cast_floats.h"
#include "kernels/fp8.h"

#define BLOCK_ELEMS 1024
#define SCAN_ELEMS 256

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an integer's low bytes are taken to come first");

static bool is_signed(optstate_dtype dtype) {
    return dtype >= OPTSTATE_I8 && dtype <= OPTSTATE_I64;
}

static bool is_integer(optstate_dtype dtype) {
    return dtype >= OPTSTATE_I8 && dtype <= OPTSTATE_BOOL;
}

static bool is_real(optstate_dtype dtype) {
    return ost_dtype_has_vectors(dtype) || dtype == OPTSTATE_F64 || ost_dtype_is_fp8(dtype);
}

/* Of a complex number's two parts; OPTSTATE_DTYPE_NONE for any other dtype. */
static optstate_dtype part_dtype(optstate_dtype dtype) {
    return dtype == OPTSTATE_C32    ? OPTSTATE_F16
           : dtype == OPTSTATE_C64  ? OPTSTATE_F32
           : dtype == OPTSTATE_C128 ? OPTSTATE_F64
                                    : OPTSTATE_DTYPE_NONE;
}

/* A cast that would drop a fraction or an imaginary part is more likely a mistake than a wish. */
bool ost_cast_supported(optstate_dtype to, optstate_dtype from) {
    if (to == from) {
        return optstate_dtype_bytes(to) != 0;
    }
    if (is_integer(from)) {
        return is_integer(to) || is_real(to);
    }
    return (is_real(from) && is_real(to)) || (part_dtype(from) && part_dtype(to));
}

/* Sign-extended where the dtype is signed. */
static uint64_t load_integer(const char *from, optstate_dtype dtype, size_t bytes) {
    uint64_t bits = 0;
    memcpy(&bits, from, bytes);
    if (dtype == OPTSTATE_BOOL) {
        return bits != 0;
    }
    const uint64_t sign = is_signed(dtype) ? (uint64_t)1 << (8 * bytes - 1) : 0;
    return (bits ^ sign) - sign;
}

/* `to_dtype` is an integer, fp32 or fp64. */
static void cast_integers(char *to, optstate_dtype to_dtype, const char *from, optstate_dtype from_dtype,
                          size_t elems) {
    const size_t from_bytes = optstate_dtype_bytes(from_dtype);
    const size_t to_bytes = optstate_dtype_bytes(to_dtype);
    for (size_t i = 0; i < elems; i++) {
        const uint64_t bits = load_integer(from + i * from_bytes, from_dtype, from_bytes);
        if (to_dtype == OPTSTATE_F32) {
            const float real = is_signed(from_dtype) ? (float)(int64_t)bits : (float)bits;
            memcpy(to + i * sizeof real, &real, sizeof real);
        } else if (to_dtype == OPTSTATE_F64) {
            const double real = is_signed(from_dtype) ? (double)(int64_t)bits : (double)bits;
            memcpy(to + i * sizeof real, &real, sizeof real);
        } else {
            const uint64_t kept = to_dtype == OPTSTATE_BOOL ? bits != 0 : bits;
            memcpy(to + i * to_bytes, &kept, to_bytes);
        }
    }
}

static void to_floats(float *to, const char *from, optstate_dtype dtype, size_t elems) {
    if (ost_dtype_is_fp8(dtype)) {
        for (size_t i = 0; i < elems; i++) {
            to[i] = ost_fp8_to_f32((uint8_t)from[i], dtype);
        }
    } else if (dtype == OPTSTATE_F64) {
        for (size_t i = 0; i < elems; i++) {
            double real;
            memcpy(&real, from + i * sizeof real, sizeof real);
            to[i] = (float)real;
        }
    } else {
        ost_cast(to, OPTSTATE_F32, from, dtype, elems);
    }
}

static void from_floats(char *to, optstate_dtype dtype, const float *from, size_t elems) {
    if (ost_dtype_is_fp8(dtype)) {
        for (size_t i = 0; i < elems; i++) {
            to[i] = (char)ost_f32_to_fp8(from[i], dtype);
        }
    } else if (dtype == OPTSTATE_F64) {
        for (size_t i = 0; i < elems; i++) {
            const double real = from[i];
            memcpy(to + i * sizeof real, &real, sizeof real);
        }
    } else {
        ost_cast(to, dtype, from, OPTSTATE_F32, elems);
    }
}

/* PyTorch too goes through fp32, and so rounds twice from fp64 and from wide integers. */
static void cast_through_floats(char *to, optstate_dtype to_dtype, const char *from, optstate_dtype from_dtype,
                                size_t elems) {
    float block[BLOCK_ELEMS] = {0};
    for (size_t at = 0; at < elems; at += BLOCK_ELEMS) {
        const size_t count = OST_MIN(elems - at, BLOCK_ELEMS);
        to_floats(block, from + at * optstate_dtype_bytes(from_dtype), from_dtype, count);
        from_floats(to + at * optstate_dtype_bytes(to_dtype), to_dtype, block, count);
    }
}

void ost_cast(void *to, optstate_dtype to_dtype, const void *from, optstate_dtype from_dtype, size_t elems) {
    if (elems == 0) {
        return;
    }
    if (to_dtype == from_dtype) {
        memcpy(to, from, elems * optstate_dtype_bytes(to_dtype));
    } else if (ost_dtype_has_vectors(to_dtype) && ost_dtype_has_vectors(from_dtype)) {
        OST_ISA_PICK(ost_cast_floats)->cast(to, to_dtype, from, from_dtype, elems);
    } else if (part_dtype(to_dtype)) {
        ost_cast(to, part_dtype(to_dtype), from, part_dtype(from_dtype), 2 * elems);
    } else if (is_integer(from_dtype) &&
               (is_integer(to_dtype) || to_dtype == OPTSTATE_F32 || to_dtype == OPTSTATE_F64)) {
        cast_integers(to, to_dtype, from, from_dtype, elems);
    } else {
        cast_through_floats(to, to_dtype, from, from_dtype, elems);
    }
}

/* From this magnitude on, a number does not round to a finite value: the largest, and half of its last place. */
static double overflow_limit(optstate_dtype dtype) {
    switch (dtype) {
    case OPTSTATE_F8_E4M3FNUZ:
        return 248;
    case OPTSTATE_F8_E4M3:
        return 464;
    case OPTSTATE_F8_E5M2:
    case OPTSTATE_F8_E5M2FNUZ:
        return 61440;
    case OPTSTATE_F16:
        return 65520;
    case OPTSTATE_F64:
        return INFINITY;
    default:
        return 0x1.ffffffp127;
    }
}

static uint64_t largest_integer(optstate_dtype dtype) {
    return dtype == OPTSTATE_BOOL ? 1 : UINT64_MAX >> (64 - 8 * optstate_dtype_bytes(dtype) + is_signed(dtype));
}

bool ost_cast_can_overflow(optstate_dtype to, optstate_dtype from) {
    if (part_dtype(to) && part_dtype(from)) {
        return overflow_limit(part_dtype(to)) < overflow_limit(part_dtype(from));
    }
    if (is_integer(from) && is_integer(to)) {
        return to != OPTSTATE_BOOL &&
               (largest_integer(to) < largest_integer(from) || (is_signed(from) && !is_signed(to)));
    }
    if (is_integer(from)) {
        return is_real(to) && overflow_limit(to) <= (double)largest_integer(from);
    }
    return is_real(to) && is_real(from) && overflow_limit(to) < overflow_limit(from);
}

static double find_wrapped(optstate_dtype to_dtype, const char *from, optstate_dtype from_dtype, size_t elems) {
    const size_t bytes = optstate_dtype_bytes(from_dtype);
    const uint64_t largest = largest_integer(to_dtype);
    for (size_t i = 0; i < elems; i++) {
        const uint64_t bits = load_integer(from + i * bytes, from_dtype, bytes);
        const bool is_negative = is_signed(from_dtype) && (int64_t)bits < 0;
        if (is_negative ? !is_signed(to_dtype) || ~bits > largest : bits > largest) {
            return is_negative ? (double)(int64_t)bits : (double)bits;
        }
    }
    return 0;
}

/* Of a fixed length and without a branch, so that the compiler makes vector code of it. */
static bool any_finite_from(const float block[SCAN_ELEMS], float limit) {
    int found = 0;
    for (size_t i = 0; i < SCAN_ELEMS; i++) {
        found |= (fabsf(block[i]) >= limit) & (fabsf(block[i]) < INFINITY);
    }
    return found;
}

double ost_cast_find_overflow(optstate_dtype to_dtype, const void *from, optstate_dtype from_dtype, size_t elems) {
    if (part_dtype(to_dtype)) {
        return ost_cast_find_overflow(part_dtype(to_dtype), from, part_dtype(from_dtype), 2 * elems);
    }
    if (is_integer(to_dtype)) {
        return find_wrapped(to_dtype, from, from_dtype, elems);
    }
    const double limit = overflow_limit(to_dtype);
    const size_t bytes = optstate_dtype_bytes(from_dtype);
    float block[SCAN_ELEMS] = {0};
    for (size_t at = 0; at < elems; at += SCAN_ELEMS) {
        const size_t count = OST_MIN(elems - at, SCAN_ELEMS);
        const char *run = (const char *)from + at * bytes;
        if (from_dtype != OPTSTATE_F64) {
            to_floats(block, run, from_dtype, count);
            if (!any_finite_from(block, (float)limit)) {
                continue;
            }
        }
        for (size_t i = 0; i < count; i++) {
            double value = 0;
            ost_cast(&value, OPTSTATE_F64, run + i * bytes, from_dtype, 1);
            if (isfinite(value) && fabs(value) >= limit) {
                return value;
            }
        }
    }
    return 0;
}

#include "kernels/finite.h"

#include <string.h>

/* Without its sign, a float's bits are in the order of its size, and the NaNs come last. So adding the distance from
 * the first refused number to the sign bit sets that bit in the refused ones alone. */
static bool reaches(const void *data, size_t size, int bits, uint64_t first_refused) {
    const uint64_t sign = UINT64_C(1) << (bits - 1);
    const uint64_t in_each_element = UINT64_MAX / (sign - 1 + sign);
    const uint64_t signs = sign * in_each_element;
    return (OST_ISA_PICK(ost_finites)->or_of_sums(data, size, ~signs, (sign - first_refused) * in_each_element) &
            signs) != 0;
}

bool ost_has_refused_number(const void *data, size_t size, optstate_dtype dtype, ost_refused_numbers refused) {
    if (refused == OST_REFUSE_NONE || size == 0) {
        return false;
    }
    const uint64_t past_infinity = refused == OST_REFUSE_NAN;
    switch (dtype) {
    case OPTSTATE_F64:
    case OPTSTATE_C128:
        return reaches(data, size, 64, UINT64_C(0x7ff0000000000000) + past_infinity);
    case OPTSTATE_F32:
    case OPTSTATE_C64:
        return reaches(data, size, 32, 0x7f800000 + past_infinity);
    case OPTSTATE_BF16:
        return reaches(data, size, 16, 0x7f80 + past_infinity);
    case OPTSTATE_F16:
    case OPTSTATE_C32:
        return reaches(data, size, 16, 0x7c00 + past_infinity);
    case OPTSTATE_F8_E5M2:
        return reaches(data, size, 8, 0x7c + past_infinity);
    case OPTSTATE_F8_E4M3:
        return reaches(data, size, 8, 0x7f);
    case OPTSTATE_F8_E4M3FNUZ:
    case OPTSTATE_F8_E5M2FNUZ:
        return memchr(data, 0x80, size) != NULL;
    case OPTSTATE_F8_E8M0:
        return memchr(data, 0xff, size) != NULL;
    default:
        return false;
    }
}

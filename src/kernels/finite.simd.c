#include "kernels/finite.h"

#include "kernels/simd.h"

#define UNROLLED 4

typedef uint64_t words __attribute__((vector_size(sizeof(vu))));

OST_INLINE words sums_at(const char *data, size_t size, uint64_t mask, uint64_t addend) {
    words loaded = {0};
    memcpy(&loaded, data, size);
    return (loaded & mask) + addend;
}

static uint64_t or_of_sums(const void *data, size_t size, uint64_t mask, uint64_t addend) {
    const char *bytes = data;
    words found = {0};
    size_t at = 0;
    for (; at + UNROLLED * sizeof found <= size; at += UNROLLED * sizeof found) {
        words sums = {0};
#pragma GCC unroll 4
        for (size_t i = 0; i < UNROLLED; i++) {
            sums |= sums_at(bytes + at + i * sizeof found, sizeof found, mask, addend);
        }
        found |= sums;
    }
    for (; at < size; at += sizeof found) {
        found |= sums_at(bytes + at, size - at < sizeof found ? size - at : sizeof found, mask, addend);
    }
    uint64_t result = 0;
    for (size_t lane = 0; lane < OST_LANES / 2; lane++) {
        result |= found[lane];
    }
    return result;
}

const ost_finite_kernels OST_ISA_NAME(ost_finites) = {or_of_sums};

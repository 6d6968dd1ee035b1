/* Arithmetic on sizes that come from files. The checked functions return false on overflow. */
#ifndef OST_BASE_CHECKED_H
#define OST_BASE_CHECKED_H

#include <stdbool.h>
#include <stdint.h>

#define OST_KIB ((uint64_t)1 << 10)
#define OST_MIB ((uint64_t)1 << 20)
#define OST_GIB ((uint64_t)1 << 30)

#define OST_MIN(a, b) ((a) < (b) ? (a) : (b))
#define OST_MAX(a, b) ((a) > (b) ? (a) : (b))
#define OST_DIV_UP(a, b) ((a) / (b) + ((a) % (b) != 0))
#define OST_ROUND_UP(a, b) (OST_DIV_UP(a, b) * (b))

/* Any integer types; the result must fit `*out`. */
#define OST_CHECKED_ADD(a, b, out) (!__builtin_add_overflow(a, b, out))
#define OST_CHECKED_MUL(a, b, out) (!__builtin_mul_overflow(a, b, out))

/* Whether [offset, offset + size) lies within [0, total). */
static inline bool ost_range_fits(uint64_t offset, uint64_t size, uint64_t total) {
    return offset <= total && size <= total - offset;
}

#endif

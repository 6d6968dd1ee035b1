/* The compiler vectorises these loops, given a constant length and constant options. */
#include "kernels/planes.h"

#include "kernels/simd.h"

#define RUN_ELEMS 64

typedef uint16_t unaligned_u16 __attribute__((aligned(1), may_alias));
typedef uint32_t unaligned_u32 __attribute__((aligned(1), may_alias));

OST_INLINE void split_run(const char *restrict data, size_t count, size_t elem_bytes, bool rotates,
                          uint8_t *restrict top, uint8_t *restrict second, unaligned_u16 *restrict low) {
    for (size_t i = 0; i < count; i++) {
        uint16_t high =
            elem_bytes == 2 ? ((const unaligned_u16 *)data)[i] : (uint16_t)(((const unaligned_u32 *)data)[i] >> 16);
        high = rotates ? (uint16_t)((uint16_t)(high << 1) | (uint16_t)(high >> 15)) : high;
        top[i] = (uint8_t)(high >> 8);
        second[i] = (uint8_t)high;
        if (elem_bytes == 4) {
            low[i] = (uint16_t)((const unaligned_u32 *)data)[i];
        }
    }
}

OST_INLINE void join_run(char *restrict data, size_t count, size_t elem_bytes, bool rotates,
                         const uint8_t *restrict top, const uint8_t *restrict second,
                         const unaligned_u16 *restrict low) {
    for (size_t i = 0; i < count; i++) {
        uint16_t high = (uint16_t)(top[i] << 8 | second[i]);
        high = rotates ? (uint16_t)((uint16_t)(high >> 1) | (uint16_t)(high << 15)) : high;
        if (elem_bytes == 2) {
            ((unaligned_u16 *)data)[i] = high;
        } else {
            ((unaligned_u32 *)data)[i] = (uint32_t)high << 16 | low[i];
        }
    }
}

OST_INLINE void move_run(char *data, ost_plane_shape shape, uint8_t *top, uint8_t *rest, bool splits, size_t at,
                         size_t count) {
    unaligned_u16 *low = shape.elem_bytes == 4 ? (unaligned_u16 *)(rest + shape.elems) + at : NULL;
    if (splits) {
        split_run(data + at * shape.elem_bytes, count, shape.elem_bytes, shape.rotates, top + at, rest + at, low);
    } else {
        join_run(data + at * shape.elem_bytes, count, shape.elem_bytes, shape.rotates, top + at, rest + at, low);
    }
}

OST_INLINE void move_all(char *data, ost_plane_shape shape, uint8_t *top, uint8_t *rest, bool splits) {
    size_t at = 0;
    for (; at + RUN_ELEMS <= shape.elems; at += RUN_ELEMS) {
        move_run(data, shape, top, rest, splits, at, RUN_ELEMS);
    }
    move_run(data, shape, top, rest, splits, at, shape.elems - at);
}

OST_INLINE void move(char *data, ost_plane_shape shape, uint8_t *top, uint8_t *rest, bool splits) {
    if (shape.elem_bytes == 2 && shape.rotates) {
        move_all(data, (ost_plane_shape){shape.elems, 2, true}, top, rest, splits);
    } else if (shape.elem_bytes == 2) {
        move_all(data, (ost_plane_shape){shape.elems, 2, false}, top, rest, splits);
    } else if (shape.rotates) {
        move_all(data, (ost_plane_shape){shape.elems, 4, true}, top, rest, splits);
    } else {
        move_all(data, (ost_plane_shape){shape.elems, 4, false}, top, rest, splits);
    }
}

static void split(const void *data, ost_plane_shape shape, uint8_t *top, uint8_t *rest) {
    move((char *)data, shape, top, rest, true);
}

static void join(void *data, ost_plane_shape shape, const uint8_t *top, const uint8_t *rest) {
    move(data, shape, (uint8_t *)top, (uint8_t *)rest, false);
}

const ost_plane_kernels OST_ISA_NAME(ost_planes) = {split, join};

/* Parting floats of 2 or 4 bytes into their top bytes, which compress, and the rest, which is noise. */
#ifndef OST_KERNELS_PLANES_H
#define OST_KERNELS_PLANES_H

#include "kernels/isa.h"

typedef struct ost_plane_shape {
    size_t elems;
    size_t elem_bytes;
    bool rotates; /* the top 16 bits left by one, so that 8 bits of exponent fill the top byte */
} ost_plane_shape;

/* `rest` has each element's second byte from the top, and then, of 4-byte elements, each one's lower half. */
typedef struct ost_plane_kernels {
    void (*split)(const void *data, ost_plane_shape shape, uint8_t *top, uint8_t *rest);
    void (*join)(void *data, ost_plane_shape shape, const uint8_t *top, const uint8_t *rest);
} ost_plane_kernels;

OST_ISA_DECLARE(ost_plane_kernels, ost_planes);

#endif

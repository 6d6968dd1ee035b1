/* The same XXH3 as ost_hash, on the vectors that the CPU has. */
#ifndef OST_KERNELS_DIGEST_H
#define OST_KERNELS_DIGEST_H

#include "kernels/isa.h"

typedef struct ost_digest_kernels {
    uint64_t (*digest)(const void *data, size_t size, uint64_t seed);
} ost_digest_kernels;

OST_ISA_DECLARE(ost_digest_kernels, ost_digests);

#endif

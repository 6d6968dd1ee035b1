/* xxHash's header picks its vector code from the compiler's flags. The shared library's own run-time choice is missing
 * from some builds, such as the one that a conda environment puts first on the library path. */
#include "kernels/digest.h"

#define XXH_PREFETCH_DIST 2048 /* its own is too short for bytes that come from memory */
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "kernels/simd.h"

static uint64_t digest(const void *data, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(data, size, seed);
}

const ost_digest_kernels OST_ISA_NAME(ost_digests) = {digest};

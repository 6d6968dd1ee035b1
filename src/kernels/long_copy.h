/* Copies that are far larger than the caches. */
#ifndef OST_KERNELS_LONG_COPY_H
#define OST_KERNELS_LONG_COPY_H

#include <stddef.h>

/* memcpy for one part of such a copy. Where the CPU allows, it does not read the destination into the cache first,
 * which saves a third of the memory traffic. libc does that too, but only where a single call is large. */
void ost_long_copy(void *to, const void *from, size_t size);

#endif

/* XXH3, 64 bits. */
#ifndef OST_BASE_HASH_H
#define OST_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

uint64_t ost_hash(const void *data, size_t size, uint64_t seed);

#endif

/* XXH3, 64 bits. */
#ifndef OST_BASE_HASH_H
#define OST_BASE_HASH_H

#include "base/error.h"

uint64_t ost_hash(const void *data, size_t size, uint64_t seed);

typedef optstate_status (*ost_hash_read_fn)(const void *context, uint64_t offset, void *data, size_t size,
                                            optstate_error *error);
/* ost_hash, with the seed 0, of bytes that are read a part at a time. */
OST_FALLIBLE ost_hash_parts(ost_hash_read_fn read, const void *context, uint64_t size, uint64_t *hash,
                            optstate_error *error);

#endif

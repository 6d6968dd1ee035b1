/* What the way a tensor is stored means for reading it. */
#ifndef OST_STATE_STORAGE_H
#define OST_STATE_STORAGE_H

#include "state/tensor.h"

/* Whether it should be read front to back by one thread, because a source of it is forward-only. */
bool ost_tensor_is_forward_only(const ost_tensor *tensor);
/* Whether it is stored in another order than row-major, so that large reads of it cost much less. */
bool ost_tensor_is_turned(const ost_tensor *tensor);
/* Whether a part of it is read from something other than memory. */
bool ost_tensor_needs_io(const ost_tensor *tensor);
/* Whether a part of it is read from a stream that may change. */
bool ost_tensor_is_unstable(const ost_tensor *tensor);
/* Its row-major bytes, if they lie in memory as they are; otherwise NULL. */
const void *ost_tensor_memory(const ost_tensor *tensor);
/* A hash of where its bytes are. Tensors that share it hold the same elements. */
OST_FALLIBLE ost_tensor_fingerprint(const ost_tensor *tensor, uint64_t *fingerprint, optstate_error *error);

#endif

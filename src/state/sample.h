/* A quick look at tensor data, for a reader that must test a claim of its files. */
#ifndef OST_STATE_SAMPLE_H
#define OST_STATE_SAMPLE_H

#include "state/tensor.h"

/* Whether two tensors agree in dtype, in shape, and in 1 KiB each at their start, middle and end. It seals both. */
OST_FALLIBLE ost_tensors_look_alike(ost_arena *arena, ost_tensor *a, ost_tensor *b, bool *alike, optstate_error *error);

#endif

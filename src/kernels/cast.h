/* Conversion between element types, bit-equal to PyTorch's Tensor.to(): floats round to nearest even. */
#ifndef OST_KERNELS_CAST_H
#define OST_KERNELS_CAST_H

#include "optstate/base.h"

bool ost_cast_supported(optstate_dtype to, optstate_dtype from);
/* The arrays do not overlap and need no alignment. Equal dtypes copy. */
void ost_cast(void *to, optstate_dtype to_dtype, const void *from, optstate_dtype from_dtype, size_t elems);

/* Whether `to` has a smaller range. bf16 counts as having that of fp32. */
bool ost_cast_can_overflow(optstate_dtype to, optstate_dtype from);
/* The first finite element that is too large for `to_dtype`, or 0. The cast must be one that can overflow. */
double ost_cast_find_overflow(optstate_dtype to_dtype, const void *from, optstate_dtype from_dtype, size_t elems);

#endif

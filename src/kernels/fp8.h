/* One value at a time between fp32 and the 8-bit floats, with PyTorch's rounding and overflow. */
#ifndef OST_KERNELS_FP8_H
#define OST_KERNELS_FP8_H

#include "optstate/base.h"

bool ost_dtype_is_fp8(optstate_dtype dtype);
float ost_fp8_to_f32(uint8_t code, optstate_dtype dtype);
uint8_t ost_f32_to_fp8(float value, optstate_dtype dtype);

#endif

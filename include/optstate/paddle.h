/* PaddlePaddle's Adam stores no step count, only beta1 and beta2 to the power of the count plus one. Its checkpoints
 * show them as optimizer/state/<name>/beta1_pow_acc and beta2_pow_acc. */
#ifndef OPTSTATE_PADDLE_H
#define OPTSTATE_PADDLE_H

#include "optstate/base.h"

/* Recovers the count. Powers that these betas do not lead to are OPTSTATE_BAD_ARGUMENT. Once both powers have
 * underflowed, which takes about 87,000 steps for a beta of 0.999, the count is lost: OPTSTATE_UNSUPPORTED. */
OPTSTATE_FALLIBLE optstate_paddle_step(double beta1, double beta2, double beta1_power, double beta2_power,
                                       int64_t *step, optstate_error *error);

#endif

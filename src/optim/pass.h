/* One pass of the kernels over parameters whose state is in RAM, spread over threads. */
#ifndef OST_OPTIM_PASS_H
#define OST_OPTIM_PASS_H

#include <stdatomic.h>

#include "base/error.h"
#include "optstate/optim.h"

typedef enum ost_pass_kind {
    OST_PASS_MEASURE,
    OST_PASS_UPDATE,
    OST_PASS_SYNC_MASTERS,
    OST_PASS_RESET_MASTERS,
} ost_pass_kind;

typedef struct ost_pass {
    ost_pass_kind kind;
    const optstate_optim_batch *batch; /* for its settings */
    double grad_factor;                /* an update multiplies the gradients by it */
    double sum_squares;                /* a measurement adds to it */
    atomic_bool wrote;                 /* set when state is changed */
} ost_pass;

static inline optstate_dtype ost_dtype_or_f32(optstate_dtype dtype) {
    return dtype == OPTSTATE_DTYPE_NONE ? OPTSTATE_F32 : dtype;
}

/* NULL without an array or a dtype. */
static inline void *ost_optim_element(const void *array, optstate_dtype dtype, int64_t index) {
    return array && dtype ? (char *)array + index * (dtype == OPTSTATE_F32 ? 4 : 2) : NULL;
}

/* The dtype of a role that the pass touches, or OPTSTATE_DTYPE_NONE. */
optstate_dtype ost_pass_role_dtype(const ost_pass *pass, const optstate_optim_param *param, int role);
/* Leaves the step counts alone. It fails only before it has changed anything. */
OST_FALLIBLE ost_pass_run(ost_pass *pass, const optstate_optim_param *params, size_t count, optstate_error *error);

#endif

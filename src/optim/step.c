/* The public calls on a batch: they check it, and run passes over it where its state lives. */
#include <math.h>

#include "base/checked.h"
#include "kernels/cast_floats.h"
#include "optim/rules.h"
#include "optim/store.h"

#define CLIP_EPS 1e-6 /* as in torch.nn.utils.clip_grad_norm_ */

static bool box_holds_range(const optstate_optim_param *param) {
    const optstate_optim_box *box = param->box;
    int64_t local = box ? 1 : INT64_MAX, whole = 1;
    if (box && (box->ndim < 0 || box->ndim > OPTSTATE_MAX_DIMS)) {
        return false;
    }
    for (int axis = 0; box && axis < box->ndim; axis++) {
        if (box->shape[axis] < 0 || !ost_range_fits(box->offset[axis], box->extent[axis], box->shape[axis]) ||
            !OST_CHECKED_MUL(whole, box->shape[axis], &whole)) {
            return false;
        }
        local *= box->extent[axis];
    }
    return ost_range_fits(param->begin, param->elems, local);
}

/* What is wrong with a parameter, or NULL. */
static const char *fault_of(const ost_pass *pass, const optstate_optim_param *param) {
    const optstate_dtype state_dtype = ost_dtype_or_f32(param->state_dtype);
    if (!ost_dtype_has_vectors(ost_dtype_or_f32(param->weight_dtype)) ||
        !ost_dtype_has_vectors(ost_dtype_or_f32(param->grad_dtype))) {
        return "weights and gradients must be fp32, bf16 or fp16";
    }
    if (state_dtype != OPTSTATE_F32 && state_dtype != OPTSTATE_BF16) {
        return "state must be fp32 or bf16";
    }
    if (!box_holds_range(param)) {
        return "its range does not lie in its box, or its box in its shape";
    }
    if (pass->kind != OST_PASS_MEASURE && (size_t)param->group >= pass->batch->group_count) {
        return "the batch has no such group";
    }
    if (pass->kind == OST_PASS_UPDATE && !(param->step && *param->step >= 0 && *param->step < 0x1p63)) {
        return "its step count is missing, negative or not finite";
    }
    if (param->elems == 0) {
        return NULL;
    }
    if (!param->grad && (pass->kind == OST_PASS_MEASURE || pass->kind == OST_PASS_UPDATE)) {
        return "it has no gradient";
    }
    if (!param->weight && pass->kind != OST_PASS_MEASURE) {
        return "it has no weight";
    }
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        const optstate_dtype dtype = ost_pass_role_dtype(pass, param, role);
        if (dtype && pass->batch->store && !ost_store_holds(pass->batch->store, param, role, dtype)) {
            return "the store has no array of the role, dtype and size that it needs, or stored_begin cuts a block";
        }
        if (dtype && !pass->batch->store && !param->state[role]) {
            return "an array of state that its group needs is missing";
        }
    }
    return NULL;
}

static optstate_status check_batch(const ost_pass *pass, optstate_error *error) {
    const optstate_optim_batch *batch = pass->batch;
    OST_TRY(ost_isa_check(error));
    if (!isfinite(batch->grad_scale) || batch->grad_scale < 0 || !(batch->max_grad_norm >= 0)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the gradient scale is %g and max_grad_norm is %g; both must be positive numbers",
                        batch->grad_scale, batch->max_grad_norm);
    }
    for (size_t i = 0; pass->kind == OST_PASS_UPDATE && i < batch->group_count; i++) {
        OST_TRY(ost_optim_check_group(&batch->groups[i], i, error));
    }
    for (size_t i = 0; i < batch->param_count; i++) {
        const char *fault = fault_of(pass, &batch->params[i]);
        if (fault) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "parameter %zu: %s", i, fault);
        }
    }
    return batch->store ? ost_store_check(batch->store, error) : OPTSTATE_OK;
}

static optstate_status run_where_state_lives(ost_pass *pass, optstate_error *error) {
    const optstate_optim_batch *batch = pass->batch;
    return batch->store ? ost_store_run(batch->store, pass, error)
                        : ost_pass_run(pass, batch->params, batch->param_count, error);
}

optstate_status optstate_optim_measure(const optstate_optim_batch *batch, double *sum_squares, optstate_error *error) {
    ost_pass pass = {.kind = OST_PASS_MEASURE, .batch = batch, .sum_squares = *sum_squares};
    OST_TRY(check_batch(&pass, error));
    OST_TRY(ost_pass_run(&pass, batch->params, batch->param_count, error));
    *sum_squares = pass.sum_squares;
    return OPTSTATE_OK;
}

static double grad_factor(const optstate_optim_batch *batch, double norm) {
    const double clip = batch->max_grad_norm > 0 ? fmin(batch->max_grad_norm / (norm + CLIP_EPS), 1) : 1;
    return batch->grad_scale > 0 ? clip / batch->grad_scale : clip;
}

optstate_status optstate_optim_step(const optstate_optim_batch *batch, optstate_optim_outcome *outcome,
                                    optstate_error *error) {
    ost_pass pass = {.kind = OST_PASS_UPDATE, .batch = batch};
    OST_TRY(check_batch(&pass, error));
    double sum_squares = batch->sum_squares ? *batch->sum_squares : 0;
    if (!batch->sum_squares && (batch->grad_scale > 0 || batch->max_grad_norm > 0)) {
        OST_TRY(optstate_optim_measure(batch, &sum_squares, error));
    }
    const double norm = sqrt(sum_squares);
    if (outcome) {
        *outcome = (optstate_optim_outcome){.grad_norm = norm, .skipped = !isfinite(norm)};
    }
    if (!isfinite(norm)) {
        return OPTSTATE_OK;
    }
    pass.grad_factor = grad_factor(batch, norm);
    OST_TRY(run_where_state_lives(&pass, error));
    for (size_t i = 0; i < batch->param_count; i++) {
        *batch->params[i].step += batch->params[i].partial ? 0 : 1;
    }
    return OPTSTATE_OK;
}

optstate_status optstate_optim_sync_masters(const optstate_optim_batch *batch, bool reset, optstate_error *error) {
    ost_pass pass = {.kind = reset ? OST_PASS_RESET_MASTERS : OST_PASS_SYNC_MASTERS, .batch = batch};
    OST_TRY(check_batch(&pass, error));
    return run_where_state_lives(&pass, error);
}

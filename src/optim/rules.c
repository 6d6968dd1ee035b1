#include "optim/rules.h"

#include <math.h>

#include "optim/pass.h"

static bool is_adam(const optstate_optim_group *group) {
    return group->algorithm == OPTSTATE_OPTIM_ADAMW || group->algorithm == OPTSTATE_OPTIM_ADAM;
}

optstate_dtype optstate_optim_role_dtype(const optstate_optim_group *group, optstate_optim_role role,
                                         optstate_dtype weight_dtype, optstate_dtype state_dtype) {
    bool used = false;
    switch (role) {
    case OPTSTATE_OPTIM_MASTER:
        return ost_dtype_or_f32(weight_dtype) == OPTSTATE_F32 ? OPTSTATE_DTYPE_NONE : OPTSTATE_F32;
    case OPTSTATE_OPTIM_FIRST:
        used =
            group->algorithm == OPTSTATE_OPTIM_SGD ? group->momentum != 0 : group->algorithm != OPTSTATE_OPTIM_ADAGRAD;
        break;
    case OPTSTATE_OPTIM_SECOND:
        used = is_adam(group) || group->algorithm == OPTSTATE_OPTIM_ADAGRAD;
        break;
    case OPTSTATE_OPTIM_SECOND_MAX:
        used = is_adam(group) && group->amsgrad;
        break;
    }
    return used ? ost_dtype_or_f32(state_dtype) : OPTSTATE_DTYPE_NONE;
}

optstate_status ost_optim_check_group(const optstate_optim_group *group, size_t index, optstate_error *error) {
    /* A schedule may round its way to just below zero, so any finite learning rate passes. */
    const struct {
        const char *name;
        double value, least, below;
    } settings[] = {
        {"lr", group->lr, -INFINITY, INFINITY},
        {"weight_decay", group->weight_decay, 0, INFINITY},
        {"beta1", group->beta1, 0, 1},
        {"beta2", group->beta2, 0, 1},
        {"eps", group->eps, 0, INFINITY},
        {"momentum", group->momentum, 0, INFINITY},
        {"dampening", group->dampening, -INFINITY, INFINITY},
        {"lr_decay", group->lr_decay, 0, INFINITY},
    };
    if ((unsigned)group->algorithm > OPTSTATE_OPTIM_LION) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "group %zu: %d is no algorithm", index, (int)group->algorithm);
    }
    for (size_t i = 0; i < OST_COUNT_OF(settings); i++) {
        const double value = settings[i].value;
        if (!isfinite(value) || value < settings[i].least || value >= settings[i].below) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "group %zu: %s is %g; it must be finite and in [%g, %g)",
                            index, settings[i].name, value, settings[i].least, settings[i].below);
        }
    }
    return OPTSTATE_OK;
}

static void set_adam(ost_update_factors *factors, const optstate_optim_group *group, double step) {
    factors->rule = OST_RULE_ADAM;
    factors->first_keep = (float)group->beta1;
    factors->first_take = (float)(1 - group->beta1);
    factors->second_keep = (float)group->beta2;
    factors->second_take = (float)(1 - group->beta2);
    if (!group->no_bias_correction) {
        factors->step_size = (float)(group->lr / (1 - pow(group->beta1, step)));
        factors->root_factor = (float)(1 / sqrt(1 - pow(group->beta2, step)));
    }
}

/* PyTorch's buffer starts as the first gradient, undamped. */
static void set_sgd(ost_update_factors *factors, const optstate_optim_group *group, double step) {
    factors->rule = OST_RULE_SGD;
    factors->first_keep = (float)group->momentum;
    factors->first_take = step == 1 ? 1 : (float)(1 - group->dampening);
    factors->lookahead = group->nesterov ? (float)group->momentum : 0;
}

static void set_adagrad(ost_update_factors *factors, const optstate_optim_group *group, double step) {
    factors->rule = OST_RULE_ADAGRAD;
    factors->second_keep = 1;
    factors->second_take = 1;
    factors->step_size = (float)(group->lr / (1 + (step - 1) * group->lr_decay));
}

static void set_lion(ost_update_factors *factors, const optstate_optim_group *group) {
    factors->rule = OST_RULE_LION;
    factors->first_keep = (float)group->beta2;
    factors->first_take = (float)(1 - group->beta2);
    factors->second_keep = (float)group->beta1;
    factors->second_take = (float)(1 - group->beta1);
}

ost_update_factors ost_optim_factors(const optstate_optim_group *group, double step, double grad_factor) {
    const bool decoupled = group->algorithm == OPTSTATE_OPTIM_ADAMW || group->algorithm == OPTSTATE_OPTIM_LION;
    ost_update_factors factors = {
        .grad_factor = (float)(group->maximize ? -grad_factor : grad_factor),
        .l2 = decoupled ? 0 : (float)group->weight_decay,
        .shrink = decoupled ? (float)(1 - group->lr * group->weight_decay) : 1,
        .step_size = (float)group->lr,
        .root_factor = 1,
        .eps = (float)group->eps,
    };
    if (is_adam(group)) {
        set_adam(&factors, group, step);
    } else if (group->algorithm == OPTSTATE_OPTIM_SGD) {
        set_sgd(&factors, group, step);
    } else if (group->algorithm == OPTSTATE_OPTIM_ADAGRAD) {
        set_adagrad(&factors, group, step);
    } else {
        set_lion(&factors, group);
    }
    return factors;
}

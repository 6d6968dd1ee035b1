/* One row for each kind of optimizer. Where the evidence fits several alike, the first counts. */
#include <string.h>

#include "base/error.h"
#include "optstate/training.h"

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define NO_WORDS ((const char *const[]){NULL})
#define STATES(...) ((const optstate_kind_state[]){__VA_ARGS__, {0}})
#define SQUARES(state) \
    { .name = (state), .never_negative = true }
#define MAYBE(state, how) \
    { .name = (state), .shape = (how), .optional = true }

/* Paddle keeps the betas' powers in place of a count. */
#define ADAM_STATES                                                                     \
    STATES({"exp_avg"}, SQUARES("exp_avg_sq"),                                          \
           {.name = "max_exp_avg_sq", .enabled_by = "amsgrad", .never_negative = true}, \
           MAYBE("beta1_pow_acc", OPTSTATE_SCALAR), MAYBE("beta2_pow_acc", OPTSTATE_SCALAR))
#define ADAM_ROW(kind, class)                                                                                     \
    {                                                                                                             \
        kind, class, ADAM_STATES, WORDS("betas", "eps"), WORDS("bias_correction", "correct_bias", "adam_w_mode"), \
            WORDS("lr", "betas", "eps", "weight_decay"),                                                          \
            WORDS("amsgrad", "capturable", "fused", "decoupled_weight_decay"), true                               \
    }

static const optstate_optimizer_kind kinds[] = {
    ADAM_ROW("adamw", "AdamW"),
    ADAM_ROW("adam", "Adam"),
    {"sgd", "SGD", STATES({.name = "momentum_buffer", .enabled_by = "momentum"}), WORDS("nesterov"), NO_WORDS,
     WORDS("lr", "momentum", "weight_decay", "nesterov"), WORDS("dampening", "fused"), false},
    {"adagrad", "Adagrad", STATES(SQUARES("sum")), WORDS("eps"), NO_WORDS, WORDS("lr", "eps", "weight_decay"),
     WORDS("lr_decay", "initial_accumulator_value", "fused"), true},
    {"lion", NULL, STATES({"exp_avg"}), WORDS("betas"), WORDS("lr", "weight_decay"), NO_WORDS, NO_WORDS, false},
    {"radam", "RAdam", STATES({"exp_avg"}, SQUARES("exp_avg_sq")), WORDS("betas", "eps", "decoupled_weight_decay"),
     NO_WORDS, WORDS("lr", "betas", "eps", "weight_decay"), WORDS("capturable", "decoupled_weight_decay"), true},
    {"nadam", "NAdam", STATES({"exp_avg"}, SQUARES("exp_avg_sq"), {"mu_product", OPTSTATE_SCALAR}),
     WORDS("momentum_decay"), NO_WORDS, WORDS("lr", "betas", "eps", "weight_decay", "momentum_decay"),
     WORDS("capturable", "decoupled_weight_decay"), true},
    {"adamax", "Adamax", STATES({"exp_avg"}, SQUARES("exp_inf")), WORDS("betas", "eps"), NO_WORDS,
     WORDS("lr", "betas", "eps", "weight_decay"), WORDS("capturable"), true},
    {"lamb", NULL, STATES({"exp_avg"}, SQUARES("exp_avg_sq")), WORDS("max_coeff"),
     WORDS("lr", "betas", "eps", "weight_decay", "bias_correction", "max_grad_norm", "min_coeff"), NO_WORDS, NO_WORDS,
     true},
    {"rmsprop", "RMSprop",
     STATES(SQUARES("square_avg"), {.name = "momentum_buffer", .enabled_by = "momentum"},
            {.name = "grad_avg", .enabled_by = "centered"}),
     WORDS("alpha", "centered"), NO_WORDS, WORDS("lr", "momentum", "alpha", "eps", "centered", "weight_decay"),
     WORDS("capturable"), true},
    {"adadelta", "Adadelta", STATES(SQUARES("square_avg"), SQUARES("acc_delta")), WORDS("rho"), NO_WORDS,
     WORDS("lr", "rho", "eps", "weight_decay"), WORDS("capturable"), true},
    {"asgd", "ASGD", STATES({.name = "ax", .may_stay_zero = true}, {"eta", OPTSTATE_SCALAR}, {"mu", OPTSTATE_SCALAR}),
     WORDS("lambd", "t0"), WORDS("lr", "alpha", "weight_decay"), NO_WORDS, NO_WORDS, true},
    {"rprop", "Rprop", STATES({.name = "prev", .may_stay_zero = true}, SQUARES("step_size")), WORDS("etas"),
     WORDS("lr", "step_sizes"), NO_WORDS, NO_WORDS, true},
    {"muon", "Muon", STATES({"momentum_buffer"}), WORDS("ns_steps"),
     WORDS("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "adjust_lr_fn"), NO_WORDS, NO_WORDS,
     false},
    {"adafactor", "Adafactor",
     STATES({"row_var", OPTSTATE_FACTORED, true, .never_negative = true},
            {"col_var", OPTSTATE_FACTORED, true, .never_negative = true},
            {"variance", OPTSTATE_LIKE_WEIGHT, true, .never_negative = true}),
     WORDS("beta2_decay"), WORDS("lr", "eps", "d", "weight_decay"), NO_WORDS, NO_WORDS, true},
    /* That of transformers and fairseq. */
    {"fairseq_adafactor", NULL,
     STATES({"exp_avg_sq_row", OPTSTATE_FACTORED, true, .never_negative = true},
            {"exp_avg_sq_col", OPTSTATE_FACTORED, true, .never_negative = true},
            {"exp_avg_sq", OPTSTATE_LIKE_WEIGHT, true, .never_negative = true}, {"RMS", OPTSTATE_SCALAR},
            MAYBE("exp_avg", OPTSTATE_LIKE_WEIGHT)),
     WORDS("scale_parameter", "relative_step"),
     WORDS("lr", "eps", "clip_threshold", "decay_rate", "beta1", "weight_decay", "warmup_init"), NO_WORDS, NO_WORDS,
     true},
};

const optstate_optimizer_kind *optstate_optimizer_kind_at(size_t index) {
    return index < OST_COUNT_OF(kinds) ? &kinds[index] : NULL;
}

const optstate_optimizer_kind *optstate_optimizer_kind_named(const char *name) {
    for (size_t i = 0; name && i < OST_COUNT_OF(kinds); i++) {
        if (strcmp(kinds[i].name, name) == 0) {
            return &kinds[i];
        }
    }
    return NULL;
}

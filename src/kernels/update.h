/* The dense optimizers' arithmetic over one run of elements. */
#ifndef OST_KERNELS_UPDATE_H
#define OST_KERNELS_UPDATE_H

#include "kernels/isa.h"

typedef enum ost_update_rule {
    OST_RULE_ADAM,
    OST_RULE_SGD,
    OST_RULE_ADAGRAD,
    OST_RULE_LION,
} ost_update_rule;

/* A step's constants. A moment becomes keep * moment + take * (the gradient, or its square). */
typedef struct ost_update_factors {
    ost_update_rule rule;
    float grad_factor; /* unscales, clips and, to maximize, negates */
    float l2;          /* weight decay that is added to the gradient */
    float shrink;      /* decoupled weight decay, as a factor on the weight */
    float step_size;
    float first_keep, first_take;
    float second_keep, second_take; /* Lion: of the blend whose sign is the direction */
    float root_factor;              /* Adam's second bias correction */
    float eps;
    float lookahead; /* Nesterov's momentum, or 0 */
} ost_update_factors;

/* Arrays that the rule does not use are NULL. An fp32 weight has no master. */
typedef struct ost_update_run {
    size_t elems;
    void *weight;
    const void *grad;
    float *master;
    void *first;
    void *second;
    void *second_max;
    optstate_dtype weight_dtype, grad_dtype, state_dtype;
    uint32_t noise_counter; /* bf16 state: element i is rounded by a hash of noise_counter + i and noise_key */
    uint32_t noise_key;
} ost_update_run;

typedef struct ost_update_kernels {
    void (*update)(const ost_update_factors *factors, const ost_update_run *run);
    /* Replaces the masters whose rounding is not their weight, and returns whether there were any. */
    bool (*sync_master)(const ost_update_run *run);
    /* In fp64, where no finite gradient overflows and the order of the sum hardly matters. */
    double (*sum_squares)(const void *grad, optstate_dtype dtype, size_t elems);
} ost_update_kernels;

OST_ISA_DECLARE(ost_update_kernels, ost_updates);

#endif

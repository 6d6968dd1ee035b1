#include "support/kernel_checks.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "kernels/cast.h"
#include "kernels/digest.h"
#include "optstate/optim.h"

#define MAX_ELEMS 70 /* past two of the widest unrolled blocks */
#define GUARD 0xa5

static const optstate_dtype float_dtypes[] = {OPTSTATE_F32, OPTSTATE_BF16, OPTSTATE_F16};
static char message[256];

#define FAULT(...) (snprintf(message, sizeof message, __VA_ARGS__), message)

static uint32_t next_random(uint64_t *seed) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*seed >> 32);
}

static size_t bytes_of(optstate_dtype dtype) {
    return dtype == OPTSTATE_F32 ? 4 : 2;
}

static int mantissa_bits(optstate_dtype dtype) {
    return dtype == OPTSTATE_F32 ? 23 : dtype == OPTSTATE_BF16 ? 7 : 10;
}

static int bias_of(optstate_dtype dtype) {
    return dtype == OPTSTATE_F16 ? 15 : 127;
}

/* By the definition of the format, with none of the library's code. */
static double value_at(const void *array, optstate_dtype dtype, size_t index) {
    uint32_t bits = 0;
    memcpy(&bits, (const char *)array + index * bytes_of(dtype), bytes_of(dtype));
    const int places = mantissa_bits(dtype), bias = bias_of(dtype);
    const int exponent = (int)(bits >> places) & (2 * bias + 1);
    const uint32_t mantissa = bits & ((1u << places) - 1);
    const double magnitude = exponent == 2 * bias + 1 ? (mantissa ? NAN : INFINITY)
                             : exponent == 0          ? ldexp(mantissa, 1 - bias - places)
                                                      : ldexp(mantissa + (1u << places), exponent - bias - places);
    return bits >> (8 * bytes_of(dtype) - 1) ? -magnitude : magnitude;
}

static double last_place(double value, optstate_dtype dtype) {
    return ldexp(1, (int)fmin(fmax(logb(value), 1 - bias_of(dtype)), 128) - mantissa_bits(dtype));
}

static double nearest(double value, optstate_dtype dtype) {
    if (!isfinite(value)) {
        return value;
    }
    const double rounded = nearbyint(value / last_place(value, dtype)) * last_place(value, dtype);
    return fabs(rounded) >= ldexp(2, bias_of(dtype)) ? copysign(INFINITY, value) : rounded;
}

static bool identical(double a, double b) {
    return (isnan(a) && isnan(b)) || (a == b && !signbit(a) == !signbit(b));
}

static void fold(uint64_t *digest, double value) {
    uint64_t bits = 0;
    if (!isnan(value)) {
        memcpy(&bits, &value, sizeof bits);
    }
    *digest = (*digest ^ bits ^ bits >> 29) * 0x100000001b3 + 1;
}

/* Elements between guard bytes. */
typedef struct guarded {
    _Alignas(64) unsigned char bytes[4 * MAX_ELEMS + 192];
    unsigned char *data;
    optstate_dtype dtype;
    size_t elems;
} guarded;

static void guard(guarded *array, optstate_dtype dtype, size_t elems, size_t shift_bytes) {
    memset(array->bytes, GUARD, sizeof array->bytes);
    array->data = array->bytes + 64 + shift_bytes % 64;
    array->dtype = dtype;
    array->elems = dtype ? elems : 0;
}

static bool guards_intact(const guarded *array) {
    const unsigned char *end = array->data + array->elems * bytes_of(array->dtype);
    for (const unsigned char *byte = array->bytes; byte < array->bytes + sizeof array->bytes; byte++) {
        if ((byte < array->data || byte >= end) && *byte != GUARD) {
            return false;
        }
    }
    return true;
}

static double element_of(const guarded *array, size_t index) {
    return index < array->elems ? value_at(array->data, array->dtype, index) : 0;
}

/* Every 16-bit pattern; for fp32, every upper half over lower halves on and beside the ties of bf16 and fp16. */
static const char *check_cast(optstate_dtype to_dtype, optstate_dtype from_dtype, uint64_t *digest) {
    static const uint32_t lower_halves[] = {0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000};
    const size_t total = (size_t)65536 * (from_dtype == OPTSTATE_F32 ? OST_COUNT_OF(lower_halves) : 1);
    guarded from, to;
    for (size_t done = 0, turn = 0; done < total; done += from.elems, turn++) {
        guard(&from, from_dtype, turn % MAX_ELEMS, turn);
        guard(&to, to_dtype, from.elems, turn / 3);
        for (size_t i = 0; i < from.elems; i++) {
            const uint32_t upper = (done + i) & 0xffff, lower = lower_halves[(done + i) % total >> 16];
            const uint32_t bits = from_dtype == OPTSTATE_F32 ? upper << 16 | lower : upper;
            memcpy(from.data + i * bytes_of(from_dtype), &bits, bytes_of(from_dtype));
        }
        ost_cast(to.data, to_dtype, from.data, from_dtype, from.elems);
        for (size_t i = 0; i < from.elems; i++) {
            if (!identical(element_of(&to, i), nearest(element_of(&from, i), to_dtype))) {
                return FAULT("%a cast to dtype %d gave %a", element_of(&from, i), to_dtype, element_of(&to, i));
            }
            fold(digest, element_of(&to, i));
        }
        if (!guards_intact(&to)) {
            return FAULT("a cast of %zu elements to dtype %d wrote outside them", to.elems, to_dtype);
        }
    }
    return NULL;
}

const char *check_casts(uint64_t *digest) {
    const char *fault = NULL;
    for (size_t pair = 0; pair < 9 && !fault; pair++) {
        fault = pair / 3 == pair % 3 ? NULL : check_cast(float_dtypes[pair / 3], float_dtypes[pair % 3], digest);
    }
    return fault;
}

typedef struct element {
    double weight, first, second, second_max;
} element;

/* The formulas of the papers, in fp64. */
static element reference_step(const optstate_optim_group *group, double step, element x, double grad) {
    const bool decoupled = group->algorithm == OPTSTATE_OPTIM_ADAMW || group->algorithm == OPTSTATE_OPTIM_LION;
    grad = (group->maximize ? -grad : grad) + (decoupled ? 0 : group->weight_decay * x.weight);
    x.weight *= decoupled ? 1 - group->lr * group->weight_decay : 1;
    if (group->algorithm == OPTSTATE_OPTIM_SGD) {
        x.first = group->momentum * x.first + (group->momentum ? 1 - group->dampening : 1) * grad;
        x.weight -= group->lr * (group->nesterov ? grad + group->momentum * x.first : x.first);
    } else if (group->algorithm == OPTSTATE_OPTIM_ADAGRAD) {
        x.second += grad * grad;
        x.weight -= group->lr / (1 + (step - 1) * group->lr_decay) * grad / (sqrt(x.second) + group->eps);
    } else if (group->algorithm == OPTSTATE_OPTIM_LION) {
        const double blend = group->beta1 * x.first + (1 - group->beta1) * grad;
        x.weight -= group->lr * ((blend > 0) - (blend < 0));
        x.first = group->beta2 * x.first + (1 - group->beta2) * grad;
    } else {
        x.first = group->beta1 * x.first + (1 - group->beta1) * grad;
        x.second = group->beta2 * x.second + (1 - group->beta2) * grad * grad;
        x.second_max = fmax(x.second_max, x.second);
        const double first = x.first / (group->no_bias_correction ? 1 : 1 - pow(group->beta1, step));
        const double second = x.second_max / (group->no_bias_correction ? 1 : 1 - pow(group->beta2, step));
        const double plain = x.second / (group->no_bias_correction ? 1 : 1 - pow(group->beta2, step));
        x.weight -= group->lr * first / (sqrt(group->amsgrad ? second : plain) + group->eps);
    }
    return x;
}

static const optstate_optim_group groups[] = {
    {OPTSTATE_OPTIM_ADAMW, .lr = 0.01, 0.1, 0.9, 0.999, 1e-8},
    {OPTSTATE_OPTIM_ADAM, .lr = 0.01, 0.1, 0.8, 0.9, 1e-3, .amsgrad = true, .maximize = true},
    {OPTSTATE_OPTIM_ADAM, .lr = 0.01, 0, 0, 0.9, 1e-8, .no_bias_correction = true},
    {OPTSTATE_OPTIM_SGD, .lr = 0.01, 0.1},
    {OPTSTATE_OPTIM_SGD, .lr = 0.01, .momentum = 0.9, .dampening = 0.25},
    {OPTSTATE_OPTIM_SGD, .lr = 0.01, 0.1, .momentum = 0.9, .nesterov = true},
    {OPTSTATE_OPTIM_ADAGRAD, .lr = 0.01, 0.1, .eps = 1e-10, .lr_decay = 0.1},
    {OPTSTATE_OPTIM_LION, .lr = 0.01, 0.1, 0.9, 0.99},
};

typedef struct trial {
    const optstate_optim_group *group;
    bool wild; /* with NaN, infinities and subnormals, on which the sets need only agree */
    guarded weight, grad, state[OPTSTATE_OPTIM_ROLES];
    element before[MAX_ELEMS];
} trial;

static void fill(guarded *array, bool wild, bool positive, uint64_t *seed) {
    static const float extremes[] = {NAN, INFINITY, -INFINITY, 0, -0.0f, 1e-40f, -6e-8f, 3e38f, 65520, 1e-22f};
    for (size_t i = 0; i < array->elems; i++) {
        float value = (float)next_random(seed) * 0x1p-31f - (positive ? -0.01f : 1);
        if (wild && next_random(seed) % 4 == 0) {
            value = extremes[next_random(seed) % OST_COUNT_OF(extremes)];
        }
        ost_cast(array->data + i * bytes_of(array->dtype), array->dtype, &value, OPTSTATE_F32, 1);
    }
}

/* One weight in five is not its master's rounding, as after a change from outside. */
static void set_up(trial *test, optstate_optim_param *param, uint64_t *seed) {
    const size_t elems = (size_t)param->elems;
    guard(&test->weight, param->weight_dtype, elems, 4 * elems);
    guard(&test->grad, param->grad_dtype, elems, 12 * elems);
    fill(&test->weight, test->wild, false, seed);
    fill(&test->grad, test->wild, false, seed);
    param->weight = test->weight.data;
    param->grad = test->grad.data;
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        guarded *array = &test->state[role];
        guard(array, optstate_optim_role_dtype(test->group, role, param->weight_dtype, param->state_dtype), elems,
              4 * (size_t)role);
        fill(array, test->wild, role >= OPTSTATE_OPTIM_SECOND, seed);
        param->state[role] = array->data;
    }
    const guarded *master = &test->state[OPTSTATE_OPTIM_MASTER];
    for (size_t i = 0; i < elems; i++) {
        if (master->dtype && i % 5 != 0) {
            ost_cast(test->weight.data + 2 * i, param->weight_dtype, master->data + 4 * i, OPTSTATE_F32, 1);
        }
        const bool in_line =
            master->dtype && nearest(element_of(master, i), param->weight_dtype) == element_of(&test->weight, i);
        test->before[i] = (element){element_of(in_line ? master : &test->weight, i), element_of(&test->state[1], i),
                                    element_of(&test->state[2], i), element_of(&test->state[3], i)};
    }
}

static const char *check_element(const trial *test, size_t i, double grad_factor, uint64_t *digest) {
    const element x = reference_step(test->group, 4, test->before[i], grad_factor * element_of(&test->grad, i));
    const guarded *master = &test->state[OPTSTATE_OPTIM_MASTER];
    const guarded *arrays[] = {master->dtype ? master : &test->weight, &test->state[1], &test->state[2],
                               &test->state[3]};
    const double expected[] = {x.weight, x.first, x.second, x.second_max};
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        const double found = element_of(arrays[role], i);
        const double slack =
            5e-7 + (arrays[role]->dtype == OPTSTATE_BF16 ? last_place(expected[role], OPTSTATE_BF16) : 0);
        if (arrays[role]->dtype && !test->wild && !(fabs(found - expected[role]) <= slack)) {
            return FAULT("group %td, role %d, element %zu of %zu: %.9g, not %.9g", test->group - groups, role, i,
                         test->weight.elems, found, expected[role]);
        }
        fold(digest, found);
    }
    if (!identical(element_of(&test->weight, i), nearest(element_of(arrays[0], i), test->weight.dtype))) {
        return FAULT("weight %zu of %zu is not its master's rounding", i, test->weight.elems);
    }
    return NULL;
}

static const char *check_update(trial *test, optstate_optim_param param, uint64_t *seed, uint64_t *digest) {
    float step = 3;
    param.step = &step;
    set_up(test, &param, seed);
    const optstate_optim_batch batch = {
        test->group, 1, &param, 1, .grad_scale = test->wild ? 0 : 2, .max_grad_norm = test->wild ? 0 : 1.5,
        .threads = 1};
    optstate_optim_outcome outcome;
    if (optstate_optim_step(&batch, &outcome, NULL) != OPTSTATE_OK || step != 4) {
        return FAULT("group %td was not stepped", test->group - groups);
    }
    double norm = 0;
    for (size_t i = 0; i < test->grad.elems; i++) {
        norm = hypot(norm, element_of(&test->grad, i) / 2);
    }
    if (!test->wild && fabs(outcome.grad_norm - norm) > 1e-12) {
        return FAULT("the norm of %zu elements is %.17g, not %.17g", test->grad.elems, outcome.grad_norm, norm);
    }
    fold(digest, outcome.grad_norm);
    const char *fault = NULL;
    for (size_t i = 0; i < test->weight.elems && !fault; i++) {
        fault = check_element(test, i, fmin(1.5 / (norm + 1e-6), 1) / 2, digest);
    }
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        if (!guards_intact(&test->state[role]) || !guards_intact(&test->weight)) {
            return FAULT("a step of %zu elements wrote outside them", test->weight.elems);
        }
    }
    return fault;
}

/* Long stretches of ordinary elements, which a set may take through a shorter path, with a rare odd one among them. */
static const char *check_rare_elements(const optstate_optim_group *group, uint64_t *seed, uint64_t *digest) {
    enum {
        ELEMS = 20003,
        ONE_IN = 100
    };
    static const uint32_t odd[] = {0x3f808000, 0x3f818000, 0xbf807fff, 0x7fbf8001, 0x7fffffff,
                                   0xffff8001, 0x7f7f8001, 0xff800000, 0x80000000, 0x00008000};
    static float masters[ELEMS];
    static uint16_t weights[ELEMS], grads[ELEMS], firsts[ELEMS], seconds[ELEMS];
    uint16_t *halves[] = {weights, grads, firsts, seconds};
    for (size_t i = 0; i < ELEMS; i++) {
        uint32_t bits = 0x3c000000 + (next_random(seed) & 0x83ffffff);
        bits = next_random(seed) % ONE_IN == 0 ? odd[next_random(seed) % OST_COUNT_OF(odd)] : bits;
        memcpy(&masters[i], &bits, sizeof bits);
        weights[i] = (uint16_t)((bits + 0x7fff + next_random(seed) % 2) >> 16); /* a tie goes either way */
        for (size_t array = 0; array < OST_COUNT_OF(halves); array++) {
            if (next_random(seed) % (4 * ONE_IN) == 0) {
                halves[array][i] = (uint16_t)(odd[next_random(seed) % OST_COUNT_OF(odd)] >> 16);
            } else if (array > 0) {
                halves[array][i] = (uint16_t)(0x3c00 + next_random(seed) % 0x400);
            }
        }
    }
    float step = 3;
    const optstate_optim_param param = {.elems = ELEMS,
                                        .weight = weights,
                                        .grad = grads,
                                        .state = {masters, firsts, seconds},
                                        .step = &step,
                                        .weight_dtype = OPTSTATE_BF16,
                                        .grad_dtype = OPTSTATE_BF16,
                                        .state_dtype = OPTSTATE_BF16};
    if (optstate_optim_step(&(optstate_optim_batch){group, 1, &param, 1, .threads = 1}, NULL, NULL) != OPTSTATE_OK) {
        return FAULT("%d elements were not stepped", ELEMS);
    }
    for (size_t i = 0; i < ELEMS; i++) {
        const double master = value_at(masters, OPTSTATE_F32, i);
        if (!identical(value_at(weights, OPTSTATE_BF16, i), nearest(master, OPTSTATE_BF16))) {
            return FAULT("weight %zu of %d is not its master's rounding", i, ELEMS);
        }
        fold(digest, master);
        fold(digest, value_at(firsts, OPTSTATE_BF16, i));
        fold(digest, value_at(seconds, OPTSTATE_BF16, i));
    }
    return NULL;
}

const char *check_updates(uint64_t *digest) {
    static trial test;
    uint64_t seed = 1;
    const optstate_optim_group with_l2 = {OPTSTATE_OPTIM_ADAM, .lr = 0.01, 0.1, 0.9, 0.999, 0};
    const char *fault = check_rare_elements(&groups[0], &seed, digest);
    fault = fault ? fault : check_rare_elements(&with_l2, &seed, digest);
    for (size_t variant = 0; variant < 18 * OST_COUNT_OF(groups); variant++) {
        for (int64_t elems = 0; elems <= MAX_ELEMS && !fault; elems++) {
            test.group = &groups[variant / 18];
            test.wild = (elems + (int64_t)variant) % 5 == 0;
            const optstate_optim_param param = {
                .elems = elems,
                .weight_dtype = float_dtypes[variant % 3],
                .grad_dtype = float_dtypes[variant / 3 % 3],
                .state_dtype = float_dtypes[variant / 9 % 2],
                .key = variant,
                .begin = (int64_t)UINT32_MAX - 20,
            };
            fault = check_update(&test, param, &seed, digest);
        }
    }
    return fault;
}

void fold_checksums(uint64_t *digest) {
    unsigned char bytes[5000];
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = (unsigned char)next_random(&seed);
    }
    for (size_t size = 0; size + 64 <= sizeof bytes; size++) {
        *digest = OST_ISA_PICK(ost_digests)->digest(bytes + size % 64, size, *digest);
    }
}

#include "kernels/update.h"

#include "kernels/simd.h"

#define PREFETCH_ELEMS 512
#define SUM_STREAMS 4
#define LINE_BYTES 64
#define SUM_ELEMS 32
#define SUM_VECTORS (SUM_ELEMS / OST_LANES)

/* What one vector of elements holds, in fp32. */
typedef struct lanes {
    vf weight, grad, first, second, second_max;
    vu noise; /* 16 bits for each of the two moments */
} lanes;

OST_INLINE vu noise_at(const ost_update_run *run, size_t at, vu lane_numbers) {
    return vu_noise(lane_numbers, (run->noise_counter + (uint32_t)at) * OST_NOISE_STRIDE + run->noise_key);
}

OST_INLINE vf load_moment(const ost_update_run *run, const void *array, size_t at, size_t count) {
    return !array                             ? vf_set(0)
           : run->state_dtype == OPTSTATE_F32 ? vf_load_as(array, OPTSTATE_F32, at, count)
                                              : vf_load_as(array, OPTSTATE_BF16, at, count);
}

/* The weight in full precision. Its cache line is fetched for the store anyway, so the comparison costs no traffic. */
OST_INLINE vf load_weight(const ost_update_run *run, size_t at, size_t count) {
    const vf weight = vf_load_as(run->weight, run->weight_dtype, at, count);
    if (run->weight_dtype == OPTSTATE_F32) {
        return weight;
    }
    const vf master = vf_load(run->master + at, count);
    const vu in_line = (vu)((vu)vf_round_to(master, run->weight_dtype) == (vu)weight);
    return vf_select(in_line, master, weight);
}

OST_INLINE lanes load_lanes(const ost_update_run *run, size_t at, size_t count) {
    return (lanes){load_weight(run, at, count),
                   vf_load_as(run->grad, run->grad_dtype, at, count),
                   load_moment(run, run->first, at, count),
                   load_moment(run, run->second, at, count),
                   load_moment(run, run->second_max, at, count),
                   run->state_dtype == OPTSTATE_F32 ? vu_set(0) : noise_at(run, at, vu_lane_numbers())};
}

/* Rounds by `bias`, as vu_round_upper_half does, and returns what was stored. */
OST_INLINE vf store_bf16(void *array, size_t at, size_t count, vf value, vu bias) {
    const vu rounded = vu_round_upper_half(value, bias);
    vh_store((uint16_t *)array + at, vh_narrow(rounded >> 16), count);
    return (vf)(rounded & 0xffff0000u);
}

/* Returns what was stored. Rounding bf16 to nearest would freeze a moment that moves by less than half a place. */
OST_INLINE vf store_moment(const ost_update_run *run, void *array, size_t at, size_t count, vf value, vu noise) {
    if (run->state_dtype == OPTSTATE_F32) {
        vf_store_as(array, OPTSTATE_F32, at, value, count);
        return value;
    }
    return store_bf16(array, at, count, value, noise);
}

OST_INLINE void store_moments(const ost_update_run *run, const lanes *here, size_t at, size_t count) {
    if (run->first) {
        store_moment(run, run->first, at, count, here->first, here->noise & 0xffff);
    }
    if (run->second) {
        const vf stored = store_moment(run, run->second, at, count, here->second, here->noise >> 16);
        if (run->second_max) {
            store_moment(run, run->second_max, at, count, vf_max(here->second_max, stored), vu_set(0));
        }
    }
}

OST_INLINE void store_weight(const ost_update_run *run, size_t at, size_t count, vf weight) {
    if (run->weight_dtype != OPTSTATE_F32) {
        vf_store(run->master + at, weight, count);
    }
    if (run->weight_dtype == OPTSTATE_BF16) { /* cheaper than a cast, which allows for signalling NaNs */
        store_bf16(run->weight, at, count, weight, vu_nearest_even_bias(weight));
    } else {
        vf_store_as(run->weight, run->weight_dtype, at, weight, count);
    }
}

OST_INLINE vf blend(float keep, vf moment, float take, vf value) {
    return vf_fma(vf_set(keep), moment, take * value);
}

OST_INLINE vf advance_first(const ost_update_factors *factors, lanes *here, vf grad) {
    return here->first = blend(factors->first_keep, here->first, factors->first_take, grad);
}

/* Advances the second moment, and returns what the step is divided by. */
OST_INLINE vf advance_second(const ost_update_factors *factors, const ost_update_run *run, lanes *here, vf grad) {
    here->second = vf_fma(factors->second_take * grad, grad, factors->second_keep * here->second);
    const vf second = run->second_max ? vf_max(here->second_max, here->second) : here->second;
    return vf_fma(vf_sqrt(second), vf_set(factors->root_factor), vf_set(factors->eps));
}

/* Zero and NaN stay as they are. */
OST_INLINE vf sign_of(vf value) {
    return vf_select((vu)(vf_abs(value) > 0), (vf)(((vu)value & OST_F32_SIGN) | (vu)vf_set(1)), value);
}

/* Advances the moments, and returns the direction that the weight moves against. */
OST_INLINE vf direction(const ost_update_factors *factors, const ost_update_run *run, lanes *here, vf grad) {
    if (factors->rule == OST_RULE_ADAM) {
        return advance_first(factors, here, grad) / advance_second(factors, run, here, grad);
    }
    if (factors->rule == OST_RULE_ADAGRAD) {
        return grad / advance_second(factors, run, here, grad);
    }
    if (factors->rule == OST_RULE_LION) {
        const vf ahead = blend(factors->second_keep, here->first, factors->second_take, grad);
        advance_first(factors, here, grad);
        return sign_of(ahead);
    }
    if (!run->first) {
        return grad;
    }
    const vf first = advance_first(factors, here, grad);
    return factors->lookahead != 0 ? vf_fma(vf_set(factors->lookahead), first, grad) : first;
}

/* Advances the moments, and returns the new weight. */
OST_INLINE vf advance(const ost_update_factors *factors, const ost_update_run *run, lanes *here) {
    vf grad = factors->grad_factor * here->grad;
    if (factors->l2 != 0) {
        grad = vf_fma(vf_set(factors->l2), here->weight, grad);
    }
    return vf_fma(vf_set(-factors->step_size), direction(factors, run, here, grad), factors->shrink * here->weight);
}

/* Stores the moments, and returns the new weight. All loads come first: the arrays often start at the same place in
 * their pages, and a load then waits for an earlier store to another one. */
OST_INLINE vf update_lanes(const ost_update_factors *factors, const ost_update_run *run, size_t at, size_t count) {
    lanes here = load_lanes(run, at, count);
    const vf weight = advance(factors, run, &here);
    store_moments(run, &here, at, count);
    return weight;
}

/* A CPU's own prefetcher starts anew at each page of each array. A hint may lie past the end. */
OST_INLINE void prefetch(const void *array, optstate_dtype dtype, size_t at, size_t elems) {
    const size_t size = dtype == OPTSTATE_F32 ? 4 : 2;
    for (size_t offset = 0; offset < elems * size; offset += LINE_BYTES) {
        __builtin_prefetch((const void *)((uintptr_t)array + (at + PREFETCH_ELEMS) * size + offset));
    }
}

OST_INLINE void prefetch_run(const ost_update_run *run, size_t at, size_t elems) {
    prefetch(run->weight, run->weight_dtype, at, elems);
    prefetch(run->grad, run->grad_dtype, at, elems);
    if (run->weight_dtype != OPTSTATE_F32) {
        prefetch(run->master, OPTSTATE_F32, at, elems);
    }
    if (run->first) {
        prefetch(run->first, run->state_dtype, at, elems);
    }
    if (run->second) {
        prefetch(run->second, run->state_dtype, at, elems);
    }
}

/* A weight is stored a turn late, when its square root and division are over, so that the CPU's queues do not fill
 * with work that waits for them. The arguments are by value, so that the compiler knows that no store changes them. */
OST_INLINE void update_vectors(ost_update_factors factors, ost_update_run run) {
    if (run.elems < OST_LANES) {
        return;
    }
    vf earlier = update_lanes(&factors, &run, 0, OST_LANES);
    size_t at = OST_LANES;
    for (; at + OST_LANES <= run.elems; at += OST_LANES) {
        if (at % OST_MAX_LANES == 0) {
            prefetch_run(&run, at, OST_MAX_LANES);
        }
        const vf weight = update_lanes(&factors, &run, at, OST_LANES);
        store_weight(&run, at - OST_LANES, OST_LANES, earlier);
        earlier = weight;
    }
    store_weight(&run, at - OST_LANES, OST_LANES, earlier);
}

#ifdef OST_HAS_PAIRS
OST_INLINE vf_pair load_moments(const ost_update_run *run, const void *array, size_t at) {
    return run->state_dtype == OPTSTATE_F32 ? vf_pair_load((const float *)array + at)
                                            : vf_pair_load_bf16((const uint16_t *)array + at);
}

OST_INLINE void store_moment_pair(const ost_update_run *run, void *array, size_t at, vf_pair values, vu low_noise,
                                  vu high_noise) {
    if (run->state_dtype == OPTSTATE_F32) {
        vf_pair_store((float *)array + at, values);
    } else {
        vf_pair_store_bf16((uint16_t *)array + at, values, low_noise, high_noise);
    }
}

/* An fp32 moment may bring a NaN of any bits, which a bias could carry into the sign. */
OST_INLINE vu weight_bias(const ost_update_run *run, vf weight) {
    return vu_nearest_even_bias(weight) & (run->state_dtype == OPTSTATE_F32 ? ~vf_is_nan(weight) : vu_set(UINT32_MAX));
}

OST_INLINE void store_weights(const ost_update_run *run, size_t at, vf_pair weights) {
    vf_pair_store(run->master + at, weights);
    vf_pair_store_bf16((uint16_t *)run->weight + at, weights, weight_bias(run, weights.low),
                       weight_bias(run, weights.high));
}

/* As update_lanes. Returns false, and changes nothing, unless the masters are plain: numbers that are nearer to their
 * weights than to any others. Then no weight was changed from outside. With bf16 moments any NaN to come has an empty
 * lower half, as its source had, so rounding needs no guard against a carry. */
OST_INLINE bool update_pair(const ost_update_factors *factors, const ost_update_run *run, size_t at, vf_pair *weights) {
    const vf_pair master = vf_pair_load(run->master + at);
    if (__builtin_expect(!vf_pairs_are_near(master, vf_pair_load_bf16((const uint16_t *)run->weight + at)), 0)) {
        return false;
    }
    const vf_pair grad = vf_pair_load_bf16((const uint16_t *)run->grad + at);
    const vf_pair first = load_moments(run, run->first, at), second = load_moments(run, run->second, at);
    lanes low = {master.low, grad.low, first.low, second.low, .noise = noise_at(run, at, vu_pair_numbers(false))};
    lanes high = {master.high, grad.high, first.high, second.high, .noise = noise_at(run, at, vu_pair_numbers(true))};
    *weights = (vf_pair){advance(factors, run, &low), advance(factors, run, &high)};
    store_moment_pair(run, run->first, at, (vf_pair){low.first, high.first}, low.noise & 0xffff, high.noise & 0xffff);
    store_moment_pair(run, run->second, at, (vf_pair){low.second, high.second}, low.noise >> 16, high.noise >> 16);
    return true;
}

/* Adam with weights and gradients in bf16, where conversions are most of the work. Returns where it had to stop. */
OST_INLINE size_t update_plain_pairs(const ost_update_factors *factors, const ost_update_run *run, size_t at) {
    const size_t step = 2 * OST_LANES;
    vf_pair earlier, weights;
    if (at + step > run->elems || !update_pair(factors, run, at, &earlier)) {
        return at;
    }
    for (at += step; at + step <= run->elems && update_pair(factors, run, at, &weights); at += step) {
        prefetch_run(run, at, step);
        store_weights(run, at - step, earlier);
        earlier = weights;
    }
    store_weights(run, at - step, earlier);
    return at;
}

OST_INLINE void update_pairs(ost_update_factors factors, ost_update_run run) {
    for (size_t at = 0; (at = update_plain_pairs(&factors, &run, at)) + OST_LANES <= run.elems; at += OST_LANES) {
        store_weight(&run, at, OST_LANES, update_lanes(&factors, &run, at, OST_LANES));
    }
}
#endif

/* The common cases get a loop without branches. */
OST_INLINE bool update_adam_as(ost_update_factors factors, ost_update_run run, optstate_dtype weight_dtype,
                               optstate_dtype state_dtype) {
    if (factors.rule != OST_RULE_ADAM || !run.first || !run.second || run.second_max ||
        run.weight_dtype != weight_dtype || run.grad_dtype != weight_dtype || run.state_dtype != state_dtype) {
        return false;
    }
#ifdef OST_HAS_PAIRS
    if (weight_dtype == OPTSTATE_BF16) {
        update_pairs(factors, run);
        return true;
    }
#endif
    update_vectors(factors, run);
    return true;
}

static void update(const ost_update_factors *factors, const ost_update_run *run) {
    if (!update_adam_as(*factors, *run, OPTSTATE_F32, OPTSTATE_F32) &&
        !update_adam_as(*factors, *run, OPTSTATE_BF16, OPTSTATE_F32) &&
        !update_adam_as(*factors, *run, OPTSTATE_BF16, OPTSTATE_BF16)) {
        update_vectors(*factors, *run);
    }
    const size_t rest = run->elems % OST_LANES;
    if (rest > 0) {
        store_weight(run, run->elems - rest, rest, update_lanes(factors, run, run->elems - rest, rest));
    }
}

OST_INLINE vu stale_bits(const ost_update_run *run, size_t at, size_t count) {
    return (vu)load_weight(run, at, count) ^ (vu)vf_load(run->master + at, count);
}

/* Looks before it writes: nearly always there is nothing to do, and reading is the cheaper half. */
static bool sync_master(const ost_update_run *run) {
    const size_t rest = run->elems % OST_LANES;
    vu stale = stale_bits(run, run->elems - rest, rest);
    for (size_t at = 0; at + OST_LANES <= run->elems; at += OST_LANES) {
        stale |= stale_bits(run, at, OST_LANES);
    }
    uint32_t any = 0;
    for (int lane = 0; lane < OST_LANES; lane++) {
        any |= stale[lane];
    }
    for (size_t at = 0; any && at < run->elems; at += OST_LANES) {
        const size_t count = at + OST_LANES <= run->elems ? OST_LANES : rest;
        vf_store(run->master + at, load_weight(run, at, count), count);
    }
    return any != 0;
}

OST_INLINE void add_squares(vd *sums, vf value) {
    sums[0] = vd_add_square(sums[0], vd_from_low(value));
    sums[1] = vd_add_square(sums[1], vd_from_high(value));
}

OST_INLINE void add_row_of_squares(vd *sums, const void *grad, optstate_dtype dtype, size_t at, size_t skip) {
    prefetch(grad, dtype, at + skip, SUM_ELEMS);
#pragma GCC unroll 8
    for (size_t i = 0; i < SUM_VECTORS; i++) {
        add_squares(sums + 2 * i, vf_load_as(grad, dtype, at + i * OST_LANES, OST_LANES));
    }
}

/* Element i goes into partial sum i mod SUM_ELEMS, whatever the vectors' width. Several stretches are read side by
 * side, since one alone keeps too few reads from memory in flight. */
OST_INLINE double sum_squares_as(const void *grad, optstate_dtype dtype, size_t elems) {
    vd sums[2 * SUM_VECTORS] = {{0}};
    const size_t stretch = elems / (SUM_STREAMS * PREFETCH_ELEMS) * PREFETCH_ELEMS;
    for (size_t at = 0; at < stretch; at += SUM_ELEMS) {
        /* Beyond its end, a stretch goes on in the next run. */
        const size_t skip = at + PREFETCH_ELEMS < stretch ? 0 : (SUM_STREAMS - 1) * stretch;
        for (size_t stream = 0; stream < SUM_STREAMS; stream++) {
            add_row_of_squares(sums, grad, dtype, stream * stretch + at, skip);
        }
    }
    size_t at = SUM_STREAMS * stretch;
    for (; at + SUM_ELEMS <= elems; at += SUM_ELEMS) {
        add_row_of_squares(sums, grad, dtype, at, 0);
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < SUM_VECTORS; i++, at += OST_LANES) {
        if (at < elems) {
            add_squares(sums + 2 * i, vf_load_as(grad, dtype, at, at + OST_LANES <= elems ? OST_LANES : elems - at));
        }
    }
    double total = 0;
#pragma GCC unroll 32
    for (size_t i = 0; i < SUM_ELEMS; i++) {
        total += sums[i / (OST_LANES / 2)][i % (OST_LANES / 2)];
    }
    return total;
}

static double sum_squares(const void *grad, optstate_dtype dtype, size_t elems) {
    return dtype == OPTSTATE_F32    ? sum_squares_as(grad, OPTSTATE_F32, elems)
           : dtype == OPTSTATE_BF16 ? sum_squares_as(grad, OPTSTATE_BF16, elems)
                                    : sum_squares_as(grad, OPTSTATE_F16, elems);
}

const ost_update_kernels OST_ISA_NAME(ost_updates) = {update, sync_master, sum_squares};

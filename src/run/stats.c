#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/checked.h"
#include "kernels/cast.h"
#include "optstate/check.h"
#include "state/scan.h"
#include "state/state.h"
#include "state/transfer.h"
#include "training/kinds.h"
#include "training/rounding.h"

#define BLOCK_ELEMS 4096
#define LANES 16

typedef struct summary {
    int64_t finite;
    int64_t nan;
    int64_t inf;
    double min;
    double max;
    double squares;
    int64_t off_weight; /* of a master: the elements that its weight is not a rounding of */
} summary;

static void merge(summary *total, const summary *part) {
    if (part->finite) {
        total->min = total->finite ? OST_MIN(total->min, part->min) : part->min;
        total->max = total->finite ? OST_MAX(total->max, part->max) : part->max;
    }
    total->finite += part->finite;
    total->nan += part->nan;
    total->inf += part->inf;
    total->squares += part->squares;
    total->off_weight += part->off_weight;
}

static summary summarise_exactly(const char *data, optstate_dtype dtype, size_t count) {
    double numbers[BLOCK_ELEMS];
    ost_cast(numbers, OPTSTATE_F64, data, dtype, count);
    summary total = {.min = INFINITY, .max = -INFINITY};
    for (size_t i = 0; i < count; i++) {
        const double x = numbers[i];
        if (isfinite(x)) {
            total.finite++;
            total.min = OST_MIN(total.min, x);
            total.max = OST_MAX(total.max, x);
            total.squares += x * x;
        } else {
            *(isnan(x) ? &total.nan : &total.inf) += 1;
        }
    }
    return total;
}

/* A whole block, without branches, in lanes that the compiler vectorises. A NaN or an infinity spoils the squares. */
static summary summarise_floats(const float *numbers) {
    float low[LANES];
    float high[LANES];
    double squares[LANES] = {0};
    memcpy(low, numbers, sizeof low);
    memcpy(high, numbers, sizeof high);
    for (const float *row = numbers; row < numbers + BLOCK_ELEMS; row += LANES) {
        for (size_t lane = 0; lane < LANES; lane++) {
            low[lane] = OST_MIN(low[lane], row[lane]);
            high[lane] = OST_MAX(high[lane], row[lane]);
            squares[lane] += (double)row[lane] * row[lane];
        }
    }
    summary total = {0};
    for (size_t lane = 0; lane < LANES; lane++) {
        merge(&total,
              &(summary){.finite = BLOCK_ELEMS / LANES, .min = low[lane], .max = high[lane], .squares = squares[lane]});
    }
    return total;
}

static summary summarise(const char *data, optstate_dtype dtype, size_t count) {
    if (count == BLOCK_ELEMS && optstate_dtype_is_float(dtype) && dtype != OPTSTATE_F64) {
        float widened[BLOCK_ELEMS];
        if (dtype != OPTSTATE_F32) {
            ost_cast(widened, OPTSTATE_F32, data, dtype, count);
        }
        const summary quick = summarise_floats(dtype == OPTSTATE_F32 ? (const float *)data : widened);
        if (isfinite(quick.squares)) {
            return quick;
        }
    }
    return summarise_exactly(data, dtype, count);
}

static void summarise_chunk(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                            size_t elems) {
    (void)context;
    (void)first;
    const optstate_dtype dtype = span->tensors[0]->dtype;
    if (span->tensors[1]) {
        merge(span->result, &(summary){.off_weight = ost_count_off_master(data[0], data[1], dtype, elems)});
        return;
    }
    const optstate_dtype real = ost_real_dtype(dtype);
    const size_t real_bytes = optstate_dtype_bytes(real);
    const size_t count = elems * (optstate_dtype_bytes(dtype) / real_bytes);
    for (size_t at = 0; at < count; at += BLOCK_ELEMS) {
        const summary block =
            summarise((const char *)data[0] + at * real_bytes, real, OST_MIN(BLOCK_ELEMS, count - at));
        merge(span->result, &block);
    }
}

/* What a tensor of an optimizer's state is. */
typedef struct moment {
    const ost_parameter *parameter;
    const optstate_kind_state *state; /* NULL for a master, a step, or what no kind has */
} moment;

/* A map from each such tensor's address to its moment, as bytes. */
static optstate_status list_moments(ost_state *state, ost_arena *arena, ost_value **moments, optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    OST_NEED(*moments = ost_value_new(arena, OPTSTATE_MAP), error);
    for (size_t o = 0; o < training->optimizer_count; o++) {
        const ost_optimizer *optimizer = &training->optimizers[o];
        for (const ost_parameter *parameter = optimizer->parameters;
             parameter < optimizer->parameters + optimizer->count; parameter++) {
            for (size_t i = 0; i < ost_value_count(parameter->states); i++) {
                const ost_tensor *tensor = ost_value_as_tensor(parameter->states->items[i]);
                const char *key = ost_value_as_string(parameter->states->keys[i]);
                const moment about = {parameter, ost_kind_state(optimizer->kind, key)};
                OST_NEED(!tensor || ost_map_put(arena, *moments, ost_value_int(arena, (int64_t)(intptr_t)tensor),
                                                ost_value_bytes(arena, OPTSTATE_BYTES, &about, sizeof about)),
                         error);
            }
        }
    }
    return OPTSTATE_OK;
}

static moment moment_of(const ost_value *moments, const ost_tensor *tensor) {
    const ost_value *found = ost_map_get_int(moments, (int64_t)(intptr_t)tensor);
    moment about = {0};
    if (found) {
        memcpy(&about, found->text, sizeof about);
    }
    return about;
}

static const ost_tensor *weight_of_master(moment about, const ost_tensor *tensor) {
    const ost_tensor *weight = about.parameter && about.parameter->master == tensor ? about.parameter->weight : NULL;
    const bool is_comparable = weight && weight->elems == tensor->elems && optstate_dtype_is_float(weight->dtype) &&
                               ost_cast_supported(weight->dtype, tensor->dtype);
    return is_comparable ? weight : NULL;
}

/* The parameter's own step, or else the trainer's; 0 if there is neither. */
static optstate_status steps_taken(ost_state *state, const ost_parameter *parameter, double *steps,
                                   optstate_error *error) {
    const ost_value *step = ost_map_get(parameter->states, "step");
    if (ost_value_is(step, OPTSTATE_TENSOR) && step->tensor->elems == 1) {
        return ost_value_read_number(&state->arena, step, steps, error);
    }
    *steps = ost_value_number_or(step, ost_value_number_or(ost_map_get(state->leaves, "trainer/global_steps"), 0) -
                                           ost_value_number_or(ost_map_get(state->leaves, "trainer/skipped_steps"), 0));
    return OPTSTATE_OK;
}

OST_PRINTF(3) static bool add_flag(ost_arena *arena, ost_value *flags, const char *format, ...) {
    char text[160];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return ost_list_append(arena, flags, ost_value_string(arena, text));
}

static optstate_status judge(ost_state *state, moment about, const summary *found, ost_value *flags,
                             optstate_error *error) {
    ost_arena *arena = &state->arena;
    OST_NEED(!found->nan || add_flag(arena, flags, "holds NaN"), error);
    OST_NEED(!found->inf || !about.parameter || add_flag(arena, flags, "optimizer state that is infinite"), error);
    if (about.state && about.state->never_negative && found->finite && found->min < 0) {
        OST_NEED(add_flag(arena, flags, "a negative second moment"), error);
    }
    const bool is_zero = found->finite && found->min == 0 && found->max == 0 && !found->nan && !found->inf;
    if (is_zero && about.state && about.state->shape != OPTSTATE_SCALAR && !about.state->may_stay_zero) {
        double steps = 0;
        OST_TRY(steps_taken(state, about.parameter, &steps, error));
        OST_NEED(!(steps > 0) || add_flag(arena, flags, "a moment that is all zero at step %.0f", steps), error);
    }
    OST_NEED(
        !found->off_weight || add_flag(arena, flags, "a master that disagrees with its weight in %" PRId64 " elements",
                                       found->off_weight),
        error);
    return OPTSTATE_OK;
}

static optstate_status record(ost_state *state, ost_value *name, moment about, const summary *found, ost_value *stats,
                              optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_value *entry = ost_value_new(arena, OPTSTATE_MAP);
    ost_value *flags = ost_value_new(arena, OPTSTATE_LIST);
    const char *const keys[] = {"min", "max", "norm"};
    const double numbers[] = {found->min, found->max, sqrt(found->squares)};
    for (size_t i = 0; i < OST_COUNT_OF(keys); i++) {
        ost_value *number = found->finite ? ost_value_float(arena, numbers[i]) : ost_value_new(arena, OPTSTATE_NONE);
        OST_NEED(ost_map_set(arena, entry, keys[i], number), error);
    }
    OST_NEED(ost_map_set(arena, entry, "nan", ost_value_int(arena, found->nan)) &&
                 ost_map_set(arena, entry, "inf", ost_value_int(arena, found->inf)) &&
                 ost_map_set(arena, entry, "flags", flags) && ost_map_put(arena, stats, name, entry),
             error);
    return judge(state, about, found, flags, error);
}

static const ost_tensor *numeric_tensor(const ost_value *leaf) {
    const ost_tensor *tensor = ost_value_as_tensor(leaf);
    return tensor && ost_real_dtype(tensor->dtype) ? tensor : NULL;
}

static optstate_status gather_stats(ost_state *state, const optstate_work_options *options, ost_scan *scan,
                                    ost_value *stats, optstate_error *error) {
    const ost_value *leaves = state->leaves;
    ost_value *moments = NULL;
    OST_NEED(stats, error);
    OST_TRY(list_moments(state, &scan->arena, &moments, error));
    for (size_t i = 0; i < leaves->count; i++) {
        const ost_tensor *tensor = numeric_tensor(leaves->items[i]);
        if (tensor) {
            OST_TRY(ost_scan_add(scan, tensor, NULL, leaves->keys[i], error));
            const ost_tensor *weight = weight_of_master(moment_of(moments, tensor), tensor);
            OST_TRY(weight ? ost_scan_add(scan, weight, tensor, leaves->keys[i], error) : OPTSTATE_OK);
        }
    }
    ost_progress progress = ost_progress_start(options, scan->total_bytes);
    OST_TRY(optstate_state_watch_crcs(state, error));
    OST_TRY(ost_scan_run(scan, options, &progress, error));
    OST_TRY(optstate_state_check_crcs(state, options, error));
    for (size_t i = 0, span = 0; i < leaves->count; i++) {
        summary total = {0};
        for (; span < scan->count && scan->spans[span].subject == leaves->keys[i]; span++) {
            merge(&total, scan->spans[span].result);
        }
        const ost_tensor *tensor = numeric_tensor(leaves->items[i]);
        OST_TRY(tensor ? record(state, leaves->keys[i], moment_of(moments, tensor), &total, stats, error)
                       : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

optstate_status optstate_stats(optstate_state *state, const optstate_work_options *options,
                               const optstate_value **stats, optstate_error *error) {
    if (!state || !state->leaves || !stats) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "optstate_stats takes an opened state");
    }
    ost_scan scan = {.visit = summarise_chunk, .result_bytes = sizeof(summary)};
    ost_value *result = ost_value_new(&state->arena, OPTSTATE_MAP);
    const optstate_status status = gather_stats(state, options, &scan, result, error);
    *stats = status == OPTSTATE_OK ? result : NULL;
    ost_state_unwatch_crcs(state);
    ost_scan_release(&scan);
    return status;
}

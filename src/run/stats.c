#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "base/words.h"
#include "kernels/cast.h"
#include "optstate/check.h"
#include "run/scan.h"
#include "state/state.h"
#include "state/transfer.h"

#define BLOCK_ELEMS 4096
#define LANES 16
#define STATES "optimizer/state/"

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

/* A weight may be rounded stochastically, so it may be one unit in the last place from the nearest. */
static int64_t count_off(const char *weights, const char *masters, size_t elem_bytes, size_t elems) {
    int64_t count = 0;
    if (memcmp(weights, masters, elems * elem_bytes) == 0) {
        return 0;
    }
    for (size_t i = 0; i < elems; i++) {
        uint64_t weight = 0;
        uint64_t master = 0;
        memcpy(&weight, weights + i * elem_bytes, elem_bytes);
        memcpy(&master, masters + i * elem_bytes, elem_bytes);
        count += OST_MAX(weight, master) - OST_MIN(weight, master) > 1;
    }
    return count;
}

static void summarise_chunk(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                            size_t elems) {
    (void)context;
    (void)first;
    const optstate_dtype dtype = span->tensors[0]->dtype;
    if (span->tensors[1]) {
        merge(span->result, &(summary){.off_weight = count_off(data[0], data[1], optstate_dtype_bytes(dtype), elems)});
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

/* "exp_avg" for optimizer/state/<parameter>/exp_avg, and NULL for a name outside the optimizer's state. */
static const char *state_key(const char *name) {
    const char *slash = ost_starts_with(name, STATES) ? strrchr(name + strlen(STATES), '/') : NULL;
    return slash ? slash + 1 : NULL;
}

static optstate_status weight_of_master(ost_state *state, const char *name, const ost_tensor *master,
                                        const ost_tensor **weight, optstate_error *error) {
    const char *key = state_key(name);
    *weight = NULL;
    if (key && strcmp(key, "master") == 0) {
        const char *parameter = name + strlen(STATES);
        const char *full = ost_arena_printf(&state->arena, "model/%.*s", (int)(key - 1 - parameter), parameter);
        OST_NEED(full, error);
        const ost_tensor *found = ost_value_as_tensor(ost_map_get(state->leaves, full));
        if (found && found->elems == master->elems && optstate_dtype_is_float(found->dtype) &&
            ost_cast_supported(found->dtype, master->dtype)) {
            *weight = found;
        }
    }
    return OPTSTATE_OK;
}

/* The parameter's own step, or else the trainer's; 0 if there is neither. */
static optstate_status steps_taken(ost_state *state, const char *name, double *steps, optstate_error *error) {
    const char *own = ost_arena_printf(&state->arena, "%.*sstep", (int)(state_key(name) - name), name);
    OST_NEED(own, error);
    const ost_value *step = ost_map_get(state->leaves, own);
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

static optstate_status judge(ost_state *state, const char *name, const summary *found, ost_value *flags,
                             optstate_error *error) {
    static const char *const second_moments[] = {"exp_avg_sq", "max_exp_avg_sq", "sum", "square_avg",
                                                 "acc_delta",  "exp_inf",        NULL};
    static const char *const first_moments[] = {"exp_avg", "momentum_buffer", NULL};
    ost_arena *arena = &state->arena;
    const char *key = state_key(name);
    OST_NEED(!found->nan || add_flag(arena, flags, "holds NaN"), error);
    OST_NEED(!found->inf || !key || add_flag(arena, flags, "optimizer state that is infinite"), error);
    if (ost_is_among(key, second_moments) && found->finite && found->min < 0) {
        OST_NEED(add_flag(arena, flags, "a negative second moment"), error);
    }
    const bool is_zero = found->finite && found->min == 0 && found->max == 0 && !found->nan && !found->inf;
    if (is_zero && (ost_is_among(key, second_moments) || ost_is_among(key, first_moments))) {
        double steps = 0;
        OST_TRY(steps_taken(state, name, &steps, error));
        OST_NEED(!(steps > 0) || add_flag(arena, flags, "a moment that is all zero at step %.0f", steps), error);
    }
    OST_NEED(
        !found->off_weight || add_flag(arena, flags, "a master that disagrees with its weight in %" PRId64 " elements",
                                       found->off_weight),
        error);
    return OPTSTATE_OK;
}

static optstate_status record(ost_state *state, ost_value *name, const summary *found, ost_value *stats,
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
    return judge(state, name->text, found, flags, error);
}

static const ost_tensor *numeric_tensor(const ost_value *leaf) {
    const ost_tensor *tensor = ost_value_as_tensor(leaf);
    return tensor && ost_real_dtype(tensor->dtype) ? tensor : NULL;
}

static optstate_status gather_stats(ost_state *state, const optstate_work_options *options, ost_scan *scan,
                                    ost_value *stats, optstate_error *error) {
    const ost_value *leaves = state->leaves;
    OST_NEED(stats, error);
    for (size_t i = 0; i < leaves->count; i++) {
        const ost_tensor *tensor = numeric_tensor(leaves->items[i]);
        const ost_tensor *weight = NULL;
        if (tensor) {
            OST_TRY(ost_scan_add(scan, tensor, NULL, leaves->keys[i], error));
            OST_TRY(weight_of_master(state, leaves->keys[i]->text, tensor, &weight, error));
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
        OST_TRY(numeric_tensor(leaves->items[i]) ? record(state, leaves->keys[i], &total, stats, error) : OPTSTATE_OK);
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

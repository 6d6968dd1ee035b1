#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "kernels/cast.h"
#include "kernels/cast_floats.h"
#include "optstate/check.h"
#include "run/distance.h"
#include "run/ranking.h"
#include "state/scan.h"
#include "state/state.h"
#include "state/view.h"
#include "training/omissions.h"

#define BLOCK_ELEMS 1024
#define VALUE_TEXT_BYTES 120

typedef struct mismatch {
    int64_t count;
    int64_t first; /* row-major */
    double largest;
    ost_distance distance; /* only for a ranking */
} mismatch;

static bool is_tolerant(const optstate_diff_options *options) {
    return options->atol > 0 || options->rtol > 0;
}

static bool numbers_agree(double a, double b, const optstate_diff_options *options) {
    if (!isfinite(a) || !isfinite(b)) {
        return a == b || (isnan(a) && isnan(b));
    }
    return fabs(a - b) <= options->atol + options->rtol * fabs(b);
}

static void compare_block(const optstate_diff_options *options, optstate_dtype dtype, const char *a, const char *b,
                          int64_t first, size_t elems, mismatch *found) {
    const size_t elem_bytes = optstate_dtype_bytes(dtype);
    const optstate_dtype real = ost_real_dtype(dtype);
    const size_t parts = real ? elem_bytes / optstate_dtype_bytes(real) : 0;
    const bool by_value = is_tolerant(options) && optstate_dtype_is_float(real);
    double left[2 * BLOCK_ELEMS];
    double right[2 * BLOCK_ELEMS];
    if (real) {
        ost_cast(left, OPTSTATE_F64, a, real, elems * parts);
        ost_cast(right, OPTSTATE_F64, b, real, elems * parts);
    }
    for (size_t i = 0; i < elems; i++) {
        bool differs = !by_value && memcmp(a + i * elem_bytes, b + i * elem_bytes, elem_bytes) != 0;
        double distance = 0;
        for (size_t at = i * parts; at < (i + 1) * parts; at++) {
            differs |= by_value && !numbers_agree(left[at], right[at], options);
            const double gap = isnan(left[at]) != isnan(right[at]) ? INFINITY : fabs(left[at] - right[at]);
            distance = gap > distance ? gap : distance;
        }
        if (differs) {
            found->first = found->count++ ? found->first : first + (int64_t)i;
            found->largest = OST_MAX(found->largest, distance);
        }
    }
}

/* Two steps of a run differ in nearly every element, so this case is the one that must be quick. */
static void compare_floats(optstate_dtype dtype, const char *a, const char *b, int64_t first, size_t elems,
                           mismatch *found) {
    const size_t elem_bytes = optstate_dtype_bytes(dtype);
    size_t at = 0;
    while (!found->count && memcmp(a + at * elem_bytes, b + at * elem_bytes, elem_bytes) == 0) {
        at++;
    }
    found->first = found->count ? found->first : first + (int64_t)at;
    for (size_t i = at; i < elems; i++) {
        found->count += elem_bytes == sizeof(float)
                            ? memcmp(a + i * sizeof(float), b + i * sizeof(float), sizeof(float)) != 0
                            : memcmp(a + 2 * i, b + 2 * i, 2) != 0;
    }
    ost_distance distance = {0};
    ost_distance_add(&distance, a, b, dtype, elems);
    found->largest = OST_MAX(found->largest, distance.largest);
}

static void compare_chunk(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                          size_t elems) {
    const optstate_diff_options *options = context;
    const optstate_dtype dtype = span->tensors[0]->dtype;
    const size_t elem_bytes = optstate_dtype_bytes(dtype);
    mismatch *found = span->result;
    if (options->ranking && ost_real_dtype(dtype)) {
        ost_distance_add(&found->distance, data[0], data[1], dtype, elems);
    }
    for (size_t at = 0; at < elems; at += BLOCK_ELEMS) {
        const char *a = (const char *)data[0] + at * elem_bytes;
        const char *b = (const char *)data[1] + at * elem_bytes;
        const size_t length = OST_MIN(BLOCK_ELEMS, elems - at);
        if (memcmp(a, b, length * elem_bytes) == 0) {
            continue;
        }
        if (ost_dtype_has_vectors(dtype) && !is_tolerant(options)) {
            compare_floats(dtype, a, b, first + (int64_t)at, length, found);
        } else {
            compare_block(options, dtype, a, b, first + (int64_t)at, length, found);
        }
    }
}

static bool values_agree(const ost_value *a, const ost_value *b, const optstate_diff_options *options) {
    if (is_tolerant(options) && (a->kind == OPTSTATE_FLOAT || b->kind == OPTSTATE_FLOAT)) {
        const ost_value *other = a->kind == OPTSTATE_FLOAT ? b : a;
        return (other->kind == OPTSTATE_FLOAT || other->kind == OPTSTATE_INT) &&
               numbers_agree(ost_value_number_or(a, 0), ost_value_number_or(b, 0), options);
    }
    if (!is_tolerant(options) || !ost_value_is_sequence(a) || !ost_value_is_sequence(b)) {
        return ost_value_equal(a, b);
    }
    bool agree = a->count == b->count;
    for (size_t i = 0; agree && i < a->count; i++) {
        agree = values_agree(a->items[i], b->items[i], options);
    }
    return agree;
}

static void describe_leaf(ost_buffer *text, const ost_value *leaf) {
    const ost_tensor *tensor = ost_value_as_tensor(leaf);
    if (tensor) {
        ost_buffer_printf(text, "%s %s", optstate_dtype_name(tensor->dtype),
                          ost_shape_format(tensor->ndim, tensor->shape).text);
    } else {
        ost_value_format(text, leaf, VALUE_TEXT_BYTES);
    }
}

/* Of two long lists, such as a group's names, the place where they part says more than their starts. */
static void describe_pair(ost_buffer *text, const ost_value *a, const ost_value *b,
                          const optstate_diff_options *options) {
    if (ost_value_is_sequence(a) && a->kind == b->kind && a->count == b->count && a->count > 4) {
        size_t at = 0;
        while (at + 1 < a->count && values_agree(a->items[at], b->items[at], options)) {
            at++;
        }
        ost_buffer_printf(text, "item %zu is ", at);
        a = a->items[at];
        b = b->items[at];
    }
    describe_leaf(text, a);
    ost_buffer_text(text, " against ");
    describe_leaf(text, b);
}

static void describe_mismatch(ost_buffer *text, const ost_tensor *tensor, const mismatch *found) {
    int64_t index[OPTSTATE_MAX_DIMS] = {0};
    int64_t rest = found->first;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        index[axis] = rest % tensor->shape[axis];
        rest /= tensor->shape[axis];
    }
    ost_buffer_printf(text, "%" PRId64 " of %" PRId64 " elements differ%s", found->count, tensor->elems,
                      found->count == 1 ? "s" : "");
    if (found->largest > 0) {
        ost_buffer_printf(text, ", by at most %.3g", found->largest);
    }
    if (tensor->elems > 1) {
        ost_buffer_printf(text, ", first at %s", ost_shape_format(tensor->ndim, index).text);
    }
}

typedef struct comparison {
    ost_state *a;
    ost_state *b;
    const optstate_diff_options *options;
    ost_scan scan;
    size_t next_span;
    ost_buffer text;
    ost_value *differences;
    ost_ranking ranking;
} comparison;

static bool is_compared(const ost_value *name) {
    return !ost_starts_with(name->text, "trainer/framework/") && strcmp(name->text, "trainer/framework") != 0;
}

static bool are_like_tensors(const ost_value *a, const ost_value *b) {
    const ost_tensor *left = ost_value_as_tensor(a);
    const ost_tensor *right = ost_value_as_tensor(b);
    return left && right && left->dtype == right->dtype && ost_tensor_has_shape(left, right->ndim, right->shape);
}

/* Such as a bf16 model and an fp32 export of it. They differ, and a ranking says by how much. */
static bool differ_in_dtype_alone(const ost_value *a, const ost_value *b) {
    const ost_tensor *left = ost_value_as_tensor(a), *right = ost_value_as_tensor(b);
    return left && right && left->dtype != right->dtype && ost_tensor_has_shape(left, right->ndim, right->shape) &&
           ost_real_dtype(left->dtype) == left->dtype && ost_real_dtype(right->dtype) == right->dtype;
}

static bool is_number(const ost_value *value) {
    return ost_value_is(value, OPTSTATE_INT) || ost_value_is(value, OPTSTATE_FLOAT);
}

/* Sums the spans of the next job, if that is this name's. An empty tensor has none. */
static mismatch take_mismatch(comparison *run, const ost_value *name) {
    mismatch total = {0};
    for (; run->next_span < run->scan.count && run->scan.spans[run->next_span].subject == name; run->next_span++) {
        const mismatch *part = run->scan.spans[run->next_span].result;
        total.first = total.count ? total.first : part->first;
        total.count += part->count;
        total.largest = OST_MAX(total.largest, part->largest);
        ost_distance_merge(&total.distance, &part->distance);
    }
    return total;
}

/* A group without this field corrects too. DeepSpeed's Adam classes need it spelled out, so its writer adds it. */
static bool only_restates_absence(const ost_value *name, const ost_value *value) {
    return ost_value_is(value, OPTSTATE_BOOLEAN) && value->integer &&
           ost_glob_match("*param_groups/*/bias_correction", name->text);
}

static optstate_status report_name(comparison *run, ost_value *name, optstate_error *error) {
    const ost_value *a = ost_map_find(run->a->leaves, name);
    const ost_value *b = ost_map_find(run->b->leaves, name);
    mismatch found = take_mismatch(run, name);
    ost_buffer_truncate(&run->text, 0);
    if ((!a || !b) && only_restates_absence(name, a ? a : b)) {
        return OPTSTATE_OK;
    }
    if (!a || !b) {
        const ost_state *holder = a ? run->a : run->b;
        ost_buffer_printf(&run->text, "only in %s", holder->path ? holder->path : a ? "the first" : "the second");
    } else if (are_like_tensors(a, b)) {
        if (found.count) {
            describe_mismatch(&run->text, a->tensor, &found);
        }
    } else if (!values_agree(a, b, run->options)) {
        describe_pair(&run->text, a, b, run->options);
    }
    OST_TRY(ost_buffer_check(&run->text, error));
    if (!run->text.size) {
        return OPTSTATE_OK;
    }
    ost_arena *arena = &run->a->arena;
    ost_value *kept = ost_value_copy(arena, name);
    OST_NEED(ost_map_put(arena, run->differences, kept, ost_value_string(arena, run->text.data)), error);
    const bool are_numbers = is_number(a) && is_number(b);
    if (are_numbers) {
        ost_distance_add(&found.distance, &(double){ost_value_number_or(a, 0)}, &(double){ost_value_number_or(b, 0)},
                         OPTSTATE_F64, 1);
    }
    const bool is_measured = are_like_tensors(a, b) ? ost_real_dtype(a->tensor->dtype) : differ_in_dtype_alone(a, b);
    return run->options->ranking
               ? ost_ranking_add(&run->ranking, kept, is_measured || are_numbers ? &found.distance : NULL, is_measured,
                                 error)
               : OPTSTATE_OK;
}

static optstate_status scan_checked(comparison *run, ost_progress *progress, optstate_error *error) {
    ost_state *const sides[] = {run->a, run->b};
    const size_t watched = run->options->ignore_crcs ? 0 : run->a == run->b ? 1 : 2;
    optstate_status status = OPTSTATE_OK;
    for (size_t i = 0; i < watched; i++) {
        OST_TRY_CLEANUP(optstate_state_watch_crcs(sides[i], error));
    }
    OST_TRY_CLEANUP(ost_scan_run(&run->scan, &run->options->work, progress, error));
    for (size_t i = 0; i < watched && status == OPTSTATE_OK; i++) {
        status = optstate_state_check_crcs(sides[i], &run->options->work, error);
    }
    if (status == OPTSTATE_CORRUPT) {
        ost_error_append(error, "\nTo compare the damaged data as it is, pass --ignore-crcs");
    }
cleanup:
    for (size_t i = 0; i < watched; i++) {
        ost_state_unwatch_crcs(sides[i]);
    }
    return status;
}

static optstate_status compare(comparison *run, optstate_error *error) {
    const ost_value *left = run->a->leaves;
    const ost_value *right = run->b->leaves;
    OST_NEED(run->differences, error);
    for (size_t i = 0; i < left->count; i++) {
        const ost_value *other = ost_map_find(right, left->keys[i]);
        if (is_compared(left->keys[i]) && are_like_tensors(left->items[i], other)) {
            OST_TRY(ost_scan_add(&run->scan, left->items[i]->tensor, other->tensor, left->keys[i], error));
        } else if (is_compared(left->keys[i]) && run->options->ranking &&
                   differ_in_dtype_alone(left->items[i], other)) {
            const ost_tensor *own = left->items[i]->tensor;
            const bool fits_fp32 = ost_dtype_has_vectors(own->dtype) && ost_dtype_has_vectors(other->tensor->dtype);
            ost_tensor *wide = NULL;
            OST_TRY(ost_view_cast(&run->scan.arena, own, fits_fp32 ? OPTSTATE_F32 : OPTSTATE_F64, &wide, error));
            OST_TRY(ost_tensor_seal(&run->scan.arena, wide, error));
            OST_TRY(ost_scan_add(&run->scan, wide, other->tensor, left->keys[i], error));
        }
    }
    ost_progress progress = ost_progress_start(&run->options->work, run->scan.total_bytes);
    OST_TRY(scan_checked(run, &progress, error));
    for (size_t i = 0; i < left->count; i++) {
        OST_TRY(is_compared(left->keys[i]) ? report_name(run, left->keys[i], error) : OPTSTATE_OK);
    }
    for (size_t i = 0; i < right->count; i++) {
        if (is_compared(right->keys[i]) && !ost_map_find(left, right->keys[i])) {
            OST_TRY(report_name(run, right->keys[i], error));
        }
    }
    const optstate_diff_options *options = run->options;
    return options->ranking ? ost_ranking_list(&run->ranking, options->top, options->ranking, error) : OPTSTATE_OK;
}

optstate_status optstate_diff(optstate_state *a, optstate_state *b, const optstate_diff_options *options,
                              const optstate_value **differences, optstate_error *error) {
    const optstate_diff_options exact = {0};
    options = options ? options : &exact;
    if (!a || !b || !a->leaves || !b->leaves || !differences) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "optstate_diff takes two opened states");
    }
    if (!(options->atol >= 0 && options->rtol >= 0)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--atol and --rtol must be zero or more");
    }
    OST_TRY(ost_state_refuse_unmatched(a, b, error));
    comparison run = {a,
                      b,
                      options,
                      .scan = {compare_chunk, options, sizeof(mismatch)},
                      .differences = ost_value_new(&a->arena, OPTSTATE_MAP),
                      .ranking.arena = &a->arena};
    const optstate_status status = compare(&run, error);
    *differences = status == OPTSTATE_OK ? run.differences : NULL;
    ost_buffer_release(&run.text);
    ost_scan_release(&run.scan);
    return status;
}

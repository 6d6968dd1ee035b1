#include "state/computed.h"

#include <string.h>

#include "base/alloc.h"
#include "kernels/cast_floats.h"
#include "kernels/combine.h"
#include "state/transfer.h"

/* So many sums and terms stay in a core's cache, and so many 16-bit elements are a checksummed block. */
#define STEP_ELEMS (INT64_C(32) << 10)
#define SPARE_SUMS 16
#define LEFT_WINDOW_ELEMS (INT64_C(256) << 10)

typedef struct mean {
    ost_computation computation;
    const double *factors;
    double divisor;
} mean;

typedef struct common {
    ost_computation computation;
    const char *refusal;
} common;

typedef struct low_rank {
    ost_computation computation;
    ost_low_rank terms;
} low_rank;

static optstate_status seal_inputs(ost_arena *arena, const ost_tensor *const *inputs, size_t count,
                                   ost_computation *computation, optstate_error *error) {
    const ost_tensor **sealed = OST_NEW(arena, const ost_tensor *, count);
    OST_NEED(sealed, error);
    for (size_t i = 0; i < count; i++) {
        sealed[i] = inputs[i];
        OST_TRY(ost_tensor_sealed_copy(arena, &sealed[i], error));
    }
    computation->inputs = sealed;
    computation->input_count = count;
    return OPTSTATE_OK;
}

static optstate_status make_tensor(ost_arena *arena, const ost_computation *computation, optstate_dtype dtype,
                                   ost_tensor **tensor, optstate_error *error) {
    const ost_tensor *first = computation->inputs[0];
    ost_source *source = OST_NEW(arena, ost_source, 1);
    OST_NEED(source, error);
    *source =
        (ost_source){OST_SOURCE_COMPUTED, "a computed tensor",
                     (uint64_t)first->elems * optstate_dtype_bytes(computation->dtype), .computation = computation};
    OST_TRY(ost_tensor_create(arena, dtype, first->ndim, first->shape, tensor, error));
    ost_piece piece = {ost_tensor_box(first), .source = source, .dtype = computation->dtype, .rank = -1};
    ost_row_major_strides(first->ndim, first->shape, piece.strides);
    return ost_tensor_add(arena, *tensor, &piece, error);
}

static void *room_for(ost_workspace *space, const ost_computation *owner, size_t size) {
    if (space->owner != owner) {
        space->owner = owner;
        space->begin = space->end = 0;
    }
    return OST_RESERVE(space->memory, space->capacity, size) ? space->memory : NULL;
}

static optstate_status add_input(const mean *of, size_t index, ost_gatherer *gatherer, int64_t begin, size_t count,
                                 double *sums, void *terms, optstate_error *error) {
    const ost_tensor *input = of->computation.inputs[index];
    const bool has_vectors = of->computation.dtype == OPTSTATE_F32;
    OST_TRY(ost_gather_range(gatherer, input, NULL, begin, begin + (int64_t)count,
                             has_vectors ? input->dtype : OPTSTATE_F64, terms, error));
    if (has_vectors) {
        OST_ISA_PICK(ost_combines)->add_terms(sums, terms, input->dtype, count, of->factors[index], index == 0);
    }
    for (size_t i = 0; !has_vectors && i < count; i++) {
        const double term = of->factors[index] * ((const double *)terms)[i];
        sums[i] = index ? sums[i] + term : term;
    }
    return OPTSTATE_OK;
}

static optstate_status run_mean(const ost_computation *computation, ost_gatherer *gatherer, ost_workspace *space,
                                int64_t begin, int64_t end, void *out, optstate_error *error) {
    const mean *of = (const mean *)computation;
    double *sums = room_for(space, computation, (2 * STEP_ELEMS + SPARE_SUMS) * sizeof *sums);
    OST_NEED(sums, error);
    for (int64_t at = begin; at < end; at += STEP_ELEMS) {
        const size_t count = (size_t)OST_MIN(end - at, STEP_ELEMS);
        for (size_t i = 0; i < computation->input_count; i++) {
            OST_TRY(add_input(of, i, gatherer, at, count, sums, sums + STEP_ELEMS + SPARE_SUMS, error));
        }
        if (computation->dtype == OPTSTATE_F32) {
            OST_ISA_PICK(ost_combines)->divide((float *)out + (at - begin), sums, count, of->divisor);
            continue;
        }
        for (size_t i = 0; i < count; i++) {
            sums[i] /= of->divisor;
        }
        memcpy((double *)out + (at - begin), sums, count * sizeof *sums);
    }
    return OPTSTATE_OK;
}

optstate_status ost_computed_mean(ost_arena *arena, const ost_tensor *const *inputs, const double *factors,
                                  size_t count, double divisor, optstate_dtype dtype, ost_tensor **tensor,
                                  optstate_error *error) {
    mean *made = OST_NEW(arena, mean, 1);
    OST_NEED(made, error);
    *made = (mean){{run_mean, dtype == OPTSTATE_F64 ? OPTSTATE_F64 : OPTSTATE_F32}, factors, divisor};
    for (size_t i = 0; i < count; i++) {
        made->computation.dtype = ost_dtype_has_vectors(inputs[i]->dtype) ? made->computation.dtype : OPTSTATE_F64;
    }
    OST_TRY(seal_inputs(arena, inputs, count, &made->computation, error));
    return make_tensor(arena, &made->computation, dtype, tensor, error);
}

static optstate_status run_common(const ost_computation *computation, ost_gatherer *gatherer, ost_workspace *space,
                                  int64_t begin, int64_t end, void *out, optstate_error *error) {
    const size_t elem_bytes = optstate_dtype_bytes(computation->dtype);
    void *other = room_for(space, computation, STEP_ELEMS * elem_bytes);
    OST_NEED(other, error);
    for (int64_t at = begin; at < end; at += STEP_ELEMS) {
        const int64_t count = OST_MIN(end - at, STEP_ELEMS);
        char *first = (char *)out + (size_t)(at - begin) * elem_bytes;
        for (size_t i = 0; i < computation->input_count; i++) {
            OST_TRY(ost_gather_range(gatherer, computation->inputs[i], NULL, at, at + count, computation->dtype,
                                     i ? other : first, error));
            if (i && memcmp(first, other, (size_t)count * elem_bytes) != 0) {
                return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s", ((const common *)computation)->refusal);
            }
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_computed_common(ost_arena *arena, const ost_tensor *const *inputs, size_t count,
                                    const char *refusal, ost_tensor **tensor, optstate_error *error) {
    common *made = OST_NEW(arena, common, 1);
    OST_NEED(made && refusal, error);
    *made = (common){{run_common, inputs[0]->dtype}, refusal};
    OST_TRY(seal_inputs(arena, inputs, count, &made->computation, error));
    return make_tensor(arena, &made->computation, inputs[0]->dtype, tensor, error);
}

static int64_t window_rows(const ost_low_rank *terms) {
    return OST_MIN(OST_DIV_UP(LEFT_WINDOW_ELEMS, terms->right->shape[0]), terms->left->shape[0]);
}

uint64_t ost_low_rank_bytes(const ost_low_rank *terms) {
    return (uint64_t)(terms->right->elems + window_rows(terms) * terms->right->shape[0]) * sizeof(float);
}

/* The workspace keeps all of `right`, and after it the rows [begin, end) of `left`, which for an embedding is long. */
static optstate_status fetch_factors(const ost_low_rank *terms, ost_gatherer *gatherer, ost_workspace *space,
                                     int64_t row, optstate_error *error) {
    if (row >= space->begin && row < space->end) {
        return OPTSTATE_OK;
    }
    float *right = (float *)space->memory;
    const int64_t rank = terms->right->shape[0], end = OST_MIN(row + window_rows(terms), terms->left->shape[0]);
    const bool has_right = space->end > 0;
    space->end = 0;
    OST_TRY(has_right
                ? OPTSTATE_OK
                : ost_gather_range(gatherer, terms->right, NULL, 0, terms->right->elems, OPTSTATE_F32, right, error));
    OST_TRY(ost_gather_range(gatherer, terms->left, NULL, row * rank, end * rank, OPTSTATE_F32,
                             right + terms->right->elems, error));
    space->begin = row;
    space->end = end;
    return OPTSTATE_OK;
}

static optstate_status run_low_rank(const ost_computation *computation, ost_gatherer *gatherer, ost_workspace *space,
                                    int64_t begin, int64_t end, void *out, optstate_error *error) {
    const ost_low_rank *terms = &((const low_rank *)computation)->terms;
    const int64_t rank = terms->right->shape[0], width = terms->right->elems / rank;
    const float *right = room_for(space, computation, ost_low_rank_bytes(terms));
    OST_NEED(right, error);
    OST_TRY(ost_gather_range(gatherer, terms->base, NULL, begin, end, OPTSTATE_F32, out, error));
    for (int64_t at = begin; at < end;) {
        const int64_t row = at / width, column = at % width;
        OST_TRY(fetch_factors(terms, gatherer, space, row, error));
        const int64_t columns = OST_MIN(width - column, end - at);
        const int64_t rows = columns < width ? 1 : OST_MIN((end - at) / width, space->end - row);
        const ost_product product = {(float *)out + (at - begin),
                                     right + terms->right->elems + (row - space->begin) * rank,
                                     right + column,
                                     (size_t)rows,
                                     (size_t)columns,
                                     (size_t)rank,
                                     (size_t)width,
                                     terms->scale,
                                     terms->rounds_to};
        OST_ISA_PICK(ost_combines)->add_product(&product);
        at += rows * columns;
    }
    return OPTSTATE_OK;
}

optstate_status ost_computed_low_rank(ost_arena *arena, const ost_low_rank *terms, optstate_dtype dtype,
                                      ost_tensor **sum, optstate_error *error) {
    low_rank *made = OST_NEW(arena, low_rank, 1);
    OST_NEED(made, error);
    *made = (low_rank){{run_low_rank, OPTSTATE_F32}, *terms};
    OST_TRY(seal_inputs(arena, &terms->base, 1, &made->computation, error));
    made->terms.base = made->computation.inputs[0];
    OST_TRY(ost_tensor_sealed_copy(arena, &made->terms.left, error));
    OST_TRY(ost_tensor_sealed_copy(arena, &made->terms.right, error));
    return make_tensor(arena, &made->computation, dtype, sum, error);
}

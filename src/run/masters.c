#include "run/masters.h"

#include "base/checked.h"
#include "base/name_list.h"
#include "kernels/cast.h"
#include "state/planner.h"
#include "training/attributes.h"
#include "training/rounding.h"
#include "training/training.h"

#define MOST_SAMPLED_WEIGHTS 2048
#define SMALLEST_SAMPLE_ELEMS 512

static void compare_chunk(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                          size_t elems) {
    (void)context;
    (void)first;
    *(int64_t *)span->result += ost_count_off_master(data[0], data[1], span->tensors[0]->dtype, elems);
}

static optstate_status keep_piece(void *kept, const ost_piece *piece, optstate_error *error) {
    (void)error;
    *(ost_piece *)kept = *piece;
    return OPTSTATE_OK;
}

/* Of a tensor that has elements. */
static optstate_status find_first_piece(const ost_tensor *tensor, ost_piece *piece, optstate_error *error) {
    ost_box corner = {.ndim = tensor->ndim};
    for (int axis = 0; axis < corner.ndim; axis++) {
        corner.extent[axis] = 1;
    }
    *piece = (ost_piece){0};
    return ost_plan_overlaps(tensor, &corner, keep_piece, piece, error);
}

/* ZeRO-3's weight is its master read through a cast, so there is nothing to compare. */
static optstate_status are_comparable(const ost_tensor *weight, const ost_tensor *master, bool *comparable,
                                      optstate_error *error) {
    *comparable = weight && master && weight->elems && ost_tensor_has_shape(master, weight->ndim, weight->shape) &&
                  optstate_dtype_is_float(weight->dtype) && optstate_dtype_bytes(weight->dtype) > 1 &&
                  ost_cast_supported(weight->dtype, master->dtype) && !ost_attribute(weight, OST_ATTR_LEAVES_MASTER);
    if (*comparable) {
        ost_piece pieces[2];
        OST_TRY(find_first_piece(weight, &pieces[0], error));
        OST_TRY(find_first_piece(master, &pieces[1], error));
        *comparable = pieces[0].source != pieces[1].source || pieces[0].byte_offset != pieces[1].byte_offset;
    }
    return OPTSTATE_OK;
}

static optstate_status add_pair(ost_scan *scan, const ost_optimizer *optimizer, const ost_parameter *parameter,
                                ost_value *whole, optstate_error *error) {
    ost_arena *arena = &scan->arena;
    bool comparable = false;
    OST_TRY(are_comparable(parameter->weight, parameter->master, &comparable, error));
    if (!comparable) {
        return OPTSTATE_OK;
    }
    const char *name = ost_parameter_weight_name(arena, parameter);
    const ost_subject *about = ost_arena_copy(arena, &(ost_subject){name}, sizeof *about);
    OST_NEED(name && about, error);
    if (!scan->sample_elems) {
        const char *master = ost_parameter_state_name(arena, optimizer, parameter, "master");
        ost_value *weight = ost_value_string(arena, name);
        OST_NEED(master && ost_map_put(arena, whole, weight, weight) && ost_map_set(arena, whole, master, weight),
                 error);
    }
    return ost_scan_add(scan, parameter->weight, parameter->master, about, error);
}

optstate_status ost_masters_list(ost_state *state, int64_t sample_elems, ost_scan *scan, const ost_value **covered,
                                 optstate_error *error) {
    ost_training *training = NULL;
    ost_value *whole = ost_value_new(&scan->arena, OPTSTATE_MAP);
    OST_NEED(*covered = whole, error);
    OST_TRY(ost_training_of(state, &training, error));
    size_t count = 0;
    for (size_t o = 0; o < training->optimizer_count; o++) {
        count += training->optimizers[o].count;
    }
    const size_t stride = sample_elems ? count / MOST_SAMPLED_WEIGHTS + 1 : 1;
    scan->visit = compare_chunk;
    scan->result_bytes = sizeof(int64_t);
    scan->sample_elems =
        sample_elems ? OST_MAX(sample_elems / OST_SAMPLES_A_JOB / (int64_t)(count + 1), SMALLEST_SAMPLE_ELEMS) : 0;
    for (size_t o = 0; o < training->optimizer_count; o++) {
        const ost_optimizer *optimizer = &training->optimizers[o];
        for (size_t i = 0; i < optimizer->count; i += stride) {
            OST_TRY(add_pair(scan, optimizer, &optimizer->parameters[i], whole, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_masters_judge(const ost_scan *scan, optstate_error *error) {
    ost_name_list names = {0};
    const ost_span *first = NULL;
    const ost_subject *last = NULL;
    for (const ost_span *span = scan->spans; scan->count && span < scan->spans + scan->count; span++) {
        if (*(const int64_t *)span->result && span->subject != last) {
            first = first ? first : span;
            last = span->subject;
            ost_name_list_add(&names, last->name);
        }
    }
    if (!first) {
        return OPTSTATE_OK;
    }
    ost_piece pieces[2];
    OST_TRY(find_first_piece(first->tensors[0], &pieces[0], error));
    OST_TRY(find_first_piece(first->tensors[1], &pieces[1], error));
    return OST_FAIL(error, OPTSTATE_CORRUPT,
                    "weights in %s disagree with their masters, which start in %s: %s. The files are from two "
                    "different saves, or the weights were changed after the last step",
                    pieces[0].source ? pieces[0].source->path : "the state",
                    pieces[1].source ? pieces[1].source->path : "the state", ost_name_list_text(&names));
}

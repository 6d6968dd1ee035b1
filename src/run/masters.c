#include "run/masters.h"

#include "base/checked.h"
#include "base/name_list.h"
#include "base/text.h"
#include "kernels/cast.h"
#include "state/planner.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/rounding.h"

#define MOST_SAMPLED_WEIGHTS 4096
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
                  ost_cast_supported(weight->dtype, master->dtype) && !ost_attribute(weight, OST_ATTR_ALIAS_OF) &&
                  !ost_attribute(weight, OST_ATTR_LEAVES_MASTER);
    if (*comparable) {
        ost_piece pieces[2];
        OST_TRY(find_first_piece(weight, &pieces[0], error));
        OST_TRY(find_first_piece(master, &pieces[1], error));
        *comparable = pieces[0].source != pieces[1].source || pieces[0].byte_offset != pieces[1].byte_offset;
    }
    return OPTSTATE_OK;
}

static optstate_status pair_by_name(ost_state *state, ost_arena *arena, const ost_value **masters,
                                    optstate_error *error) {
    ost_value *pairs = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(*masters = pairs, error);
    const bool is_usual = state->root->count == 2 + (size_t)(ost_map_get(state->root, "trainer") != NULL);
    for (size_t i = 0; ost_tree_find(state->root, "optimizer/state") && is_usual && i < state->leaves->count; i++) {
        ost_value *weight = state->leaves->keys[i];
        const char *name = ost_starts_with(weight->text, "model/") ? ost_master_name(arena, weight->text) : "";
        OST_NEED(name && (!ost_map_get(state->leaves, name) ||
                          ost_map_put(arena, pairs, weight, ost_value_string(arena, name))),
                 error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_masters_list(ost_state *state, int64_t sample_elems, ost_scan *scan, const ost_value **covered,
                                 optstate_error *error) {
    const ost_value *masters = NULL;
    ost_value *whole = ost_value_new(&scan->arena, OPTSTATE_MAP);
    OST_NEED(*covered = whole, error);
    OST_TRY(pair_by_name(state, &scan->arena, &masters, error));
    const size_t count = ost_value_count(masters);
    const size_t stride = sample_elems ? count / MOST_SAMPLED_WEIGHTS + 1 : 1;
    scan->visit = compare_chunk;
    scan->result_bytes = sizeof(int64_t);
    scan->sample_elems =
        sample_elems ? OST_MAX(sample_elems / OST_SAMPLES_A_JOB / (int64_t)(count + 1), SMALLEST_SAMPLE_ELEMS) : 0;
    for (size_t i = 0; i < count; i += stride) {
        ost_value *name = masters->keys[i];
        const ost_tensor *weight = ost_value_as_tensor(ost_map_find(state->leaves, name));
        const ost_tensor *master = ost_value_as_tensor(ost_map_find(state->leaves, masters->items[i]));
        bool comparable = false;
        OST_TRY(are_comparable(weight, master, &comparable, error));
        if (comparable) {
            const ost_subject *about = ost_arena_copy(&scan->arena, &(ost_subject){name->text}, sizeof *about);
            OST_NEED(about && (sample_elems || (ost_map_put(&scan->arena, whole, name, name) &&
                                                ost_map_put(&scan->arena, whole, masters->items[i], name))),
                     error);
            OST_TRY(ost_scan_add(scan, weight, master, about, error));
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

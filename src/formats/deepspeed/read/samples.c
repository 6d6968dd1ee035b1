#include "formats/deepspeed/read/samples.h"

#include <string.h>

#include "base/checked.h"
#include "kernels/cast.h"

optstate_status ost_dsr_rounds_to(ost_gatherer *gatherer, const ost_tensor *master, int64_t master_begin,
                                  const ost_tensor *weight, int64_t weight_begin, int64_t count, bool *same,
                                  optstate_error *error) {
    double rounded[OST_DSR_SAMPLE_ELEMS];
    double stored[OST_DSR_SAMPLE_ELEMS];
    const optstate_dtype dtype = weight->dtype;
    const size_t element_bytes = optstate_dtype_bytes(dtype);
    *same = element_bytes <= sizeof(double) && ost_cast_supported(dtype, master->dtype) &&
            count <= master->elems - master_begin && count <= weight->elems - weight_begin;
    for (int64_t done = 0; done < count && *same; done += OST_DSR_SAMPLE_ELEMS) {
        const int64_t elems = OST_MIN(count - done, OST_DSR_SAMPLE_ELEMS);
        const int64_t in_master = master_begin + done;
        const int64_t in_weight = weight_begin + done;
        OST_TRY(ost_gather_range(gatherer, master, NULL, in_master, in_master + elems, dtype, rounded, error));
        OST_TRY(ost_gather_range(gatherer, weight, NULL, in_weight, in_weight + elems, dtype, stored, error));
        *same = memcmp(rounded, stored, (size_t)elems * element_bytes) == 0;
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_samples_round_to(ost_gatherer *gatherer, const ost_tensor *master, int64_t master_begin,
                                         const ost_tensor *weight, bool *same, optstate_error *error) {
    const int64_t count = OST_MIN(weight->elems, OST_DSR_SAMPLE_ELEMS);
    const int64_t last = weight->elems - count;
    const int64_t starts[] = {0, last / 2, last};
    *same = true;
    for (size_t i = 0; i < (last ? OST_COUNT_OF(starts) : 1) && *same; i++) {
        OST_TRY(ost_dsr_rounds_to(gatherer, master, master_begin + starts[i], weight, starts[i], count, same, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_is_zero(ost_gatherer *gatherer, const ost_tensor *tensor, int64_t begin, int64_t end,
                                bool *zero, optstate_error *error) {
    float values[OST_DSR_SAMPLE_ELEMS];
    *zero = true;
    for (; begin < end && *zero; begin += OST_DSR_SAMPLE_ELEMS) {
        const int64_t elems = OST_MIN(end - begin, OST_DSR_SAMPLE_ELEMS);
        OST_TRY(ost_gather_range(gatherer, tensor, NULL, begin, begin + elems, OPTSTATE_F32, values, error));
        for (int64_t i = 0; i < elems; i++) {
            *zero = *zero && values[i] == 0;
        }
    }
    return OPTSTATE_OK;
}

/* Judges the span [begin, end) by a sample of each member in it. Members before `first` end before it. */
static optstate_status judge_span(ost_gatherer *gatherer, const ost_dsr_agreement *agreement, size_t first,
                                  int64_t begin, int64_t end, size_t *compared, size_t *different,
                                  optstate_error *error) {
    for (size_t i = first; i < agreement->count && agreement->members[i].begin < end; i++) {
        const ost_dsr_member *member = &agreement->members[i];
        const int64_t from = OST_MAX(begin, member->begin);
        const int64_t to = OST_MIN(end, member->begin + member->weight->elems);
        bool same = true;
        if (from < to) {
            OST_TRY(ost_dsr_rounds_to(gatherer, agreement->master, from, member->weight, from - member->begin,
                                      OST_MIN(to - from, OST_DSR_SAMPLE_ELEMS), &same, error));
            *compared += 1;
            *different += !same;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_check_agreement(ost_gatherer *gatherer, const ost_dsr_agreement *agreement,
                                        optstate_error *error) {
    const ost_dsr_flat *flat = agreement->flat;
    const ost_dsr_span *foreign = NULL;
    bool any_agrees = false;
    size_t first = 0;
    for (size_t s = 0; s < flat->count && first < agreement->count; s++) {
        const int64_t begin = (int64_t)s * flat->span_elems;
        size_t compared = 0;
        size_t different = 0;
        while (first < agreement->count &&
               agreement->members[first].begin + agreement->members[first].weight->elems <= begin) {
            first++;
        }
        OST_TRY(judge_span(gatherer, agreement, first, begin, begin + flat->span_elems, &compared, &different, error));
        if (2 * different > compared) {
            foreign = foreign ? foreign : &flat->spans[s];
        } else {
            any_agrees = any_agrees || compared > 0;
        }
    }
    if (!foreign || (agreement->ranks_only && !any_agrees)) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(
        error, OPTSTATE_CORRUPT,
        "the fp32 masters in %s do not round to the weights in %s: the files are from two different saves%s",
        foreign->source->path, agreement->model_path,
        any_agrees ? ", or that one is another rank's" : ", or the weights were changed after the last step");
}

static optstate_status run_check(const void *context, ost_progress *progress, optstate_error *error) {
    ost_gatherer gatherer = {0};
    (void)progress;
    const optstate_status status = ost_dsr_check_agreement(&gatherer, context, error);
    ost_gatherer_release(&gatherer);
    return status;
}

optstate_status ost_dsr_defer_agreement(ost_state *state, const ost_dsr_agreement *agreement, optstate_error *error) {
    ost_dsr_agreement *kept = ost_arena_copy(&state->arena, agreement, sizeof *agreement);
    OST_NEED(kept, error);
    kept->ranks_only = true;
    return ost_state_add_check(state, &(ost_check){run_check, kept, .spares_weights = true}, error);
}

#include "formats/native/roundings.h"

#include "base/hash.h"
#include "kernels/cast.h"
#include "kernels/finite.h"
#include "state/scan.h"

#define SAMPLE_ELEMS 16

static const optstate_dtype HALVES[] = {OPTSTATE_BF16, OPTSTATE_F16};

/* There is one for each share. */
typedef struct candidate {
    uint64_t samples[OST_COUNT_OF(HALVES)];       /* a hash of its size and a few elements, as each of those dtypes */
    struct candidate *next[OST_COUNT_OF(HALVES)]; /* master with the same sample */
    struct candidate *master;
    atomic_bool differs;
} candidate;

typedef struct search {
    ost_part *part;
    ost_scan samples;
    ost_scan proofs;
    candidate *candidates;
} search;

static bool is_master(const ost_share *share) {
    return share->twin < 0 && share->view->dtype == OPTSTATE_F32;
}

static bool is_weight(const ost_share *share) {
    return share->twin < 0 && ost_may_be_rounding(share->view->dtype);
}

static void hash_sample(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                        size_t elems) {
    (void)context;
    uint64_t *hashes = span->result;
    for (size_t half = 0; half < OST_COUNT_OF(HALVES); half++) {
        uint16_t rounded[OST_SAMPLES_A_JOB * SAMPLE_ELEMS];
        ost_cast(rounded, HALVES[half], data[0], span->tensors[0]->dtype, elems);
        hashes[half] = ost_hash(rounded, elems * sizeof *rounded, (uint64_t)(span->tensors[0]->elems + first));
    }
}

/* Only of shares for which there is one of the other kind with as many elements. */
static optstate_status take_samples(search *work, optstate_error *error) {
    const ost_part *part = work->part;
    ost_arena *arena = &work->samples.arena;
    ost_value *sizes[] = {ost_value_new(arena, OPTSTATE_MAP), ost_value_new(arena, OPTSTATE_MAP)};
    for (const ost_share *share = part->shares; share < part->shares + part->share_count; share++) {
        if (is_master(share) || is_weight(share)) {
            ost_value *elems = ost_value_int(arena, share->view->elems);
            OST_NEED(ost_map_put(arena, sizes[is_master(share)], elems, elems), error);
        }
    }
    for (size_t i = 0; i < part->share_count; i++) {
        const ost_share *share = &part->shares[i];
        if ((is_master(share) || is_weight(share)) && ost_map_get_int(sizes[is_weight(share)], share->view->elems)) {
            OST_TRY(ost_scan_add(&work->samples, share->view, NULL, &work->candidates[i], error));
        }
    }
    OST_TRY(ost_part_scan(&work->samples, &part->options.work, error));
    for (size_t i = 0; i < work->samples.count; i++) {
        const ost_span *span = &work->samples.spans[i];
        for (size_t half = 0; half < OST_COUNT_OF(HALVES); half++) {
            ((candidate *)span->subject)->samples[half] += ((const uint64_t *)span->result)[half];
        }
    }
    return OPTSTATE_OK;
}

/* Of several masters with one sample, such as those of norms that are all ones, the first weight takes the first. */
static optstate_status pair_up(search *work, size_t half, optstate_error *error) {
    const ost_part *part = work->part;
    ost_arena *arena = &work->samples.arena;
    ost_value *firsts = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = part->share_count; i-- > 0;) {
        candidate *master = &work->candidates[i];
        if (is_master(&part->shares[i]) && master->samples[half]) {
            const ost_value *later = ost_map_get_int(firsts, (int64_t)master->samples[half]);
            master->next[half] = later ? &work->candidates[later->integer] : master;
            OST_NEED(ost_map_put(arena, firsts, ost_value_int(arena, (int64_t)master->samples[half]),
                                 ost_value_int(arena, (int64_t)i)),
                     error);
        }
    }
    for (size_t i = 0; i < part->share_count; i++) {
        const ost_share *share = &part->shares[i];
        candidate *weight = &work->candidates[i];
        ost_value *first = ost_map_get_int(firsts, (int64_t)weight->samples[half]);
        const ost_tensor *master = first ? part->shares[first->integer].view : NULL;
        if (master && is_weight(share) && share->view->dtype == HALVES[half] && master->elems == share->view->elems) {
            weight->master = &work->candidates[first->integer];
            first->integer = weight->master->next[half] - work->candidates;
            OST_TRY(ost_scan_add(&work->proofs, share->view, master, weight, error));
        }
    }
    return OPTSTATE_OK;
}

/* How a NaN or an overflow is cast is no part of the format, so a weight that has one is stored. */
static void compare_chunk(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                          size_t elems) {
    (void)context;
    (void)first;
    const size_t size = elems * sizeof(uint16_t);
    if (memcmp(data[0], data[1], size) != 0 ||
        ost_has_refused_number(data[0], size, span->tensors[0]->dtype, OST_REFUSE_NOT_FINITE)) {
        ((candidate *)span->subject)->differs = true;
    }
}

static bool is_known_to_differ(const ost_span *span) {
    return ((const candidate *)span->subject)->differs;
}

static optstate_status find(search *work, optstate_error *error) {
    ost_part *part = work->part;
    OST_NEED(work->candidates = OST_NEW(&work->samples.arena, candidate, part->share_count), error);
    OST_TRY(take_samples(work, error));
    for (size_t half = 0; half < OST_COUNT_OF(HALVES); half++) {
        OST_TRY(pair_up(work, half, error));
    }
    OST_TRY(ost_part_scan(&work->proofs, &part->options.work, error));
    for (size_t i = 0; i < part->share_count; i++) {
        const candidate *weight = &work->candidates[i];
        part->shares[i].twin =
            weight->master && !weight->differs ? weight->master - work->candidates : part->shares[i].twin;
    }
    return OPTSTATE_OK;
}

optstate_status ost_part_find_roundings(ost_part *part, optstate_error *error) {
    search work = {part,
                   {hash_sample, .result_bytes = sizeof work.candidates->samples, .sample_elems = SAMPLE_ELEMS},
                   {compare_chunk, .is_settled = is_known_to_differ}};
    const optstate_status status = find(&work, error);
    ost_scan_release(&work.samples);
    ost_scan_release(&work.proofs);
    return status;
}

/* Comparing weights with their masters. A weight is its master rounded to nearest even, which tells whose master a
 * run of a flat buffer is, and whether two files are from one save. All tensors here must be sealed. */
#ifndef OST_DEEPSPEED_SAMPLES_H
#define OST_DEEPSPEED_SAMPLES_H

#include "formats/deepspeed/read/flat.h"
#include "state/transfer.h"

/* How many elements of a run stand for it. */
#define OST_DSR_SAMPLE_ELEMS 1024

/* Whether `count` elements of the master, from `master_begin`, round to those of the weight from `weight_begin`. */
OST_FALLIBLE ost_dsr_rounds_to(ost_gatherer *gatherer, const ost_tensor *master, int64_t master_begin,
                               const ost_tensor *weight, int64_t weight_begin, int64_t count, bool *same,
                               optstate_error *error);
/* The same for all of a weight, judged by its start, middle and end. */
OST_FALLIBLE ost_dsr_samples_round_to(ost_gatherer *gatherer, const ost_tensor *master, int64_t master_begin,
                                      const ost_tensor *weight, bool *same, optstate_error *error);
/* Whether the elements [begin, end) of a floating tensor are all zero. */
OST_FALLIBLE ost_dsr_is_zero(ost_gatherer *gatherer, const ost_tensor *tensor, int64_t begin, int64_t end, bool *zero,
                             optstate_error *error);

/* A weight of the model file, and where its master starts in a flat buffer of stage 1 or 2. */
typedef struct ost_dsr_member {
    const ost_tensor *weight;
    int64_t begin;
} ost_dsr_member;

typedef struct ost_dsr_agreement {
    const char *model_path;
    const ost_dsr_flat *flat;
    const ost_tensor *master;      /* all of the flat */
    const ost_dsr_member *members; /* in the flat's order */
    size_t count;
    bool ranks_only; /* a model file that disagrees with all ranks alike is no finding */
} ost_dsr_agreement;

/* OPTSTATE_CORRUPT, naming the file, if most weights in some rank's span are not their masters. It takes most, since a
 * training script may change a weight between the step and the save. */
OST_FALLIBLE ost_dsr_check_agreement(ost_gatherer *gatherer, const ost_dsr_agreement *agreement, optstate_error *error);
/* Leaves the comparison of the ranks to `verify` and `convert`, which compare each weight with its master by
 * themselves. The struct is copied; what it points to is not. */
OST_FALLIBLE ost_dsr_defer_agreement(ost_state *state, const ost_dsr_agreement *agreement, optstate_error *error);

#endif

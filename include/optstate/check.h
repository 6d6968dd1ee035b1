/* Reading all of an opened state: to find damage, to compare it with another, or to describe its numbers. Each runs on
 * threads, in the memory that `options` allow. `options` may be NULL. All test the checksums of what they read. */
#ifndef OPTSTATE_CHECK_H
#define OPTSTATE_CHECK_H

#include "optstate/state.h"

typedef struct optstate_verify_report {
    const optstate_value *damage; /* a list of messages, which belongs to the state; empty if all is well */
    bool has_checksums;           /* if the files have none, a flipped bit in a tensor cannot show */
} optstate_verify_report;

/* Reads every tensor and tests every checksum that the files have. Damage is reported, and is no failure of the call.
 * Replicas that differ are added to the state's warnings. */
OPTSTATE_FALLIBLE optstate_verify(optstate_state *state, const optstate_work_options *options,
                                  optstate_verify_report *report, optstate_error *error);

typedef struct optstate_diff_options {
    /* With either of these, floating numbers agree where |a - b| <= atol + rtol * |b|. By default, bit for bit. */
    double atol;
    double rtol;
    optstate_work_options work;
    bool ignore_crcs; /* compare zip entries whose CRC shows them to be damaged */
    /* If not NULL, gets a list, which belongs to `a`, with a map for each difference: "name", "max_abs", and
     * "relative", the norm of a - b over that of b. The largest "relative" is first. Those that have no size, such as a
     * name that one side lacks, are last, with None for both. */
    const optstate_value **ranking;
    size_t top; /* if not 0, the list has at most so many, and tensors are taken before other values */
} optstate_diff_options;

/* `differences` gets a map from each name that differs to a sentence that says how, which belongs to `a`. Layout,
 * attributes and everything under trainer/framework are not compared. */
OPTSTATE_FALLIBLE optstate_diff(optstate_state *a, optstate_state *b, const optstate_diff_options *options,
                                const optstate_value **differences, optstate_error *error);

/* `stats` gets a map, which belongs to the state, from each tensor's name to a map of
 *   "min", "max", "norm"   over its finite elements; None where it has none
 *   "nan", "inf"           counts
 *   "flags"                a list of sentences on what no healthy run holds, such as a negative second moment
 * A tensor of packed 4-bit floats is left out. */
OPTSTATE_FALLIBLE optstate_stats(optstate_state *state, const optstate_work_options *options,
                                 const optstate_value **stats, optstate_error *error);

/* `measures` gets a map, which belongs to `state`, from the key of each floating weight of its model to a map of
 *   "elements"
 *   "norm"            of its master if it has one
 *   "update"          the norm of its change since `before`, which may be NULL; or None
 *   "second_moment"   the mean of its optimizer's, or None
 * Each is infinite where an element is not finite. Buffers and the second names of tied weights are left out. So is
 * what matches none of the globs `include`, by key or by full name, unless that list is NULL or empty. */
OPTSTATE_FALLIBLE optstate_measure_weights(optstate_state *state, optstate_state *before, const char *const *include,
                                           const optstate_work_options *options, const optstate_value **measures,
                                           optstate_error *error);

#endif

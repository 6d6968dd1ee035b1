/* Whether two sets of files in one folder hold one model's weights, or those of two saves. */
#ifndef OST_TRAINING_LIKENESS_H
#define OST_TRAINING_LIKENESS_H

#include "state/tensor.h"

typedef struct ost_likeness {
    size_t compared;       /* weights that both have, under one name and in one shape */
    size_t unmatched;      /* other weights of the copy, empty ones aside */
    const char *different; /* the key of the first whose values are not the same; NULL if there is none */
} ost_likeness;

/* Samples each tensor of the flat map `copy` against those of `tree` whose names end in its key, wrappers' prefixes
 * aside. One that agrees is enough, and either may be a rounding of the other. Tensors of both are sealed in `arena`.
 */
OST_FALLIBLE ost_weights_compare(ost_arena *arena, ost_value *tree, const ost_value *copy, ost_likeness *likeness,
                                 optstate_error *error);

static inline bool ost_likeness_is_proved(const ost_likeness *likeness) {
    return !likeness->different && (likeness->compared || !likeness->unmatched);
}

#endif

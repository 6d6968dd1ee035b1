/* Which tensors show that a run has diverged: weights, optimizer state and tables' rows.
 *
 * A tensor that may be a mask or a best loss, such as a frozen parameter or a weight of unknown role, may be infinite
 * but not NaN. Buffers and whatever else a state holds may be either. */
#ifndef OST_TRAINING_HEALTH_H
#define OST_TRAINING_HEALTH_H

#include "kernels/finite.h"
#include "state/state.h"

typedef struct ost_health_rules {
    struct ost_health_rule *rules;
    size_t count;
    size_t capacity;
} ost_health_rules;

/* It reads no tensor, so the state may be one rank's part. */
OST_FALLIBLE ost_health_rules_of(ost_arena *arena, const ost_state *state, ost_health_rules *rules,
                                 optstate_error *error);
ost_refused_numbers ost_health_refuses(const ost_health_rules *rules, const ost_tensor *tensor);

#endif

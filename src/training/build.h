/* The tree that readers of a framework's checkpoint fill. Each map is made on first use; NULL when memory runs out. */
#ifndef OST_TRAINING_BUILD_H
#define OST_TRAINING_BUILD_H

#include "training/training.h"

static inline ost_value *ost_state_model(ost_state *state) {
    return ost_map_branch(&state->arena, state->root, OST_MODEL);
}

static inline ost_value *ost_state_optimizer(ost_state *state) {
    return ost_map_branch(&state->arena, state->root, OST_OPTIMIZER);
}

/* optimizer/state/<parameter> */
static inline ost_value *ost_state_moments(ost_state *state, const char *parameter) {
    return ost_map_branch(&state->arena, ost_map_branch(&state->arena, ost_state_optimizer(state), "state"), parameter);
}

static inline ost_value *ost_state_trainer(ost_state *state) {
    return ost_map_branch(&state->arena, state->root, OST_TRAINER);
}

#endif

/* What the writers for stock PyTorch, `torch` and `dcp`, do alike. */
#ifndef OST_TRAINING_PYTORCH_TARGET_H
#define OST_TRAINING_PYTORCH_TARGET_H

#include "state/state.h"

/* Gives the tree to write for a finished state. In it, tied weights are one ost_tensor, and the optimizer's groups have
 * the switches that its torch.optim class expects. What the class needs beyond those, and what the files cannot hold,
 * goes to the state's warnings. */
OST_FALLIBLE ost_pytorch_prepare(ost_state *state, ost_value **root, optstate_error *error);
/* Warns of the objects that OST_TORCH_OBJECTS_AS_DATA turns into dictionaries. */
OST_FALLIBLE ost_pytorch_warn_of_objects(ost_state *state, optstate_error *error);

#endif

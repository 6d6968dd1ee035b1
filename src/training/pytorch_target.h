/* What the writers for stock PyTorch, `torch` and `dcp`, do alike. */
#ifndef OST_TRAINING_PYTORCH_TARGET_H
#define OST_TRAINING_PYTORCH_TARGET_H

#include "base/name_list.h"
#include "codecs/torch_objects.h"
#include "state/state.h"

/* Gives the tree to write for a finished state. In it, tied weights are one ost_tensor, and the optimizer's groups have
 * the switches that its torch.optim class expects. What the class needs beyond those, and what the files cannot hold,
 * goes to the state's warnings. */
OST_FALLIBLE ost_pytorch_prepare(ost_state *state, ost_value **root, optstate_error *error);
/* Lists the entries of that tree whose loading takes at least `trust`. */
void ost_pytorch_list_entries(const ost_value *root, ost_torch_trust trust, ost_name_list *entries);
/* People convert a stranger's file to be rid of its code, so objects that are not known to be plain data are an error.
 */
OST_FALLIBLE ost_pytorch_refuse_code(const ost_value *root, optstate_error *error);

#endif

/* DCP's writer, for a format that has distributed checkpoints inside its folder. */
#ifndef OST_FORMATS_DCP_WRITE_H
#define OST_FORMATS_DCP_WRITE_H

#include "state/output.h"
#include "state/state.h"

/* Writes `root`, a part of what ost_pytorch_prepare gave, into the subfolder `folder`. */
OST_FALLIBLE ost_dcp_write_subfolder(ost_state *state, ost_value *root, const char *folder, ost_output *output,
                                     optstate_error *error);
/* The same for a tree whose objects the caller trusts. `folder` is NULL for the destination itself. */
OST_FALLIBLE ost_dcp_write_tree(ost_state *state, ost_value *root, const char *folder, ost_output *output,
                                optstate_error *error);

#endif

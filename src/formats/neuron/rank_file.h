/* One rank's file. With xser, each tensor in X.pt is a reference to the file X.pt.tensors/tensor_<n>.pt. */
#ifndef OST_FORMATS_NEURON_RANK_FILE_H
#define OST_FORMATS_NEURON_RANK_FILE_H

#include "state/output.h"
#include "state/state.h"

/* "<part>/dp_rank_00_tp_rank_00_pp_rank_00.pt", or NULL when memory runs out. */
char *ost_neuron_rank_file_name(ost_arena *arena, const char *part, int dp_rank, int tp_rank, int pp_rank);

/* Gives the file's dictionary with tensors in place of any references, each marked as written by `rank`. */
OST_FALLIBLE ost_neuron_rank_file_read(ost_state *state, const char *path, int rank, ost_value **root,
                                       optstate_error *error);
OST_FALLIBLE ost_neuron_rank_file_write(ost_output *output, const char *name, const ost_value *root, bool xser,
                                        optstate_error *error);

#endif

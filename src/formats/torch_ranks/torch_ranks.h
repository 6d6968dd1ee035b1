/* A folder in which each rank called torch.save on its own state, with DTensors or ShardedTensors in it. */
#ifndef OST_FORMATS_TORCH_RANKS_H
#define OST_FORMATS_TORCH_RANKS_H

#include "codecs/torch_shards.h"

/* One tree from those of `files`, which are in the order of their ranks. What the ranks hold alike is there once, and
 * anything else but their shards is a map by rank. */
OST_FALLIBLE ost_torch_ranks_join(ost_state *state, ost_arena *scratch, const ost_torch_file *files, size_t count,
                                  ost_value **tree, optstate_error *error);

#endif

/* Joining the torch.save files in which ranks saved their own parts of DTensors or ShardedTensors. */
#ifndef OST_CODECS_TORCH_SHARDS_H
#define OST_CODECS_TORCH_SHARDS_H

#include "codecs/torch_shard_nodes.h"

/* ost_torch_load_many, but such a tensor becomes a shard: a tensor of the global shape, with gaps for the other ranks.
 */
OST_FALLIBLE ost_torch_load_shards(ost_state *state, ost_arena *scratch, const char *const *paths, size_t count,
                                   ost_torch_file *files, optstate_error *error);
/* For the pickle's reader. NULL when memory runs out. */
ost_value *ost_shard_value(ost_arena *arena, const ost_shard_node *node);
/* False for NULL. */
bool ost_is_shard(const ost_tensor *tensor);

/* Start from {0}. */
typedef struct ost_shard_join {
    ost_tensor *whole;
    bool is_sharded;
    int64_t filled; /* along the axis of shards whose mesh is not understood */
    int shards;     /* of those: the first rank that starts over as a replica, or 0 */
} ost_shard_join;

/* Adds a shard, or a plain tensor as a replica. The ranks come in order. The caller names the file and the tensor. */
OST_FALLIBLE ost_shard_join_add(ost_arena *arena, ost_shard_join *join, ost_tensor *part, int rank,
                                optstate_error *error);

/* A deep copy with tensors of its own, which outlives the arena of `value`. */
OST_FALLIBLE ost_torch_keep(ost_arena *arena, const ost_value *value, ost_value **kept, optstate_error *error);

#endif

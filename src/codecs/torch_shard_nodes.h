/* PyTorch's DTensor and ShardedTensor in the pickle of a torch.save file. */
#ifndef OST_CODECS_TORCH_SHARD_NODES_H
#define OST_CODECS_TORCH_SHARD_NODES_H

#include "codecs/pickle_graph.h"
#include "codecs/torch_file.h"

typedef struct ost_shard_node {
    ost_tensor *whole; /* of the global shape, with this rank's pieces. NULL for a node of any other class */
    ost_value *local;  /* the rank's own tensor, where it has exactly one */
    int unplaced_axis; /* not -1 if the mesh is not understood. `local` then lies somewhere on this axis */
    const char *fault; /* why its pieces are not known, or NULL */
} ost_shard_node;

/* Adds what it sees of the ranks to `mesh`. */
OST_FALLIBLE ost_shard_node_read(ost_pickle_builder *builder, const ost_node *node, ost_torch_mesh *mesh,
                                 ost_shard_node *shard, optstate_error *error);

#endif

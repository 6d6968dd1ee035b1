/* What the two forms of a torch.save file have in common: a pickle whose persistent ids name storages. */
#ifndef OST_CODECS_TORCH_TENSORS_H
#define OST_CODECS_TORCH_TENSORS_H

#include "codecs/pickle_graph.h"
#include "codecs/torch_file.h"

/* A view whose strides repeat its storage's elements may be this large. */
#define OST_TORCH_MAX_EXPANDED_BYTES (16 * OST_GIB)

/* The storages that a pickle names. The file's reader finds each one's source and offset. */
typedef struct ost_torch_storages {
    ost_value *keys; /* a map, in the order of `storages`, to the size of an element */
    ost_torch_storage *storages;
} ost_torch_storages;

/* The storages go to `scratch`, and their keys to the graph's arena. */
OST_FALLIBLE ost_torch_list_storages(ost_pickle_graph *graph, ost_arena *scratch, ost_torch_storages *listed,
                                     optstate_error *error);
/* Once the storages are found, fills in the file's root, views and warning. */
OST_FALLIBLE ost_torch_build(ost_pickle_graph *graph, ost_arena *lasting, ost_arena *scratch, ost_torch_file *file,
                             optstate_error *error);

/* "FloatStorage" and so on, or NULL for the newer dtypes, whose storages are untyped. */
const char *ost_torch_storage_class(optstate_dtype dtype);
/* The dtype of a global such as torch.float16, or OPTSTATE_DTYPE_NONE. */
optstate_dtype ost_torch_dtype_of_node(const ost_node *node);

#endif

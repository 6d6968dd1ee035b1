/* Pickling DTensors as FSDP saves them: rows cut over the last axis of a mesh, and replicas over the first.
 *
 * The fields of a mesh are private, and change between versions of PyTorch. A dialect is plain data that says which of
 * them one version has. Of the objects that it was read from, no code is ever written. */
#ifndef OST_CODECS_TORCH_DTENSOR_H
#define OST_CODECS_TORCH_DTENSOR_H

#include "codecs/pickle_graph.h"

/* The version whose fields are written without a dialect. */
#define OST_DTENSOR_TORCH "2.13"

/* From a DTensor's class and spec. NULL when memory runs out. */
ost_value *ost_dtensor_dialect(ost_arena *arena, const ost_node *class, const ost_node *spec);

/* Set the fields down to `shards`. */
typedef struct ost_dtensor_writer {
    ost_arena *arena;         /* for the objects */
    ost_arena *lasting;       /* for the tensors in them */
    const ost_value *dialect; /* NULL for OST_DTENSOR_TORCH, on whatever device that is built for */
    int rank;
    int ranks;
    int shards;             /* it divides `ranks` */
    ost_value *spec_fields; /* those that all its tensors share */
} ost_dtensor_writer;

/* The object that holds the rank's rows of `whole`. */
OST_FALLIBLE ost_dtensor_object(ost_dtensor_writer *writer, const ost_tensor *whole, ost_value **object,
                                optstate_error *error);

#endif

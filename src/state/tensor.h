/* Tensors as pieces. A tensor holds no data: it says where each box of it is stored. */
#ifndef OST_STATE_TENSOR_H
#define OST_STATE_TENSOR_H

#include "state/box.h"
#include "state/source.h"

/* The checksummed run of a file that a piece lies in. */
typedef struct ost_blocks {
    uint64_t data_offset;
    uint64_t data_bytes;
    uint64_t digests_offset;
} ost_blocks;

typedef struct ost_piece {
    ost_box box;
    int64_t strides[OPTSTATE_MAX_DIMS]; /* in elements; none is negative */
    const ost_source *source;
    uint64_t byte_offset; /* of the box's first element */
    optstate_dtype dtype; /* as stored */
    int rank;             /* that wrote it, or -1. Where pieces overlap, the lowest wins */
    ost_blocks blocks;    /* where the source has block checksums */
} ost_piece;

typedef optstate_status (*ost_piece_fn)(void *context, const ost_piece *piece, optstate_error *error);

struct optstate_tensor {
    optstate_dtype dtype;
    int ndim;
    const int64_t *shape;
    int64_t elems;
    ost_value *attributes;         /* a map, or NULL; training/attributes.h has the keys */
    struct ost_whole_piece *whole; /* at most one of these two is set; both are reached through state/planner.h */
    struct ost_piece_table *pieces;
    struct ost_held *held; /* what optstate_tensor_add_piece was given, for a save */
    /* If set, the pieces stay on disk, and this visits at least those that touch `box`. They are disjoint. */
    optstate_status (*find_pieces)(const ost_tensor *tensor, const ost_box *box, ost_piece_fn visit, void *context,
                                   optstate_error *error);
    void *finder;
};

/* Refuses a shape that is negative, has too many axes or overflows. */
OST_FALLIBLE ost_tensor_create(ost_arena *arena, optstate_dtype dtype, int ndim, const int64_t *shape,
                               ost_tensor **tensor, optstate_error *error);
/* Checks that the piece lies inside both the tensor and its source. An empty piece is dropped. */
OST_FALLIBLE ost_tensor_add(ost_arena *arena, ost_tensor *tensor, const ost_piece *piece, optstate_error *error);
/* A tensor stored whole. `strides` is NULL for row-major. */
OST_FALLIBLE ost_tensor_stored(ost_arena *arena, optstate_dtype dtype, int ndim, const int64_t *shape,
                               const int64_t *strides, const ost_source *source, uint64_t byte_offset,
                               ost_tensor **tensor, optstate_error *error);
/* A small tensor, copied into the arena. */
OST_FALLIBLE ost_tensor_literal(ost_arena *arena, optstate_dtype dtype, int ndim, const int64_t *shape,
                                const void *data, ost_tensor **tensor, optstate_error *error);
/* A 0-dim fp32 tensor as a leaf, such as an optimizer's step. NULL when memory runs out. */
ost_value *ost_value_scalar_tensor(ost_arena *arena, float number);

/* How many elements lie between the first and the last of a box under these strides, both included. False if a
 * stride is negative or that overflows. */
OPTSTATE_MUST_USE bool ost_strided_span(const ost_box *box, const int64_t *strides, int64_t *elems);

/* Says which rank wrote all of the tensor's pieces. */
void ost_tensor_set_rank(ost_tensor *tensor, int rank);

/* Settles overlaps (the losers become replicas) and indexes the pieces. Adding a piece undoes it. Finishing a state
 * seals; a reader seals a tensor itself to read it, or to cut many views from it. */
OST_FALLIBLE ost_tensor_seal(ost_arena *arena, ost_tensor *tensor, optstate_error *error);
/* Replaces a tensor that is not sealed by a sealed copy. The tensor is not changed, so it may outlive the arena. */
OST_FALLIBLE ost_tensor_sealed_copy(ost_arena *arena, const ost_tensor **tensor, optstate_error *error);
/* For a sealed tensor: OPTSTATE_CORRUPT, saying how much is missing and where, unless every element is stored. */
OST_FALLIBLE ost_tensor_check_coverage(const ost_tensor *tensor, optstate_error *error);

static inline ost_box ost_tensor_box(const ost_tensor *tensor) {
    return ost_box_whole(tensor->ndim, tensor->shape);
}
static inline uint64_t ost_tensor_bytes(const ost_tensor *tensor) {
    return (uint64_t)tensor->elems * optstate_dtype_bytes(tensor->dtype);
}
bool ost_tensor_has_shape(const ost_tensor *tensor, int ndim, const int64_t *shape);
bool ost_tensor_has_pieces(const ost_tensor *tensor);

static inline ost_value *ost_attribute(const ost_tensor *tensor, const char *key) {
    return tensor ? ost_map_get(tensor->attributes, key) : NULL;
}

/* False when memory runs out. */
static inline OPTSTATE_MUST_USE bool ost_attribute_set(ost_arena *arena, ost_tensor *tensor, const char *key,
                                                       ost_value *value) {
    if (!tensor->attributes) {
        tensor->attributes = ost_value_new(arena, OPTSTATE_MAP);
    }
    return ost_map_set(arena, tensor->attributes, key, value);
}

#endif

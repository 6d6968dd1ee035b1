/* How a tensor keeps its pieces. Only tensor.c, seal.c and planner.c know. */
#ifndef OST_STATE_PIECE_TABLE_H
#define OST_STATE_PIECE_TABLE_H

#include "state/tensor.h"

/* A node of the index with this many pieces or fewer is searched in order. */
#define OST_INDEX_LEAF 8

/* An ost_piece without the unused axes. */
typedef struct ost_packed_piece {
    const ost_source *source;
    const ost_blocks *blocks;
    uint64_t byte_offset;
    int rank;
    uint32_t arrival;
    uint8_t dtype;
    uint8_t ndim;
    int64_t geometry[]; /* offsets, then extents, then strides */
} ost_packed_piece;

/* A tensor's only piece, if that is all of it in row-major order. Most tensors have no other, and so no table. */
typedef struct ost_whole_piece {
    const ost_source *source;
    uint64_t byte_offset;
    int rank;
    uint8_t dtype;
    ost_blocks blocks[]; /* one, where the source has block checksums */
} ost_whole_piece;

typedef struct ost_piece_list {
    ost_packed_piece **items;
    size_t count;
    size_t capacity;
} ost_piece_list;

typedef struct ost_piece_table {
    ost_piece_list pieces;
    ost_piece_list replicas;
    uint32_t arrivals;
    bool sealed;
    /* NULL, or a binary tree of bounding boxes (offsets, then extents) over the sorted pieces. Node 1 has them all;
     * nodes 2n and 2n + 1 have the halves of node n. */
    int64_t *index;
} ost_piece_table;

OPTSTATE_MUST_USE bool ost_piece_pack(ost_arena *arena, ost_piece_list *list, const ost_piece *piece, uint32_t arrival);
void ost_piece_unpack(const ost_packed_piece *packed, ost_piece *piece);
void ost_piece_of_whole(const ost_tensor *tensor, ost_piece *piece);

typedef optstate_status (*ost_packed_fn)(void *context, const ost_packed_piece *piece, optstate_error *error);
/* Visits the pieces that overlap `box`. `index` may be NULL. */
OST_FALLIBLE ost_piece_search(const ost_piece_list *list, const int64_t *index, const ost_box *box, ost_packed_fn visit,
                              void *context, optstate_error *error);

#endif

/* The layout of one shard, and the label by which a later save learns what a shard holds without any manifest. */
#ifndef OST_NATIVE_SHARD_H
#define OST_NATIVE_SHARD_H

#include "formats/native/part.h"

#define OST_BLOCK_BYTES (64 * OST_KIB)

/* Less is not worth a file of its own, nor a link that gives two steps one fate. */
#define OST_SMALLEST_REUSED_BYTES (64 * OST_KIB)

typedef struct ost_shard_plan {
    ost_share **members; /* they get their places */
    size_t count;
    bool is_labelled;
    const uint64_t *seed; /* NULL for a new one */
} ost_shard_plan;

/* Adds a shard to the part's manifest, and its file to `output`. */
OST_FALLIBLE ost_shard_lay_out(ost_part *part, const ost_shard_plan *plan, ost_output *output, optstate_error *error);

typedef struct ost_labelled_piece {
    uint64_t key; /* its share's */
    ost_blocks blocks;
} ost_labelled_piece;

typedef struct ost_label {
    ost_source *source;
    uint64_t header_digest;
    ost_labelled_piece *pieces;
    size_t count; /* 0 if the shard has no label, or one that does not fit it */
} ost_label;

/* A missing file is OPTSTATE_CORRUPT. */
OST_FALLIBLE ost_label_read(ost_arena *arena, const char *path, ost_label *label, optstate_error *error);
/* Reads every block of a labelled shard, which fails if one is damaged. */
OST_FALLIBLE ost_label_check_blocks(const ost_label *label, const optstate_work_options *work, optstate_error *error);

#endif

/* The parameters of Megatron's GPT model: their order in its modules, and what each rank holds of them. */
#ifndef OST_FORMATS_MEGATRON_READ_MODULES_H
#define OST_FORMATS_MEGATRON_READ_MODULES_H

#include "formats/megatron/read/reader.h"

/* Which axis of a parameter tensor parallelism cuts. */
typedef enum ost_mgr_cut {
    OST_MGR_WHOLE,
    OST_MGR_ROWS,
    OST_MGR_COLUMNS,
    OST_MGR_GATED, /* the rows; with a gate, those of each half */
} ost_mgr_cut;

enum {
    OST_MGR_LOCAL = 1 << 0, /* the row holds only for Megatron's own layers */
    OST_MGR_TE = 1 << 1,    /* only for Transformer Engine's */
};

typedef struct ost_mgr_row {
    const char *name;
    ost_mgr_cut cut;
    unsigned only;
} ost_mgr_row;

/* The parts of a model, in its order. The three of a layer repeat, and so does the middle one for each expert. */
typedef enum ost_mgr_part {
    OST_MGR_INPUT,
    OST_MGR_LAYER,
    OST_MGR_EXPERT,
    OST_MGR_SHARED_EXPERT,
    OST_MGR_OUTPUT,
    OST_MGR_PARTS,
} ost_mgr_part;

#define OST_MGR_LAYERS "decoder.layers."

/* The rows of a part, which end with one that has no name. A layer's lack OST_MGR_LAYERS and its number. */
const ost_mgr_row *ost_mgr_rows(ost_mgr_part part);
/* A number that sorts weights as their model has them. Those of no row are INT64_MAX. */
int64_t ost_mgr_position(const char *key);
/* How many leading axes of a stored weight count layers and experts. */
int ost_mgr_stacked_axes(const char *key);
bool ost_mgr_is_expert(const char *key);
bool ost_mgr_is_buffer(const char *key);

/* stages.c: how many layers each of the model's `chunks` pieces has, in the model's order. Piece i is on stage
 * i % `stages`. It sets the reader's `unread` where the arguments do not tell. */
OST_FALLIBLE ost_mgr_count_layers(ost_mgr_reader *reader, int64_t layers, int64_t stages, int64_t chunks,
                                  int64_t *counts, optstate_error *error);

#endif

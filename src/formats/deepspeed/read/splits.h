/* How tensor parallelism cut each tensor, as universal_checkpoint_info records it. */
#ifndef OST_DEEPSPEED_SPLITS_H
#define OST_DEEPSPEED_SPLITS_H

#include "codecs/regex.h"
#include "training/split.h"

typedef enum ost_dsr_category {
    OST_DSR_AFFINE,
    OST_DSR_UNSUPPORTED,
    OST_DSR_REPLICATED,
    OST_DSR_AVERAGED,
    OST_DSR_TWO_PARTS,
    OST_DSR_SUB_PARAMS,
    OST_DSR_WIDTHS,
    OST_DSR_ROW_PARALLEL,
    OST_DSR_VOCABULARY,
    OST_DSR_CATEGORIES,
} ost_dsr_category;

typedef struct ost_dsr_split_info {
    bool is_recorded; /* or else every split is unknown */
    int64_t vocabulary_rows;
    ost_regexes patterns[OST_DSR_CATEGORIES];
} ost_dsr_split_info;

typedef struct ost_dsr_split {
    ost_split split;
    bool is_default; /* no pattern names it, which for a parameter means axis 0 */
    bool is_averaged;
    ost_value *runs; /* if not NULL, they describe the split on its axis; see OST_DS_ATTR_TP_RUNS */
    int64_t length;  /* of that axis, with `runs` */
    int64_t rows;    /* if not 0, the rows from this one on are a vocabulary's padding */
} ost_dsr_split;

/* `info` may be NULL. */
OST_FALLIBLE ost_dsr_read_split_info(ost_arena *arena, const ost_value *info, ost_dsr_split_info *read,
                                     optstate_error *error);
/* A record that does not fit the ranks' shapes, or that boxes cannot express, leaves the split unknown. */
OST_FALLIBLE ost_dsr_find_split(ost_arena *arena, const ost_dsr_split_info *info, const char *name,
                                ost_tensor *const *parts, size_t ranks, ost_dsr_split *split, optstate_error *error);

#endif

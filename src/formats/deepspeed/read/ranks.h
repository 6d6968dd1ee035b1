/* The optimizer files of one model-parallel rank, reduced to where their flat buffers lie. */
#ifndef OST_DEEPSPEED_RANKS_H
#define OST_DEEPSPEED_RANKS_H

#include "formats/deepspeed/read/flat.h"
#include "formats/deepspeed/read/reader.h"

typedef enum ost_dsr_scheme {
    OST_DSR_PARTITIONS,     /* stages 1 and 2: a buffer for each group, and a span of it on each rank */
    OST_DSR_SUB_PARTITIONS, /* the old stage 1: the same with several spans a rank, dealt out in turn */
    OST_DSR_SUB_GROUPS,     /* stage 3: several buffers a group, and a slice of each parameter on each rank */
} ost_dsr_scheme;

typedef struct ost_dsr_buffer {
    size_t group;
    size_t slot;         /* its place in the group's `params` */
    size_t rank_spans;   /* how many spans each rank holds */
    ost_dsr_flat *flats; /* the master, and then the optimizer's states */
    size_t flat_count;
    ost_value *scalars; /* the states that are the same for every element, such as the step */
    bool swapped;       /* it is in NVMe files, which are longer than their data */
} ost_dsr_buffer;

typedef struct ost_dsr_optimizer {
    ost_dsr_scheme scheme;
    int mp_rank;
    int ranks;
    bool ranks_recorded;     /* or else the files were counted */
    const char *path;        /* of rank 0's file, which the following are from */
    const ost_value *top;    /* the file's root */
    const ost_value *fields; /* the wrapper's state dict */
    const ost_value *groups; /* param_groups; NULL in elastic files */
    size_t group_count;
    ost_dsr_buffer *buffers;
    size_t buffer_count;
} ost_dsr_optimizer;

/* Reads all data ranks' files, a few at a time, and refuses those that do not belong together. */
OST_FALLIBLE ost_dsr_load_ranks(ost_dsr_reader *reader, int mp_rank, ost_dsr_optimizer *optimizer,
                                optstate_error *error);
/* The same for a fused fp16 wrapper without ZeRO, which is like one rank that holds everything. */
OST_FALLIBLE ost_dsr_load_fused(ost_dsr_reader *reader, const ost_torch_file *file, const ost_value *fields,
                                int mp_rank, ost_dsr_optimizer *optimizer, optstate_error *error);

typedef optstate_status (*ost_dsr_file_fn)(void *context, int rank, const ost_torch_file *file, ost_arena *scratch,
                                           optstate_error *error);
/* Visits the files 1 to count - 1 in order. Only their sources outlive the visit. */
OST_FALLIBLE ost_dsr_visit_other_ranks(ost_state *state, const char *const *paths, int count, ost_dsr_file_fn visit,
                                       void *context, optstate_error *error);

/* zero.c: adds the groups and parameters of a loaded optimizer to the part. There is more than one only for fused
 * wrappers under expert parallelism, where each rank saves its own. */
OST_FALLIBLE ost_dsr_place_buffers(ost_dsr_reader *reader, ost_dsr_part *part, int stage,
                                   const ost_dsr_optimizer *optimizers, int count, optstate_error *error);

#endif

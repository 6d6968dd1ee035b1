/* Finding the weight that an unnamed master belongs to, by its values. */
#ifndef OST_DEEPSPEED_OWNERS_H
#define OST_DEEPSPEED_OWNERS_H

#include "formats/deepspeed/read/reader.h"

/* This many leading elements of each weight are kept in memory, and rule most of them out. */
#define OST_DSR_HEAD_ELEMS 16

typedef struct ost_dsr_head {
    double bits[OST_DSR_HEAD_ELEMS];
} ost_dsr_head;

typedef struct ost_dsr_candidate {
    ost_value *name;
    ost_tensor *weight;
    const ost_torch_view *view; /* NULL unless it is a run of a storage in the model file */
    ost_dsr_head first;
    bool claimed;
    bool matches;
    /* The claimed weight that has the same bits, and is presumably tied to this one. */
    struct ost_dsr_candidate *twin;
} ost_dsr_candidate;

typedef struct ost_dsr_finder {
    ost_dsr_reader *reader;
    ost_dsr_part *part;
    ost_dsr_candidate *candidates;
    size_t count;
    ost_dsr_candidate **stored; /* those with a view, by storage and offset */
    size_t stored_count;
} ost_dsr_finder;

/* What the search at one position of a master came to. */
typedef struct ost_dsr_search {
    const ost_tensor *master;
    int64_t position;
    bool shaped; /* the master is one parameter's */
    int ep;
    ost_dsr_candidate *owner; /* NULL if no weight matches */
    ost_dsr_candidate *rival; /* not NULL if the values do not settle it */
} ost_dsr_search;

/* A map of the tensors that could be parameters of this stage and have no optimizer state yet, in module order. `ep` is
 * the number of ranks that share the experts: only the first one's are listed. `recorded` may restrict the names. */
OST_FALLIBLE ost_dsr_unclaimed(ost_dsr_reader *reader, const ost_dsr_part *part, const ost_value *recorded, int ep,
                               ost_value **tensors, optstate_error *error);
/* `model` may be NULL, where shared storage is of no use. */
OST_FALLIBLE ost_dsr_start_finder(ost_dsr_reader *reader, ost_dsr_part *part, const ost_torch_file *model,
                                  const ost_value *tensors, ost_dsr_finder *find, optstate_error *error);
/* Sets the search's owner and rival. The caller claims the owner. */
OST_FALLIBLE ost_dsr_find_owner(const ost_dsr_finder *find, ost_dsr_search *at, optstate_error *error);
/* Makes aliases, with a warning, of the twins that nothing has claimed. */
OST_FALLIBLE ost_dsr_settle_twins(const ost_dsr_finder *find, optstate_error *error);
/* The name of each shaped master in a list, by its values. `names` is NULL if they do not settle it. */
OST_FALLIBLE ost_dsr_recover_owners(ost_dsr_reader *reader, ost_dsr_part *part, int ep, const ost_value *masters,
                                    ost_value **names, optstate_error *error);

#endif

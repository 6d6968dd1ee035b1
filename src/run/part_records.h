/* How the parts of a shared conversion meet: each leaves a record in a hidden folder beside the destination. */
#ifndef OST_RUN_PART_RECORDS_H
#define OST_RUN_PART_RECORDS_H

#include "run/destination.h"
#include "run/lease.h"

/* Set the first four. */
typedef struct ost_part_records {
    ost_state *state;
    const optstate_convert_options *options;
    const ost_destination *destination;
    uint64_t plan; /* a hash of all that the parts must agree on */
    const char *folder;
    const char *files; /* the folder that all parts write to */
    ost_file own_lock;
    ost_file last_lock;
    ost_lease last_lease;
} ost_part_records;

/* What the paths of all of a job's folders begin with. NULL when memory runs out. */
const char *ost_part_records_prefix(ost_arena *arena, const ost_destination *destination, const char *job);
/* On a local disk it waits for another run of the same part. Close it after a failure too. */
OST_FALLIBLE ost_part_records_open(ost_part_records *records, bool *has_own, optstate_error *error);
/* Says that this part's files are written, and what it has read under the state's watch of CRCs. */
OST_FALLIBLE ost_part_records_add(const ost_part_records *records, optstate_error *error);
/* Counts the parts without a record. If there is none, this one becomes the only one to publish, unless another has. */
OST_FALLIBLE ost_part_records_claim_last(ost_part_records *records, int *missing, bool *is_published,
                                         optstate_error *error);
/* Tells the state's watch what all parts have read. */
OST_FALLIBLE ost_part_records_adopt_reads(const ost_part_records *records, optstate_error *error);
OST_FALLIBLE ost_part_records_remove(const ost_part_records *records, optstate_error *error);
void ost_part_records_close(ost_part_records *records);

#endif

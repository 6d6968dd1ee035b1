/* The copies of a file with checksums: what each has given, and which to try when one fails. */
#ifndef OST_STATE_COPIES_H
#define OST_STATE_COPIES_H

#include <stdatomic.h>

#include "state/source.h"

typedef struct ost_copy {
    const char *place;
    atomic_ullong read_bytes;
    const ost_source *source; /* this and the rest are set only where the checkpoint is scattered over hosts */
    struct ost_copy *next;
    atomic_bool has_failed;
} ost_copy;

/* Whether a read's status is the copy's own fault, which is then noted. A host that does not answer is not. */
bool ost_copy_has_failed(ost_copy *copy, optstate_status status);

#endif

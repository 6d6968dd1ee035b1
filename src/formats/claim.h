/* The file by which a conversion claims a folder at a URL, where no rename can put the result in place in one step.
 * It keeps other conversions out, and tells readers which checkpoint is whole. docs/buckets.md has its contents. */
#ifndef OST_FORMATS_CLAIM_H
#define OST_FORMATS_CLAIM_H

#include "base/value.h"
#include "io/file.h"

#define OST_CLAIM_NAME ".optstate-conversion"

typedef struct ost_claim {
    ost_file_info info; /* of the file; the rest is set only if it exists */
    const char *id;
    int64_t renewals;
    /* The name of the folder beside it that has the whole checkpoint; "." if it has that itself, "" if none has. */
    const char *whole;
    const char *writing;      /* the name of the folder beside it that is being written, or "" */
    const ost_value *formats; /* a list of the names of those whose files may lie in it */
} ost_claim;

OST_FALLIBLE ost_claim_read(ost_arena *arena, const char *folder, ost_claim *claim, optstate_error *error);
/* Only if the file is still as `claim->info` says. */
OST_FALLIBLE ost_claim_write(const char *folder, const ost_claim *claim, bool *is_written, optstate_error *error);
/* Leaves `*path` as it is, or points it at the whole checkpoint of a folder that is being replaced. */
OST_FALLIBLE ost_claim_follow(ost_arena *arena, const char **path, optstate_error *error);

#endif

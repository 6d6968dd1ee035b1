/* A line of saves, and the record in which a save names its own.
 *
 * A link to the save before would break when retention removes that one. So a line is a few segments of step numbers,
 * each with the branch whose saves belong to it there, and every record has all of them. */
#ifndef OST_RUN_LINE_H
#define OST_RUN_LINE_H

#include "base/value.h"

/* Any other branch is the `order` of its first save. */
enum {
    OST_BRANCH_UNRECORDED = 0, /* marked, without a record */
    OST_BRANCH_FOREIGN = -1,   /* not marked: another trainer's step, or an export */
    OST_BRANCH_NONE = -2,      /* on no line */
};

typedef struct ost_segment {
    int64_t first_step;
    int64_t branch;
} ost_segment;

typedef struct ost_line {
    const ost_segment *segments; /* ascending; each ends where the next begins */
    size_t count;
} ost_line;

int64_t ost_line_branch_at(ost_line line, int64_t step);
/* `base` below `first_step`, and `branch` from there on. */
OST_FALLIBLE ost_line_fork(ost_arena *arena, ost_line base, int64_t first_step, int64_t branch, ost_line *line,
                           optstate_error *error);

typedef struct ost_save_record {
    int64_t order;           /* above that of every save begun before it in the folder; 0 where there is no record */
    int64_t step;            /* -1 in a record of a release before 0.5.0 */
    int64_t continues;       /* the step that its job loaded or saved last, or -1 */
    int64_t last_unrecorded; /* the highest step without a record at the time, or -1 */
    ost_line line;
    const char *replaces; /* the commit that its folder held when it began; see ost_step_commit */
    double time;
    ost_value *metrics; /* a map */
} ost_save_record;

/* OPTSTATE_CORRUPT if the file is missing, or is no record. */
OST_FALLIBLE ost_save_record_read(ost_arena *arena, const char *path, ost_save_record *record, optstate_error *error);
/* `draft` is ost_file_store_whole's. */
OST_FALLIBLE ost_save_record_write(const char *path, const char *draft, const ost_save_record *record,
                                   optstate_error *error);

#endif

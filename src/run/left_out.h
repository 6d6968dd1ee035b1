/* Naming the files of a source's folder that nothing was taken from. */
#ifndef OST_RUN_LEFT_OUT_H
#define OST_RUN_LEFT_OUT_H

#include "formats/format.h"
#include "io/open_log.h"

/* A file was carried along if the writer opened it, and wrote one of the same name. */
typedef struct ost_carried {
    ost_open_log opened;
    const ost_value *written; /* a map whose keys are the paths of the new files */
    const ost_format *target;
} ost_carried;

/* Warns of each file that the state's reader did not open, or that a target of weights alone has no place for, unless
 * it was carried along. `carried` may be NULL. The warning starts with `heading`. A folder of such files is named once,
 * and of many numbered files the first few. */
OST_FALLIBLE ost_warn_of_left_out_files(ost_state *state, const ost_carried *carried, const char *heading,
                                        optstate_error *error);

#endif

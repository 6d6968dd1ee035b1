/* A conversion on its way, whether one process makes it (convert.c) or several share it (convert_part.c). */
#ifndef OST_RUN_CONVERSION_H
#define OST_RUN_CONVERSION_H

#include "run/claimed_folder.h"
#include "run/namesakes.h"

typedef struct ost_conversion {
    ost_state *state;
    const optstate_convert_options *options;
    const ost_format *writer;
    ost_destination destination;
    ost_namesakes namesakes; /* empty unless the destination is one of several files */
    ost_output output;       /* empty for a format that commits in place */
    ost_value *files;
    ost_claimed_folder claimed; /* of a folder at a URL */
} ost_conversion;

OST_FALLIBLE ost_conversion_list_file(ost_conversion *job, const char *name, uint64_t size, optstate_error *error);
/* Lists the files of a format that commits in place. */
OST_FALLIBLE ost_conversion_list_saved_files(ost_conversion *job, const char *folder, optstate_error *error);
/* The quick checks that come before any edit. */
OST_FALLIBLE ost_conversion_verify_source(ost_state *state, const optstate_convert_options *options,
                                          optstate_error *error);
/* The CRCs of what is read from the sources between these two. */
OST_FALLIBLE ost_conversion_watch_source(const ost_conversion *job, optstate_error *error);
OST_FALLIBLE ost_conversion_check_source(const ost_conversion *job, optstate_error *error);
/* That check, but for the job's own state, whose reads the parts of a job pool. */
OST_FALLIBLE ost_conversion_check_other_sources(const ost_conversion *job, optstate_error *error);
/* Puts the claimed folder's files, or else the destination's `temporary`, in place. */
OST_FALLIBLE ost_conversion_publish(ost_conversion *job, uint64_t bytes, optstate_error *error);

#endif

/* Weights that a folder holds twice: an export beside a checkpoint, or one model in two kinds of file. Nothing in the
 * files says which is the newer, and times do not survive a copy, so such a folder opens only if they are the same. */
#ifndef OST_FORMATS_OPEN_COPY_H
#define OST_FORMATS_OPEN_COPY_H

#include "formats/format.h"
#include "training/likeness.h"

/* Reads `input` as `format`, which holds one model, and compares that with the state as it has been read so far. A
 * copy that is too damaged to read can mislead nobody, and counts as empty. */
OST_FALLIBLE ost_copy_compare(ost_state *state, const ost_format *format, const ost_input *input,
                              ost_likeness *likeness, optstate_error *error);
/* Fails unless every export that lies beside the files of `format`, which the state was read from, has its weights. */
OST_FALLIBLE ost_copy_check_exports(ost_state *state, const ost_format *format, const ost_input *input,
                                    optstate_error *error);

#endif

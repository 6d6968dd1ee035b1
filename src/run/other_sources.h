/* The states that a conversion reads beside its own: those of an average, and the base model of a merge. */
#ifndef OST_RUN_OTHER_SOURCES_H
#define OST_RUN_OTHER_SOURCES_H

#include "formats/format.h"
#include "run/destination.h"

/* NULL past the last. */
ost_state *ost_other_source(const optstate_convert_options *options, size_t index);
/* Checks them as the conversion's own source is checked, and makes its state their average, or the merged model.
 * `options` become those for writing that. */
OST_FALLIBLE ost_combine_sources(ost_state *state, const ost_format *to, const ost_destination *destination,
                                 optstate_convert_options *options, optstate_error *error);

#endif

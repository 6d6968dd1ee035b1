/* The table of formats. */
#ifndef OST_FORMATS_REGISTRY_H
#define OST_FORMATS_REGISTRY_H

#include "formats/format.h"

/* The format with the best bid for the input, or NULL if none bids. */
OST_FALLIBLE ost_format_detect(ost_arena *scratch, const ost_input *input, const ost_format **format, ost_bid *bid,
                               optstate_error *error);
/* The same for a path. One that is missing, or that two formats claim, has none. */
OST_FALLIBLE ost_format_of_path(const char *path, const ost_format **format, ost_bid *bid, optstate_error *error);

#endif

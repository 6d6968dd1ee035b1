/* The table of formats. */
#ifndef OST_FORMATS_REGISTRY_H
#define OST_FORMATS_REGISTRY_H

#include "formats/format.h"

/* NULL past the last. */
const ost_format *ost_format_at(size_t index);
/* NULL if there is none, or for a NULL name. */
const ost_format *ost_format_named(const char *name);
/* The one that a save writes, and a conversion that is given no other. */
const ost_format *ost_format_default(void);
/* The one whose files end as `path` does, or NULL. */
const ost_format *ost_format_of_ending(const char *path);
/* Whether `path`, inside a folder, is one of the format's files. */
bool ost_format_owns(const ost_format *format, const char *path);
/* Whether a file of this name is one part of some format's checkpoint. */
bool ost_format_is_part_name(const char *name);

/* The format with the best bid for the input, or NULL if none bids. */
OST_FALLIBLE ost_format_detect(ost_arena *scratch, const ost_input *input, const ost_format **format, ost_bid *bid,
                               optstate_error *error);
/* The same for a path. One that is missing, or that two formats claim, has none. */
OST_FALLIBLE ost_format_of_path(const char *path, const ost_format **format, ost_bid *bid, optstate_error *error);

#endif

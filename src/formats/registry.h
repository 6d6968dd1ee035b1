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
/* False if either is NULL. */
bool ost_format_wraps(const ost_format *format, const ost_format *inner);
/* Whether a file of this name is one part of some format's checkpoint. */
bool ost_format_is_part_name(const char *name);
/* Whether the name proves that it holds only one rank's part of each tensor. */
bool ost_format_is_rank_file(const char *name);

typedef enum ost_file_place {
    OST_NOT_OWN = 0,
    OST_OWN,              /* one of its `files` */
    OST_OWN_RUN,          /* one of its `run_files` */
    OST_OWN_INNER,        /* one of its `inner_files`, at the top */
    OST_OWN_IN_SUBFOLDER, /* one of those, in a subfolder */
} ost_file_place;

/* Whether `path`, inside a folder of the format, is one of its `marks`, at the top or in a subfolder. */
bool ost_format_is_mark(const ost_format *format, const char *path);
/* These speak of the format, which may be NULL, and of those that it wraps. `path` is inside its folder. */
ost_file_place ost_format_place(const ost_format *format, const char *path);
const char *ost_format_second_save(const ost_format *format, const ost_value *entries);

/* The format with the best bid for the input, or NULL if none bids. Where two claim it, the call fails and still gives
 * one. A model's weights beside a checkpoint are no claim: opening compares them. */
OST_FALLIBLE ost_format_detect(ost_arena *scratch, const ost_input *input, const ost_format **format, ost_bid *bid,
                               optstate_error *error);
/* The same for a path. One that is missing has none, and two claims are no failure. */
OST_FALLIBLE ost_format_of_path(const char *path, const ost_format **format, ost_bid *bid, optstate_error *error);
/* The same for the entries of a folder that are not the files of `own`. */
OST_FALLIBLE ost_format_of_rest(ost_arena *scratch, const ost_format *own, const char *folder, const ost_value *entries,
                                const ost_format **format, ost_bid *bid, optstate_error *error);
/* Asks the formats whose runs have no file that names the newest step. */
OST_FALLIBLE ost_format_find_step(ost_arena *arena, const char *folder, ost_found_step *found, optstate_error *error);
/* Refuses to write `format` into a folder where another's checkpoint would stay, for its own readers to load. */
OST_FALLIBLE ost_format_refuse_sharing(const ost_format *format, const char *folder, optstate_error *error);
/* Sets OPTSTATE_BAD_ARGUMENT: the folder holds both. */
void ost_format_set_rivalry(optstate_error *error, const char *folder, const ost_format *one, const ost_format *other);

#endif

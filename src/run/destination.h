/* Where a conversion goes: what may be replaced, and how the result is put there whole or not at all. */
#ifndef OST_RUN_DESTINATION_H
#define OST_RUN_DESTINATION_H

#include "formats/claim.h"
#include "run/replace.h"

typedef struct ost_destination {
    const char *given; /* for messages */
    const char *path;  /* absolute, without symbolic links */
    const char *name;
    const char *parent;
    ost_file_info found;
    bool is_in_place;            /* it holds a checkpoint that a save can replace in place */
    ost_replacement replacement; /* of a folder */
    const char *temporary;       /* once prepared */
    /* Of a folder that was found at a URL. */
    ost_claim claim;
    const ost_value *files; /* as ost_url_list_files gives them */
} ost_destination;

/* Sets only the four names. */
OST_FALLIBLE ost_destination_name(ost_arena *arena, const char *path, ost_destination *destination,
                                  optstate_error *error);
/* Refuses a path that overlaps the state's source, or that exists where `force` is not given. */
OST_FALLIBLE ost_destination_look(ost_state *state, const char *path, bool force, ost_destination *destination,
                                  optstate_error *error);
/* The first of those two checks. */
OST_FALLIBLE ost_destination_check_source(ost_state *state, const ost_destination *destination, optstate_error *error);
/* Refuses a folder whose checkpoint cannot be replaced without harm to the rest. `files` has the new paths as keys. */
OST_FALLIBLE ost_destination_check_replaceable(ost_arena *arena, ost_destination *destination, const ost_format *target,
                                               const ost_value *files, bool is_one_file, optstate_error *error);
/* That the folder may be written, and has `bytes` free. */
OST_FALLIBLE ost_destination_check_room(ost_arena *arena, const ost_destination *destination, uint64_t bytes,
                                        optstate_error *error);
/* The hidden path beside it that ends in `ending`. NULL when memory runs out, or when given a NULL. */
const char *ost_destination_beside(ost_arena *arena, const ost_destination *destination, const char *ending);
/* A fresh hidden name for a folder beside it. */
OST_FALLIBLE ost_destination_name_unfinished(ost_arena *arena, const ost_destination *destination, const char **name,
                                             optstate_error *error);
/* Refuses a destination that something else has made since it was looked at. */
OST_FALLIBLE ost_destination_check_still_free(const ost_destination *destination, optstate_error *error);
/* Makes the parent folder and picks `temporary`, a hidden path beside the destination. */
OST_FALLIBLE ost_destination_prepare(ost_state *state, ost_destination *destination, optstate_error *error);
/* Moves `temporary` into place, then removes what was there. */
OST_FALLIBLE ost_destination_publish(ost_state *state, ost_destination *destination, optstate_error *error);
/* Removes `temporary`, unless it was published. */
void ost_destination_discard(const ost_destination *destination);

#endif

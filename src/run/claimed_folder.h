/* Converting into a folder at a URL, under a claim (formats/claim.h).
 *
 * Where no checkpoint is there, the files are written in place. Otherwise they are written beside it, the claim is
 * pointed at them, and they are copied over inside the store. So at every moment one of the two is whole, and opens. */
#ifndef OST_RUN_CLAIMED_FOLDER_H
#define OST_RUN_CLAIMED_FOLDER_H

#include "run/destination.h"
#include "run/lease.h"

/* Start from {0}. */
typedef struct ost_claimed_folder {
    ost_arena *arena;
    const ost_destination *destination;
    const ost_format *target;
    const char *written; /* the name of the caller's folder beside it, or NULL */
    ost_lease lease;
    const char *path;         /* to write to: the destination, or a folder beside it */
    const char *whole_before; /* as the claim had it at first */
    bool is_switched;         /* the claim may point at the new checkpoint */
} ost_claimed_folder;

/* Claims the destination, and clears away what a killed conversion left. `written` is NULL, or a folder beside it that
 * has the new files already and is the caller's to remove. */
OST_FALLIBLE ost_claimed_folder_begin(ost_arena *arena, const ost_destination *destination, const ost_format *target,
                                      const char *written, ost_claimed_folder *folder, optstate_error *error);
/* Puts the written files in place. `output` has the markers, or no files for a format that commits in place. */
OST_FALLIBLE ost_claimed_folder_publish(ost_claimed_folder *folder, const ost_output *output, optstate_error *error);
/* After a failure: removes what was written, unless that is the whole checkpoint by now. */
void ost_claimed_folder_abandon(ost_claimed_folder *folder, const ost_output *output, optstate_error *error);

#endif

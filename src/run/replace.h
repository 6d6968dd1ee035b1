/* Replacing the checkpoint in a folder, and nothing else that is in it.
 *
 * The new folder is swapped in whole, so the user's other files get hard links in it first. At every moment each of
 * them has its name in the destination. */
#ifndef OST_RUN_REPLACE_H
#define OST_RUN_REPLACE_H

#include "formats/format.h"

typedef struct ost_replacement {
    const char *given; /* for messages */
    const char *folder;
    const ost_format *old;    /* NULL if the folder holds no checkpoint */
    const ost_value *written; /* a map whose keys are the paths of the new files */
    /* What the survey found. */
    const char *subfolder;  /* that holds the old one's inner files; "" if they are at the top, NULL without any */
    const char *first_kept; /* the path, inside the folder, of a file that stays; NULL if none does */
} ost_replacement;

/* Refuses a folder with no checkpoint among its files, with more than one, or with files that `target` cannot keep. */
OST_FALLIBLE ost_replacement_survey(ost_arena *arena, ost_replacement *plan, const ost_format *target,
                                    optstate_error *error);
/* Makes one link at the free path `trial`, and removes it: a file system without links should fail before the work. */
OST_FALLIBLE ost_replacement_try_link(ost_arena *arena, const ost_replacement *plan, const char *trial,
                                      optstate_error *error);
/* Links what stays into the new folder, and gives its folders the permissions of the old ones. */
OST_FALLIBLE ost_replacement_link(const ost_replacement *plan, const char *new_folder, optstate_error *error);
/* Removes the old folder, now at `moved`. A file that has no link in the new one is left there, and fails the call. */
OST_FALLIBLE ost_replacement_remove_old(const ost_replacement *plan, const char *moved, optstate_error *error);

#endif

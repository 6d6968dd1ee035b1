/* The names that --include and --exclude keep, and what follows from that for an optimizer. */
#ifndef OST_TRAINING_EDIT_SELECTION_H
#define OST_TRAINING_EDIT_SELECTION_H

#include "training/training.h"

typedef struct ost_glob_list {
    const char *const *globs;
    size_t count;
    bool *has_matched;
} ost_glob_list;

typedef struct ost_selection {
    ost_glob_list include;
    ost_glob_list exclude;
} ost_selection;

/* The plain name of a branch stands for all that is under it. */
bool ost_glob_selects(const char *glob, const char *name);
/* Notes which globs match the name. */
bool ost_selection_drops(const ost_selection *selection, const char *name);
/* Before the leaves go: takes out of each optimizer the parameters whose weights are dropped, and lists in
 * state->left_out where only one of a weight and its master is. */
OST_FALLIBLE ost_mend_optimizers(ost_state *state, const ost_selection *selection, optstate_error *error);

#endif

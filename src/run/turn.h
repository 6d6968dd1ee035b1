/* Whose turn it is to save into a run's folder at a URL. A store has no lock, so a job that begins a save writes the
 * save's order into one file, on the condition that this is as the job last saw it. Of two jobs, one gets the turn. */
#ifndef OST_RUN_TURN_H
#define OST_RUN_TURN_H

#include "base/error.h"

/* Start from {0}. For a local folder these calls do nothing. */
typedef struct ost_turn {
    uint64_t seen;  /* a hash of the file's contents; 0 if there was none */
    uint64_t tried; /* the same of what a call that failed may have written */
} ost_turn;

OST_FALLIBLE ost_turn_look(const char *folder, ost_turn *turn, optstate_error *error);
/* Whether no other job has taken it since this one looked. With an `order` above 0, it is then taken for that save. */
OST_FALLIBLE ost_turn_take(const char *folder, ost_turn *turn, int64_t order, bool *is_own, optstate_error *error);

#endif

/* The record: what a save wrote down of a state's meaning. docs/native-format.md has its keys. It comes from a file, so
 * any part of it may be absent or of another type, and it may name branches that are gone. */
#ifndef OST_TRAINING_RECORD_H
#define OST_TRAINING_RECORD_H

#include "training/training.h"

static inline const ost_value *ost_recorded(const ost_state *state, const char *section, const char *name) {
    return ost_map_get(ost_map_get(state->record, section), name);
}

/* Sets one key of the record itself. */
OST_FALLIBLE ost_record_put(ost_state *state, const char *key, const ost_value *value, optstate_error *error);
/* Sets one key of an optimizer's entry. */
OST_FALLIBLE ost_record_set(ost_state *state, const char *optimizer, const char *key, ost_value *value,
                            optstate_error *error);
/* Makes the record say what the tables do, so that it stays known once the evidence is renamed or left out. What rests
 * on the usual names alone is not recorded. */
OST_FALLIBLE ost_record_tables(ost_state *state, const ost_training *training, optstate_error *error);
/* Moves an optimizer's entry to another name. */
OST_FALLIBLE ost_record_rename_optimizer(ost_state *state, const char *from, const char *to, optstate_error *error);

#endif

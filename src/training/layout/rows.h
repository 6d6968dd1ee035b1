/* A model's weights and their optimizer state, lifted out of the tree while their names and shapes change. */
#ifndef OST_TRAINING_LAYOUT_ROWS_H
#define OST_TRAINING_LAYOUT_ROWS_H

#include "training/training.h"

#define OST_MOST_ROWS (1 << 20)

typedef struct ost_row {
    ost_value *key;                 /* the weight's name */
    ost_value *value;               /* the weight; or a parameter's states, a map, or NULL if it has none */
    ost_value *origin;              /* the name that it had in the tree; NULL if it is only a part of that */
    const ost_parameter *parameter; /* that it came from; NULL for a weight */
} ost_row;

/* Patterns never match the empty name that a key which is no text gets. */
static inline const char *ost_row_name(const ost_row *row) {
    return row->key->kind == OPTSTATE_STRING ? row->key->text : "";
}

typedef struct ost_rows {
    ost_row *items;
    size_t count, capacity;
    ost_value *positions;     /* a map from each key */
    ost_optimizer *optimizer; /* NULL for the weights */
} ost_rows;

typedef struct ost_model_rows {
    ost_state *state;
    ost_training *training;
    const char *name; /* of the model's branch */
    ost_rows *sets;   /* the weights, then each optimizer that has parameters of the model by name */
    size_t set_count;
    bool is_changed;
    bool is_reshaped;           /* more than names and order */
    const char *const *exclude; /* globs of the weights that may go if a layout has no place for them; or NULL */
} ost_model_rows;

/* `branch` is NULL for the model that the tables choose. Optimizers that go by index are left as they are, and with
 * `weights_only` all are. */
OST_FALLIBLE ost_model_rows_lift(ost_state *state, const char *branch, bool weights_only, ost_model_rows *model,
                                 optstate_error *error);
/* Takes out of the names what DDP, torch.compile, FSDP and activation checkpointing put there. */
OST_FALLIBLE ost_model_rows_unwrap(ost_model_rows *model, optstate_error *error);
/* A tie goes by the name of its first weight, which may be another now. Storing does this too. */
OST_FALLIBLE ost_model_rows_follow_ties(const ost_model_rows *model, optstate_error *error);
/* Writes them back, if they changed, with ties, groups and the record. That leaves the state unfinished. */
OST_FALLIBLE ost_model_rows_store(ost_model_rows *model, optstate_error *error);

/* Two rows of one name are an error. */
OST_FALLIBLE ost_rows_add(ost_arena *arena, ost_rows *rows, ost_row row, optstate_error *error);
/* Leaves no rows, and gives those that there were. */
ost_rows ost_rows_take(ost_rows *rows);
/* NULL if there is none. */
ost_row *ost_rows_find(const ost_rows *rows, const char *name);
/* Whether the weight has no place in a layout only until --exclude has run. */
bool ost_model_rows_excludes(const ost_model_rows *model, const ost_row *row);
/* Whether the name of a weight or of a parameter matches a pattern of training/layout/pattern.h. */
bool ost_model_rows_match(const ost_model_rows *model, const char *pattern);

#endif

/* What the commands that open a checkpoint share. */
#ifndef OPTSTATE_CLI_CHECKPOINT_H
#define OPTSTATE_CLI_CHECKPOINT_H

#include "arguments.h"
#include "optstate/training.h"

typedef struct leaf {
    const char *name;
    const optstate_value *value;
    const optstate_tensor *tensor; /* NULL for a value */
} leaf;

typedef struct totals {
    size_t tensors;
    size_t values;
    uint64_t bytes;
} totals;

/* Opens one of the paths. It is an error if --include and --exclude leave nothing of it. */
optstate_status checkpoint_open(const arguments *given, size_t index, optstate_state **state, optstate_error *error);
bool has_filter(const arguments *given);

size_t leaf_count(const optstate_state *state);
leaf leaf_at(const optstate_state *state, size_t index);
totals totals_of(const optstate_state *state);
uint64_t tensor_bytes(const optstate_tensor *tensor);
/* An attribute that is a string, or NULL. */
const char *attribute_text(const optstate_tensor *tensor, const char *key);
bool starts_with(const char *text, const char *prefix);

/* The parts of `inspect`. */
void print_summary(const optstate_state *state, const optstate_training *training, const char *path);
int print_tensor_layout(const optstate_state *state, const char *name);

#endif

/* Patterns of weights' names, in which '#' is a number and '*' any text. A pattern has at most two of each. */
#ifndef OST_TRAINING_LAYOUT_PATTERN_H
#define OST_TRAINING_LAYOUT_PATTERN_H

#include "base/value.h"

#define OST_MOST_WILDCARDS 2
/* A longer name matches nothing. */
#define OST_MOST_NAME_BYTES 1024

/* What the wildcards stand for. The texts point into the name that was matched. */
typedef struct ost_captures {
    int64_t numbers[OST_MOST_WILDCARDS];
    const char *texts[OST_MOST_WILDCARDS];
    size_t text_bytes[OST_MOST_WILDCARDS];
} ost_captures;

typedef struct ost_filled_name {
    char text[2 * OST_MOST_NAME_BYTES];
} ost_filled_name;

/* A number has no leading zero, so that filling the pattern in gives the name back. */
bool ost_pattern_match(const char *pattern, const char *name, ost_captures *captures);
/* Returns `name->text`. */
const char *ost_pattern_fill(const char *pattern, const ost_captures *captures, ost_filled_name *name);
int ost_pattern_count_numbers(const char *pattern);

#endif

/* Values as JSON. */
#ifndef OPTSTATE_JSON_H
#define OPTSTATE_JSON_H

#include "optstate/value.h"

typedef void (*optstate_write_fn)(void *context, const char *text, size_t size);

/* Writes the value on one line, as Python's json module would, NaN and Infinity included. Tuples and sets become
 * arrays; bytes, tensors and keys that are not strings become strings. */
OPTSTATE_FALLIBLE optstate_value_write_json(const optstate_value *value, optstate_write_fn write, void *context,
                                            optstate_error *error);

#endif

/* Values as JSON. */
#ifndef OPTSTATE_JSON_H
#define OPTSTATE_JSON_H

#include "optstate/text.h"
#include "optstate/value.h"

/* Writes the value on one line, as strict JSON. What is not finite is the string "Infinity", "-Infinity" or "NaN".
 * Tuples and sets become arrays. Bytes, tensors, integers beyond a double's range and keys that are not strings become
 * strings; such a key gets " #" and its position if another is spelled alike. A byte that is not UTF-8 becomes the text
 * \xNN, and a lone surrogate the text \uNNNN. */
OPTSTATE_FALLIBLE optstate_value_write_json(const optstate_value *value, optstate_write_fn write, void *context,
                                            optstate_error *error);

#endif

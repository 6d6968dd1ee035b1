/* JSON to and from the value tree, as Python's json module has it: NaN and Infinity are numbers, and of two equal keys
 * the last counts. */
#ifndef OST_CODECS_JSON_H
#define OST_CODECS_JSON_H

#include "base/checked.h"
#include "base/value.h"

#define OST_JSON_MAX_BYTES (128 * OST_MIB)
/* A little more than a state's, so that a state's tree fits inside a document. */
#define OST_JSON_MAX_DEPTH (OST_MAX_DEPTH + 16)

/* Bad text is OPTSTATE_CORRUPT, with its line and column. So is what cannot be held exactly: an integer beyond 64 bits,
 * or a key with a zero byte. */
OST_FALLIBLE ost_json_parse(ost_arena *arena, const char *text, size_t size, ost_value **value, optstate_error *error);
/* The same for a file, which errors name. */
OST_FALLIBLE ost_json_read(ost_arena *arena, const char *path, ost_value **value, optstate_error *error);

/* Appends any value, on one line if `indent` is 0. Tuples and sets become arrays, and objects their maps. Bytes,
 * tensors and keys that are not strings become strings, as Python would print them. */
void ost_json_write(ost_buffer *out, const ost_value *value, int indent);
/* The same on one line, for any parser: what is not finite is a string, and no map has a key twice. */
void ost_json_write_strict(ost_buffer *out, const ost_value *value);
/* Appends a quoted string. Control characters are escaped. A byte that is not UTF-8 becomes the text \xNN, and a lone
 * surrogate the text \uNNNN. */
void ost_json_write_string(ost_buffer *out, const char *text, size_t size);

#endif

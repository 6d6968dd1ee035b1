/* The outline: all of a state but its tensors' data, as JSON that keeps every type. It travels in __metadata__.
 *
 *   {"version": 1, "layout": {"dp": 2, ...}, "optimizer": "adamw", "tree": NODE}
 *
 * A node is null, a boolean, an integer, a finite float, a string, or an array that starts with a tag:
 *   ["list" | "tuple" | "set", NODE...]           ["map" | "ranks" | "object", KEY, NODE, KEY, NODE...]
 *   ["bytes" | "text" | "int" | "float", HEX]     the little-endian bytes of what JSON cannot hold
 *   ["tensor", FIELD, NODE...]                    stored under its name; the fields, each optional, are "key" (where it
 *                                                 is stored instead), "dtype" (if stored as U8) and "attributes"
 */
#ifndef OST_FORMATS_SAFETENSORS_OUTLINE_H
#define OST_FORMATS_SAFETENSORS_OUTLINE_H

#include "state/state.h"

#define OST_OUTLINE_VERSION 1

/* Also fills the map `tensors`, from key to tensor. */
OST_FALLIBLE ost_outline_write(ost_state *state, ost_buffer *text, ost_value *tensors, optstate_error *error);
/* Builds the state's tree. Each tensor that it takes from `tensors` is replaced there by None. */
OST_FALLIBLE ost_outline_read(ost_state *state, const ost_value *text, ost_value *tensors, optstate_error *error);

#endif

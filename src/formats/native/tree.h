/* The binary form of a value tree. */
#ifndef OST_NATIVE_TREE_H
#define OST_NATIVE_TREE_H

#include "base/cursor.h"
#include "state/tensor.h"

/* Tensors are written without their pieces, and appended to the list `tensors`. If that is NULL they are refused. */
OST_FALLIBLE ost_tree_encode(ost_arena *arena, const ost_value *value, ost_buffer *out, ost_value *tensors,
                             optstate_error *error);
OST_FALLIBLE ost_tree_decode(ost_arena *arena, ost_cursor *in, ost_value *tensors, ost_value **value,
                             optstate_error *error);

#endif

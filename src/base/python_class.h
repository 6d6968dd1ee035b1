/* The Python class that a plain value had, where its kind does not tell: a Counter is a map, and numpy.float32 a float.
 * Nothing in the engine goes by it, not even equality. It is kept so that a pickle can give the same class back. */
#ifndef OST_BASE_PYTHON_CLASS_H
#define OST_BASE_PYTHON_CLASS_H

#include "base/value.h"

typedef enum ost_python_class {
    OST_CLASS_PLAIN = 0,
    OST_CLASS_ORDERED_DICT,
    OST_CLASS_COUNTER,
    OST_CLASS_DEFAULT_DICT, /* only from ost_value_default_dict */
    OST_CLASS_FROZEN_SET,
    OST_CLASS_BYTE_ARRAY,
    OST_CLASS_TORCH_SIZE,
    OST_CLASS_PARAMETER,
    OST_CLASS_FROZEN_PARAMETER,
    OST_CLASS_STORAGE, /* of its tensor's dtype; those that follow are quantized, and named as in torch */
    OST_CLASS_QINT8_STORAGE,
    OST_CLASS_QUINT8_STORAGE,
    OST_CLASS_QINT32_STORAGE,
    OST_CLASS_QUINT4_STORAGE,
    OST_CLASS_QUINT2_STORAGE,
    /* A state's root is a map, whatever its file held. */
    OST_CLASS_ROOT_LIST,
    OST_CLASS_ROOT_TUPLE,
    OST_CLASS_ROOT_VALUE,
    OST_CLASS_NUMPY_SCALAR, /* plus its optstate_dtype */
} ost_python_class;

/* The attribute of a tensor that was a NumPy array. */
#define OST_ATTR_NUMPY "numpy"

/* NULL for a plain value. A NumPy scalar's is that of its dtype. */
const char *ost_class_name(int python_class);

/* For formats that store plain values: the classes inside `value`, as a value to store beside it. docs/native-format.md
 * describes it. `classes` becomes NULL if there are none. */
OPTSTATE_MUST_USE bool ost_classes_of(ost_arena *arena, const ost_value *value, ost_value **classes);
/* Gives them back, and passes over those that fit nothing. Both return false when memory runs out. */
OPTSTATE_MUST_USE bool ost_classes_restore(ost_arena *arena, ost_value **value, const ost_value *classes);

#endif

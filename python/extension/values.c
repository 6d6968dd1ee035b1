/* Value trees to and from Python objects. */
#include "pieces.h"

#include <string.h>

/* A class of optstate._values, borrowed: the module keeps it. */
static PyObject *value_class(const char *name) {
    static PyObject *classes;
    if (!classes) {
        PyObject *module = PyImport_ImportModule("optstate._values");
        classes = module ? PyModule_GetDict(module) : NULL;
    }
    return classes ? PyDict_GetItemString(classes, name) : NULL;
}

static PyObject *call_class(const char *name) {
    PyObject *type = value_class(name);
    return type ? PyObject_CallNoArgs(type) : NULL;
}

static bool has_class(PyObject *object, const char *name) {
    return (PyObject *)Py_TYPE(object) == value_class(name);
}

static PyObject *from_tensor(const optstate_tensor *tensor) {
    PyObject *type = value_class("StoredTensor");
    int ndim = optstate_tensor_ndim(tensor);
    PyObject *shape = type ? PyTuple_New(ndim) : NULL;
    for (int axis = 0; shape && axis < ndim; axis++) {
        PyObject *length = PyLong_FromLongLong(optstate_tensor_shape(tensor)[axis]);
        if (!length || PyTuple_SetItem(shape, axis, length) < 0) {
            Py_CLEAR(shape);
        }
    }
    if (!shape) {
        return NULL;
    }
    return PyObject_CallFunction(type, "KsN", (unsigned long long)(uintptr_t)tensor,
                                 optstate_dtype_torch_name(optstate_tensor_dtype(tensor)), shape);
}

static PyObject *from_text(const char *data, size_t size) {
    PyObject *text = PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, "surrogatepass");
    if (!text && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) {
        PyErr_Clear();
        text = PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, "surrogateescape");
    }
    return text;
}

PyObject *ost_py_from_name(const char *name) {
    return name ? from_text(name, strlen(name)) : Py_NewRef(Py_None);
}

typedef struct conversion {
    bool hashable; /* for a key or a member of a set */
    bool with_classes;
} conversion;

static PyObject *from_value(const optstate_value *value, conversion how);

static PyObject *from_sequence(const optstate_value *value, conversion how) {
    optstate_kind kind = optstate_value_kind(value);
    size_t count = optstate_value_count(value);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = from_value(optstate_value_item(value, i),
                                    (conversion){how.hashable || kind == OPTSTATE_SET, how.with_classes});
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(list);
        }
    }
    if (!list || (kind == OPTSTATE_LIST && !how.hashable)) {
        return list;
    }
    PyObject *result = kind != OPTSTATE_SET ? PyList_AsTuple(list)
                       : how.hashable       ? PyFrozenSet_New(list)
                                            : PySet_New(list);
    Py_DECREF(list);
    return result;
}

static PyObject *from_map(const optstate_value *value, conversion how) {
    PyObject *map = optstate_value_kind(value) == OPTSTATE_OBJECT || how.hashable ? call_class("InertObject")
                    : optstate_value_is_per_rank(value)                           ? call_class("RankMap")
                                                                                  : PyDict_New();
    for (size_t i = 0; map && i < optstate_value_count(value); i++) {
        PyObject *key = from_value(optstate_value_key(value, i), (conversion){true, how.with_classes});
        PyObject *item = key ? from_value(optstate_value_item(value, i), (conversion){false, how.with_classes}) : NULL;
        if (!item || PyDict_SetItem(map, key, item) < 0) {
            Py_CLEAR(map);
        }
        Py_XDECREF(key);
        Py_XDECREF(item);
    }
    return map;
}

static PyObject *from_container(const optstate_value *value, conversion how) {
    if (Py_EnterRecursiveCall(" in a checkpoint's tree")) {
        return NULL;
    }
    optstate_kind kind = optstate_value_kind(value);
    bool keyed = kind == OPTSTATE_MAP || kind == OPTSTATE_OBJECT;
    PyObject *object = keyed ? from_map(value, how) : from_sequence(value, how);
    Py_LeaveRecursiveCall();
    return object;
}

static PyObject *from_kind(const optstate_value *value, conversion how) {
    size_t size = 0;
    const char *data = optstate_value_bytes(value, &size);
    switch (optstate_value_kind(value)) {
    case OPTSTATE_NONE:
        return Py_NewRef(Py_None);
    case OPTSTATE_BOOLEAN:
        return PyBool_FromLong(optstate_value_int(value) != 0);
    case OPTSTATE_INT:
        return PyLong_FromLongLong(optstate_value_int(value));
    case OPTSTATE_FLOAT:
        return PyFloat_FromDouble(optstate_value_float(value));
    case OPTSTATE_STRING:
        return from_text(data, size);
    case OPTSTATE_BYTES:
        return PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
    case OPTSTATE_BIG_INT: {
        PyObject *decode = value_class("decode_big_int");
        return decode ? PyObject_CallFunction(decode, "y#", data, (Py_ssize_t)size) : NULL;
    }
    case OPTSTATE_TENSOR:
        return from_tensor(optstate_value_tensor(value));
    default:
        return from_container(value, how);
    }
}

static PyObject *from_value(const optstate_value *value, conversion how) {
    const optstate_value *factory = NULL;
    const char *name = how.with_classes ? optstate_value_class(value, &factory) : NULL;
    PyObject *plain = from_kind(value, how);
    if (!name || !plain) {
        return plain;
    }
    PyObject *type = value_class("WithClass");
    PyObject *maker = type ? ost_py_from_value(factory) : NULL;
    PyObject *result = maker ? PyObject_CallFunction(type, "sOO", name, plain, maker) : NULL;
    Py_DECREF(plain);
    Py_XDECREF(maker);
    return result;
}

PyObject *ost_py_from_value(const optstate_value *value) {
    return value ? from_value(value, (conversion){0}) : Py_NewRef(Py_None);
}

PyObject *ost_py_from_value_with_classes(const optstate_value *value) {
    return from_value(value, (conversion){.with_classes = true});
}

/* Takes `bytes` over; it may be NULL. */
static optstate_value *to_bytes(optstate_state *state, optstate_kind kind, PyObject *bytes) {
    if (!bytes) {
        return NULL;
    }
    optstate_value *value = optstate_value_new_bytes(state, kind, PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
    Py_DECREF(bytes);
    return value;
}

static optstate_value *to_int(optstate_state *state, PyObject *object) {
    int overflow;
    long long integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (!overflow) {
        return optstate_value_new_int(state, integer);
    }
    PyObject *encode = value_class("encode_big_int");
    return to_bytes(state, OPTSTATE_BIG_INT, encode ? PyObject_CallFunctionObjArgs(encode, object, NULL) : NULL);
}

static optstate_value *to_sequence(PyObject *handle, PyObject *object, optstate_kind kind) {
    optstate_state *state = ost_py_state(handle);
    PyObject *items = PySequence_List(object);
    optstate_value *sequence = items ? optstate_value_new(state, kind) : NULL;
    for (Py_ssize_t i = 0; sequence && i < PyList_Size(items); i++) {
        optstate_value *item = ost_py_to_value(handle, PyList_GetItem(items, i));
        if (!item || optstate_value_append(state, sequence, item, NULL) != OPTSTATE_OK) {
            sequence = NULL;
        }
    }
    Py_XDECREF(items);
    return sequence;
}

static optstate_value *to_map(PyObject *handle, PyObject *object) {
    optstate_state *state = ost_py_state(handle);
    bool per_rank = has_class(object, "RankMap");
    optstate_value *map = optstate_value_new(state, has_class(object, "InertObject") ? OPTSTATE_OBJECT : OPTSTATE_MAP);
    PyObject *key_object, *item_object;
    for (Py_ssize_t position = 0; map && PyDict_Next(object, &position, &key_object, &item_object);) {
        optstate_value *key = ost_py_to_value(handle, key_object);
        optstate_value *item = key ? ost_py_to_value(handle, item_object) : NULL;
        optstate_error error;
        if (!item) {
            return NULL;
        }
        if (per_rank && optstate_value_count(map) == 0) {
            map = optstate_value_new_per_rank(state, (int)optstate_value_int(key), item);
        } else if (optstate_value_put(state, map, key, item, &error) != OPTSTATE_OK) {
            ost_py_raise(&error);
            return NULL;
        }
    }
    return map;
}

/* NULL with nothing raised means that memory ran out. */
static optstate_value *to_value(PyObject *handle, optstate_state *state, PyObject *object) {
    if (object == Py_None) {
        return optstate_value_new(state, OPTSTATE_NONE);
    }
    if (PyBool_Check(object)) {
        return optstate_value_new_bool(state, object == Py_True);
    }
    if (PyLong_Check(object)) {
        return to_int(state, object);
    }
    if (PyFloat_Check(object)) {
        return optstate_value_new_float(state, PyFloat_AsDouble(object));
    }
    if (PyUnicode_Check(object)) {
        return to_bytes(state, OPTSTATE_STRING, PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass"));
    }
    if (PyBytes_Check(object)) {
        return to_bytes(state, OPTSTATE_BYTES, Py_NewRef(object));
    }
    if (PyDict_Check(object)) {
        return to_map(handle, object);
    }
    if (has_class(object, "NewTensor")) {
        optstate_tensor *tensor = ost_py_to_tensor(handle, object);
        return tensor ? optstate_value_new_tensor(state, tensor) : NULL;
    }
    if (PyList_Check(object) || PyTuple_Check(object)) {
        return to_sequence(handle, object, PyList_Check(object) ? OPTSTATE_LIST : OPTSTATE_TUPLE);
    }
    if (PyAnySet_Check(object)) {
        return to_sequence(handle, object, OPTSTATE_SET);
    }
    optstate_error error = {.status = OPTSTATE_UNSUPPORTED};
    PyObject *type = PyObject_Repr((PyObject *)Py_TYPE(object));
    if (type) {
        PyOS_snprintf(error.message, sizeof error.message,
                      "%s cannot be stored; use numbers, strings, bytes, lists, tuples, sets and dicts",
                      PyUnicode_AsUTF8AndSize(type, NULL));
        Py_DECREF(type);
        ost_py_raise(&error);
    }
    return NULL;
}

optstate_value *ost_py_to_value(PyObject *handle, PyObject *object) {
    optstate_state *state = ost_py_state(handle);
    if (!state || Py_EnterRecursiveCall(" in a state's tree")) {
        return NULL;
    }
    optstate_value *value = to_value(handle, state, object);
    Py_LeaveRecursiveCall();
    if (!value && !PyErr_Occurred()) {
        PyErr_NoMemory();
    }
    return value;
}

/* The module optstate._native, and the one place where the library's errors become exceptions. */
#include "binding.h"

#include <string.h>

#include "optstate/text.h"

static const char *error_class(optstate_status status) {
    switch (status) {
    case OPTSTATE_BAD_ARGUMENT:
        return "ArgumentError";
    case OPTSTATE_CORRUPT:
        return "CorruptError";
    case OPTSTATE_UNSUPPORTED:
        return "UnsupportedError";
    case OPTSTATE_IO:
        return "StorageError";
    case OPTSTATE_NO_MEMORY:
        return "OutOfMemoryError";
    default:
        return "Error";
    }
}

PyObject *ost_py_raise(const optstate_error *error) {
    PyObject *errors = PyImport_ImportModule("optstate._errors");
    PyObject *type = errors ? PyObject_GetAttrString(errors, error_class(error->status)) : NULL;
    if (type) {
        PyErr_Format(type, "%s", error->message); /* unlike PyErr_SetString, it takes a path that is not UTF-8 */
    }
    Py_XDECREF(type);
    Py_XDECREF(errors);
    return NULL;
}

PyObject *ost_py_result(optstate_status status, const optstate_error *error) {
    return status == OPTSTATE_OK ? Py_NewRef(Py_None) : ost_py_raise(error);
}

int ost_py_parse_dtype(PyObject *object, void *dtype) {
    optstate_dtype *parsed = dtype;
    *parsed = OPTSTATE_DTYPE_NONE;
    if (object == Py_None) {
        return 1;
    }
    const char *name = PyUnicode_AsUTF8AndSize(object, NULL);
    if (!name) {
        return 0;
    }
    *parsed = optstate_dtype_parse(name);
    if (*parsed == OPTSTATE_DTYPE_NONE) {
        optstate_error error = {.status = OPTSTATE_UNSUPPORTED};
        PyOS_snprintf(error.message, sizeof error.message, "the dtype %s is not supported; convert to another", name);
        ost_py_raise(&error);
        return 0;
    }
    return 1;
}

int ost_py_parse_address(PyObject *object, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(object);
    return !PyErr_Occurred();
}

static void count_bytes(void *total, const char *text, size_t size) {
    (void)text;
    *(size_t *)total += size;
}

static void append_bytes(void *end, const char *text, size_t size) {
    memcpy(*(char **)end, text, size);
    *(char **)end += size;
}

static PyObject *escape(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *text;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y#", &text, &size)) {
        return NULL;
    }
    size_t total = 0;
    optstate_text_escape(text, (size_t)size, count_bytes, &total);
    PyObject *escaped = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)total);
    if (escaped) {
        char *end = PyBytes_AsString(escaped);
        optstate_text_escape(text, (size_t)size, append_bytes, (void *)&end);
    }
    return escaped;
}

static PyMethodDef functions[] = {{"escape", escape, METH_VARARGS, NULL}, {NULL}};

static int add_submodule(PyObject *parent, const char *name, int (*fill)(PyObject *module)) {
    char full_name[64];
    PyOS_snprintf(full_name, sizeof full_name, "optstate._native.%s", name);
    PyObject *module = PyImport_AddModule(full_name);
    return !module || fill(module) < 0 ? -1 : PyModule_AddObjectRef(parent, name, module);
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "optstate._native", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void);
PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module || PyModule_AddStringConstant(module, "VERSION", OPTSTATE_VERSION) < 0 ||
        ost_py_add_state(module) < 0 || ost_py_add_save(module) < 0 || ost_py_add_run(module) < 0 ||
        ost_py_add_convert(module) < 0 || ost_py_add_signals(module) < 0 || ost_py_add_neuron(module) < 0 ||
        ost_py_add_paddle(module) < 0 || ost_py_add_stores(module) < 0 || ost_py_add_command(module) < 0 ||
        add_submodule(module, "optim", ost_py_add_optim) < 0 || add_submodule(module, "table", ost_py_add_table) < 0 ||
        add_submodule(module, "config", ost_py_add_config) < 0 ||
        add_submodule(module, "training", ost_py_add_training) < 0) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}

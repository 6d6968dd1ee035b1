/* _native.State: the handle of a state that was opened, or is being built for a save. */
#include "pieces.h"

#include "optstate/formats.h"

typedef struct state_handle {
    PyObject base;
    optstate_state *state;
    PyObject *kept; /* a list */
    int borrowers;
    bool closed;
} state_handle;

static PyObject *handle_type;

static void release_if_unused(state_handle *handle) {
    if (handle->closed && handle->borrowers == 0) {
        optstate_state_close(handle->state);
        handle->state = NULL;
        Py_CLEAR(handle->kept);
    }
}

PyObject *ost_py_state_wrap(optstate_state *state) {
    state_handle *handle = (state_handle *)PyType_GenericAlloc((PyTypeObject *)handle_type, 0);
    if (!handle) {
        optstate_state_close(state);
        return NULL;
    }
    handle->state = state;
    handle->kept = PyList_New(0);
    if (!handle->kept) {
        Py_CLEAR(handle);
    }
    return (PyObject *)handle;
}

optstate_state *ost_py_state(PyObject *handle) {
    if ((PyObject *)Py_TYPE(handle) != handle_type) {
        PyErr_SetString(PyExc_TypeError, "expected an optstate._native.State");
        return NULL;
    }
    if (((state_handle *)handle)->closed) {
        ost_py_raise(&(optstate_error){OPTSTATE_BAD_ARGUMENT, "the checkpoint has been closed; open it again"});
        return NULL;
    }
    return ((state_handle *)handle)->state;
}

optstate_state *ost_py_state_borrow(PyObject *handle) {
    optstate_state *state = ost_py_state(handle);
    if (state) {
        Py_INCREF(handle);
        ((state_handle *)handle)->borrowers++;
    }
    return state;
}

void ost_py_state_return(PyObject *handle) {
    ((state_handle *)handle)->borrowers--;
    release_if_unused((state_handle *)handle);
    Py_DECREF(handle);
}

bool ost_py_state_keep(PyObject *handle, PyObject *object) {
    return ost_py_state(handle) && PyList_Append(((state_handle *)handle)->kept, object) == 0;
}

static PyObject *state_close(PyObject *self, PyObject *unused) {
    (void)unused;
    ((state_handle *)self)->closed = true;
    release_if_unused((state_handle *)self);
    Py_RETURN_NONE;
}

static void state_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    Py_DECREF(state_close(self, NULL));
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *state_report_reads(PyObject *self, PyObject *unused) {
    (void)unused;
    optstate_state *state = ost_py_state(self);
    const optstate_value *bytes = NULL;
    optstate_error error;
    if (state && optstate_state_report_reads(state, &bytes, &error) != OPTSTATE_OK) {
        return ost_py_raise(&error);
    }
    return state ? ost_py_from_value(bytes) : NULL;
}

static PyObject *state_facts(PyObject *self, PyObject *unused) {
    (void)unused;
    const optstate_state *state = ost_py_state(self);
    if (!state) {
        return NULL;
    }
    optstate_layout layout = optstate_state_layout(state);
    return Py_BuildValue("{szsNszsNsNs{sisisisisisi}}", "format", optstate_state_format(state), "partial",
                         ost_py_from_name(optstate_state_partial(state)), "identity", optstate_state_identity(state),
                         "optimizer", ost_py_from_name(optstate_state_optimizer(state)), "warnings",
                         ost_py_from_value(optstate_state_warnings(state)), "layout", "ranks", layout.ranks, "dp",
                         layout.dp, "tp", layout.tp, "pp", layout.pp, "ep", layout.ep, "zero_stage", layout.zero_stage);
}

static PyObject *state_tree(PyObject *self, PyObject *unused) {
    (void)unused;
    const optstate_state *state = ost_py_state(self);
    return state ? ost_py_from_value(optstate_state_root(state)) : NULL;
}

static PyObject *state_tree_with_classes(PyObject *self, PyObject *unused) {
    (void)unused;
    const optstate_state *state = ost_py_state(self);
    return state ? ost_py_from_value_with_classes(optstate_state_root(state)) : NULL;
}

static PyObject *state_leaves(PyObject *self, PyObject *unused) {
    (void)unused;
    const optstate_state *state = ost_py_state(self);
    return state ? ost_py_from_value(optstate_state_leaves(state)) : NULL;
}

static PyObject *state_attributes(PyObject *self, PyObject *address) {
    void *tensor;
    if (!ost_py_state(self) || !ost_py_parse_address(address, &tensor)) {
        return NULL;
    }
    const optstate_value *attributes = optstate_tensor_attributes(tensor);
    return attributes ? ost_py_from_value(attributes) : PyDict_New();
}

static PyObject *state_put(PyObject *self, PyObject *arguments) {
    PyObject *key_object, *item_object;
    if (!PyArg_ParseTuple(arguments, "OO", &key_object, &item_object)) {
        return NULL;
    }
    optstate_value *key = ost_py_to_value(self, key_object);
    optstate_value *item = key ? ost_py_to_value(self, item_object) : NULL;
    if (!item) {
        return NULL;
    }
    optstate_state *state = ost_py_state(self);
    optstate_error error;
    return ost_py_result(optstate_value_put(state, optstate_state_root(state), key, item, &error), &error);
}

static PyObject *state_describe(PyObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"ranks", "dp", "zero_stage", NULL};
    optstate_layout layout = {-1, -1, -1, -1, -1, -1};
    optstate_state *state = ost_py_state(self);
    if (!state || !PyArg_ParseTupleAndKeywords(arguments, keywords, "|$iii", names, &layout.ranks, &layout.dp,
                                               &layout.zero_stage)) {
        return NULL;
    }
    optstate_state_set_layout(state, layout);
    Py_RETURN_NONE;
}

static PyObject *state_watch_crcs(PyObject *self, PyObject *unused) {
    (void)unused;
    optstate_state *state = ost_py_state(self);
    optstate_error error;
    return state ? ost_py_result(optstate_state_watch_crcs(state, &error), &error) : NULL;
}

static PyObject *state_guard_reads(PyObject *self, PyObject *unused) {
    (void)unused;
    optstate_state *state = ost_py_state(self);
    optstate_error error;
    return state ? ost_py_result(optstate_state_guard_reads(state, &error), &error) : NULL;
}

static PyObject *state_bid_for_crcs(PyObject *self, PyObject *arguments) {
    int rank;
    optstate_state *state = PyArg_ParseTuple(arguments, "i", &rank) ? ost_py_state_borrow(self) : NULL;
    if (!state) {
        return NULL;
    }
    optstate_error error;
    int64_t *bids;
    size_t count;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_state_bid_for_crcs(state, rank, &bids, &count, &error);
    PyEval_RestoreThread(thread);
    ost_py_state_return(self);
    return status == OPTSTATE_OK
               ? PyMemoryView_FromMemory((char *)bids, (Py_ssize_t)(count * sizeof *bids), OST_PY_WRITABLE)
               : ost_py_raise(&error);
}

static PyObject *state_check_crcs(PyObject *self, PyObject *unused) {
    (void)unused;
    optstate_state *state = ost_py_state_borrow(self);
    if (!state) {
        return NULL;
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_state_check_crcs(state, NULL, &error);
    PyEval_RestoreThread(thread);
    ost_py_state_return(self);
    return ost_py_result(status, &error);
}

static PyObject *create_state(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    optstate_state *state;
    optstate_error error;
    return optstate_state_create(&state, &error) == OPTSTATE_OK ? ost_py_state_wrap(state) : ost_py_raise(&error);
}

static PyObject *parse_torch(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y#", &data, &size)) {
        return NULL;
    }
    optstate_state *state;
    optstate_error error;
    const optstate_status status = optstate_torch_parse(data, (size_t)size, &state, &error);
    return status == OPTSTATE_OK ? ost_py_state_wrap(state) : ost_py_raise(&error);
}

const char *const *ost_py_borrow_strings(PyObject *tuple, const char ***next) {
    const char **strings = *next;
    Py_ssize_t count = PyTuple_Size(tuple);
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        strings[i] = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(tuple, i), NULL);
    }
    *next += count + 1;
    return count > 0 ? strings : NULL;
}

static PyObject *open_state(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *path, *names_file, *plan_file, *model, *optimizer, *model_layout, *hf_config_file;
    PyObject *include, *exclude, *set, *copies;
    int as_stored = 0;
    if (!PyArg_ParseTuple(arguments, "yO!O!O!yyzzzypO!", &path, &PyTuple_Type, &include, &PyTuple_Type, &exclude,
                          &PyTuple_Type, &set, &names_file, &plan_file, &model, &optimizer, &model_layout,
                          &hf_config_file, &as_stored, &PyTuple_Type, &copies)) {
        return NULL;
    }
    const char **strings =
        PyMem_Calloc((size_t)(PyTuple_Size(include) + PyTuple_Size(exclude) + PyTuple_Size(set)) + 3, sizeof *strings);
    optstate_copy *listed = PyMem_Calloc((size_t)PyTuple_Size(copies) + 1, sizeof *listed);
    if (!strings || !listed) {
        PyMem_Free(strings);
        PyMem_Free(listed);
        return PyErr_NoMemory();
    }
    const char **next = strings;
    optstate_open_options options = {.names_file = *names_file ? names_file : NULL,
                                     .plan_file = *plan_file ? plan_file : NULL,
                                     .model = model,
                                     .optimizer = optimizer,
                                     .as_stored = as_stored,
                                     .model_layout = model_layout,
                                     .hf_config_file = *hf_config_file ? hf_config_file : NULL};
    options.include = ost_py_borrow_strings(include, &next);
    options.exclude = ost_py_borrow_strings(exclude, &next);
    options.set = ost_py_borrow_strings(set, &next);
    options.copies = listed;
    for (Py_ssize_t i = 0; i < PyTuple_Size(copies) && !PyErr_Occurred(); i++) {
        options.copy_count +=
            PyArg_ParseTuple(PyTuple_GetItem(copies, i), "ys", &listed[i].path, &listed[i].place) != 0;
    }
    PyObject *handle = NULL;
    if (!PyErr_Occurred()) {
        optstate_state *state;
        optstate_error error;
        PyThreadState *thread = PyEval_SaveThread();
        optstate_status status = optstate_state_open(path, &options, &state, &error);
        PyEval_RestoreThread(thread);
        handle = status == OPTSTATE_OK ? ost_py_state_wrap(state) : ost_py_raise(&error);
    }
    PyMem_Free(strings);
    PyMem_Free(listed);
    return handle;
}

static PyMethodDef handle_methods[] = {
    {"close", state_close, METH_NOARGS, NULL},
    {"facts", state_facts, METH_NOARGS, NULL},
    {"report_reads", state_report_reads, METH_NOARGS, NULL},
    {"tree", state_tree, METH_NOARGS, NULL},
    {"tree_with_classes", state_tree_with_classes, METH_NOARGS, NULL},
    {"leaves", state_leaves, METH_NOARGS, NULL},
    {"attributes", state_attributes, METH_O, NULL},
    {"read", ost_py_read, METH_VARARGS, NULL},
    {"grow", ost_py_grow, METH_VARARGS, NULL},
    {"estimate", ost_py_estimate, METH_VARARGS, NULL},
    {"identify", ost_py_identify, METH_VARARGS, NULL},
    {"watch_crcs", state_watch_crcs, METH_NOARGS, NULL},
    {"guard_reads", state_guard_reads, METH_NOARGS, NULL},
    {"bid_for_crcs", state_bid_for_crcs, METH_VARARGS, NULL},
    {"check_crcs", state_check_crcs, METH_NOARGS, NULL},
    {"put", state_put, METH_VARARGS, NULL},
    {"describe", (PyCFunction)(void (*)(void))state_describe, METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL},
};

static PyMethodDef functions[] = {
    {"create_state", create_state, METH_NOARGS, NULL},
    {"open_state", open_state, METH_VARARGS, NULL},
    {"parse_torch", parse_torch, METH_VARARGS, NULL},
    {"hash_pieces", ost_py_hash_pieces, METH_O, NULL},
    {"master_stream", ost_py_master_stream, METH_VARARGS, NULL},
    {"sample", ost_py_sample, METH_O, NULL},
    {NULL},
};

int ost_py_add_state(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_dealloc, state_dealloc}, {Py_tp_methods, handle_methods}, {0}};
    static PyType_Spec spec = {"optstate._native.State", sizeof(state_handle), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    handle_type = PyType_FromSpec(&spec);
    if (!handle_type || PyModule_AddObjectRef(module, "State", handle_type) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}

#include "optim_table.h"

#include "dlpack.h"

#define TABLE "optstate.optim.Table"
#define PREFETCH_DISTANCE 8

ost_py_table *ost_py_optim_table(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, TABLE);
}

static void free_table(ost_py_table *rows) {
    for (Py_ssize_t i = 0; i < rows->count; i++) {
        PyMem_Free((void *)rows->params[i].box);
    }
    PyMem_Free(rows);
}

static void release_table(PyObject *capsule) {
    free_table(ost_py_optim_table(capsule));
}

/* None, or (length, offset, extent) for each axis. */
static int parse_box(PyObject *axes, void *pointer) {
    if (axes == Py_None) {
        return 1;
    }
    const Py_ssize_t ndim = PyTuple_Size(axes);
    if (ndim < 0 || ndim > OPTSTATE_MAX_DIMS) {
        PyErr_Format(PyExc_ValueError, "a box is a tuple of at most %d axes", OPTSTATE_MAX_DIMS);
        return 0;
    }
    optstate_optim_box *box = PyMem_Calloc(1, sizeof *box);
    if (!box) {
        PyErr_NoMemory();
        return 0;
    }
    *(const optstate_optim_box **)pointer = box;
    for (; box->ndim < ndim; box->ndim++) {
        const int axis = box->ndim;
        if (!PyArg_ParseTuple(PyTuple_GetItem(axes, axis), "LLL", &box->shape[axis], &box->offset[axis],
                              &box->extent[axis])) {
            return 0;
        }
    }
    return 1;
}

/* For each role an address, an array of a store, or None. */
static int parse_state(PyObject *roles, void *pointer) {
    optstate_optim_param *param = pointer;
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES && !PyErr_Occurred(); role++) {
        PyObject *item = PyTuple_GetItem(roles, role);
        if (item && PyLong_Check(item)) {
            param->state[role] = PyLong_AsVoidPtr(item);
        } else if (item && item != Py_None) {
            param->stored[role] = PyCapsule_GetPointer(item, OST_PY_ARRAY);
        }
    }
    return !PyErr_Occurred();
}

static bool parse_row(PyObject *row, optstate_optim_param *param) {
    int partial = 0;
    const bool parsed =
        PyArg_ParseTuple(row, "LO&O&O&iO&pO&LiKLO&", &param->elems, ost_py_parse_dtype, &param->weight_dtype,
                         ost_py_parse_dtype, &param->grad_dtype, ost_py_parse_dtype, &param->state_dtype, &param->group,
                         ost_py_parse_address, &param->step, &partial, parse_state, param, &param->stored_begin,
                         &param->copies, &param->key, &param->begin, parse_box, &param->box);
    param->partial = partial;
    return parsed;
}

static PyObject *make_table(PyObject *Py_UNUSED(module), PyObject *list) {
    const Py_ssize_t count = PyList_Size(list);
    if (count < 0) {
        return NULL;
    }
    ost_py_table *rows = PyMem_Calloc(1, sizeof *rows + (size_t)count * sizeof rows->params[0]);
    if (!rows) {
        return PyErr_NoMemory();
    }
    rows->count = count;
    bool parsed = true;
    for (Py_ssize_t i = 0; i < count && parsed; i++) {
        parsed = parse_row(PyList_GetItem(list, i), &rows->params[i]);
    }
    PyObject *capsule = parsed ? PyCapsule_New(rows, TABLE, release_table) : NULL;
    if (!capsule) {
        free_table(rows);
    }
    return capsule;
}

static PyObject *set_addresses(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *weights, *grads;
    ost_py_table *rows = NULL;
    if (!PyArg_ParseTuple(arguments, "OO!O!", &capsule, &PyList_Type, &weights, &PyList_Type, &grads) ||
        !(rows = ost_py_optim_table(capsule))) {
        return NULL;
    }
    if (PyList_Size(weights) != rows->count || PyList_Size(grads) != rows->count) {
        return PyErr_Format(PyExc_ValueError, "a table of %zd rows needs as many addresses", rows->count);
    }
    for (Py_ssize_t i = 0; i < rows->count; i++) {
        rows->params[i].weight = PyLong_AsVoidPtr(PyList_GetItem(weights, i));
        rows->params[i].grad = PyLong_AsVoidPtr(PyList_GetItem(grads, i));
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* With thousands of small tensors, asking PyTorch about them costs more than the update, mostly in cache misses. So all
 * facts of a tensor are read together, through methods and properties that are looked up once. */
typedef struct accessors {
    PyObject *data_ptr, *is_contiguous; /* methods */
    PyObject *grad, *dtype, *nbytes;    /* properties */
    descrgetfunc get;
    dlpack_look look; /* answers all but `grad` in one call; NULL with an older PyTorch */
} accessors;

static int parse_accessors(PyObject *tuple, void *pointer) {
    accessors *access = pointer;
    PyObject *exchange;
    if (!PyArg_ParseTuple(tuple, "OOO!O!O!O", &access->data_ptr, &access->is_contiguous, &PyGetSetDescr_Type,
                          &access->grad, &PyGetSetDescr_Type, &access->dtype, &PyGetSetDescr_Type, &access->nbytes,
                          &exchange)) {
        return 0;
    }
    access->get = (descrgetfunc)PyType_GetSlot(&PyGetSetDescr_Type, Py_tp_descr_get);
    access->look = dlpack_look_of(exchange);
    return 1;
}

/* Takes over `answer`. An accessor that raises, as data_ptr does for a sparse tensor, counts as a difference. */
static bool is(PyObject *answer, PyObject *expected) {
    const bool same = answer && PyObject_RichCompareBool(answer, expected, Py_EQ) == 1;
    Py_XDECREF(answer);
    return same;
}

static PyObject *call(PyObject *method, PyObject *tensor) {
    return PyObject_CallFunctionObjArgs(method, tensor, NULL);
}

/* A sweep over thousands of objects would wait for a cache miss at each. */
static PyObject *item_at(PyObject *list, Py_ssize_t index) {
    if (index + PREFETCH_DISTANCE < PyList_Size(list)) {
        __builtin_prefetch(PyList_GetItem(list, index + PREFETCH_DISTANCE));
    }
    return PyList_GetItem(list, index);
}

static bool is_dense_at(const accessors *access, PyObject *tensor, PyObject *address) {
    if (!access->look) {
        return is(call(access->data_ptr, tensor), address) && is(call(access->is_contiguous, tensor), Py_True);
    }
    dlpack_tensor found;
    return address != Py_None && access->look(tensor, &found) == 0 && dlpack_dense_bytes(&found) >= 0 &&
           found.data + found.byte_offset == PyLong_AsVoidPtr(address);
}

/* Finds the data of a dense tensor. `layout` has the dtype, which is `dtype`, and the size in bytes that it must have.
 */
static bool find_data(const accessors *access, PyObject *tensor, PyObject *layout, optstate_dtype dtype,
                      const char **data) {
    if (access->look) {
        dlpack_tensor found = {0};
        const bool fits = access->look(tensor, &found) == 0 && dlpack_float_dtype(&found) == dtype &&
                          dlpack_dense_bytes(&found) == PyLong_AsLongLong(PyTuple_GetItem(layout, 1));
        *data = found.data + found.byte_offset;
        return fits;
    }
    const bool fits = is(access->get(access->dtype, tensor, NULL), PyTuple_GetItem(layout, 0)) &&
                      is(access->get(access->nbytes, tensor, NULL), PyTuple_GetItem(layout, 1)) &&
                      is(call(access->is_contiguous, tensor), Py_True);
    PyObject *address = fits ? call(access->data_ptr, tensor) : NULL;
    *data = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return address != NULL;
}

/* Fills `grads`, which has a place for each row. `addresses` has None for a weight that had no gradient. */
static bool collect_gradients(const accessors *access, PyObject *listed, PyObject *addresses, PyObject *grads) {
    Py_ssize_t row = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(listed); i++) {
        PyObject *weight = item_at(listed, i), *address = item_at(addresses, i);
        PyObject *grad = address ? access->get(access->grad, weight, NULL) : NULL;
        if (grad == Py_None && address == Py_None) {
            Py_DECREF(grad);
            continue;
        }
        /* The list takes the reference over, even where it has no such place. */
        if (!grad || PyList_SetItem(grads, row++, grad) < 0 || grad == Py_None ||
            !is_dense_at(access, weight, address)) {
            return false;
        }
    }
    return row == PyList_Size(grads);
}

/* `layouts` has each gradient's dtype and size in bytes. */
static bool point_at_gradients(const accessors *access, ost_py_table *rows, PyObject *grads, PyObject *layouts) {
    for (Py_ssize_t i = 0; i < rows->count; i++) {
        PyObject *grad = item_at(grads, i), *layout = item_at(layouts, i);
        optstate_optim_param *param = &rows->params[i];
        const char *data;
        if (!layout || !find_data(access, grad, layout, param->grad_dtype, &data)) {
            return false;
        }
        param->grad = data ? data + param->begin * optstate_dtype_bytes(param->grad_dtype) : NULL;
    }
    return true;
}

static PyObject *bind_gradients(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *listed, *addresses, *layouts;
    ost_py_table *rows = NULL;
    accessors access;
    if (!PyArg_ParseTuple(arguments, "OO!(O!O!)O&", &capsule, &PyList_Type, &listed, &PyList_Type, &addresses,
                          &PyList_Type, &layouts, parse_accessors, &access) ||
        !(rows = ost_py_optim_table(capsule))) {
        return NULL;
    }
    PyObject *grads = PyList_New(rows->count);
    if (!grads ||
        (collect_gradients(&access, listed, addresses, grads) && point_at_gradients(&access, rows, grads, layouts))) {
        return grads;
    }
    Py_DECREF(grads);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) {
        return NULL;
    }
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *have_addresses(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *tensors, *addresses;
    accessors access;
    if (!PyArg_ParseTuple(arguments, "O!O!O&", &PyList_Type, &tensors, &PyList_Type, &addresses, parse_accessors,
                          &access)) {
        return NULL;
    }
    bool same = PyList_Size(tensors) == PyList_Size(addresses);
    for (Py_ssize_t i = 0; same && i < PyList_Size(tensors); i++) {
        same = is_dense_at(&access, item_at(tensors, i), item_at(addresses, i));
    }
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

/* Compares from `*at` on, and moves it past the container's items. */
static bool holds_next(PyObject *container, PyObject *items, Py_ssize_t *at) {
    const Py_ssize_t count = PyList_Size(items);
    if (PyList_Check(container)) {
        const Py_ssize_t length = PyList_Size(container);
        bool same = length <= count - *at;
        for (Py_ssize_t i = 0; same && i < length; i++) {
            same = PyList_GetItem(container, i) == PyList_GetItem(items, (*at)++);
        }
        return same;
    }
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value); *at += 2) {
        if (count - *at < 2 || key != PyList_GetItem(items, *at) || value != PyList_GetItem(items, *at + 1)) {
            return false;
        }
    }
    return true;
}

static PyObject *hold_same_objects(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *containers, *items;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &containers, &PyList_Type, &items)) {
        return NULL;
    }
    Py_ssize_t at = 0;
    bool same = true;
    for (Py_ssize_t i = 0; same && i < PyList_Size(containers); i++) {
        same = holds_next(item_at(containers, i), items, &at);
    }
    return PyBool_FromLong(same && at == PyList_Size(items));
}

static PyMethodDef methods[] = {
    {"make_table", make_table, METH_O},
    {"set_addresses", set_addresses, METH_VARARGS},
    {"bind_gradients", bind_gradients, METH_VARARGS},
    {"have_addresses", have_addresses, METH_VARARGS},
    {"hold_same_objects", hold_same_objects, METH_VARARGS},
    {NULL},
};

int ost_py_add_optim_table(PyObject *module) {
    return PyModule_AddFunctions(module, methods);
}

#include "optim_table.h"

#include <stdlib.h>

#define TABLE "optstate.optim.Table"
#define SLOT "optstate.optim.Slot"

ost_py_table *ost_py_optim_table(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, TABLE);
}

ost_py_slot *ost_py_optim_slot(PyObject *slot) {
    PyObject *capsule = PyTuple_GetItem(slot, 0);
    return capsule ? PyCapsule_GetPointer(capsule, SLOT) : NULL;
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

static int parse_row(PyObject *row, void *pointer) {
    optstate_optim_param *param = pointer;
    return PyArg_ParseTuple(row, "LO&O&O&O&O&LO&", &param->elems, ost_py_parse_dtype, &param->weight_dtype,
                            ost_py_parse_dtype, &param->grad_dtype, ost_py_parse_dtype, &param->state_dtype,
                            ost_py_parse_address, &param->step, parse_state, param, &param->begin, parse_box,
                            &param->box);
}

static void free_slot(ost_py_slot *slot) {
    PyMem_Free((void *)slot->param.box);
    PyMem_Free(slot);
}

static void release_slot(PyObject *capsule) {
    free_slot(PyCapsule_GetPointer(capsule, SLOT));
}

static PyObject *make_slot(PyObject *Py_UNUSED(module), PyObject *arguments) {
    ost_py_slot *slot = PyMem_Calloc(1, sizeof *slot);
    if (!slot) {
        return PyErr_NoMemory();
    }
    PyObject *capsule = NULL, **arrays = slot->arrays;
    if (PyArg_ParseTuple(arguments, "O&|(iOO!(OOOO))(O&LpOO)", parse_row, &slot->param, &slot->kind, &slot->entry,
                         &PyList_Type, &slot->items, &arrays[0], &arrays[1], &arrays[2], &arrays[3],
                         ost_py_parse_address, &slot->weight, &slot->local_elems, &slot->is_direct, &slot->weight_dtype,
                         &slot->grad_dtype)) {
        capsule = PyCapsule_New(slot, SLOT, release_slot);
    }
    if (!capsule) {
        free_slot(slot);
    }
    return capsule;
}

static void release_table(PyObject *capsule) {
    PyMem_Free(ost_py_optim_table(capsule));
}

static PyObject *new_table(Py_ssize_t capacity) {
    ost_py_table *rows = PyMem_Calloc(1, sizeof *rows + (size_t)capacity * sizeof rows->params[0]);
    if (!rows) {
        return PyErr_NoMemory();
    }
    rows->capacity = capacity;
    PyObject *capsule = PyCapsule_New(rows, TABLE, release_table);
    if (!capsule) {
        PyMem_Free(rows);
    }
    return capsule;
}

static PyObject *make_table(PyObject *Py_UNUSED(module), PyObject *number) {
    const size_t capacity = PyLong_AsSize_t(number);
    if (capacity > INT32_MAX) {
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
    return new_table((Py_ssize_t)capacity);
}

static char *element_at(const void *array, optstate_dtype dtype, int64_t index) {
    return array ? (char *)array + index * (int64_t)optstate_dtype_bytes(dtype) : NULL;
}

void ost_py_optim_place(optstate_optim_param *row, const ost_py_slot *slot, void *weight, const void *grad) {
    const int group = row->group, copies = row->copies;
    const uint64_t key = row->key;
    *row = slot->param;
    row->group = group;
    row->copies = copies;
    row->key = key;
    row->weight = element_at(weight, row->weight_dtype, row->begin);
    row->grad = element_at(grad, row->grad_dtype, row->begin);
}

static PyObject *place(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *table, *capsule;
    Py_ssize_t index;
    void *weight, *grad;
    ost_py_table *rows = NULL;
    const ost_py_slot *slot = NULL;
    if (!PyArg_ParseTuple(arguments, "OnOO&O&", &table, &index, &capsule, ost_py_parse_address, &weight,
                          ost_py_parse_address, &grad) ||
        !(rows = ost_py_optim_table(table)) || !(slot = PyCapsule_GetPointer(capsule, SLOT))) {
        return NULL;
    }
    if (index < 0 || index > rows->count || index >= rows->capacity) {
        return PyErr_Format(PyExc_IndexError, "a table of %zd rows has no place %zd", rows->count, index);
    }
    rows->count += index == rows->count;
    ost_py_optim_place(&rows->params[index], slot, weight, grad);
    Py_RETURN_NONE;
}

static bool cut_row(const ost_py_table *rows, PyObject *part, optstate_optim_param *row) {
    Py_ssize_t index;
    long long start, stop;
    void *weight, *grad;
    if (!PyArg_ParseTuple(part, "nLLO&O&", &index, &start, &stop, ost_py_parse_address, &weight, ost_py_parse_address,
                          &grad)) {
        return false;
    }
    if (index < 0 || index >= rows->count || start < 0 || start > stop || stop > rows->params[index].elems) {
        PyErr_Format(PyExc_IndexError, "row %zd has no elements %lld to %lld", index, start, stop);
        return false;
    }
    *row = rows->params[index];
    row->partial = stop < row->elems;
    row->elems = stop - start;
    row->begin += start;
    row->stored_begin = start;
    row->weight = weight ? weight : element_at(row->weight, row->weight_dtype, start);
    row->grad = grad ? grad : element_at(row->grad, row->grad_dtype, start);
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        const optstate_dtype dtype = role == OPTSTATE_OPTIM_MASTER ? OPTSTATE_F32 : row->state_dtype;
        row->state[role] = element_at(row->state[role], dtype, start);
    }
    return true;
}

static PyObject *cut_table(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *table, *parts, *made = NULL;
    const ost_py_table *rows = NULL;
    if (!PyArg_ParseTuple(arguments, "OO!", &table, &PyList_Type, &parts) || !(rows = ost_py_optim_table(table)) ||
        !(made = new_table(PyList_Size(parts)))) {
        return NULL;
    }
    for (ost_py_table *cut = ost_py_optim_table(made); cut->count < cut->capacity; cut->count++) {
        if (!cut_row(rows, PyList_GetItem(parts, cut->count), &cut->params[cut->count])) {
            Py_DECREF(made);
            return NULL;
        }
    }
    return made;
}

typedef struct span {
    uintptr_t begin, end;
} span;

static int compare_spans(const void *left, const void *right) {
    const span *a = left, *b = right;
    return (a->begin > b->begin) - (a->begin < b->begin);
}

static PyObject *share_memory(PyObject *Py_UNUSED(module), PyObject *slots) {
    const Py_ssize_t length = PyList_Size(slots);
    span *spans = length < 0 ? NULL : PyMem_Calloc((size_t)length + 1, sizeof *spans);
    if (!spans) {
        return length < 0 ? NULL : PyErr_NoMemory();
    }
    size_t count = 0;
    for (Py_ssize_t i = 0; i < length; i++) {
        PyObject *item = PyList_GetItem(slots, i);
        const ost_py_slot *slot = item == Py_None ? NULL : ost_py_optim_slot(item);
        if (slot && slot->weight && slot->local_elems > 0) {
            const char *end = element_at(slot->weight, slot->param.weight_dtype, slot->local_elems);
            spans[count++] = (span){(uintptr_t)slot->weight, (uintptr_t)end};
        }
    }
    qsort(spans, count, sizeof *spans, compare_spans);
    bool shared = false;
    for (size_t i = 1; i < count; i++) {
        shared |= spans[i - 1].end > spans[i].begin;
    }
    PyMem_Free(spans);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(shared);
}

static PyMethodDef methods[] = {
    {"make_slot", make_slot, METH_VARARGS}, {"make_table", make_table, METH_O},     {"place", place, METH_VARARGS},
    {"cut_table", cut_table, METH_VARARGS}, {"share_memory", share_memory, METH_O}, {NULL},
};

int ost_py_add_optim_table(PyObject *module) {
    return PyModule_AddFunctions(module, methods);
}

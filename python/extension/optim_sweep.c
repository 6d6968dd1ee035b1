/* The sweep before each step: which parameters have gradients, and whether their slots still describe them. */
#include "optim_table.h"

#include "dlpack.h"

#define PREFETCH_DISTANCE 8

/* With thousands of small tensors, asking PyTorch about them costs more than the update, mostly in cache misses. So all
 * facts of a tensor are read together, through methods and properties that are looked up once. */
typedef struct accessors {
    PyObject *data_ptr, *is_contiguous; /* methods */
    PyObject *grad, *dtype, *nbytes;    /* properties */
    PyObject *parameter_class, *tensor_class;
    descrgetfunc get;
    dlpack_look look; /* answers all but `grad` in one call; NULL with an older PyTorch */
} accessors;

static int parse_accessors(PyObject *tuple, void *pointer) {
    accessors *access = pointer;
    PyObject *exchange;
    if (!PyArg_ParseTuple(tuple, "OOOOO!O!O!O", &access->parameter_class, &access->tensor_class, &access->data_ptr,
                          &access->is_contiguous, &PyGetSetDescr_Type, &access->grad, &PyGetSetDescr_Type,
                          &access->dtype, &PyGetSetDescr_Type, &access->nbytes, &exchange)) {
        return 0;
    }
    access->get = (descrgetfunc)PyType_GetSlot(&PyGetSetDescr_Type, Py_tp_descr_get);
    access->look = dlpack_look_of(exchange);
    return 1;
}

/* Takes over `answer`. An accessor that raises, as data_ptr does for a sparse tensor, counts as a difference. */
static bool is(PyObject *answer, PyObject *expected) {
    Py_XDECREF(answer);
    return answer == expected;
}

/* Takes over `answer`. It is -1 where the accessor has raised. */
static int64_t number_of(PyObject *answer) {
    const int64_t number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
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

static bool is_plain(const accessors *access, PyObject *tensor) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    return type == access->parameter_class || type == access->tensor_class;
}

static bool is_dense_at(const accessors *access, PyObject *tensor, const void *address) {
    if (!access->look) {
        return number_of(call(access->data_ptr, tensor)) == (intptr_t)address &&
               is(call(access->is_contiguous, tensor), Py_True);
    }
    dlpack_tensor found;
    return access->look(tensor, &found) == 0 && dlpack_dense_bytes(&found) >= 0 &&
           (uintptr_t)found.data + found.byte_offset == (uintptr_t)address;
}

/* Finds the data of a dense tensor of `elems` elements, whose dtype PyTorch calls `torch_dtype`. */
static bool find_data(const accessors *access, PyObject *tensor, int64_t elems, optstate_dtype dtype,
                      PyObject *torch_dtype, void **data) {
    const int64_t bytes = elems * (dtype == OPTSTATE_F32 ? 4 : 2);
    if (access->look) {
        dlpack_tensor found = {0};
        const bool fits = access->look(tensor, &found) == 0 && dlpack_float_dtype(&found) == dtype &&
                          dlpack_dense_bytes(&found) == bytes;
        *data = (void *)((uintptr_t)found.data + found.byte_offset);
        return fits;
    }
    const bool fits = is(access->get(access->dtype, tensor, NULL), torch_dtype) &&
                      number_of(access->get(access->nbytes, tensor, NULL)) == bytes &&
                      is(call(access->is_contiguous, tensor), Py_True);
    const int64_t address = fits ? number_of(call(access->data_ptr, tensor)) : -1;
    *data = (void *)(intptr_t)address;
    return address != -1;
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

/* The usual case is a plain contiguous CPU tensor that has not moved. */
static bool holds_weight(const accessors *access, const ost_py_slot *slot, PyObject *parameter) {
    void *weight;
    return slot->is_direct && is_plain(access, parameter) &&
           find_data(access, parameter, slot->local_elems, slot->param.weight_dtype, slot->weight_dtype, &weight) &&
           weight == slot->weight;
}

/* Forgets an accessor's error. Returns false for one that must reach the caller, such as Ctrl-C. */
static bool may_go_on(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) {
        return false;
    }
    PyErr_Clear();
    return true;
}

static bool append_number(PyObject *list, Py_ssize_t value) {
    PyObject *number = PyLong_FromSsize_t(value);
    const bool appended = number && PyList_Append(list, number) == 0;
    Py_XDECREF(number);
    return appended;
}

/* What is known of one listed parameter. */
typedef struct visit {
    const ost_py_slot *slot; /* NULL if it has none that holds */
    bool has_grad, holds_weight;
} visit;

/* It takes one kind of object at a time: in a short loop the CPU sees the next cache misses coming. */
typedef struct sweep {
    accessors access;
    ost_py_table *rows;
    visit *visits;
    Py_ssize_t count;
    PyObject *listed, *slots;
    PyObject *copies; /* a dict by position */
    PyObject *positions, *parameters, *grads, *unplaced;
} sweep;

static bool drop_slot(sweep *all, Py_ssize_t position) {
    all->visits[position].slot = NULL;
    return may_go_on() && PyList_SetItem(all->slots, position, Py_NewRef(Py_None)) == 0;
}

static bool add_row(sweep *all, Py_ssize_t position, int group, PyObject *parameter, PyObject *grad) {
    if (!append_number(all->positions, position) || PyList_Append(all->parameters, parameter) < 0 ||
        PyList_Append(all->grads, grad) < 0) {
        return false;
    }
    PyObject *copies = PyDict_GetItem(all->copies, PyList_GetItem(all->positions, all->rows->count));
    optstate_optim_param *row = &all->rows->params[all->rows->count++];
    row->group = group;
    row->key = (uint64_t)position;
    row->copies = copies ? (int)PyLong_AsLong(copies) : 1;
    return true;
}

static bool find_gradient(sweep *all, Py_ssize_t position, int group) {
    const accessors *access = &all->access;
    visit *here = &all->visits[position];
    PyObject *parameter = item_at(all->listed, position);
    PyObject *grad = is_plain(access, parameter) ? access->get(access->grad, parameter, NULL)
                                                 : PyObject_GetAttrString(parameter, "grad");
    here->has_grad = grad != Py_None;
    const bool added = grad && (!here->has_grad || add_row(all, position, group, parameter, grad));
    Py_XDECREF(grad);
    here->holds_weight = added && here->has_grad && here->slot && holds_weight(access, here->slot, parameter);
    return added && (here->holds_weight || may_go_on());
}

/* An idle parameter loses its slot too when its state has gone, so that the slot keeps no memory alive. */
static bool check_entry(sweep *all, Py_ssize_t position, int kind) {
    PyObject *item = item_at(all->slots, position);
    if (item == Py_None) {
        return true;
    }
    const ost_py_slot *slot = all->visits[position].slot = ost_py_optim_slot(item);
    Py_ssize_t at = 0;
    return slot &&
           ((slot->kind == kind && holds_next(slot->entry, slot->items, &at) && at == PyList_Size(slot->items)) ||
            drop_slot(all, position));
}

static bool visit_groups(sweep *all, PyObject *groups) {
    Py_ssize_t start = 0, size;
    for (int group = 0, kind; group < PyList_Size(groups); group++, start += size) {
        if (!PyArg_ParseTuple(PyList_GetItem(groups, group), "ni", &size, &kind)) {
            return false;
        }
        if (size < 0 || size > all->count - start) {
            PyErr_SetString(PyExc_ValueError, "the groups have more parameters than are listed");
            return false;
        }
        bool going = true;
        for (Py_ssize_t position = start; going && position < start + size; position++) {
            going = check_entry(all, position, kind);
        }
        for (Py_ssize_t position = start; going && position < start + size; position++) {
            going = find_gradient(all, position, group);
        }
        if (!going) {
            return false;
        }
    }
    return true;
}

static bool check_arrays(sweep *all) {
    for (Py_ssize_t position = 0; position < all->count; position++) {
        const ost_py_slot *slot = all->visits[position].slot, *ahead = all->visits[position + PREFETCH_DISTANCE].slot;
        bool same = true;
        for (int role = 0; role < OPTSTATE_OPTIM_ROLES && same && slot && all->visits[position].has_grad; role++) {
            __builtin_prefetch(ahead ? ahead->arrays[role] : NULL);
            same =
                slot->arrays[role] == Py_None || is_dense_at(&all->access, slot->arrays[role], slot->param.state[role]);
        }
        if (!same && !drop_slot(all, position)) {
            return false;
        }
    }
    return true;
}

static bool place_rows(sweep *all) {
    for (Py_ssize_t index = 0; index < all->rows->count; index++) {
        optstate_optim_param *row = &all->rows->params[index];
        const visit *here = &all->visits[row->key];
        const ost_py_slot *slot = here->slot;
        void *grad;
        if (slot && here->holds_weight &&
            find_data(&all->access, item_at(all->grads, index), slot->local_elems, slot->param.grad_dtype,
                      slot->grad_dtype, &grad)) {
            ost_py_optim_place(row, slot, slot->weight, grad);
        } else if (!may_go_on() || !append_number(all->unplaced, index)) {
            return false;
        }
    }
    return true;
}

static PyObject *sweep_parameters(PyObject *Py_UNUSED(module), PyObject *arguments) {
    sweep all = {0};
    PyObject *table, *groups;
    if (!PyArg_ParseTuple(arguments, "OO!O!O!O!O&", &table, &PyList_Type, &groups, &PyList_Type, &all.listed,
                          &PyList_Type, &all.slots, &PyDict_Type, &all.copies, parse_accessors, &all.access) ||
        !(all.rows = ost_py_optim_table(table))) {
        return NULL;
    }
    all.count = PyList_Size(all.listed);
    if (all.count != PyList_Size(all.slots) || all.count > all.rows->capacity) {
        return PyErr_Format(PyExc_ValueError, "%zd parameters need as many slots and rows", all.count);
    }
    all.rows->count = 0;
    all.visits = PyMem_Calloc((size_t)all.count + PREFETCH_DISTANCE, sizeof *all.visits);
    PyObject *lists = all.visits ? Py_BuildValue("[][][][]") : PyErr_NoMemory();
    if (lists && !(PyArg_ParseTuple(lists, "OOOO", &all.positions, &all.parameters, &all.grads, &all.unplaced) &&
                   visit_groups(&all, groups) && check_arrays(&all) && place_rows(&all))) {
        Py_CLEAR(lists);
    }
    PyMem_Free(all.visits);
    return lists;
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
    {"sweep", sweep_parameters, METH_VARARGS},
    {"hold_same_objects", hold_same_objects, METH_VARARGS},
    {NULL},
};

int ost_py_add_optim_sweep(PyObject *module) {
    return PyModule_AddFunctions(module, methods);
}

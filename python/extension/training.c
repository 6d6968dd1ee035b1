/* optstate._native.training: records and asks what a state means. Names come as UTF-8. */
#include "binding.h"

#include "optstate/training.h"

/* Appends `item` and takes it over. On failure it clears the list. */
static void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0) {
        Py_CLEAR(*list);
    }
    Py_XDECREF(item);
}

static int parse_state(PyObject *handle, void *state) {
    return (*(optstate_state **)state = ost_py_state(handle)) != NULL;
}

/* An "O&" converter for bytes or None. */
static int parse_name(PyObject *object, void *name) {
    return (*(const char **)name = object == Py_None ? NULL : PyBytes_AsString(object)) || object == Py_None;
}

static PyObject *from_kind(const optstate_optimizer_kind *kind) {
    PyObject *states = PyList_New(0);
    for (const optstate_kind_state *state = kind->states; states && state->name; state++) {
        append(&states, Py_BuildValue("sNNz", state->name, PyBool_FromLong(state->shape == OPTSTATE_LIKE_WEIGHT),
                                      PyBool_FromLong(state->optional), state->enabled_by));
    }
    return Py_BuildValue("szNN", kind->name, kind->torch_class, PyBool_FromLong(kind->counts_steps), states);
}

static PyObject *kinds(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *rows = PyList_New(0);
    for (size_t i = 0; rows && optstate_optimizer_kind_at(i); i++) {
        append(&rows, from_kind(optstate_optimizer_kind_at(i)));
    }
    return rows;
}

static PyObject *record_model(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_state *state;
    const char *name;
    optstate_error error;
    return PyArg_ParseTuple(arguments, "O&O&", parse_state, &state, parse_name, &name)
               ? ost_py_result(optstate_state_record_model(state, name, &error), &error)
               : NULL;
}

static PyObject *record_optimizer(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_state *state;
    const char *name, *model;
    optstate_optimizer_class ran = {0};
    optstate_error error;
    return PyArg_ParseTuple(arguments, "O&O&zzO&", parse_state, &state, parse_name, &name, &ran.kind, &ran.name,
                            parse_name, &model)
               ? ost_py_result(optstate_state_record_optimizer(state, name, &ran, model, &error), &error)
               : NULL;
}

static PyObject *record_owner(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_state *state;
    const char *optimizer, *key, *weight;
    optstate_error error;
    return PyArg_ParseTuple(arguments, "O&O&O&O&", parse_state, &state, parse_name, &optimizer, parse_name, &key,
                            parse_name, &weight)
               ? ost_py_result(optstate_state_record_owner(state, optimizer, key, weight, &error), &error)
               : NULL;
}

static PyObject *record_scheduler(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_state *state;
    const char *name, *optimizer;
    optstate_error error;
    return PyArg_ParseTuple(arguments, "O&O&O&", parse_state, &state, parse_name, &name, parse_name, &optimizer)
               ? ost_py_result(optstate_state_record_scheduler(state, name, optimizer, &error), &error)
               : NULL;
}

static PyObject *branches(PyObject *Py_UNUSED(module), PyObject *handle) {
    optstate_state *state = ost_py_state(handle);
    optstate_training found;
    optstate_error error;
    if (!state || optstate_state_training(state, &found, &error) != OPTSTATE_OK) {
        return state ? ost_py_raise(&error) : NULL;
    }
    PyObject *models = PyList_New(0);
    for (size_t i = 0; models && i < found.model_count; i++) {
        append(&models, ost_py_from_name(found.models[i]));
    }
    PyObject *optimizers = models ? PyList_New(0) : NULL;
    for (size_t i = 0; optimizers && i < found.optimizer_count; i++) {
        const optstate_optimizer_info *each = &found.optimizers[i];
        append(&optimizers, Py_BuildValue("NzNN", ost_py_from_name(each->name), each->kind ? each->kind->name : NULL,
                                          ost_py_from_name(each->class_name), PyBool_FromLong(each->is_flattened)));
    }
    return Py_BuildValue("NN", models, optimizers);
}

static PyObject *masters(PyObject *Py_UNUSED(module), PyObject *handle) {
    optstate_state *state = ost_py_state(handle);
    const optstate_value *map;
    optstate_error error;
    if (!state || optstate_state_masters(state, &map, &error) != OPTSTATE_OK) {
        return state ? ost_py_raise(&error) : NULL;
    }
    PyObject *rows = PyList_New(0);
    for (size_t i = 0; rows && i < optstate_value_count(map); i++) {
        const char *weight = optstate_value_bytes(optstate_value_key(map, i), NULL);
        const char *master = optstate_value_bytes(optstate_value_item(map, i), NULL);
        append(&rows, Py_BuildValue("NNN", ost_py_from_name(weight), ost_py_from_name(master),
                                    ost_py_from_value(optstate_state_find(state, master))));
    }
    return rows;
}

static PyObject *check_optimizer(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_state *state;
    const char *name;
    optstate_optimizer_class live = {0};
    PyObject *fields;
    if (!PyArg_ParseTuple(arguments, "O&O&zzO!", parse_state, &state, parse_name, &name, &live.kind, &live.name,
                          &PyTuple_Type, &fields)) {
        return NULL;
    }
    const char **strings = PyMem_Calloc((size_t)PyTuple_Size(fields) + 1, sizeof *strings), **next = strings;
    if (!strings) {
        return PyErr_NoMemory();
    }
    live.fields = ost_py_borrow_strings(fields, &next);
    optstate_error error;
    PyObject *result =
        PyErr_Occurred() ? NULL : ost_py_result(optstate_optimizer_check(state, name, &live, &error), &error);
    PyMem_Free(strings);
    return result;
}

static PyObject *take_model(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_state *state;
    const char *from;
    optstate_error error;
    return PyArg_ParseTuple(arguments, "O&O&", parse_state, &state, parse_name, &from)
               ? ost_py_result(optstate_state_take_model(state, from, &error), &error)
               : NULL;
}

static PyObject *take_optimizer(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_state *state;
    const char *from, *to;
    optstate_error error;
    return PyArg_ParseTuple(arguments, "O&O&O&", parse_state, &state, parse_name, &from, parse_name, &to)
               ? ost_py_result(optstate_state_take_optimizer(state, from, to, &error), &error)
               : NULL;
}

static PyObject *from_fit(const optstate_model_fit *fit, PyObject *keys) {
    PyObject *left_out = PyList_New(0);
    for (Py_ssize_t i = 0; left_out && fit->is_left_out && i < PyTuple_Size(keys); i++) {
        if (fit->is_left_out[i]) {
            append(&left_out, Py_NewRef(PyTuple_GetItem(keys, i)));
        }
    }
    return Py_BuildValue("NN", PyBool_FromLong(fit->is_changed), left_out);
}

static PyObject *fit_model(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_state *state;
    const char *branch;
    PyObject *keys, *types, *pairs, *result = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O&O!O!O!", parse_state, &state, parse_name, &branch, &PyTuple_Type, &keys,
                          &PyTuple_Type, &types, &PyTuple_Type, &pairs)) {
        return NULL;
    }
    const size_t count = (size_t)PyTuple_Size(pairs);
    const char **strings = PyMem_Calloc((size_t)(PyTuple_Size(keys) + PyTuple_Size(types)) + 2, sizeof *strings);
    optstate_live_adapter *adapters = PyMem_Calloc(count + 1, sizeof *adapters);
    if (strings && adapters) {
        const char **next = strings;
        (void)ost_py_borrow_strings(keys, &next);
        const optstate_live_model live = {strings, ost_py_borrow_strings(types, &next), adapters, count};
        for (size_t i = 0; i < count && !PyErr_Occurred(); i++) {
            PyArg_Parse(PyTuple_GetItem(pairs, (Py_ssize_t)i), "(ss)", &adapters[i].name, &adapters[i].peft_type);
        }
        optstate_model_fit fit;
        optstate_error error;
        if (!PyErr_Occurred()) {
            const optstate_status status = optstate_state_fit_model(state, branch, &live, &fit, &error);
            result = status == OPTSTATE_OK ? from_fit(&fit, keys) : ost_py_raise(&error);
        }
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(adapters);
    PyMem_Free(strings);
    return result;
}

static PyMethodDef functions[] = {
    {"kinds", kinds, METH_NOARGS, NULL},
    {"record_model", record_model, METH_VARARGS, NULL},
    {"record_optimizer", record_optimizer, METH_VARARGS, NULL},
    {"record_owner", record_owner, METH_VARARGS, NULL},
    {"record_scheduler", record_scheduler, METH_VARARGS, NULL},
    {"branches", branches, METH_O, NULL},
    {"masters", masters, METH_O, NULL},
    {"check_optimizer", check_optimizer, METH_VARARGS, NULL},
    {"take_model", take_model, METH_VARARGS, NULL},
    {"take_optimizer", take_optimizer, METH_VARARGS, NULL},
    {"fit_model", fit_model, METH_VARARGS, NULL},
    {NULL},
};

int ost_py_add_training(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}

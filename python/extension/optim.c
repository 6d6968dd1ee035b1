/* optstate._native.optim: steps and stores. The caller keeps the tensors, stores and arrays alive. */
#include "optim_table.h"

#include <sys/mman.h>

#define STORE "optstate.optim.Store"
#define HUGE_PAGE_BYTES ((uintptr_t)2 << 20)

typedef enum operation {
    MEASURE,
    STEP,
    SYNC_MASTERS,
    RESET_MASTERS
} operation;

static int parse_group(PyObject *settings, void *pointer) {
    optstate_optim_group *group = pointer;
    int algorithm, maximize, amsgrad, bias_correction, nesterov;
    if (!PyArg_ParseTuple(settings, "iddddddddpppp", &algorithm, &group->lr, &group->weight_decay, &group->beta1,
                          &group->beta2, &group->eps, &group->momentum, &group->dampening, &group->lr_decay, &maximize,
                          &amsgrad, &bias_correction, &nesterov)) {
        return 0;
    }
    group->algorithm = (optstate_optim_algorithm)algorithm;
    group->maximize = maximize;
    group->amsgrad = amsgrad;
    group->no_bias_correction = !bias_correction;
    group->nesterov = nesterov;
    return 1;
}

/* The caller frees batch->groups, even after a failure. */
static int parse_groups(PyObject *list, void *pointer) {
    optstate_optim_batch *batch = pointer;
    const Py_ssize_t count = PyList_Size(list);
    if (count < 0) {
        return 0;
    }
    optstate_optim_group *groups = PyMem_Calloc((size_t)count + 1, sizeof *groups);
    if (!groups) {
        PyErr_NoMemory();
        return 0;
    }
    batch->groups = groups;
    batch->group_count = (size_t)count;
    int parsed = 1;
    for (Py_ssize_t i = 0; i < count && parsed; i++) {
        parsed = parse_group(PyList_GetItem(list, i), &groups[i]);
    }
    return parsed;
}

static int parse_store(PyObject *capsule, void *pointer) {
    *(optstate_optim_store **)pointer = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, STORE);
    return !PyErr_Occurred();
}

static int parse_array(PyObject *capsule, void *pointer) {
    *(optstate_optim_array **)pointer = PyCapsule_GetPointer(capsule, OST_PY_ARRAY);
    return !PyErr_Occurred();
}

/* `result` comes in as the sum that a measurement adds to, and goes out as the new sum, or as a step's norm. */
static optstate_status perform(operation chosen, const optstate_optim_batch *batch, double *result,
                               optstate_error *error) {
    if (chosen == MEASURE) {
        return optstate_optim_measure(batch, result, error);
    }
    if (chosen != STEP) {
        return optstate_optim_sync_masters(batch, chosen == RESET_MASTERS, error);
    }
    optstate_optim_outcome outcome = {0};
    const optstate_status status = optstate_optim_step(batch, &outcome, error);
    *result = outcome.grad_norm;
    return status;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_optim_batch batch = {0};
    PyObject *capsule, *sum_object, *result = NULL;
    int chosen;
    if (!PyArg_ParseTuple(arguments, "iOOO&O&ddKi", &chosen, &capsule, &sum_object, parse_groups, &batch, parse_store,
                          &batch.store, &batch.grad_scale, &batch.max_grad_norm, &batch.seed, &batch.threads)) {
        goto cleanup;
    }
    double number = sum_object == Py_None ? 0 : PyFloat_AsDouble(sum_object);
    const ost_py_table *rows = PyErr_Occurred() ? NULL : ost_py_optim_table(capsule);
    if (!rows) {
        goto cleanup;
    }
    batch.params = rows->params;
    batch.param_count = (size_t)rows->count;
    batch.sum_squares = sum_object == Py_None ? NULL : &number;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const optstate_status status = perform((operation)chosen, &batch, &number, &error);
    PyEval_RestoreThread(thread);
    result = status == OPTSTATE_OK ? PyFloat_FromDouble(number) : ost_py_raise(&error);
cleanup:
    PyMem_Free((void *)batch.groups);
    return result;
}

static PyObject *role_dtypes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_optim_group group = {0};
    optstate_dtype weight, state;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", parse_group, &group, ost_py_parse_dtype, &weight, ost_py_parse_dtype,
                          &state)) {
        return NULL;
    }
    const char *names[OPTSTATE_OPTIM_ROLES];
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        const optstate_dtype dtype = optstate_optim_role_dtype(&group, (optstate_optim_role)role, weight, state);
        names[role] = dtype ? optstate_dtype_torch_name(dtype) : NULL;
    }
    return Py_BuildValue("zzzz", names[0], names[1], names[2], names[3]);
}

static PyObject *threads(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int local_ranks;
    return PyArg_ParseTuple(arguments, "i", &local_ranks) ? PyLong_FromLong(optstate_optim_threads(local_ranks)) : NULL;
}

static PyObject *shard(PyObject *Py_UNUSED(module), PyObject *arguments) {
    void *elems, *begins, *ends;
    Py_ssize_t count;
    int rank, ranks;
    if (!PyArg_ParseTuple(arguments, "O&niiO&O&", ost_py_parse_address, &elems, &count, &rank, &ranks,
                          ost_py_parse_address, &begins, ost_py_parse_address, &ends)) {
        return NULL;
    }
    optstate_optim_shard(elems, (size_t)count, rank, ranks, begins, ends);
    Py_RETURN_NONE;
}

/* For a tensor that has not been touched yet. It is only advice, so a refusal is no error. */
static PyObject *advise_huge_pages(PyObject *Py_UNUSED(module), PyObject *arguments) {
    char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O&n", ost_py_parse_address, &data, &size)) {
        return NULL;
    }
    const size_t lead = -(uintptr_t)data % HUGE_PAGE_BYTES;
    if ((size_t)size >= lead + HUGE_PAGE_BYTES) {
        madvise(data + lead, ((size_t)size - lead) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    }
    Py_RETURN_NONE;
}

static void release_store(PyObject *capsule) {
    optstate_optim_store_destroy(PyCapsule_GetPointer(capsule, STORE));
}

static PyObject *store_create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *folder;
    unsigned long long memory_bytes;
    if (!PyArg_ParseTuple(arguments, "yK", &folder, &memory_bytes)) {
        return NULL;
    }
    optstate_optim_store *store;
    optstate_error error;
    if (optstate_optim_store_create(folder, memory_bytes, &store, &error) != OPTSTATE_OK) {
        return ost_py_raise(&error);
    }
    PyObject *capsule = PyCapsule_New(store, STORE, release_store);
    if (!capsule) {
        optstate_optim_store_destroy(store);
    }
    return capsule;
}

static PyObject *store_recover(PyObject *Py_UNUSED(module), PyObject *capsule) {
    optstate_optim_store *store = PyCapsule_GetPointer(capsule, STORE);
    if (!store) {
        return NULL;
    }
    optstate_optim_store_recover(store);
    Py_RETURN_NONE;
}

/* Returns the array, and its stream, which keeps the store alive. */
static PyObject *store_add(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *owner;
    optstate_optim_store *store = NULL;
    int role;
    optstate_dtype dtype;
    long long elems;
    if (!PyArg_ParseTuple(arguments, "OiO&L", &owner, &role, ost_py_parse_dtype, &dtype, &elems) ||
        !(store = PyCapsule_GetPointer(owner, STORE))) {
        return NULL;
    }
    optstate_optim_array *array;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const optstate_status status =
        optstate_optim_store_add(store, (optstate_optim_role)role, dtype, elems, &array, &error);
    PyEval_RestoreThread(thread);
    if (status != OPTSTATE_OK) {
        return ost_py_raise(&error);
    }
    const optstate_stream stream = optstate_optim_array_stream(array);
    PyObject *wrapped = ost_py_stream_wrap(&stream, owner);
    return wrapped ? Py_BuildValue("NN", PyCapsule_New(array, OST_PY_ARRAY, NULL), wrapped) : NULL;
}

static PyObject *array_fill(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_optim_array *array;
    float value;
    if (!PyArg_ParseTuple(arguments, "O&f", parse_array, &array, &value)) {
        return NULL;
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const optstate_status status = optstate_optim_array_fill(array, value, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
}

static PyObject *array_copy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    optstate_optim_array *array;
    unsigned long long offset;
    void *data;
    Py_ssize_t size;
    int write;
    if (!PyArg_ParseTuple(arguments, "O&KO&np", parse_array, &array, &offset, ost_py_parse_address, &data, &size,
                          &write)) {
        return NULL;
    }
    const optstate_stream stream = optstate_optim_array_stream(array);
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const optstate_status status = write ? stream.write(stream.context, offset, data, (size_t)size, &error)
                                         : stream.read(stream.context, offset, data, (size_t)size, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS},
    {"role_dtypes", role_dtypes, METH_VARARGS},
    {"threads", threads, METH_VARARGS},
    {"shard", shard, METH_VARARGS},
    {"advise_huge_pages", advise_huge_pages, METH_VARARGS},
    {"store_create", store_create, METH_VARARGS},
    {"store_recover", store_recover, METH_O},
    {"store_add", store_add, METH_VARARGS},
    {"array_fill", array_fill, METH_VARARGS},
    {"array_copy", array_copy, METH_VARARGS},
    {NULL},
};

int ost_py_add_optim(PyObject *module) {
    if (PyModule_AddIntConstant(module, "BLOCK_ELEMS", OPTSTATE_OPTIM_BLOCK_ELEMS) < 0 ||
        ost_py_add_optim_table(module) < 0 || ost_py_add_optim_sweep(module) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, methods);
}

/* A run's folder of numbered saves, for CheckpointManager. */
#include "binding.h"

#include "optstate/run.h"

#define JOB_CAPSULE "optstate.job"

static PyObject *run_step_name(PyObject *module, PyObject *number) {
    (void)module;
    long long step = PyLong_AsLongLong(number);
    return PyErr_Occurred() ? NULL : PyUnicode_FromString(optstate_run_step_of(step).name);
}

static PyObject *run_step_number(PyObject *module, PyObject *name) {
    (void)module;
    const char *text = PyBytes_AsString(name);
    return text ? PyLong_FromLongLong(optstate_run_step_number(text)) : NULL;
}

static void collect_warning(void *list, const char *text) {
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *item = PyUnicode_DecodeFSDefault(text);
    if (!item || PyList_Append(list, item) < 0) {
        PyErr_WriteUnraisable(list);
    }
    Py_XDECREF(item);
    PyGILState_Release(lock);
}

static PyObject *run_latest(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *folder, *name = "";
    long long step = -1;
    PyObject *earlier;
    if (!PyArg_ParseTuple(arguments, "yO", &folder, &earlier) ||
        (earlier != Py_None && !PyArg_ParseTuple(earlier, "Ls", &step, &name))) {
        return NULL;
    }
    optstate_run_step before = {.step = step}, latest;
    PyOS_snprintf(before.name, sizeof before.name, "%s", name);
    optstate_latest_options options = {
        .before = earlier != Py_None ? &before : NULL, .warn = collect_warning, .warn_context = PyList_New(0)};
    if (!options.warn_context) {
        return NULL;
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_run_latest(folder, &options, &latest, &error);
    PyEval_RestoreThread(thread);
    if (status != OPTSTATE_OK) {
        Py_DECREF(options.warn_context);
        return ost_py_raise(&error);
    }
    return Py_BuildValue("LsN", (long long)latest.step, latest.step < 0 ? "" : latest.name, options.warn_context);
}

static PyObject *run_find(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *folder;
    long long step;
    if (!PyArg_ParseTuple(arguments, "yL", &folder, &step)) {
        return NULL;
    }
    optstate_run_step found;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_run_find(folder, step, &found, &error);
    PyEval_RestoreThread(thread);
    return status == OPTSTATE_OK ? Py_BuildValue("Ls", step, found.name) : ost_py_raise(&error);
}

static void close_job(PyObject *capsule) {
    optstate_job_close(PyCapsule_GetPointer(capsule, JOB_CAPSULE));
}

/* An "O&" converter. */
static int parse_job(PyObject *capsule, void *job) {
    return (*(optstate_job **)job = PyCapsule_GetPointer(capsule, JOB_CAPSULE)) != NULL;
}

static PyObject *job_open(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *folder;
    if (!PyArg_ParseTuple(arguments, "y", &folder)) {
        return NULL;
    }
    optstate_job *job = NULL;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_job_open(folder, &job, &error);
    PyEval_RestoreThread(thread);
    PyObject *capsule = status == OPTSTATE_OK ? PyCapsule_New(job, JOB_CAPSULE, close_job) : ost_py_raise(&error);
    if (!capsule) {
        optstate_job_close(job);
    }
    return capsule;
}

static PyObject *job_continue(PyObject *module, PyObject *arguments) {
    (void)module;
    optstate_job *job;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "O&y", parse_job, &job, &name)) {
        return NULL;
    }
    optstate_error error;
    return ost_py_result(optstate_job_continue(job, name, &error), &error);
}

static PyObject *job_begin_save(PyObject *module, PyObject *arguments) {
    (void)module;
    optstate_job *job;
    long long step;
    PyObject *pairs;
    if (!PyArg_ParseTuple(arguments, "O&LO!", parse_job, &job, &step, &PyTuple_Type, &pairs)) {
        return NULL;
    }
    const Py_ssize_t count = PyTuple_Size(pairs);
    optstate_metric *metrics = PyMem_Calloc((size_t)count + 1, sizeof *metrics);
    if (!metrics) {
        return PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "sd", &metrics[i].name, &metrics[i].value)) {
            PyMem_Free(metrics);
            return NULL;
        }
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_job_begin_save(job, step, metrics, (size_t)count, &error);
    PyEval_RestoreThread(thread);
    PyMem_Free(metrics);
    return ost_py_result(status, &error);
}

/* An "O&" converter for Retention. */
static int parse_retention(PyObject *tuple, void *parsed) {
    optstate_prune_options *options = parsed;
    long long keep_every = 0;
    int best_is_highest = 0;
    *options = (optstate_prune_options){0};
    const int is_parsed = PyArg_ParseTuple(tuple, "iLsip", &options->keep, &keep_every, &options->best_metric,
                                           &options->keep_best, &best_is_highest);
    options->keep_every = keep_every;
    options->best_is_highest = best_is_highest;
    return is_parsed;
}

static PyObject *job_choose_reuse(PyObject *module, PyObject *arguments) {
    (void)module;
    optstate_job *job;
    optstate_prune_options options;
    if (!PyArg_ParseTuple(arguments, "O&O&", parse_job, &job, parse_retention, &options)) {
        return NULL;
    }
    optstate_run_step newest, source;
    bool is_own = false;
    optstate_job_choose_reuse(job, &options, &newest, &source, &is_own);
    return Py_BuildValue("NNN", ost_py_from_name(newest.name), ost_py_from_name(source.name), PyBool_FromLong(is_own));
}

static PyObject *job_choose_local_reuse(PyObject *module, PyObject *arguments) {
    (void)module;
    optstate_job *job;
    PyObject *names;
    if (!PyArg_ParseTuple(arguments, "O&O!", parse_job, &job, &PyTuple_Type, &names)) {
        return NULL;
    }
    const size_t count = (size_t)PyTuple_Size(names);
    const char **texts = PyMem_Calloc(count + 1, sizeof *texts), **next = texts, *newest = NULL, *source = NULL;
    if (!texts) {
        return PyErr_NoMemory();
    }
    if (ost_py_borrow_strings(names, &next) && !PyErr_Occurred()) {
        optstate_job_choose_local_reuse(job, texts, count, &newest, &source);
    }
    PyMem_Free((void *)texts);
    return PyErr_Occurred() ? NULL : Py_BuildValue("ssO", newest ? newest : "", source ? source : "", Py_False);
}

static PyObject *job_end_save(PyObject *module, PyObject *arguments) {
    (void)module;
    optstate_job *job;
    optstate_prune_options options;
    if (!PyArg_ParseTuple(arguments, "O&O&", parse_job, &job, parse_retention, &options)) {
        return NULL;
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_job_end_save(job, &options, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
}

static PyObject *job_begin_local_save(PyObject *module, PyObject *arguments) {
    (void)module;
    optstate_job *job;
    long long step;
    int joins;
    if (!PyArg_ParseTuple(arguments, "O&Lp", parse_job, &job, &step, &joins)) {
        return NULL;
    }
    optstate_run_step name;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_job_begin_local_save(job, step, joins, &name, &error);
    PyEval_RestoreThread(thread);
    return status == OPTSTATE_OK ? PyUnicode_FromString(name.name) : ost_py_raise(&error);
}

static PyObject *job_commit_local_save(PyObject *module, PyObject *capsule) {
    (void)module;
    optstate_job *job;
    if (!parse_job(capsule, &job)) {
        return NULL;
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_job_commit_local_save(job, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
}

static PyObject *job_takes_local(PyObject *module, PyObject *arguments) {
    (void)module;
    optstate_job *job;
    const char *name;
    optstate_local_step found;
    if (!PyArg_ParseTuple(arguments, "O&s", parse_job, &job, &name)) {
        return NULL;
    }
    return optstate_job_takes_local(job, name, &found)
               ? Py_BuildValue("LL", (long long)found.step, (long long)found.order)
               : Py_NewRef(Py_None);
}

static PyObject *job_surplus(PyObject *module, PyObject *arguments) {
    (void)module;
    optstate_job *job;
    PyObject *names;
    int keep;
    if (!PyArg_ParseTuple(arguments, "O&O!i", parse_job, &job, &PyTuple_Type, &names, &keep)) {
        return NULL;
    }
    const size_t count = (size_t)PyTuple_Size(names);
    const char **texts = PyMem_Calloc(count + 1, sizeof *texts), **next = texts;
    bool *is_surplus = PyMem_Calloc(count + 1, sizeof *is_surplus);
    PyObject *surplus = texts && is_surplus ? PyList_New(0) : PyErr_NoMemory();
    if (surplus && ost_py_borrow_strings(names, &next) && !PyErr_Occurred()) {
        optstate_job_choose_surplus(job, texts, count, keep, is_surplus);
    }
    for (size_t i = 0; surplus && is_surplus && i < count && !PyErr_Occurred(); i++) {
        (void)(is_surplus[i] && PyList_Append(surplus, PyTuple_GetItem(names, (Py_ssize_t)i)));
    }
    PyMem_Free((void *)texts);
    PyMem_Free(is_surplus);
    if (PyErr_Occurred()) {
        Py_CLEAR(surplus);
    }
    return surplus;
}

static PyObject *job_highest_steps(PyObject *module, PyObject *capsule) {
    (void)module;
    optstate_job *job;
    int64_t durable, local;
    if (!parse_job(capsule, &job)) {
        return NULL;
    }
    optstate_job_highest_steps(job, &durable, &local);
    return Py_BuildValue("LL", (long long)durable, (long long)local);
}

static PyMethodDef functions[] = {
    {"run_step_name", run_step_name, METH_O, NULL},
    {"run_step_number", run_step_number, METH_O, NULL},
    {"run_latest", run_latest, METH_VARARGS, NULL},
    {"run_find", run_find, METH_VARARGS, NULL},
    {"job_open", job_open, METH_VARARGS, NULL},
    {"job_continue", job_continue, METH_VARARGS, NULL},
    {"job_begin_save", job_begin_save, METH_VARARGS, NULL},
    {"job_choose_reuse", job_choose_reuse, METH_VARARGS, NULL},
    {"job_choose_local_reuse", job_choose_local_reuse, METH_VARARGS, NULL},
    {"job_end_save", job_end_save, METH_VARARGS, NULL},
    {"job_begin_local_save", job_begin_local_save, METH_VARARGS, NULL},
    {"job_commit_local_save", job_commit_local_save, METH_O, NULL},
    {"job_takes_local", job_takes_local, METH_VARARGS, NULL},
    {"job_surplus", job_surplus, METH_VARARGS, NULL},
    {"job_highest_steps", job_highest_steps, METH_O, NULL},
    {NULL},
};

int ost_py_add_run(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}

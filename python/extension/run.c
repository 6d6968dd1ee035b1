/* A run's folder of numbered saves, for CheckpointManager. */
#include "binding.h"

#include "optstate/run.h"

static PyObject *run_step_name(PyObject *module, PyObject *number) {
    (void)module;
    long long step = PyLong_AsLongLong(number);
    return PyErr_Occurred() ? NULL : PyUnicode_FromString(optstate_run_step_of(step).name);
}

static PyObject *run_begin(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *folder;
    long long step;
    if (!PyArg_ParseTuple(arguments, "yL", &folder, &step)) {
        return NULL;
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_run_begin(folder, step, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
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

static PyObject *run_prune(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *folder;
    long long step, keep_every;
    optstate_prune_options options = {0};
    if (!PyArg_ParseTuple(arguments, "yLiL", &folder, &step, &options.keep, &keep_every)) {
        return NULL;
    }
    options.keep_every = keep_every;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_run_prune(folder, step, &options, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
}

static PyMethodDef functions[] = {
    {"run_step_name", run_step_name, METH_O, NULL},
    {"run_begin", run_begin, METH_VARARGS, NULL},
    {"run_latest", run_latest, METH_VARARGS, NULL},
    {"run_prune", run_prune, METH_VARARGS, NULL},
    {NULL},
};

int ost_py_add_run(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}

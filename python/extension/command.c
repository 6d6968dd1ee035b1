/* The command line, for `python -m optstate`, and its conversions, for optstate.convert. */
#include "binding.h"

#include <time.h>

#include "commands.h"
#include "conversion.h"

#define REPORT_NANOSECONDS 50000000

/* The strings are borrowed from the tuple. */
static char **borrow_words(PyObject *words, int *count) {
    const Py_ssize_t size = PyTuple_Size(words);
    char **argv = size < 0 ? NULL : PyMem_Calloc((size_t)size + 1, sizeof *argv);
    if (!argv) {
        return size < 0 ? NULL : (char **)PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; i < size && !PyErr_Occurred(); i++) {
        PyBytes_AsStringAndSize(PyTuple_GetItem(words, i), &argv[i], NULL);
    }
    if (PyErr_Occurred()) {
        PyMem_Free((void *)argv);
        return NULL;
    }
    *count = (int)size;
    return argv;
}

static PyObject *picture; /* an optstate._plot.Picture, while a plot runs */

/* Takes the result of one of its methods, which is None or why it failed, and gives the GIL back. */
static optstate_status take_verdict(PyObject *verdict, PyGILState_STATE lock, optstate_error *error) {
    const char *cause = verdict && verdict != Py_None ? PyBytes_AsString(verdict) : NULL;
    if (PyErr_Occurred()) {
        PyErr_Print();
        cause = "the picture could not be drawn";
    }
    const optstate_status status = cause ? refuse(error, "%s", cause) : OPTSTATE_OK;
    Py_XDECREF(verdict);
    PyGILState_Release(lock);
    return status;
}

static optstate_status begin_picture(const char *run, const char *path, optstate_error *error) {
    const PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule("optstate._plot");
    picture = module ? PyObject_CallMethod(module, "Picture", NULL) : NULL;
    Py_XDECREF(module);
    return take_verdict(picture ? PyObject_CallMethod(picture, "begin", "yy", run, path) : NULL, lock, error);
}

static optstate_status add_step(const optstate_value *step, const optstate_value *measures, optstate_error *error) {
    const PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *listed = ost_py_from_value(step), *weights = listed ? ost_py_from_value(measures) : NULL;
    return take_verdict(PyObject_CallMethod(picture, "add_step", "NN", listed, weights), lock, error);
}

static optstate_status finish_picture(optstate_error *error) {
    const PyGILState_STATE lock = PyGILState_Ensure();
    return take_verdict(PyObject_CallMethod(picture, "finish", NULL), lock, error);
}

static PyObject *run_command(PyObject *module, PyObject *words) {
    (void)module;
    static const painter matplotlib = {begin_picture, add_step, finish_picture};
    int count = 0;
    char **argv = borrow_words(words, &count);
    if (!argv) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    const int status = run_command_line(count, argv, NULL, &matplotlib);
    PyEval_RestoreThread(thread);
    Py_CLEAR(picture);
    PyMem_Free((void *)argv);
    return PyLong_FromLong(status);
}

typedef struct reporter {
    PyObject *report;
    int64_t next_time;
} reporter;

/* The GIL is taken only now and then, since the work's threads wait meanwhile. */
static bool report(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    reporter *to = context;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    const int64_t now = (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
    if (now < to->next_time && done_bytes < total_bytes) {
        return true;
    }
    to->next_time = now + REPORT_NANOSECONDS;
    const PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *answer =
        PyObject_CallFunction(to->report, "KK", (unsigned long long)done_bytes, (unsigned long long)total_bytes);
    const bool goes_on = answer == Py_True;
    Py_XDECREF(answer);
    PyErr_Clear();
    PyGILState_Release(lock);
    return goes_on;
}

/* The words are parsed under the GIL, since getopt's state is the process's. */
static PyObject *run_conversion(PyObject *module, PyObject *tuple) {
    (void)module;
    PyObject *words;
    reporter to = {0};
    int count = 0;
    char **argv = PyArg_ParseTuple(tuple, "OO", &words, &to.report) ? borrow_words(words, &count) : NULL;
    if (!argv) {
        return NULL;
    }
    arguments given = {0};
    conversion job = {0};
    optstate_error error;
    optstate_status status = parse_command(count, argv, &given, &error);
    PyThreadState *thread = PyEval_SaveThread();
    status = status == OPTSTATE_OK ? check_paths(&given, &error) : status;
    status = status == OPTSTATE_OK ? conversion_open(&given, &job, &error) : status;
    const optstate_work_options work = {0, given.memory_bytes, report, &to};
    status = status == OPTSTATE_OK ? conversion_run(&given, work, &job, &error) : status;
    PyEval_RestoreThread(thread);
    PyObject *files = status == OPTSTATE_OK ? ost_py_from_value(job.files) : ost_py_raise(&error);
    PyObject *result = files ? Py_BuildValue("NN", files, ost_py_from_value(optstate_state_warnings(job.state))) : NULL;
    conversion_release(&job);
    arguments_release(&given);
    PyMem_Free((void *)argv);
    return result;
}

int ost_py_add_command(PyObject *module) {
    static PyMethodDef functions[] = {
        {"run_command", run_command, METH_O, NULL}, {"run_conversion", run_conversion, METH_VARARGS, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}

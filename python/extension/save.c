/* Saving in the native format, at once or through a saver. */
#include "pieces.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "optstate/save.h"

typedef struct save_request {
    const char *path;
    optstate_save_options options;
} save_request;

typedef struct saver_handle {
    PyObject base;
    optstate_saver *saver;
    PyObject *state; /* the handle that the running save has borrowed */
    pid_t process;
} saver_handle;

static PyObject *saver_type;

/* An "O&" converter for None or (newest, source, is_own). */
static int parse_reuse(PyObject *tuple, void *parsed) {
    optstate_reuse *reuse = parsed;
    int is_own = 0;
    reuse->is_enabled = tuple != Py_None;
    const int is_parsed = !reuse->is_enabled || PyArg_ParseTuple(tuple, "yyp", &reuse->newest, &reuse->source, &is_own);
    reuse->is_own = is_own;
    return is_parsed;
}

/* An "O&" converter for SaveOptions. The paths are borrowed from the tuple. */
static int parse_request(PyObject *tuple, void *parsed) {
    save_request *request = parsed;
    optstate_save_options *options = &request->options;
    *request = (save_request){0};
    const char *id;
    Py_ssize_t id_size;
    int compress = 0;
    if (!PyArg_ParseTuple(tuple, "yy#iidpO&O&", &request->path, &id, &id_size, &options->rank, &options->ranks,
                          &options->timeout_seconds, &compress, parse_reuse, &options->reuse, parse_reuse,
                          &options->local_reuse)) {
        return 0;
    }
    options->compress = compress;
    if (id_size != sizeof options->id.bytes) {
        PyErr_SetString(PyExc_ValueError, "a save id has 16 bytes");
        return 0;
    }
    memcpy(options->id.bytes, id, sizeof options->id.bytes);
    return 1;
}

static PyObject *save_part(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *handle;
    save_request request;
    if (!PyArg_ParseTuple(arguments, "OO&", &handle, parse_request, &request)) {
        return NULL;
    }
    optstate_state *state = ost_py_state_borrow(handle);
    if (!state) {
        return NULL;
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_save_part(state, request.path, &request.options, &error);
    PyEval_RestoreThread(thread);
    ost_py_state_return(handle);
    return ost_py_result(status, &error);
}

static PyObject *save_examine(PyObject *module, PyObject *path) {
    (void)module;
    const char *folder = PyBytes_AsString(path);
    if (!folder) {
        return NULL;
    }
    size_t shards = 0;
    optstate_health health;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_save_examine(folder, &shards, &health, &error);
    PyEval_RestoreThread(thread);
    return status == OPTSTATE_OK
               ? Py_BuildValue("nN", (Py_ssize_t)shards, PyBool_FromLong(health != OPTSTATE_HEALTH_NOT_FINITE))
               : ost_py_raise(&error);
}

static PyObject *save_commit(PyObject *module, PyObject *arguments) {
    (void)module;
    save_request request;
    int is_scattered = 0;
    if (!PyArg_ParseTuple(arguments, "O&|p", parse_request, &request, &is_scattered)) {
        return NULL;
    }
    request.options.is_scattered = is_scattered;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_save_commit(request.path, &request.options, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
}

static PyObject *save_link_shard(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *existing, *path;
    if (!PyArg_ParseTuple(arguments, "yy", &existing, &path)) {
        return NULL;
    }
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_save_link_shard(existing, path, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
}

static PyObject *save_discard(PyObject *module, PyObject *tuple) {
    (void)module;
    save_request request;
    if (!parse_request(tuple, &request)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    optstate_save_discard(request.path, &request.options);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static void replace_success(int status, void *unused) {
    (void)unused;
    if (status == 0) {
        fflush(NULL);
        _exit(1);
    }
}

/* Python's exit handlers can neither see the exit status nor change it. This one runs after all of them. */
static PyObject *fail_at_exit(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    return on_exit(replace_success, NULL) == 0 ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *create_saver(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    saver_handle *handle = (saver_handle *)PyType_GenericAlloc((PyTypeObject *)saver_type, 0);
    if (!handle) {
        return NULL;
    }
    handle->process = getpid();
    optstate_error error;
    if (optstate_saver_create(&handle->saver, &error) != OPTSTATE_OK) {
        Py_DECREF(handle);
        return ost_py_raise(&error);
    }
    return (PyObject *)handle;
}

static void return_state(saver_handle *handle) {
    PyObject *state = handle->state;
    handle->state = NULL;
    if (state) {
        ost_py_state_return(state);
    }
}

static void saver_dealloc(PyObject *self) {
    saver_handle *handle = (saver_handle *)self;
    PyTypeObject *type = Py_TYPE(self);
    /* A forked child has none of the saver's threads, and would wait for them for ever. */
    if (handle->process == getpid()) {
        optstate_saver_destroy(handle->saver);
        return_state(handle);
    }
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *saver_start(PyObject *self, PyObject *arguments) {
    saver_handle *handle = (saver_handle *)self;
    PyObject *state_handle;
    save_request request;
    int paused = 0;
    const char *local_path = "";
    if (!PyArg_ParseTuple(arguments, "OO&|py", &state_handle, parse_request, &request, &paused, &local_path)) {
        return NULL;
    }
    if (handle->state) {
        return ost_py_raise(&(optstate_error){OPTSTATE_BAD_ARGUMENT, "another thread is saving; save from one only"});
    }
    optstate_state *state = ost_py_state_borrow(state_handle);
    if (!state) {
        return NULL;
    }
    handle->state = state_handle;
    request.options.hold = request.options.part_only = true;
    request.options.paused = paused;
    request.options.local_path = *local_path ? local_path : NULL;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_saver_start(handle->saver, state, request.path, &request.options, &error);
    PyEval_RestoreThread(thread);
    if (status != OPTSTATE_OK) {
        return_state(handle);
    }
    return ost_py_result(status, &error);
}

static PyObject *saver_resume(PyObject *self, PyObject *unused) {
    (void)unused;
    optstate_saver_resume(((saver_handle *)self)->saver);
    Py_RETURN_NONE;
}

static PyObject *saver_wait_copied(PyObject *self, PyObject *unused) {
    (void)unused;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_saver_wait_copied(((saver_handle *)self)->saver);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *saver_wait_local(PyObject *self, PyObject *unused) {
    (void)unused;
    bool goes_on = false;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_saver_wait_local(((saver_handle *)self)->saver, &goes_on, &error);
    PyEval_RestoreThread(thread);
    return status != OPTSTATE_OK && goes_on ? ost_py_from_name(error.message) : ost_py_result(status, &error);
}

static PyObject *saver_release(PyObject *self, PyObject *arguments) {
    const char *refusal;
    if (!PyArg_ParseTuple(arguments, "z", &refusal)) {
        return NULL;
    }
    optstate_saver_release(((saver_handle *)self)->saver, refusal);
    Py_RETURN_NONE;
}

static PyObject *saver_cancel(PyObject *self, PyObject *unused) {
    (void)unused;
    optstate_saver_cancel(((saver_handle *)self)->saver);
    Py_RETURN_NONE;
}

static PyObject *saver_wait(PyObject *self, PyObject *unused) {
    (void)unused;
    saver_handle *handle = (saver_handle *)self;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_saver_wait(handle->saver, &error);
    PyEval_RestoreThread(thread);
    return_state(handle);
    return ost_py_result(status, &error);
}

static PyMethodDef saver_methods[] = {
    {"start", saver_start, METH_VARARGS, NULL},          {"wait_copied", saver_wait_copied, METH_NOARGS, NULL},
    {"wait_local", saver_wait_local, METH_NOARGS, NULL}, {"release", saver_release, METH_VARARGS, NULL},
    {"cancel", saver_cancel, METH_NOARGS, NULL},         {"wait", saver_wait, METH_NOARGS, NULL},
    {"resume", saver_resume, METH_NOARGS, NULL},         {NULL},
};

static PyMethodDef functions[] = {
    {"save_part", save_part, METH_VARARGS, NULL},
    {"save_commit", save_commit, METH_VARARGS, NULL},
    {"save_examine", save_examine, METH_O, NULL},
    {"save_link_shard", save_link_shard, METH_VARARGS, NULL},
    {"save_discard", save_discard, METH_O, NULL},
    {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
    {"create_saver", create_saver, METH_NOARGS, NULL},
    {"save_share", ost_py_save_share, METH_VARARGS, NULL},
    {"sample_ranges", ost_py_sample_ranges, METH_VARARGS, NULL},
    {NULL},
};

int ost_py_add_save(PyObject *module) {
    static PyType_Slot slots[] = {{Py_tp_dealloc, saver_dealloc}, {Py_tp_methods, saver_methods}, {0}};
    static PyType_Spec spec = {"optstate._native.Saver", sizeof(saver_handle), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    saver_type = PyType_FromSpec(&spec);
    if (!saver_type || PyModule_AddObjectRef(module, "Saver", saver_type) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}

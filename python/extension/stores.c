/* Stores whose functions are those of a Python module, which is their context. optstate._buckets.store shows them. */
#include "binding.h"

#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <unistd.h>

#include "optstate/store.h"

typedef struct call {
    /* Calls Python, and takes in its answer. It has the GIL, and returns false once it has raised. */
    bool (*make)(struct call *call, PyObject *module);
    const char *path;
    const char *const *paths;
    uint64_t numbers[2];
    void *data;
    size_t size;
    optstate_file_info *info;
    const optstate_file_info *expected;
    optstate_entry_fn visit;
    optstate_fill_fn fill;
    void *context; /* of either */
    bool is_refused;
    optstate_status status;
    optstate_error *error;
    const char *module;
} call;

static _Thread_local bool is_filling;

__attribute__((format(printf, 3, 4))) static void fail(call *work, optstate_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyOS_vsnprintf(work->error->message, sizeof work->error->message, format, arguments);
    va_end(arguments);
    work->status = work->error->status = status;
}

/* The module words every failure, so that no text of the client's, which may quote a key, gets out. */
static void take_exception(call *work, PyObject *module) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *report = module ? PyObject_CallMethod(module, "report", "yO", work->path, value) : NULL;
    int is_missing = 0;
    const char *message = NULL;
    if (report && PyArg_ParseTuple(report, "py", &is_missing, &message)) {
        fail(work, is_missing ? OPTSTATE_CORRUPT : OPTSTATE_IO, "%s", message);
    } else {
        fail(work, OPTSTATE_IO, "%s: Python could not run the store's client", work->path);
    }
    PyErr_Clear();
    Py_XDECREF(report);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
}

static void *call_here(void *context) {
    call *work = context;
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule(work->module);
    if ((!module || !work->make(work, module)) && work->status == OPTSTATE_OK) {
        take_exception(work, module);
    }
    PyErr_Clear();
    Py_XDECREF(module);
    PyGILState_Release(gil);
    return NULL;
}

static void call_on_new_thread(call *work) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    PyThreadState *own = PyEval_SaveThread();
    pthread_t thread;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const int code = pthread_create(&thread, NULL, call_here, work);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (code == 0) {
        pthread_join(thread, NULL);
    } else {
        fail(work, OPTSTATE_IO, "%s: cannot start a thread for the request", work->path);
    }
    PyEval_RestoreThread(own);
    PyGILState_Release(gil);
}

/* On the main thread Python would run signal handlers inside the call, and what they raise would be lost. And the
 * client cannot be entered again by a thread that is feeding one of its uploads. */
static optstate_status run(call *work, const char *module, optstate_error *error) {
    work->module = module;
    work->error = error;
    if (is_filling || gettid() == getpid()) {
        call_on_new_thread(work);
    } else {
        call_here(work);
    }
    return work->status;
}

static bool is_done(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

static bool take_verdict(call *work, PyObject *result) {
    work->is_refused = result == Py_False;
    return is_done(result);
}

static bool parse_entry(PyObject *entry, const char **name, optstate_file_info *info) {
    int is_folder = 0;
    unsigned long long size = 0, stamp = 0;
    long long modified_ns = 0;
    const bool parsed = PyArg_ParseTuple(entry, "ypKLK", name, &is_folder, &size, &modified_ns, &stamp);
    *info = (optstate_file_info){parsed, is_folder, !is_folder, size, modified_ns, stamp};
    return parsed;
}

static bool make_stat(call *work, PyObject *module) {
    PyObject *entry = PyObject_CallMethod(module, "stat", "y", work->path);
    const bool parsed = entry && (entry == Py_None || parse_entry(entry, &(const char *){NULL}, work->info));
    Py_XDECREF(entry);
    return parsed;
}

static optstate_status stat_file(void *context, const char *path, optstate_file_info *info, optstate_error *error) {
    *info = (optstate_file_info){0};
    return run(&(call){make_stat, path, .info = info}, context, error);
}

typedef struct listed {
    char *name;
    optstate_file_info info;
} listed;

static bool make_list(call *work, PyObject *module) {
    PyObject *entries = PyObject_CallMethod(module, "list_folder", "y", work->path);
    const Py_ssize_t count = entries ? PyList_Size(entries) : -1;
    listed *found = work->data = count >= 0 ? calloc((size_t)count + 1, sizeof *found) : NULL;
    bool goes_on = found != NULL;
    for (const char *name; goes_on && work->size < (size_t)count; work->size++) {
        goes_on = parse_entry(PyList_GetItem(entries, (Py_ssize_t)work->size), &name, &found[work->size].info) &&
                  (found[work->size].name = strdup(name));
    }
    Py_XDECREF(entries);
    return goes_on || (!PyErr_Occurred() && PyErr_NoMemory());
}

/* The entries are visited on the caller's thread, whose memory they go into. */
static optstate_status list_folder(void *context, const char *folder, optstate_entry_fn visit, void *listing,
                                   optstate_error *error) {
    call work = {make_list, folder};
    optstate_status status = run(&work, context, error);
    listed *found = work.data;
    for (size_t i = 0; i < work.size; i++) {
        status = status == OPTSTATE_OK ? visit(listing, found[i].name, &found[i].info, error) : status;
        free(found[i].name);
    }
    free(found);
    return status;
}

static bool make_read(call *work, PyObject *module) {
    return is_done(PyObject_CallMethod(module, "read", "yKKN", work->path, (unsigned long long)work->numbers[0],
                                       (unsigned long long)work->numbers[1],
                                       PyMemoryView_FromMemory(work->data, (Py_ssize_t)work->size, OST_PY_WRITABLE)));
}

static optstate_status read_range(void *context, const char *path, uint64_t stamp, uint64_t offset, void *data,
                                  size_t size, optstate_error *error) {
    return run(&(call){make_read, path, .numbers = {stamp, offset}, data, size}, context, error);
}

/* fill(offset, address, size), which says whether it could. */
static PyObject *fill_buffer(PyObject *capsule, PyObject *arguments) {
    call *work = PyCapsule_GetPointer(capsule, NULL);
    unsigned long long offset = 0, size = 0;
    void *data = NULL;
    if (!work || !PyArg_ParseTuple(arguments, "KO&K", &offset, ost_py_parse_address, &data, &size)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    is_filling = true;
    work->status = work->fill(work->context, offset, data, size, work->error);
    is_filling = false;
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(work->status == OPTSTATE_OK);
}

static bool make_write(call *work, PyObject *module) {
    static PyMethodDef definition = {"fill", fill_buffer, METH_VARARGS, NULL};
    PyObject *capsule = PyCapsule_New(work, NULL, NULL);
    PyObject *fill = capsule ? PyCFunction_NewEx(&definition, capsule, NULL) : NULL;
    Py_XDECREF(capsule);
    return is_done(PyObject_CallMethod(module, "write", "yKKN", work->path, (unsigned long long)work->numbers[0],
                                       (unsigned long long)work->numbers[1], fill));
}

static optstate_status write_file(void *context, const char *path, uint64_t size, uint64_t memory_bytes,
                                  optstate_fill_fn fill, void *writer, optstate_error *error) {
    return run(&(call){make_write, path, .numbers = {size, memory_bytes}, .fill = fill, writer}, context, error);
}

static bool make_put(call *work, PyObject *module) {
    const optstate_file_info *expected = work->expected;
    PyObject *stamp =
        expected ? PyLong_FromUnsignedLongLong(expected->exists ? expected->stamp : 0) : Py_NewRef(Py_None);
    return take_verdict(work, PyObject_CallMethod(module, "put", "yy#N", work->path, work->size ? work->data : "",
                                                  (Py_ssize_t)work->size, stamp));
}

static optstate_status put_file(void *context, const char *path, const void *data, size_t size,
                                const optstate_file_info *expected, bool *is_refused, optstate_error *error) {
    call work = {make_put, path, .data = (void *)data, size, .expected = expected};
    const optstate_status status = run(&work, context, error);
    *is_refused = work.is_refused;
    return status;
}

static bool make_remove(call *work, PyObject *module) {
    PyObject *paths = PyList_New((Py_ssize_t)work->size);
    for (size_t i = 0; paths && i < work->size; i++) {
        PyObject *path = PyBytes_FromString(work->paths[i]);
        if (!path || PyList_SetItem(paths, (Py_ssize_t)i, path) < 0) {
            Py_CLEAR(paths);
        }
    }
    return is_done(PyObject_CallMethod(module, "remove", "yN", work->path, paths));
}

static optstate_status remove_files(void *context, const char *const *paths, size_t count, optstate_error *error) {
    return run(&(call){make_remove, paths[0], paths, .size = count}, context, error);
}

static bool make_copy(call *work, PyObject *module) {
    return take_verdict(
        work, PyObject_CallMethod(module, "copy", "yyK", work->path, work->paths[0], (unsigned long long)work->size));
}

static optstate_status copy_file(void *context, const char *from, const char *to, uint64_t size,
                                 optstate_error *error) {
    call work = {make_copy, from, &to, .size = size};
    const optstate_status status = run(&work, context, error);
    return work.is_refused ? OPTSTATE_UNSUPPORTED : status;
}

static PyObject *check_path(PyObject *module, PyObject *path) {
    (void)module;
    const char *text = PyBytes_AsString(path);
    optstate_error error;
    if (!text || optstate_path_check(text, &error) != OPTSTATE_OK) {
        return text ? ost_py_raise(&error) : NULL;
    }
    return PyBool_FromLong(optstate_path_is_url(text));
}

/* It fails only where the module is imported a second time, and then the store is there. */
static void add_store(const char *scheme, const char *module) {
    const optstate_store store = {(void *)module, 0,        stat_file,    list_folder, read_range,
                                  write_file,     put_file, remove_files, copy_file};
    (void)!optstate_store_register(scheme, &store, NULL);
}

static PyObject *add_peers(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    add_store("peer", "optstate.torch._checkpoint.local.peers");
    Py_RETURN_NONE;
}

int ost_py_add_stores(PyObject *module) {
    static const char *const schemes[] = {"s3", "gs", "az"};
    static PyMethodDef functions[] = {
        {"is_url", check_path, METH_O, NULL}, {"add_peer_store", add_peers, METH_NOARGS, NULL}, {NULL}};
    for (size_t i = 0; i < sizeof schemes / sizeof *schemes; i++) {
        add_store(schemes[i], "optstate._buckets.store");
    }
    return PyModule_AddFunctions(module, functions);
}

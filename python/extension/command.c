/* The command line, for `python -m optstate`. */
#include "binding.h"

#include "commands.h"

static PyObject *run_command(PyObject *module, PyObject *words) {
    (void)module;
    const Py_ssize_t count = PyTuple_Size(words);
    char **argv = count < 0 ? NULL : PyMem_Calloc((size_t)count + 1, sizeof *argv);
    if (!argv) {
        return count < 0 ? NULL : PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        argv[i] = PyBytes_AsString(PyTuple_GetItem(words, i));
    }
    int status = 0;
    if (!PyErr_Occurred()) {
        PyThreadState *thread = PyEval_SaveThread();
        status = run_command_line((int)count, argv, NULL);
        PyEval_RestoreThread(thread);
    }
    PyMem_Free((void *)argv);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(status);
}

int ost_py_add_command(PyObject *module) {
    static PyMethodDef functions[] = {{"run_command", run_command, METH_O, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}

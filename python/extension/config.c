/* optstate._native.config: what a training config selects. */
#include "binding.h"

#include "optstate/config.h"

static PyObject *choose(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *name = NULL;
    const char *text = NULL;
    Py_ssize_t size = 0;
    if (!PyArg_ParseTuple(arguments, "y|y#", &name, &text, &size)) {
        return NULL;
    }
    optstate_config *config = NULL;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const optstate_status status = text ? optstate_config_parse(name, text, (size_t)size, &config, &error)
                                        : optstate_config_open(name, &config, &error);
    PyEval_RestoreThread(thread);
    PyObject *choice = status == OPTSTATE_OK ? ost_py_from_value(optstate_config_choice(config)) : ost_py_raise(&error);
    optstate_config_close(config);
    return choice;
}

static PyMethodDef functions[] = {{"choose", choose, METH_VARARGS, NULL}, {0}};

int ost_py_add_config(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}

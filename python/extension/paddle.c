/* The step count of a Paddle checkpoint, which a load recovers with the live optimizer's betas. */
#include "binding.h"

#include "optstate/paddle.h"

static PyObject *paddle_step(PyObject *module, PyObject *arguments) {
    (void)module;
    double beta1, beta2, beta1_power, beta2_power;
    if (!PyArg_ParseTuple(arguments, "dddd", &beta1, &beta2, &beta1_power, &beta2_power)) {
        return NULL;
    }
    int64_t step;
    optstate_error error;
    optstate_status status = optstate_paddle_step(beta1, beta2, beta1_power, beta2_power, &step, &error);
    return status == OPTSTATE_OK ? PyLong_FromLongLong(step) : ost_py_raise(&error);
}

int ost_py_add_paddle(PyObject *module) {
    static PyMethodDef functions[] = {{"paddle_step", paddle_step, METH_VARARGS, NULL}, {NULL}};
    return PyModule_AddFunctions(module, functions);
}

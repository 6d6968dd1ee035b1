/* A table of parameters' descriptors, and the checks that it still describes PyTorch's tensors. */
#ifndef OST_PY_OPTIM_TABLE_H
#define OST_PY_OPTIM_TABLE_H

#include "binding.h"

#include "optstate/optim.h"

#define OST_PY_ARRAY "optstate.optim.Array"

typedef struct ost_py_table {
    Py_ssize_t count;
    optstate_optim_param params[];
} ost_py_table;

ost_py_table *ost_py_optim_table(PyObject *capsule);
int ost_py_add_optim_table(PyObject *module);

#endif

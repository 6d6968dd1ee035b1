/* A slot describes one parameter from step to step. A table has a step's rows, which borrow from the slots. */
#ifndef OST_PY_OPTIM_TABLE_H
#define OST_PY_OPTIM_TABLE_H

#include "binding.h"

#include "optstate/optim.h"

#define OST_PY_ARRAY "optstate.optim.Array"

/* It borrows its Python objects from the binding.Slot that holds it. */
typedef struct ost_py_slot {
    optstate_optim_param param;             /* without weight, grad, group, key and copies */
    int kind;                               /* of the group that it was made for */
    int is_direct;                          /* the parameter is a plain contiguous CPU tensor */
    PyObject *entry;                        /* optimizer.state[parameter] */
    PyObject *items;                        /* a list of its keys and values */
    PyObject *arrays[OPTSTATE_OPTIM_ROLES]; /* the tensors that param.state points into, or None */
    void *weight;                           /* of the local tensor; NULL if it is not contiguous */
    long long local_elems;
    PyObject *weight_dtype, *grad_dtype;
} ost_py_slot;

typedef struct ost_py_table {
    Py_ssize_t count, capacity;
    optstate_optim_param params[];
} ost_py_table;

ost_py_table *ost_py_optim_table(PyObject *capsule);
/* Takes a binding.Slot. */
ost_py_slot *ost_py_optim_slot(PyObject *slot);
/* Fills a row, but for its group, key and copies. `weight` and `grad` are the whole local tensors'. */
void ost_py_optim_place(optstate_optim_param *row, const ost_py_slot *slot, void *weight, const void *grad);
int ost_py_add_optim_table(PyObject *module);
int ost_py_add_optim_sweep(PyObject *module);

#endif

/* What the files of the extension share. A function that returns a pointer or a bool has raised if that is NULL or
 * false. Work that touches tensor bytes or files runs without the GIL. */
#ifndef OST_PY_BINDING_H
#define OST_PY_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "optstate/state.h"

#define OST_PY_WRITABLE 0x200 /* PyBUF_WRITE, which the stable ABI names only from 3.11 on */

/* Each fills a module, and returns 0, or -1 once it has raised. The last four get a submodule of their own, as in
 * `from optstate._native import optim`, whose stub is python/optstate/_native/optim.pyi. */
int ost_py_add_state(PyObject *module);
int ost_py_add_save(PyObject *module);
int ost_py_add_run(PyObject *module);
int ost_py_add_convert(PyObject *module);
int ost_py_add_signals(PyObject *module);
int ost_py_add_neuron(PyObject *module);
int ost_py_add_paddle(PyObject *module);
int ost_py_add_stores(PyObject *module);
int ost_py_add_command(PyObject *module);
int ost_py_add_optim(PyObject *module);
int ost_py_add_table(PyObject *module);
int ost_py_add_config(PyObject *module);
int ost_py_add_training(PyObject *module);

/* Raises the subclass of optstate.Error that stands for the status, and returns NULL. */
PyObject *ost_py_raise(const optstate_error *error);
/* None for OPTSTATE_OK; otherwise as ost_py_raise. */
PyObject *ost_py_result(optstate_status status, const optstate_error *error);

/* A handle (_native.State) owns its state. This takes the state over, and closes it on failure. */
PyObject *ost_py_state_wrap(optstate_state *state);
/* Raises for a closed handle. Use it while the GIL is held. */
optstate_state *ost_py_state(PyObject *handle);
/* As ost_py_state, for work without the GIL: a close() from another thread is put off until the state is returned. */
optstate_state *ost_py_state_borrow(PyObject *handle);
void ost_py_state_return(PyObject *handle);
/* Keeps `object` alive until the state has been closed: for the owner of memory or a stream that a piece borrows. */
bool ost_py_state_keep(PyObject *handle, PyObject *object);

/* A copy of the tree as Python objects; optstate/_values.py has the classes for what Python lacks. NULL is None. */
PyObject *ost_py_from_value(const optstate_value *value);
/* The same, with a WithClass around each value that had a Python class of its own. */
PyObject *ost_py_from_value_with_classes(const optstate_value *value);
/* A str, or None for NULL. */
PyObject *ost_py_from_name(const char *name);
/* Builds `object` in the handle's state. */
optstate_value *ost_py_to_value(PyObject *handle, PyObject *object);

/* The object that stands for a stream in a Piece or a Span. It copies `stream`, and keeps `owner` alive. */
PyObject *ost_py_stream_wrap(const optstate_stream *stream, PyObject *owner);

/* Converters for "O&". A dtype is a name in PyTorch's spelling ("bfloat16"), or None for OPTSTATE_DTYPE_NONE. */
int ost_py_parse_dtype(PyObject *object, void *dtype);
/* An integer such as tensor.data_ptr(), to a `void *`. */
int ost_py_parse_address(PyObject *object, void *pointer);
/* Copies the addresses of a tuple's strings to `*next`, ends them with NULL, and moves `*next` on. NULL if it is empty.
 */
const char *const *ost_py_borrow_strings(PyObject *tuple, const char ***next);

#endif

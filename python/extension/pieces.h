/* Python's descriptions of pieces (optstate._values.Piece), and the calls that take them. */
#ifndef OST_PY_PIECES_H
#define OST_PY_PIECES_H

#include "binding.h"

/* Builds an optstate._values.NewTensor in the handle's state. */
optstate_tensor *ost_py_to_tensor(PyObject *handle, PyObject *description);

PyObject *ost_py_read(PyObject *handle, PyObject *arguments);
PyObject *ost_py_estimate(PyObject *handle, PyObject *arguments);
PyObject *ost_py_identify(PyObject *handle, PyObject *arguments);
PyObject *ost_py_grow(PyObject *handle, PyObject *arguments);
PyObject *ost_py_sample(PyObject *module, PyObject *piece);
PyObject *ost_py_sample_ranges(PyObject *module, PyObject *arguments);
PyObject *ost_py_save_share(PyObject *module, PyObject *arguments);
PyObject *ost_py_hash_pieces(PyObject *module, PyObject *pieces);
PyObject *ost_py_master_stream(PyObject *module, PyObject *arguments);

#endif

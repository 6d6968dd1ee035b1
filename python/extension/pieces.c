#include "pieces.h"

#include <string.h>

#include "optstate/optim.h"
#include "optstate/save.h"

#define STREAM_CAPSULE "optstate_stream"

/* A sample is a few runs of elements, spread evenly. A stream gives fewer, since each costs a read from storage. */
enum {
    SAMPLE_RUNS = 32,
    SAMPLE_STREAM_RUNS = 2,
    SAMPLE_RUN_ELEMS = 16,
    MAX_ELEMENT_BYTES = 16,
    LINE_BYTES = 64
};

/* A caller's stream, entered `start` bytes in. */
typedef struct stream_window {
    optstate_stream stream;
    uint64_t start;
} stream_window;

/* A piece, and what it points to. */
typedef struct parsed_piece {
    optstate_piece piece;
    int ndim;
    int64_t offset[OPTSTATE_MAX_DIMS];
    int64_t extent[OPTSTATE_MAX_DIMS];
    int64_t strides[OPTSTATE_MAX_DIMS];
    stream_window window;
} parsed_piece;

static optstate_status window_read(void *context, uint64_t offset, void *data, size_t size, optstate_error *error) {
    const stream_window *window = context;
    return window->stream.read(window->stream.context, window->start + offset, data, size, error);
}

static optstate_status window_write(void *context, uint64_t offset, const void *data, size_t size,
                                    optstate_error *error) {
    const stream_window *window = context;
    return window->stream.write(window->stream.context, window->start + offset, data, size, error);
}

static void free_stream(PyObject *capsule) {
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
    PyMem_Free(PyCapsule_GetPointer(capsule, STREAM_CAPSULE));
}

/* The capsule points at the window's first member, so either kind of reader finds what it expects. */
static PyObject *wrap_window(const stream_window *window, PyObject *owner) {
    stream_window *copy = PyMem_Malloc(sizeof *copy);
    if (!copy) {
        return PyErr_NoMemory();
    }
    *copy = *window;
    PyObject *capsule = PyCapsule_New(copy, STREAM_CAPSULE, free_stream);
    if (!capsule) {
        PyMem_Free(copy);
        return NULL;
    }
    PyCapsule_SetContext(capsule, Py_XNewRef(owner));
    return capsule;
}

PyObject *ost_py_stream_wrap(const optstate_stream *stream, PyObject *owner) {
    return wrap_window(&(stream_window){.stream = *stream}, owner);
}

/* Takes the master's address, or its offset and its stream; the weight's address and dtype; and what owns them. */
PyObject *ost_py_master_stream(PyObject *module, PyObject *arguments) {
    (void)module;
    typedef struct {
        optstate_optim_master master;
        stream_window window;
    } context;
    context made = {0};
    unsigned long long address;
    PyObject *capsule, *owners;
    if (!PyArg_ParseTuple(arguments, "KOO&O&O", &address, &capsule, ost_py_parse_address, &made.master.weight,
                          ost_py_parse_dtype, &made.master.weight_dtype, &owners)) {
        return NULL;
    }
    const optstate_stream *inner = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, STREAM_CAPSULE);
    PyObject *home = PyErr_Occurred() ? NULL : PyByteArray_FromStringAndSize((const char *)&made, sizeof made);
    PyObject *owner = home ? Py_BuildValue("NOO", home, capsule, owners) : NULL;
    if (!owner) {
        return NULL;
    }
    context *kept = (void *)PyByteArray_AsString(home);
    if (inner) {
        kept->window = (stream_window){*inner, address};
        kept->master.stream = (optstate_stream){.read = window_read, .context = &kept->window};
    } else {
        kept->master.data = (const float *)(uintptr_t)address;
    }
    const optstate_stream stream = optstate_optim_master_stream(&kept->master);
    PyObject *wrapped = ost_py_stream_wrap(&stream, owner);
    Py_DECREF(owner);
    return wrapped;
}

/* Returns the tuple's length, or -1 once it has raised. */
static int parse_axes(PyObject *tuple, int64_t *axes) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count > OPTSTATE_MAX_DIMS) {
        optstate_error error = {.status = OPTSTATE_UNSUPPORTED};
        PyOS_snprintf(error.message, sizeof error.message, "a tensor has %zd axes; the most is %d", count,
                      OPTSTATE_MAX_DIMS);
        ost_py_raise(&error);
    }
    for (Py_ssize_t axis = 0; axis < count && !PyErr_Occurred(); axis++) {
        axes[axis] = PyLong_AsLongLong(PyTuple_GetItem(tuple, axis));
    }
    return PyErr_Occurred() ? -1 : (int)count;
}

static bool parse_matching_axes(PyObject *tuple, int ndim, int64_t *axes) {
    int count = parse_axes(tuple, axes);
    if (count >= 0 && count != ndim) {
        PyErr_Format(PyExc_ValueError, "a piece has %d axes where its tensor has %d", count, ndim);
    }
    return count == ndim;
}

static bool parse_stream(PyObject *capsule, uint64_t start, parsed_piece *parsed) {
    const optstate_stream *stream = PyCapsule_GetPointer(capsule, STREAM_CAPSULE);
    if (!stream) {
        return false;
    }
    parsed->window = (stream_window){*stream, start};
    parsed->piece.stream = *stream;
    parsed->piece.stream.read = stream->read ? window_read : NULL;
    parsed->piece.stream.write = stream->write ? window_write : NULL;
    parsed->piece.stream.context = &parsed->window;
    return true;
}

/* `ndim` is what the piece must have, or -1 for any. */
static bool parse_piece(PyObject *object, int ndim, parsed_piece *parsed) {
    optstate_piece *piece = &parsed->piece;
    *piece = (optstate_piece){.offset = parsed->offset, .extent = parsed->extent};
    PyObject *offset, *extent, *strides, *range, *stream, *owner;
    unsigned long long address;
    int stable;
    if (!PyArg_ParseTuple(object, "O!O!O&KOOOOp", &PyTuple_Type, &offset, &PyTuple_Type, &extent, ost_py_parse_dtype,
                          &piece->dtype, &address, &owner, &strides, &range, &stream, &stable)) {
        return false;
    }
    piece->stable = stable;
    parsed->ndim = ndim < 0 ? (int)PyTuple_Size(extent) : ndim;
    if (!parse_matching_axes(offset, parsed->ndim, parsed->offset) ||
        !parse_matching_axes(extent, parsed->ndim, parsed->extent) ||
        (strides != Py_None && !parse_matching_axes(strides, parsed->ndim, parsed->strides))) {
        return false;
    }
    piece->strides = strides != Py_None ? parsed->strides : NULL;
    long long begin = 0, end = 0;
    if (range != Py_None && !PyArg_ParseTuple(range, "LL", &begin, &end)) {
        return false;
    }
    piece->flat = range != Py_None;
    piece->begin = begin;
    piece->end = end;
    if (stream != Py_None) {
        return parse_stream(stream, address, parsed);
    }
    piece->data = (void *)(uintptr_t)address;
    return true;
}

/* Gives the piece's window a home that lasts as long as the state. */
static bool keep_window(PyObject *handle, parsed_piece *parsed) {
    PyObject *capsule = wrap_window(&parsed->window, NULL);
    bool kept = capsule && ost_py_state_keep(handle, capsule);
    parsed->piece.stream.context = kept ? PyCapsule_GetPointer(capsule, STREAM_CAPSULE) : NULL;
    Py_XDECREF(capsule);
    return kept;
}

static bool add_piece(PyObject *handle, optstate_tensor *tensor, PyObject *piece, PyObject *share, bool lazy) {
    parsed_piece parsed;
    if (!piece || !share || !parse_piece(piece, optstate_tensor_ndim(tensor), &parsed) ||
        !PyArg_ParseTuple(share, "ii", &parsed.piece.holder, &parsed.piece.holders) ||
        (parsed.piece.stream.context && !keep_window(handle, &parsed))) {
        return false;
    }
    parsed.piece.lazy = lazy;
    optstate_error error;
    if (optstate_tensor_add_piece(ost_py_state(handle), tensor, &parsed.piece, &error) != OPTSTATE_OK) {
        ost_py_raise(&error);
        return false;
    }
    return true;
}

static bool add_attributes(PyObject *handle, optstate_tensor *tensor, PyObject *attributes) {
    PyObject *key, *item;
    for (Py_ssize_t position = 0; PyDict_Next(attributes, &position, &key, &item);) {
        const char *name = PyUnicode_AsUTF8AndSize(key, NULL);
        optstate_value *value = name ? ost_py_to_value(handle, item) : NULL;
        if (!value) {
            return false;
        }
        optstate_error error;
        if (optstate_tensor_set_attribute(ost_py_state(handle), tensor, name, value, &error) != OPTSTATE_OK) {
            ost_py_raise(&error);
            return false;
        }
    }
    return true;
}

optstate_tensor *ost_py_to_tensor(PyObject *handle, PyObject *description) {
    optstate_dtype dtype;
    PyObject *shape, *pieces, *shares, *attributes;
    int lazy;
    if (!PyArg_ParseTuple(description, "O&O!O!O!O!p", ost_py_parse_dtype, &dtype, &PyTuple_Type, &shape, &PyList_Type,
                          &pieces, &PyList_Type, &shares, &PyDict_Type, &attributes, &lazy)) {
        return NULL;
    }
    int64_t axes[OPTSTATE_MAX_DIMS];
    int ndim = parse_axes(shape, axes);
    if (ndim < 0 || !ost_py_state_keep(handle, description)) {
        return NULL;
    }
    optstate_tensor *tensor;
    optstate_error error;
    if (optstate_tensor_create(ost_py_state(handle), dtype, ndim, axes, &tensor, &error) != OPTSTATE_OK) {
        ost_py_raise(&error);
        return NULL;
    }
    for (Py_ssize_t i = 0; i < PyList_Size(pieces); i++) {
        if (!add_piece(handle, tensor, PyList_GetItem(pieces, i), PyList_GetItem(shares, i), lazy)) {
            return NULL;
        }
    }
    return add_attributes(handle, tensor, attributes) ? tensor : NULL;
}

static bool parse_reads(PyObject *requests, parsed_piece *parsed, optstate_read *reads) {
    for (Py_ssize_t i = 0; i < PyList_Size(requests); i++) {
        void *tensor;
        PyObject *piece;
        if (!PyArg_ParseTuple(PyList_GetItem(requests, i), "O&O", ost_py_parse_address, &tensor, &piece) ||
            !parse_piece(piece, optstate_tensor_ndim(tensor), &parsed[i])) {
            return false;
        }
        reads[i] = (optstate_read){tensor, parsed[i].piece};
    }
    return true;
}

typedef PyObject *(*reads_fn)(const optstate_read *reads, size_t count, int threads);

static PyObject *with_reads(PyObject *handle, PyObject *arguments, reads_fn use) {
    PyObject *requests;
    int threads = 0;
    if (!PyArg_ParseTuple(arguments, "O!|i", &PyList_Type, &requests, &threads) || !ost_py_state_borrow(handle)) {
        return NULL;
    }
    size_t count = (size_t)PyList_Size(requests);
    parsed_piece *parsed = PyMem_Calloc(count + 1, sizeof *parsed);
    optstate_read *reads = PyMem_Calloc(count + 1, sizeof *reads);
    PyObject *result = NULL;
    if (!parsed || !reads) {
        PyErr_NoMemory();
    } else if (parse_reads(requests, parsed, reads)) {
        result = use(reads, count, threads);
    }
    PyMem_Free(parsed);
    PyMem_Free(reads);
    ost_py_state_return(handle);
    return result;
}

static PyObject *fill(const optstate_read *reads, size_t count, int threads) {
    const optstate_work_options work = {.threads = threads};
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    optstate_status status = optstate_tensors_read(reads, count, &work, &error);
    PyEval_RestoreThread(thread);
    return ost_py_result(status, &error);
}

PyObject *ost_py_read(PyObject *handle, PyObject *arguments) {
    return with_reads(handle, arguments, fill);
}

static PyObject *identify(const optstate_read *reads, size_t count, int threads) {
    (void)threads;
    PyObject *ids = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; ids && i < count; i++) {
        uint64_t id = 0;
        optstate_error error;
        const bool is_known = optstate_reads_identify(&reads[i], 1, &id, &error) == OPTSTATE_OK;
        PyObject *item = is_known ? PyLong_FromUnsignedLongLong(id) : ost_py_raise(&error);
        if (!item || PyList_SetItem(ids, (Py_ssize_t)i, item) != 0) {
            Py_CLEAR(ids);
        }
    }
    return ids;
}

PyObject *ost_py_identify(PyObject *handle, PyObject *arguments) {
    return with_reads(handle, arguments, identify);
}

static PyObject *estimate(const optstate_read *reads, size_t count, int threads) {
    (void)threads;
    uint64_t requests = 0, bytes = 0;
    optstate_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const optstate_status status = optstate_reads_estimate(reads, count, &requests, &bytes, &error);
    PyEval_RestoreThread(thread);
    return status == OPTSTATE_OK ? Py_BuildValue("KK", (unsigned long long)requests, (unsigned long long)bytes)
                                 : ost_py_raise(&error);
}

PyObject *ost_py_estimate(PyObject *handle, PyObject *arguments) {
    return with_reads(handle, arguments, estimate);
}

PyObject *ost_py_grow(PyObject *handle, PyObject *arguments) {
    void *tensor;
    long long rows;
    optstate_dtype dtype;
    PyObject *given;
    if (!PyArg_ParseTuple(arguments, "O&LO&O!", ost_py_parse_address, &tensor, &rows, ost_py_parse_dtype, &dtype,
                          &PyList_Type, &given) ||
        !ost_py_state(handle) || !ost_py_state_keep(handle, given)) {
        return NULL;
    }
    const size_t count = (size_t)PyList_Size(given);
    parsed_piece *parsed = PyMem_Calloc(count + 1, sizeof *parsed);
    optstate_piece *pieces = PyMem_Calloc(count + 1, sizeof *pieces);
    bool fine = (parsed && pieces) || PyErr_NoMemory();
    for (size_t i = 0; parsed && pieces && fine && i < count; i++) {
        fine = parse_piece(PyList_GetItem(given, (Py_ssize_t)i), optstate_tensor_ndim(tensor), &parsed[i]);
        pieces[i] = parsed[i].piece;
    }
    optstate_state *state = ost_py_state(handle);
    optstate_tensor *grown = NULL;
    optstate_error error;
    fine = fine && (optstate_tensor_grow(state, tensor, rows, dtype, pieces, count, &grown, &error) == OPTSTATE_OK ||
                    ost_py_raise(&error));
    PyMem_Free(parsed);
    PyMem_Free(pieces);
    const optstate_value *value = fine ? optstate_value_new_tensor(state, grown) : NULL;
    return value ? ost_py_from_value(value) : fine ? PyErr_NoMemory() : NULL;
}

static int64_t piece_elems(const parsed_piece *parsed) {
    int64_t elems = 1;
    for (int axis = 0; axis < parsed->ndim; axis++) {
        elems *= parsed->extent[axis];
    }
    return parsed->piece.flat ? parsed->piece.end - parsed->piece.begin : elems;
}

/* Copies the elements [first, first + count), in row-major order, so that a sample does not depend on strides. */
static optstate_status read_run(const parsed_piece *parsed, int64_t first, int64_t count, uint8_t *run,
                                optstate_error *error) {
    const optstate_piece *piece = &parsed->piece;
    size_t size = optstate_dtype_bytes(piece->dtype);
    if (!piece->data) {
        return window_read(piece->stream.context, first * size, run, count * size, error);
    }
    if (!piece->strides) {
        memcpy(run, (const uint8_t *)piece->data + first * size, count * size);
        return OPTSTATE_OK;
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t rest = first + i, position = 0;
        for (int axis = parsed->ndim - 1; axis >= 0; axis--) {
            position += rest % parsed->extent[axis] * piece->strides[axis];
            rest /= parsed->extent[axis];
        }
        memcpy(run + i * size, (const uint8_t *)piece->data + position * size, size);
    }
    return OPTSTATE_OK;
}

static PyObject *sample_piece(const parsed_piece *parsed) {
    uint8_t sample[SAMPLE_RUNS * SAMPLE_RUN_ELEMS * MAX_ELEMENT_BYTES];
    int64_t elems = piece_elems(parsed);
    int64_t runs = parsed->piece.data || parsed->piece.stream.in_memory ? SAMPLE_RUNS : SAMPLE_STREAM_RUNS;
    int64_t run_elems = SAMPLE_RUN_ELEMS;
    if (elems <= runs * run_elems) {
        runs = elems > 0;
        run_elems = elems;
    }
    size_t run_bytes = run_elems * optstate_dtype_bytes(parsed->piece.dtype);
    for (int64_t run = 0; run < runs; run++) {
        int64_t first = run > 0 ? (elems - run_elems) * run / (runs - 1) : 0;
        optstate_error error;
        if (read_run(parsed, first, run_elems, sample + run * run_bytes, &error) != OPTSTATE_OK) {
            return ost_py_raise(&error);
        }
    }
    return PyBytes_FromStringAndSize((const char *)sample, (Py_ssize_t)(runs * run_bytes));
}

PyObject *ost_py_sample(PyObject *module, PyObject *piece) {
    (void)module;
    parsed_piece parsed;
    return parse_piece(piece, -1, &parsed) ? sample_piece(&parsed) : NULL;
}

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return hash << 29 | hash >> 35;
}

static uint64_t hash_run(uint64_t hash, const char *data, size_t size) {
    uint64_t word;
    for (; size >= sizeof word; data += sizeof word, size -= sizeof word) {
        memcpy(&word, data, sizeof word);
        hash = mix(hash, word);
    }
    for (; size > 0; data++, size--) {
        hash = mix(hash, (uint8_t)*data);
    }
    return hash;
}

/* Each run misses the cache, so all are asked for before the first is read. Those in between are whole lines. */
static uint64_t hash_sample(const char *data, size_t size) {
    if (size <= (size_t)SAMPLE_RUNS * LINE_BYTES) {
        return hash_run(0, data, size);
    }
    const char *runs[SAMPLE_RUNS];
    for (size_t i = 0; i < SAMPLE_RUNS; i++) {
        runs[i] = data + (size - LINE_BYTES) * i / (SAMPLE_RUNS - 1);
        runs[i] -= i > 0 && i < SAMPLE_RUNS - 1 ? (uintptr_t)runs[i] % LINE_BYTES : 0;
        __builtin_prefetch(runs[i]);
    }
    uint64_t hash = 0;
    for (size_t i = 0; i < SAMPLE_RUNS; i++) {
        hash = mix(hash, hash_run(0, runs[i], LINE_BYTES));
    }
    return hash;
}

/* Takes the addresses and the sizes of ranges of memory. Gives 8 bytes for each, to tell later if it has changed. */
PyObject *ost_py_sample_ranges(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *addresses, *sizes;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &addresses, &PyList_Type, &sizes)) {
        return NULL;
    }
    const Py_ssize_t count = PyList_Size(addresses);
    if (PyList_Size(sizes) != count) {
        return PyErr_Format(PyExc_ValueError, "%zd addresses need as many sizes", count);
    }
    PyObject *hashes = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(uint64_t));
    for (Py_ssize_t i = 0; hashes && i < count; i++) {
        const char *data = PyLong_AsVoidPtr(PyList_GetItem(addresses, i));
        const size_t size = PyLong_AsSize_t(PyList_GetItem(sizes, i));
        if (PyErr_Occurred()) {
            Py_CLEAR(hashes);
        } else {
            const uint64_t hash = hash_sample(data, size);
            memcpy(PyBytes_AsString(hashes) + i * sizeof hash, &hash, sizeof hash);
        }
    }
    return hashes;
}

/* Takes a tensor's name, a piece of it, and which of how many holders this rank is. */
PyObject *ost_py_save_share(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *name;
    Py_ssize_t name_size;
    PyObject *piece;
    int holder, holders;
    parsed_piece parsed;
    if (!PyArg_ParseTuple(arguments, "y#Oii", &name, &name_size, &piece, &holder, &holders) ||
        !parse_piece(piece, -1, &parsed)) {
        return NULL;
    }
    const int64_t elems = piece_elems(&parsed);
    const bool flat = parsed.piece.flat;
    int64_t begin, end;
    optstate_error error;
    const optstate_status status =
        optstate_save_share(name, parsed.piece.dtype, flat ? 1 : parsed.ndim, flat ? &elems : parsed.extent, holder,
                            holders, &begin, &end, &error);
    return status == OPTSTATE_OK ? Py_BuildValue("LL", (long long)begin, (long long)end) : ost_py_raise(&error);
}

/* A tensor of just the piece's elements. */
static optstate_status tensor_of_piece(optstate_state *state, const parsed_piece *parsed, optstate_tensor **tensor,
                                       optstate_error *error) {
    const optstate_piece *piece = &parsed->piece;
    const int64_t elems = piece_elems(parsed);
    const optstate_piece whole = {.data = piece->data, .strides = piece->strides, .stream = piece->stream};
    const optstate_status status = optstate_tensor_create(state, piece->dtype, piece->strides ? parsed->ndim : 1,
                                                          piece->strides ? parsed->extent : &elems, tensor, error);
    return status == OPTSTATE_OK ? optstate_tensor_add_piece(state, *tensor, &whole, error) : status;
}

static optstate_status hash_pieces(const parsed_piece *parsed, size_t count, optstate_tensor **tensors,
                                   uint64_t *hashes, optstate_error *error) {
    optstate_state *state = NULL;
    optstate_status status = optstate_state_create(&state, error);
    for (size_t i = 0; i < count && status == OPTSTATE_OK; i++) {
        status = tensor_of_piece(state, &parsed[i], &tensors[i], error);
    }
    if (status == OPTSTATE_OK) {
        const optstate_work_options work = {.threads = optstate_optim_threads(0)};
        status = optstate_tensors_hash((const optstate_tensor *const *)tensors, count, hashes, &work, error);
    }
    optstate_state_close(state);
    return status;
}

PyObject *ost_py_hash_pieces(PyObject *module, PyObject *pieces) {
    (void)module;
    const Py_ssize_t count = PyList_Size(pieces);
    if (count < 0) {
        return NULL;
    }
    parsed_piece *parsed = PyMem_Calloc((size_t)count + 1, sizeof *parsed);
    optstate_tensor **tensors = (optstate_tensor **)PyMem_Calloc((size_t)count + 1, sizeof *tensors);
    uint64_t *hashes = PyMem_Calloc((size_t)count + 1, sizeof *hashes);
    const bool has_room = parsed && tensors && hashes;
    PyObject *result = has_room ? PyList_New(count) : PyErr_NoMemory();
    bool fine = has_room && result;
    for (Py_ssize_t i = 0; fine && i < count; i++) {
        fine = parse_piece(PyList_GetItem(pieces, i), -1, &parsed[i]);
    }
    if (fine) {
        optstate_error error;
        PyThreadState *thread = PyEval_SaveThread();
        const optstate_status status = hash_pieces(parsed, (size_t)count, tensors, hashes, &error);
        PyEval_RestoreThread(thread);
        fine = status == OPTSTATE_OK || ost_py_raise(&error);
    }
    for (Py_ssize_t i = 0; fine && i < count; i++) {
        PyObject *hash = PyLong_FromUnsignedLongLong(hashes[i]);
        fine = hash && PyList_SetItem(result, i, hash) == 0;
    }
    PyMem_Free(parsed);
    PyMem_Free((void *)tensors);
    PyMem_Free(hashes);
    if (!fine) {
        Py_CLEAR(result);
    }
    return result;
}

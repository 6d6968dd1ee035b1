/* As much of DLPack's C exchange interface as it takes to look at a tensor. Its layout is fixed within major version 1.
 * Debian's header is older than the interface. */
#ifndef OST_PY_DLPACK_H
#define OST_PY_DLPACK_H

#include "binding.h"

#define DLPACK_CAPSULE "dlpack_exchange_api"

enum {
    DLPACK_MAJOR = 1,
    DLPACK_CPU = 1,
    DLPACK_FLOAT = 2,
    DLPACK_BFLOAT = 4
};

typedef struct dlpack_tensor {
    char *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

/* Returns 0, or -1 once it has raised. The result is lent until control returns to Python. */
typedef int (*dlpack_look)(void *object, dlpack_tensor *tensor);

typedef struct dlpack_interface {
    uint32_t major, minor;
    void *unused[4];
    dlpack_look look;
} dlpack_interface;

/* Takes a class's `__dlpack_c_exchange_api__`, or any other object, for which it returns NULL. */
static inline dlpack_look dlpack_look_of(PyObject *capsule) {
    const dlpack_interface *offered =
        PyCapsule_IsValid(capsule, DLPACK_CAPSULE) ? PyCapsule_GetPointer(capsule, DLPACK_CAPSULE) : NULL;
    return offered && offered->major == DLPACK_MAJOR ? offered->look : NULL;
}

/* OPTSTATE_DTYPE_NONE for those that no optimizer steps. */
static inline optstate_dtype dlpack_float_dtype(const dlpack_tensor *tensor) {
    if (tensor->code == DLPACK_FLOAT && (tensor->bits == 32 || tensor->bits == 16)) {
        return tensor->bits == 32 ? OPTSTATE_F32 : OPTSTATE_F16;
    }
    return tensor->code == DLPACK_BFLOAT && tensor->bits == 16 ? OPTSTATE_BF16 : OPTSTATE_DTYPE_NONE;
}

/* The size of a row-major tensor in CPU memory, and -1 for any other. */
static inline int64_t dlpack_dense_bytes(const dlpack_tensor *tensor) {
    int64_t elems = 1;
    bool dense = true;
    for (int axis = tensor->ndim - 1; axis >= 0; elems *= tensor->shape[axis--]) {
        dense &= !tensor->strides || tensor->shape[axis] == 1 || tensor->strides[axis] == elems;
    }
    return tensor->device_type == DLPACK_CPU && (dense || elems == 0) ? elems * (tensor->bits / 8) : -1;
}

#endif

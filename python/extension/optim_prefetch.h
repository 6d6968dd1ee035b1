/* Fetches the objects behind a list of tensors ahead of a sweep over it, which otherwise waits for a cache miss at
 * each.
 *
 * These are hints alone. Nothing is assumed of PyTorch's layout but that a tensor's Python object points to a C++ one
 * of a few words or more, and where it does is found by trial. */
#ifndef OST_PY_OPTIM_PREFETCH_H
#define OST_PY_OPTIM_PREFETCH_H

#include "binding.h"

#include <string.h>

#define PREFETCH_STAGE 4 /* tensors between one level of pointers and the next */
#define PREFETCH_LINES 4
#define PREFETCH_WORDS 4

static inline const char *word_of(const void *object, size_t index) {
    const char *word;
    memcpy(&word, (const char *)object + index * sizeof word, sizeof word);
    return word;
}

/* Which word of a tensor's Python object is its `_cdata`, or 0 if none is. */
static inline size_t find_body_word(PyObject *tensors) {
    PyObject *tensor = PyList_Size(tensors) > 0 ? PyList_GetItem(tensors, 0) : NULL;
    PyObject *number = tensor ? PyObject_GetAttrString(tensor, "_cdata") : NULL;
    const void *body = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    PyErr_Clear();
    const size_t first = sizeof(PyObject) / sizeof body;
    for (size_t index = first; body && index < first + 2; index++) {
        if (word_of(tensor, index) == body) {
            return index;
        }
    }
    return 0;
}

static inline void prefetch_body(PyObject *tensor, size_t body_word) {
    for (size_t line = 0; line < PREFETCH_LINES; line++) {
        __builtin_prefetch(word_of(tensor, body_word) + 64 * line);
    }
}

/* Call it on reaching the tensor `at`. */
static inline void prefetch_tensors(PyObject *tensors, Py_ssize_t at, size_t body_word) {
    if (body_word == 0 || at + 3 * PREFETCH_STAGE >= PyList_Size(tensors)) {
        return;
    }
    const char *object = (const char *)PyList_GetItem(tensors, at + 3 * PREFETCH_STAGE);
    __builtin_prefetch(object);
    __builtin_prefetch(object + body_word * sizeof object);
    prefetch_body(PyList_GetItem(tensors, at + 2 * PREFETCH_STAGE), body_word);
    const char *body = word_of(PyList_GetItem(tensors, at + PREFETCH_STAGE), body_word);
    for (size_t index = 2; index < PREFETCH_WORDS; index++) { /* past the virtual table and the reference count */
        __builtin_prefetch(word_of(body, index));
        __builtin_prefetch(word_of(body, index) + 63);
    }
}

#endif

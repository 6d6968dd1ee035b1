/* Pickling values into a buffer, for the files that hold a pickle. */
#ifndef OST_CODECS_PICKLE_WRITER_H
#define OST_CODECS_PICKLE_WRITER_H

#include "codecs/pickle.h"

#define OST_PICKLER_NAMED_KEYS 3
#define OST_PICKLER_BATCH 1000 /* items of a list or a map */

/* Set the fields down to `context`. */
typedef struct ost_pickler {
    int protocol; /* 2 or 4 */
    /* If set, the objects that it refuses are written as marked dictionaries. */
    bool (*keeps_object)(const ost_value *object);
    optstate_status (*put_tensor)(struct ost_pickler *pickler, const ost_value *value, optstate_error *error);
    void *context;
    ost_buffer out;
    ost_arena arena;
    ost_value *globals;                            /* to their places in the memo */
    ost_value *shared;                             /* the same for shared objects, by their addresses */
    int depth;                                     /* as our reader will count it */
    int hashed_depth;                              /* how many keys and sets the value at hand is in */
    const ost_value *path[OST_PICKLER_NAMED_KEYS]; /* its outermost keys, for an error */
    int path_length;
} ost_pickler;

/* Appends a whole pickle to `out`, and checks that memory did not run out. It refuses what Python could not rebuild, or
 * we could not read. */
OST_FALLIBLE ost_pickler_dump(ost_pickler *pickler, const ost_value *root, optstate_error *error);
void ost_pickler_release(ost_pickler *pickler);

/* For a pickle that is put together by hand, up to its STOP. */
OST_FALLIBLE ost_pickler_start(ost_pickler *pickler, optstate_error *error);
OST_FALLIBLE ost_pickler_value(ost_pickler *pickler, const ost_value *value, optstate_error *error);

/* For that, and for `put_tensor`. */
void ost_pickler_opcode(ost_pickler *pickler, uint8_t opcode);
void ost_pickler_int(ost_pickler *pickler, int64_t integer);
void ost_pickler_string(ost_pickler *pickler, const char *text);
void ost_pickler_dims(ost_pickler *pickler, int ndim, const int64_t *dims);
void ost_pickler_global(ost_pickler *pickler, const char *module, const char *name);
/* A NumPy array whose elements are copied into the pickle. */
OST_FALLIBLE ost_pickler_array(ost_pickler *pickler, ost_tensor *tensor, optstate_error *error);

#endif

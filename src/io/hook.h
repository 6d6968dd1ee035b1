/* Fault injection: tests see every call of the I/O seam before it is made, and may fail or shorten it. */
#ifndef OST_IO_HOOK_H
#define OST_IO_HOOK_H

#include <stddef.h>
#include <stdint.h>

typedef enum ost_io_op {
    OST_IO_OPEN,
    OST_IO_CREATE,
    OST_IO_READ,
    OST_IO_WRITE,
    OST_IO_ALLOCATE,
    OST_IO_SYNC,
    OST_IO_SYNC_FOLDER,
    OST_IO_STAT,
    OST_IO_LIST,
    OST_IO_MAKE_FOLDER,
    OST_IO_RENAME,
    OST_IO_EXCHANGE,
    OST_IO_REMOVE,
    OST_IO_LOCK,
    OST_IO_LINK,
    OST_IO_SET_MODE,
} ost_io_op;

typedef struct ost_io_call {
    ost_io_op op;
    const char *path;
    const char *other_path; /* where a rename or a link leads */
    uint64_t offset;
    size_t size; /* the hook may lower it, for a short transfer */
} ost_io_call;

/* Returns 0 to let the call be made, or the errno to fail it with. */
typedef int (*ost_io_hook)(ost_io_call *call);

void ost_io_set_hook(ost_io_hook hook);
/* Asks the hook, if there is one. */
int ost_io_intercept(ost_io_call *call);

#endif

/* Optimizer state on an SSD: a file for each role, in which arrays follow one another on page boundaries. */
#ifndef OST_OPTIM_STORE_H
#define OST_OPTIM_STORE_H

#include <sys/types.h>

#include "io/file.h"
#include "optim/pass.h"

struct optstate_optim_array {
    optstate_optim_store *store;
    int role;
    optstate_dtype dtype;
    int64_t elems;
    uint64_t offset; /* in the role's file */
};

struct optstate_optim_store {
    ost_arena arena;
    const char *folder;
    pid_t owner;
    ost_file files[OPTSTATE_OPTIM_ROLES];
    uint64_t file_bytes[OPTSTATE_OPTIM_ROLES];
    char *buffer;
    size_t buffer_bytes;
    optstate_error failure; /* of a pass that was left half done */
};

/* Fails after a half-done pass, and in a forked child, which shares its parent's files. */
OST_FALLIBLE ost_store_check(const optstate_optim_store *store, optstate_error *error);
bool ost_store_holds(const optstate_optim_store *store, const optstate_optim_param *param, int role,
                     optstate_dtype dtype);
/* Streams the state of the batch's parameters through the buffer, and runs the pass on it there. */
OST_FALLIBLE ost_store_run(optstate_optim_store *store, ost_pass *pass, optstate_error *error);

#endif

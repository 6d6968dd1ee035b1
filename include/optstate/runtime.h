/* The code paths that this process takes. Every path gives the same results. */
#ifndef OPTSTATE_RUNTIME_H
#define OPTSTATE_RUNTIME_H

#include "optstate/base.h"

/* "avx512", "avx2", "neon" or "portable": the best that the CPU has, unless OPTSTATE_ISA names another. */
OPTSTATE_API const char *optstate_isa(void);
/* "uring" or "threads": io_uring where the build has it and the kernel allows it, unless OPTSTATE_IO names one. */
OPTSTATE_API const char *optstate_io_backend(void);
/* Fails if OPTSTATE_ISA or OPTSTATE_IO asks for a path that is unknown, or that this machine lacks. */
OPTSTATE_FALLIBLE optstate_runtime_check(optstate_error *error);

#endif

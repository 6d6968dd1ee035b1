/* Bounding the memory that metadata takes. */
#ifndef OPTSTATE_SPILL_H
#define OPTSTATE_SPILL_H

#include "optstate/base.h"

/* Bounds the memory of this process's metadata, however many tensors and files it meets: past 32 to 86 MiB, the less
 * the more threads there are, more goes to an unlinked file in `folder`, which should be on a local disk. Where that
 * cannot be made or grown, it stays in memory. This lasts until the process ends, and a child of fork() must not use
 * the library. Only the first call counts. */
OPTSTATE_API void optstate_spill_metadata(const char *folder);

#endif

/* Work that must either succeed or say that memory ran out. */
#ifndef OST_TESTS_SUPPORT_ALLOCATIONS_H
#define OST_TESTS_SUPPORT_ALLOCATIONS_H

#include "optstate/base.h"

/* Runs `attempt` once as it is, and then again for each of its allocations, which fails. Of many, it skips some. */
void fail_each_allocation(optstate_status (*attempt)(const void *job), const void *job);

#endif

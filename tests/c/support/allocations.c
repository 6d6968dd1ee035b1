#include "support/allocations.h"

#include <stdatomic.h>

#include "base/alloc.h"
#include "support/testing.h"

static atomic_long allocations_left;

static bool refuse_one(void) {
    return --allocations_left == 0;
}

void fail_each_allocation(optstate_status (*attempt)(const void *job), const void *job) {
    assert_ok(attempt(job));
    allocations_left = 0;
    for (long nth = 1; allocations_left <= 0; nth += 1 + nth / 100) {
        allocations_left = nth;
        ost_alloc_set_hook(refuse_one);
        const optstate_status status = attempt(job);
        ost_alloc_set_hook(NULL);
        assert_true(status == OPTSTATE_OK || status == OPTSTATE_NO_MEMORY);
    }
}

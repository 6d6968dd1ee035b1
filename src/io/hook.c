#include "io/hook.h"

#include <stdatomic.h>

static _Atomic ost_io_hook current;

void ost_io_set_hook(ost_io_hook hook) {
    current = hook;
}

int ost_io_intercept(ost_io_call *call) {
    const ost_io_hook hook = atomic_load_explicit(&current, memory_order_acquire);
    return hook ? hook(call) : 0;
}

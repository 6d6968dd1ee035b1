/* libFuzzer's entry points. FUZZ_TARGET names the parser. */
#include <stdio.h>
#include <stdlib.h>

#include "targets.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static fuzz_fn target;
    if (!target) {
        const char *name = getenv("FUZZ_TARGET");
        target = name ? fuzz_target(name) : NULL;
    }
    if (!target) {
        fputs("set FUZZ_TARGET to one of the targets in fuzz/targets.c\n", stderr);
        exit(2);
    }
    target(data, size);
    return 0;
}

/* Checks the best instruction set of the CPU that it runs on, and prints its name and a digest of all results. */
#include <inttypes.h>
#include <stdio.h>

#include "optstate/runtime.h"
#include "support/kernel_checks.h"

int main(void) {
    uint64_t digest = 0;
    const char *fault = check_casts(&digest);
    fault = fault ? fault : check_updates(&digest);
    fault = fault ? fault : check_tensor_kernels();
    fold_checksums(&digest);
    if (fault) {
        fprintf(stderr, "%s: %s\n", optstate_isa(), fault);
        return 1;
    }
    printf("%s %016" PRIx64 "\n", optstate_isa(), digest);
    return 0;
}

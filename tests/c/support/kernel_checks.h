/* Checks of the current instruction set against plain references. They use no test framework, so that they can also be
 * cross-compiled and run under an emulator.
 *
 * Each returns NULL or what went wrong, and folds every result into `*digest`, which all sets must agree on. */
#ifndef OST_TESTS_KERNEL_CHECKS_H
#define OST_TESTS_KERNEL_CHECKS_H

#include <stdint.h>

const char *check_casts(uint64_t *digest);
const char *check_updates(uint64_t *digest);
/* These equal their references bit for bit, so they need no digest. */
const char *check_tensor_kernels(void);
/* Only folds: the reference for block checksums is the portable code. */
void fold_checksums(uint64_t *digest);

#endif

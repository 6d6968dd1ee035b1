/* cmocka, and what every C test needs beside it. */
#ifndef OST_TESTS_TESTING_H
#define OST_TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "optstate/base.h"

#define UNUSED __attribute__((unused))

/* Pass &test_error to the call under test; these two report its message. */
extern optstate_error test_error;
#define assert_ok(call) test_check(call, OPTSTATE_OK, NULL, __FILE__, __LINE__)
#define assert_fails(call, status, message_part) test_check(call, status, message_part, __FILE__, __LINE__)
void test_expect(optstate_status found, optstate_status expected, const char *message_part, const char *file, int line);

/* cmocka leaves a failed test by longjmp. The abort, never reached, tells the analyzer that it does not go on. */
static inline void test_check(optstate_status found, optstate_status expected, const char *message_part,
                              const char *file, int line) {
    test_expect(found, expected, message_part, file, line);
    if (found != expected) {
        abort();
    }
}

/* A path in this program's scratch folder, which is removed at exit. The string lives until then. */
__attribute__((format(printf, 1, 2))) const char *test_path(const char *format, ...);
void test_clear_scratch(void);
/* SplitMix64. */
uint64_t test_random(uint64_t *seed);
/* In [0, bound). */
int64_t test_random_below(uint64_t *seed, int64_t bound);

#endif

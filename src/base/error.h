/* Filling in an optstate_error, and passing one on. */
#ifndef OST_BASE_ERROR_H
#define OST_BASE_ERROR_H

#include "optstate/base.h"

#define OST_FALLIBLE OPTSTATE_MUST_USE optstate_status
#define OST_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define OST_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Control characters other than the line break become '?', since messages quote what files say. */
OST_PRINTF(3) void ost_error_set(optstate_error *error, optstate_status status, const char *format, ...);
/* Appends ": " and the system's words for `code`. */
OST_PRINTF(3) void ost_error_set_errno(optstate_error *error, int code, const char *format, ...);
/* Puts "<text>: " before the message. */
OST_PRINTF(2) void ost_error_prefix(optstate_error *error, const char *format, ...);
OST_PRINTF(2) void ost_error_append(optstate_error *error, const char *format, ...);

/* Macros, so that the compiler and the analyzer see that the result is not OPTSTATE_OK. */
#define OST_FAIL(error, status, ...) (ost_error_set(error, status, __VA_ARGS__), status)
#define OST_FAIL_ERRNO(error, code, ...) (ost_error_set_errno(error, code, __VA_ARGS__), OPTSTATE_IO)
#define OST_NO_MEMORY(error) OST_FAIL(error, OPTSTATE_NO_MEMORY, "out of memory")

#define OST_TRY(call)                             \
    do {                                          \
        const optstate_status ost_tried = (call); \
        if (ost_tried != OPTSTATE_OK) {           \
            return ost_tried;                     \
        }                                         \
    } while (0)

/* For a function with a variable `status` and a label `cleanup`. */
#define OST_TRY_CLEANUP(call)        \
    do {                             \
        status = (call);             \
        if (status != OPTSTATE_OK) { \
            goto cleanup;            \
        }                            \
    } while (0)

/* For the arguments of a public call. */
#define OST_REQUIRE(given, what, error) \
    OST_TRY((given) ? OPTSTATE_OK : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "this call needs " what))

/* For tidying up, where a failure loses nothing. */
#define OST_IGNORE(call) ((void)!(call))

/* For calls that return NULL or false only when memory runs out. */
#define OST_NEED(allocated, error) OST_TRY((allocated) ? OPTSTATE_OK : OST_NO_MEMORY(error))
#define OST_NEED_CLEANUP(allocated, error) OST_TRY_CLEANUP((allocated) ? OPTSTATE_OK : OST_NO_MEMORY(error))

#endif

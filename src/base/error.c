#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

__attribute__((format(printf, 3, 0))) static void write_at(optstate_error *error, size_t at, const char *format,
                                                           va_list arguments) {
    /* Through a copy, since an argument may be the message itself. */
    char text[sizeof error->message];
    vsnprintf(text, sizeof text - at, format, arguments);
    ost_replace_controls(text);
    memcpy(error->message + at, text, strlen(text) + 1);
}

void ost_error_set(optstate_error *error, optstate_status status, const char *format, ...) {
    if (!error) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    write_at(error, 0, format, arguments);
    va_end(arguments);
    error->status = status;
}

void ost_error_set_errno(optstate_error *error, int code, const char *format, ...) {
    if (!error) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    write_at(error, 0, format, arguments);
    va_end(arguments);
    char words[128];
    ost_error_append(error, ": %s", strerror_r(code, words, sizeof words));
    error->status = OPTSTATE_IO;
}

void ost_error_prefix(optstate_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    const optstate_error cause = *error;
    va_list arguments;
    va_start(arguments, format);
    write_at(error, 0, format, arguments);
    va_end(arguments);
    ost_error_append(error, ": %s", cause.message);
}

void ost_error_append(optstate_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    write_at(error, strnlen(error->message, sizeof error->message - 1), format, arguments);
    va_end(arguments);
}

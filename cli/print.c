#include "print.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

#include "arguments.h"
#include "optstate/json.h"
#include "optstate/text.h"
#include "progress.h"

static bool json_failed;

static void write_to(void *file, const char *text, size_t size) {
    fwrite_unlocked(text, 1, size, file);
}

int text_width(const char *text) {
    return (int)optstate_text_escape(text, strlen(text), NULL, NULL);
}

void print_padded(const char *text, int width) {
    const int taken = (int)optstate_text_escape(text, strlen(text), write_to, stdout);
    printf("%*s", taken < width ? width - taken : 0, "");
}

void print_message(FILE *to, const char *label, const char *text) {
    progress_clear();
    fflush(stdout);
    fputs(label, to);
    do {
        const size_t size = strcspn(text, "\n");
        optstate_text_escape(text, size, write_to, to);
        text += size + (text[size] != 0);
        fputs(*text ? "\n  " : "\n", to);
    } while (*text);
    fflush(to);
}

void print_error(const char *format, ...) {
    char text[8192];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    print_message(stderr, "optstate: error: ", text);
}

int print_failure(const optstate_error *error) {
    /* A parser knows what is wrong with a file, but not always what to do about it. That follows a semicolon. */
    const bool lacks_advice = error->status == OPTSTATE_CORRUPT && !strpbrk(error->message, ";\n");
    print_error("%s%s", error->status == OPTSTATE_CANCELLED ? "interrupted; nothing was changed" : error->message,
                lacks_advice ? "\nIf the checkpoint cannot be repaired or copied again, use an earlier one." : "");
    return EXIT_TROUBLE;
}

void print_warning(const char *text) {
    print_message(stderr, "optstate: warning: ", text);
}

void print_warnings(const optstate_value *warnings) {
    for (size_t i = 0; i < optstate_value_count(warnings); i++) {
        print_warning(optstate_value_bytes(optstate_value_item(warnings, i), NULL));
    }
}

void print_json(const optstate_value *value) {
    json_failed |= optstate_value_write_json(value, write_to, stdout, NULL) != OPTSTATE_OK;
}

bool finish_output(void) {
    errno = 0;
    if (fflush(stdout) == 0 && !ferror(stdout) && !json_failed) {
        return true;
    }
    const int cause = json_failed ? ENOMEM : errno;
    print_error("cannot write to standard output%s%s", cause ? ": " : "", cause ? strerror(cause) : "");
    return false;
}

void text_append(short_text *to, const char *format, ...) {
    const size_t used = strlen(to->text);
    va_list values;
    va_start(values, format);
    vsnprintf(to->text + used, sizeof to->text - used, format, values);
    va_end(values);
}

short_text format_bytes(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double size = (double)bytes;
    size_t unit = 0;
    for (; size >= 1024; unit++) {
        size /= 1024;
    }
    short_text out = {0};
    text_append(&out, "%.*f %s", unit != 0, size, units[unit]);
    return out;
}

short_text format_count(uint64_t count) {
    if (count >= 1000) {
        short_text out = format_count(count / 1000);
        text_append(&out, ",%03" PRIu64, count % 1000);
        return out;
    }
    short_text out = {0};
    text_append(&out, "%" PRIu64, count);
    return out;
}

short_text format_shape(const optstate_tensor *tensor) {
    short_text out = {"["};
    for (int axis = 0; axis < optstate_tensor_ndim(tensor); axis++) {
        text_append(&out, "%s%" PRId64, axis ? ", " : "", optstate_tensor_shape(tensor)[axis]);
    }
    text_append(&out, "]");
    return out;
}

short_text format_value(const optstate_value *value, size_t limit) {
    short_text out = {0};
    optstate_value_format(value, out.text, sizeof out.text);
    if (strlen(out.text) > limit) {
        while (limit && (out.text[limit] & 0xc0) == 0x80) {
            limit--;
        }
        out.text[limit] = 0;
        text_append(&out, "...");
    }
    return out;
}

short_text format_layout(optstate_layout layout) {
    const struct {
        const char *name;
        int size;
        int shown_from;
    } parts[] = {{"dp", layout.dp, 1},
                 {"tp", layout.tp, 2},
                 {"pp", layout.pp, 2},
                 {"ep", layout.ep, 2},
                 {"ZeRO stage", layout.zero_stage, 0}};
    short_text out = {0};
    if (layout.dp < 1 && layout.ranks >= 1) {
        text_append(&out, "%d rank%s", layout.ranks, PLURAL(layout.ranks));
    }
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (parts[i].size >= parts[i].shown_from) {
            text_append(&out, "%s%s %d", *out.text ? ", " : "", parts[i].name, parts[i].size);
        }
    }
    return out;
}

#include "base/text.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

bool ost_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool ost_ends_with(const char *text, const char *suffix) {
    const size_t text_size = strlen(text);
    const size_t suffix_size = strlen(suffix);
    return text_size >= suffix_size && strcmp(text + text_size - suffix_size, suffix) == 0;
}

bool ost_glob_match(const char *glob, const char *text) {
    const char *after_star = NULL;
    const char *star_end = NULL;
    while (*text) {
        if (*glob == '*') {
            after_star = ++glob;
            star_end = text;
        } else if (*glob == '?' || *glob == *text) {
            glob++;
            text++;
        } else if (after_star) {
            glob = after_star;
            text = ++star_end;
        } else {
            return false;
        }
    }
    return glob[strspn(glob, "*")] == '\0';
}

bool ost_match_numbers(const char *pattern, const char *text, int *numbers) {
    for (; *pattern; pattern++) {
        if (*pattern != '#') {
            if (*text++ != *pattern) {
                return false;
            }
            continue;
        }
        const char *digits = text;
        int64_t number = 0;
        for (; *text >= '0' && *text <= '9' && number <= INT32_MAX; text++) {
            number = number * 10 + (*text - '0');
        }
        if (text == digits || number > INT32_MAX) {
            return false;
        }
        *numbers++ = (int)number;
    }
    return *text == '\0';
}

void ost_replace_controls(char *text) {
    for (size_t left = strlen(text); left > 0;) {
        uint32_t code_point = 0;
        const size_t length = ost_utf8_decode(text, left, &code_point);
        if (ost_is_control(code_point) && code_point != '\n') {
            memset(text, '?', length);
        }
        text += length ? length : 1;
        left -= length ? length : 1;
    }
}

/* The C locale is built into libc, so getting it neither allocates nor fails. */
static locale_t enter_c_locale(void) {
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static void leave_c_locale(locale_t previous) {
    freelocale(uselocale(previous));
}

void ost_format_double(ost_buffer *out, double real) {
    if (!isfinite(real)) {
        ost_buffer_text(out, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    const locale_t previous = enter_c_locale();
    char text[32];
    int decimals = -1;
    do {
        snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (decimals < 16 && strtod(text, NULL) != real);
    const int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) {
        ost_buffer_text(out, text);
    } else {
        ost_buffer_printf(out, "%.*f", decimals > exponent ? decimals - exponent : 1, real);
    }
    leave_c_locale(previous);
}

double ost_parse_double(const char *text, char **end) {
    const locale_t previous = enter_c_locale();
    const double real = strtod(text, end);
    leave_c_locale(previous);
    return real;
}

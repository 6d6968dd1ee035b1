/* Small jobs on strings. */
#ifndef OST_BASE_TEXT_H
#define OST_BASE_TEXT_H

#include "base/buffer.h"

bool ost_starts_with(const char *text, const char *prefix);
bool ost_ends_with(const char *text, const char *suffix);
/* '*' matches any run of characters, '/' included, and '?' one. Everything else stands for itself. */
bool ost_glob_match(const char *glob, const char *text);
/* Matches all of `text` against a pattern in which each '#' is a decimal number below 2^31, stored in `numbers`. */
bool ost_match_numbers(const char *pattern, const char *text, int *numbers);
/* Makes text safe for a terminal: control characters other than the line break become '?'. */
void ost_replace_controls(char *text);
/* The shortest decimal that reads back as `real`, as Python prints it, whatever the locale. */
void ost_format_double(ost_buffer *out, double real);
/* strtod, whatever the locale. */
double ost_parse_double(const char *text, char **end);

#endif

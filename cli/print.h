/* Printing. Whatever comes from a file goes through these, so that it cannot drive the terminal. */
#ifndef OPTSTATE_CLI_PRINT_H
#define OPTSTATE_CLI_PRINT_H

#include <stdio.h>

#include "optstate/state.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PLURAL(count) ((count) == 1 ? "" : "s")

/* To standard output, with control characters and bytes that are not UTF-8 escaped, then spaces up to `width`. */
void print_padded(const char *text, int width);
/* The columns that the text takes there. */
int text_width(const char *text);
/* A message that may span lines, after `label`. Further lines are indented. */
void print_message(FILE *to, const char *label, const char *text);
__attribute__((format(printf, 1, 2))) void print_error(const char *format, ...);
/* Prints the error, and returns the exit status for it. */
int print_failure(const optstate_error *error);
void print_warning(const char *text);
void print_warnings(const optstate_value *warnings);
/* A failure is kept for finish_output. */
void print_json(const optstate_value *value);
/* False, with a message, if some of the standard output could not be written. */
bool finish_output(void);

typedef struct short_text {
    char text[400];
} short_text;

short_text format_bytes(uint64_t bytes); /* "1.5 GiB" */
short_text format_count(uint64_t count); /* "1,500" */
short_text format_shape(const optstate_tensor *tensor);
short_text format_value(const optstate_value *value, size_t limit);
/* "dp 4, ZeRO stage 2"; empty where nothing is known. */
short_text format_layout(optstate_layout layout);
__attribute__((format(printf, 2, 3))) void text_append(short_text *to, const char *format, ...);

#endif

/* Showing text that came from a file. */
#ifndef OPTSTATE_TEXT_H
#define OPTSTATE_TEXT_H

#include "optstate/base.h"

typedef void (*optstate_write_fn)(void *context, const char *text, size_t size);

/* Writes the text as UTF-8 that is safe for a terminal. Control characters, bidirectional ones included, lone
 * surrogates and bytes that are not UTF-8 become \xNN or \uNNNN. Returns the number of characters; with a NULL `write`
 * it only counts them. */
OPTSTATE_API size_t optstate_text_escape(const char *text, size_t size, optstate_write_fn write, void *context);

#endif

/* Text files as people save them. */
#ifndef OST_CODECS_TEXT_FILE_H
#define OST_CODECS_TEXT_FILE_H

#include "base/arena.h"
#include "base/buffer.h"

/* UTF-8, UTF-16 or UTF-32, with or without a byte order mark, becomes UTF-8 with '\n' line ends. Bytes that are not
 * UTF-8 are taken as Latin-1. A zero character is OPTSTATE_BAD_ARGUMENT. `label` is what messages call the text. */
OST_FALLIBLE ost_text_decode(ost_arena *arena, const char *label, const void *data, size_t size, const char **text,
                             optstate_error *error);
/* The same for a file that the user named, of at most 16 MiB. */
OST_FALLIBLE ost_text_load(ost_arena *arena, const char *path, const char **text, optstate_error *error);
void ost_text_append_utf8(ost_buffer *out, uint32_t code_point);

#endif

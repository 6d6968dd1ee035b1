/* Text files as people save them: UTF-8, or the UTF-16 or UTF-32 that a byte order mark declares. */
#ifndef OST_CODECS_TEXT_FILE_H
#define OST_CODECS_TEXT_FILE_H

#include "base/arena.h"

/* Reads a text file of a checkpoint as UTF-8 without a mark, followed by a zero byte. Another encoding, a zero
 * character or more than `limit` bytes is OPTSTATE_CORRUPT. */
OST_FALLIBLE ost_text_read(ost_arena *arena, const char *path, uint64_t limit, const char **text, size_t *size,
                           optstate_error *error);

/* For what a user typed: line ends become '\n' too, and bad text is OPTSTATE_BAD_ARGUMENT. `label` is what messages
 * call it. */
OST_FALLIBLE ost_text_decode(ost_arena *arena, const char *label, const void *data, size_t size, const char **text,
                             optstate_error *error);
/* The same for a file, of at most 16 MiB. */
OST_FALLIBLE ost_text_load(ost_arena *arena, const char *path, const char **text, optstate_error *error);

#endif

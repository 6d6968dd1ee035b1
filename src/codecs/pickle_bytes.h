/* Bytes spelled as UTF-8 text with one character for each, which is how pickle's protocol 2 stores them. */
#ifndef OST_CODECS_PICKLE_BYTES_H
#define OST_CODECS_PICKLE_BYTES_H

#include "state/source.h"

void ost_pickle_bytes_encode(ost_buffer *text, const void *bytes, size_t size);
/* In place. False if the text has a character above 255, or is not UTF-8. */
OPTSTATE_MUST_USE bool ost_pickle_bytes_decode(char *text, size_t *size);
/* A source of the `size` bytes that a range of `text` spells, decoded as they are read. NULL when memory runs out. */
ost_source *ost_pickle_bytes_source(ost_arena *arena, const ost_source *text, uint64_t text_offset, uint64_t text_bytes,
                                    uint64_t size);

#endif

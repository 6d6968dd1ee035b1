/* Looking at a path before any format does, and saying why it could not be read. */
#ifndef OST_FORMATS_INPUT_H
#define OST_FORMATS_INPUT_H

#include "formats/format.h"

/* Points `input` at `path`: lists a folder, or reads the head of a file. Its parsed options stay. */
OST_FALLIBLE ost_input_look(ost_arena *arena, const char *path, ost_input *input, optstate_error *error);

/* Looks at `path`, or in it, for what a copy or a download left unfinished: a Git LFS pointer, a partial file, a web
 * page, a dead link. Returns a sentence with the way out, or NULL. Opening calls it after any reader fails, so readers
 * need not. */
const char *ost_input_diagnose(ost_arena *arena, const char *path);

#endif

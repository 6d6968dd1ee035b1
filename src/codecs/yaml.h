/* YAML into the value tree, typed as PyYAML types it (YAML 1.1), but 1e-5 is a number. Keys are strings, and one that
 * is given twice is an error. Aliases and merge keys work, up to a million values in all. Errors are
 * OPTSTATE_BAD_ARGUMENT, and give the file and the line. */
#ifndef OST_CODECS_YAML_H
#define OST_CODECS_YAML_H

#include "base/value.h"

/* `text` is as codecs/text_file.h gives it, and may be indented with tabs throughout. Aliases share their value. */
OST_FALLIBLE ost_yaml_parse(ost_arena *arena, const char *label, const char *text, ost_value **value,
                            optstate_error *error);

#endif

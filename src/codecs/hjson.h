/* Hjson, the syntax in which DeepSpeed reads its config: JSON with comments, bare keys and strings, optional commas and
 * optional outer braces. As in DeepSpeed, a key given twice is an error, and a whole number is an integer however it is
 * spelled (5e8, 1.0). Errors are OPTSTATE_BAD_ARGUMENT, and give the file and the line. */
#ifndef OST_CODECS_HJSON_H
#define OST_CODECS_HJSON_H

#include "base/value.h"

/* `text` is UTF-8 with '\n' line ends, as codecs/text_file.h gives it. `label` is what messages call it. */
OST_FALLIBLE ost_hjson_parse(ost_arena *arena, const char *label, const char *text, ost_value **value,
                             optstate_error *error);

#endif

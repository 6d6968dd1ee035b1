/* Regular expressions from a file, matched as Python's re.match does: at the start of a name. */
#ifndef OST_CODECS_REGEX_H
#define OST_CODECS_REGEX_H

#include "base/value.h"

/* Start from {origin}. One thread at a time. */
typedef struct ost_regexes {
    const char *origin; /* for messages */
    ost_value *exact;   /* from a name to its meaning, for patterns that match only that name, as AutoTP's all do */
    struct ost_compiled_regexes *others;
} ost_regexes;

/* A pattern that is no string is ignored. One that PCRE2 cannot compile is OPTSTATE_UNSUPPORTED. */
OST_FALLIBLE ost_regexes_add(ost_arena *arena, ost_regexes *patterns, ost_value *pattern, ost_value *meaning,
                             optstate_error *error);
/* `meaning` is NULL if no pattern matches. A match that takes too long is OPTSTATE_UNSUPPORTED. */
OST_FALLIBLE ost_regexes_find(const ost_regexes *patterns, const char *name, const ost_value **meaning,
                              optstate_error *error);

#endif

/* The regular expressions of universal_checkpoint_info, matched as Python's re.match does: at the start of a name. */
#ifndef OST_DEEPSPEED_PATTERN_H
#define OST_DEEPSPEED_PATTERN_H

#include "base/value.h"

/* Start from {0}. One thread at a time. */
typedef struct ost_dsr_patterns {
    ost_value *exact; /* from a name to its meaning, for patterns that match only that name, as AutoTP's all do */
    struct ost_dsr_regexes *others;
} ost_dsr_patterns;

/* A pattern that is no string is ignored. One that PCRE2 cannot compile is OPTSTATE_UNSUPPORTED. */
OST_FALLIBLE ost_dsr_patterns_add(ost_arena *arena, ost_dsr_patterns *patterns, ost_value *pattern, ost_value *meaning,
                                  optstate_error *error);
/* `meaning` is NULL if no pattern matches. A match that takes too long is OPTSTATE_UNSUPPORTED. */
OST_FALLIBLE ost_dsr_patterns_find(const ost_dsr_patterns *patterns, const char *name, const ost_value **meaning,
                                   optstate_error *error);

#endif

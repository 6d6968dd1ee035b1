/* The regular expressions of universal_checkpoint_info, matched as Python's re.match does: at the start of a name.
 *
 * Literals, `.`, classes, \d \w \s, `* + ?`, groups, `|`, `^` and `$` are understood. There is no backtracking, and the
 * work has a limit. */
#ifndef OST_DEEPSPEED_PATTERN_H
#define OST_DEEPSPEED_PATTERN_H

#include "base/value.h"

/* Start from {0}. */
typedef struct ost_dsr_patterns {
    ost_value *exact;  /* from a name to its meaning, for patterns that match only that name, as AutoTP's all do */
    ost_value *others; /* from a pattern to its meaning */
} ost_dsr_patterns;

/* OPTSTATE_UNSUPPORTED for a pattern that uses more than the above. */
OST_FALLIBLE ost_dsr_pattern_matches(const char *pattern, const char *name, bool *matches, optstate_error *error);

/* A pattern that is no string is ignored. */
OST_FALLIBLE ost_dsr_patterns_add(ost_arena *arena, ost_dsr_patterns *patterns, ost_value *pattern, ost_value *meaning,
                                  optstate_error *error);
/* `meaning` is NULL if no pattern matches. */
OST_FALLIBLE ost_dsr_patterns_find(const ost_dsr_patterns *patterns, const char *name, const ost_value **meaning,
                                   optstate_error *error);

#endif

/* Reading typed settings from the mappings of a config, and saying what is wrong with them. */
#ifndef OST_CONFIG_SECTION_H
#define OST_CONFIG_SECTION_H

#include "base/value.h"

#define OST_ZERO "zero_optimization"
/* A whole number or a switch that the config leaves to "auto". */
#define OST_AUTO (-1)

typedef struct ost_config_reader {
    ost_arena *arena;
    const char *label;
    bool is_arctic;
    bool is_saved; /* it comes from a checkpoint: nothing is refused or warned of */
    ost_value *warnings;
    ost_value *not_honoured;
    optstate_error *error;
} ost_config_reader;

typedef struct ost_section {
    ost_config_reader *reader;
    const ost_value *map; /* NULL where the config lacks it */
    const char *path;     /* "" or such as "optimizer.params." */
} ost_section;

/* The readers below leave their result as it was where the key is absent or null. */
OST_FALLIBLE ost_section_child(const ost_section *section, const char *key, ost_section *child);
OST_FALLIBLE ost_section_text(const ost_section *section, const char *key, const char **text);
OST_FALLIBLE ost_section_flag(const ost_section *section, const char *key, bool *flag);
/* A flag that DeepSpeed converts, as it does "true", "no" or "1". Gives 0, 1 or OST_AUTO. */
OST_FALLIBLE ost_section_switch(const ost_section *section, const char *key, int *setting);
/* A float in [0, most], or the string "auto". */
OST_FALLIBLE ost_section_number(const ost_section *section, const char *key, double most, ost_value **number);
/* Two floats in [0, 1), or the string "auto". */
OST_FALLIBLE ost_section_betas(const ost_section *section, const char *key, ost_value **betas);
double ost_section_number_or_nan(const ost_section *section, const char *key);
/* NULL where the key is absent or null. */
ost_value *ost_section_get(const ost_section *section, const char *key);
bool ost_config_is_auto(const ost_value *value);

/* Warns of each key that is near one of `used` but is none, and lists every such key as not honoured. */
OST_FALLIBLE ost_section_review(const ost_section *section, const char *const *used);
/* The word that `typed` is a likely typo of, or NULL. */
const char *ost_config_nearest(const char *typed, const char *const *words);
/* The same for a key, which may also be what another tool calls one of `used`. */
const char *ost_config_meant_key(const char *key, const char *const *used);

OST_PRINTF(2) OST_FALLIBLE ost_config_warn(ost_config_reader *reader, const char *format, ...);
/* Sets the error: the key's value is not what was `expected`. */
void ost_section_explain(const ost_section *section, const char *key, const char *expected);
#define OST_SECTION_REFUSE(section, key, expected) \
    ((section)->reader->is_saved ? OPTSTATE_OK : (ost_section_explain(section, key, expected), OPTSTATE_BAD_ARGUMENT))
#define OST_CONFIG_FAIL(reader, format, ...) \
    OST_FAIL((reader)->error, OPTSTATE_BAD_ARGUMENT, "%s: " format, (reader)->label, __VA_ARGS__)

#endif

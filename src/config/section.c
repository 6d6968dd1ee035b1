#include "config/section.h"

#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/checked.h"
#include "base/text.h"
#include "base/words.h"

#define MAX_WORD_BYTES 63
#define MAX_WARNINGS 1000

ost_value *ost_section_get(const ost_section *section, const char *key) {
    ost_value *value = ost_map_get(section->map, key);
    return ost_value_is(value, OPTSTATE_NONE) ? NULL : value;
}

bool ost_config_is_auto(const ost_value *value) {
    return ost_value_is(value, OPTSTATE_STRING) && strcasecmp(value->text, "auto") == 0;
}

void ost_section_explain(const ost_section *section, const char *key, const char *expected) {
    const ost_value *value = ost_map_get(section->map, key);
    const char *text = ost_value_as_string(value);
    char found[100];
    optstate_value_format(value, found, sizeof found);
    ost_error_set(section->reader->error, OPTSTATE_BAD_ARGUMENT, "%s: %s%s must be %s, not %s%s",
                  section->reader->label, section->path, key, expected, found,
                  text && strpbrk(text, ",#/}") ? " (a value without quotes can take the rest of its line)" : "");
}

optstate_status ost_config_warn(ost_config_reader *reader, const char *format, ...) {
    if (reader->is_saved) {
        return OPTSTATE_OK;
    }
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    ost_replace_controls(text);
    if (reader->warnings->count == MAX_WARNINGS) {
        return OST_CONFIG_FAIL(reader, "over %d settings are wrong, such as this: %s", MAX_WARNINGS, text);
    }
    OST_NEED(ost_list_append(reader->arena, reader->warnings, ost_value_string(reader->arena, text)), reader->error);
    return OPTSTATE_OK;
}

optstate_status ost_section_child(const ost_section *section, const char *key, ost_section *child) {
    ost_config_reader *reader = section->reader;
    const ost_value *value = ost_section_get(section, key);
    *child = (ost_section){reader, ost_value_is(value, OPTSTATE_MAP) ? value : NULL,
                           ost_arena_printf(reader->arena, "%.100s%.100s.", section->path, key)};
    OST_NEED(child->path, reader->error);
    return value && !child->map ? OST_SECTION_REFUSE(section, key, "a mapping of settings") : OPTSTATE_OK;
}

optstate_status ost_section_text(const ost_section *section, const char *key, const char **text) {
    const ost_value *value = ost_section_get(section, key);
    if (value && value->kind != OPTSTATE_STRING) {
        return OST_SECTION_REFUSE(section, key, "a string");
    }
    *text = value ? value->text : *text;
    return OPTSTATE_OK;
}

optstate_status ost_section_flag(const ost_section *section, const char *key, bool *flag) {
    const ost_value *value = ost_section_get(section, key);
    const int64_t number = value ? ost_value_int_or(value, -1) : *flag;
    if (number != 0 && number != 1) {
        return OST_SECTION_REFUSE(section, key, "true or false, without quotes");
    }
    *flag = number;
    return OPTSTATE_OK;
}

optstate_status ost_section_switch(const ost_section *section, const char *key, int *setting) {
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1", "f", "t", "n", "y"};
    const ost_value *value = ost_section_get(section, key);
    if (!value || ost_config_is_auto(value)) {
        *setting = value ? OST_AUTO : *setting;
        return OPTSTATE_OK;
    }
    double number = ost_value_is(value, OPTSTATE_BOOLEAN) ? (double)value->integer : ost_value_number_or(value, NAN);
    for (size_t i = 0; value->kind == OPTSTATE_STRING && i < OST_COUNT_OF(words); i++) {
        number = strcasecmp(value->text, words[i]) == 0 ? (double)(i % 2) : number;
    }
    if (number != 0 && number != 1) {
        return OST_SECTION_REFUSE(section, key, "true or false");
    }
    *setting = number == 1;
    return OPTSTATE_OK;
}

/* ArcticTraining also takes 1_000, 50%, 2^20, 3k and 4mi. NaN if the text is no number. */
static double number_in_text(const char *text, bool is_arctic) {
    static const struct {
        const char *suffix;
        double factor;
    } units[] = {{"k", 1e3},     {"m", 1e6},     {"b", 1e9},     {"t", 1e12},
                 {"ki", 0x1p10}, {"mi", 0x1p20}, {"gi", 0x1p30}, {"ti", 0x1p40}};
    char plain[MAX_WORD_BYTES + 1] = {0};
    size_t size = 0;
    for (; *text && size < MAX_WORD_BYTES; text++) {
        if (*text != '_') {
            plain[size++] = *text;
        }
    }
    while (size > 0 && plain[size - 1] == ' ') {
        plain[--size] = '\0';
    }
    char *end = NULL;
    double number = ost_parse_double(plain, &end);
    if (*text || end == plain) {
        return NAN;
    }
    if (is_arctic && *end == '^' && end[1]) {
        number = pow(number, ost_parse_double(end + 1, &end));
    }
    for (size_t i = 0; is_arctic && i < OST_COUNT_OF(units); i++) {
        if (strcasecmp(end, units[i].suffix) == 0) {
            return number * units[i].factor;
        }
    }
    return is_arctic && strcmp(end, "%") == 0 ? number / 100 : *end ? NAN : number;
}

static double number_in(const ost_section *section, const ost_value *value) {
    if (value->kind == OPTSTATE_STRING) {
        return number_in_text(value->text, section->reader->is_arctic);
    }
    return value->kind == OPTSTATE_BOOLEAN ? NAN : ost_value_number_or(value, NAN);
}

double ost_section_number_or_nan(const ost_section *section, const char *key) {
    const ost_value *value = ost_section_get(section, key);
    return value ? number_in(section, value) : NAN;
}

optstate_status ost_section_number(const ost_section *section, const char *key, double most, ost_value **number) {
    ost_arena *arena = section->reader->arena;
    const ost_value *value = ost_section_get(section, key);
    if (!value) {
        return OPTSTATE_OK;
    }
    const double real = number_in(section, value);
    if (!ost_config_is_auto(value) && !(isfinite(real) && real >= 0 && real <= most)) {
        char expected[64];
        snprintf(expected, sizeof expected, "a number from 0 to %.0f", isfinite(most) ? most : 0);
        return OST_SECTION_REFUSE(section, key, isfinite(most) ? expected : "a number that is zero or more");
    }
    *number = ost_config_is_auto(value) ? ost_value_string(arena, "auto") : ost_value_float(arena, real);
    OST_NEED(*number, section->reader->error);
    return OPTSTATE_OK;
}

optstate_status ost_section_betas(const ost_section *section, const char *key, ost_value **betas) {
    static const char expected[] = "two numbers from 0 to below 1, such as [0.9, 0.999]";
    ost_config_reader *reader = section->reader;
    const ost_value *value = ost_section_get(section, key);
    if (!value) {
        return OPTSTATE_OK;
    }
    if (ost_config_is_auto(value) || ost_config_is_auto(ost_value_item(value, 0)) ||
        ost_config_is_auto(ost_value_item(value, 1))) {
        OST_NEED(*betas = ost_value_string(reader->arena, "auto"), reader->error);
        return OPTSTATE_OK;
    }
    if (value->kind != OPTSTATE_LIST || value->count != 2) {
        return OST_SECTION_REFUSE(section, key, expected);
    }
    *betas = ost_value_new(reader->arena, OPTSTATE_LIST);
    for (size_t i = 0; i < 2; i++) {
        const double beta = number_in(section, value->items[i]);
        if (!(beta >= 0 && beta < 1)) {
            return OST_SECTION_REFUSE(section, key, expected);
        }
        OST_NEED(ost_list_append(reader->arena, *betas, ost_value_float(reader->arena, beta)), reader->error);
    }
    return OPTSTATE_OK;
}

static bool same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* Whether at most `edits` insertions, deletions, changes and swaps of neighbours turn `a` into `b`. */
static bool is_within(const char *a, const char *b, int edits) {
    while (*a && same_letter(*a, *b)) {
        a++;
        b++;
    }
    if ((!*a && !*b) || edits == 0) {
        return !*a && !*b;
    }
    const bool swapped = *a && *b && same_letter(a[0], b[1]) && same_letter(a[1], b[0]);
    return (*a && is_within(a + 1, b, edits - 1)) || (*b && is_within(a, b + 1, edits - 1)) ||
           (*a && *b && is_within(a + 1, b + 1, edits - 1)) || (swapped && is_within(a + 2, b + 2, edits - 1));
}

const char *ost_config_nearest(const char *typed, const char *const *words) {
    for (int edits = 0; edits <= 2; edits++) {
        for (const char *const *word = words; *word; word++) {
            const int allowed = strlen(*word) >= 8 ? 2 : 1;
            if (edits <= allowed && is_within(typed, *word, edits)) {
                return *word;
            }
        }
    }
    return NULL;
}

const char *ost_config_meant_key(const char *key, const char *const *used) {
    static const char *const pairs[][2] = {
        {"learning_rate", "lr"},
        {"epsilon", "eps"},
        {"wd", "weight_decay"},
        {"name", "type"},
        {"parameters", "params"},
        {"optim", "optimizer"},
        {"zero", "zero_optimization"},
        {"zero_stage", "stage"},
        {"offload", "offload_optimizer"},
        {"optimizer_offload", "offload_optimizer"},
        {"max_grad_norm", "gradient_clipping"},
        {"gradient_clip", "gradient_clipping"},
        {"grad_clip", "gradient_clipping"},
    };
    for (size_t i = 0; i < OST_COUNT_OF(pairs); i++) {
        if (strcmp(key, pairs[i][0]) == 0 && ost_is_among(pairs[i][1], used)) {
            return pairs[i][1];
        }
    }
    return ost_config_nearest(key, used);
}

optstate_status ost_section_review(const ost_section *section, const char *const *used) {
    ost_config_reader *reader = section->reader;
    for (size_t i = 0; i < ost_value_count(section->map); i++) {
        const char *key = section->map->keys[i]->text;
        if (ost_is_among(key, used)) {
            continue;
        }
        const char *full = ost_arena_printf(reader->arena, "%s%s", section->path, key);
        OST_NEED(full && ost_list_append(reader->arena, reader->not_honoured, ost_value_string(reader->arena, full)),
                 reader->error);
        const char *meant = ost_config_meant_key(key, used);
        OST_TRY(meant ? ost_config_warn(reader, "%.200s is ignored; did you mean %s%s?", full, section->path, meant)
                      : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

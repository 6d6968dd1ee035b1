#include <float.h>
#include <math.h>

#include "base/utf8.h"
#include "codecs/json.h"

typedef struct writer {
    ost_buffer *out;
    int indent;
    bool is_strict;
} writer;

void ost_json_write_string(ost_buffer *out, const char *text, size_t size) {
    size_t written = 0;
    ost_buffer_text(out, "\"");
    for (size_t at = 0; at < size;) {
        uint32_t point = (uint8_t)text[at];
        const size_t length = point < 0x80 ? 1 : ost_utf8_decode(text + at, size - at, &point);
        const bool is_character = length && !ost_is_surrogate(point);
        if (is_character && !ost_is_control(point) && point != '"' && point != '\\') {
            at += length;
            continue;
        }
        ost_buffer_append(out, text + written, at - written);
        if (point == '"' || point == '\\' || point == '\n') {
            const char pair[] = {'\\', point == '\n' ? 'n' : (char)point};
            ost_buffer_append(out, pair, sizeof pair);
        } else if (is_character) {
            ost_buffer_printf(out, "\\u%04x", (unsigned)point);
        } else {
            ost_buffer_printf(out, length ? "\\\\u%04x" : "\\\\x%02x", (unsigned)point);
        }
        at += OST_MAX(length, 1);
        written = at;
    }
    ost_buffer_append(out, text + written, size - written);
    ost_buffer_text(out, "\"");
}

static const char *name_of_not_finite(double real) {
    return isnan(real) ? "NaN" : real < 0 ? "-Infinity" : "Infinity";
}

static void write_as_string(ost_buffer *out, const ost_value *value) {
    if (value->kind == OPTSTATE_STRING) {
        ost_json_write_string(out, value->text, value->size);
        return;
    }
    if (value->kind == OPTSTATE_FLOAT && !isfinite(value->real)) {
        ost_buffer_printf(out, "\"%s\"", name_of_not_finite(value->real));
        return;
    }
    ost_buffer printed = {0};
    ost_value_format(&printed, value, SIZE_MAX / 2);
    ost_json_write_string(out, ost_buffer_string(&printed), printed.size);
    out->failed |= printed.failed;
    ost_buffer_release(&printed);
}

/* Strict parsers refuse a number beyond the range of a double. */
static bool is_number(const writer *to, const ost_value *value) {
    if (value->kind == OPTSTATE_FLOAT) {
        return isfinite(value->real) || !to->is_strict;
    }
    return value->kind == OPTSTATE_BIG_INT && value->size > 0 && value->size <= DBL_MAX_EXP / 8;
}

static void write_number(ost_buffer *out, const ost_value *value) {
    if (value->kind == OPTSTATE_FLOAT && !isfinite(value->real)) {
        ost_buffer_text(out, name_of_not_finite(value->real));
    } else {
        ost_value_format(out, value, SIZE_MAX / 2);
    }
}

static bool is_text(const ost_value *key) {
    return key->kind == OPTSTATE_STRING && ost_is_utf8(key->text, key->size);
}

static bool take_spelling(ost_arena *arena, ost_value *taken, const ost_buffer *spelling, bool *is_new) {
    ost_value *key = spelling->failed ? NULL : ost_value_bytes(arena, OPTSTATE_STRING, spelling->data, spelling->size);
    *is_new = key && !ost_map_find(taken, key);
    return ost_map_put(arena, taken, key, key);
}

/* Keys such as 1 and "1" would be written alike. Those that are text keep their spelling, and another that is taken
 * gets its position too. Returns the quoted keys, or NULL when memory runs out. */
static ost_value **spell_keys(ost_arena *arena, const ost_value *map) {
    ost_value **spelled = OST_NEW(arena, ost_value *, map->count);
    ost_value *taken = ost_value_new(arena, OPTSTATE_MAP);
    ost_buffer spelling = {0};
    bool has_memory = spelled && taken;
    for (int of_text = 1; of_text >= 0; of_text--) {
        for (size_t i = 0; has_memory && i < map->count; i++) {
            if (is_text(map->keys[i]) != of_text) {
                continue;
            }
            bool is_new = false;
            ost_buffer_truncate(&spelling, 0);
            write_as_string(&spelling, map->keys[i]);
            while ((has_memory = take_spelling(arena, taken, &spelling, &is_new)) && !is_new) {
                ost_buffer_truncate(&spelling, spelling.size - 1);
                ost_buffer_printf(&spelling, " #%zu\"", i);
            }
            spelled[i] = has_memory ? taken->keys[taken->count - 1] : NULL;
        }
    }
    ost_buffer_release(&spelling);
    return has_memory ? spelled : NULL;
}

static bool has_only_text_keys(const ost_value *map) {
    for (size_t i = 0; i < map->count; i++) {
        if (!is_text(map->keys[i])) {
            return false;
        }
    }
    return true;
}

static void break_line(ost_buffer *out, int indent, int depth) {
    if (indent > 0) {
        ost_buffer_text(out, "\n");
        ost_buffer_fill(out, ' ', (size_t)indent * depth);
    }
}

static void write_value(const writer *to, const ost_value *value, int depth);

static void write_container(const writer *to, const ost_value *value, int depth) {
    ost_buffer *out = to->out;
    const bool keyed = ost_value_has_keys(value);
    ost_arena scratch = {0};
    ost_value **spelled = NULL;
    if (keyed && to->is_strict && !has_only_text_keys(value)) {
        spelled = spell_keys(&scratch, value);
        out->failed |= !spelled;
    }
    ost_buffer_text(out, keyed ? "{" : "[");
    for (size_t i = 0; i < value->count; i++) {
        ost_buffer_text(out, i ? "," : "");
        break_line(out, to->indent, depth + 1);
        if (spelled) {
            ost_buffer_append(out, spelled[i]->text, spelled[i]->size);
        } else if (keyed) {
            write_as_string(out, value->keys[i]);
        }
        ost_buffer_text(out, !keyed ? "" : to->indent > 0 ? ": " : ":");
        write_value(to, value->items[i], depth + 1);
    }
    break_line(out, value->count ? to->indent : 0, depth);
    ost_buffer_text(out, keyed ? "}" : "]");
    ost_arena_release(&scratch);
}

static void write_value(const writer *to, const ost_value *value, int depth) {
    if (!value || value->kind == OPTSTATE_NONE) {
        ost_buffer_text(to->out, "null");
    } else if (value->kind == OPTSTATE_BOOLEAN) {
        ost_buffer_text(to->out, value->integer ? "true" : "false");
    } else if (value->kind == OPTSTATE_INT || is_number(to, value)) {
        write_number(to->out, value);
    } else if (ost_value_is_container(value)) {
        write_container(to, value, depth);
    } else {
        write_as_string(to->out, value);
    }
}

void ost_json_write(ost_buffer *out, const ost_value *value, int indent) {
    write_value(&(writer){out, indent, .is_strict = false}, value, 0);
}

void ost_json_write_strict(ost_buffer *out, const ost_value *value) {
    write_value(&(writer){out, 0, .is_strict = true}, value, 0);
}

#include "codecs/yaml.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "base/checked.h"
#include "base/text.h"

#define MAX_EXPANDED_VALUES 1000000
#define MAX_NUMBER_BYTES 64

/* With what it would take to spell out all aliases in it. */
typedef struct node {
    ost_value *value;
    size_t size;
    int height;
} node;

typedef struct reader {
    ost_arena *arena;
    const char *label;
    yaml_parser_t parser;
    yaml_event_t event;
    ost_value *anchor_numbers; /* by name */
    node *anchors;
    size_t anchor_count;
    size_t anchor_capacity;
    optstate_error *error;
} reader;

#define FAIL_AT(r, mark, format, ...) \
    OST_FAIL((r)->error, OPTSTATE_BAD_ARGUMENT, "%s, line %zu: " format, (r)->label, (mark).line + 1, ##__VA_ARGS__)

static optstate_status advance(reader *r) {
    yaml_event_delete(&r->event);
    if (yaml_parser_parse(&r->parser, &r->event)) {
        return OPTSTATE_OK;
    }
    OST_NEED(r->parser.error != YAML_MEMORY_ERROR, r->error);
    if (r->parser.error == YAML_READER_ERROR) {
        return OST_FAIL(r->error, OPTSTATE_BAD_ARGUMENT, "%s is not YAML: %s", r->label, r->parser.problem);
    }
    return FAIL_AT(r, r->parser.problem_mark, "not valid YAML: %s %s", r->parser.problem,
                   r->parser.context ? r->parser.context : "");
}

static bool is_word_in(const char *text, const char *words) {
    const size_t size = strlen(text);
    for (const char *at = words; *at; at += strcspn(at, " ") + 1) {
        if (strncmp(at, text, size) == 0 && strcspn(at, " ") == size) {
            return true;
        }
    }
    return false;
}

/* False if the text is no number. */
static bool parse_number(const char *text, ost_value *number) {
    char digits[MAX_NUMBER_BYTES];
    size_t size = 0;
    const char *body = text + (*text == '-' || *text == '+');
    if (strlen(text) >= sizeof digits || !*body || !strchr("0123456789.", *body)) {
        return false;
    }
    if (is_word_in(body, ".inf .Inf .INF .nan .NaN .NAN ")) {
        const double special = body[1] == 'n' || body[1] == 'N' ? NAN : INFINITY;
        *number = (ost_value){OPTSTATE_FLOAT, .real = *text == '-' ? -special : special};
        return true;
    }
    for (; *text; text++) {
        digits[size] = *text;
        size += *text != '_';
    }
    digits[size] = 0;
    char *end = NULL;
    errno = 0;
    *number = (ost_value){OPTSTATE_INT, .integer = strtoll(digits, &end, 0)};
    if (!*end && errno == 0) {
        return true;
    }
    *number = (ost_value){OPTSTATE_FLOAT, .real = ost_parse_double(digits, &end)};
    return !*end && strspn(digits, "0123456789.eE+-") == size;
}

static ost_value *scalar_value(ost_arena *arena, const yaml_event_t *event, bool is_key) {
    const char *text = (const char *)event->data.scalar.value;
    const char *tag = (const char *)event->data.scalar.tag;
    const bool is_typed = tag ? strcmp(tag, YAML_STR_TAG) != 0 : event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    ost_value number;
    if (is_typed && !is_key) {
        if (!*text || is_word_in(text, "~ null Null NULL ")) {
            return ost_value_new(arena, OPTSTATE_NONE);
        }
        const bool is_true = is_word_in(text, "true True TRUE yes Yes YES on On ON ");
        if (is_true || is_word_in(text, "false False FALSE no No NO off Off OFF ")) {
            return ost_value_bool(arena, is_true);
        }
        if (parse_number(text, &number)) {
            return ost_value_copy(arena, &number);
        }
    }
    return ost_value_bytes(arena, OPTSTATE_STRING, text, event->data.scalar.length);
}

/* The map's own keys win over merged ones, and earlier merged ones over later. */
static optstate_status merge_into(reader *r, ost_value *map, const ost_value *from, yaml_mark_t mark) {
    if (from->kind != OPTSTATE_MAP && from->kind != OPTSTATE_LIST) {
        return FAIL_AT(r, mark, "<< takes a mapping, or a list of them");
    }
    for (size_t i = 0; i < from->count; i++) {
        if (from->kind == OPTSTATE_LIST) {
            OST_TRY(merge_into(r, map, from->items[i], mark));
        } else if (!ost_map_find(map, from->keys[i])) {
            OST_NEED(ost_map_put(r->arena, map, from->keys[i], from->items[i]), r->error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status read_node(reader *r, int depth, bool is_key, node *out);

static optstate_status read_child(reader *r, int depth, bool is_key, node *parent, ost_value **value) {
    const yaml_mark_t mark = r->event.start_mark;
    node child = {0};
    OST_TRY(read_node(r, depth + 1, is_key, &child));
    parent->size += child.size;
    parent->height = OST_MAX(parent->height, child.height + 1);
    if (parent->size > MAX_EXPANDED_VALUES || depth + parent->height > OST_MAX_DEPTH) {
        return FAIL_AT(r, mark, "with its aliases, this has over %d values or %d levels", MAX_EXPANDED_VALUES,
                       OST_MAX_DEPTH);
    }
    *value = child.value;
    return OPTSTATE_OK;
}

static optstate_status read_sequence(reader *r, int depth, node *out) {
    OST_NEED(out->value = ost_value_new(r->arena, OPTSTATE_LIST), r->error);
    OST_TRY(advance(r));
    while (r->event.type != YAML_SEQUENCE_END_EVENT) {
        ost_value *item = NULL;
        OST_TRY(read_child(r, depth, false, out, &item));
        OST_NEED(ost_list_append(r->arena, out->value, item), r->error);
    }
    return OPTSTATE_OK;
}

static optstate_status read_mapping(reader *r, int depth, node *out) {
    const yaml_mark_t start = r->event.start_mark;
    ost_value *merged = ost_value_new(r->arena, OPTSTATE_LIST);
    OST_NEED(merged && (out->value = ost_value_new(r->arena, OPTSTATE_MAP)), r->error);
    OST_TRY(advance(r));
    while (r->event.type != YAML_MAPPING_END_EVENT) {
        const yaml_mark_t mark = r->event.start_mark;
        ost_value *key = NULL;
        ost_value *item = NULL;
        OST_TRY(read_child(r, depth, true, out, &key));
        if (key->kind != OPTSTATE_STRING) {
            return FAIL_AT(r, mark, "a key must be a string; put it in quotes");
        }
        if (ost_map_find(out->value, key)) {
            return FAIL_AT(r, mark, "duplicate key \"%.60s\"; remove one of the two", key->text);
        }
        OST_TRY(read_child(r, depth, false, out, &item));
        OST_NEED(ost_value_is_string(key, "<<") ? ost_list_append(r->arena, merged, item)
                                                : ost_map_put(r->arena, out->value, key, item),
                 r->error);
    }
    return merge_into(r, out->value, merged, start);
}

static const char *anchor_of(const yaml_event_t *event) {
    switch (event->type) {
    case YAML_SCALAR_EVENT:
        return (const char *)event->data.scalar.anchor;
    case YAML_SEQUENCE_START_EVENT:
        return (const char *)event->data.sequence_start.anchor;
    case YAML_MAPPING_START_EVENT:
        return (const char *)event->data.mapping_start.anchor;
    default:
        return NULL;
    }
}

/* An anchor is known only once its node is complete, so there are no cycles. */
static optstate_status read_alias(reader *r, node *out) {
    const char *name = (const char *)r->event.data.alias.anchor;
    const ost_value *number = ost_map_get(r->anchor_numbers, name);
    if (!number) {
        return FAIL_AT(r, r->event.start_mark, "the alias *%.60s has no complete anchor before it", name);
    }
    *out = r->anchors[number->integer];
    return OPTSTATE_OK;
}

/* Starts at the node's first event, and ends at the one after its last. */
static optstate_status read_node(reader *r, int depth, bool is_key, node *out) {
    if (depth >= OST_MAX_DEPTH) {
        return FAIL_AT(r, r->event.start_mark, "nested deeper than %d levels", OST_MAX_DEPTH);
    }
    const char *anchor = anchor_of(&r->event);
    OST_NEED(!anchor || (anchor = ost_arena_strdup(r->arena, anchor)), r->error);
    *out = (node){.size = 1};
    if (r->event.type == YAML_SCALAR_EVENT) {
        OST_NEED(out->value = scalar_value(r->arena, &r->event, is_key), r->error);
    } else if (r->event.type == YAML_ALIAS_EVENT) {
        OST_TRY(read_alias(r, out));
    } else if (r->event.type == YAML_SEQUENCE_START_EVENT) {
        OST_TRY(read_sequence(r, depth, out));
    } else if (r->event.type == YAML_MAPPING_START_EVENT) {
        OST_TRY(read_mapping(r, depth, out));
    } else {
        return FAIL_AT(r, r->event.start_mark, "a value is missing");
    }
    if (anchor) {
        OST_NEED(
            OST_GROW(r->arena, r->anchors, r->anchor_capacity, r->anchor_count + 1) &&
                ost_map_set(r->arena, r->anchor_numbers, anchor, ost_value_int(r->arena, (int64_t)r->anchor_count)),
            r->error);
        r->anchors[r->anchor_count++] = *out;
    }
    return advance(r);
}

static optstate_status read_stream(reader *r, ost_value **value) {
    *value = NULL;
    OST_TRY(advance(r));
    OST_TRY(advance(r));
    while (r->event.type == YAML_DOCUMENT_START_EVENT) {
        const yaml_mark_t mark = r->event.start_mark;
        node root = {0};
        OST_TRY(advance(r));
        OST_TRY(read_node(r, 0, false, &root));
        if (*value && root.value->kind != OPTSTATE_NONE) {
            return FAIL_AT(r, mark, "a second document starts here; keep one in a file");
        }
        *value = root.value->kind == OPTSTATE_NONE ? *value : root.value;
        OST_TRY(advance(r));
    }
    return *value ? OPTSTATE_OK : OST_FAIL(r->error, OPTSTATE_BAD_ARGUMENT, "%s is empty", r->label);
}

/* YAML forbids tabs in indentation, since their width is unknown. That does not matter where every level is a tab,
 * and two columns also line a list item's keys up after its "- ". Where some lines start with spaces it does. */
static optstate_status expand_tabs(const char *label, const char *text, ost_buffer *out, optstate_error *error) {
    size_t first_line[2] = {0}; /* that is indented with spaces, and with tabs */
    for (size_t line = 1; *text; line++) {
        const size_t tabs = strspn(text, "\t");
        const size_t length = strcspn(text, "\n");
        const bool has_content = !strchr("#\n", text[strspn(text, " \t")]);
        if (has_content && (tabs || *text == ' ') && !first_line[tabs != 0]) {
            first_line[tabs != 0] = line;
        }
        ost_buffer_fill(out, ' ', 2 * tabs);
        ost_buffer_append(out, text + tabs, length - tabs + (text[length] != 0));
        text += length + (text[length] != 0);
    }
    if (first_line[0] && first_line[1]) {
        return OST_FAIL(
            error, OPTSTATE_BAD_ARGUMENT,
            "%s, line %zu: this line is indented with tabs and line %zu with spaces, so their levels cannot "
            "be compared; indent with spaces",
            label, first_line[1], first_line[0]);
    }
    return ost_buffer_check(out, error);
}

static optstate_status parse_text(ost_arena *arena, const char *label, const char *text, ost_value **value,
                                  optstate_error *error) {
    reader r = {.arena = arena, .label = label, .anchor_numbers = ost_value_new(arena, OPTSTATE_MAP), .error = error};
    OST_NEED(r.anchor_numbers && yaml_parser_initialize(&r.parser), error);
    yaml_parser_set_input_string(&r.parser, (const unsigned char *)text, strlen(text));
    const optstate_status status = read_stream(&r, value);
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    return status;
}

/* Text pasted from a web page has no-break spaces, which YAML would take for part of a key, not for indentation. */
static const char *with_plain_spaces(ost_arena *arena, const char *text) {
    char *copy = ost_arena_strdup(arena, text);
    for (char *to = copy; to; to++, text++) {
        const bool is_space = ost_starts_with(text, "\xc2\xa0");
        text += is_space;
        *to = is_space ? ' ' : *text;
        if (!*to) {
            break;
        }
    }
    return copy;
}

optstate_status ost_yaml_parse(ost_arena *arena, const char *label, const char *text, ost_value **value,
                               optstate_error *error) {
    OST_NEED(text = with_plain_spaces(arena, text), error);
    optstate_status status = parse_text(arena, label, text, value, error);
    if (status != OPTSTATE_BAD_ARGUMENT || (*text != '\t' && !strstr(text, "\n\t"))) {
        return status;
    }
    ost_buffer expanded = {0};
    status = expand_tabs(label, text, &expanded, error);
    if (status == OPTSTATE_OK) {
        status = parse_text(arena, label, ost_buffer_string(&expanded), value, error);
    }
    ost_buffer_release(&expanded);
    return status;
}

#include "formats/safetensors/outline.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/python_class.h"
#include "base/utf8.h"
#include "codecs/json.h"
#include "codecs/safetensors.h"
#include "state/planner.h"

static const char HEX_DIGITS[] = "0123456789abcdef";
static const char PER_RANK_TAG[] = "ranks";
static const char *const TAGS[] = {
    [OPTSTATE_FLOAT] = "float",   [OPTSTATE_STRING] = "text",   [OPTSTATE_BYTES] = "bytes", [OPTSTATE_BIG_INT] = "int",
    [OPTSTATE_LIST] = "list",     [OPTSTATE_TUPLE] = "tuple",   [OPTSTATE_SET] = "set",     [OPTSTATE_MAP] = "map",
    [OPTSTATE_OBJECT] = "object", [OPTSTATE_TENSOR] = "tensor",
};

static const struct {
    const char *name;
    size_t offset;
} LAYOUT_FIELDS[] = {
    {"ranks", offsetof(optstate_layout, ranks)}, {"dp", offsetof(optstate_layout, dp)},
    {"tp", offsetof(optstate_layout, tp)},       {"pp", offsetof(optstate_layout, pp)},
    {"ep", offsetof(optstate_layout, ep)},       {"zero_stage", offsetof(optstate_layout, zero_stage)},
};

static int *layout_field(ost_state *state, size_t index) {
    return (int *)((char *)&state->layout + LAYOUT_FIELDS[index].offset);
}

typedef struct walk {
    ost_state *state;
    ost_value *tensors;
    ost_buffer name; /* of the node at hand */
    ost_buffer *out;
    optstate_error *error;
} walk;

/* Extends the name by a container's key, or by `index` where `key` is NULL. */
static void descend(walk *at, int depth, const ost_value *key, size_t index) {
    const ost_value position = {.kind = OPTSTATE_INT, .integer = (int64_t)index};
    ost_buffer_text(&at->name, depth ? "/" : "");
    ost_name_append_key(&at->name, key ? key : &position);
}

static ost_value current_name(const walk *at) {
    return (ost_value){.kind = OPTSTATE_STRING, .text = ost_buffer_string(&at->name), .size = at->name.size};
}

static optstate_status write_node(walk *at, const ost_value *value, int depth);

static void write_hex(ost_buffer *out, optstate_kind kind, const void *data, size_t size) {
    ost_buffer_printf(out, "[\"%s\",\"", TAGS[kind]);
    for (const uint8_t *byte = data; size-- > 0; byte++) {
        ost_buffer_append(out, (const char[]){HEX_DIGITS[*byte >> 4], HEX_DIGITS[*byte & 15]}, 2);
    }
    ost_buffer_text(out, "\"]");
}

/* A tensor's name is its key, unless safetensors cannot hold that or a tensor used as a map's key has taken it. */
static optstate_status write_tensor(walk *at, ost_tensor *tensor, int depth) {
    ost_arena *arena = &at->state->arena;
    OST_TRY(ost_buffer_check(&at->name, at->error));
    ost_value *key = ost_value_bytes(arena, OPTSTATE_STRING, ost_buffer_string(&at->name), at->name.size);
    OST_NEED(key, at->error);
    ost_buffer_text(at->out, "[\"tensor\"");
    if (!ost_is_utf8(key->text, key->size) || ost_value_is_string(key, "__metadata__") ||
        ost_map_find(at->tensors, key)) {
        /* No name has a backslash before a '#'. */
        const char *spare = ost_arena_printf(arena, "\\#%u", at->tensors->count);
        key = spare ? ost_value_string(arena, spare) : NULL;
        ost_buffer_text(at->out, ",\"key\",");
        ost_json_write(at->out, key, 0);
    }
    OST_NEED(ost_map_put(arena, at->tensors, key, ost_value_tensor(arena, tensor)), at->error);
    if (!ost_safetensors_has_dtype(tensor->dtype) || (tensor->dtype == OPTSTATE_F4_E2M1X2 && tensor->ndim == 0)) {
        ost_buffer_printf(at->out, ",\"dtype\",\"%s\"", optstate_dtype_torch_name(tensor->dtype));
    }
    if (tensor->attributes) {
        ost_buffer_text(at->out, ",\"attributes\",");
        OST_TRY(write_node(at, tensor->attributes, depth + 1));
    }
    ost_buffer_text(at->out, "]");
    return OPTSTATE_OK;
}

static optstate_status write_container(walk *at, const ost_value *value, int depth) {
    const size_t name_bytes = at->name.size;
    ost_buffer_printf(at->out, "[\"%s\"", value->per_rank ? PER_RANK_TAG : TAGS[value->kind]);
    for (size_t i = 0; i < value->count; i++) {
        const ost_value *key = ost_value_has_keys(value) ? value->keys[i] : NULL;
        if (key) {
            ost_buffer_text(at->out, ",");
            OST_TRY(write_node(at, key, depth + 1));
        }
        descend(at, depth, key, i);
        ost_buffer_text(at->out, ",");
        OST_TRY(write_node(at, value->items[i], depth + 1));
        ost_buffer_truncate(&at->name, name_bytes);
    }
    ost_buffer_text(at->out, "]");
    return OPTSTATE_OK;
}

static optstate_status write_node(walk *at, const ost_value *value, int depth) {
    const optstate_kind kind = value->kind;
    if (depth > OST_JSON_MAX_DEPTH - 4) {
        return OST_FAIL(at->error, OPTSTATE_UNSUPPORTED, "%s is nested too deeply", ost_buffer_string(&at->name));
    }
    if (kind == OPTSTATE_TENSOR) {
        return write_tensor(at, value->tensor, depth);
    }
    if (ost_value_is_container(value)) {
        return write_container(at, value, depth);
    }
    if (kind == OPTSTATE_FLOAT && !isfinite(value->real)) {
        write_hex(at->out, kind, &value->real, sizeof value->real);
    } else if (kind == OPTSTATE_BYTES || kind == OPTSTATE_BIG_INT ||
               (kind == OPTSTATE_STRING && !ost_is_utf8(value->text, value->size))) {
        write_hex(at->out, kind, value->text, value->size);
    } else {
        ost_json_write(at->out, value, 0);
    }
    return OPTSTATE_OK;
}

optstate_status ost_outline_write(ost_state *state, ost_buffer *text, ost_value *tensors, optstate_error *error) {
    ost_buffer_printf(text, "{\"version\":%d,\"layout\":{", OST_OUTLINE_VERSION);
    for (size_t i = 0; i < OST_COUNT_OF(LAYOUT_FIELDS); i++) {
        ost_buffer_printf(text, "%s\"%s\":%d", i ? "," : "", LAYOUT_FIELDS[i].name, *layout_field(state, i));
    }
    ost_buffer_text(text, "},");
    if (state->optimizer) {
        ost_buffer_text(text, "\"optimizer\":");
        ost_json_write_string(text, state->optimizer, strlen(state->optimizer));
        ost_buffer_text(text, ",");
    }
    if (state->record) {
        ost_buffer_text(text, "\"training\":");
        ost_json_write(text, state->record, 0);
        ost_buffer_text(text, ",");
    }
    ost_buffer_text(text, "\"tree\":");
    walk at = {.state = state, .tensors = tensors, .out = text, .error = error};
    ost_value *classes = NULL;
    OST_NEED(ost_classes_of(&state->arena, state->root, &classes), error);
    optstate_status status = write_node(&at, state->root, 0);
    if (classes && status == OPTSTATE_OK) {
        ost_buffer_text(text, ",\"classes\":");
        status = write_node(&at, classes, 0);
    }
    ost_buffer_release(&at.name);
    ost_buffer_text(text, "}");
    return status == OPTSTATE_OK ? ost_buffer_check(text, error) : status;
}

static optstate_status read_node(walk *at, const ost_value *node, int depth, ost_value **value);

static optstate_status malformed(const walk *at) {
    return OST_FAIL(at->error, OPTSTATE_CORRUPT, "the entry for '%s' is malformed", ost_buffer_string(&at->name));
}

static optstate_status read_hex(walk *at, optstate_kind kind, const ost_value *hex, ost_value **value) {
    if (!ost_value_as_string(hex) || hex->size % 2 || strspn(hex->text, HEX_DIGITS) != hex->size ||
        (kind == OPTSTATE_FLOAT && hex->size != 2 * sizeof(double))) {
        return malformed(at);
    }
    ost_buffer bytes = {0};
    for (size_t i = 0; i < hex->size; i += 2) {
        const ptrdiff_t high = strchr(HEX_DIGITS, hex->text[i]) - HEX_DIGITS;
        ost_buffer_uint(&bytes, (uint64_t)(high * 16 + (strchr(HEX_DIGITS, hex->text[i + 1]) - HEX_DIGITS)), 1);
    }
    *value = NULL;
    if (!bytes.failed && kind == OPTSTATE_FLOAT) {
        double real = 0;
        memcpy(&real, ost_buffer_string(&bytes), sizeof real);
        *value = ost_value_float(&at->state->arena, real);
    } else if (!bytes.failed) {
        *value = ost_value_bytes(&at->state->arena, kind, ost_buffer_string(&bytes), bytes.size);
    }
    ost_buffer_release(&bytes);
    return *value ? OPTSTATE_OK : OST_NO_MEMORY(at->error);
}

static optstate_status copy_piece(void *copy, const ost_piece *piece, optstate_error *error) {
    (void)error;
    *(ost_piece *)copy = *piece;
    return OPTSTATE_OK;
}

/* Gives a tensor that was stored as its bytes its own dtype back. */
static optstate_status restore_dtype(walk *at, optstate_dtype dtype, ost_tensor **tensor) {
    ost_arena *arena = &at->state->arena;
    ost_tensor *bytes = *tensor;
    const int ndim = bytes->ndim - 1;
    if (dtype == OPTSTATE_DTYPE_NONE || bytes->dtype != OPTSTATE_U8 || ndim < 0 ||
        (size_t)bytes->shape[ndim] != optstate_dtype_bytes(dtype)) {
        return malformed(at);
    }
    if (bytes->elems == 0) {
        return ost_tensor_create(arena, dtype, ndim, bytes->shape, tensor, at->error);
    }
    const ost_box all = ost_tensor_box(bytes);
    ost_piece stored = {0};
    OST_TRY(ost_tensor_seal(arena, bytes, at->error));
    OST_TRY(ost_plan_overlaps(bytes, &all, copy_piece, &stored, at->error));
    return ost_tensor_stored(arena, dtype, ndim, bytes->shape, NULL, stored.source, stored.byte_offset, tensor,
                             at->error);
}

static const ost_value *tensor_field(const ost_value *node, const char *field) {
    for (size_t i = 1; i + 1 < node->count; i += 2) {
        if (ost_value_is_string(node->items[i], field)) {
            return node->items[i + 1];
        }
    }
    return NULL;
}

/* Sets `value` to NULL for a tensor that another program has taken out of the file. */
static optstate_status read_tensor(walk *at, const ost_value *node, int depth, ost_value **value) {
    OST_TRY(ost_buffer_check(&at->name, at->error));
    const ost_value name = current_name(at);
    const ost_value *key = tensor_field(node, "key");
    const int64_t index = ost_map_index(at->tensors, key ? key : &name);
    if (index < 0) {
        *value = NULL;
        return ost_state_warn(at->state, at->error, "%s is listed in the file's metadata but not stored", name.text);
    }
    *value = at->tensors->items[index];
    if ((*value)->kind != OPTSTATE_TENSOR) {
        return malformed(at);
    }
    at->tensors->items[index] = ost_value_new(&at->state->arena, OPTSTATE_NONE);
    OST_NEED(at->tensors->items[index], at->error);
    const char *dtype = ost_value_as_string(tensor_field(node, "dtype"));
    OST_TRY(dtype ? restore_dtype(at, optstate_dtype_parse(dtype), &(*value)->tensor) : OPTSTATE_OK);
    const ost_value *attributes = tensor_field(node, "attributes");
    if (!attributes) {
        return OPTSTATE_OK;
    }
    OST_TRY(read_node(at, attributes, depth + 1, &(*value)->tensor->attributes));
    return ost_value_is((*value)->tensor->attributes, OPTSTATE_MAP) ? OPTSTATE_OK : malformed(at);
}

static optstate_status read_container(walk *at, const ost_value *node, int depth, ost_value *container) {
    ost_arena *arena = &at->state->arena;
    const bool keyed = ost_value_has_keys(container);
    const size_t name_bytes = at->name.size;
    for (size_t i = 1; i < node->count; i++) {
        ost_value *key = NULL;
        ost_value *item = NULL;
        if (keyed) {
            OST_TRY(read_node(at, node->items[i++], depth + 1, &key));
            OST_TRY(key && i < node->count ? OPTSTATE_OK : malformed(at));
        }
        descend(at, depth, key, i - 1);
        OST_TRY(read_node(at, node->items[i], depth + 1, &item));
        ost_buffer_truncate(&at->name, name_bytes);
        if (!keyed) { /* None keeps the place of a lost tensor, so that the others keep their names */
            OST_NEED(ost_list_append(arena, container, item ? item : ost_value_new(arena, OPTSTATE_NONE)), at->error);
        } else if (item) {
            OST_NEED(ost_map_put(arena, container, key, item), at->error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_kind tagged_kind(const ost_value *tag) {
    for (size_t kind = 0; kind < OST_COUNT_OF(TAGS); kind++) {
        if (TAGS[kind] && ost_value_is_string(tag, TAGS[kind])) {
            return (optstate_kind)kind;
        }
    }
    return ost_value_is_string(tag, PER_RANK_TAG) ? OPTSTATE_MAP : OPTSTATE_NONE;
}

static optstate_status read_node(walk *at, const ost_value *node, int depth, ost_value **value) {
    if (!node) {
        return malformed(at);
    }
    if (!ost_value_is_container(node)) {
        *value = ost_value_copy(&at->state->arena, node);
        return *value ? OPTSTATE_OK : OST_NO_MEMORY(at->error);
    }
    const optstate_kind kind = tagged_kind(ost_value_item(node, 0));
    if (!ost_value_is(node, OPTSTATE_LIST) || kind == OPTSTATE_NONE) {
        return malformed(at);
    }
    if (kind == OPTSTATE_TENSOR) {
        return read_tensor(at, node, depth, value);
    }
    if (kind < OPTSTATE_LIST) {
        return read_hex(at, kind, ost_value_item(node, 1), value);
    }
    *value = ost_value_new(&at->state->arena, kind);
    OST_NEED(*value, at->error);
    (*value)->per_rank = ost_value_is_string(node->items[0], PER_RANK_TAG);
    return read_container(at, node, depth, *value);
}

static optstate_status read_outline(walk *at, const ost_value *outline) {
    ost_state *state = at->state;
    if (ost_value_int_or(ost_map_get(outline, "version"), 0) != OST_OUTLINE_VERSION) {
        return OST_FAIL(at->error, OPTSTATE_UNSUPPORTED, "it is not of version %d; a newer optstate may read it",
                        OST_OUTLINE_VERSION);
    }
    for (size_t i = 0; i < OST_COUNT_OF(LAYOUT_FIELDS); i++) {
        const int64_t size = ost_value_int_or(ost_map_get(ost_map_get(outline, "layout"), LAYOUT_FIELDS[i].name), -1);
        *layout_field(state, i) = size >= 0 && size <= INT_MAX ? (int)size : -1;
    }
    const char *optimizer = ost_value_as_string(ost_map_get(outline, "optimizer"));
    OST_TRY(optimizer ? optstate_state_set_optimizer(state, optimizer, at->error) : OPTSTATE_OK);
    const ost_value *record = ost_map_get(outline, "training");
    OST_NEED(!record || (state->record = ost_value_copy(&state->arena, record)), at->error);
    ost_value *root = NULL;
    OST_TRY(read_node(at, ost_map_get(outline, "tree"), 0, &root));
    if (!ost_value_is(root, OPTSTATE_MAP)) {
        return malformed(at);
    }
    const ost_value *stored = ost_map_get(outline, "classes");
    ost_value *classes = NULL;
    OST_TRY(stored ? read_node(at, stored, 0, &classes) : OPTSTATE_OK);
    OST_NEED(ost_classes_restore(&state->arena, &root, classes), at->error);
    state->root = root;
    return OPTSTATE_OK;
}

optstate_status ost_outline_read(ost_state *state, const ost_value *text, ost_value *tensors, optstate_error *error) {
    ost_arena scratch = {0};
    walk at = {.state = state, .tensors = tensors, .error = error};
    ost_value *outline = NULL;
    optstate_status status = ost_json_parse(&scratch, text->text, text->size, &outline, error);
    if (status == OPTSTATE_OK) {
        status = read_outline(&at, outline);
    }
    ost_buffer_release(&at.name);
    ost_arena_release(&scratch);
    return status;
}

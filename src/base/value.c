/* Making, reading and copying values. */
#include "base/value.h"

#include <string.h>

#include "base/hash.h"
#include "base/python_class.h"

/* Keys such as "exp_avg" recur for every tensor, so an arena that has grown remembers its latest short strings. */
#define WORD_BYTES 24
#define WORD_SLOTS 256
#define WORDS_FROM_BYTES 65536

/* So that no other value pays for the pointer. */
typedef struct default_dict {
    ost_value map;
    ost_value *factory;
} default_dict;

ost_value *ost_value_new(ost_arena *arena, optstate_kind none_or_container) {
    ost_value *value = OST_NEW(arena, ost_value, 1);
    if (value) {
        value->kind = none_or_container;
    }
    return value;
}

ost_value *ost_value_default_dict(ost_arena *arena, ost_value *factory) {
    default_dict *made = factory ? OST_NEW(arena, default_dict, 1) : NULL;
    if (!made) {
        return NULL;
    }
    *made = (default_dict){{.kind = OPTSTATE_MAP, .python_class = OST_CLASS_DEFAULT_DICT}, factory};
    return &made->map;
}

ost_value *ost_value_factory(const ost_value *value) {
    return value && value->python_class == OST_CLASS_DEFAULT_DICT ? ((const default_dict *)value)->factory : NULL;
}

ost_value *ost_value_like(ost_arena *arena, const ost_value *model) {
    const ost_value *factory = ost_value_factory(model);
    ost_value *made =
        factory ? ost_value_default_dict(arena, ost_value_copy(arena, factory)) : ost_value_new(arena, model->kind);
    if (made) {
        made->per_rank = model->per_rank;
        made->python_class = model->python_class;
    }
    return made;
}

static ost_value *store(ost_arena *arena, ost_value contents) {
    ost_value *value = OST_NEW(arena, ost_value, 1);
    if (value) {
        *value = contents;
    }
    return value;
}

static ost_value *store_text(ost_arena *arena, optstate_kind kind, const void *data, size_t size) {
    const char *text = ost_arena_copy(arena, data, size);
    return text ? store(arena, (ost_value){kind, .text = text, .size = size}) : NULL;
}

static ost_value *store_word(ost_arena *arena, const char *text, size_t size) {
    arena->words = arena->words ? arena->words : OST_NEW(arena, ost_value *, WORD_SLOTS);
    if (!arena->words) {
        return NULL;
    }
    ost_value **slot = &arena->words[ost_hash(text, size, 0) % WORD_SLOTS];
    if (!*slot || (*slot)->size != size || memcmp((*slot)->text, text, size) != 0) {
        *slot = store_text(arena, OPTSTATE_STRING, text, size);
    }
    return *slot;
}

ost_value *ost_value_bool(ost_arena *arena, bool boolean) {
    return store(arena, (ost_value){OPTSTATE_BOOLEAN, .integer = boolean});
}

ost_value *ost_value_int(ost_arena *arena, int64_t integer) {
    return store(arena, (ost_value){OPTSTATE_INT, .integer = integer});
}

ost_value *ost_value_float(ost_arena *arena, double real) {
    return store(arena, (ost_value){OPTSTATE_FLOAT, .real = real});
}

ost_value *ost_value_tensor(ost_arena *arena, ost_tensor *tensor) {
    return tensor ? store(arena, (ost_value){OPTSTATE_TENSOR, .tensor = tensor}) : NULL;
}

ost_value *ost_value_string(ost_arena *arena, const char *text) {
    return text ? ost_value_bytes(arena, OPTSTATE_STRING, text, strlen(text)) : NULL;
}

ost_value *ost_value_bytes(ost_arena *arena, optstate_kind kind, const void *data, size_t size) {
    if (kind == OPTSTATE_BIG_INT) {
        const int8_t *bytes = data;
        while (size > 1 && bytes[size - 1] == (bytes[size - 2] < 0 ? -1 : 0)) {
            size--;
        }
        if (size <= sizeof(int64_t)) {
            int64_t integer = size && bytes[size - 1] < 0 ? -1 : 0;
            if (size) {
                memcpy(&integer, bytes, size);
            }
            return ost_value_int(arena, integer);
        }
    }
    const bool is_word = kind == OPTSTATE_STRING && size > 0 && size <= WORD_BYTES;
    return is_word && arena->total_bytes >= WORDS_FROM_BYTES ? store_word(arena, data, size)
                                                             : store_text(arena, kind, data, size);
}

ost_value *ost_value_ints(ost_arena *arena, optstate_kind kind, const int64_t *integers, size_t count) {
    ost_value *list = ost_value_new(arena, kind);
    if (!ost_value_reserve(arena, list, count)) {
        return NULL;
    }
    for (size_t i = 0; i < count; i++) {
        if (!ost_list_append(arena, list, ost_value_int(arena, integers[i]))) {
            return NULL;
        }
    }
    return list;
}

ost_value *ost_value_object(ost_arena *arena, const char *module, const char *name, const char *call) {
    ost_value *object = ost_value_new(arena, OPTSTATE_OBJECT);
    const bool made = ost_map_set(arena, object, "module", ost_value_string(arena, module)) &&
                      ost_map_set(arena, object, "name", ost_value_string(arena, name)) &&
                      ost_map_set(arena, object, "call", ost_value_string(arena, call));
    return made ? object : NULL;
}

double ost_value_number_or(const ost_value *value, double fallback) {
    if (ost_value_is(value, OPTSTATE_FLOAT)) {
        return value->real;
    }
    return ost_value_is(value, OPTSTATE_INT) ? (double)value->integer : fallback;
}

bool ost_value_is_string(const ost_value *value, const char *text) {
    return text && ost_value_is(value, OPTSTATE_STRING) && value->size == strlen(text) &&
           memcmp(value->text, text, value->size) == 0;
}

bool ost_value_as_ints(const ost_value *value, int64_t *integers, int capacity, int *count) {
    if (!ost_value_is_sequence(value) || value->count > (uint32_t)capacity) {
        return false;
    }
    for (uint32_t i = 0; i < value->count; i++) {
        if (value->items[i]->kind != OPTSTATE_INT) {
            return false;
        }
        integers[i] = value->items[i]->integer;
    }
    *count = (int)value->count;
    return true;
}

ost_value *ost_value_copy(ost_arena *arena, const ost_value *value) {
    if (!value) {
        return NULL;
    }
    if (ost_value_has_text(value)) {
        ost_value *text = ost_value_bytes(arena, value->kind, value->text, value->size);
        if (text) {
            text->python_class = value->python_class;
        }
        return text;
    }
    if (!ost_value_is_container(value)) {
        return store(arena, *value);
    }
    ost_value *copy = ost_value_like(arena, value);
    if (!ost_value_reserve(arena, copy, value->count)) {
        return NULL;
    }
    for (uint32_t i = 0; i < value->count; i++) {
        ost_value *item = ost_value_copy(arena, value->items[i]);
        if (!(ost_value_has_keys(value) ? ost_map_put(arena, copy, ost_value_copy(arena, value->keys[i]), item)
                                        : ost_list_append(arena, copy, item))) {
            return NULL;
        }
    }
    return copy;
}

#include "base/python_class.h"

#include "base/checked.h"

/* A value's classes are [class, factory] and then, for each item that has some, [key or index, the key's, the item's].
 */
enum {
    HEAD = 2,
    ROW = 3
};

static const struct {
    const char *name;
    optstate_kind kind;
} named[OST_CLASS_NUMPY_SCALAR] = {
    [OST_CLASS_ORDERED_DICT] = {"OrderedDict", OPTSTATE_MAP},
    [OST_CLASS_COUNTER] = {"Counter", OPTSTATE_MAP},
    [OST_CLASS_DEFAULT_DICT] = {"defaultdict", OPTSTATE_MAP},
    [OST_CLASS_FROZEN_SET] = {"frozenset", OPTSTATE_SET},
    [OST_CLASS_BYTE_ARRAY] = {"bytearray", OPTSTATE_BYTES},
    [OST_CLASS_TORCH_SIZE] = {"Size", OPTSTATE_TUPLE},
    [OST_CLASS_PARAMETER] = {"Parameter", OPTSTATE_TENSOR},
    [OST_CLASS_FROZEN_PARAMETER] = {"frozen Parameter", OPTSTATE_TENSOR},
    [OST_CLASS_STORAGE] = {"storage", OPTSTATE_TENSOR},
    [OST_CLASS_QINT8_STORAGE] = {"QInt8Storage", OPTSTATE_TENSOR},
    [OST_CLASS_QUINT8_STORAGE] = {"QUInt8Storage", OPTSTATE_TENSOR},
    [OST_CLASS_QINT32_STORAGE] = {"QInt32Storage", OPTSTATE_TENSOR},
    [OST_CLASS_QUINT4_STORAGE] = {"QUInt4x2Storage", OPTSTATE_TENSOR},
    [OST_CLASS_QUINT2_STORAGE] = {"QUInt2x4Storage", OPTSTATE_TENSOR},
    [OST_CLASS_ROOT_LIST] = {"list", OPTSTATE_MAP},
    [OST_CLASS_ROOT_TUPLE] = {"tuple", OPTSTATE_MAP},
    [OST_CLASS_ROOT_VALUE] = {"value", OPTSTATE_MAP},
};

const char *ost_class_name(int python_class) {
    return python_class < OST_CLASS_NUMPY_SCALAR
               ? named[python_class].name
               : optstate_dtype_torch_name((optstate_dtype)(python_class - OST_CLASS_NUMPY_SCALAR));
}

static bool holds_tensor(const ost_value *value) {
    bool holds = value->kind == OPTSTATE_TENSOR;
    for (size_t i = 0; !holds && i < ost_value_count(value); i++) {
        holds = holds_tensor(value->items[i]);
    }
    return holds;
}

static bool append(ost_arena *arena, ost_value *list, const ost_value *item) {
    return ost_list_append(arena, list, item ? (ost_value *)item : ost_value_new(arena, OPTSTATE_NONE));
}

static bool start(ost_arena *arena, const ost_value *value, ost_value **classes) {
    const char *name = ost_class_name(value->python_class);
    const ost_value *text = ost_value_string(arena, name);
    *classes = ost_value_new(arena, OPTSTATE_LIST);
    return (text || !name) && append(arena, *classes, text) && append(arena, *classes, ost_value_factory(value));
}

bool ost_classes_of(ost_arena *arena, const ost_value *value, ost_value **classes) {
    *classes = NULL;
    if (value->python_class && !start(arena, value, classes)) {
        return false;
    }
    for (size_t i = 0; i < ost_value_count(value); i++) {
        const ost_value *key = ost_value_has_keys(value) ? value->keys[i] : NULL;
        ost_value *of_key = NULL, *of_item = NULL;
        if ((key && !ost_classes_of(arena, key, &of_key)) || !ost_classes_of(arena, value->items[i], &of_item)) {
            return false;
        }
        if ((!of_key && !of_item) || (key && holds_tensor(key))) {
            continue;
        }
        key = key ? key : ost_value_int(arena, (int64_t)i);
        if (!key || (!*classes && !start(arena, value, classes)) || !append(arena, *classes, key) ||
            !append(arena, *classes, of_key) || !append(arena, *classes, of_item)) {
            return false;
        }
    }
    return true;
}

static bool is_scalar_of(const ost_value *value, optstate_dtype dtype) {
    if (dtype == OPTSTATE_F16 || dtype == OPTSTATE_F32 || dtype == OPTSTATE_F64) {
        return value->kind == OPTSTATE_FLOAT;
    }
    if (dtype >= OPTSTATE_I8 && dtype <= OPTSTATE_U64) {
        return value->kind == OPTSTATE_INT || (dtype == OPTSTATE_U64 && value->kind == OPTSTATE_BIG_INT);
    }
    return dtype == OPTSTATE_BOOL && value->kind == OPTSTATE_BOOLEAN;
}

static int class_named(const ost_value *name, const ost_value *value) {
    for (int number = OST_CLASS_PLAIN + 1; number < OST_CLASS_NUMPY_SCALAR; number++) {
        if (named[number].kind == value->kind && ost_value_is_string(name, named[number].name)) {
            return number;
        }
    }
    const optstate_dtype dtype = ost_value_as_string(name) ? optstate_dtype_parse(name->text) : OPTSTATE_DTYPE_NONE;
    return is_scalar_of(value, dtype) ? OST_CLASS_NUMPY_SCALAR + (int)dtype : OST_CLASS_PLAIN;
}

static bool restore_default_dict(ost_arena *arena, ost_value **map, const ost_value *factory) {
    const ost_value *plain = *map;
    ost_value *made = ost_value_default_dict(arena, ost_value_copy(arena, factory));
    for (size_t i = 0; made && i < plain->count; i++) {
        made = ost_map_put(arena, made, plain->keys[i], plain->items[i]) ? made : NULL;
    }
    *map = made ? made : *map;
    return made != NULL;
}

bool ost_classes_restore(ost_arena *arena, ost_value **value, const ost_value *classes) {
    if (!ost_value_is(classes, OPTSTATE_LIST) || classes->count < HEAD) {
        return true;
    }
    ost_value *at = *value;
    for (size_t row = HEAD; row + ROW <= classes->count; row += ROW) {
        const bool is_keyed = ost_value_has_keys(at);
        const int64_t i = is_keyed ? ost_map_index(at, classes->items[row]) : ost_value_int_or(classes->items[row], -1);
        if (i >= 0 && (size_t)i < ost_value_count(at) &&
            ((is_keyed && !ost_classes_restore(arena, &at->keys[i], classes->items[row + 1])) ||
             !ost_classes_restore(arena, &at->items[i], classes->items[row + 2]))) {
            return false;
        }
    }
    const int number = class_named(classes->items[0], at);
    if (number == OST_CLASS_DEFAULT_DICT) {
        return restore_default_dict(arena, value, classes->items[1]);
    }
    at->python_class = (uint8_t)number;
    return true;
}

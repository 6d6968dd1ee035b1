#include "codecs/torch_objects.h"

#include "base/words.h"
#include "codecs/pickle_graph.h"
#include "codecs/torch_file.h"
#include "state/view.h"

typedef struct module_classes {
    const char *module;
    const char *names[12];
} module_classes;

static const module_classes weights_only_calls[] = {
    {"torch", {"Size", "device"}},
    {"builtins", {"complex"}},
    {"torch.serialization", {"_get_layout"}},
    {NULL},
};

static const module_classes data_classes[] = {
    {"builtins", {"bool", "dict", "float", "frozenset", "int", "list", "range", "set", "slice", "str", "tuple"}},
    {"collections", {"Counter", "OrderedDict", "defaultdict", "deque"}},
    {"torch", {"per_channel_affine", "per_tensor_affine"}},
    {"torch._utils",
     {"_rebuild_meta_tensor_no_storage", "_rebuild_qtensor", "_rebuild_sparse_tensor", "_rebuild_tensor_v2"}},
    {"argparse", {"Namespace"}},
    {"types", {"SimpleNamespace"}},
    {"datetime", {"date", "datetime", "time", "timedelta", "timezone"}},
    {"decimal", {"Decimal"}},
    {"fractions", {"Fraction"}},
    {"pathlib", {"PosixPath", "PurePosixPath"}},
    {"pathlib._local", {"PosixPath", "PurePosixPath"}},
    {"random", {"Random"}},
    {"uuid", {"UUID"}},
    {NULL},
};

static bool is_listed(const ost_value *object, const module_classes *list) {
    const char *name = ost_value_as_string(ost_map_get(object, "name"));
    for (; name && list->module; list++) {
        if (ost_is_among(name, list->names) && ost_object_is(object, list->module, name)) {
            return true;
        }
    }
    return false;
}

ost_torch_trust ost_torch_class_trust(const ost_value *value) {
    if (value->kind != OPTSTATE_OBJECT) {
        const bool is_data = value->python_class >= OST_CLASS_NUMPY_SCALAR || ost_value_factory(value) ||
                             value->python_class == OST_CLASS_FROZEN_SET ||
                             ost_attribute(ost_value_as_tensor(value), OST_ATTR_NUMPY);
        return is_data ? OST_TORCH_PLAIN_DATA : OST_TORCH_WEIGHTS_ONLY;
    }
    const bool is_plain_call =
        ost_value_is_string(ost_map_get(value, "call"), "reduce") && ost_map_get(value, "args") && value->count == 4;
    if ((is_plain_call && is_listed(value, weights_only_calls)) || ost_torch_dtype_of(value) != OPTSTATE_DTYPE_NONE) {
        return OST_TORCH_WEIGHTS_ONLY;
    }
    return is_listed(value, data_classes) ? OST_TORCH_PLAIN_DATA : OST_TORCH_ANY_CODE;
}

ost_torch_trust ost_torch_tree_trust(const ost_value *value) {
    if (!value) {
        return OST_TORCH_WEIGHTS_ONLY;
    }
    const ost_torch_trust of_factory = ost_torch_tree_trust(ost_value_factory(value));
    ost_torch_trust most = ost_torch_class_trust(value);
    most = OST_MAX(most, of_factory);
    for (size_t i = 0; i < ost_value_count(value); i++) {
        const ost_torch_trust of_key = ost_torch_tree_trust(optstate_value_key(value, i));
        const ost_torch_trust of_item = ost_torch_tree_trust(value->items[i]);
        most = OST_MAX(most, OST_MAX(of_key, of_item));
    }
    return most;
}

static optstate_status leaf_as_data(ost_arena *arena, const ost_value *value, ost_value **data, optstate_error *error) {
    OST_NEED(*data = ost_value_copy(arena, value), error);
    (*data)->python_class = OST_CLASS_PLAIN;
    if (value->kind == OPTSTATE_TENSOR) {
        OST_TRY(ost_view_cast(arena, value->tensor, value->tensor->dtype, &(*data)->tensor, error));
        (*data)->tensor->attributes = NULL;
    }
    return OPTSTATE_OK;
}

optstate_status ost_torch_as_data(ost_arena *arena, const ost_value *value, ost_value **data, optstate_error *error) {
    const bool stays = ost_torch_class_trust(value) == OST_TORCH_WEIGHTS_ONLY;
    if (!ost_value_is_container(value)) {
        *data = (ost_value *)value;
        return stays ? OPTSTATE_OK : leaf_as_data(arena, value, data, error);
    }
    const bool is_marked = !stays && value->kind == OPTSTATE_OBJECT;
    *data = stays ? ost_value_like(arena, value) : ost_value_new(arena, is_marked ? OPTSTATE_MAP : value->kind);
    OST_NEED(*data && (!is_marked || ost_map_set(arena, *data, OST_PICKLE_OBJECT_MARK, ost_value_bool(arena, true))),
             error);
    /* A dictionary can be neither a key nor a member of a set, so those stay as they are. */
    for (size_t i = 0; i < value->count; i++) {
        ost_value *item = value->items[i];
        OST_TRY(value->kind == OPTSTATE_SET ? OPTSTATE_OK : ost_torch_as_data(arena, value->items[i], &item, error));
        OST_NEED(ost_value_has_keys(value) ? ost_map_put(arena, *data, value->keys[i], item)
                                           : ost_list_append(arena, *data, item),
                 error);
    }
    return OPTSTATE_OK;
}

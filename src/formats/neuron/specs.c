#include "formats/neuron/specs.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "formats/neuron/mapping.h"
#include "training/attributes.h"

static const struct {
    const char *field;
    const char *usual;
} LAYERS[] = {
    {"gqa_qkv_projection_name", "qkv_proj"}, {"query_projection_name", "q_proj"},  {"key_projection_name", "k_proj"},
    {"value_projection_name", "v_proj"},     {"output_projection_name", "o_proj"},
};
enum {
    JOINT,
    QUERY,
    KEY,
    VALUE,
    OUTPUT,
    LAYER_COUNT
};

typedef struct builder {
    ost_arena *arena;
    const ost_value *weights;
    const ost_value *config;
    int tp;
    ost_value *modules; /* for each module, the fields of each spec by its layer's name */
    ost_value *claimed; /* the weights that are in a spec */
    optstate_error *error;
} builder;

static optstate_status find_weight(builder *at, const char *module, const char *layer, const char *leaf,
                                   const ost_tensor **weight) {
    const char *name = ost_neuron_name(at->arena, module, layer, leaf);
    OST_NEED(name, at->error);
    *weight = ost_value_as_tensor(ost_map_get(at->weights, name));
    return OPTSTATE_OK;
}

static bool claim(builder *at, const char *module, const char *layer) {
    const char *name = ost_neuron_name(at->arena, module, layer, "weight");
    return name && ost_map_set(at->arena, at->claimed, name, ost_value_bool(at->arena, true));
}

static bool set_int(builder *at, ost_value *fields, const char *field, int64_t number) {
    return ost_map_set(at->arena, fields, field, ost_value_int(at->arena, number));
}

static bool finish_spec(builder *at, ost_value *fields) {
    return set_int(at, fields, "tp_size", at->tp) &&
           ost_map_set(at->arena, fields, "peft_type", ost_value_new(at->arena, OPTSTATE_NONE));
}

static optstate_status add_to_fused(builder *at, const char *module, const char *fused, const char *layer,
                                    const ost_tensor *weight) {
    ost_arena *arena = at->arena;
    const int64_t axis = ost_value_int_or(ost_attribute(weight, OST_ATTR_NEURON_FUSE_AXIS), 0) == 1;
    const ost_tensor *bias = NULL;
    OST_TRY(find_weight(at, module, layer, "bias", &bias));
    if (axis >= weight->ndim) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT, "%s.%s is no linear layer, so it cannot be fused", module,
                        layer);
    }
    ost_value *fields = ost_map_branch(arena, ost_map_branch(arena, at->modules, module), fused);
    OST_NEED(fields && claim(at, module, layer), at->error);
    if (fields->count == 0) {
        OST_NEED(ost_map_set(arena, fields, "fused_linear_name", ost_value_string(arena, fused)) &&
                     ost_map_set(arena, fields, "linear_names", ost_value_new(arena, OPTSTATE_LIST)) &&
                     ost_map_set(arena, fields, "bias", ost_value_bool(arena, bias != NULL)) &&
                     set_int(at, fields, "fuse_axis", axis) &&
                     ost_map_set(arena, fields, "original_dims", ost_value_new(arena, OPTSTATE_LIST)) &&
                     finish_spec(at, fields),
                 at->error);
    }
    if (!ost_map_get(fields, "linear_names")) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT, "%s.%s cannot be fused into the attention's %s", module,
                        layer, fused);
    }
    OST_NEED(
        ost_list_append(arena, ost_map_get(fields, "linear_names"), ost_value_string(arena, layer)) &&
            ost_list_append(arena, ost_map_get(fields, "original_dims"), ost_value_int(arena, weight->shape[axis])),
        at->error);
    return OPTSTATE_OK;
}

typedef struct attention {
    const char *layers[LAYER_COUNT];
    const ost_tensor *weights[LAYER_COUNT];
    ost_neuron_heads heads;
    bool fuse;
    bool bias;
} attention;

/* Leaves `heads.query` at 0 unless all four projections are there, split in the usual way. */
static optstate_status find_attention(builder *at, const char *module, const ost_value *recorded, attention *found) {
    const ost_value *counts = recorded ? recorded : at->config;
    const int64_t query = ost_value_int_or(ost_map_get(counts, "num_attention_heads"), 0);
    const int64_t key_value = ost_value_int_or(ost_map_get(counts, "num_key_value_heads"), query);
    *found = (attention){.fuse = ost_value_int_or(ost_map_get(counts, "fuse_qkv"), 0)};
    for (int i = 0; i < LAYER_COUNT; i++) {
        const char *layer = ost_value_as_string(ost_map_get(recorded, LAYERS[i].field));
        found->layers[i] = layer ? layer : LAYERS[i].usual;
        OST_TRY(find_weight(at, module, found->layers[i], "weight", &found->weights[i]));
        if (i != JOINT && (!found->weights[i] || found->weights[i]->ndim != 2 ||
                           ost_split_of(found->weights[i]).axis != (i == OUTPUT))) {
            return OPTSTATE_OK;
        }
    }
    const ost_tensor *bias = NULL;
    OST_TRY(find_weight(at, module, found->layers[QUERY], "bias", &bias));
    found->bias = bias != NULL;
    found->fuse |= ost_attribute(found->weights[QUERY], OST_ATTR_FUSED_INTO) != NULL;
    const int64_t rows = found->weights[QUERY]->shape[0];
    if (key_value > 0 && query >= key_value && query <= INT32_MAX && rows % query == 0 &&
        found->weights[KEY]->shape[0] == rows / query * key_value) {
        found->heads = (ost_neuron_heads){.query = query, .key_value = key_value};
    }
    return OPTSTATE_OK;
}

static optstate_status add_grouped(builder *at, const char *module, const attention *layer) {
    ost_arena *arena = at->arena;
    const ost_neuron_heads heads = layer->heads;
    if (heads.query % (heads.key_value * heads.copies) != 0) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT,
                        "%s: its %" PRId64 " query heads and %" PRId64
                        " key/value heads cannot be divided among %d tensor-parallel ranks",
                        module, heads.query, heads.key_value, at->tp);
    }
    ost_value *fields = ost_map_branch(arena, ost_map_branch(arena, at->modules, module), layer->layers[JOINT]);
    for (int i = 0; i < LAYER_COUNT; i++) {
        OST_NEED(ost_map_set(arena, fields, LAYERS[i].field, ost_value_string(arena, layer->layers[i])) &&
                     claim(at, module, layer->layers[i]),
                 at->error);
    }
    OST_NEED(set_int(at, fields, "num_attention_heads", heads.query) &&
                 set_int(at, fields, "num_key_value_heads", heads.key_value) &&
                 set_int(at, fields, "kv_size_multiplier", heads.copies) &&
                 set_int(at, fields, "q_output_size_per_partition", layer->weights[QUERY]->shape[0] / at->tp) &&
                 set_int(at, fields, "kv_output_size_per_partition",
                         layer->weights[KEY]->shape[0] * heads.copies / at->tp) &&
                 ost_map_set(arena, fields, "fuse_qkv", ost_value_bool(arena, layer->fuse)) &&
                 ost_map_set(arena, fields, "bias", ost_value_bool(arena, layer->bias)) && finish_spec(at, fields),
             at->error);
    return OPTSTATE_OK;
}

/* Key/value heads are copied only where the ranks cannot share them out, and then as few times as will do. */
static optstate_status add_attention(builder *at, const char *module, const ost_value *recorded) {
    attention layer;
    OST_TRY(find_attention(at, module, recorded, &layer));
    ost_neuron_heads *heads = &layer.heads;
    if (heads->query == 0) {
        return OPTSTATE_OK;
    }
    const int64_t recorded_copies = ost_value_int_or(ost_map_get(recorded, "kv_size_multiplier"), 0);
    if (ost_value_int_or(ost_map_get(recorded, "tp_size"), 0) == at->tp && recorded_copies > 0 &&
        recorded_copies <= heads->query) {
        heads->copies = recorded_copies;
        return add_grouped(at, module, &layer);
    }
    for (heads->copies = 1; heads->key_value * heads->copies % at->tp != 0; heads->copies++) {
    }
    if (heads->copies > 1) {
        return add_grouped(at, module, &layer);
    }
    for (int i = QUERY; i <= VALUE && recorded && layer.fuse && heads->query == heads->key_value; i++) {
        OST_TRY(add_to_fused(at, module, layer.layers[JOINT], layer.layers[i], layer.weights[i]));
    }
    return OPTSTATE_OK;
}

/* Attention goes first, since its weights may also say that they are fused. */
static optstate_status add_weight(builder *at, const char *name, const ost_tensor *weight, bool attention_pass) {
    char *module = ost_arena_copy(at->arena, name, strlen(name) - strlen(".weight"));
    OST_NEED(module, at->error);
    char *dot = strrchr(module, '.');
    const char *layer = dot ? dot + 1 : module;
    if (dot) {
        *dot = 0;
    }
    const char *parent = dot ? module : "";
    const ost_value *recorded = ost_attribute(weight, OST_ATTR_NEURON_ATTENTION);
    const char *fused = ost_value_as_string(ost_attribute(weight, OST_ATTR_FUSED_INTO));
    if (attention_pass) {
        return recorded || strcmp(layer, LAYERS[QUERY].usual) == 0 ? add_attention(at, parent, recorded) : OPTSTATE_OK;
    }
    return fused && !ost_map_get(at->claimed, name) ? add_to_fused(at, parent, fused, layer, weight) : OPTSTATE_OK;
}

static ost_value *list_module(ost_arena *arena, ost_value *module, const ost_value *layers) {
    ost_value *entry = ost_value_new(arena, OPTSTATE_MAP);
    ost_value *specs = ost_value_new(arena, OPTSTATE_LIST);
    bool made =
        ost_map_set(arena, entry, "module_fully_qualified_name", module) && ost_map_set(arena, entry, "specs", specs);
    for (size_t i = 0; made && i < layers->count; i++) {
        const char *kind =
            ost_map_get(layers->items[i], "linear_names") ? OST_NEURON_FUSED_SPEC : OST_NEURON_ATTENTION_SPEC;
        ost_value *spec = ost_value_new(arena, OPTSTATE_LIST);
        made = ost_list_append(arena, spec, ost_value_string(arena, kind)) &&
               ost_list_append(arena, spec, layers->items[i]) && ost_list_append(arena, specs, spec);
    }
    return made ? entry : NULL;
}

optstate_status ost_neuron_make_specs(ost_arena *arena, const ost_value *weights, const ost_value *config, int tp,
                                      ost_value **specs, optstate_error *error) {
    builder at = {
        .arena = arena,
        .weights = weights,
        .config = config,
        .tp = tp,
        .modules = ost_value_new(arena, OPTSTATE_MAP),
        .claimed = ost_value_new(arena, OPTSTATE_MAP),
        .error = error,
    };
    *specs = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(at.modules && at.claimed && *specs, error);
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < weights->count; i++) {
            const char *name = weights->keys[i]->text;
            if (ost_ends_with(name, ".weight") && weights->items[i]->kind == OPTSTATE_TENSOR) {
                OST_TRY(add_weight(&at, name, weights->items[i]->tensor, pass == 0));
            }
        }
    }
    for (size_t i = 0; i < at.modules->count; i++) {
        OST_NEED(ost_list_append(arena, *specs, list_module(arena, at.modules->keys[i], at.modules->items[i])), error);
    }
    return OPTSTATE_OK;
}

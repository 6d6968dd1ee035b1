#include "training/layout/family.h"

#include <inttypes.h>
#include <string.h>

#include "base/words.h"
#include "training/layout/pattern.h"

#define MOST_LAYERS 4096
#define MOST_HEADS 4096
#define MOST_FEATURES INT32_MAX
#define ATTENTION_BIASES (OST_HAS_QKV_BIAS | OST_HAS_OUTPUT_BIAS)
#define MIXTRAL_BLOCK OST_HF_LAYER "block_sparse_moe."

static const ost_family_weight FIRST[] = {{OST_HF_EMBEDDING, "VH"}, {0}};
static const ost_family_weight ATTENTION[] = {
    {OST_HF_ATTENTION "q_proj.weight", "QH"},
    {OST_HF_ATTENTION "q_proj.bias", "Q", OST_HAS_QKV_BIAS},
    {OST_HF_ATTENTION "k_proj.weight", "KH"},
    {OST_HF_ATTENTION "k_proj.bias", "K", OST_HAS_QKV_BIAS},
    {OST_HF_ATTENTION "v_proj.weight", "KH"},
    {OST_HF_ATTENTION "v_proj.bias", "K", OST_HAS_QKV_BIAS},
    {OST_HF_ATTENTION "o_proj.weight", "HQ"},
    {OST_HF_ATTENTION "o_proj.bias", "H", OST_HAS_OUTPUT_BIAS},
    {OST_HF_ATTENTION "q_norm.weight", "D", OST_HAS_HEAD_NORMS},
    {OST_HF_ATTENTION "k_norm.weight", "D", OST_HAS_HEAD_NORMS},
    {0},
};
static const ost_family_weight DENSE[] = {
    {OST_HF_MLP "gate_proj.weight", "FH"},
    {OST_HF_MLP "gate_proj.bias", "F", OST_HAS_MLP_BIAS},
    {OST_HF_MLP "up_proj.weight", "FH"},
    {OST_HF_MLP "up_proj.bias", "F", OST_HAS_MLP_BIAS},
    {OST_HF_MLP "down_proj.weight", "HF"},
    {OST_HF_MLP "down_proj.bias", "H", OST_HAS_MLP_BIAS},
    {0},
};
static const ost_family_weight NORMS[] = {
    {OST_HF_LAYER "input_layernorm.weight", "H"}, {OST_HF_LAYER "post_attention_layernorm.weight", "H"}, {0}};
static const ost_family_weight LAST[] = {{"model.norm.weight", "H"}, {OST_HF_HEAD, "VH"}, {0}};

static const ost_family_weight QWEN_SPARSE[] = {
    {OST_HF_EXPERT "gate_proj.weight", "XH"},
    {OST_HF_EXPERT "up_proj.weight", "XH"},
    {OST_HF_EXPERT "down_proj.weight", "HX"},
    {OST_HF_MLP "gate.weight", "EH"},
    {0},
};
static const ost_family_weight MIXTRAL_SPARSE[] = {
    {MIXTRAL_BLOCK "gate.weight", "EH"},
    {MIXTRAL_BLOCK "experts.#.w1.weight", "XH"},
    {MIXTRAL_BLOCK "experts.#.w2.weight", "HX"},
    {MIXTRAL_BLOCK "experts.#.w3.weight", "XH"},
    {0},
};
static const ost_mapping_rule MIXTRAL_SPELLING[] = {
    {OST_HF_MLP "gate.weight", {MIXTRAL_BLOCK "gate.weight"}},
    {OST_HF_EXPERT "gate_proj.weight", {MIXTRAL_BLOCK "experts.#.w1.weight"}},
    {OST_HF_EXPERT "down_proj.weight", {MIXTRAL_BLOCK "experts.#.w2.weight"}},
    {OST_HF_EXPERT "up_proj.weight", {MIXTRAL_BLOCK "experts.#.w3.weight"}},
};

static const ost_family FAMILIES[] = {
    {"llama", "LlamaForCausalLM", 0, ATTENTION_BIASES | OST_HAS_MLP_BIAS, .pairs_adjoin = true},
    {"mistral", "MistralForCausalLM", .pairs_adjoin = true},
    {"qwen2", "Qwen2ForCausalLM", OST_HAS_QKV_BIAS},
    {"qwen3", "Qwen3ForCausalLM", OST_HAS_HEAD_NORMS, ATTENTION_BIASES},
    {"mixtral", "MixtralForCausalLM", 0, 0, MIXTRAL_SPARSE, {OST_MAPPING_OF(MIXTRAL_SPELLING)}},
    {"qwen3_moe", "Qwen3MoeForCausalLM", OST_HAS_HEAD_NORMS, ATTENTION_BIASES, QWEN_SPARSE},
};

const ost_family *ost_family_named(const char *model_type) {
    for (size_t i = 0; model_type && i < OST_COUNT_OF(FAMILIES); i++) {
        if (strcmp(FAMILIES[i].model_type, model_type) == 0) {
            return &FAMILIES[i];
        }
    }
    return NULL;
}

static optstate_status check_sizes(const ost_family *family, const ost_model_sizes *sizes, optstate_error *error) {
    const struct {
        const char *key;
        int64_t size, most;
    } needed[] = {
        {"num_hidden_layers", sizes->layers, MOST_LAYERS},
        {"hidden_size", sizes->hidden, MOST_FEATURES},
        {"num_attention_heads", sizes->heads, MOST_HEADS},
        {"num_key_value_heads", sizes->key_value_heads, sizes->heads},
        {"head_dim", sizes->head_size, MOST_FEATURES},
        {"vocab_size", sizes->vocabulary, MOST_FEATURES},
        {"intermediate_size", family->sparse ? sizes->expert_intermediate : sizes->intermediate, MOST_FEATURES},
        {"num_experts", family->sparse ? sizes->experts : 1, OST_MOST_ROWS / 4 / (sizes->layers ? sizes->layers : 1)},
    };
    for (size_t i = 0; i < OST_COUNT_OF(needed); i++) {
        if (!needed[i].size) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "nothing gives the model's %s; pass --hf-config with a config.json that has it",
                            needed[i].key);
        }
        if (needed[i].size > needed[i].most) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the model's %s is %" PRId64 ", and may be %" PRId64 " at most", needed[i].key,
                            needed[i].size, needed[i].most);
        }
    }
    return sizes->heads % sizes->key_value_heads == 0
               ? OPTSTATE_OK
               : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "the config's num_attention_heads is no multiple of its num_key_value_heads");
}

/* A size that was passed over would get a default, which may be another model's. */
static optstate_status check_types(const ost_value *config, optstate_error *error) {
    const char *const *key = OST_WORDS("tie_word_embeddings", "num_hidden_layers", "hidden_size", "num_attention_heads",
                                       "num_key_value_heads", "head_dim", "vocab_size", "intermediate_size",
                                       "moe_intermediate_size", "num_experts", "num_local_experts");
    for (bool is_switch = true; *key; key++, is_switch = false) {
        const ost_value *value = ost_map_get(config, *key);
        if (value && value->kind != OPTSTATE_NONE && value->kind != (is_switch ? OPTSTATE_BOOLEAN : OPTSTATE_INT)) {
            char text[80];
            optstate_value_format(value, text, sizeof text);
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the config's %s is %s; write it as %s, without quotes", *key,
                            text, is_switch ? "true or false" : "a whole number with no point");
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_family_of(const ost_value *config, const ost_family **family, optstate_error *error) {
    const ost_model_sizes sizes = ost_model_sizes_of(config);
    if ((*family = ost_family_named(sizes.model_type))) {
        OST_TRY(check_types(config, error));
        return check_sizes(*family, &sizes, error);
    }
    ost_error_set(error, OPTSTATE_UNSUPPORTED, "the model_type %s is of no known family. These are known:",
                  sizes.model_type ? sizes.model_type : "(none)");
    for (size_t i = 0; i < OST_COUNT_OF(FAMILIES); i++) {
        ost_error_append(error, "%s %s", i ? "," : "", FAMILIES[i].model_type);
    }
    return OPTSTATE_UNSUPPORTED;
}

static bool block_has_name(const ost_family_weight *block, const char *name) {
    while (block && block->pattern && !ost_pattern_match(block->pattern, name, &(ost_captures){0})) {
        block++;
    }
    return block && block->pattern;
}

bool ost_family_has_name(const char *name) {
    const ost_family_weight *const blocks[] = {FIRST, ATTENTION, DENSE, NORMS, LAST};
    bool found = false;
    for (size_t i = 0; i < OST_COUNT_OF(blocks); i++) {
        found = found || block_has_name(blocks[i], name);
    }
    for (size_t i = 0; i < OST_COUNT_OF(FAMILIES); i++) {
        found = found || block_has_name(FAMILIES[i].sparse, name);
    }
    return found;
}

static bool is_dense_layer(const ost_value *config, int64_t layer) {
    const ost_value *dense = ost_map_get(config, "mlp_only_layers");
    const int64_t step = ost_value_int_or(ost_map_get(config, "decoder_sparse_step"), 1);
    bool found = step > 1 && (layer + 1) % step;
    for (size_t i = 0; i < ost_value_count(dense) && i < MOST_LAYERS; i++) {
        found |= ost_value_int_or(dense->items[i], -1) == layer;
    }
    return found;
}

bool ost_family_mixes_layers(const ost_value *config) {
    const ost_model_sizes sizes = ost_model_sizes_of(config);
    bool found = false;
    for (int64_t layer = 0; sizes.experts && layer < sizes.layers; layer++) {
        found = found || is_dense_layer(config, layer);
    }
    return found;
}

typedef struct listing {
    ost_arena *arena;
    ost_model_sizes sizes;
    unsigned traits;
    ost_value *weights;
} listing;

static bool list_weight(const listing *at, const ost_family_weight *weight, int64_t layer, int64_t expert) {
    static const char letters[] = "VHDQKFEX";
    const ost_model_sizes *sizes = &at->sizes;
    const int64_t lengths[] = {sizes->vocabulary,
                               sizes->hidden,
                               sizes->head_size,
                               sizes->heads * sizes->head_size,
                               sizes->key_value_heads * sizes->head_size,
                               sizes->intermediate,
                               sizes->experts,
                               sizes->expert_intermediate};
    int64_t shape[2];
    size_t ndim = 0;
    for (; weight->shape[ndim]; ndim++) {
        shape[ndim] = lengths[strchr(letters, weight->shape[ndim]) - letters];
    }
    ost_filled_name name;
    ost_pattern_fill(weight->pattern, &(ost_captures){{layer, expert}}, &name);
    return (weight->needs & ~at->traits) ||
           ost_map_set(at->arena, at->weights, name.text, ost_value_ints(at->arena, OPTSTATE_TUPLE, shape, ndim));
}

static bool is_experts(const ost_family_weight *weight) {
    return weight->pattern && ost_pattern_count_numbers(weight->pattern) == 2;
}

/* All weights of one expert come before those of the next. */
static bool list_block(const listing *at, const ost_family_weight *block, int64_t layer) {
    bool is_listed = true;
    while (is_listed && block->pattern) {
        const ost_family_weight *end = block + 1;
        while (is_experts(block) && is_experts(end)) {
            end++;
        }
        for (int64_t expert = 0; expert < (is_experts(block) ? at->sizes.experts : 1); expert++) {
            for (const ost_family_weight *weight = block; is_listed && weight < end; weight++) {
                is_listed = list_weight(at, weight, layer, expert);
            }
        }
        block = end;
    }
    return is_listed;
}

optstate_status ost_family_weights(ost_arena *arena, const ost_family *family, const ost_value *config,
                                   ost_value **weights, optstate_error *error) {
    const unsigned asked = (ost_value_int_or(ost_map_get(config, "attention_bias"), 0) ? ATTENTION_BIASES : 0) |
                           (ost_value_int_or(ost_map_get(config, "mlp_bias"), 0) ? OST_HAS_MLP_BIAS : 0);
    const listing at = {arena, ost_model_sizes_of(config), family->traits | (family->optional_traits & asked),
                        ost_value_new(arena, OPTSTATE_MAP)};
    OST_NEED(at.weights && list_block(&at, FIRST, 0), error);
    for (int64_t layer = 0; layer < at.sizes.layers; layer++) {
        const bool is_dense = !family->sparse || (family->sparse == QWEN_SPARSE && is_dense_layer(config, layer));
        OST_NEED(list_block(&at, ATTENTION, layer) && list_block(&at, is_dense ? DENSE : family->sparse, layer) &&
                     list_block(&at, NORMS, layer),
                 error);
    }
    OST_NEED(list_block(&at, LAST, 0), error);
    *weights = at.weights;
    return OPTSTATE_OK;
}

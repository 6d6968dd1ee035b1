#include "training/layout/megatron_args.h"

#include <math.h>
#include <string.h>

#include "base/text.h"
#include "training/layout/family.h"

#define MOST_LISTED_LAYERS 4096

/* Each of these changes what the model computes, in a way that no known family's config can say. An argument that a
 * release lacks has its plain value. */
static const struct {
    const char *name;
    const char *text; /* its plain value, if that is a text */
    double number;    /* otherwise; None and False count as that too */
} PLAIN[] = {
    {"normalization", "RMSNorm"},
    {"position_embedding_type", "rope"},
    {"rope_type", "rope"},
    {"softmax_type", "vanilla"},
    {"moe_router_score_function", "softmax"},
    {"rotary_percent", .number = 1},
    {"moe_router_topk_scaling_factor", .number = 1},
    {"rotary_interleaved"},
    {"no_rope_freq"},
    {"mrope_section"},
    {"layernorm_zero_centered_gamma"},
    {"apply_layernorm_1p"},
    {"apply_residual_connection_post_layernorm"},
    {"glu_linear_offset"},
    {"activation_func_clamp_value"},
    {"qk_l2_norm"},
    {"softmax_scale"},
    {"attention_output_gate"},
    {"multi_latent_attention"},
    {"experimental_attention_variant"},
    {"window_attn_skip_freq"},
    {"use_mup"},
    {"is_hybrid_model"},
    {"hybrid_layer_pattern"},
    {"hybrid_override_pattern"},
    {"heterogeneous_layers_config_path"},
    {"moe_shared_expert_intermediate_size"},
    {"moe_router_group_topk"},
    {"moe_router_enable_expert_bias"},
    {"moe_apply_probs_on_input"},
    {"moe_latent_size"},
    {"moe_mlp_glu_interleave_size"},
};

/* A config's key, and the arguments that give it, the newest name first. */
static const char *const COPIED[][3] = {
    {"hidden_size", "hidden_size"},
    {"intermediate_size", "ffn_hidden_size"},
    {"num_hidden_layers", "num_layers"},
    {"num_attention_heads", "num_attention_heads"},
    {"head_dim", "kv_channels"},
    {"max_position_embeddings", "max_position_embeddings"},
    {"rms_norm_eps", "layernorm_epsilon", "norm_epsilon"},
};

static ost_value *given(const ost_value *map, const char *key) {
    ost_value *value = key ? ost_map_get(map, key) : NULL;
    return ost_value_is(value, OPTSTATE_NONE) ? NULL : value;
}

static int64_t count_of(const ost_value *args, const char *name) {
    return ost_value_int_or(ost_map_get(args, name), 0);
}

static double number_of(const ost_value *value, double fallback) {
    return ost_value_is(value, OPTSTATE_BOOLEAN) ? (double)value->integer : ost_value_number_or(value, fallback);
}

static optstate_status refuse_argument(const ost_value *args, const char *name, optstate_error *error) {
    char text[80] = "absent";
    if (ost_map_get(args, name)) {
        optstate_value_format(ost_map_get(args, name), text, sizeof text);
    }
    return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                    "the model is of no known family, since Megatron's argument %s is %s. It converts only under its "
                    "own names, as with --to safetensors or --to megatron",
                    name, text);
}

static optstate_status check_plain(const ost_value *args, optstate_error *error) {
    for (size_t i = 0; i < OST_COUNT_OF(PLAIN); i++) {
        const ost_value *value = given(args, PLAIN[i].name);
        const bool applies = count_of(args, "num_experts") || !ost_starts_with(PLAIN[i].name, "moe_");
        if (value && applies &&
            (PLAIN[i].text ? !ost_value_is_string(value, PLAIN[i].text) : number_of(value, NAN) != PLAIN[i].number)) {
            return refuse_argument(args, PLAIN[i].name, error);
        }
    }
    if (count_of(args, "use_rope_scaling") && given(args, "rotary_seq_len_interpolation_factor")) {
        return refuse_argument(args, "rotary_seq_len_interpolation_factor", error);
    }
    /* Mixtral always takes the softmax over the chosen experts. */
    if (count_of(args, "num_experts") && !count_of(args, "qk_layernorm") && count_of(args, "moe_router_pre_softmax")) {
        return refuse_argument(args, "moe_router_pre_softmax", error);
    }
    return count_of(args, "swiglu") ? OPTSTATE_OK : refuse_argument(args, "swiglu", error);
}

static const char *model_type_of(const ost_value *args) {
    if (count_of(args, "num_experts")) {
        return count_of(args, "qk_layernorm") ? "qwen3_moe" : "mixtral";
    }
    return count_of(args, "qk_layernorm")                                         ? "qwen3"
           : count_of(args, "add_qkv_bias") && !count_of(args, "add_bias_linear") ? "qwen2"
           : given(args, "window_size")                                           ? "mistral"
                                                                                  : "llama";
}

/* A real tokenizer decides the size whatever --vocab-size says, and then only the padding shows whether they agree. */
static ost_value *vocabulary_of(const ost_value *args) {
    const char *tokenizer = ost_value_as_string(ost_map_get(args, "tokenizer_type"));
    const int64_t size = count_of(args, "vocab_size"), padded = count_of(args, "padded_vocab_size");
    const double multiple =
        (double)count_of(args, "make_vocab_size_divisible_by") * (double)count_of(args, "tensor_model_parallel_size");
    const bool is_used = !tokenizer || ost_starts_with(tokenizer, "Null");
    return size > 0 && (is_used || (double)padded - (double)size < multiple) ? given(args, "vocab_size") : NULL;
}

typedef struct builder {
    ost_arena *arena;
    const ost_value *args;
    ost_value *config;
    bool failed;
} builder;

static void put(builder *at, const char *key, ost_value *value) {
    at->failed |= !ost_map_set(at->arena, at->config, key, value);
}

/* Takes NULL for an argument that is absent. */
static void copy(builder *at, const char *key, ost_value *value) {
    if (value) {
        put(at, key, value);
    }
}

static void put_rotary(builder *at) {
    ost_arena *arena = at->arena;
    const ost_value *base = given(at->args, "rotary_base");
    ost_value *stretch = given(at->args, "rotary_seq_len_interpolation_factor");
    put(at, "rope_theta", ost_value_float(arena, ost_value_number_or(base, 10000)));
    if (!stretch && !count_of(at->args, "use_rope_scaling")) {
        return;
    }
    builder scaling = {arena, at->args, ost_value_new(arena, OPTSTATE_MAP)};
    const ost_value *factor = stretch ? stretch : given(at->args, "rope_scaling_factor");
    put(&scaling, "rope_type", ost_value_string(arena, stretch ? "linear" : "llama3"));
    put(&scaling, "factor", ost_value_float(arena, ost_value_number_or(factor, OST_MEGATRON_LLAMA3_FACTOR)));
    if (!stretch) { /* Megatron has these as constants. */
        put(&scaling, "low_freq_factor", ost_value_float(arena, 1));
        put(&scaling, "high_freq_factor", ost_value_float(arena, 4));
        put(&scaling, "original_max_position_embeddings", ost_value_int(arena, 8192));
    }
    put(at, "rope_scaling", scaling.failed ? NULL : scaling.config);
}

/* Megatron counts the earlier tokens in a window, and transformers the token itself too. */
static void put_window(builder *at, const char *model_type) {
    ost_arena *arena = at->arena;
    const int64_t earlier = ost_value_int_or(ost_value_item(given(at->args, "window_size"), 0), -1);
    const bool has_window = earlier >= 0 && earlier < INT32_MAX;
    if (strcmp(model_type, "llama") != 0) {
        put(at, "sliding_window", has_window ? ost_value_int(arena, earlier + 1) : ost_value_new(arena, OPTSTATE_NONE));
    }
    if (has_window && ost_starts_with(model_type, "qwen")) {
        put(at, "use_sliding_window", ost_value_bool(arena, true));
        put(at, "max_window_layers", ost_value_int(arena, 0));
    }
}

static ost_value *dense_layers_of(ost_arena *arena, const ost_value *args) {
    const ost_value *pattern = given(args, "moe_layer_freq");
    const int64_t step = ost_value_int_or(pattern, 1), layers = count_of(args, "num_layers");
    ost_value *dense = ost_value_new(arena, OPTSTATE_LIST);
    for (int64_t layer = 0; layer < layers && layer < MOST_LISTED_LAYERS; layer++) {
        const bool is_dense = step > 1 ? layer % step : !ost_value_int_or(ost_value_item(pattern, (size_t)layer), 1);
        if (is_dense && !ost_list_append(arena, dense, ost_value_int(arena, layer))) {
            return NULL;
        }
    }
    return dense;
}

static void put_experts(builder *at, bool is_qwen) {
    const ost_value *args = at->args;
    ost_value *size = given(args, "moe_ffn_hidden_size");
    copy(at, is_qwen ? "num_experts" : "num_local_experts", given(args, "num_experts"));
    copy(at, is_qwen ? "moe_intermediate_size" : "intermediate_size", size ? size : given(args, "ffn_hidden_size"));
    copy(at, "num_experts_per_tok", given(args, "moe_router_topk"));
    if (is_qwen) {
        put(at, "norm_topk_prob", ost_value_bool(at->arena, !count_of(args, "moe_router_pre_softmax")));
        put(at, "mlp_only_layers", dense_layers_of(at->arena, args));
    }
}

optstate_status ost_megatron_args_config(ost_arena *arena, const ost_value *args, ost_value **config,
                                         optstate_error *error) {
    OST_TRY(check_plain(args, error));
    const ost_family *family = ost_family_named(model_type_of(args));
    builder at = {arena, args, ost_value_new(arena, OPTSTATE_MAP)};
    ost_value *classes = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(at.config && ost_list_append(arena, classes, ost_value_string(arena, family->architecture)), error);
    put(&at, "architectures", classes);
    put(&at, "model_type", ost_value_string(arena, family->model_type));
    put(&at, "hidden_act", ost_value_string(arena, "silu"));
    copy(&at, "vocab_size", vocabulary_of(args));
    for (size_t i = 0; i < OST_COUNT_OF(COPIED); i++) {
        copy(&at, COPIED[i][0], given(args, COPIED[i][given(args, COPIED[i][1]) ? 1 : 2]));
    }
    copy(&at, "num_key_value_heads",
         given(args, count_of(args, "group_query_attention") ? "num_query_groups" : "num_attention_heads"));
    put(&at, "tie_word_embeddings", ost_value_bool(arena, !count_of(args, "untie_embeddings_and_output_weights")));
    if (count_of(args, "add_bias_linear")) {
        put(&at, "attention_bias", ost_value_bool(arena, true));
        put(&at, "mlp_bias", ost_value_bool(arena, true));
    }
    put_rotary(&at);
    put_window(&at, family->model_type);
    if (family->sparse) {
        put_experts(&at, count_of(args, "qk_layernorm"));
    }
    /* Left out, they would be those of the family's first model, and the tokenizer may be any. */
    put(&at, "bos_token_id", ost_value_new(arena, OPTSTATE_NONE));
    put(&at, "eos_token_id", ost_value_new(arena, OPTSTATE_NONE));
    OST_NEED(!at.failed, error);
    *config = at.config;
    return OPTSTATE_OK;
}

static bool says(const ost_value *config, const char *key) {
    return ost_map_get(config, key) || (ost_starts_with(key, "rope_") && given(config, "rope_parameters")) ||
           (ost_ends_with(key, "_experts") && ost_model_sizes_of(config).experts);
}

ost_value *ost_megatron_args_complete(ost_arena *arena, const ost_value *own, const ost_value *config) {
    builder at = {arena, NULL, ost_value_copy(arena, config)};
    for (size_t i = 0; at.config && i < own->count; i++) {
        const ost_value *value = own->items[i];
        const bool is_empty = value->kind == OPTSTATE_NONE || (ost_value_is_container(value) && !value->count);
        copy(&at, own->keys[i]->text, is_empty || says(config, own->keys[i]->text) ? NULL : own->items[i]);
    }
    return at.failed ? NULL : at.config;
}

/* Up to release 0.18, pretrain_gpt.py drops the factor of linear scaling too. */
const char *ost_megatron_args_in_doubt(const ost_value *args, const ost_value *config) {
    const char *llama3 = "rope_scaling_factor", *linear = "rotary_seq_len_interpolation_factor";
    if (says(config, "rope_scaling")) {
        return NULL;
    }
    if (count_of(args, "use_rope_scaling")) {
        return number_of(given(args, llama3), OST_MEGATRON_LLAMA3_FACTOR) != OST_MEGATRON_LLAMA3_FACTOR ? llama3 : NULL;
    }
    return number_of(given(args, linear), 1) != 1 ? linear : NULL;
}

static double llama3_factor(const ost_value *config) {
    const bool is_scaled = ost_value_is_string(ost_rotary_setting(config, "rope_type"), "llama3");
    return is_scaled ? number_of(ost_rotary_setting(config, "factor"), NAN) : 1;
}

/* NaN stands for a setting that a config leaves out. */
static optstate_status compare(const char *key, double trained, double asked, optstate_error *error) {
    return isnan(trained) || isnan(asked) || trained == asked
               ? OPTSTATE_OK
               : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "the config's %s is %.9g, but by Megatron's arguments the model was trained with %.9g. "
                          "Correct the config",
                          key, asked, trained);
}

optstate_status ost_megatron_args_check(ost_arena *arena, const ost_value *args, const ost_value *config,
                                        optstate_error *error) {
    static const char *const keys[] = {"num_hidden_layers", "num_attention_heads", "rms_norm_eps",
                                       "num_experts_per_tok", "norm_topk_prob"};
    ost_value *own = NULL;
    OST_TRY(ost_megatron_args_config(arena, args, &own, error));
    const char *doubt = ost_megatron_args_in_doubt(args, config);
    if (doubt) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "Megatron's argument %s is %g, but the files do not show whether the model got it: "
                        "pretrain_gpt.py never passes on Llama 3's factor, which then is %d, and passes on a linear "
                        "one only from release 0.19. Pass --hf-config with the rope_scaling that was in effect",
                        doubt, number_of(given(args, doubt), NAN), OST_MEGATRON_LLAMA3_FACTOR);
    }
    for (size_t i = 0; i < OST_COUNT_OF(keys); i++) {
        OST_TRY(compare(keys[i], number_of(given(own, keys[i]), NAN), number_of(given(config, keys[i]), NAN), error));
    }
    const ost_model_sizes trained = ost_model_sizes_of(own), asked = ost_model_sizes_of(config);
    OST_TRY(compare("num_key_value_heads", (double)trained.key_value_heads, (double)asked.key_value_heads, error));
    OST_TRY(compare("tie_word_embeddings", trained.is_tied, asked.is_tied, error));
    /* A larger one only keeps some of the padding. */
    OST_TRY(compare("vocab_size", (double)trained.vocabulary,
                    asked.vocabulary && asked.vocabulary < trained.vocabulary ? (double)asked.vocabulary : NAN, error));
    const bool is_stock = count_of(args, "use_rope_scaling") && llama3_factor(config) == OST_MEGATRON_LLAMA3_FACTOR;
    OST_TRY(compare("factor of llama3 scaling", is_stock ? NAN : llama3_factor(own), llama3_factor(config), error));
    return compare("rope_theta", number_of(ost_rotary_setting(own, "rope_theta"), NAN),
                   number_of(ost_rotary_setting(config, "rope_theta"), NAN), error);
}

/* A config.json as Megatron's arguments: the reverse of training/layout/megatron_args.h. */
#include <math.h>
#include <string.h>

#include "formats/megatron/write/writer.h"
#include "training/layout/megatron_args.h"

typedef struct builder {
    ost_megatron_job *job;
    ost_arena *arena;
    const ost_value *config;
    ost_model_sizes sizes;
    ost_buffer advice;     /* the arguments that the user must give the new run */
    const char *cause;     /* what the config has that no argument says, or NULL */
    const char *way_round; /* the argument that the user may set in its place */
    bool failed;
} builder;

/* --use-checkpoint-args restores the model's other arguments. */
static const char *const NOT_RESTORED[] = {"layernorm_epsilon",
                                           "qk_layernorm",
                                           "use_rope_scaling",
                                           "rope_scaling_factor",
                                           "window_size",
                                           "rotary_seq_len_interpolation_factor",
                                           NULL};
/* These do not change what the model computes, or have a second name. */
static const char *const NOT_COMPARED[] = {"max_position_embeddings", "vocab_size", "group_query_attention",
                                           "norm_epsilon", NULL};

static bool is_off(const ost_value *value) {
    return !value || value->kind == OPTSTATE_NONE || (value->kind == OPTSTATE_BOOLEAN && !value->integer);
}

static bool is_same(const ost_value *a, const ost_value *b) {
    return (is_off(a) && is_off(b)) || ost_value_number_or(a, NAN) == ost_value_number_or(b, NAN) ||
           (a && b && ost_value_equal(a, b));
}

static bool needs_advice(const builder *at, const char *name, const ost_value *value) {
    const ost_value *like = at->job->like.args;
    if (!like) {
        return !is_off(value) && ost_is_among(name, NOT_RESTORED);
    }
    /* Without this switch, each head has a key of its own whatever num_query_groups says. */
    const bool has_no_groups =
        strcmp(name, "num_query_groups") == 0 && is_off(ost_map_get(like, "group_query_attention"));
    const ost_value *theirs = ost_map_get(like, has_no_groups ? "num_attention_heads" : name);
    theirs = !theirs && strcmp(name, "layernorm_epsilon") == 0 ? ost_map_get(like, "norm_epsilon") : theirs;
    return !ost_is_among(name, NOT_COMPARED) && !is_same(value, theirs);
}

static void put(builder *at, const char *name, ost_value *value) {
    if (ost_megatron_arg_is_set(at->job, name)) {
        return;
    }
    at->failed |= !ost_map_set(at->arena, at->job->args, name, value);
    if (value && needs_advice(at, name, value)) {
        ost_buffer_printf(&at->advice, "%s%s=", at->advice.size ? ", " : "", name);
        ost_value_format(&at->advice, value, 200);
    }
}

static void put_int(builder *at, const char *name, int64_t integer) {
    put(at, name, ost_value_int(at->arena, integer));
}

static void put_bool(builder *at, const char *name, bool boolean) {
    put(at, name, ost_value_bool(at->arena, boolean));
}

static void put_none(builder *at, const char *name) {
    put(at, name, ost_value_new(at->arena, OPTSTATE_NONE));
}

/* What the config leaves out stays as --like has it, or out. */
static void copy(builder *at, const char *name, ost_value *value) {
    if (!is_off(value)) {
        put(at, name, value);
    }
}

static void refuse(builder *at, const char *cause, const char *way_round) {
    if (!ost_megatron_arg_is_set(at->job, way_round)) {
        at->cause = cause;
        at->way_round = way_round;
    }
}

static bool has_weight(const builder *at, const char *ending) {
    bool found = false;
    for (size_t i = 0; !found && i < at->job->weights->count; i++) {
        found = ost_ends_with(at->job->weights->keys[i]->text, ending);
    }
    return found;
}

static void put_sizes(builder *at) {
    put_int(at, "num_layers", at->sizes.layers);
    put_int(at, "hidden_size", at->sizes.hidden);
    put_int(at, "num_attention_heads", at->sizes.heads);
    put_bool(at, "group_query_attention", true);
    put_int(at, "num_query_groups", at->sizes.key_value_heads);
    put_int(at, "kv_channels", at->sizes.head_size);
    copy(at, "ffn_hidden_size", ost_map_get(at->config, "intermediate_size"));
    copy(at, "vocab_size", ost_map_get(at->config, "vocab_size"));
    copy(at, "max_position_embeddings", ost_map_get(at->config, "max_position_embeddings"));
    put_bool(at, "untie_embeddings_and_output_weights", has_weight(at, "output_layer.weight"));
}

static void put_modules(builder *at) {
    const ost_value *activation = ost_map_get(at->config, "hidden_act");
    const bool has_biases = has_weight(at, "linear_proj.bias");
    put(at, "normalization", ost_value_string(at->arena, "RMSNorm"));
    copy(at, "layernorm_epsilon", ost_map_get(at->config, "rms_norm_eps"));
    copy(at, "norm_epsilon", ost_map_get(at->config, "rms_norm_eps"));
    put_bool(at, "swiglu", true);
    put_bool(at, "qk_layernorm", has_weight(at, "q_layernorm.weight"));
    put_bool(at, "add_bias_linear", has_biases);
    put_bool(at, "add_qkv_bias", has_weight(at, "linear_qkv.bias"));
    if (activation && !ost_is_among(ost_value_as_string(activation), OST_WORDS("silu", "swish"))) {
        refuse(at, "a hidden_act other than silu", "swiglu");
    }
    if (has_biases != has_weight(at, "linear_fc2.bias")) {
        refuse(at, "biases in only one of attention's output and the MLP", "add_bias_linear");
    }
}

static double rotary_number(const builder *at, const char *key) {
    return ost_value_number_or(ost_rotary_setting(at->config, key), NAN);
}

static void put_rotary(builder *at) {
    const ost_value *kind = ost_rotary_setting(at->config, "rope_type");
    const char *type = ost_value_as_string(kind ? kind : ost_rotary_setting(at->config, "type"));
    const double base = rotary_number(at, "rope_theta"), fraction = rotary_number(at, "partial_rotary_factor");
    /* Megatron has Llama 3's other numbers as constants. */
    const bool is_llama3 = ost_is_among(type, OST_WORDS("llama3")) && rotary_number(at, "low_freq_factor") == 1 &&
                           rotary_number(at, "high_freq_factor") == 4 &&
                           rotary_number(at, "original_max_position_embeddings") == 8192;
    put(at, "position_embedding_type", ost_value_string(at->arena, "rope"));
    put(at, "rotary_percent", ost_value_float(at->arena, isnan(fraction) ? 1 : fraction));
    put_bool(at, "rotary_interleaved", false);
    if (base > 0 && base < 1e18 && base == floor(base)) {
        put_int(at, "rotary_base", (int64_t)base);
    } else {
        copy(at, "rotary_base", ost_rotary_setting(at->config, "rope_theta"));
    }
    put_bool(at, "use_rope_scaling", is_llama3);
    if (is_llama3) {
        ost_value *factor = ost_rotary_setting(at->config, "factor");
        copy(at, "rope_scaling_factor", factor);
        if (ost_value_number_or(factor, NAN) != OST_MEGATRON_LLAMA3_FACTOR) {
            refuse(at, "a factor of Llama 3's RoPE scaling that pretrain_gpt.py does not pass on",
                   "rope_scaling_factor");
        }
    }
    if (ost_is_among(type, OST_WORDS("linear"))) {
        copy(at, "rotary_seq_len_interpolation_factor", ost_rotary_setting(at->config, "factor"));
    } else {
        put_none(at, "rotary_seq_len_interpolation_factor");
    }
    if (type && !is_llama3 && !ost_is_among(type, OST_WORDS("default", "linear"))) {
        refuse(at, "a scaling of RoPE other than linear or Llama 3's", "position_embedding_type");
    }
}

/* transformers counts the token itself in a window, and Megatron does not. Qwen's first layers have none. */
static void put_window(builder *at) {
    const int64_t window = ost_value_int_or(ost_map_get(at->config, "sliding_window"), 0);
    const bool is_qwen = at->sizes.model_type && ost_starts_with(at->sizes.model_type, "qwen");
    const int64_t first_layer = is_qwen ? ost_value_int_or(ost_map_get(at->config, "max_window_layers"), 0) : 0;
    if (window < 1 || first_layer >= at->sizes.layers ||
        (is_qwen && is_off(ost_map_get(at->config, "use_sliding_window")))) {
        put_none(at, "window_size");
        return;
    }
    put(at, "window_size", ost_value_ints(at->arena, OPTSTATE_TUPLE, (int64_t[]){window - 1, 0}, 2));
    if (first_layer > 0) {
        refuse(at, "a sliding window in only some layers", "window_attn_skip_freq");
    }
}

/* Layers are stacked under the number 1, and have keys of their own under a list. */
static ost_value *sparse_layers_of(const builder *at) {
    if (ost_map_get(at->job->weights, "decoder.layers.mlp.router.weight")) {
        return ost_value_int(at->arena, 1);
    }
    ost_value *list = ost_value_new(at->arena, OPTSTATE_LIST);
    for (size_t layer = 0; layer < (size_t)at->sizes.layers && layer < at->job->weights->count; layer++) {
        const char *router = ost_arena_printf(at->arena, "decoder.layers.%zu.mlp.router.weight", layer);
        if (!router || !ost_list_append(at->arena, list,
                                        ost_value_int(at->arena, ost_map_get(at->job->weights, router) != NULL))) {
            return NULL;
        }
    }
    return list;
}

static void put_experts(builder *at) {
    if (!has_weight(at, "router.weight")) {
        put_none(at, "num_experts");
        return;
    }
    const bool is_qwen = ost_is_among(at->sizes.model_type, OST_WORDS("qwen3_moe"));
    put_int(at, "num_experts", at->sizes.experts);
    put_int(at, "moe_ffn_hidden_size", at->sizes.expert_intermediate);
    copy(at, "moe_router_topk", ost_map_get(at->config, "num_experts_per_tok"));
    put_bool(at, "moe_router_pre_softmax", is_qwen && is_off(ost_map_get(at->config, "norm_topk_prob")));
    put(at, "moe_layer_freq", sparse_layers_of(at));
}

/* The arguments of --like may build a model with the same weights that computes something else. One who sets arguments
 * has a model of their own. */
static optstate_status refuse_other_model(const ost_megatron_job *job, optstate_error *error) {
    ost_value *config;
    const optstate_status status = job->like.args && !job->was_megatron && !job->source.args
                                       ? ost_megatron_args_config(job->arena, job->args, &config, error)
                                       : OPTSTATE_OK;
    if (status == OPTSTATE_UNSUPPORTED) {
        ost_error_prefix(error, "--like needs a run of the source's model. In the one given");
    }
    return status;
}

static optstate_status conclude(builder *at, optstate_error *error) {
    OST_NEED(!at->failed && !at->advice.failed, error);
    if (at->cause) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "the model has %s, so Megatron's stock model would compute something else. If the new run "
                        "builds the right one, say what its argument is with --set " OST_MEGATRON_ARGS "/%s=VALUE",
                        at->cause, at->way_round);
    }
    OST_TRY(refuse_other_model(at->job, error));
    if (!at->advice.size) {
        return OPTSTATE_OK;
    }
    return ost_state_warn(at->job->state, error, "%s: %s",
                          at->job->like.args
                              ? "the model differs from that of --like, so the new run needs other arguments"
                              : "the new run gets the model from --use-checkpoint-args, but for these arguments",
                          ost_buffer_string(&at->advice));
}

optstate_status ost_megatron_add_model_args(ost_megatron_job *job, optstate_error *error) {
    builder at = {job, job->arena, job->config, ost_model_sizes_of(job->config)};
    if (!at.sizes.layers || !at.sizes.hidden || !at.sizes.heads) {
        return OPTSTATE_OK;
    }
    put_sizes(&at);
    put_modules(&at);
    put_rotary(&at);
    put_window(&at);
    put_experts(&at);
    const optstate_status status = conclude(&at, error);
    ost_buffer_release(&at.advice);
    return status;
}

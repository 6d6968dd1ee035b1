#include "training/layout/sizes.h"

#include "training/layout/megatron_args.h"

optstate_status ost_model_config(ost_state *state, const ost_value **config, optstate_error *error) {
    *config = state->hf_config ? state->hf_config : ost_map_get(state->record, OST_RECORDED_CONFIG);
    *config = ost_value_is(*config, OPTSTATE_MAP) ? *config : NULL;
    const ost_value *args = ost_tree_find(state->root, OST_MEGATRON_ARGS);
    ost_value *derived = NULL;
    const optstate_status status = args ? ost_megatron_args_config(&state->arena, args, &derived, NULL) : OPTSTATE_OK;
    OST_NEED(status != OPTSTATE_NO_MEMORY, error);
    if (derived && !ost_megatron_args_in_doubt(args, *config)) {
        OST_NEED(*config = *config ? ost_megatron_args_complete(&state->arena, derived, *config) : derived, error);
    }
    return OPTSTATE_OK;
}

static int64_t size_or(const ost_value *config, const char *key, int64_t fallback) {
    const int64_t size = ost_value_int_or(ost_map_get(config, key), 0);
    return size > 0 ? size : fallback;
}

ost_model_sizes ost_model_sizes_of(const ost_value *config) {
    const int64_t hidden = size_or(config, "hidden_size", 0), heads = size_or(config, "num_attention_heads", 0);
    const int64_t intermediate = size_or(config, "intermediate_size", 0);
    return (ost_model_sizes){
        .model_type = ost_value_as_string(ost_map_get(config, "model_type")),
        .layers = size_or(config, "num_hidden_layers", 0),
        .hidden = hidden,
        .heads = heads,
        .key_value_heads = size_or(config, "num_key_value_heads", heads),
        .head_size = size_or(config, "head_dim", heads ? hidden / heads : 0),
        .vocabulary = size_or(config, "vocab_size", 0),
        .intermediate = intermediate,
        .experts = size_or(config, "num_local_experts", size_or(config, "num_experts", 0)),
        .expert_intermediate = size_or(config, "moe_intermediate_size", intermediate),
        .is_tied = ost_value_int_or(ost_map_get(config, "tie_word_embeddings"), false),
    };
}

ost_value *ost_rotary_setting(const ost_value *config, const char *key) {
    const ost_value *const places[] = {ost_map_get(config, "rope_scaling"), ost_map_get(config, "rope_parameters"),
                                       config};
    for (size_t i = 0; i < OST_COUNT_OF(places); i++) {
        ost_value *value = ost_map_get(places[i], key);
        if (value && value->kind != OPTSTATE_NONE) {
            return value;
        }
    }
    return NULL;
}

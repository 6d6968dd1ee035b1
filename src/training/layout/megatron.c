/* Megatron-Core's GPT model, as its checkpoints have it. */
#include "training/layout/pattern.h"
#include "training/layout/trainers.h"

#define LAYERS "decoder.layers."
#define LAYER LAYERS "#."
#define ATTENTION LAYER "self_attention."
#define EXPERTS LAYER "mlp.experts.experts."

/* Layers that are all alike are stacked. */
static const ost_mapping_rule STACKS[] = {
    {"*._extra_state"},
    {LAYERS "self_attention.*", {ATTENTION "*"}},
    {LAYERS "mlp.*", {LAYER "mlp.*"}},
    {LAYERS "input_layernorm.*", {LAYER "input_layernorm.*"}},
    {LAYERS "pre_mlp_layernorm.*", {LAYER "pre_mlp_layernorm.*"}},
};

static const ost_mapping_rule WEIGHTS[] = {
    {"embedding.word_embeddings.weight", {OST_HF_EMBEDDING}, .flags = OST_RULE_PADDED},
    {ATTENTION "linear_qkv.layer_norm_weight", {OST_HF_LAYER "input_layernorm.weight"}},
    {LAYER "input_layernorm.weight", {OST_HF_LAYER "input_layernorm.weight"}, .flags = OST_RULE_VARIANT},
    {ATTENTION "linear_qkv.*",
     {OST_HF_ATTENTION "q_proj.*", OST_HF_ATTENTION "k_proj.*", OST_HF_ATTENTION "v_proj.*"},
     OST_BY_KEY_HEAD},
    {ATTENTION "linear_proj.*", {OST_HF_ATTENTION "o_proj.*"}},
    {ATTENTION "q_layernorm.weight", {OST_HF_ATTENTION "q_norm.weight"}},
    {ATTENTION "k_layernorm.weight", {OST_HF_ATTENTION "k_norm.weight"}},
    {LAYER "mlp.linear_fc1.layer_norm_weight", {OST_HF_LAYER "post_attention_layernorm.weight"}},
    /* Transformer Engine's name in a layer with experts. */
    {LAYER "pre_mlp_layernorm.weight", {OST_HF_LAYER "post_attention_layernorm.weight"}, .flags = OST_RULE_VARIANT},
    {LAYER "mlp.linear_fc1.*", {OST_HF_MLP "gate_proj.*", OST_HF_MLP "up_proj.*"}},
    {LAYER "mlp.linear_fc2.*", {OST_HF_MLP "down_proj.*"}},
    {LAYER "mlp.router.weight", {OST_HF_MLP "gate.weight"}},
    {EXPERTS "linear_fc1.weight", {OST_HF_EXPERT "gate_proj.weight", OST_HF_EXPERT "up_proj.weight"}},
    {EXPERTS "linear_fc2.weight", {OST_HF_EXPERT "down_proj.weight"}},
    {"decoder.final_layernorm.weight", {"model.norm.weight"}},
    {"output_layer.weight", {OST_HF_HEAD}, .flags = OST_RULE_PADDED},
};

static const ost_mapping_rule TIED_HEAD[] = {{OST_HF_HEAD}};

static optstate_status to_hf(const ost_known_model *model, optstate_error *error) {
    const ost_mapping weights = {OST_MAPPING_OF(WEIGHTS), "Megatron", ost_model_sizes_of(model->config)};
    OST_TRY(ost_mapping_to_hf(&(ost_mapping){OST_MAPPING_OF(STACKS)}, model->rows, error));
    return ost_mapping_to_hf(&weights, model->rows, error);
}

/* The keys of `like` as they are with a number for each layer. */
static optstate_status number_layers(ost_arena *arena, const ost_value *like, int64_t layers, ost_value **numbered,
                                     bool *is_stacked, optstate_error *error) {
    OST_NEED(*numbered = ost_value_new(arena, OPTSTATE_MAP), error);
    for (size_t i = 0; i < ost_value_count(like); i++) {
        const char *key = ost_value_as_string(like->keys[i]);
        ost_captures captures;
        if (key && ost_pattern_match(LAYER "*", key, &captures)) {
            *is_stacked = false;
            OST_NEED(ost_map_put(arena, *numbered, like->keys[i], like->keys[i]), error);
        } else if (key && ost_pattern_match(LAYERS "*_layernorm.weight", key, &captures)) {
            for (captures.numbers[0] = 0; captures.numbers[0] < layers; captures.numbers[0]++) {
                ost_filled_name name;
                ost_pattern_fill(LAYER "*_layernorm.weight", &captures, &name);
                OST_NEED(ost_map_set(arena, *numbered, name.text, like->keys[i]), error);
            }
        }
    }
    return OPTSTATE_OK;
}

static optstate_status from_hf(const ost_known_model *model, const ost_layout_target *target, optstate_error *error) {
    ost_mapping weights = {OST_MAPPING_OF(WEIGHTS), "Megatron", ost_model_sizes_of(model->config)};
    bool is_stacked = !ost_family_mixes_layers(model->config);
    ost_value *like = NULL;
    OST_TRY(number_layers(&model->rows->state->arena, target->like_weights, weights.sizes.layers, &like, &is_stacked,
                          error));
    weights.like_weights = weights.like_states = like;
    OST_TRY(weights.sizes.is_tied ? ost_mapping_to_hf(&(ost_mapping){OST_MAPPING_OF(TIED_HEAD)}, model->rows, error)
                                  : OPTSTATE_OK);
    OST_TRY(ost_mapping_from_hf(&weights, model->rows, error));
    return is_stacked ? ost_mapping_from_hf(&(ost_mapping){OST_MAPPING_OF(STACKS)}, model->rows, error) : OPTSTATE_OK;
}

static const char *const MARKS[] = {"*self_attention.linear_*", "embedding.word_embeddings.weight",
                                    "decoder.layers.*linear_fc*", "decoder.final_layernorm.weight", NULL};

const ost_trainer_layout ost_megatron_layout = {"Megatron", "*self_attention.linear_qkv.*", MARKS, to_hf, from_hf};

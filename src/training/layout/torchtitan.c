/* torchtitan's Llama and Qwen3. The variants are the fused forms, and the names of releases 0.1 and 0.2. */
#include "training/layout/trainers.h"

#define LAYER "layers.#."
#define ATTENTION LAYER "attention."
#define EXPERTS LAYER "moe.routed_experts.inner_experts."
#define OLD_EXPERTS LAYER "moe.experts."

static const ost_mapping_rule WEIGHTS[] = {
    {"tok_embeddings.weight", {OST_HF_EMBEDDING}},
    /* A hook splits this one parameter's weight when it is saved, and nothing splits its state. */
    {ATTENTION "qkv_linear.wqkv.*",
     {OST_HF_ATTENTION "q_proj.*", OST_HF_ATTENTION "k_proj.*", OST_HF_ATTENTION "v_proj.*"},
     OST_BY_KEY_HEAD,
     OST_RULE_ROTARY | OST_RULE_STATES},
    {ATTENTION "qkv_linear.wq.*", {OST_HF_ATTENTION "q_proj.*"}, .flags = OST_RULE_ROTARY},
    {ATTENTION "qkv_linear.wk.*", {OST_HF_ATTENTION "k_proj.*"}, .flags = OST_RULE_ROTARY},
    {ATTENTION "qkv_linear.wv.*", {OST_HF_ATTENTION "v_proj.*"}},
    {ATTENTION "wq.*", {OST_HF_ATTENTION "q_proj.*"}, .flags = OST_RULE_ROTARY | OST_RULE_VARIANT},
    {ATTENTION "wk.*", {OST_HF_ATTENTION "k_proj.*"}, .flags = OST_RULE_ROTARY | OST_RULE_VARIANT},
    {ATTENTION "wv.*", {OST_HF_ATTENTION "v_proj.*"}, .flags = OST_RULE_VARIANT},
    {ATTENTION "wo.*", {OST_HF_ATTENTION "o_proj.*"}},
    {ATTENTION "q_norm.weight", {OST_HF_ATTENTION "q_norm.weight"}},
    {ATTENTION "k_norm.weight", {OST_HF_ATTENTION "k_norm.weight"}},
    {LAYER "attention_norm.weight", {OST_HF_LAYER "input_layernorm.weight"}},
    {LAYER "ffn_norm.weight", {OST_HF_LAYER "post_attention_layernorm.weight"}},
    {LAYER "feed_forward.w1.*", {OST_HF_MLP "gate_proj.*"}},
    {LAYER "feed_forward.w2.*", {OST_HF_MLP "down_proj.*"}},
    {LAYER "feed_forward.w3.*", {OST_HF_MLP "up_proj.*"}},
    {LAYER "feed_forward.w13",
     {OST_HF_MLP "gate_proj.weight", OST_HF_MLP "up_proj.weight"},
     OST_PAIRED,
     OST_RULE_VARIANT},
    {LAYER "moe.router.gate.weight", {OST_HF_MLP "gate.weight"}},
    {EXPERTS "w1_EFD", {OST_HF_EXPERT "gate_proj.weight"}},
    {EXPERTS "w2_EDF", {OST_HF_EXPERT "down_proj.weight"}},
    {EXPERTS "w3_EFD", {OST_HF_EXPERT "up_proj.weight"}},
    {EXPERTS "w13", {OST_HF_EXPERT "gate_proj.weight", OST_HF_EXPERT "up_proj.weight"}, OST_PAIRED, OST_RULE_VARIANT},
    {OLD_EXPERTS "w1", {OST_HF_EXPERT "gate_proj.weight"}, .flags = OST_RULE_VARIANT},
    {OLD_EXPERTS "w2", {OST_HF_EXPERT "down_proj.weight"}, .flags = OST_RULE_VARIANT},
    {OLD_EXPERTS "w3", {OST_HF_EXPERT "up_proj.weight"}, .flags = OST_RULE_VARIANT},
    {LAYER "moe.expert_bias_E", {OST_HF_EXPERT_BIAS}},
    {LAYER "moe.expert_bias", {OST_HF_EXPERT_BIAS}, .flags = OST_RULE_VARIANT},
    {"norm.weight", {"model.norm.weight"}},
    {"lm_head.weight", {OST_HF_HEAD}},
    {"output.weight", {OST_HF_HEAD}, .flags = OST_RULE_VARIANT},
    {"freqs_cis"},
    {LAYER "moe.tokens_per_expert*"},
};

static ost_mapping mapping_of(const ost_known_model *model) {
    return (ost_mapping){OST_MAPPING_OF(WEIGHTS), "torchtitan", ost_model_sizes_of(model->config),
                         model->family->pairs_adjoin};
}

static optstate_status to_hf(const ost_known_model *model, optstate_error *error) {
    const ost_mapping mapping = mapping_of(model);
    return ost_mapping_to_hf(&mapping, model->rows, error);
}

static optstate_status from_hf(const ost_known_model *model, const ost_layout_target *target, optstate_error *error) {
    ost_mapping mapping = mapping_of(model);
    mapping.like_weights = target->like_weights;
    mapping.like_states = target->like_states;
    return ost_mapping_from_hf(&mapping, model->rows, error);
}

static const char *const MARKS[] = {ATTENTION "wo.weight", ATTENTION "qkv_linear.*", "tok_embeddings.weight", NULL};

const ost_trainer_layout ost_torchtitan_layout = {"torchtitan", ATTENTION "qkv_linear.w*", MARKS, to_hf, from_hf};

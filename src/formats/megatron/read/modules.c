#include "formats/megatron/read/modules.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define NORM(prefix, only)                    \
    {prefix "weight", OST_MGR_WHOLE, only}, { \
        prefix "bias", OST_MGR_WHOLE, only    \
    }
#define LINEAR(module, cut)                                              \
    {module ".weight", cut}, {                                           \
        module ".bias", (cut) == OST_MGR_COLUMNS ? OST_MGR_WHOLE : (cut) \
    }
#define MLP(module) LINEAR(module ".linear_fc1", OST_MGR_GATED), LINEAR(module ".linear_fc2", OST_MGR_COLUMNS)
#define ATTENTION "self_attention."
#define EXPERTS ".experts.experts."
#define ROWS_A_PART 64

static const ost_mgr_row input_rows[] = {
    {OST_MGR_EMBEDDING, OST_MGR_ROWS},
    {"embedding.position_embeddings.weight"},
    {"embedding.tokentype_embeddings.weight"},
    {0},
};

/* The local layers save their norms under the names of Transformer Engine's, which are part of a linear layer. */
static const ost_mgr_row layer_rows[] = {
    NORM("input_layernorm.", 0),
    NORM(ATTENTION "linear_qkv.layer_norm_", OST_MGR_LOCAL),
    {ATTENTION "core_attention.softmax_offset", OST_MGR_ROWS},
    LINEAR(ATTENTION "linear_proj", OST_MGR_COLUMNS),
    NORM(ATTENTION "linear_qkv.layer_norm_", OST_MGR_TE),
    LINEAR(ATTENTION "linear_qkv", OST_MGR_ROWS),
    {ATTENTION "linear_q_proj.weight", OST_MGR_ROWS},
    {ATTENTION "linear_q_down_proj.weight", OST_MGR_ROWS, OST_MGR_LOCAL},
    {ATTENTION "linear_q_down_proj.weight", OST_MGR_WHOLE, OST_MGR_TE},
    NORM(ATTENTION "linear_q_up_proj.layer_norm_", 0),
    {ATTENTION "linear_q_up_proj.weight", OST_MGR_ROWS},
    {ATTENTION "linear_kv_down_proj.weight", OST_MGR_ROWS, OST_MGR_LOCAL},
    {ATTENTION "linear_kv_down_proj.weight", OST_MGR_WHOLE, OST_MGR_TE},
    NORM(ATTENTION "linear_kv_up_proj.layer_norm_", 0),
    {ATTENTION "linear_kv_up_proj.weight", OST_MGR_ROWS},
    NORM(ATTENTION "q_layernorm.", 0),
    NORM(ATTENTION "k_layernorm.", 0),
    NORM(ATTENTION "kv_layernorm.", 0),
    NORM("pre_mlp_layernorm.", 0),
    NORM("mlp.linear_fc1.layer_norm_", 0),
    LINEAR("mlp.router", OST_MGR_WHOLE),
    MLP("mlp"),
    {0},
};

static const ost_mgr_row expert_rows[] = {MLP("mlp.experts.experts"), {0}};
static const ost_mgr_row shared_expert_rows[] = {{"mlp.shared_experts.gate_weight"}, MLP("mlp.shared_experts"), {0}};
static const ost_mgr_row output_rows[] = {NORM("decoder.final_layernorm.", 0), {OST_MGR_HEAD, OST_MGR_ROWS}, {0}};

const ost_mgr_row *ost_mgr_rows(ost_mgr_part part) {
    static const ost_mgr_row *const parts[] = {input_rows, layer_rows, expert_rows, shared_expert_rows, output_rows};
    return parts[part];
}

int64_t ost_mgr_position(const char *key) {
    const bool is_of_layer = ost_starts_with(key, OST_MGR_LAYERS);
    int64_t layer = 0;
    if (is_of_layer) {
        key += strlen(OST_MGR_LAYERS);
        char *end = NULL;
        layer = isdigit((unsigned char)*key) ? strtoll(key, &end, 10) : 0;
        key = end && *end == '.' ? end + 1 : key;
    }
    for (int part = 0; part < OST_MGR_PARTS && layer < OST_MGR_MAX_SIZE; part++) {
        const int64_t block = part == OST_MGR_OUTPUT ? OST_MGR_MAX_SIZE : layer;
        const ost_mgr_row *rows = ost_mgr_rows((ost_mgr_part)part);
        for (int row = 0; is_of_layer == (part != OST_MGR_INPUT && part != OST_MGR_OUTPUT) && rows[row].name; row++) {
            if (strcmp(rows[row].name, key) == 0) {
                return (block * OST_MGR_PARTS + part) * ROWS_A_PART + row;
            }
        }
    }
    return INT64_MAX;
}

static bool is_stacked_at(const char *key, const char *list) {
    const char *found = strstr(key, list);
    return found && !isdigit((unsigned char)found[strlen(list)]);
}

int ost_mgr_stacked_axes(const char *key) {
    return is_stacked_at(key, ".layers.") + is_stacked_at(key, EXPERTS);
}

bool ost_mgr_is_expert(const char *key) {
    return strstr(key, EXPERTS) != NULL;
}

bool ost_mgr_is_buffer(const char *key) {
    return ost_ends_with(key, ".router.expert_bias");
}

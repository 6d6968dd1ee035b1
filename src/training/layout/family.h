/* The families of models that move between trainers, and the weights that a config gives each. */
#ifndef OST_TRAINING_LAYOUT_FAMILY_H
#define OST_TRAINING_LAYOUT_FAMILY_H

#include "training/layout/mapping.h"

/* The trainers' mappings all give the names of Qwen3-MoE, which has a place for every kind of weight. */
#define OST_HF_LAYER "model.layers.#."
#define OST_HF_ATTENTION OST_HF_LAYER "self_attn."
#define OST_HF_MLP OST_HF_LAYER "mlp."
#define OST_HF_EXPERT OST_HF_MLP "experts.#."
#define OST_HF_EMBEDDING "model.embed_tokens.weight"
#define OST_HF_HEAD "lm_head.weight"
/* A buffer that steers torchtitan's routing. No family has it, but a state in Hugging Face's layout may carry it. */
#define OST_HF_EXPERT_BIAS OST_HF_MLP "expert_bias"

enum {
    OST_HAS_QKV_BIAS = 1 << 0,
    OST_HAS_OUTPUT_BIAS = 1 << 1,
    OST_HAS_MLP_BIAS = 1 << 2,
    OST_HAS_HEAD_NORMS = 1 << 3,
};

/* A shape has a letter for each axis: Vocabulary, Hidden, head size D, all Queries, all Keys, the dense layers'
 * Feed-forward size, Experts, and an eXpert's size. */
typedef struct ost_family_weight {
    const char *pattern;
    const char *shape;
    unsigned needs; /* OST_HAS_* */
} ost_family_weight;

typedef struct ost_family {
    const char *model_type;
    const char *architecture;
    unsigned traits;                 /* OST_HAS_* */
    unsigned optional_traits;        /* those that `attention_bias` and `mlp_bias` switch on */
    const ost_family_weight *sparse; /* a layer's router and experts, in the module's order; NULL for a dense family */
    ost_mapping spelling;            /* from the names of Qwen3-MoE to its own */
    bool pairs_adjoin;               /* in torchtitan, whose Llama rotates complex numbers */
} ost_family;

/* NULL for an unknown or absent type. */
const ost_family *ost_family_named(const char *model_type);
/* The config's family, if it is known and the config has all of its sizes. Otherwise the error says which. */
OST_FALLIBLE ost_family_of(const ost_value *config, const ost_family **family, optstate_error *error);
/* Whether the name is that of a weight of any family. */
bool ost_family_has_name(const char *name);
/* Whether some layers of a sparse model are dense. */
bool ost_family_mixes_layers(const ost_value *config);

/* A map from each weight's name to its shape, in the order of the modules. */
OST_FALLIBLE ost_family_weights(ost_arena *arena, const ost_family *family, const ost_value *config,
                                ost_value **weights, optstate_error *error);

#endif

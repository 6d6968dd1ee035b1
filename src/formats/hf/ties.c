/* A folder does not record which weights were tied; the model's class does. For a class that architectures.h lacks,
 * the tie is named only where the names leave no doubt: a causal language model that has one input embedding and no
 * output layer. */
#include <string.h>

#include "base/text.h"
#include "formats/hf/hf.h"
#include "training/layout/live.h"

static const struct {
    const char *embedding;
    const char *head;
} layouts[] = {
    {"model.embed_tokens.weight", "lm_head.weight"},
    {"model.decoder.embed_tokens.weight", "lm_head.weight"},
    {"transformer.wte.weight", "lm_head.weight"},
    {"transformer.word_embeddings.weight", "lm_head.weight"},
    {"backbone.embeddings.weight", "lm_head.weight"},
    {"gpt_neox.embed_in.weight", "embed_out.weight"},
    {"language_model.model.embed_tokens.weight", "language_model.lm_head.weight"},
};

static bool is_architecture(const ost_value *config, const char *ending) {
    const char *name = ost_value_as_string(ost_value_item(ost_map_get(config, "architectures"), 0));
    return name && ost_ends_with(name, ending);
}

static bool has_output_layer(const ost_value *weights, const char *ignored) {
    static const char *const globs[] = {"*lm_head*weight", "*embed_out.weight", "output*.weight",
                                        "cls.predictions.decoder.weight", "proj_out.weight"};
    for (size_t i = 0; i < weights->count; i++) {
        const char *name = weights->keys[i]->text;
        for (size_t g = 0; g < OST_COUNT_OF(globs); g++) {
            if (ost_glob_match(globs[g], name) && !(ignored && strcmp(name, ignored) == 0)) {
                return true;
            }
        }
    }
    return false;
}

/* Older releases leave the key out where it has its default, which is true. */
bool ost_hf_ties_embeddings(const ost_value *config) {
    return ost_value_int_or(ost_map_get(config, "tie_word_embeddings"), true) != 0;
}

ost_hf_tie ost_hf_find_tie(const ost_value *config, const ost_value *weights, const char *ignored) {
    const bool is_causal = is_architecture(config, "ForCausalLM") || is_architecture(config, "LMHeadModel");
    const bool has_head =
        is_causal || is_architecture(config, "ForConditionalGeneration") || is_architecture(config, "ForMaskedLM");
    if (!ost_hf_ties_embeddings(config) || !has_head || has_output_layer(weights, ignored)) {
        return (ost_hf_tie){0};
    }
    /* The tables of live names have no model that generates but through a causal language model. */
    const bool has_table = ost_live_has_table(OST_WORDS(ost_value_as_string(ost_map_get(config, "model_type"))));
    for (size_t i = 0; (is_causal || has_table) && i < OST_COUNT_OF(layouts); i++) {
        if (ost_value_as_tensor(ost_map_get(weights, layouts[i].embedding))) {
            return (ost_hf_tie){.head = layouts[i].head, .embedding = layouts[i].embedding};
        }
    }
    return (ost_hf_tie){.is_unnamed = true};
}

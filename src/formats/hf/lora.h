/* What a LoRA adapter's config says about merging it. */
#ifndef OST_FORMATS_HF_LORA_H
#define OST_FORMATS_HF_LORA_H

#include "codecs/regex.h"

#define OST_MERGE_WAY_OUT "merge it with PEFT's merge_and_unload"

typedef struct ost_lora {
    const char *path; /* of the config, for messages */
    const ost_value *config;
    ost_regexes ranks;
    ost_regexes alphas;
} ost_lora;

/* Refuses any method or setting whose merge is more than adding a scaled product. */
OST_FALLIBLE ost_lora_read(ost_arena *arena, const char *path, const ost_value *config, ost_lora *lora,
                           optstate_error *error);
/* `module` is its name in the base model, and `rank` that of its matrices, which must be the config's. */
OST_FALLIBLE ost_lora_scale(const ost_lora *lora, const char *module, int64_t rank, float *scale,
                            optstate_error *error);
/* Whether the weight is a module's that the adapter has a copy of, which ends any tie of it. */
bool ost_lora_unties(const ost_lora *lora, const char *weight);

#endif

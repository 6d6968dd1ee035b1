/* PEFT's methods, and how each spells a weight in the live model and in the adapter's file. */
#ifndef OST_FORMATS_HF_PEFT_METHODS_H
#define OST_FORMATS_HF_PEFT_METHODS_H

#include "base/value.h"

/* What a PeftModel puts before the names of its base model. */
#define OST_PEFT_MODEL "base_model.model."

typedef struct ost_peft_method {
    const char *type; /* peft_type in adapter_config.json */
    /* How its containers' names start. In the live model each has an entry for every adapter: lora_A.default.weight.
     * NULL for a method that learns a prompt. */
    const char *prefix;
    const char *unsaved; /* a glob for each layer's copy of a tensor that is saved once, under base_model */
    /* save_pretrained works out tensors that the live model's state dict does not have: if this field of the config is
     * set, or always. */
    const char *computed_if;
    bool is_computed;
    bool is_nested;  /* an adapter's entry in a container has more in it than a weight and a bias */
    bool is_unnamed; /* the live keys have no adapter's name */
} ost_peft_method;

/* Never NULL. An unknown method counts as computed. */
const ost_peft_method *ost_peft_method_of(const ost_value *config);
bool ost_peft_is_computed(const ost_peft_method *method, const ost_value *config);
/* The part of `key` that follows the method's container, or its prompt encoder. NULL if it has neither. */
const char *ost_peft_after_container(const ost_peft_method *method, const char *key);
/* Whether a map has a key that is spelled as one of that adapter's in the live model. */
bool ost_peft_has_live_keys(const ost_peft_method *method, const char *name, const ost_value *weights);
/* The key in the file of adapter `name` for a live key. `saved` is NULL if that is none of the adapter's own. */
OST_FALLIBLE ost_peft_saved_key(ost_arena *arena, const ost_peft_method *method, const char *name, const char *live,
                                const char **saved, optstate_error *error);
/* Where `part` is a whole part of a dotted key, for the first time; or NULL. */
const char *ost_key_find_part(const char *key, const char *part);
/* `key` without `name` as its last part or the one before. NULL when memory runs out. */
const char *ost_peft_strip_name(ost_arena *arena, const char *key, const char *name);

#endif

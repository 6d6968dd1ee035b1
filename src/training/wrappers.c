#include "training/wrappers.h"

#include <string.h>

#include "base/checked.h"
#include "base/text.h"

#define PARALLEL "module."

/* The length of the wrapper's part that `text` starts with, or 0. No submodule has one of these names. */
static size_t wrapper_bytes(const char *text) {
    static const char *const parts[] = {"_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."};
    for (size_t i = 0; *text == '_' && i < OST_COUNT_OF(parts); i++) {
        if (ost_starts_with(text, parts[i])) {
            return strlen(parts[i]);
        }
    }
    return 0;
}

/* Skips the leading wrappers, of which at most `*depth` are `module.`, and says how many those were. */
static const char *skip_leading(const char *text, size_t *depth) {
    const size_t most = *depth;
    for (*depth = 0;;) {
        if (wrapper_bytes(text)) {
            text += wrapper_bytes(text);
        } else if (*depth < most && ost_starts_with(text, PARALLEL)) {
            text += strlen(PARALLEL);
            ++*depth;
        } else {
            return text;
        }
    }
}

bool ost_is_wrapper_entry(const ost_value *key) {
    return ost_value_is_string(key, "n_averaged");
}

size_t ost_model_wrapper_depth(const ost_model *model) {
    size_t depth = SIZE_MAX;
    for (size_t i = 0; depth && i < model->branch->count; i++) {
        const ost_value *key = model->branch->keys[i];
        if (key->kind == OPTSTATE_STRING && ost_model_has_entry(model, i) && !ost_is_wrapper_entry(key)) {
            skip_leading(key->text, &depth);
        }
    }
    return depth == SIZE_MAX ? 0 : depth;
}

ost_value *ost_plain_name(ost_arena *arena, ost_value *key, size_t depth) {
    if (key->kind != OPTSTATE_STRING || (!strstr(key->text, PARALLEL) && !strstr(key->text, "_orig_mod."))) {
        return key;
    }
    ost_buffer plain = {0};
    const char *end = key->text + key->size;
    for (const char *part = skip_leading(key->text, &depth); part < end;) {
        const char *dot = memchr(part, '.', (size_t)(end - part)), *next = dot ? dot + 1 : end;
        ost_buffer_append(&plain, part, wrapper_bytes(part) ? 0 : (size_t)(next - part));
        part = next;
    }
    ost_value *name = plain.failed              ? NULL
                      : plain.size == key->size ? key
                                                : ost_value_bytes(arena, OPTSTATE_STRING, plain.data, plain.size);
    ost_buffer_release(&plain);
    return name;
}

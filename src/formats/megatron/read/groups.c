/* The optimizer's groups. Megatron saves no members, so they are found by the rule with which it made the groups. */
#include <string.h>

#include "formats/megatron/read/modules.h"
#include "training/omissions.h"
#include "training/training.h"

/* What sets one stock group apart from another. */
enum {
    NO_DECAY = 1,
    EXPERT = 2,
    DECOUPLED = 4, /* the embedding and the head have a learning rate of their own */
};

static bool is_set(const ost_value *group, const char *field) {
    return ost_value_int_or(ost_map_get(group, field), 0) != 0;
}

static unsigned traits_of_group(const ost_value *group) {
    const bool has_own_rate =
        is_set(group, "is_decoupled_lr") || !ost_value_int_or(ost_map_get(group, "default_config"), 1);
    return (ost_value_number_or(ost_map_get(group, "wd_mult"), 1) == 0 ? NO_DECAY : 0) |
           (is_set(group, "is_expert_parallel") ? EXPERT : 0) | (has_own_rate ? DECOUPLED : 0);
}

static unsigned traits_of_weight(const ost_mgr_reader *reader, const char *key, const ost_tensor *weight) {
    const bool decays_qk_norms = ost_mgr_flag(reader, "apply_wd_to_qk_layernorm") ||
                                 ost_value_is_string(ost_mgr_arg(reader, "no_weight_decay_cond_type"), "qwen3_next");
    const bool is_decayed_norm = decays_qk_norms && (strstr(key, "q_layernorm.") || strstr(key, "k_layernorm."));
    const bool is_vector = weight->ndim - ost_mgr_stacked_axes(key) == 1 || ost_ends_with(key, ".bias");
    const bool is_outer = ost_ends_with(key, OST_MGR_EMBEDDING) || ost_ends_with(key, OST_MGR_HEAD);
    return (is_vector && !is_decayed_norm ? NO_DECAY : 0) | (ost_mgr_is_expert(key) ? EXPERT : 0) |
           (is_outer && ost_mgr_arg(reader, "decoupled_lr") ? DECOUPLED : 0);
}

static bool update_alike(const ost_value *a, const ost_value *b) {
    for (const char *const *field = OST_WORDS("lr", "weight_decay", "wd_mult", "betas", "eps", "momentum"); *field;
         field++) {
        const ost_value *left = ost_map_get(a, *field);
        const ost_value *right = ost_map_get(b, *field);
        if (left && right ? !ost_value_equal(left, right) : left != right) {
            return false;
        }
    }
    return true;
}

/* NULL if none has these traits. Experts are in the others' groups unless they are spread over ranks of their own. */
static ost_value *find_group(const ost_value *groups, unsigned traits) {
    for (size_t i = 0; i < groups->count; i++) {
        if (traits_of_group(groups->items[i]) == traits) {
            return groups->items[i];
        }
    }
    return traits & EXPERT ? find_group(groups, traits & ~(unsigned)EXPERT) : NULL;
}

/* A group that gets no member has those of another rule, unless one that did get some updates them alike. */
static bool is_explained(const ost_value *groups, const ost_value *group) {
    for (size_t i = 0; i < groups->count; i++) {
        if (ost_map_get(groups->items[i], "params") && update_alike(groups->items[i], group)) {
            return true;
        }
    }
    return false;
}

static optstate_status find_members(ost_mgr_reader *reader, const ost_value *states, bool *is_stock,
                                    optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_value *groups = reader->groups;
    /* In some older releases this option also takes the decay from the embedding, and nothing records which. */
    *is_stock = !ost_mgr_arg(reader, "embedding_init_method_std") || ost_map_get(groups->items[0], "default_config");
    for (size_t i = 0; *is_stock && i < states->count; i++) {
        const char *key = states->keys[i]->text;
        ost_value *group = find_group(groups, traits_of_weight(reader, key, ost_map_get(reader->weights, key)->tensor));
        *is_stock = group != NULL;
        if (group && !ost_map_get(group, "params")) {
            OST_NEED(ost_map_set(arena, group, "params", ost_value_new(arena, OPTSTATE_LIST)), error);
        }
        OST_NEED(!group || ost_list_append(arena, ost_map_get(group, "params"), states->keys[i]), error);
    }
    for (size_t i = 0; *is_stock && i < groups->count; i++) {
        *is_stock = is_explained(groups, groups->items[i]);
    }
    return OPTSTATE_OK;
}

/* All parameters have one count. It is -1 where the optimizer keeps none. */
static optstate_status read_step(ost_mgr_reader *reader, double *step, optstate_error *error) {
    *step = -1;
    for (size_t i = 0; i <= reader->groups->count; i++) {
        ost_value *group = ost_value_item(reader->groups, i);
        const ost_value *saved = group ? ost_map_get(group, "step") : reader->common_step;
        double own = 0;
        if (!saved || saved->kind == OPTSTATE_NONE) {
            continue;
        }
        const optstate_status status = ost_value_read_number(reader->arena, saved, &own, error);
        if (status != OPTSTATE_OK) {
            ost_error_prefix(error, "%s: the optimizer's step", reader->index.folder);
            return status;
        }
        if (*step >= 0 && own != *step) {
            OST_TRY(OST_MGR_DAMAGE(reader, error,
                                   "its groups count %.0f and %.0f steps, so the files are from two different saves",
                                   *step, own));
        }
        *step = own;
    }
    return OPTSTATE_OK;
}

optstate_status ost_mgr_settle_groups(ost_mgr_reader *reader, ost_value *optimizer, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_value *states = ost_map_get(optimizer, "state");
    double step = -1;
    bool is_stock = false;
    OST_TRY(read_step(reader, &step, error));
    for (size_t i = 0; step >= 0 && i < states->count; i++) {
        OST_NEED(ost_map_set(arena, states->items[i], "step", ost_value_scalar_tensor(arena, (float)step)), error);
    }
    OST_TRY(reader->groups->count ? find_members(reader, states, &is_stock, error) : OPTSTATE_OK);
    if (!is_stock) {
        return ost_state_note_unread(reader->state, OST_OPTIMIZER "/param_groups", error,
                                     "%s: the optimizer's groups are not given. Megatron does not save their members, "
                                     "and its stock rule does not make these groups",
                                     reader->index.folder);
    }
    ost_value *list = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t i = 0; i < reader->groups->count; i++) {
        ost_value *group = reader->groups->items[i];
        ost_map_remove(group, "step");
        OST_NEED(!ost_map_get(group, "params") || ost_list_append(arena, list, group), error);
    }
    OST_NEED(ost_map_set(arena, optimizer, "param_groups", list), error);
    return OPTSTATE_OK;
}

/* verl's optimizer has one group, of all that model.parameters() gives. It keeps no names, so the order is all. */
#include "codecs/torch_dtensor.h"
#include "codecs/torch_shards.h"
#include "formats/verl/writer.h"
#include "state/transfer.h"
#include "state/view.h"
#include "training/edit/tree.h"
#include "training/kinds.h"

#define NOT_FLAT OST_VERL_SET "use_orig_params=true', and run verl so, or as strategy=fsdp2"

static int64_t group_elems(const ost_group *group) {
    int64_t elems = 0;
    for (size_t i = 0; i < group->count; i++) {
        const ost_tensor *weight = group->parameters[i].weight;
        elems = weight && !OST_CHECKED_ADD(elems, weight->elems, &elems) ? INT64_MAX : elems;
    }
    return elems;
}

static optstate_status compare_groups(const ost_verl_writer *role, const ost_optimizer *optimizer,
                                      const ost_group *chosen, optstate_error *error) {
    const char *const *settings = optimizer->kind ? optimizer->kind->run_settings : OST_WORDS("lr");
    for (; *settings; settings++) {
        const ost_value *value = ost_map_get(chosen->fields, *settings);
        bool differs = false;
        for (const ost_group *group = optimizer->groups; group < optimizer->groups + optimizer->group_count; group++) {
            const ost_value *other = ost_map_get(group->fields, *settings);
            differs |= value && group->count && !(other && ost_value_equal(other, value));
        }
        if (differs && strcmp(*settings, "weight_decay") == 0) {
            OST_TRY(ost_state_warn(role->state, error,
                                   "verl has one group of parameters, so all now get the weight_decay of the largest, "
                                   "%g, where the source had several",
                                   ost_value_number_or(value, 0)));
        } else if (differs || !value) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "verl takes its one group's %s from the checkpoint, and the source %s. Give it with --set "
                            "'%s/param_groups/*/%s=VALUE'",
                            *settings, value ? "has several" : "does not record it", optimizer->name, *settings);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status merge_groups(ost_verl_writer *role, const ost_optimizer *optimizer, optstate_error *error) {
    const ost_group *chosen = optimizer->groups;
    int64_t most = -1;
    for (size_t g = 0; g < optimizer->group_count; g++) {
        const int64_t elems = group_elems(&optimizer->groups[g]);
        chosen = elems > most ? &optimizer->groups[g] : chosen;
        most = OST_MAX(most, elems);
    }
    OST_TRY(compare_groups(role, optimizer, chosen, error));
    OST_NEED(role->group = ost_map_copy_without(role->arena, chosen->fields, "param_names"), error);
    if (!ost_value_int_or(ost_map_get(role->group, "bias_correction"), true)) {
        OST_TRY(ost_state_warn(role->state, error,
                               "the source ran without bias correction, which torch.optim always applies"));
    }
    return role->is_from_verl || ost_kind_is(optimizer->kind, "adamw")
               ? OPTSTATE_OK
               : ost_state_warn(role->state, error,
                                "the source's optimizer is %s, and verl's default is AdamW; name its class in the new "
                                "run's optim.optimizer",
                                optimizer->kind ? optimizer->kind->name : "of no known kind");
}

/* Anything else is one number for the whole parameter. */
static bool is_elementwise(const ost_value *key, const ost_value *item) {
    return item->kind == OPTSTATE_TENSOR && item->tensor->ndim && !ost_value_is_string(key, "step");
}

static optstate_status check_states(const ost_verl_writer *role, const ost_optimizer *optimizer,
                                    optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(role->states); i++) {
        const ost_value *states = role->states->items[i];
        const char *name = ost_value_as_string(role->states->keys[i]);
        const ost_tensor *weight = ost_value_as_tensor(ost_map_find(role->parameters, role->states->keys[i]));
        for (size_t k = 0; k < ost_value_count(states); k++) {
            const ost_value *item = states->items[k];
            const bool fits = is_elementwise(states->keys[k], item)
                                  ? weight && ost_tensor_has_shape(item->tensor, weight->ndim, weight->shape)
                                  : weight && (item->kind == OPTSTATE_TENSOR || !ost_holds_tensor(item));
            if (!fits) {
                return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                                "FSDP cuts a state as it cuts its parameter, and %s/state/%s has %s. To take the "
                                "weights alone, pass --exclude '%s/*'",
                                optimizer->name, name ? name : "*",
                                weight ? "a state of another shape" : "no parameter of its own", optimizer->name);
            }
        }
        if (ost_value_count(states) && optimizer->kind && optimizer->kind->counts_steps &&
            !ost_map_get(states, "step")) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "torch.optim needs each parameter's step, which the source does not record. Supply it with "
                            "--set '%s/state/*/step=COUNT'",
                            optimizer->name);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status are_alike(ost_arena *arena, const ost_value *first, const ost_value *other, bool *alike,
                                 optstate_error *error) {
    *alike = ost_value_count(first) == ost_value_count(other);
    for (size_t k = 0; *alike && k < ost_value_count(first); k++) {
        const ost_value *a = first->items[k], *b = ost_map_find(other, first->keys[k]);
        *alike = b && is_elementwise(first->keys[k], a) == is_elementwise(first->keys[k], b);
        if (*alike && !is_elementwise(first->keys[k], a) && !ost_value_equal(a, b)) {
            double numbers[2];
            OST_TRY(ost_value_read_number(arena, a, &numbers[0], error));
            OST_TRY(ost_value_read_number(arena, b, &numbers[1], error));
            *alike = numbers[0] == numbers[1];
        }
    }
    return OPTSTATE_OK;
}

static optstate_status check_flat_unit(const ost_verl_writer *role, const ost_value *unit, optstate_error *error) {
    const ost_value *first = ost_map_find(role->states, unit->keys[0]);
    for (size_t i = 1; i < unit->count; i++) {
        bool alike = false;
        OST_TRY(are_alike(role->arena, first, ost_map_find(role->states, unit->keys[i]), &alike, error));
        if (!alike) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "FSDP1 makes one parameter of %s and %s, but the source has not trained both for as many "
                            "steps. Pass " NOT_FLAT,
                            unit->keys[0]->text, unit->keys[i]->text);
        }
    }
    return OPTSTATE_OK;
}

/* save_lora_only leaves out the frozen weights, which the optimizer counts all the same. */
static optstate_status number_units(ost_verl_writer *role, optstate_error *error) {
    const ost_value *known = ost_map_get(role->facts, "lora_only");
    int64_t count = role->units->count;
    if (ost_verl_count_adapters(role->weights) == role->weights->count) {
        const bool was_flat = !ost_value_is_string(ost_map_get(role->facts, "strategy"), "fsdp2") &&
                              !ost_value_int_or(ost_map_get(role->facts, "use_orig_params"), false);
        const ost_value *like =
            role->options->like ? ost_tree_find(role->options->like->root, OST_VERL_FACTS "/lora_only") : NULL;
        known = like && !role->name ? like : was_flat == role->is_flat ? known : NULL;
        role->indices = ost_map_get(known, "indices");
        count = ost_value_int_or(ost_map_get(known, "count"), 0);
        if (!ost_value_is_sequence(role->indices) || role->indices->count != role->units->count ||
            count < role->units->count || count > (int64_t)OST_MIB) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the source has an adapter without its base model, whose frozen weights verl's optimizer "
                            "counts too. Pass --like with a checkpoint that the new run saved with save_lora_only");
        }
    }
    ost_value *params = ost_value_new(role->arena, OPTSTATE_LIST);
    for (int64_t i = 0; i < count; i++) {
        OST_NEED(ost_list_append(role->arena, params, ost_value_int(role->arena, i)), error);
    }
    OST_NEED(ost_map_set(role->arena, role->group, "params", params), error);
    return OPTSTATE_OK;
}

optstate_status ost_verl_plan_optimizer(ost_verl_writer *role, optstate_error *error) {
    ost_training *training = NULL;
    const char *name = ost_arena_printf(role->arena, "%s" OST_OPTIMIZER, role->prefix);
    OST_NEED(name, error);
    OST_TRY(ost_training_of(role->state, &training, error));
    const ost_optimizer *optimizer = ost_optimizer_named(training, name);
    if (!optimizer || !optimizer->group_count) {
        return ost_state_warn(
            role->state, error,
            "the source has no %s, so leave 'optimizer' out of the new run's checkpoint.load_contents", name);
    }
    role->states = optimizer->states;
    OST_TRY(check_states(role, optimizer, error));
    OST_TRY(merge_groups(role, optimizer, error));
    ost_value *wrapped = ost_verl_units(role->arena, role->parameters, role->wrapping);
    role->units = role->is_flat ? wrapped : ost_verl_units(role->arena, role->parameters, OST_VERL_EACH_PARAMETER);
    OST_NEED(wrapped && role->units, error);
    for (size_t i = 0; !role->is_fsdp2 && i < wrapped->count; i++) {
        if (ost_verl_unit_elems(wrapped->items[i]) < 0) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "the weights are too large for one flat parameter");
        }
        OST_TRY(role->is_flat ? check_flat_unit(role, wrapped->items[i], error) : OPTSTATE_OK);
    }
    OST_NEED(role->is_fsdp2 || role->is_flat ||
                 (role->places = ost_verl_places(role->arena, wrapped, role->alignment, role->shards)),
             error);
    return number_units(role, error);
}

/* The rank's share of the unit's members, one after the other, and then zeros. */
static optstate_status flat_slice(const ost_verl_writer *role, const ost_dtensor_writer *rank, const ost_value *unit,
                                  const ost_value *key, ost_tensor **slice, optstate_error *error) {
    const int64_t elems = ost_verl_unit_elems(unit), share = OST_DIV_UP(elems, role->shards);
    const int64_t begin = share * (rank->rank % role->shards);
    int64_t offset = 0;
    for (size_t i = 0; i < unit->count; i++) {
        const ost_tensor *member = ost_map_find(ost_map_find(role->states, unit->keys[i]), key)->tensor;
        const int64_t from = OST_MAX(begin, offset), to = OST_MIN(begin + share, offset + member->elems);
        OST_TRY(i ? OPTSTATE_OK : ost_tensor_create(rank->lasting, member->dtype, 1, &share, slice, error));
        OST_TRY(from < to ? ost_view_paste_flat(rank->lasting, *slice, NULL, from - begin, member, from - offset,
                                                to - from, error)
                          : OPTSTATE_OK);
        offset += member->elems;
    }
    const int64_t filled = OST_MAX(OST_MIN(elems - begin, share), 0);
    const ost_box padding = {.ndim = 1, .offset = {filled}, .extent = {share - filled}};
    return filled < share ? ost_view_paste_zeros(rank->lasting, *slice, &padding, error) : OPTSTATE_OK;
}

/* The elements of an original parameter that fall to the rank. */
static int64_t original_range(const ost_verl_writer *role, int rank, const ost_value *unit, int64_t *begin) {
    return ost_verl_place_share(ost_map_find(role->places, unit->keys[0]), rank % role->shards, begin);
}

/* Each entry gets a count of its own, since the optimizer adds to it in place. */
static optstate_status rank_state(const ost_verl_writer *role, ost_dtensor_writer *rank, const ost_value *unit,
                                  const ost_value *key, const ost_value *item, ost_value **own, optstate_error *error) {
    ost_tensor *part = NULL;
    if (!is_elementwise(key, item) || (!role->is_fsdp2 && !role->is_flat && role->shards == 1)) {
        return ost_torch_keep(rank->lasting, item, own, error);
    }
    if (role->is_fsdp2) {
        return ost_dtensor_object(rank, item->tensor, own, error);
    }
    if (role->is_flat) {
        OST_TRY(flat_slice(role, rank, unit, key, &part, error));
    } else {
        int64_t begin = 0;
        const int64_t count = original_range(role, rank->rank, unit, &begin);
        OST_TRY(ost_view_reshape(rank->lasting, item->tensor, begin, 1, &count, &part, error));
    }
    OST_NEED(*own = ost_value_tensor(rank->arena, part), error);
    return OPTSTATE_OK;
}

optstate_status ost_verl_rank_optimizer(const ost_verl_writer *role, ost_dtensor_writer *rank, ost_value **saved,
                                        optstate_error *error) {
    ost_arena *arena = rank->arena;
    ost_value *groups = ost_value_new(arena, OPTSTATE_LIST);
    ost_value *by_index = ost_map_branch(arena, *saved = ost_value_new(arena, OPTSTATE_MAP), "state");
    OST_NEED(
        by_index && ost_list_append(arena, groups, role->group) && ost_map_set(arena, *saved, "param_groups", groups),
        error);
    for (size_t i = 0; i < role->units->count; i++) {
        const ost_value *unit = role->units->items[i], *states = ost_map_find(role->states, unit->keys[0]);
        int64_t begin = 0;
        if (!ost_value_count(states) ||
            (!role->is_fsdp2 && !role->is_flat && original_range(role, rank->rank, unit, &begin) <= 0)) {
            continue;
        }
        ost_value *entry = ost_value_new(arena, OPTSTATE_MAP);
        ost_value *index = role->indices ? role->indices->items[i] : ost_value_int(arena, (int64_t)i);
        OST_NEED(ost_map_put(arena, by_index, index, entry), error);
        for (size_t k = 0; k < states->count; k++) {
            ost_value *own = NULL;
            OST_TRY(rank_state(role, rank, unit, states->keys[k], states->items[k], &own, error));
            OST_NEED(ost_map_put(arena, entry, states->keys[k], own), error);
        }
    }
    return OPTSTATE_OK;
}

/* The ranks' optimizer.state_dict(), gathered by index. FSDP2's states are DTensors, and FSDP1's are flat slices. */
#include "formats/verl/reader.h"
#include "state/transfer.h"
#include "state/view.h"

typedef struct gathering {
    ost_verl_indices *indices;
    bool has_two_saves;
} gathering;

/* PyTorch numbers the parameters through all groups. */
static optstate_status read_groups(ost_verl_reader *role, ost_verl_indices *indices, const ost_value *groups,
                                   optstate_error *error) {
    bool is_plain = ost_value_is(groups, OPTSTATE_LIST);
    for (size_t g = 0; is_plain && g < groups->count; g++) {
        const ost_value *params = ost_map_get(groups->items[g], "params");
        is_plain = groups->items[g]->kind == OPTSTATE_MAP && ost_value_is_sequence(params);
        for (size_t i = 0; is_plain && i < params->count; i++) {
            is_plain = ost_value_int_or(params->items[i], -1) == (int64_t)indices->count++;
        }
    }
    if (!is_plain) {
        indices->unread = "its files do not hold the state_dict() of a PyTorch optimizer";
        return OPTSTATE_OK;
    }
    OST_NEED(indices->entries = OST_NEW(&role->scratch, ost_verl_entry *, indices->count + 1), error);
    return ost_torch_keep(role->arena, groups, &indices->groups, error);
}

static ost_verl_entry *entry_named(ost_verl_reader *role, ost_verl_entry **list, const ost_value *key) {
    while (*list && !ost_value_equal((*list)->key, key)) {
        list = &(*list)->next;
    }
    if (!*list && (*list = OST_NEW(&role->scratch, ost_verl_entry, 1))) {
        (*list)->key = ost_value_copy(role->arena, key);
    }
    return *list && (*list)->key ? *list : NULL;
}

static optstate_status add_slice(ost_verl_reader *role, ost_verl_entry *entry, ost_tensor *tensor, int rank,
                                 optstate_error *error) {
    ost_verl_slice *slice = OST_NEW(&role->scratch, ost_verl_slice, 1);
    OST_NEED(slice, error);
    ost_tensor_set_rank(tensor, rank);
    slice->rank = rank;
    *(entry->slices ? &entry->last_slice->next : &entry->slices) = slice;
    entry->last_slice = slice;
    return ost_view_cast(&role->scratch, tensor, tensor->dtype, &slice->tensor, error);
}

/* One count of each file is enough to show a second save. */
static optstate_status compare_step(ost_verl_reader *role, gathering *job, const ost_verl_entry *entry,
                                    const ost_value *item, const char *path, optstate_error *error) {
    ost_value *pair[2];
    double steps[2];
    for (int i = 0; i < 2; i++) {
        OST_TRY(ost_torch_keep(&role->scratch, i ? item : entry->scalar, &pair[i], error));
        OST_TRY(ost_value_read_number(&role->scratch, pair[i], &steps[i], error));
    }
    job->has_two_saves = steps[0] != steps[1];
    return job->has_two_saves ? ost_verl_note_two_saves(role, path, "the optimizer's step", steps[0], steps[1], error)
                              : OPTSTATE_OK;
}

static optstate_status add_item(ost_verl_reader *role, ost_verl_entry *entry, const ost_value *item, int rank,
                                optstate_error *error) {
    ost_tensor *tensor = ost_value_as_tensor(item);
    if (ost_is_shard(tensor)) {
        return ost_shard_join_add(role->arena, &entry->joined, tensor, rank, error);
    }
    if (tensor && tensor->ndim && !ost_value_is_string(entry->key, "step")) {
        return add_slice(role, entry, tensor, rank, error);
    }
    return entry->scalar ? OPTSTATE_OK : ost_torch_keep(role->arena, item, &entry->scalar, error);
}

static const char *fault_of(const ost_verl_indices *indices, int64_t index, const ost_value *states) {
    if (index < 0 || (uint64_t)index >= indices->count || states->kind != OPTSTATE_MAP) {
        return "a rank has state for a parameter that rank 0's groups do not list";
    }
    for (size_t i = 0; i < states->count; i++) {
        if (!ost_value_as_string(states->keys[i]) ||
            (states->items[i]->kind != OPTSTATE_TENSOR && ost_holds_tensor(states->items[i]))) {
            return "a parameter's state is no plain tensor, as that of a quantized optimizer is not";
        }
    }
    return states->count > OST_MAX_DEPTH ? "a parameter has more states than any optimizer" : NULL;
}

static optstate_status add_rank(ost_verl_reader *role, void *context, const ost_torch_file *file, int rank,
                                optstate_error *error) {
    gathering *job = context;
    ost_verl_indices *indices = job->indices;
    const ost_value *saved = ost_map_get(file->root, "state");
    bool is_dated = job->has_two_saves;
    OST_TRY(rank ? OPTSTATE_OK : read_groups(role, indices, ost_map_get(file->root, "param_groups"), error));
    for (size_t i = 0; !indices->unread && ost_value_is(saved, OPTSTATE_MAP) && i < saved->count; i++) {
        const int64_t index = ost_value_int_or(saved->keys[i], -1);
        const ost_value *states = saved->items[i];
        indices->unread = fault_of(indices, index, states);
        for (size_t k = 0; !indices->unread && k < states->count; k++) {
            ost_verl_entry *entry = entry_named(role, &indices->entries[index], states->keys[k]);
            OST_NEED(entry, error);
            const bool dates = !is_dated && entry->scalar && ost_value_is_string(entry->key, "step");
            is_dated |= dates;
            const optstate_status status = dates ? compare_step(role, job, entry, states->items[k], file->path, error)
                                                 : add_item(role, entry, states->items[k], rank, error);
            if (status != OPTSTATE_OK) {
                ost_error_prefix(error, "%s: state/%d/%s", file->path, (int)index, entry->key->text);
                return status;
            }
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_verl_gather_optimizer(ost_verl_reader *role, ost_verl_indices *indices, optstate_error *error) {
    *indices = (ost_verl_indices){0};
    return ost_verl_visit_files(role, OST_VERL_OPTIM, add_rank, &(gathering){indices}, error);
}

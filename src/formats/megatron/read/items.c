/* Sorting a step's items into weights, the common state, the optimizers' settings and Megatron's own objects. */
#include <stdlib.h>
#include <string.h>

#include "formats/megatron/read/modules.h"
#include "io/folder.h"
#include "training/attributes.h"

/* A stock optimizer has a few, and a chain has a few of those. */
#define MAX_GROUPS 256

const char *ost_mgr_unchained(const char *key, int *chained) {
    const char *number = ost_starts_with(key, "chained_") ? key + strlen("chained_") : "";
    const size_t digits = strspn(number, "0123456789");
    const bool is_chained = digits > 0 && digits < 4 && number[digits] == '.';
    if (chained) {
        *chained = is_chained ? (int)strtol(number, NULL, 10) : 0;
    }
    return is_chained ? number + digits + 1 : key;
}

static bool is_of_optimizer(const char *key) {
    return ost_starts_with(ost_mgr_unchained(key, NULL), "optimizer.");
}

ost_value *ost_mgr_states_of(ost_mgr_reader *reader, const char *key) {
    return ost_map_branch(reader->arena, reader->states, key);
}

const char *ost_mgr_state_name(const char *kind) {
    return ost_is_among(kind, OST_WORDS("param", "fp32_param")) ? "master" : kind;
}

optstate_status ost_mgr_read_chunks(ost_mgr_reader *reader, const bool *wanted, optstate_error *error) {
    ost_dcp_index *index = &reader->index;
    ost_dcp_chunk *const chunks = index->chunks;
    ost_torch_range *const ranges = index->ranges;
    const size_t count = index->chunk_count;
    size_t taken = 0;
    for (size_t i = 0; i < count; i++) {
        taken += wanted[i];
    }
    index->chunks = OST_NEW(&index->scratch, ost_dcp_chunk, taken);
    index->ranges = OST_NEW(&index->scratch, ost_torch_range, taken);
    OST_NEED(index->chunks && index->ranges, error);
    index->chunk_count = 0;
    for (size_t i = 0; i < count; i++) {
        if (wanted[i]) {
            index->chunks[index->chunk_count] = chunks[i];
            index->ranges[index->chunk_count++] = ranges[i];
        }
    }
    const optstate_status status = ost_dcp_read_chunks(index, error);
    index->chunks = chunks;
    index->ranges = ranges;
    index->chunk_count = count;
    return status;
}

static optstate_status read_common(ost_mgr_reader *reader, const ost_input *step, optstate_error *error) {
    const ost_value *position = ost_map_get(reader->index.keys, OST_MEGATRON_COMMON_ITEM);
    const char *path = ost_path_join(reader->arena, step->path, OST_MEGATRON_COMMON_FILE);
    OST_NEED(path, error);
    if (ost_map_get(step->entries, OST_MEGATRON_COMMON_FILE)) {
        ost_torch_file file;
        OST_TRY(ost_torch_load(reader->state, path, &file, error));
        reader->common = file.root;
    } else if (position) {
        reader->common = ost_value_item(ost_value_item(reader->index.items[position->integer].by_rank, 0), 0);
    } else {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s is missing. It holds the step, the arguments and the optimizer's settings; restore it or "
                        "copy it again",
                        path);
    }
    if (!ost_value_is(reader->common, OPTSTATE_MAP)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: its common state is no dictionary", step->path);
    }
    ost_value *args = ost_map_get(reader->common, "args");
    args = ost_value_is(args, OPTSTATE_OBJECT) ? ost_map_get(args, "state") : args;
    if (ost_value_is(args, OPTSTATE_MAP)) {
        reader->args = args;
        OST_NEED(ost_map_set(reader->arena, reader->common, "args", args), error);
    }
    return OPTSTATE_OK;
}

static optstate_status add_groups(ost_mgr_reader *reader, const ost_value *groups, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(groups); i++) {
        ost_value *group = groups->items[i];
        if (!ost_value_is(group, OPTSTATE_MAP) || reader->groups->count == MAX_GROUPS) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s: its optimizer's groups are no dictionaries, or more than the limit of %d",
                            reader->index.folder, MAX_GROUPS);
        }
        /* Those are the saving rank's own numbers. */
        ost_map_remove(group, "params");
        size_t known = 0;
        while (known < reader->groups->count && !ost_value_equal(reader->groups->items[known], group)) {
            known++;
        }
        OST_NEED(known < reader->groups->count || ost_list_append(&reader->index.scratch, reader->groups, group),
                 error);
    }
    return OPTSTATE_OK;
}

static optstate_status keep_scaler(ost_mgr_reader *reader, ost_value *scaler, optstate_error *error) {
    OST_NEED(!scaler || ost_map_set(reader->arena, reader->framework, OST_MEGATRON_GRAD_SCALER, scaler), error);
    return OPTSTATE_OK;
}

/* One optimizer, a wrapper around one, or a chain of those. */
static optstate_status take_settings(ost_mgr_reader *reader, const ost_value *optimizer, optstate_error *error) {
    const ost_value *step = ost_map_get(ost_map_get(optimizer, "state"), "common_step");
    reader->common_step = step ? step : reader->common_step;
    OST_TRY(add_groups(reader, ost_map_get(optimizer, "param_groups"), error));
    OST_TRY(keep_scaler(reader, ost_map_get(optimizer, OST_MEGATRON_GRAD_SCALER), error));
    for (size_t i = 0; i < ost_value_count(optimizer); i++) {
        const ost_value *key = ost_value_has_keys(optimizer) ? optimizer->keys[i] : NULL;
        if (!key || key->kind == OPTSTATE_INT || ost_value_is_string(key, "optimizer")) {
            OST_TRY(take_settings(reader, optimizer->items[i], error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status take_value(ost_mgr_reader *reader, const ost_dcp_item *item, optstate_error *error) {
    ost_value *list = ost_value_item(item->by_rank, 0);
    const char *key = ost_mgr_unchained(item->key, NULL);
    if (!is_of_optimizer(item->key)) {
        OST_NEED(strcmp(item->key, OST_MEGATRON_COMMON_ITEM) == 0 ||
                     ost_map_set(reader->arena, ost_map_branch(reader->arena, reader->framework, OST_MEGATRON_OBJECTS),
                                 item->key, list),
                 error);
        return OPTSTATE_OK;
    }
    if (ost_glob_match(OST_MGR_BUCKETS "*.optimizer/shard_*", key)) {
        return take_settings(reader, ost_value_item(list, 0), error);
    }
    if (ost_glob_match(OST_MGR_BUCKETS "*." OST_MEGATRON_GRAD_SCALER "/shard_*", key)) {
        return keep_scaler(reader, ost_value_item(list, 0), error);
    }
    if (ost_glob_match(OST_MGR_BUCKETS "*.param_state/shard_*", key)) {
        return OST_MGR_UNREAD(reader, error, "it is in the form dp_zero_gather_scatter");
    }
    return ost_glob_match(OST_MGR_BUCKETS "*.per_bucket_numel*", key)
               ? OPTSTATE_OK
               : OST_MGR_UNREAD(reader, error, "its item %s is of no known form", item->key);
}

typedef struct placed_item {
    int64_t position;
    const ost_dcp_item *item;
} placed_item;

static int compare_places(const void *left, const void *right) {
    const placed_item *a = left;
    const placed_item *b = right;
    return a->position != b->position ? (a->position < b->position ? -1 : 1) : strcmp(a->item->key, b->item->key);
}

static optstate_status add_weight(ost_mgr_reader *reader, const ost_dcp_item *item, optstate_error *error) {
    ost_arena *arena = reader->arena;
    ost_tensor *weight = item->tensor;
    /* Such a linear layer's weight is kept in a few bits, and widened for the save. */
    const bool is_quantized = (ost_mgr_flag(reader, "fp8_param_gather") || ost_mgr_flag(reader, "fp4_param_gather")) &&
                              ost_glob_match("*.linear_*.weight", item->key);
    OST_NEED(!is_quantized || ost_attribute_set(arena, weight, OST_ATTR_LEAVES_MASTER, ost_value_bool(arena, true)),
             error);
    OST_NEED(!ost_mgr_is_buffer(item->key) ||
                 ost_attribute_set(arena, weight, OST_ATTR_ROLE, ost_value_string(arena, "buffer")),
             error);
    OST_NEED(ost_map_set(arena, reader->weights, item->key, ost_value_tensor(arena, weight)), error);
    OST_TRY(ost_tensor_seal(arena, weight, error));
    const optstate_status status = ost_tensor_check_coverage(weight, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s: %s", reader->index.folder, item->key);
    }
    return status;
}

/* The metadata has them in the order of the ranks that wrote them. */
static optstate_status take_items(ost_mgr_reader *reader, optstate_error *error) {
    ost_dcp_index *index = &reader->index;
    placed_item *weights = OST_NEW(&index->scratch, placed_item, index->keys->count);
    size_t count = 0;
    OST_NEED(weights, error);
    for (size_t i = 0; i < index->keys->count; i++) {
        const ost_dcp_item *item = &index->items[i];
        if (item->by_rank) {
            OST_TRY(take_value(reader, item, error));
        } else if (!is_of_optimizer(item->key)) {
            weights[count++] = (placed_item){ost_mgr_position(item->key), item};
        } else if (!ost_starts_with(ost_mgr_unchained(item->key, NULL), OST_MGR_BUCKETS) &&
                   !ost_starts_with(ost_mgr_unchained(item->key, NULL), "optimizer.state.")) {
            OST_TRY(OST_MGR_UNREAD(reader, error, "its tensor %s is of no known form", item->key));
        }
    }
    qsort(weights, count, sizeof *weights, compare_places);
    for (size_t i = 0; i < count; i++) {
        OST_TRY(add_weight(reader, weights[i].item, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_mgr_read_items(ost_mgr_reader *reader, const ost_input *step, optstate_error *error) {
    ost_dcp_index *index = &reader->index;
    OST_TRY(ost_dcp_read_metadata(index, OST_DCP_METADATA, 0, error));
    bool *wanted = OST_NEW(&index->scratch, bool, index->chunk_count);
    OST_NEED(wanted, error);
    for (size_t i = 0; i < index->chunk_count; i++) {
        const ost_dcp_item *item = &index->items[index->chunks[i].item];
        wanted[i] = item->by_rank || !ost_starts_with(ost_mgr_unchained(item->key, NULL), OST_MGR_BUCKETS);
    }
    OST_TRY(ost_mgr_read_chunks(reader, wanted, error));
    OST_TRY(read_common(reader, step, error));
    OST_TRY(take_settings(reader, ost_map_get(reader->common, "optimizer"), error));
    return take_items(reader, error);
}

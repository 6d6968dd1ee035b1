/* Joining the tensor-parallel ranks. */
#include "base/checked.h"
#include "formats/deepspeed/read/reader.h"
#include "formats/deepspeed/read/splits.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/omissions.h"
#include "training/rules.h"

typedef struct joiner {
    ost_dsr_reader *reader;
    ost_dsr_part *parts;
    size_t ranks;
    ost_dsr_split_info info;
    ost_tensor **weights; /* each rank's shard of the weight in hand */
    ost_tensor **shards;  /* and of one of its states */
    ost_value *unknown;   /* the weights whose split nothing records */
} joiner;

/* `key` is NULL for the weight. */
static optstate_status collect(const joiner *join, const ost_value *name, const ost_value *key, ost_tensor **shards,
                               optstate_error *error) {
    const int dp = OST_MAX(join->reader->state->layout.dp, 1);
    for (size_t rank = 0; rank < join->ranks; rank++) {
        const ost_dsr_part *part = &join->parts[rank];
        shards[rank] = ost_value_as_tensor(key ? ost_map_find(ost_map_find(part->moments, name), key)
                                               : ost_map_find(part->module, name));
        if (!shards[rank] || ost_dsr_is_placeholder(part, name) ||
            (key && !ost_tensor_has_shape(shards[rank], join->weights[rank]->ndim, join->weights[rank]->shape))) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: model-parallel rank %zu has no %s of %s, which rank 0 has",
                            join->reader->files.folder, rank, key ? ost_dsr_text(key) : "weight", name->text);
        }
        if (!shards[rank]->find_pieces) {
            ost_tensor_set_rank(shards[rank], (int)OST_MIN((int64_t)rank * dp, INT32_MAX));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status paste_runs(const joiner *join, const ost_dsr_split *split, ost_tensor *const *shards,
                                  ost_tensor **whole, optstate_error *error) {
    ost_arena *arena = join->reader->arena;
    const int axis = split->split.axis;
    ost_box shape = ost_tensor_box(shards[0]);
    shape.extent[axis] = split->length;
    OST_TRY(ost_tensor_create(arena, shards[0]->dtype, shape.ndim, shape.extent, whole, error));
    for (size_t rank = 0; rank < join->ranks; rank++) {
        const ost_value *runs = split->runs->items[rank];
        ost_box box = ost_tensor_box(shards[rank]);
        int64_t at[OPTSTATE_MAX_DIMS] = {0};
        for (size_t i = 0; i < runs->count; i++) {
            at[axis] = runs->items[i]->items[0]->integer;
            box.extent[axis] = runs->items[i]->items[1]->integer;
            OST_TRY(ost_view_paste(arena, *whole, at, shards[rank], &box, error));
            box.offset[axis] += box.extent[axis];
        }
    }
    return OPTSTATE_OK;
}

/* Gives the tensor as the ranks hold it, and as it is without a vocabulary's padding. */
static optstate_status join_shards(const joiner *join, const ost_dsr_split *split, const ost_value *name,
                                   ost_tensor *const *shards, ost_tensor **padded, ost_tensor **whole,
                                   optstate_error *error) {
    ost_arena *arena = join->reader->arena;
    const optstate_status status = split->runs
                                       ? paste_runs(join, split, shards, padded, error)
                                       : ost_split_join(arena, split->split, shards, join->ranks, padded, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s: %s", join->reader->files.folder, name->text);
        return status;
    }
    *whole = *padded;
    const bool is_padded = split->rows > 0 && (*padded)->ndim > 0 && (*padded)->shape[0] > split->rows;
    return is_padded ? ost_view_narrow(arena, *padded, 0, 0, split->rows, whole, error) : OPTSTATE_OK;
}

static optstate_status join_weight(const joiner *join, const ost_dsr_split *split, ost_value *name,
                                   optstate_error *error) {
    ost_arena *arena = join->reader->arena;
    ost_tensor *padded = NULL;
    ost_tensor *whole = NULL;
    OST_TRY(join_shards(join, split, name, join->weights, &padded, &whole, error));
    padded->attributes = join->weights[0]->attributes;
    OST_TRY(ost_split_record(arena, split->split, join->weights, split->runs ? 0 : join->ranks, padded, error));
    whole->attributes = padded->attributes;
    OST_NEED(!split->runs || ost_attribute_set(arena, whole, OST_DS_ATTR_TP_RUNS, split->runs), error);
    OST_NEED(whole == padded ||
                 ost_attribute_set(arena, whole, OST_DS_ATTR_PADDED_ROWS, ost_value_int(arena, padded->shape[0])),
             error);
    return ost_dsr_set_weight(join->reader, join->parts, name, whole, error);
}

static optstate_status join_states(const joiner *join, const ost_dsr_split *split, ost_value *name,
                                   optstate_error *error) {
    ost_arena *arena = join->reader->arena;
    const ost_value *states = ost_map_find(join->parts->moments, name);
    ost_value *joined = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(joined, error);
    for (size_t i = 0; i < ost_value_count(states); i++) {
        ost_value *item = states->items[i];
        ost_tensor *tensor = ost_value_as_tensor(item);
        ost_tensor *padded = NULL;
        if (tensor && ost_tensor_has_shape(tensor, join->weights[0]->ndim, join->weights[0]->shape)) {
            OST_TRY(collect(join, name, states->keys[i], join->shards, error));
            OST_TRY(join_shards(join, split, name, join->shards, &padded, &tensor, error));
            item = ost_value_tensor(arena, tensor);
        } else if (tensor && tensor->ndim > 0 && split->split.axis != OST_REPLICATED) {
            const char *key = ost_dsr_text(states->keys[i]);
            OST_TRY(ost_state_note_unread(
                join->reader->state, ost_arena_printf(arena, "optimizer/state/*/%s", key), error,
                "the optimizer's %s does not have its weight's shape, so the tensor-parallel ranks' "
                "cannot be joined, and it is absent",
                key));
            continue;
        }
        OST_NEED(ost_map_put(arena, joined, states->keys[i], item), error);
    }
    OST_NEED(!states || ost_map_put(arena, join->parts->moments, name, joined), error);
    return OPTSTATE_OK;
}

static optstate_status choose_split(const joiner *join, const ost_value *name, ost_dsr_split *split,
                                    optstate_error *error) {
    const ost_dsr_reader *reader = join->reader;
    const ost_split ruled = ost_rules_split(reader->input->plan, name->text, (ost_split){0});
    const optstate_status status =
        ost_dsr_find_split(reader->arena, &join->info, name->text, join->weights, join->ranks, split, error);
    if (status == OPTSTATE_UNSUPPORTED && !ruled.known) {
        ost_error_append(error, "; give its split with --plan");
        return status;
    }
    if (status != OPTSTATE_OK && status != OPTSTATE_UNSUPPORTED) {
        return status;
    }
    const bool is_buffer = ost_map_find(reader->buffers, name) || ost_dsr_is_tied_buffer(reader, name->text);
    if (join->weights[0]->ndim == 0 || (split->is_default && is_buffer && !ruled.known)) {
        *split = (ost_dsr_split){.split = {.known = true, .axis = OST_REPLICATED}};
    } else if (ruled.known && (split->is_default || !split->split.known)) {
        *split = (ost_dsr_split){.split = ruled};
    } else if (!split->runs) {
        split->split = ost_rules_split(reader->input->plan, name->text, split->split);
    }
    return OPTSTATE_OK;
}

static optstate_status join_name(const joiner *join, ost_value *name, optstate_error *error) {
    ost_dsr_split split;
    OST_TRY(collect(join, name, NULL, join->weights, error));
    OST_TRY(choose_split(join, name, &split, error));
    if (!split.split.known) {
        OST_NEED(ost_map_put(join->reader->arena, join->unknown, name, ost_map_find(join->parts->module, name)), error);
        return OPTSTATE_OK;
    }
    if (split.is_averaged) {
        OST_TRY(ost_state_warn(join->reader->state, error,
                               "DeepSpeed would average the parameters in parameter_to_average_patterns over the "
                               "tensor-parallel ranks; rank 0's are given"));
    }
    OST_TRY(join_states(join, &split, name, error));
    return join_weight(join, &split, name, error);
}

/* Model-parallel ranks that hold different tensors are no tensor-parallel ranks. */
static optstate_status check_names(const joiner *join, optstate_error *error) {
    for (size_t rank = 1; rank < join->ranks; rank++) {
        const ost_value *module = join->parts[rank].module;
        for (size_t i = 0; i < module->count; i++) {
            if (module->items[i]->kind == OPTSTATE_TENSOR && !ost_map_find(join->parts->module, module->keys[i])) {
                return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                                "%s: model-parallel rank %zu has %s, and rank 0 does not. Only tensor parallelism and "
                                "DeepSpeed's own pipelines can be joined",
                                join->reader->files.folder, rank, module->keys[i]->text);
            }
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_join_parts(ost_dsr_reader *reader, ost_dsr_part *parts, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const size_t ranks = (size_t)reader->tp;
    const ost_value *info = ost_map_get(reader->top, "universal_checkpoint_info");
    const ost_value *module = parts->module;
    joiner join = {reader,
                   parts,
                   ranks,
                   .weights = OST_NEW(arena, ost_tensor *, ranks),
                   .shards = OST_NEW(arena, ost_tensor *, ranks),
                   .unknown = ost_value_new(arena, OPTSTATE_MAP)};
    OST_NEED(join.weights && join.shards && join.unknown, error);
    OST_TRY(ost_dsr_read_split_info(arena, info ? info : ost_map_get(reader->wrapper, "universal_checkpoint_info"),
                                    &join.info, error));
    OST_TRY(check_names(&join, error));
    for (size_t i = 0; i < module->count; i++) {
        ost_value *name = module->keys[i];
        if (module->items[i]->kind == OPTSTATE_TENSOR && !ost_map_find(parts->aliases, name) &&
            !ost_dsr_is_placeholder(parts, name)) {
            OST_TRY(join_name(&join, name, error));
        }
    }
    if (join.unknown->count > 0) {
        const optstate_status status = OST_FAIL_NO_SPLIT(join.unknown, error);
        ost_error_prefix(error, "%s", reader->files.folder);
        return status;
    }
    return OPTSTATE_OK;
}

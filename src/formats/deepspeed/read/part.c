/* Filling a part: its module, its groups and their parameters. */
#include <string.h>

#include "base/checked.h"
#include "formats/deepspeed/read/flat.h"
#include "formats/deepspeed/read/reader.h"

optstate_status ost_dsr_part_start(ost_dsr_reader *reader, int tp_rank, ost_dsr_part *part, optstate_error *error) {
    ost_arena *arena = reader->arena;
    *part = (ost_dsr_part){
        .tp_rank = tp_rank,
        .module = ost_value_new(arena, OPTSTATE_MAP),
        .placeholders = ost_value_new(arena, OPTSTATE_MAP),
        .aliases = ost_value_new(arena, OPTSTATE_MAP),
        .moments = ost_value_new(arena, OPTSTATE_MAP),
        .groups = ost_value_new(arena, OPTSTATE_LIST),
        .stage_params = ost_value_new(arena, OPTSTATE_LIST),
        .expert_counts = ost_value_new(arena, OPTSTATE_MAP),
    };
    OST_NEED(part->module && part->placeholders && part->aliases && part->moments && part->groups &&
                 part->stage_params && part->expert_counts,
             error);
    for (int stage = 0; stage < reader->pp; stage++) {
        OST_NEED(ost_list_append(arena, part->stage_params, ost_value_new(arena, OPTSTATE_LIST)), error);
    }
    return OPTSTATE_OK;
}

typedef struct module_walk {
    ost_arena *arena;
    ost_dsr_part *part;
    const ost_torch_file *file;
    ost_value *by_address; /* from a position in the file to the first name whose tensor starts there */
} module_walk;

static optstate_status note_tie(const module_walk *walk, ost_value *name, const ost_tensor *tensor,
                                optstate_error *error) {
    const ost_torch_view *view = ost_torch_view_of(walk->file, tensor);
    if (!view || tensor->elems == 0) {
        return OPTSTATE_OK;
    }
    const int64_t address[] = {(int64_t)(intptr_t)view->storage, view->offset, tensor->elems};
    ost_value *key = ost_value_bytes(walk->arena, OPTSTATE_BYTES, address, sizeof address);
    OST_NEED(key, error);
    ost_value *first = ost_map_find(walk->by_address, key);
    if (!first) {
        OST_NEED(ost_map_put(walk->arena, walk->by_address, key, name), error);
        return OPTSTATE_OK;
    }
    const ost_tensor *other = ost_value_as_tensor(ost_map_find(walk->part->module, first));
    if (ost_torch_views_are_tied(view, ost_torch_view_of(walk->file, other))) {
        OST_NEED(ost_map_put(walk->arena, walk->part->aliases, name, first), error);
    }
    return OPTSTATE_OK;
}

static optstate_status add_entries(const module_walk *walk, const ost_value *state_dict, const char *prefix,
                                   optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(state_dict); i++) {
        ost_value *name = state_dict->keys[i];
        ost_value *item = state_dict->items[i];
        if (name->kind != OPTSTATE_STRING) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: a key of the module is no string", walk->file->path);
        }
        const char *text = prefix[0] ? ost_arena_printf(walk->arena, "%s%s", prefix, name->text) : name->text;
        OST_NEED(text, error);
        /* Megatron saves a dictionary for each submodule. */
        if (item->kind == OPTSTATE_MAP && !ost_dsr_is_extra_state(text)) {
            const char *inner = ost_arena_printf(walk->arena, "%s.", text);
            OST_NEED(inner, error);
            OST_TRY(add_entries(walk, item, inner, error));
            continue;
        }
        name = prefix[0] ? ost_value_string(walk->arena, text) : name;
        if (ost_map_get(walk->part->module, text)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the checkpoint has %s twice", walk->file->path, text);
        }
        OST_NEED(ost_map_put(walk->arena, walk->part->module, name, item), error);
        if (item->kind == OPTSTATE_TENSOR) {
            OST_TRY(note_tie(walk, name, item->tensor, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_add_module(ost_dsr_reader *reader, ost_dsr_part *part, const ost_torch_file *file,
                                   const ost_value *state_dict, const char *prefix, optstate_error *error) {
    const module_walk walk = {reader->arena, part, file, ost_value_new(reader->arena, OPTSTATE_MAP)};
    OST_NEED(walk.by_address && prefix, error);
    if (!ost_value_is(state_dict, OPTSTATE_MAP)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s holds no state dict of a module", file->path);
    }
    return add_entries(&walk, state_dict, prefix, error);
}

optstate_status ost_dsr_shape_of(const char *path, const ost_value *name, const ost_value *value, ost_dsr_shape *shape,
                                 optstate_error *error) {
    bool valid =
        name->kind == OPTSTATE_STRING && ost_value_as_ints(value, shape->shape, OPTSTATE_MAX_DIMS, &shape->ndim);
    shape->elems = 1;
    for (int axis = 0; valid && axis < shape->ndim; axis++) {
        valid = shape->shape[axis] >= 0 && OST_CHECKED_MUL(shape->elems, shape->shape[axis], &shape->elems);
    }
    if (!valid) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the recorded shape of \"%s\" is no shape", path,
                        ost_dsr_text(name));
    }
    return OPTSTATE_OK;
}

static bool has_settings(const ost_value *group, const ost_value *fields) {
    const size_t settings = ost_value_count(fields) - (ost_map_get(fields, "params") != NULL);
    bool same = group->count == settings + 1;
    for (size_t i = 0; same && i < ost_value_count(fields); i++) {
        const ost_value *item = ost_map_find(group, fields->keys[i]);
        same = ost_value_is_string(fields->keys[i], "params") ||
               (item && (item->kind == OPTSTATE_TENSOR || ost_value_equal(item, fields->items[i])));
    }
    return same;
}

/* Each stage has an optimizer of its own. Their groups are one where they have the same settings. */
static ost_value *group_of_earlier_stage(const ost_dsr_part *part, size_t position, const ost_value *fields) {
    ost_value *group = ost_value_item(part->groups, position);
    for (size_t i = 0; !(group && has_settings(group, fields)); i++) {
        group = ost_value_item(part->groups, i);
        if (!group) {
            break;
        }
    }
    return group;
}

optstate_status ost_dsr_add_group(ost_dsr_reader *reader, ost_dsr_part *part, int stage, const ost_value *fields,
                                  ost_dsr_group *group, optstate_error *error) {
    ost_arena *arena = reader->arena;
    ost_value *stage_groups = part->stage_params->items[stage];
    if (fields && fields->kind != OPTSTATE_MAP) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: a parameter group is no dictionary", reader->files.folder);
    }
    *group = (ost_dsr_group){stage, stage > 0 ? group_of_earlier_stage(part, stage_groups->count, fields) : NULL,
                             ost_value_new(arena, OPTSTATE_LIST)};
    OST_NEED(ost_list_append(arena, stage_groups, group->members), error);
    if (!group->fields) {
        group->fields = fields ? ost_value_copy(arena, fields) : ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(ost_list_append(arena, part->groups, group->fields) &&
                     ost_map_set(arena, group->fields, "params", ost_value_new(arena, OPTSTATE_LIST)),
                 error);
    }
    return OPTSTATE_OK;
}

static optstate_dtype model_dtype(const ost_dsr_reader *reader, const ost_dsr_part *part, optstate_dtype fallback) {
    if (reader->config.precision.dtype == OPTSTATE_BF16 || strcmp(reader->files.optimizer_prefix, "bf16_") == 0) {
        return OPTSTATE_BF16;
    }
    /* Before configs were saved, ZeRO ran in fp16 only. */
    const bool is_old = !reader->config.engine && !reader->version && part->module->count > 0;
    return is_old || reader->config.precision.dtype == OPTSTATE_F16 ? OPTSTATE_F16 : fallback;
}

optstate_status ost_dsr_set_weight(ost_dsr_reader *reader, ost_dsr_part *part, ost_value *name, ost_tensor *weight,
                                   optstate_error *error) {
    ost_arena *arena = reader->arena;
    OST_NEED(ost_map_put(arena, part->module, name, ost_value_tensor(arena, weight)), error);
    if (ost_dsr_is_placeholder(part, name)) {
        OST_NEED(ost_map_put(arena, part->placeholders, name, ost_value_new(arena, OPTSTATE_NONE)), error);
    }
    return OPTSTATE_OK;
}

static optstate_status settle_weight(ost_dsr_reader *reader, ost_dsr_part *part, int stage, ost_value *name,
                                     const ost_tensor *master, optstate_error *error) {
    const ost_tensor *weight = ost_value_as_tensor(ost_map_find(part->module, name));
    if (weight && !ost_dsr_is_placeholder(part, name)) {
        if (!ost_tensor_has_shape(weight, master->ndim, master->shape)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: %s has the shape %s, but its optimizer state has %s",
                            ost_dsr_model_of(reader, part, stage)->path, name->text,
                            ost_shape_format(weight->ndim, weight->shape).text,
                            ost_shape_format(master->ndim, master->shape).text);
        }
        return OPTSTATE_OK;
    }
    const optstate_dtype dtype = weight ? weight->dtype : model_dtype(reader, part, master->dtype);
    ost_tensor *rounded = NULL;
    OST_TRY(ost_dsr_cast(reader->arena, master, dtype, &rounded, error));
    return ost_dsr_set_weight(reader, part, name, rounded, error);
}

optstate_status ost_dsr_add_parameter(ost_dsr_reader *reader, ost_dsr_part *part, const ost_dsr_group *group,
                                      ost_value *name, ost_value *states, optstate_error *error) {
    const int stage = group->stage;
    ost_arena *arena = reader->arena;
    ost_tensor *master = ost_value_as_tensor(ost_map_get(states, "master"));
    const bool is_tied = reader->is_pipeline && ost_dsr_is_tied_module(ost_dsr_text(name));
    if (is_tied && master) {
        OST_TRY(ost_dsr_link_tied(reader, part, stage, master, &name, error));
    }
    OST_NEED(ost_list_append(arena, group->members, name), error);
    if (ost_map_find(part->moments, name)) {
        return is_tied ? OPTSTATE_OK
                       : OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the optimizer has the parameter %s twice",
                                  ost_dsr_model_of(reader, part, stage)->path, ost_dsr_text(name));
    }
    OST_NEED(ost_list_append(arena, ost_map_get(group->fields, "params"), name), error);
    OST_NEED(ost_map_put(arena, part->moments, name, states), error);
    return master && !part->indexed ? settle_weight(reader, part, stage, name, master, error) : OPTSTATE_OK;
}

/* Universal checkpoints: zero/<name>/<state>.pt holds one state of one parameter, whole. From stages 1 and 2 it is a
 * dictionary with the shaped tensor, and the step is a file too. From stage 3 it is a bare flat tensor, and the step is
 * in zero/optimizer_state.pt. */
#include <string.h>

#include "base/text.h"
#include "formats/deepspeed/read/names.h"
#include "formats/deepspeed/read/samples.h"
#include "io/folder.h"
#include "state/view.h"

typedef struct universal {
    ost_dsr_reader *reader;
    ost_dsr_part *part;
    const char *folder;           /* zero/ */
    const ost_value *groups;      /* param_groups */
    const ost_value *flat_states; /* stage 3's: rank 0's state for each sub-group */
    ost_value *first_files;       /* the files that the group's first parameter has */
} universal;

static optstate_status list_files(const universal *zero, const ost_value *name, const char **folder, ost_value **files,
                                  optstate_error *error) {
    ost_arena *arena = zero->reader->arena;
    ost_value *entries = NULL;
    ost_file_info info;
    OST_TRY(ost_path_inside(arena, zero->folder, name->text, folder, error));
    OST_TRY(ost_path_info(*folder, &info, error));
    OST_TRY(info.is_folder ? ost_folder_list(arena, *folder, &entries, error) : OPTSTATE_OK);
    *files = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(*files, error);
    for (size_t i = 0; entries && i < entries->count; i++) {
        const char *file = entries->keys[i]->text;
        OST_NEED(file[0] == '.' || !ost_ends_with(file, ".pt") || ost_list_append(arena, *files, entries->keys[i]),
                 error);
    }
    const char *missing = ost_map_get(entries, "fp32.pt") ? NULL : "fp32.pt";
    /* DeepSpeed converts only Adam, so one moment means that there were two. */
    if (!ost_map_get(entries, "exp_avg.pt") && ost_map_get(entries, "exp_avg_sq.pt")) {
        missing = "exp_avg.pt";
    }
    for (size_t i = 0; zero->first_files && i < zero->first_files->count && !missing; i++) {
        missing = ost_map_find(entries, zero->first_files->items[i]) ? NULL : zero->first_files->items[i]->text;
    }
    if (missing) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s/%s is missing: convert the ZeRO checkpoint again, or open that one", *folder, missing);
    }
    return OPTSTATE_OK;
}

/* Gives a stored tensor the weight's shape, or else the recorded one if it is flat. */
static optstate_status fit(const universal *zero, const ost_torch_file *file, ost_value *name,
                           const ost_dsr_shape *recorded, ost_tensor **tensor, optstate_error *error) {
    ost_dsr_reader *reader = zero->reader;
    ost_tensor *weight = ost_value_as_tensor(ost_map_find(zero->part->module, name));
    weight = ost_dsr_is_placeholder(zero->part, name) ? NULL : weight;
    if (weight && ost_value_int_or(ost_map_get(file->root, "vocab_tensor"), 0) && weight->ndim > 0 &&
        (*tensor)->ndim > 0 && (*tensor)->shape[0] < weight->shape[0]) {
        OST_TRY(ost_view_narrow(reader->arena, weight, 0, 0, (*tensor)->shape[0], &weight, error));
        OST_TRY(ost_dsr_set_weight(reader, zero->part, name, weight, error));
    }
    if (!weight && file->root->kind != OPTSTATE_TENSOR) {
        return OPTSTATE_OK;
    }
    const int ndim = weight ? weight->ndim : recorded->ndim;
    const int64_t *shape = weight ? weight->shape : recorded->shape;
    if ((*tensor)->elems != (weight ? weight->elems : recorded->elems)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s has %lld elements, but %s has the shape %s", file->path,
                        (long long)(*tensor)->elems, name->text, ost_shape_format(ndim, shape).text);
    }
    return ost_tensor_has_shape(*tensor, ndim, shape)
               ? OPTSTATE_OK
               : ost_view_reshape(reader->arena, *tensor, 0, ndim, shape, tensor, error);
}

static optstate_status read_state(const universal *zero, const char *folder, const char *file_name, ost_value *name,
                                  const ost_dsr_shape *recorded, ost_value *states, optstate_error *error) {
    ost_arena *arena = zero->reader->arena;
    const char *path = ost_path_join(arena, folder, file_name);
    const char *key = ost_arena_copy(arena, file_name, strlen(file_name) - strlen(".pt"));
    ost_torch_file file;
    OST_NEED(path && key, error);
    OST_TRY(ost_torch_load(zero->reader->state, path, &file, error));
    ost_value *value = file.root->kind == OPTSTATE_MAP ? ost_map_get(file.root, "param") : file.root;
    ost_tensor *tensor = ost_value_as_tensor(value);
    if (strcmp(key, "step") != 0) {
        if (!tensor) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s holds no tensor", path);
        }
        OST_TRY(fit(zero, &file, name, recorded, &tensor, error));
        value = ost_value_tensor(arena, tensor);
    }
    OST_NEED(ost_map_set(arena, states, strcmp(key, "fp32") == 0 ? "master" : key, value ? value : file.root), error);
    return OPTSTATE_OK;
}

/* ds_to_universal has cut round-robin buffers at the wrong places, without a word. */
static optstate_status refuse_misplaced(const universal *zero, const ost_value *name, const ost_value *states,
                                        optstate_error *error) {
    ost_dsr_reader *reader = zero->reader;
    ost_tensor *weight = ost_value_as_tensor(ost_map_find(zero->part->module, name));
    ost_tensor *master = ost_value_as_tensor(ost_map_get(states, "master"));
    bool same = true;
    if (weight && master && ost_dsr_is_round_robin(reader)) {
        OST_TRY(ost_tensor_seal(reader->arena, weight, error));
        OST_TRY(ost_tensor_seal(reader->arena, master, error));
        OST_TRY(ost_dsr_samples_round_to(&reader->gatherer, master, 0, weight, &same, error));
    }
    return same ? OPTSTATE_OK
                : OST_FAIL(error, OPTSTATE_CORRUPT,
                           "%s/%s/fp32.pt does not round to that weight: ds_to_universal misplaces the state of a run "
                           "with round_robin_gradients. Open the ZeRO checkpoint that it was made from",
                           zero->folder, name->text);
}

static optstate_status read_parameter(universal *zero, const ost_dsr_group *group, ost_value *name,
                                      const ost_value *shape, ost_value *step, optstate_error *error) {
    ost_dsr_reader *reader = zero->reader;
    ost_value *states = ost_value_new(reader->arena, OPTSTATE_MAP);
    ost_value *files = NULL;
    const char *folder = NULL;
    ost_dsr_shape recorded;
    OST_NEED(states && (!step || ost_map_set(reader->arena, states, "step", step)), error);
    OST_TRY(ost_dsr_shape_of(reader->models[0].path, name, shape, &recorded, error));
    OST_TRY(list_files(zero, name, &folder, &files, error));
    if (zero->first_files && files->count > zero->first_files->count) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s/%s is missing a file that %s has", zero->folder,
                        ost_dsr_text(ost_value_item(group->members, 0)), folder);
    }
    zero->first_files = zero->first_files ? zero->first_files : files;
    for (size_t i = 0; i < files->count; i++) {
        OST_TRY(read_state(zero, folder, files->items[i]->text, name, &recorded, states, error));
    }
    /* The converter dropped the step until version 0.14.1. */
    OST_TRY(ost_dsr_settle_step(reader, states, group->fields, ost_map_get(states, "exp_avg_sq") ? 1 : OST_DSR_NO_COUNT,
                                error));
    OST_TRY(refuse_misplaced(zero, name, states, error));
    return ost_dsr_add_parameter(reader, zero->part, group, name, states, error);
}

static optstate_status read_buffer(universal *zero, const ost_dsr_group *group, const ost_value *shapes,
                                   ost_value *step, optstate_error *error) {
    const int dp = zero->reader->state->layout.dp;
    const size_t ranks = ost_dsr_is_round_robin(zero->reader) && dp > 0 ? (size_t)dp : 1;
    if (!ost_value_is(shapes, OPTSTATE_MAP)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "the param_shapes of %s do not describe the groups of %s/optimizer_state.pt",
                        zero->reader->models[0].path, zero->folder);
    }
    for (size_t i = 0; i < shapes->count; i++) {
        const size_t position = ost_dsr_round_robin_position(i, shapes->count, ranks);
        OST_TRY(read_parameter(zero, group, shapes->keys[position], shapes->items[position], step, error));
    }
    return OPTSTATE_OK;
}

static optstate_status read_stage(universal *zero, int stage, optstate_error *error) {
    const ost_torch_file *model = ost_dsr_model_of(zero->reader, zero->part, stage);
    const ost_value *shapes = ost_map_get(model->root, "param_shapes");
    size_t next = 0;
    for (size_t g = 0; g < ost_value_count(zero->groups); g++) {
        const ost_value *params = ost_map_get(zero->groups->items[g], "params");
        const size_t buffers = zero->reader->files.sharded_model ? ost_value_count(params) : 1;
        ost_dsr_group group;
        /* Only the first stage's groups are kept, and a later one may have had fewer. */
        if (stage > 0 && next == ost_value_count(shapes)) {
            break;
        }
        OST_TRY(ost_dsr_add_group(zero->reader, zero->part, stage, zero->groups->items[g], &group, error));
        zero->first_files = NULL;
        for (size_t b = 0; b < buffers; b++) {
            const ost_value *key = ost_value_item(params, b);
            ost_value *step = key ? ost_map_get(ost_map_find(zero->flat_states, key), "step") : NULL;
            OST_TRY(read_buffer(zero, &group, ost_value_item(shapes, next++), step, error));
        }
    }
    if (next == 0 || next != ost_value_count(shapes)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s has %zu flat buffers, but %s/optimizer_state.pt has groups for %zu", model->path,
                        ost_value_count(shapes), zero->folder, next);
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_read_universal(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error) {
    universal zero = {reader, part, .folder = ost_path_join(reader->arena, reader->files.folder, "zero")};
    const char *path = ost_path_join(reader->arena, zero.folder, "optimizer_state.pt");
    ost_torch_file file;
    OST_NEED(path, error);
    OST_TRY(ost_torch_load(reader->state, path, &file, error));
    zero.groups = ost_map_get(file.root, "param_groups");
    zero.flat_states = ost_map_get(ost_map_get(file.root, "optimizer_state_dict"), "state");
    reader->wrapper = file.root;
    OST_TRY(ost_dsr_note_zero_wrapper(reader, file.root, error));
    for (int stage = 0; stage < reader->pp; stage++) {
        OST_TRY(read_stage(&zero, stage, error));
    }
    if (reader->is_pipeline && !reader->files.has_layers) {
        return ost_state_warn(reader->state, error,
                              "a universal checkpoint has no layer files, so the pipeline's buffers and frozen "
                              "parameters, if it had any, are absent");
    }
    return OPTSTATE_OK;
}

/* The order of reading: the model files, a part for each tensor-parallel rank, their join, and the scalars. */
#include <inttypes.h>
#include <limits.h>

#include "base/checked.h"
#include "formats/deepspeed/read/names.h"
#include "training/attributes.h"
#include "training/omissions.h"
#include "training/training.h"

static int count_in(const ost_value *map, const char *key) {
    const int64_t count = ost_value_int_or(ost_map_get(map, key), 0);
    return count > 0 && count <= INT_MAX ? (int)count : 0;
}

static optstate_status load_models(ost_dsr_reader *reader, int *count, optstate_error *error) {
    ost_arena *arena = reader->arena;
    ost_torch_file first;
    const char **paths = NULL;
    size_t capacity = 0;
    *count = 1;
    for (int rank = 0; rank < *count; rank++) {
        const char *name = ost_dsr_model_file_name(arena, &reader->files, 0, rank);
        OST_NEED(OST_GROW(arena, paths, capacity, (size_t)rank + 1), error);
        OST_TRY(ost_dsr_file_path(arena, &reader->files, name, "it holds the model", &paths[rank], error));
        if (rank == 0) {
            OST_TRY(ost_torch_load(reader->state, paths[0], &first, error));
            *count = OST_MAX(count_in(first.root, "mp_world_size"), reader->files.mp_ranks);
        }
    }
    reader->top = first.root;
    reader->models = OST_NEW(arena, ost_torch_file, (size_t)*count);
    OST_NEED(reader->models, error);
    reader->models[0] = first;
    OST_TRY(ost_torch_load_many(reader->state, arena, paths + 1, (size_t)*count - 1, reader->models + 1, error));
    for (int rank = 0; rank < *count; rank++) {
        OST_TRY(ost_dsr_check_same_save(reader, &reader->models[rank], error));
    }
    return OPTSTATE_OK;
}

static bool has_same_parameters(const ost_torch_file *a, const ost_torch_file *b) {
    const ost_value *left = ost_value_item(ost_map_get(a->root, "param_shapes"), 0);
    const ost_value *right = ost_value_item(ost_map_get(b->root, "param_shapes"), 0);
    bool same = ost_value_is(left, OPTSTATE_MAP) && left->count == ost_value_count(right);
    for (size_t i = 0; same && i < left->count; i++) {
        same = ost_map_find(right, left->keys[i]) != NULL;
    }
    return same;
}

/* Splits the model-parallel ranks into pipeline stages and tensor-parallel ranks. */
static optstate_status find_grid(ost_dsr_reader *reader, int count, optstate_error *error) {
    const ost_value *dimensions = ost_map_get(reader->top, "checkpoint_parallel_dimensions");
    reader->is_pipeline = ost_value_is(ost_map_get(reader->top, "module"), OPTSTATE_NONE);
    reader->tp = count_in(dimensions, "tp_degree");
    if (!reader->is_pipeline && count_in(dimensions, "pp_degree") > 1) {
        return OST_FAIL(
            error, OPTSTATE_UNSUPPORTED,
            "%s has %d pipeline stages but is no PipelineModule, so nothing says where each stage's layers belong",
            reader->files.folder, count_in(dimensions, "pp_degree"));
    }
    if (!reader->is_pipeline) {
        reader->tp = count;
    } else if (reader->tp == 0 && reader->files.has_layers) {
        reader->tp = OST_MAX(reader->files.layer_ranks, 1);
    } else if (reader->tp == 0) {
        do {
            reader->tp++;
        } while (reader->tp < count && has_same_parameters(reader->models, &reader->models[reader->tp]));
    }
    reader->pp = count / reader->tp;
    if (count % reader->tp != 0 || (reader->files.sharded_model && reader->pp > 1)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: its %d model files do not make stages of %d tensor-parallel ranks", reader->files.folder,
                        count, reader->tp);
    }
    return OPTSTATE_OK;
}

static optstate_status note_names(ost_arena *arena, const ost_value *names, ost_value *noted, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(names); i++) {
        ost_value *name = ost_value_has_keys(names) ? names->keys[i] : names->items[i];
        OST_NEED(name->kind != OPTSTATE_STRING || ost_map_put(arena, noted, name, name), error);
    }
    return OPTSTATE_OK;
}

static optstate_status note_roles(ost_dsr_reader *reader, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const bool lists_buffers = ost_value_is_container(ost_map_get(reader->top, "buffer_names"));
    reader->trained = ost_value_new(arena, OPTSTATE_MAP);
    reader->buffers = lists_buffers ? ost_value_new(arena, OPTSTATE_MAP) : NULL;
    OST_NEED(reader->trained && (reader->buffers || !lists_buffers), error);
    for (int stage = 0; stage < reader->pp; stage++) {
        const ost_value *root = reader->models[stage * reader->tp].root;
        const ost_value *shapes = ost_map_get(root, "param_shapes");
        for (size_t i = 0; ost_value_is_sequence(shapes) && i < shapes->count; i++) {
            OST_TRY(note_names(arena, shapes->items[i], reader->trained, error));
        }
        OST_TRY(note_names(arena, lists_buffers ? ost_map_get(root, "buffer_names") : NULL, reader->buffers, error));
    }
    return OPTSTATE_OK;
}

/* Ties that shared storage does not show: stage 3 stores no weights, and other files may hold copies. Outside stage 3
 * the list was made from addresses, and so also pairs an empty parameter with its neighbour. */
static optstate_status note_shared(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error) {
    const ost_value *shared = ost_map_get(reader->top, "shared_params");
    for (size_t i = 0; ost_value_is(shared, OPTSTATE_MAP) && i < shared->count; i++) {
        ost_value *name = shared->keys[i];
        const ost_tensor *alias = ost_value_as_tensor(ost_map_find(part->module, name));
        const ost_tensor *first = ost_value_as_tensor(ost_map_find(part->module, shared->items[i]));
        if (alias && !first) {
            OST_NEED(ost_map_set(reader->arena, reader->framework, OST_DS_FROZEN_EXCLUDED,
                                 ost_value_bool(reader->arena, true)),
                     error);
        }
        if (alias && first && alias != first && ost_tensor_has_shape(alias, first->ndim, first->shape) &&
            !ost_map_find(reader->trained, name) && !ost_map_find(part->aliases, shared->items[i])) {
            OST_NEED(ost_map_put(reader->arena, part->aliases, name, shared->items[i]), error);
        }
    }
    return OPTSTATE_OK;
}

/* The keys have been checked. NULL when memory runs out. */
static ost_value *submodules_of(ost_arena *arena, const ost_value *module) {
    ost_value *submodules = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = 0; i < module->count; i++) {
        if (module->items[i]->kind == OPTSTATE_MAP && !ost_dsr_is_extra_state(module->keys[i]->text) &&
            !ost_map_put(arena, submodules, module->keys[i], submodules_of(arena, module->items[i]))) {
            return NULL;
        }
    }
    return submodules;
}

static optstate_status read_module(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error) {
    const ost_dsr_files *files = &reader->files;
    const ost_torch_file *model = ost_dsr_model_of(reader, part, 0);
    if (!reader->is_pipeline) {
        const ost_value *module = ost_map_get(model->root, "module");
        OST_TRY(ost_dsr_add_module(reader, part, model, module, "", error));
        ost_value *submodules = submodules_of(reader->arena, module);
        OST_NEED(submodules && (!submodules->count ||
                                ost_map_set(reader->arena, reader->framework, OST_DS_SUBMODULES, submodules)),
                 error);
    } else if (files->has_layers || !files->universal) {
        OST_TRY(ost_dsr_read_layers(reader, part, error));
    }
    OST_TRY(files->sharded_model ? ost_dsr_mark_placeholders(reader, part, error) : OPTSTATE_OK);
    OST_TRY(ost_dsr_read_experts(reader, part, error));
    return note_shared(reader, part, error);
}

static optstate_status read_part(ost_dsr_reader *reader, int tp_rank, ost_dsr_part *part, optstate_error *error) {
    const ost_dsr_files *files = &reader->files;
    /* Stage 3's weights are in its optimizer files, so it cannot do without them. */
    const bool has_zero = files->optimizer_ranks > 0 || (files->sharded_model && reader->trained->count > 0);
    OST_TRY(ost_dsr_part_start(reader, tp_rank, part, error));
    OST_TRY(read_module(reader, part, error));
    for (int stage = 0; stage < reader->pp && !files->universal; stage++) {
        OST_TRY(has_zero ? ost_dsr_read_zero(reader, part, stage, error)
                         : ost_dsr_read_stage0(reader, part, stage, error));
    }
    OST_TRY(ost_dsr_check_experts(reader, part, error));
    return files->sharded_model ? ost_dsr_read_sharded_model(reader, part, error) : OPTSTATE_OK;
}

/* Indices mean nothing across ranks that each count their own parameters. */
static optstate_status drop_unnamed(ost_dsr_reader *reader, ost_dsr_part *parts, optstate_error *error) {
    bool indexed = false;
    for (int rank = 0; rank < reader->tp; rank++) {
        indexed = indexed || parts[rank].indexed;
    }
    if (!indexed || (reader->tp * reader->pp == 1 && parts->groups->count > 0)) {
        return OPTSTATE_OK;
    }
    parts->indexed = true;
    parts->moments = ost_value_new(reader->arena, OPTSTATE_MAP);
    parts->groups = ost_value_new(reader->arena, OPTSTATE_LIST);
    OST_NEED(parts->moments && parts->groups, error);
    return ost_state_note_unread(
        reader->state, "optimizer/*", error,
        "the optimizer is absent: the ranks' states cannot be joined, since the files do not name their "
        "parameters. " OST_DSR_ASK_FOR_NAMES);
}

/* People delete the optimizer files to save space. The weights are still of use, but the checkpoint is not whole. */
static optstate_status note_lost_optimizer(ost_dsr_reader *reader, optstate_error *error) {
    reader->state->layout.zero_stage = reader->config.placement.stage;
    if (reader->trained->count == 0) {
        return ost_state_warn(reader->state, error, "%s holds no optimizer state", reader->files.folder);
    }
    const char *name = ost_dsr_optimizer_file_name(reader->arena, &reader->files, 0, 0);
    const char *message =
        name ? ost_arena_printf(reader->arena,
                                "%s/%s is missing, as are the other ranks' optimizer files: the weights "
                                "can be read, but training cannot resume exactly",
                                reader->files.folder, name)
             : NULL;
    OST_NEED(message, error);
    OST_TRY(ost_state_note_damage(reader->state, true, error, "%s", message));
    return ost_state_note_unread(reader->state, "optimizer/*", error, "%s", message);
}

static optstate_status mark_weights_that_leave_masters(ost_dsr_reader *reader, optstate_error *error) {
    const ost_value *model = ost_map_get(reader->state->root, OST_MODEL);
    for (size_t i = 0; reader->config.precision.weights_leave_masters && i < ost_value_count(model); i++) {
        ost_tensor *weight = ost_value_as_tensor(model->items[i]);
        OST_NEED(!weight || ost_attribute_set(reader->arena, weight, OST_ATTR_LEAVES_MASTER,
                                              ost_value_bool(reader->arena, true)),
                 error);
    }
    return OPTSTATE_OK;
}

static optstate_status read_all(ost_dsr_reader *reader, optstate_error *error) {
    optstate_layout *layout = &reader->state->layout;
    int models = 0;
    reader->framework = ost_value_new(reader->arena, OPTSTATE_MAP);
    OST_NEED(reader->framework, error);
    OST_TRY(ost_dsr_files_find(reader->arena, reader->input, &reader->files, error));
    OST_TRY(load_models(reader, &models, error));
    OST_TRY(find_grid(reader, models, error));
    OST_TRY(note_roles(reader, error));
    OST_TRY(ost_dsr_note_settings(reader, reader->top, error));
    if (reader->files.optimizer_ranks == 0 && reader->config.precision.dtype == OPTSTATE_BF16) {
        reader->files.optimizer_prefix = "bf16_";
    }
    const int dp = count_in(reader->top, "dp_world_size");
    *layout = (optstate_layout){.dp = dp ? dp : -1, .tp = reader->tp, .pp = reader->pp, .ep = 1, .zero_stage = -1};

    ost_dsr_part *parts = OST_NEW(reader->arena, ost_dsr_part, (size_t)reader->tp);
    OST_NEED(parts, error);
    for (int rank = 0; rank < reader->tp; rank++) {
        OST_TRY(read_part(reader, rank, &parts[rank], error));
    }
    OST_TRY(drop_unnamed(reader, parts, error));
    OST_TRY(reader->tp > 1 ? ost_dsr_join_parts(reader, parts, error) : OPTSTATE_OK);
    OST_TRY(reader->files.universal ? ost_dsr_read_universal(reader, parts, error) : OPTSTATE_OK);
    OST_TRY(reader->wrapper ? OPTSTATE_OK : note_lost_optimizer(reader, error));
    if (layout->dp < 0 || !OST_CHECKED_MUL(layout->dp, models, &layout->ranks)) {
        layout->ranks = -1;
    }
    /* Finishing would derive it from stored pieces, and stage 3 has next to none. */
    if (reader->files.sharded_model && reader->files_hash) {
        reader->state->identity = ost_arena_printf(reader->arena, "%016" PRIx64, reader->files_hash);
        OST_NEED(reader->state->identity, error);
    }
    OST_TRY(ost_dsr_build_tree(reader, parts, error));
    OST_TRY(mark_weights_that_leave_masters(reader, error));
    return ost_dsr_read_scalars(reader, error);
}

optstate_status ost_deepspeed_read(ost_state *state, const ost_input *input, optstate_error *error) {
    ost_dsr_reader reader = {.state = state, .arena = &state->arena, .input = input, .first_step = -1};
    const optstate_status status = read_all(&reader, error);
    ost_gatherer_release(&reader.gatherer);
    return status;
}

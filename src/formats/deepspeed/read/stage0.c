/* Without ZeRO the whole optimizer is in the model file, or in one file for each expert-parallel rank. It is a torch
 * optimizer's state dict, alone or inside a wrapper that adds masters. */
#include "base/checked.h"
#include "formats/deepspeed/read/names.h"
#include "formats/deepspeed/read/owners.h"
#include "training/names.h"
#include "training/omissions.h"

typedef struct shaped {
    ost_dsr_reader *reader;
    ost_dsr_part *part;
    int stage;
    int ep;
    const char *path;        /* of the first file, which `groups` is from */
    const ost_value *groups; /* param_groups */
    ost_value *states;       /* [expert-parallel rank][index] is a map of states */
    size_t count;            /* of indices */
} shaped;

static const ost_value *inner_of(const ost_value *fields) {
    const ost_value *inner = ost_map_get(fields, "optimizer_state_dict");
    return inner ? inner : fields;
}

static size_t count_params(const ost_value *fields) {
    const ost_value *groups = ost_map_get(inner_of(fields), "param_groups");
    size_t count = 0;
    for (size_t g = 0; g < ost_value_count(groups); g++) {
        count += ost_value_count(ost_map_get(groups->items[g], "params"));
    }
    return count;
}

static optstate_status add_entry(ost_dsr_reader *reader, const ost_value *group, const ost_value *own,
                                 ost_value *master, ost_value *entries, optstate_error *error) {
    ost_arena *arena = reader->arena;
    ost_value *states = own ? ost_value_copy(arena, own) : ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_list_append(arena, entries, states), error);
    if (states->count > 0) {
        OST_TRY(ost_dsr_settle_step(reader, states, group, ost_map_get(states, "exp_avg_sq") ? 0 : OST_DSR_NO_COUNT,
                                    error));
    }
    OST_NEED(!master || ost_map_set(arena, states, "master", master), error);
    return OPTSTATE_OK;
}

/* The states of one file in the optimizer's order. Their keys may be addresses, which say nothing of it. */
static optstate_status list_entries(ost_dsr_reader *reader, const ost_torch_file *file, ost_value *entries,
                                    optstate_error *error) {
    const ost_value *fields = ost_map_get(file->root, "optimizer");
    const ost_value *masters = ost_map_get(fields, "fp32_groups");
    const ost_value *groups = ost_map_get(inner_of(fields), "param_groups");
    for (size_t g = 0; g < ost_value_count(groups); g++) {
        const ost_value *params = ost_map_get(groups->items[g], "params");
        for (size_t i = 0; i < ost_value_count(params); i++) {
            const ost_value *own = ost_map_find(ost_map_get(inner_of(fields), "state"), params->items[i]);
            const ost_value *of_group = masters ? ost_value_item(masters, g) : NULL;
            ost_value *master = of_group ? ost_value_item(of_group, i) : NULL;
            if ((masters && !ost_value_is(master, OPTSTATE_TENSOR)) || (own && own->kind != OPTSTATE_MAP)) {
                return OST_FAIL(error, OPTSTATE_CORRUPT,
                                "%s: parameter %zu of group %zu has no master, or its state is no dictionary",
                                file->path, i, g);
            }
            OST_TRY(add_entry(reader, groups->items[g], own, master, entries, error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status build_indexed(const shaped *optimizer, ost_value *root, optstate_error *error) {
    ost_arena *arena = optimizer->reader->arena;
    ost_value *branch = ost_map_branch(arena, root, OST_OPTIMIZER);
    ost_value *state = branch ? ost_map_branch(arena, branch, "state") : NULL;
    ost_value *groups = ost_value_copy(arena, optimizer->groups);
    OST_NEED(state && ost_map_set(arena, branch, "param_groups", groups), error);
    for (size_t g = 0, index = 0; g < groups->count; g++) {
        const ost_value *params = ost_map_get(groups->items[g], "params");
        for (size_t i = 0; i < ost_value_count(params); i++, index++) {
            ost_value *own = optimizer->states->items[0]->items[index];
            params->items[i] = ost_value_int(arena, (int64_t)index);
            OST_NEED(params->items[i] && (own->count == 0 || ost_map_put(arena, state, params->items[i], own)), error);
        }
    }
    return OPTSTATE_OK;
}

/* Names the indices as for any other format, in a tree that has only these tensors and this optimizer. `given` may be
 * NULL. `names` is NULL if they cannot be inferred. */
static optstate_status name_in_tree(const shaped *optimizer, ost_value *tensors, const ost_value *given,
                                    ost_value **names, optstate_error *error) {
    ost_state *state = optimizer->reader->state;
    ost_value *real_root = state->root;
    ost_value *root = ost_value_new(&state->arena, OPTSTATE_MAP);
    OST_NEED(root && ost_map_set(&state->arena, root, OST_MODEL, tensors), error);
    OST_TRY(build_indexed(optimizer, root, error));
    state->root = root;
    optstate_status status =
        given ? ost_optimizer_bind_names(state, given, error) : ost_optimizer_infer_names(state, error);
    ost_training *training = NULL;
    status = status == OPTSTATE_OK ? ost_training_of(state, &training, error) : status;
    state->root = real_root;
    OST_TRY(status);
    const ost_optimizer *found = ost_optimizer_named(training, OST_OPTIMIZER);
    const bool is_named = !found || !found->is_indexed;
    *names = is_named ? ost_value_new(&state->arena, OPTSTATE_LIST) : NULL;
    OST_NEED(*names || !is_named, error);
    for (size_t i = 0; found && is_named && i < found->count; i++) {
        OST_NEED(ost_list_append(&state->arena, *names, found->parameters[i].key), error);
    }
    return OPTSTATE_OK;
}

/* The stages take the layers in order, but where one ends is certain only if no tensor is left out of them. */
static optstate_status keep_this_stage(const shaped *optimizer, ost_value **tensors, optstate_error *error) {
    ost_dsr_reader *reader = optimizer->reader;
    const ost_value *all = *tensors;
    size_t needed = 0;
    for (int stage = optimizer->stage; stage < reader->pp; stage++) {
        needed += count_params(ost_map_get(ost_dsr_model_of(reader, optimizer->part, stage)->root, "optimizer"));
    }
    *tensors = ost_value_new(reader->arena, OPTSTATE_MAP);
    OST_NEED(*tensors, error);
    for (size_t i = 0; needed == all->count && i < optimizer->count; i++) {
        OST_NEED(ost_map_put(reader->arena, *tensors, all->keys[i], all->items[i]), error);
    }
    return OPTSTATE_OK;
}

/* The names that param_shapes or --names gives this stage's indices, or NULL. */
static optstate_status list_given(const shaped *optimizer, ost_value **given, optstate_error *error) {
    ost_dsr_reader *reader = optimizer->reader;
    ost_dsr_part *part = optimizer->part;
    const ost_value *shapes = ost_map_get(ost_dsr_model_of(reader, part, optimizer->stage)->root, "param_shapes");
    const ost_value *names = reader->input->names;
    const bool is_recorded = ost_value_is_sequence(shapes);
    *given = is_recorded || names ? ost_value_new(reader->arena, OPTSTATE_LIST) : NULL;
    OST_NEED(*given || !(is_recorded || names), error);
    for (size_t g = 0; is_recorded && g < shapes->count; g++) {
        for (size_t i = 0; ost_value_is(shapes->items[g], OPTSTATE_MAP) && i < shapes->items[g]->count; i++) {
            OST_NEED(ost_list_append(reader->arena, *given, shapes->items[g]->keys[i]), error);
        }
    }
    const bool takes_the_rest = optimizer->stage == reader->pp - 1;
    while (!is_recorded && names && part->names_used < names->count &&
           (takes_the_rest || (*given)->count < optimizer->count)) {
        OST_NEED(ost_list_append(reader->arena, *given, names->items[part->names_used++]), error);
    }
    if (is_recorded && (*given)->count != optimizer->count) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: param_shapes has %u parameters, but the optimizer has %zu",
                        optimizer->path, (*given)->count, optimizer->count);
    }
    return OPTSTATE_OK;
}

static optstate_status find_names(const shaped *optimizer, ost_value **names, optstate_error *error) {
    ost_dsr_reader *reader = optimizer->reader;
    const ost_value *entries = optimizer->states->items[0];
    ost_value *masters = ost_value_new(reader->arena, OPTSTATE_LIST);
    ost_value *tensors = NULL;
    OST_NEED(masters, error);
    OST_TRY(list_given(optimizer, names, error));
    if (*names && !reader->input->names) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_dsr_unclaimed(reader, optimizer->part, NULL, optimizer->ep, &tensors, error));
    if (*names) {
        return name_in_tree(optimizer, tensors, *names, names, error);
    }
    for (size_t i = 0; i < entries->count && ost_map_get(entries->items[i], "master"); i++) {
        OST_NEED(ost_list_append(reader->arena, masters, ost_map_get(entries->items[i], "master")), error);
    }
    if (masters->count == entries->count) {
        OST_TRY(ost_dsr_recover_owners(reader, optimizer->part, optimizer->ep, masters, names, error));
    }
    if (*names) {
        return OPTSTATE_OK;
    }
    OST_TRY(reader->pp > 1 ? keep_this_stage(optimizer, &tensors, error) : OPTSTATE_OK);
    return name_in_tree(optimizer, tensors, NULL, names, error);
}

static ost_value *slice_of(ost_arena *arena, const ost_value *list, size_t begin, size_t count) {
    ost_value *slice = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t i = 0; slice && i < count; i++) {
        ost_value *item = list ? list->items[begin + i] : ost_value_int(arena, (int64_t)(begin + i));
        slice = ost_list_append(arena, slice, item) ? slice : NULL;
    }
    return slice;
}

/* With no names, the indices stand for them. */
static optstate_status add_groups(const shaped *optimizer, const ost_value *names, optstate_error *error) {
    ost_dsr_reader *reader = optimizer->reader;
    for (size_t g = 0, begin = 0; g < optimizer->groups->count; g++) {
        const size_t count = ost_value_count(ost_map_get(optimizer->groups->items[g], "params"));
        ost_value *members = slice_of(reader->arena, names, begin, count);
        ost_value *states = ost_value_new(reader->arena, OPTSTATE_LIST);
        ost_dsr_group group;
        OST_NEED(members && states, error);
        for (int r = 0; r < optimizer->ep; r++) {
            OST_NEED(ost_list_append(reader->arena, states,
                                     slice_of(reader->arena, optimizer->states->items[r], begin, count)),
                     error);
        }
        OST_TRY(
            ost_dsr_add_group(reader, optimizer->part, optimizer->stage, optimizer->groups->items[g], &group, error));
        OST_TRY(ost_dsr_add_parameters(reader, optimizer->part, &group, members, states, error));
        begin += count;
    }
    return OPTSTATE_OK;
}

static optstate_status read_shaped(ost_dsr_reader *reader, ost_dsr_part *part, int stage, const ost_torch_file *files,
                                   int ep, optstate_error *error) {
    const ost_value *fields = ost_map_get(files->root, "optimizer");
    const shaped optimizer = {reader,
                              part,
                              stage,
                              ep,
                              files->path,
                              ost_map_get(inner_of(fields), "param_groups"),
                              ost_value_new(reader->arena, OPTSTATE_LIST),
                              count_params(fields)};
    ost_value *names = NULL;
    OST_NEED(optimizer.states, error);
    if (!ost_value_is_sequence(optimizer.groups)) {
        return ost_state_note_unread(reader->state, "optimizer/*", error,
                                     "%s: its optimizer is of an unknown kind, and was not read", files->path);
    }
    for (int r = 0; r < ep; r++) {
        ost_value *entries = ost_value_new(reader->arena, OPTSTATE_LIST);
        OST_NEED(ost_list_append(reader->arena, optimizer.states, entries), error);
        OST_TRY(list_entries(reader, &files[r], entries, error));
        if (entries->count != optimizer.count) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s and %s are from two different saves: they differ in their groups", files[r].path,
                            files->path);
        }
    }
    OST_TRY(find_names(&optimizer, &names, error));
    part->indexed = part->indexed || !names;
    return names || reader->tp * reader->pp * ep == 1 ? add_groups(&optimizer, names, error) : OPTSTATE_OK;
}

static optstate_status load_expert_optimizers(ost_dsr_reader *reader, int mp_rank, const ost_torch_file **files,
                                              optstate_error *error) {
    const char **paths = NULL;
    size_t capacity = 0;
    const int count = reader->files.expert_optimizers;
    for (int r = 0; r < count; r++) {
        const char *name = ost_arena_printf(reader->arena, "expp_rank_%d_mp_rank_%02d_optim_states.pt", r, mp_rank);
        OST_NEED(OST_GROW(reader->arena, paths, capacity, (size_t)r + 1), error);
        OST_TRY(ost_dsr_file_path(reader->arena, &reader->files, name, "it holds the state of some experts", &paths[r],
                                  error));
    }
    ost_torch_file *loaded = OST_NEW(reader->arena, ost_torch_file, (size_t)count);
    OST_NEED(loaded, error);
    *files = loaded;
    return ost_torch_load_many(reader->state, reader->arena, paths, (size_t)count, loaded, error);
}

optstate_status ost_dsr_read_stage0(ost_dsr_reader *reader, ost_dsr_part *part, int stage, optstate_error *error) {
    const int mp_rank = stage * reader->tp + part->tp_rank;
    const int ep = OST_MAX(reader->files.expert_optimizers, 1);
    const ost_torch_file *files = ost_dsr_model_of(reader, part, stage);
    OST_TRY(reader->files.expert_optimizers ? load_expert_optimizers(reader, mp_rank, &files, error) : OPTSTATE_OK);
    const ost_value *fields = ost_map_get(files->root, "optimizer");
    if (!ost_value_is(fields, OPTSTATE_MAP)) {
        return OPTSTATE_OK;
    }
    if (!ost_map_get(fields, "fp32_groups_flat")) {
        reader->wrapper = reader->wrapper ? reader->wrapper : fields;
        OST_TRY(ost_dsr_note_wrapper(reader, ost_map_get(fields, "fp32_groups") ? "FP16_UnfusedOptimizer" : NULL, 0,
                                     error));
        return read_shaped(reader, part, stage, files, ep, error);
    }
    ost_dsr_optimizer *optimizers = OST_NEW(reader->arena, ost_dsr_optimizer, (size_t)ep);
    OST_NEED(optimizers, error);
    for (int r = 0; r < ep; r++) {
        OST_TRY(ost_dsr_load_fused(reader, &files[r], ost_map_get(files[r].root, "optimizer"), mp_rank, &optimizers[r],
                                   error));
    }
    OST_TRY(ost_dsr_note_wrapper(reader, "FP16_Optimizer", 0, error));
    return ost_dsr_place_buffers(reader, part, stage, optimizers, ep, error);
}

/* One stage's optimizer files: a plain optimizer's dictionary for each tensor-parallel rank, or ZeRO-1's for each rank.
 */
#include <string.h>

#include "base/checked.h"
#include "formats/neuron/naming.h"
#include "formats/neuron/rank_file.h"
#include "formats/neuron/writer.h"
#include "state/transfer.h"
#include "state/view.h"

typedef struct builder {
    ost_neuron_writer *writer;
    ost_arena *arena;
    optstate_error *error;
    int ranks;
    ost_value **files;
    ost_value *groups;
    ost_value *names;  /* of the stored parameters, by index */
    ost_value *shapes; /* for each group, its members' */
    ost_value *placed; /* each stored parameter's group */
} builder;

static optstate_status cut_rows(builder *at, ost_tensor *local, int dp_rank, ost_tensor **part) {
    *part = local;
    if (at->writer->dp == 1 || local->ndim == 0) {
        return OPTSTATE_OK;
    }
    const int64_t rows = OST_DIV_UP(local->shape[0], at->writer->dp);
    ost_box box = ost_tensor_box(local);
    box.extent[0] = rows;
    OST_TRY(ost_tensor_create(at->arena, local->dtype, box.ndim, box.extent, part, at->error));
    box.offset[0] = OST_MIN(rows * dp_rank, local->shape[0]);
    box.extent[0] = OST_MIN(rows, local->shape[0] - box.offset[0]);
    OST_TRY(ost_view_paste(at->arena, *part, NULL, local, &box, at->error));
    box.offset[0] = box.extent[0];
    box.extent[0] = rows - box.offset[0];
    return ost_view_paste_zeros(at->arena, *part, &box, at->error);
}

static optstate_status put_state(builder *at, int rank, ost_value *index, ost_value *key, ost_value *item) {
    ost_arena *arena = at->arena;
    if (ost_value_is_string(key, "master")) {
        OST_NEED(ost_map_put(arena, ost_map_branch(arena, at->files[rank], "sharded_master_weights"), index, item),
                 at->error);
        return OPTSTATE_OK;
    }
    ost_value *all = ost_map_get(at->files[rank], at->writer->zero ? "base_state" : "state");
    OST_NEED(ost_map_find(all, index) || ost_map_put(arena, all, index, ost_value_new(arena, OPTSTATE_MAP)), at->error);
    OST_NEED(ost_map_put(arena, ost_map_find(all, index), key, item), at->error);
    return OPTSTATE_OK;
}

static ost_value *states_of(const builder *at, const ost_neuron_member *member) {
    return ost_map_get(at->writer->optimizer->states, member->name);
}

static optstate_status differs(const builder *at, const ost_neuron_stored *stored, size_t member, const char *what) {
    return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT, "%s and %s are fused into %s, but differ in their %s",
                    stored->members[0].name, stored->members[member].name, stored->name, what);
}

static optstate_status add_scalar(builder *at, const ost_neuron_stored *stored, ost_value *index, ost_value *key) {
    ost_value *value = ost_map_find(states_of(at, stored->members), key);
    for (size_t i = 1; i < stored->member_count; i++) {
        const ost_value *other = ost_map_find(states_of(at, &stored->members[i]), key);
        double numbers[2] = {0};
        if (other && !ost_value_equal(value, other)) {
            OST_TRY(ost_value_read_number(at->arena, value, &numbers[0], at->error));
            OST_TRY(ost_value_read_number(at->arena, other, &numbers[1], at->error));
        }
        if (!other || numbers[0] != numbers[1]) {
            return differs(at, stored, i, key->text);
        }
    }
    for (int rank = 0; rank < at->ranks; rank++) {
        OST_TRY(put_state(at, rank, index, key, value));
    }
    return OPTSTATE_OK;
}

static optstate_status add_state(builder *at, const ost_neuron_stored *stored, ost_value *index, ost_value *key) {
    const int tp = at->writer->tp;
    const ost_tensor *first = ost_value_as_tensor(ost_map_find(states_of(at, stored->members), key));
    if (!first || first->ndim == 0) {
        return add_scalar(at, stored, index, key);
    }
    ost_tensor **wholes = OST_NEW(at->arena, ost_tensor *, stored->member_count);
    ost_tensor **parts = OST_NEW(at->arena, ost_tensor *, (size_t)tp);
    OST_NEED(wholes && parts, at->error);
    for (size_t i = 0; i < stored->member_count; i++) {
        const ost_tensor *weight = ost_map_get(at->writer->model, stored->members[i].name)->tensor;
        wholes[i] = ost_value_as_tensor(ost_map_find(states_of(at, &stored->members[i]), key));
        if (!wholes[i]) {
            return differs(at, stored, i, "optimizer states");
        }
        if (!ost_tensor_has_shape(wholes[i], weight->ndim, weight->shape)) {
            return OST_FAIL(at->error, OPTSTATE_UNSUPPORTED,
                            "optimizer/state/%s/%s does not have its weight's shape, so it cannot be cut like it. "
                            "--exclude 'optimizer/*' writes the weights alone",
                            stored->members[i].name, key->text);
        }
    }
    OST_TRY(ost_neuron_cut(at->arena, stored, wholes, tp, parts, at->error));
    for (int rank = 0; rank < at->ranks; rank++) {
        ost_tensor *part = NULL;
        OST_TRY(cut_rows(at, parts[rank % tp], rank / tp, &part));
        OST_TRY(put_state(at, rank, index, key, ost_value_tensor(at->arena, part)));
    }
    return OPTSTATE_OK;
}

static optstate_status add_states(builder *at, const ost_neuron_stored *stored, ost_value *index) {
    const ost_value *states = states_of(at, stored->members);
    for (size_t i = 1; i < stored->member_count; i++) {
        if (ost_value_count(states_of(at, &stored->members[i])) != ost_value_count(states)) {
            return differs(at, stored, i, "optimizer states");
        }
    }
    for (size_t i = 0; ost_value_has_keys(states) && i < states->count; i++) {
        if (!ost_value_as_string(states->keys[i])) {
            return OST_FAIL(at->error, OPTSTATE_UNSUPPORTED,
                            "optimizer/state/%s is not a map of named states. --exclude 'optimizer/*' writes the "
                            "weights alone",
                            stored->members[0].name);
        }
        OST_TRY(ost_neuron_has_no_place_for(states->keys[i]->text) ? OPTSTATE_OK
                                                                   : add_state(at, stored, index, states->keys[i]));
    }
    return OPTSTATE_OK;
}

static optstate_status add_parameter(builder *at, const ost_parameter *entry, ost_value *group) {
    ost_arena *arena = at->arena;
    const ost_neuron_writer *writer = at->writer;
    if (!entry->weight) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT, "the optimizer has the parameter %s, but the model does not",
                        entry->name);
    }
    ost_value *name = ost_map_get(writer->owners, entry->name);
    const ost_value *placed = name ? ost_map_find(at->placed, name) : NULL;
    if (placed && placed != group) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT, "the parts of %s are in different parameter groups",
                        name->text);
    }
    if (!name || placed) { /* of another stage, or a later part of a fused one */
        return OPTSTATE_OK;
    }
    const ost_tensor *local = ost_value_as_tensor(ost_map_find(writer->parameters, name));
    if (!local) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT, "%s is in the optimizer, but is a buffer or an alias",
                        entry->name);
    }
    ost_value *index = ost_value_int(arena, at->names->count);
    ost_value *shape = ost_value_ints(arena, OPTSTATE_LIST, local->shape, (size_t)local->ndim);
    ost_value *listed_names = ost_map_get(group, "param_names");
    const bool shows_shape = writer->zero || (local->ndim > 0 && ost_value_count(entry->states) > 1);
    OST_NEED(ost_map_put(arena, at->placed, name, group) && ost_list_append(arena, at->names, name) &&
                 ost_list_append(arena, ost_map_get(group, "params"), index) &&
                 (!listed_names || ost_list_append(arena, listed_names, name)) &&
                 ost_list_append(arena, at->shapes->items[at->shapes->count - 1],
                                 shows_shape ? shape : ost_value_new(arena, OPTSTATE_NONE)),
             at->error);
    for (int rank = 0; writer->zero && rank < at->ranks; rank++) {
        OST_NEED(ost_map_put(arena, ost_map_get(at->files[rank], "shape_info"), index, shape), at->error);
    }
    return add_states(at, ost_neuron_mapping_find(&writer->mapping, name->text), index);
}

static optstate_status add_group(builder *at, const ost_group *source) {
    ost_arena *arena = at->arena;
    ost_value *group = source->fields ? ost_value_copy(arena, source->fields) : ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, group, "params", ost_value_new(arena, OPTSTATE_LIST)) &&
                 (!ost_map_get(group, "param_names") ||
                  ost_map_set(arena, group, "param_names", ost_value_new(arena, OPTSTATE_LIST))) &&
                 ost_list_append(arena, at->groups, group) &&
                 ost_list_append(arena, at->shapes, ost_value_new(arena, OPTSTATE_LIST)),
             at->error);
    if (!ost_map_get(group, "lr")) {
        OST_TRY(ost_state_warn(at->writer->state, at->error,
                               "the source has no hyperparameters for the optimizer; give them with "
                               "--set 'optimizer/param_groups/*/lr=...' and so on"));
    }
    for (size_t i = 0; i < source->count; i++) {
        OST_TRY(add_parameter(at, &source->parameters[i], group));
    }
    return OPTSTATE_OK;
}

static optstate_status start_files(builder *at) {
    ost_arena *arena = at->arena;
    for (int rank = 0; rank < at->ranks; rank++) {
        ost_value *file = at->files[rank] = ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(ost_map_branch(arena, file, "state") && ost_map_set(arena, file, "param_groups", at->groups) &&
                     (!at->writer->zero ||
                      (ost_map_branch(arena, file, "base_state") && ost_map_branch(arena, file, "shape_info"))),
                 at->error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_neuron_write_optimizer(ost_neuron_writer *writer) {
    ost_arena *arena = writer->arena;
    builder at = {
        .writer = writer,
        .arena = arena,
        .error = writer->error,
        .ranks = writer->dp * writer->tp,
        .files = OST_NEW(arena, ost_value *, (size_t)writer->dp * writer->tp),
        .groups = ost_value_new(arena, OPTSTATE_LIST),
        .names = ost_value_new(arena, OPTSTATE_LIST),
        .shapes = ost_value_new(arena, OPTSTATE_LIST),
        .placed = ost_value_new(arena, OPTSTATE_MAP),
    };
    OST_NEED(at.files && at.groups && at.names && at.shapes && at.placed, at.error);
    OST_TRY(start_files(&at));
    for (size_t i = 0; i < writer->optimizer->group_count; i++) {
        OST_TRY(add_group(&at, &writer->optimizer->groups[i]));
    }
    ost_value *inferred = NULL;
    OST_TRY(ost_neuron_infer_names(arena, writer->parameters, at.shapes, &inferred, at.error));
    if (!inferred || !ost_value_equal(inferred, at.names)) {
        OST_NEED(ost_map_set(arena, writer->metadata, OST_NEURON_NAMES_KEY, at.names), at.error);
    }
    for (int rank = 0; rank < at.ranks; rank++) {
        const char *name = ost_neuron_rank_file_name(arena, OST_NEURON_SHARDS "/optim", rank / writer->tp,
                                                     rank % writer->tp, writer->stage);
        OST_TRY(ost_neuron_rank_file_write(writer->output, name, at.files[rank], writer->xser, at.error));
    }
    return OPTSTATE_OK;
}

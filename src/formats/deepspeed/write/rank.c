/* What one model-parallel rank holds: its pipeline stage's weights, cut for its tensor-parallel place. */
#include "codecs/torch_file.h"
#include "formats/deepspeed/write/writer.h"
#include "io/folder.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/rules.h"

static int64_t stage_of(const ost_ds_weight *weight) {
    return ost_value_int_or(ost_attribute(weight->source, OST_ATTR_STAGE), 0);
}

bool ost_ds_out_rank_holds(const ost_ds_out_rank *rank, const ost_ds_weight *weight) {
    return !rank->writer->target.is_pipeline || stage_of(weight) == rank->stage;
}

/* A stage's group has the settings of its members' group. A tied weight may have been filed under another stage's. */
static OST_FALLIBLE take_stage_group(ost_ds_out_rank *rank, const ost_value *names, optstate_error *error) {
    const ost_ds_writer *writer = rank->writer;
    ost_ds_weight **members = OST_NEW(writer->arena, ost_ds_weight *, ost_value_count(names));
    OST_NEED(members, error);
    const ost_ds_out_group *settings = NULL;
    size_t count = 0;
    for (size_t i = 0; i < ost_value_count(names); i++) {
        ost_ds_weight *weight = ost_ds_weight_named(writer, names->items[i]);
        if (!weight || !weight->first->group) {
            const char *name = ost_value_as_string(names->items[i]);
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "pipeline stage %d trained %s, which is not in the optimizer now. A pipeline's weights "
                            "cannot be renamed or left out",
                            rank->stage, name ? name : "a parameter");
        }
        weight = weight->first;
        if (weight->role == OST_DS_TRAINED || ost_ds_target_is_bare(&writer->target)) {
            settings = !settings || stage_of(weight) == rank->stage ? weight->group : settings;
            members[count++] = weight;
        }
    }
    if (settings) {
        ost_ds_out_group *group = &rank->groups[rank->group_count++];
        *group = *settings;
        group->members = members;
        group->count = count;
    }
    return OPTSTATE_OK;
}

optstate_status ost_ds_out_rank_start(ost_ds_writer *writer, int stage, int tp_rank, ost_ds_out_rank *rank,
                                      optstate_error *error) {
    *rank = (ost_ds_out_rank){.writer = writer,
                              .number = stage * writer->target.tp + tp_rank,
                              .stage = stage,
                              .tp_rank = tp_rank,
                              .groups = writer->groups,
                              .group_count = writer->group_count,
                              .values = OST_NEW(writer->arena, ost_value *, writer->weight_count),
                              .states = OST_NEW(writer->arena, ost_value *, writer->weight_count)};
    OST_NEED(rank->values && rank->states, error);
    if (!writer->target.is_pipeline || writer->group_count == 0) {
        return OPTSTATE_OK;
    }
    const ost_value *groups = ost_value_item(ost_map_get(writer->framework, OST_DS_STAGE_PARAMS), stage);
    if (!groups) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the source does not record the optimizer's groups of pipeline stage %d, which DeepSpeed "
                        "loads by position. Convert from the original ZeRO checkpoint, with trainer/framework/ kept",
                        stage);
    }
    rank->groups = OST_NEW(writer->arena, ost_ds_out_group, ost_value_count(groups));
    rank->group_count = 0;
    OST_NEED(rank->groups, error);
    for (size_t g = 0; g < ost_value_count(groups); g++) {
        OST_TRY(take_stage_group(rank, groups->items[g], error));
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE pad_rows(ost_arena *arena, int64_t rows, const ost_tensor **tensor, optstate_error *error) {
    const ost_tensor *whole = *tensor;
    ost_box padding = ost_tensor_box(whole);
    ost_tensor *padded;
    padding.extent[0] = rows;
    OST_TRY(ost_tensor_create(arena, whole->dtype, whole->ndim, padding.extent, &padded, error));
    padding.offset[0] = whole->shape[0];
    padding.extent[0] = rows - whole->shape[0];
    OST_TRY(ost_view_paste(arena, padded, NULL, whole, NULL, error));
    OST_TRY(ost_view_paste_zeros(arena, padded, &padding, error));
    *tensor = padded;
    return ost_tensor_seal(arena, padded, error);
}

static OST_FALLIBLE join_runs(ost_arena *arena, const ost_tensor *whole, int axis, const ost_value *runs,
                              ost_tensor **part, optstate_error *error) {
    const size_t count = ost_value_count(runs);
    ost_tensor **pieces = OST_NEW(arena, ost_tensor *, count + 1);
    OST_NEED(pieces, error);
    OST_TRY(ost_view_narrow(arena, whole, axis, 0, 0, &pieces[0], error));
    for (size_t i = 0; i < count; i++) {
        const int64_t begin = ost_value_int_or(ost_value_item(runs->items[i], 0), -1);
        const int64_t length = ost_value_int_or(ost_value_item(runs->items[i], 1), -1);
        OST_TRY(ost_view_narrow(arena, whole, axis, begin, length, &pieces[i + 1], error));
    }
    return ost_view_concat(arena, pieces, count + 1, axis, part, error);
}

static OST_FALLIBLE cut_tensor(const ost_ds_out_rank *rank, const ost_ds_weight *weight, const ost_tensor *whole,
                               ost_tensor **part, optstate_error *error) {
    ost_arena *arena = &rank->writer->state->arena;
    const ost_split split = ost_split_of(weight->source);
    if (!split.known) {
        ost_value *unknown = ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(ost_map_put(arena, unknown, weight->key, weight->value), error);
        return OST_FAIL_NO_SPLIT(unknown, error);
    }
    const int64_t rows = ost_value_int_or(ost_attribute(weight->source, OST_DS_ATTR_PADDED_ROWS), 0);
    if (whole->ndim > 0 && rows > whole->shape[0]) {
        OST_TRY(pad_rows(arena, rows, &whole, error));
    }
    const ost_value *runs = ost_value_item(ost_attribute(weight->source, OST_DS_ATTR_TP_RUNS), rank->tp_rank);
    OST_TRY(runs ? join_runs(arena, whole, split.axis, runs, part, error)
                 : ost_split_cut(arena, split, whole, rank->tp_rank, rank->writer->target.tp, part, error));
    return ost_tensor_seal(arena, *part, error);
}

static OST_FALLIBLE cut_value(const ost_ds_out_rank *rank, const ost_ds_weight *weight, ost_value *whole,
                              ost_value **part, optstate_error *error) {
    *part = whole;
    if (rank->writer->target.tp == 1 || !ost_value_is(whole, OPTSTATE_TENSOR)) {
        return OPTSTATE_OK;
    }
    ost_tensor *tensor;
    const optstate_status status = cut_tensor(rank, weight, whole->tensor, &tensor, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s", weight->key->text);
        return status;
    }
    *part = ost_value_tensor(&rank->writer->state->arena, tensor);
    OST_NEED(*part, error);
    return OPTSTATE_OK;
}

optstate_status ost_ds_out_rank_value(ost_ds_out_rank *rank, const ost_ds_weight *weight, ost_value **value,
                                      optstate_error *error) {
    ost_value **kept = &rank->values[weight->first - rank->writer->weights];
    if (!*kept) {
        OST_TRY(cut_value(rank, weight->first, weight->first->value, kept, error));
    }
    *value = *kept;
    return OPTSTATE_OK;
}

optstate_status ost_ds_out_rank_states(ost_ds_out_rank *rank, const ost_ds_weight *weight, ost_value **states,
                                       optstate_error *error) {
    ost_arena *arena = &rank->writer->state->arena;
    ost_value **kept = &rank->states[weight - rank->writer->weights];
    if (rank->writer->target.tp == 1 && weight->states) {
        *kept = weight->states;
    }
    if (!*kept) {
        *kept = ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(*kept, error);
        for (size_t i = 0; i < ost_value_count(weight->states); i++) {
            ost_value *part;
            OST_TRY(cut_value(rank, weight, weight->states->items[i], &part, error));
            OST_NEED(ost_map_put(arena, *kept, weight->states->keys[i], part), error);
        }
    }
    *states = *kept;
    return OPTSTATE_OK;
}

optstate_status ost_ds_add_file(ost_ds_writer *writer, const char *name, const ost_value *root, optstate_error *error) {
    const char *path = ost_path_join(writer->arena, writer->tag, name);
    OST_NEED(path, error);
    ost_output_file *file;
    OST_TRY(ost_output_add_file(writer->output, path, &file, error));
    return ost_torch_write(file, root, error);
}

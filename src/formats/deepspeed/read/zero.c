/* Cutting ZeRO's flat buffers into parameters. */
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "formats/deepspeed/read/names.h"
#include "formats/deepspeed/read/samples.h"
#include "training/omissions.h"

typedef struct member {
    ost_value *name;
    ost_dsr_shape shape;
    int64_t begin; /* in the whole buffer; in stage 3, in each rank's span */
} member;

/* One flat buffer and its parameters. */
typedef struct layout {
    const ost_dsr_naming *naming;
    const char *model_path;
    const ost_value *group; /* its entry of param_groups, or NULL */
    size_t ranks;           /* that share it */
    member *members;
    size_t count;
    int64_t elems; /* where the last member ends */
} layout;

static bool is_stage3(const layout *buffer) {
    return buffer->naming->optimizer->scheme == OST_DSR_SUB_GROUPS;
}

static int64_t slice_elems(const layout *buffer, const member *parameter) {
    return OST_DIV_UP(parameter->shape.elems, (int64_t)buffer->ranks);
}

static optstate_status lay_out(layout *buffer, const ost_value *shapes, const ost_value *paddings,
                               optstate_error *error) {
    if (!ost_value_is(shapes, OPTSTATE_MAP) || (paddings && ost_value_count(paddings) != shapes->count)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "the param_shapes of %s do not describe the buffers of %s",
                        buffer->model_path, buffer->naming->optimizer->path);
    }
    buffer->count = shapes->count;
    buffer->members = OST_NEW(buffer->naming->reader->arena, member, buffer->count);
    OST_NEED(buffer->members, error);
    int64_t padding = 0;
    for (size_t i = 0; i < buffer->count; i++) {
        member *next = &buffer->members[i];
        next->name = shapes->keys[i];
        OST_TRY(ost_dsr_shape_of(buffer->model_path, next->name, shapes->items[i], &next->shape, error));
        const int64_t elems = is_stage3(buffer) ? slice_elems(buffer, next) : next->shape.elems;
        if (padding < 0 || !OST_CHECKED_ADD(buffer->elems, padding, &next->begin) ||
            !OST_CHECKED_ADD(next->begin, elems, &buffer->elems)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: %s lies outside its buffer", buffer->model_path,
                            next->name->text);
        }
        padding = ost_value_int_or(ost_value_item(paddings, i), 0);
    }
    return OPTSTATE_OK;
}

static optstate_status refuse_span(const layout *buffer, const ost_dsr_buffer *share, const ost_dsr_flat *flat,
                                   size_t index, int64_t expected, optstate_error *error) {
    const ost_dsr_span *span = &flat->spans[index];
    const ost_source *source = span->source ? span->source : share->flats[0].spans[index].source;
    return OST_FAIL(
        error, OPTSTATE_CORRUPT,
        "%s holds %lld elements of group %zu's %s where %s needs %lld: it is cut short, or from another save",
        source->path, (long long)span->elems, share->group, flat->key, buffer->model_path, (long long)expected);
}

/* `stride` is how many elements a whole span of stages 1 and 2 has. */
static optstate_status check_spans(const layout *buffer, const ost_dsr_buffer *share, const ost_dsr_flat *flat,
                                   int64_t stride, optstate_error *error) {
    int64_t left = buffer->elems;
    for (size_t i = 0; i < flat->count; i++) {
        const int64_t elems = flat->spans[i].elems;
        const int64_t needed = is_stage3(buffer) || i + 1 == flat->count ? left : OST_MIN(left, stride);
        if (elems < needed || (is_stage3(buffer) && !share->swapped && elems != needed)) {
            return refuse_span(buffer, share, flat, i, needed, error);
        }
        left -= is_stage3(buffer) ? 0 : needed;
    }
    return OPTSTATE_OK;
}

/* Stages 1 and 2 pad a group to a multiple of twice the ranks at most. More than that is another model's buffer. */
static optstate_status check_master(const layout *buffer, const ost_dsr_buffer *share, optstate_error *error) {
    const ost_dsr_flat *master = share->flats;
    const int64_t longest = OST_DIV_UP(buffer->elems, 2 * (int64_t)buffer->ranks) * 2;
    if (!optstate_dtype_is_float(master->dtype)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: a master is no floating tensor", buffer->naming->optimizer->path);
    }
    for (size_t i = 0; i < master->count && buffer->naming->optimizer->scheme == OST_DSR_PARTITIONS; i++) {
        if (master->spans[i].elems > longest) {
            return refuse_span(buffer, share, master, i, longest, error);
        }
    }
    return check_spans(buffer, share, master, master->span_elems, error);
}

/* Whether a state has one element for each of the master's. It may keep padding that the master has lost. */
static bool is_elementwise(const layout *buffer, const ost_dsr_buffer *share, const ost_dsr_flat *flat) {
    const ost_dsr_flat *master = share->flats;
    if (share->swapped) {
        return true;
    }
    const bool in_one_span = !is_stage3(buffer) && buffer->elems <= master->span_elems;
    return flat->span_elems == master->span_elems || (in_one_span && flat->span_elems == master->span_elems + 1);
}

/* On a device, Muon keeps the momentum of every parameter that touches a rank's span whole. If this state is laid out
 * so, `offsets` gets each member's place in the span where it begins. */
static bool find_whole_members(const layout *buffer, const ost_dsr_buffer *share, const ost_dsr_flat *flat,
                               int64_t *offsets) {
    const int64_t stride = share->flats[0].span_elems;
    bool fits = !is_stage3(buffer) && stride > 0 && ost_value_int_or(ost_map_get(buffer->group, "use_muon"), 0);
    size_t first = 0;
    for (size_t s = 0; fits && s < flat->count; s++) {
        const int64_t begin = (int64_t)s * stride;
        int64_t elems = 0;
        while (first < buffer->count && buffer->members[first].begin + buffer->members[first].shape.elems <= begin) {
            first++;
        }
        for (size_t i = first; i < buffer->count && buffer->members[i].begin < begin + stride; i++) {
            offsets[i] = buffer->members[i].begin >= begin ? elems : offsets[i];
            elems += buffer->members[i].shape.elems;
        }
        fits = elems == flat->spans[s].elems;
    }
    return fits;
}

/* `whole_offsets` is NULL but for a state that find_whole_members has accepted. */
static optstate_status add_state(const layout *buffer, const ost_dsr_buffer *share, const ost_dsr_flat *flat,
                                 const int64_t *whole_offsets, const ost_value *states, optstate_error *error) {
    ost_arena *arena = buffer->naming->reader->arena;
    const int64_t stride = share->flats[0].span_elems;
    ost_value *key = ost_value_string(arena, flat->key);
    for (size_t i = 0; i < buffer->count; i++) {
        const member *next = &buffer->members[i];
        ost_dsr_place place = {.begin = next->begin, .stride = stride};
        ost_dsr_flat spans = *flat;
        ost_tensor *tensor = NULL;
        if (is_stage3(buffer)) {
            place = (ost_dsr_place){.stride = slice_elems(buffer, next), .offset = next->begin};
        } else if (whole_offsets && next->shape.elems > 0) {
            place = (ost_dsr_place){.stride = next->shape.elems, .offset = whole_offsets[i]};
            spans.spans += next->begin / stride;
        }
        OST_TRY(ost_dsr_flat_tensor(arena, &spans, place, next->shape.ndim, next->shape.shape, &tensor, error));
        OST_NEED(ost_map_put(arena, states->items[i], key, ost_value_tensor(arena, tensor)), error);
    }
    return OPTSTATE_OK;
}

static optstate_status add_states(const layout *buffer, const ost_dsr_buffer *share, const ost_value *states,
                                  optstate_error *error) {
    int64_t *offsets = OST_NEW(buffer->naming->reader->arena, int64_t, buffer->count);
    OST_NEED(offsets, error);
    for (const ost_dsr_flat *flat = share->flats + 1; flat < share->flats + share->flat_count; flat++) {
        if (!find_whole_members(buffer, share, flat, offsets) && !is_elementwise(buffer, share, flat)) {
            return ost_state_note_unread(
                buffer->naming->reader->state,
                ost_arena_printf(buffer->naming->reader->arena, "optimizer/state/*/%s", flat->key), error,
                "the optimizer's %s has no value for each element, so its state cannot be cut into "
                "parameters: group %zu has only its masters and its step",
                flat->key, share->group);
        }
    }
    for (const ost_dsr_flat *flat = share->flats + 1; flat < share->flats + share->flat_count; flat++) {
        const bool whole = find_whole_members(buffer, share, flat, offsets);
        OST_TRY(whole ? OPTSTATE_OK : check_spans(buffer, share, flat, share->flats[0].span_elems, error));
        OST_TRY(add_state(buffer, share, flat, whole ? offsets : NULL, states, error));
    }
    return OPTSTATE_OK;
}

/* Each parameter gets a tensor of its own for a scalar that the buffer has once. */
static optstate_status copy_scalars(ost_arena *arena, const ost_value *scalars, ost_value **states,
                                    optstate_error *error) {
    *states = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(*states, error);
    for (size_t i = 0; i < scalars->count; i++) {
        ost_value *item = scalars->items[i];
        ost_tensor *tensor = ost_value_as_tensor(item);
        if (tensor) {
            OST_TRY(ost_dsr_cast(arena, tensor, tensor->dtype, &tensor, error));
        }
        OST_NEED(ost_map_put(arena, *states, scalars->keys[i], tensor ? ost_value_tensor(arena, tensor) : item), error);
    }
    return OPTSTATE_OK;
}

/* A list of each member's map of states, in the buffer's order. */
static optstate_status cut_share(const layout *buffer, const ost_dsr_buffer *share, ost_value **states,
                                 optstate_error *error) {
    ost_dsr_reader *reader = buffer->naming->reader;
    const ost_value *fields = buffer->naming->optimizer->fields;
    bool is_adam = false;
    for (size_t f = 1; f < share->flat_count; f++) {
        is_adam = is_adam || strcmp(share->flats[f].key, "exp_avg_sq") == 0;
    }
    /* Version 0.1 and the first stage 1, whose files have neither key, took no step before training. */
    const bool stepped = ost_map_get(fields, "partition_count") || ost_map_get(fields, "base_optimizer_state");
    OST_TRY(check_master(buffer, share, error));
    OST_TRY(ost_dsr_settle_step(reader, share->scalars, buffer->group, is_adam ? stepped : OST_DSR_NO_COUNT, error));
    *states = ost_value_new(reader->arena, OPTSTATE_LIST);
    OST_NEED(*states, error);
    for (size_t i = 0; i < buffer->count; i++) {
        ost_value *own = NULL;
        OST_TRY(copy_scalars(reader->arena, share->scalars, &own, error));
        OST_NEED(ost_list_append(reader->arena, *states, own), error);
    }
    OST_TRY(add_states(buffer, share, *states, error));
    return add_state(buffer, share, share->flats, NULL, *states, error);
}

/* Has `verify` compare the share's masters with the weights, which shows files of two saves where no counter does. */
static optstate_status defer_comparison(const layout *buffer, const ost_dsr_buffer *share, int ep_rank, int ep,
                                        optstate_error *error) {
    ost_dsr_reader *reader = buffer->naming->reader;
    const ost_dsr_part *part = buffer->naming->part;
    ost_dsr_member *members = OST_NEW(reader->arena, ost_dsr_member, buffer->count);
    const bool elsewhere = reader->is_pipeline || ep > 1;
    ost_dsr_agreement agreement = {elsewhere ? reader->files.folder : buffer->model_path, share->flats, NULL, members,
                                   0};
    ost_tensor *master = NULL;
    OST_NEED(members, error);
    for (size_t i = 0; i < buffer->count; i++) {
        ost_value *name = NULL;
        OST_TRY(ost_dsr_global_name(reader, part, buffer->members[i].name, ep_rank, ep, &name, error));
        ost_tensor *weight = ost_value_as_tensor(ost_map_find(part->module, name));
        if (weight && weight->elems == buffer->members[i].shape.elems && !ost_map_find(part->moments, name)) {
            OST_TRY(ost_tensor_seal(reader->arena, weight, error));
            members[agreement.count++] = (ost_dsr_member){weight, buffer->members[i].begin};
        }
    }
    OST_TRY(ost_dsr_flat_whole(reader->arena, share->flats, &master, error));
    agreement.master = master;
    return reader->config.precision.weights_leave_masters ? OPTSTATE_OK
                                                          : ost_dsr_defer_agreement(reader->state, &agreement, error);
}

/* Puts a list that follows the buffer into the optimizer's own order. */
static optstate_status undo_round_robin(const layout *buffer, ost_value *list, optstate_error *error) {
    if (!ost_dsr_is_round_robin(buffer->naming->reader)) {
        return OPTSTATE_OK;
    }
    ost_value **dealt = ost_arena_copy(buffer->naming->reader->arena, list->items, list->count * sizeof *dealt);
    OST_NEED(dealt, error);
    for (size_t i = 0; i < list->count; i++) {
        list->items[i] = dealt[ost_dsr_round_robin_position(i, list->count, buffer->ranks)];
    }
    return OPTSTATE_OK;
}

static optstate_status place_buffer(const ost_dsr_naming *naming, size_t index, const ost_value *shapes,
                                    const ost_dsr_group *group, optstate_error *error) {
    ost_dsr_reader *reader = naming->reader;
    const ost_dsr_shares *shares = &naming->shares[index];
    const ost_dsr_optimizer *optimizer = naming->optimizer;
    const ost_value *paddings = ost_value_item(ost_map_get(optimizer->fields, "param_alignment_paddings"), index);
    layout buffer = {naming, ost_dsr_model_of(reader, naming->part, naming->stage)->path,
                     ost_value_item(optimizer->groups, shares->by_rank->group),
                     .ranks = shares->by_rank->flats[0].count};
    ost_value *names = ost_value_new(reader->arena, OPTSTATE_LIST);
    ost_value *states = ost_value_new(reader->arena, OPTSTATE_LIST);
    OST_NEED(names && states, error);
    OST_TRY(lay_out(&buffer, shapes, paddings, error));
    for (size_t i = 0; i < buffer.count; i++) {
        ost_value *name = buffer.members[i].name;
        if (shares->ep > 1 && optimizer->ranks > 1 && !ost_dsr_is_expert(naming->part, name->text)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: %s differs between ranks as an expert does, but is none",
                            optimizer->path, name->text);
        }
        OST_NEED(ost_list_append(reader->arena, names, name), error);
    }
    for (int r = 0; r < shares->ep; r++) {
        ost_value *of_rank = NULL;
        OST_TRY(cut_share(&buffer, &shares->by_rank[r], &of_rank, error));
        OST_TRY(is_stage3(&buffer) ? OPTSTATE_OK
                                   : defer_comparison(&buffer, &shares->by_rank[r], r, shares->ep, error));
        OST_TRY(buffer.count ? undo_round_robin(&buffer, of_rank, error) : OPTSTATE_OK);
        OST_NEED(ost_list_append(reader->arena, states, of_rank), error);
    }
    OST_TRY(buffer.count ? undo_round_robin(&buffer, names, error) : OPTSTATE_OK);
    return ost_dsr_add_parameters(reader, naming->part, group, names, states, error);
}

/* How many different sets of experts the ranks hold in this buffer. */
static optstate_status count_expert_ranks(const ost_dsr_optimizer *optimizer, size_t index, int *ep,
                                          optstate_error *error) {
    const size_t group = optimizer->buffers[index].group;
    const ost_value *stage3 = ost_value_item(ost_map_get(optimizer->fields, "ds_zero_partition_groups"), index);
    const ost_value *count = stage3 ? ost_map_get(stage3, "partition_count")
                                    : ost_value_item(ost_map_get(optimizer->fields, "partition_count"), group);
    const int64_t partitions = ost_value_int_or(count, optimizer->ranks);
    const char *name = ost_dsr_text(ost_map_get(ost_value_item(optimizer->groups, group), "name"));
    const bool divides = partitions > 0 && optimizer->ranks % partitions == 0;
    int named = 0;
    *ep = divides ? (int)(optimizer->ranks / partitions) : 1;
    if (!divides || (optimizer->ranks > 1 && ost_match_numbers("ep_size_#", name, &named) && named != *ep)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s: group %zu is cut into %lld partitions, which do not fit %d data ranks. Experts that are "
                        "spread over the tensor-parallel ranks too cannot be read",
                        optimizer->path, group, (long long)partitions, optimizer->ranks);
    }
    return OPTSTATE_OK;
}

/* The spans of the ranks that hold the experts of `ep_rank`. */
static optstate_status take_share(const ost_dsr_reader *reader, const ost_dsr_buffer *whole, int ep_rank, int ep,
                                  ost_dsr_buffer *share, optstate_error *error) {
    const bool data_first = reader->config.partitioning.data_before_experts != 0;
    const size_t count = whole->flats[0].count / (size_t)ep;
    *share = *whole;
    share->flats = ost_arena_copy(reader->arena, whole->flats, whole->flat_count * sizeof *whole->flats);
    OST_NEED(share->flats, error);
    for (ost_dsr_flat *flat = share->flats; flat < share->flats + share->flat_count; flat++) {
        const ost_dsr_span *all = flat->spans;
        *flat = (ost_dsr_flat){flat->key, flat->dtype, OST_NEW(reader->arena, ost_dsr_span, count), count, 0};
        OST_NEED(flat->spans, error);
        for (size_t i = 0; i < count; i++) {
            flat->spans[i] = all[data_first ? (size_t)ep_rank * count + i : i * (size_t)ep + (size_t)ep_rank];
            flat->span_elems = OST_MAX(flat->span_elems, flat->spans[i].elems);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status share_out(const ost_dsr_reader *reader, const ost_dsr_optimizer *optimizers, int count,
                                 size_t index, ost_dsr_shares *shares, optstate_error *error) {
    *shares = (ost_dsr_shares){&optimizers->buffers[index], count};
    OST_TRY(count > 1 ? OPTSTATE_OK : count_expert_ranks(optimizers, index, &shares->ep, error));
    if (shares->ep == 1) {
        return OPTSTATE_OK;
    }
    ost_dsr_buffer *by_rank = OST_NEW(reader->arena, ost_dsr_buffer, (size_t)shares->ep);
    OST_NEED(by_rank, error);
    for (int r = 0; r < shares->ep; r++) {
        if (count == 1) {
            OST_TRY(take_share(reader, &optimizers->buffers[index], r, shares->ep, &by_rank[r], error));
        } else if (optimizers[r].buffer_count == optimizers->buffer_count) {
            by_rank[r] = optimizers[r].buffers[index];
        } else {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s and %s are from two different saves: they differ in their groups", optimizers[r].path,
                            optimizers->path);
        }
    }
    shares->by_rank = by_rank;
    return OPTSTATE_OK;
}

optstate_status ost_dsr_place_buffers(ost_dsr_reader *reader, ost_dsr_part *part, int stage,
                                      const ost_dsr_optimizer *optimizers, int count, optstate_error *error) {
    ost_dsr_shares *shares = OST_NEW(reader->arena, ost_dsr_shares, optimizers->buffer_count);
    const ost_dsr_naming naming = {reader, part, stage, optimizers, shares};
    const ost_value *shapes = NULL;
    OST_NEED(shares, error);
    for (size_t b = 0; b < optimizers->buffer_count; b++) {
        OST_TRY(share_out(reader, optimizers, count, b, &shares[b], error));
    }
    OST_TRY(ost_dsr_buffer_shapes(&naming, &shapes, error));
    for (size_t g = 0, b = 0; g < optimizers->group_count; g++) {
        ost_dsr_group group;
        OST_TRY(ost_dsr_add_group(reader, part, stage, ost_value_item(optimizers->groups, g), &group, error));
        for (; b < optimizers->buffer_count && optimizers->buffers[b].group == g; b++) {
            OST_TRY(place_buffer(&naming, b, shapes->items[b], &group, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_read_zero(ost_dsr_reader *reader, ost_dsr_part *part, int stage, optstate_error *error) {
    ost_dsr_optimizer optimizer;
    OST_TRY(ost_dsr_load_ranks(reader, stage * reader->tp + part->tp_rank, &optimizer, error));
    if ((optimizer.scheme == OST_DSR_SUB_GROUPS) != reader->files.sharded_model) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s and %s are from two different saves: only one is of ZeRO stage 3",
                        optimizer.path, ost_dsr_model_of(reader, part, stage)->path);
    }
    OST_TRY(ost_dsr_note_settings(reader, optimizer.top, error));
    reader->state->layout.dp = optimizer.ranks;
    OST_TRY(ost_dsr_note_zero_wrapper(reader, optimizer.fields, error));
    if (!optimizer.groups) {
        OST_TRY(ost_state_warn(reader->state, error,
                               "elastic checkpoints hold no lr, betas, eps or weight_decay: the optimizer that loads "
                               "this one keeps its own"));
    }
    return ost_dsr_place_buffers(reader, part, stage, &optimizer, 1, error);
}

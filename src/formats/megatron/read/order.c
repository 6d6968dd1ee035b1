#include "formats/megatron/read/order.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAX_KEY_BYTES 128

/* One model chunk on one rank. */
typedef struct holder {
    int64_t chunk;
    int64_t tp_rank;
    int64_t ep_rank;
    bool has_dense;
    bool has_experts;
} holder;

typedef struct derivation {
    ost_mgr_reader *reader;
    ost_mgr_buffers *buffers;
    int64_t layers, experts, tp, pp, vpp, ep, etp;
    int64_t *first_layers; /* of each chunk, and then their end */
    unsigned skipped_rows;
    bool is_gated;
    bool has_grouped_experts;
    ost_mgr_member *members; /* of the holder at hand */
    size_t count, capacity;
    size_t members_left;
    size_t layers_left; /* to look at, so that ranks that hold nothing take no endless time */
} derivation;

static int cut_axis(const ost_mgr_member *member) {
    return ost_mgr_stacked_axes(member->key) + (member->row->cut == OST_MGR_COLUMNS);
}

ost_box ost_mgr_member_box(const ost_mgr_member *member, int half) {
    ost_box box = ost_tensor_box(member->weight);
    const int stacked = ost_mgr_stacked_axes(member->key);
    for (int axis = 0; axis < stacked; axis++) {
        box.offset[axis] = axis == stacked - 1 && ost_mgr_is_expert(member->key) ? member->expert : member->layer;
        box.extent[axis] = 1;
    }
    const int axis = cut_axis(member);
    box.extent[axis] /= (int64_t)member->ranks * (member->is_gated ? 2 : 1);
    box.offset[axis] = ((int64_t)half * member->ranks + member->rank) * box.extent[axis];
    return box;
}

static bool fits_args(const derivation *at, const ost_mgr_member *member) {
    const ost_tensor *weight = member->weight;
    const int stacked = ost_mgr_stacked_axes(member->key);
    const bool is_expert = ost_mgr_is_expert(member->key);
    return weight->elems > 0 && cut_axis(member) < weight->ndim &&
           weight->shape[cut_axis(member)] % ((int64_t)member->ranks * (member->is_gated ? 2 : 1)) == 0 &&
           (!is_expert || weight->shape[stacked - 1] == at->experts) &&
           (stacked == is_expert || weight->shape[0] == at->layers);
}

static optstate_status add_member(derivation *at, ost_mgr_member member, optstate_error *error) {
    ost_mgr_reader *reader = at->reader;
    member.is_gated = member.row->cut == OST_MGR_GATED && at->is_gated;
    if (member.row->cut == OST_MGR_WHOLE) {
        member.is_copy |= member.rank > 0;
        member.rank = 0;
        member.ranks = 1;
    }
    if (!fits_args(at, &member)) {
        return OST_MGR_UNREAD(reader, error, "the shape %s of %s does not fit the sizes in its args",
                              ost_shape_format(member.weight->ndim, member.weight->shape).text, member.key);
    }
    if (at->members_left == 0) {
        return OST_MGR_UNREAD(reader, error, "its args call for more parameters than its buckets have chunks");
    }
    at->members_left--;
    const ost_box box = ost_mgr_member_box(&member, 0);
    member.elems = ost_box_elems(&box) * (member.is_gated ? 2 : 1);
    OST_NEED(OST_GROW(&reader->index.scratch, at->members, at->capacity, at->count + 1), error);
    at->members[at->count++] = member;
    return OPTSTATE_OK;
}

static bool find_weight(const derivation *at, const char *key, ost_mgr_member *member) {
    const ost_value *weights = at->reader->weights;
    const int64_t position =
        ost_map_index(weights, &(ost_value){.kind = OPTSTATE_STRING, .text = key, .size = strlen(key)});
    if (position >= 0) {
        member->key = weights->keys[position]->text;
        member->weight = weights->items[position]->tensor;
    }
    return position >= 0;
}

/* False if the model has no such parameter. `layer` is -1 outside the layers. */
static bool find_member(const derivation *at, const ost_mgr_row *row, int64_t layer, ost_mgr_member *member) {
    char key[MAX_KEY_BYTES];
    member->row = row;
    member->layer = (int32_t)layer;
    if ((row->only & at->skipped_rows) || layer < 0) {
        return layer < 0 && find_weight(at, row->name, member);
    }
    snprintf(key, sizeof key, OST_MGR_LAYERS "%s", row->name);
    if (find_weight(at, key, member)) {
        return true;
    }
    snprintf(key, sizeof key, OST_MGR_LAYERS "%" PRId64 ".%s", layer, row->name);
    return find_weight(at, key, member);
}

static optstate_status add_part(derivation *at, const holder *by, ost_mgr_part part, int64_t layer,
                                optstate_error *error) {
    ost_mgr_member member = {.rank = (int32_t)by->tp_rank, .ranks = (int32_t)at->tp};
    for (const ost_mgr_row *row = ost_mgr_rows(part); by->has_dense && row->name; row++) {
        OST_TRY(find_member(at, row, layer, &member) ? add_member(at, member, error) : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

/* Each expert is a module of its own, or else each of the two linear layers holds all of the rank's experts. */
static optstate_status add_experts(derivation *at, const holder *by, int64_t layer, optstate_error *error) {
    const ost_mgr_row *rows = ost_mgr_rows(OST_MGR_EXPERT);
    enum {
        ROWS = 4
    };
    ost_mgr_member members[ROWS];
    bool is_there[ROWS];
    for (int row = 0; row < ROWS; row++) {
        members[row] = (ost_mgr_member){
            .rank = (int32_t)(by->tp_rank % at->etp), .ranks = (int32_t)at->etp, .is_copy = by->tp_rank >= at->etp};
        is_there[row] = by->has_experts && find_member(at, &rows[row], layer, &members[row]);
    }
    const int together = at->has_grouped_experts ? ROWS / 2 : ROWS;
    const int64_t own = at->experts / at->ep;
    for (int first = 0; is_there[0] && first < ROWS; first += together) {
        for (int64_t expert = by->ep_rank * own; expert < (by->ep_rank + 1) * own && !at->reader->unread; expert++) {
            for (int row = first; row < first + together; row++) {
                members[row].expert = (int32_t)expert;
                OST_TRY(is_there[row] ? add_member(at, members[row], error) : OPTSTATE_OK);
            }
        }
    }
    return OPTSTATE_OK;
}

static optstate_status list_members(derivation *at, const holder *by, optstate_error *error) {
    ost_mgr_reader *reader = at->reader;
    const size_t layers = (size_t)(at->first_layers[by->chunk + 1] - at->first_layers[by->chunk]);
    at->count = 0;
    if (at->layers_left <= layers) {
        return OST_MGR_UNREAD(reader, error, "its args call for more ranks than its buckets have chunks");
    }
    at->layers_left -= layers + 1;
    OST_TRY(by->chunk == 0 ? add_part(at, by, OST_MGR_INPUT, -1, error) : OPTSTATE_OK);
    for (int64_t layer = at->first_layers[by->chunk]; layer < at->first_layers[by->chunk + 1] && !reader->unread;
         layer++) {
        OST_TRY(add_part(at, by, OST_MGR_LAYER, layer, error));
        OST_TRY(add_experts(at, by, layer, error));
        OST_TRY(add_part(at, by, OST_MGR_SHARED_EXPERT, layer, error));
    }
    if (by->chunk < at->pp * at->vpp - 1) {
        return OPTSTATE_OK;
    }
    OST_TRY(add_part(at, by, OST_MGR_OUTPUT, -1, error));
    /* A tied head on another stage than the embedding is a copy of it, with state of its own. */
    ost_mgr_member head = {.rank = (int32_t)by->tp_rank, .ranks = (int32_t)at->tp, .is_copy = true};
    const bool has_copy = by->has_dense && by->chunk > 0 && !ost_map_get(reader->weights, OST_MGR_HEAD) &&
                          find_member(at, ost_mgr_rows(OST_MGR_INPUT), -1, &head);
    return has_copy ? add_member(at, head, error) : OPTSTATE_OK;
}

/* A model chunk has a buffer for each dtype, in the order in which they first occur. `next` has the buffer's numbers.
 */
static optstate_status add_buffers(derivation *at, const holder *by, ost_mgr_buffer *next, optstate_error *error) {
    ost_arena *scratch = &at->reader->index.scratch;
    ost_mgr_buffers *buffers = at->buffers;
    OST_TRY(list_members(at, by, error));
    for (; at->count > 0; next->index++) {
        const optstate_dtype dtype = at->members[0].weight->dtype;
        ost_mgr_buffer buffer = *next;
        size_t others = 0;
        OST_NEED((buffer.members = OST_NEW(scratch, ost_mgr_member, at->count)) &&
                     OST_GROW(scratch, buffers->items, buffers->capacity, buffers->count + 1),
                 error);
        for (size_t i = 0; i < at->count; i++) {
            const bool is_own = at->members[i].weight->dtype == dtype;
            *(is_own ? &buffer.members[buffer.count++] : &at->members[others++]) = at->members[i];
        }
        at->count = others;
        buffers->items[buffers->count++] = buffer;
    }
    return OPTSTATE_OK;
}

/* One optimizer of the chain, which has each stage's model chunks [first, end). */
static optstate_status add_optimizer(derivation *at, int chained, holder by, int64_t first, int64_t end,
                                     optstate_error *error) {
    const int64_t tp = by.has_dense ? at->tp : at->etp;
    const int64_t ep = by.has_dense ? 1 : at->ep;
    for (int64_t group = 0; group < tp * ep * at->pp && !at->reader->unread; group++) {
        ost_mgr_buffer next = {chained, (int)group};
        by.tp_rank = group % tp;
        by.ep_rank = group / tp % ep;
        for (int64_t chunk = first; chunk < end; chunk++) {
            by.chunk = chunk * at->pp + group / (tp * ep);
            OST_TRY(add_buffers(at, &by, &next, error));
        }
    }
    return OPTSTATE_OK;
}

/* A `fallback` of -1 means that it must be given. */
static optstate_status read_size(ost_mgr_reader *reader, const char *name, int64_t fallback, int64_t *size,
                                 optstate_error *error) {
    const ost_value *value = ost_mgr_arg(reader, name);
    *size = value ? ost_value_int_or(value, -1) : fallback;
    if (*size >= 1 && *size <= OST_MGR_MAX_SIZE) {
        return OPTSTATE_OK;
    }
    *size = 1;
    return OST_MGR_UNREAD(reader, error, "%s in its args is no number from 1 to the limit of %d", name,
                          OST_MGR_MAX_SIZE);
}

static optstate_status read_sizes(derivation *at, optstate_error *error) {
    ost_mgr_reader *reader = at->reader;
    OST_TRY(read_size(reader, "num_layers", -1, &at->layers, error));
    OST_TRY(read_size(reader, "num_experts", 1, &at->experts, error));
    OST_TRY(read_size(reader, "tensor_model_parallel_size", -1, &at->tp, error));
    OST_TRY(read_size(reader, "pipeline_model_parallel_size", -1, &at->pp, error));
    OST_TRY(read_size(reader, "virtual_pipeline_model_parallel_size", 1, &at->vpp, error));
    OST_TRY(read_size(reader, "expert_model_parallel_size", 1, &at->ep, error));
    OST_TRY(read_size(reader, "expert_tensor_parallel_size", at->tp, &at->etp, error));
    const int64_t chunks = at->pp * at->vpp;
    if (chunks > OST_MGR_MAX_SIZE || at->experts % at->ep != 0) {
        return OST_MGR_UNREAD(reader, error, "the numbers of ranks in its args do not fit its layers and experts");
    }
    OST_NEED(at->first_layers = OST_NEW(&reader->index.scratch, int64_t, (size_t)chunks + 1), error);
    OST_TRY(ost_mgr_count_layers(reader, at->layers, at->pp, chunks, at->first_layers + 1, error));
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        at->first_layers[chunk + 1] += at->first_layers[chunk];
    }
    return OPTSTATE_OK;
}

static optstate_status refuse_unknown_modules(ost_mgr_reader *reader, optstate_error *error) {
    if (!reader->args) {
        return OST_MGR_UNREAD(reader, error,
                              "it is in the form dp_reshardable, which has no names, and without the args that give "
                              "them, as Megatron Bridge and verl save it");
    }
    for (size_t i = 0; i < reader->weights->count; i++) {
        const char *key = reader->weights->keys[i]->text;
        if (ost_mgr_position(key) == INT64_MAX && !ost_mgr_is_buffer(key)) {
            return OST_MGR_UNREAD(reader, error,
                                  "it is in the form dp_reshardable, which has no names, and the place of %s among "
                                  "the parameters is unknown",
                                  key);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_mgr_derive_buffers(ost_mgr_reader *reader, size_t most_members, int optimizers,
                                       ost_mgr_buffers *buffers, optstate_error *error) {
    const bool is_local = ost_value_is_string(ost_mgr_arg(reader, "transformer_impl"), "local");
    derivation at = {
        reader,
        buffers,
        .skipped_rows = is_local ? OST_MGR_TE : OST_MGR_LOCAL,
        .is_gated = ost_mgr_flag(reader, "swiglu") || ost_mgr_flag(reader, "quick_geglu") ||
                    ost_mgr_flag(reader, "gated_linear_unit"),
        .has_grouped_experts = !is_local && ost_mgr_flag(reader, "moe_grouped_gemm"),
        .members_left = most_members,
        .layers_left = most_members + (size_t)4 * OST_MGR_MAX_SIZE,
    };
    OST_TRY(refuse_unknown_modules(reader, error));
    OST_TRY(reader->unread ? OPTSTATE_OK : read_sizes(&at, error));
    if (reader->unread) {
        return OPTSTATE_OK;
    }
    /* That option gives the first model chunk an optimizer of its own. */
    const int dense_optimizers = ost_mgr_flag(reader, "overlap_param_gather_with_optimizer_step") ? 2 : 1;
    const holder dense = {.has_dense = true, .has_experts = optimizers <= dense_optimizers};
    OST_TRY(add_optimizer(&at, 0, dense, 0, dense_optimizers == 2 ? 1 : at.vpp, error));
    OST_TRY(dense_optimizers == 2 ? add_optimizer(&at, 1, dense, 1, at.vpp, error) : OPTSTATE_OK);
    return dense.has_experts ? OPTSTATE_OK
                             : add_optimizer(&at, dense_optimizers, (holder){.has_experts = true}, 0, at.vpp, error);
}

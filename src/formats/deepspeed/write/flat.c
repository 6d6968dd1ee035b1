/* Flat buffers and their partitions.
 *
 * Stages 1 and 2 lay a group's parameters end to end, pad to a multiple of twice the ranks, and cut the whole. Stage 3
 * cuts each parameter alone, and lays a rank's pieces end to end. Stage 0 has one partition and no padding. */
#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "codecs/pickle.h"
#include "formats/deepspeed/write/writer.h"
#include "state/view.h"
#include "training/attributes.h"

#define EXPERTS_INFIX ".deepspeed_experts."

/* The elements of one member that lie in a partition. */
typedef struct run {
    const ost_ds_flat_member *member;
    int64_t from;
    int64_t to;
    int64_t count;
} run;

typedef struct runs {
    run *items;
    size_t count;
    size_t capacity;
    int64_t length;
    int64_t used; /* the length without the padding at the end */
} runs;

static int expert_rank(const ost_ds_target *target, int ep, int dp_rank) {
    return target->data_before_experts ? dp_rank / (target->dp / ep) : dp_rank % ep;
}

static int partition_index(const ost_ds_target *target, const ost_ds_flat *flat, int dp_rank) {
    return target->data_before_experts ? dp_rank % flat->partitions : dp_rank / flat->group->ep;
}

/* A rank numbers its own experts from 0. */
static ost_value *local_name(ost_arena *arena, const ost_ds_weight *weight, int64_t local_expert) {
    const char *name = weight->key->text, *infix = strstr(name, EXPERTS_INFIX);
    if (!infix) {
        return weight->key;
    }
    const char *number = infix + strlen(EXPERTS_INFIX);
    const char *text = ost_arena_printf(arena, "%.*s%lld%s", (int)(number - name), name, (long long)local_expert,
                                        number + strspn(number, "0123456789"));
    return text ? ost_value_string(arena, text) : NULL;
}

static OST_FALLIBLE take_members(ost_ds_out_rank *rank, int dp_rank, ost_ds_flat *flat, optstate_error *error) {
    ost_arena *arena = rank->writer->arena;
    const ost_ds_out_group *group = flat->group;
    flat->members = OST_NEW(arena, ost_ds_flat_member, group->count);
    OST_NEED(flat->members, error);
    for (size_t i = 0; i < group->count; i++) {
        const ost_ds_weight *weight = group->members[i];
        ost_ds_flat_member member = {.name = weight->key};
        if (group->ep > 1 && weight->layer_experts >= group->ep) {
            const int64_t expert = ost_value_int_or(ost_attribute(weight->source, OST_ATTR_EXPERT), 0);
            const int64_t each = weight->layer_experts / group->ep;
            if (expert / each != expert_rank(&rank->writer->target, group->ep, dp_rank)) {
                continue;
            }
            member.name = local_name(arena, weight, expert % each);
            OST_NEED(member.name, error);
        }
        ost_value *value;
        OST_TRY(ost_ds_out_rank_value(rank, weight, &value, error));
        OST_TRY(ost_ds_out_rank_states(rank, weight, &member.states, error));
        member.weight = value->tensor;
        flat->members[flat->count++] = member;
    }
    return OPTSTATE_OK;
}

/* Deals the members to the ranks like cards, and joins the hands. */
static OST_FALLIBLE deal_round_robin(ost_arena *arena, ost_ds_flat *flat, optstate_error *error) {
    ost_ds_flat_member *dealt = OST_NEW(arena, ost_ds_flat_member, flat->count);
    OST_NEED(dealt, error);
    size_t next = 0;
    for (size_t hand = 0; hand < (size_t)flat->partitions; hand++) {
        for (size_t i = hand; i < flat->count; i += flat->partitions) {
            dealt[next++] = flat->members[i];
        }
    }
    flat->members = dealt;
    return OPTSTATE_OK;
}

static OST_FALLIBLE append_flat(ost_arena *arena, ost_ds_flats *flats, ost_ds_flat flat, optstate_error *error) {
    OST_NEED(OST_GROW(arena, flats->items, flats->capacity, flats->count + 1), error);
    flats->items[flats->count++] = flat;
    return OPTSTATE_OK;
}

static OST_FALLIBLE append_whole(ost_arena *arena, ost_ds_flats *flats, ost_ds_flat flat, optstate_error *error) {
    int64_t total = 0;
    for (size_t i = 0; i < flat.count; i++) {
        if (!OST_CHECKED_ADD(total, flat.members[i].weight->elems, &total) || total > INT64_MAX / 2) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "an optimizer group has too many elements");
        }
        flat.members[i].end = total;
    }
    return append_flat(arena, flats, flat, error);
}

/* A sub-group closes once a rank's share reaches sub_group_size. */
static OST_FALLIBLE append_sub_groups(const ost_ds_writer *writer, ost_ds_flat group, ost_ds_flats *flats,
                                      optstate_error *error) {
    /* Only a source from stage 3 has kept weights of several dtypes, and has them sorted by dtype. */
    const bool splits_dtypes = writer->framework && writer->state->layout.zero_stage == 3;
    ost_ds_flat open = group;
    int64_t share = 0;
    open.count = 0;
    for (size_t i = 0; i < group.count; i++) {
        const ost_tensor *weight = group.members[i].weight;
        share += OST_DIV_UP(weight->elems, group.partitions);
        open.count++;
        if (i + 1 == group.count || share >= writer->target.sub_group_size ||
            (splits_dtypes && group.members[i + 1].weight->dtype != weight->dtype)) {
            OST_TRY(append_flat(writer->arena, flats, open, error));
            open.members += open.count;
            open.count = 0;
            share = 0;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_ds_lay_out_flats(ost_ds_out_rank *rank, int dp_rank, ost_ds_flats *flats, optstate_error *error) {
    const ost_ds_writer *writer = rank->writer;
    const ost_ds_target *target = &writer->target;
    flats->count = 0;
    for (size_t g = 0; g < rank->group_count; g++) {
        ost_ds_flat flat = {.group = &rank->groups[g],
                            .partitions = target->stage == 0 ? 1 : target->dp / rank->groups[g].ep};
        OST_TRY(take_members(rank, dp_rank, &flat, error));
        if (target->round_robin) {
            OST_TRY(deal_round_robin(writer->arena, &flat, error));
        }
        OST_TRY(target->stage == 3 ? append_sub_groups(writer, flat, flats, error)
                                   : append_whole(writer->arena, flats, flat, error));
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE append_run(runs *found, run item, optstate_error *error) {
    if (item.count > 0) {
        OST_NEED(OST_RESERVE(found->items, found->capacity, found->count + 1), error);
        found->items[found->count++] = item;
    }
    return OPTSTATE_OK;
}

/* The first member that ends after `position`. */
static size_t member_at(const ost_ds_flat *flat, int64_t position) {
    size_t low = 0;
    for (size_t high = flat->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (flat->members[middle].end <= position) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static OST_FALLIBLE find_runs_of_whole(const ost_ds_flat *flat, int64_t alignment, int index, runs *found,
                                       optstate_error *error) {
    const int64_t total = flat->count ? flat->members[flat->count - 1].end : 0;
    found->length = OST_ROUND_UP(total, alignment) / flat->partitions;
    const int64_t begin = found->length * index, end = begin + found->length;
    found->used = OST_MAX(OST_MIN(total, end) - begin, 0);
    size_t i = member_at(flat, begin);
    for (int64_t at = i ? flat->members[i - 1].end : 0; i < flat->count && at < end; at = flat->members[i++].end) {
        const int64_t first = OST_MAX(at, begin), last = OST_MIN(flat->members[i].end, end);
        OST_TRY(append_run(found, (run){&flat->members[i], first - at, first - begin, last - first}, error));
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE find_runs_of_each(const ost_ds_flat *flat, int index, runs *found, optstate_error *error) {
    for (size_t i = 0; i < flat->count; i++) {
        const int64_t elems = flat->members[i].weight->elems, share = OST_DIV_UP(elems, flat->partitions);
        const int64_t from = share * index;
        OST_TRY(append_run(found, (run){&flat->members[i], from, found->length, OST_MIN(share, elems - from)}, error));
        if (!OST_CHECKED_ADD(found->length, share, &found->length)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "an optimizer group has too many elements");
        }
    }
    found->used = found->length;
    return OPTSTATE_OK;
}

static OST_FALLIBLE pad(ost_arena *arena, ost_tensor *tensor, int64_t begin, int64_t end, optstate_error *error) {
    const ost_box box = {.ndim = 1, .offset = {begin}, .extent = {end - begin}};
    return begin < end ? ost_view_paste_zeros(arena, tensor, &box, error) : OPTSTATE_OK;
}

/* Joins the runs of the members' state `key`, or of their weights if it is NULL. */
static OST_FALLIBLE join_runs(ost_arena *arena, const runs *found, const char *key, optstate_dtype dtype,
                              int64_t length, ost_value **joined, optstate_error *error) {
    ost_tensor *tensor;
    OST_TRY(ost_tensor_create(arena, dtype, 1, &length, &tensor, error));
    int64_t filled = 0;
    for (size_t i = 0; i < found->count; i++) {
        const run *item = &found->items[i];
        const ost_tensor *from =
            key ? ost_value_as_tensor(ost_map_get(item->member->states, key)) : item->member->weight;
        if (!from) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s has no %s, unlike the rest of its group",
                            item->member->name->text, key);
        }
        OST_TRY(pad(arena, tensor, filled, item->to, error));
        OST_TRY(ost_view_paste_flat(arena, tensor, NULL, item->to, from, item->from, item->count, error));
        filled = item->to + item->count;
    }
    OST_TRY(pad(arena, tensor, filled, length, error));
    *joined = ost_value_tensor(arena, tensor);
    OST_NEED(*joined, error);
    return OPTSTATE_OK;
}

/* Muon works on whole matrices. On a device, a rank has the momentum of every member that touches its partition. */
static bool keeps_members_whole(const ost_ds_target *target, const ost_ds_out_group *group, const ost_value *key) {
    return (target->stage == 1 || target->stage == 2) && !target->offloads &&
           ost_value_is_string(key, "momentum_buffer") &&
           ost_value_int_or(ost_map_get(group->fields, "use_muon"), false);
}

static OST_FALLIBLE join_members(ost_arena *arena, const runs *found, const char *key, optstate_dtype dtype,
                                 ost_value **joined, optstate_error *error) {
    runs whole = {.items = OST_NEW(arena, run, found->count), .count = found->count};
    OST_NEED(whole.items, error);
    for (size_t i = 0; i < found->count; i++) {
        const ost_ds_flat_member *member = found->items[i].member;
        whole.items[i] = (run){.member = member, .to = whole.length, .count = member->weight->elems};
        whole.length += member->weight->elems;
    }
    return join_runs(arena, &whole, key, dtype, whole.length, joined, error);
}

static ost_value *slice_mappings(ost_arena *arena, const runs *found) {
    ost_value *slices = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = 0; i < found->count; i++) {
        ost_value *fields = ost_value_new(arena, OPTSTATE_MAP);
        if (!ost_map_set(arena, fields, "numel", ost_value_int(arena, found->items[i].count)) ||
            !ost_map_set(arena, fields, "start", ost_value_int(arena, found->items[i].to)) ||
            !ost_map_put(arena, slices, found->items[i].member->name,
                         ost_object_instance(arena, "deepspeed.utils.tensor_fragment", "fragment_address", fields))) {
            return NULL;
        }
    }
    return slices;
}

optstate_status ost_ds_cut_partition(const ost_ds_writer *writer, const ost_ds_flat *flat, int dp_rank,
                                     ost_ds_partition *partition, optstate_error *error) {
    ost_arena *arena = writer->arena;
    const ost_ds_out_group *group = flat->group;
    const int stage = writer->target.stage, index = partition_index(&writer->target, flat, dp_rank);
    runs found = {0};
    optstate_status status;
    OST_TRY_CLEANUP(stage == 3 ? find_runs_of_each(flat, index, &found, error)
                               : find_runs_of_whole(flat, stage == 0 ? 1 : 2 * flat->partitions, index, &found, error));
    *partition = (ost_ds_partition){.padding = found.length - found.used};
    OST_TRY_CLEANUP(ost_ds_copy_scalars(arena, group, &partition->state, error));
    OST_TRY_CLEANUP(join_runs(arena, &found, "master", group->master_dtype, found.used, &partition->master, error));
    for (size_t i = 0; i < group->moments->count; i++) {
        ost_value *key = group->moments->keys[i], *moment;
        const optstate_dtype dtype = (optstate_dtype)group->moments->items[i]->integer;
        OST_TRY_CLEANUP(keeps_members_whole(&writer->target, group, key)
                            ? join_members(arena, &found, key->text, dtype, &moment, error)
                            : join_runs(arena, &found, key->text, dtype, found.length, &moment, error));
        key = group->has_cpu_adagrad && ost_value_is_string(key, "sum") ? ost_value_string(arena, "exp_avg_sq") : key;
        OST_NEED_CLEANUP(ost_map_put(arena, partition->state, key, moment), error);
    }
    if (stage == 1 || stage == 2) {
        partition->slices = slice_mappings(arena, &found);
        OST_NEED_CLEANUP(partition->slices, error);
    }
cleanup:
    ost_free(found.items);
    return status;
}

optstate_status ost_ds_cut_fragment(const ost_ds_writer *writer, const ost_tensor *whole, int dp_rank,
                                    ost_value **fragment, optstate_error *error) {
    ost_ds_flat_member member = {.weight = whole};
    const ost_ds_flat flat = {.members = &member, .count = 1, .partitions = writer->target.dp};
    runs found = {0};
    optstate_status status = find_runs_of_each(&flat, dp_rank, &found, error);
    if (status == OPTSTATE_OK) {
        status = join_runs(writer->arena, &found, NULL, whole->dtype, found.length, fragment, error);
    }
    ost_free(found.items);
    return status;
}

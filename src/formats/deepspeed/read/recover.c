/* Naming optimizer state that the files leave unnamed. Each 16-bit weight is its master, rounded, and is a view into
 * its group's flat buffer unless something has copied it. */
#include "base/checked.h"
#include "formats/deepspeed/read/names.h"
#include "formats/deepspeed/read/owners.h"
#include "formats/deepspeed/read/samples.h"

/* Weights that tile the start of one storage. */
typedef struct bucket {
    ost_dsr_candidate **members;
    size_t count;
    int64_t elems;
    int64_t storage_elems;
} bucket;

/* One flat buffer that is being named. */
typedef struct subject {
    const ost_dsr_naming *naming;
    const ost_dsr_buffer *buffer;
    const ost_dsr_flat *flat;
    ost_tensor *master;
    int ep;
    ost_value *shapes;
} subject;

static optstate_status claim(const ost_dsr_finder *find, const subject *group, ost_dsr_candidate *member,
                             optstate_error *error) {
    ost_arena *arena = find->reader->arena;
    ost_value *shape = ost_value_ints(arena, OPTSTATE_TUPLE, member->weight->shape, (size_t)member->weight->ndim);
    member->claimed = true;
    OST_NEED(ost_map_put(arena, group->shapes, member->name, shape), error);
    return OPTSTATE_OK;
}

/* Gives the bucket of the next storage, with no members if its weights leave a gap or are claimed. */
static bool next_bucket(const ost_dsr_finder *find, size_t *position, bucket *found) {
    if (*position >= find->stored_count) {
        return false;
    }
    const ost_dsr_candidate *first = find->stored[*position];
    const int64_t storage_elems = (int64_t)(first->view->storage->bytes / optstate_dtype_bytes(first->weight->dtype));
    bool tiles = true;
    *found = (bucket){.members = &find->stored[*position], .storage_elems = storage_elems};
    for (; *position < find->stored_count && find->stored[*position]->view->storage == first->view->storage;
         ++*position) {
        const ost_dsr_candidate *next = find->stored[*position];
        tiles = tiles && !next->claimed && next->view->offset == found->elems;
        found->elems += tiles ? next->weight->elems : 0;
        found->count++;
    }
    found->count = tiles ? found->count : 0;
    return true;
}

static optstate_status count_strangers(const ost_dsr_finder *find, const subject *group, const bucket *weights,
                                       size_t *strangers, optstate_error *error) {
    *strangers = 0;
    for (size_t i = 0; i < weights->count; i++) {
        const ost_dsr_candidate *member = weights->members[i];
        bool same = false;
        OST_TRY(ost_dsr_samples_round_to(&find->reader->gatherer, group->master, member->view->offset, member->weight,
                                         &same, error));
        *strangers += !same;
    }
    return OPTSTATE_OK;
}

/* OPTSTATE_CORRUPT, with the file that differs, unless every rank's span agrees with the bucket. */
static optstate_status check_bucket(const ost_dsr_finder *find, const subject *group, const bucket *weights,
                                    optstate_error *error) {
    ost_dsr_member *members = OST_NEW(find->reader->arena, ost_dsr_member, weights->count);
    OST_NEED(members, error);
    for (size_t i = 0; i < weights->count; i++) {
        members[i] = (ost_dsr_member){weights->members[i]->weight, weights->members[i]->view->offset};
    }
    const char *model = ost_dsr_model_of(find->reader, find->part, group->naming->stage)->path;
    const ost_dsr_agreement agreement = {model, group->flat, group->master, members, weights->count};
    return ost_dsr_check_agreement(&find->reader->gatherer, &agreement, error);
}

/* Files that record no rank count show a lost last rank only this way: the group's weights outrun its masters. */
static optstate_status check_ranks(const ost_dsr_finder *find, const subject *group, const bucket *weights,
                                   optstate_error *error) {
    const ost_dsr_optimizer *optimizer = group->naming->optimizer;
    const ost_tensor *first = weights->members[0]->weight;
    const int64_t rank_elems = group->flat->span_elems * (int64_t)group->buffer->rank_spans;
    const int64_t ranks = rank_elems ? weights->storage_elems / rank_elems : 0;
    bool same = false;
    if (optimizer->ranks_recorded || rank_elems == 0 || ranks <= optimizer->ranks ||
        weights->storage_elems % rank_elems != 0) {
        return OPTSTATE_OK;
    }
    const int64_t elems = OST_MIN(OST_MIN(first->elems, group->flat->span_elems), OST_DSR_SAMPLE_ELEMS);
    OST_TRY(ost_dsr_rounds_to(&find->reader->gatherer, group->master, 0, first, 0, elems, &same, error));
    if (!same) {
        return OPTSTATE_OK;
    }
    const char *path = NULL;
    ost_arena *arena = find->reader->arena;
    const char *name = ost_dsr_optimizer_file_name(arena, &find->reader->files, optimizer->ranks, optimizer->mp_rank);
    const char *why = ost_arena_printf(arena, "the weights' buffers were made for %lld ranks", (long long)ranks);
    return ost_dsr_file_path(arena, &find->reader->files, name, why, &path, error);
}

static optstate_status refuse_twins(const subject *group, const ost_dsr_candidate *a, const ost_dsr_candidate *b,
                                    optstate_error *error) {
    return OST_FAIL(
        error, OPTSTATE_BAD_ARGUMENT,
        "%s does not name its parameters, and their values do not tell %s from %s in group %zu. " OST_DSR_ASK_FOR_NAMES,
        group->naming->optimizer->path, a->name->text, b->name->text, group->buffer->group);
}

/* Whether the bucket has the size of the flat buffer: both were padded alike. */
static bool is_as_large(const subject *group, const bucket *weights) {
    return weights->storage_elems / (int64_t)group->flat->count == group->flat->span_elems;
}

/* Of the buckets that are as long as the masters, the one that most weights agree with; no members if none is. */
static optstate_status best_bucket(const ost_dsr_finder *find, const subject *group, bucket *best, size_t *fewest,
                                   bucket *rival, optstate_error *error) {
    bucket next;
    *best = *rival = (bucket){0};
    for (size_t position = 0; next_bucket(find, &position, &next);) {
        bool fills = false;
        size_t strangers = 0;
        if (next.count == 0) {
            continue;
        }
        OST_TRY(check_ranks(find, group, &next, error));
        if (next.elems <= group->master->elems) {
            OST_TRY(ost_dsr_is_zero(&find->reader->gatherer, group->master, next.elems, group->master->elems, &fills,
                                    error));
        }
        if (!fills && !(next.count > 1 && is_as_large(group, &next))) {
            continue;
        }
        OST_TRY(count_strangers(find, group, &next, &strangers, error));
        /* A lone weight that differs may just have the size of the group; it is not known to be its buffer. */
        if (strangers == next.count && (next.count == 1 || !is_as_large(group, &next))) {
            continue;
        }
        strangers += !fills;
        if (best->count && strangers == *fewest) {
            *rival = next;
        } else if (!best->count || strangers < *fewest) {
            *best = next;
            *fewest = strangers;
            *rival = (bucket){0};
        }
    }
    return OPTSTATE_OK;
}

static optstate_status take_bucket(const ost_dsr_finder *find, const subject *group, bool *taken,
                                   optstate_error *error) {
    bucket best;
    bucket rival;
    size_t strangers = 0;
    bool fills = false;
    OST_TRY(best_bucket(find, group, &best, &strangers, &rival, error));
    *taken = best.count > 0;
    if (!*taken) {
        return OPTSTATE_OK;
    }
    const optstate_status status = check_bucket(find, group, &best, error);
    if (status == OPTSTATE_CORRUPT) {
        ost_error_append(error, ". If the files do belong together: " OST_DSR_ASK_FOR_NAMES);
    }
    OST_TRY(status);
    if (rival.count) {
        return refuse_twins(group, best.members[0], rival.members[0], error);
    }
    OST_TRY(ost_dsr_is_zero(&find->reader->gatherer, group->master, best.elems, group->master->elems, &fills, error));
    *taken = fills;
    for (size_t i = 0; i < best.count && fills; i++) {
        OST_TRY(claim(find, group, best.members[i], error));
    }
    return OPTSTATE_OK;
}

/* Whether the buffer holds only zeros from `position` on, in its optimizer state too. */
static optstate_status is_padding(const ost_dsr_finder *find, const subject *group, int64_t position, bool *padding,
                                  optstate_error *error) {
    *padding = true;
    for (size_t f = 0; f < group->buffer->flat_count && *padding; f++) {
        ost_tensor *whole = NULL;
        OST_TRY(ost_dsr_flat_whole(find->reader->arena, &group->buffer->flats[f], &whole, error));
        OST_TRY(ost_dsr_is_zero(&find->reader->gatherer, whole, position, whole->elems, padding, error));
    }
    return OPTSTATE_OK;
}

/* Takes, at each position, the one weight whose bits are there. */
static optstate_status walk_values(const ost_dsr_finder *find, const subject *group, optstate_error *error) {
    ost_dsr_search at = {.master = group->master, .ep = group->ep};
    while (at.position < group->master->elems) {
        bool padding = false;
        OST_TRY(is_padding(find, group, at.position, &padding, error));
        OST_TRY(ost_dsr_find_owner(find, &at, error));
        if (padding && !at.owner) {
            break;
        }
        if (at.rival) {
            return refuse_twins(group, at.owner, at.rival, error);
        }
        if (padding || !at.owner) {
            const ost_dsr_span *span = &group->flat->spans[at.position / group->flat->span_elems];
            return OST_FAIL(
                error, OPTSTATE_BAD_ARGUMENT,
                "%s does not name its parameters, and %s%s at element %lld of group %zu. " OST_DSR_ASK_FOR_NAMES,
                span->source->path,
                padding ? "padding cannot be told from the zeros of "
                        : "(unless it is from another save) no weight has the values",
                padding ? at.owner->name->text : "", (long long)at.position, group->buffer->group);
        }
        OST_TRY(claim(find, group, at.owner, error));
        at.position += at.owner->weight->elems;
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_recover_shapes(const ost_dsr_naming *naming, const ost_value *recorded,
                                       const ost_value **shapes, optstate_error *error) {
    ost_dsr_reader *reader = naming->reader;
    ost_value *all = ost_value_new(reader->arena, OPTSTATE_LIST);
    ost_value *tensors = NULL;
    ost_dsr_finder find;
    OST_NEED(all, error);
    OST_TRY(ost_dsr_unclaimed(reader, naming->part, recorded, 1, &tensors, error));
    OST_TRY(ost_dsr_start_finder(reader, naming->part, ost_dsr_model_of(reader, naming->part, naming->stage), tensors,
                                 &find, error));
    for (size_t b = 0; b < naming->optimizer->buffer_count; b++) {
        const ost_dsr_buffer *buffer = naming->shares[b].by_rank;
        subject group = {
            naming, buffer, buffer->flats, NULL, naming->shares[b].ep, ost_value_new(reader->arena, OPTSTATE_MAP)};
        bool taken = false;
        OST_NEED(ost_list_append(reader->arena, all, group.shapes), error);
        OST_TRY(ost_dsr_flat_whole(reader->arena, group.flat, &group.master, error));
        OST_TRY(take_bucket(&find, &group, &taken, error));
        OST_TRY(taken ? OPTSTATE_OK : walk_values(&find, &group, error));
    }
    *shapes = all;
    return ost_dsr_settle_twins(&find, error);
}

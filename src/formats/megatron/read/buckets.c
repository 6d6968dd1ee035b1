/* The form dp_reshardable: flat buckets without names. The order that order.c derives is proved twice before it is
 * used. Every parameter must begin and end where chunks do, and its master must round to its weight. */
#include <stdlib.h>
#include <string.h>

#include "formats/megatron/read/order.h"
#include "state/view.h"

#define PARAMETER_ALIGNMENT 64
#define MAX_KINDS 8
/* Of parameters of one size in a row, such as a bias and a norm's weight and bias. */
#define MOST_NEIGHBOURS 6
#define UNPROVED "it is in the form dp_reshardable, which has no names, and "

typedef struct border {
    int64_t begin, end;
    size_t chunk;
} border;

/* One kind of state in a bucket. */
typedef struct flat_state {
    const char *name;
    const ost_dcp_item *item;
    border *borders; /* of its chunks, in order */
    size_t count;
    size_t next; /* the first that no member has passed */
} flat_state;

typedef struct ost_mgr_bucket {
    flat_state states[MAX_KINDS];
    size_t count;
    const flat_state *master;
    bool is_used;
} bucket;

typedef struct flat_form {
    ost_mgr_reader *reader;
    ost_value *places; /* from a bucket's four numbers to its position */
    bucket *buckets;
    size_t capacity;
    int optimizers;
    size_t master_chunks;
    bool *wanted; /* for each chunk: it is no padding */
    ost_mgr_buffers buffers;
    ost_value *twins; /* from two rows to a weight of theirs, or to None once they have been told apart */
} flat_form;

static ost_value place_of(const int numbers[4]) {
    return (ost_value){.kind = OPTSTATE_BYTES, .text = (const char *)numbers, .size = 4 * sizeof *numbers};
}

static bucket *find_bucket(const flat_form *form, const ost_mgr_buffer *buffer, int index) {
    const int numbers[4] = {buffer->chained, buffer->group, buffer->index, index};
    const ost_value place = place_of(numbers);
    const ost_value *position = ost_map_find(form->places, &place);
    return position ? &form->buckets[position->integer] : NULL;
}

static int compare_borders(const void *left, const void *right) {
    const int64_t a = ((const border *)left)->begin;
    const int64_t b = ((const border *)right)->begin;
    return (a > b) - (a < b);
}

/* The key goes on as "<g>.gbuf_idx_<b>.dtype_(...).bucket_idx_<n>.<kind>". `kind` stays NULL if it does not. */
static optstate_status parse_key(ost_arena *arena, const char *key, int numbers[4], const char **kind,
                                 optstate_error *error) {
    const char *rest = ost_mgr_unchained(key, &numbers[0]) + strlen(OST_MGR_BUCKETS);
    const char *dtypes = strstr(rest, ".dtype_");
    const char *tail = dtypes ? strstr(dtypes, ".bucket_idx_") : NULL;
    const char *dot = strrchr(rest, '.');
    if (!tail || dot == tail) {
        return OPTSTATE_OK;
    }
    const char *plain = ost_arena_printf(arena, "%.*s%.*s", (int)(dtypes - rest), rest, (int)(dot - tail), tail);
    OST_NEED(plain, error);
    *kind = ost_match_numbers("#.gbuf_idx_#.bucket_idx_#", plain, numbers + 1) ? dot + 1 : NULL;
    return OPTSTATE_OK;
}

/* The chunks [first, end) of the index are one item's. */
static optstate_status add_flat_state(flat_form *form, size_t first, size_t end, optstate_error *error) {
    ost_dcp_index *index = &form->reader->index;
    ost_arena *scratch = &index->scratch;
    const ost_dcp_item *item = &index->items[index->chunks[first].item];
    const char *kind = NULL;
    int numbers[4];
    OST_TRY(parse_key(scratch, item->key, numbers, &kind, error));
    if (!kind || item->tensor->ndim != 1) {
        return OST_MGR_UNREAD(form->reader, error, "its tensor %s is of no known form", item->key);
    }
    const ost_value place = place_of(numbers);
    const int64_t position = ost_value_int_or(ost_map_find(form->places, &place), form->places->count);
    OST_NEED(OST_GROW(scratch, form->buckets, form->capacity, (size_t)position + 1) && form->buckets, error);
    OST_NEED(position < form->places->count ||
                 ost_map_put(scratch, form->places, ost_value_copy(scratch, &place), ost_value_int(scratch, position)),
             error);
    bucket *own = &form->buckets[position];
    if (own->count == MAX_KINDS) {
        return OST_MGR_UNREAD(form->reader, error, "the bucket of %s has too many kinds of state", item->key);
    }
    flat_state *state = &own->states[own->count++];
    *state = (flat_state){ost_mgr_state_name(kind), item, OST_NEW(scratch, border, end - first), end - first};
    OST_NEED(state->borders, error);
    for (size_t i = first; i < end; i++) {
        const ost_dcp_chunk *chunk = &index->chunks[i];
        state->borders[i - first] = (border){chunk->offset[0], chunk->offset[0] + chunk->extent[0], i};
    }
    qsort(state->borders, state->count, sizeof *state->borders, compare_borders);
    form->optimizers = OST_MAX(form->optimizers, numbers[0] + 1);
    form->master_chunks += strcmp(state->name, "master") == 0 ? state->count : 0;
    return OPTSTATE_OK;
}

static const flat_state *state_named(const bucket *own, const char *name) {
    for (size_t i = 0; i < own->count; i++) {
        if (strcmp(own->states[i].name, name) == 0) {
            return &own->states[i];
        }
    }
    return NULL;
}

/* All have the same kinds of state, masters among them. */
static optstate_status check_kinds(flat_form *form, bucket *own, optstate_error *error) {
    const bucket *first = form->buckets;
    own->master = state_named(own, "master");
    bool is_whole = own->master && own->count == first->count;
    for (size_t i = 0; is_whole && i < first->count; i++) {
        const flat_state *state = state_named(own, first->states[i].name);
        is_whole = state && state->item->tensor->elems == own->master->item->tensor->elems &&
                   state->item->tensor->dtype == first->states[i].item->tensor->dtype &&
                   state_named(first, first->states[i].name) == &first->states[i];
    }
    return is_whole ? OPTSTATE_OK
                    : OST_MGR_UNREAD(form->reader, error, "the bucket of %s lacks masters, or has other states than %s",
                                     own->states[0].item->key, first->states[0].item->key);
}

static optstate_status list_buckets(flat_form *form, optstate_error *error) {
    const ost_dcp_index *index = &form->reader->index;
    for (size_t first = 0, end = 0; first < index->chunk_count; first = end) {
        const ost_dcp_item *item = &index->items[index->chunks[first].item];
        while (end < index->chunk_count && index->chunks[end].item == index->chunks[first].item) {
            end++;
        }
        if (item->tensor && ost_starts_with(ost_mgr_unchained(item->key, NULL), OST_MGR_BUCKETS)) {
            OST_TRY(add_flat_state(form, first, end, error));
        }
    }
    for (size_t i = 0; form->buckets && i < form->places->count && !form->reader->unread; i++) {
        OST_TRY(check_kinds(form, &form->buckets[i], error));
    }
    return OPTSTATE_OK;
}

/* Whether whole chunks make up [begin, end). Those before it are padding, and are never read. */
static bool take_chunks(flat_state *state, int64_t begin, int64_t end, bool *wanted) {
    while (state->next < state->count && state->borders[state->next].end <= begin) {
        state->next++;
    }
    for (; begin < end && state->next < state->count && state->borders[state->next].begin == begin; state->next++) {
        wanted[state->borders[state->next].chunk] = true;
        begin = state->borders[state->next].end;
    }
    return begin == end;
}

static int64_t length_of(const bucket *own) {
    return own->master->item->tensor->elems;
}

/* Each parameter starts at a multiple of 64, and none spans two buckets. */
static optstate_status place_members(flat_form *form, const ost_mgr_buffer *buffer, optstate_error *error) {
    int index = 0;
    bucket *own = find_bucket(form, buffer, index);
    int64_t position = 0;
    for (size_t i = buffer->count; i-- > 0;) {
        ost_mgr_member *member = &buffer->members[i];
        if (own && position >= length_of(own)) {
            own = find_bucket(form, buffer, ++index);
            position = 0;
        }
        bool fits = own != NULL;
        for (size_t k = 0; fits && k < own->count; k++) {
            fits = take_chunks(&own->states[k], position, position + member->elems, form->wanted);
        }
        if (!fits) {
            return OST_MGR_UNREAD(form->reader, error,
                                  UNPROVED "the order that its args give does not fit its chunks, from %s on",
                                  member->key);
        }
        if (!ost_mgr_rounds_from(member->weight, own->master->item->tensor->dtype)) {
            return OST_MGR_UNREAD(form->reader, error,
                                  UNPROVED
                                  "the masters cannot prove its order, since %s is no rounding of its master, "
                                  "as with FP8 weights or a precision-aware optimizer",
                                  member->key);
        }
        member->bucket = own;
        member->begin = position;
        position = OST_ROUND_UP(position + member->elems, PARAMETER_ALIGNMENT);
        own->is_used = position >= length_of(own);
    }
    return OPTSTATE_OK;
}

static optstate_status prove_borders(flat_form *form, optstate_error *error) {
    ost_mgr_reader *reader = form->reader;
    for (size_t i = 0; i < form->buffers.count && !reader->unread; i++) {
        OST_TRY(place_members(form, &form->buffers.items[i], error));
    }
    for (size_t i = 0; i < form->places->count && !reader->unread; i++) {
        if (!form->buckets[i].is_used) {
            return OST_MGR_UNREAD(reader, error, UNPROVED "the parameters that its args give do not fill %s",
                                  form->buckets[i].master->item->key);
        }
    }
    return OPTSTATE_OK;
}

/* Its first elements and its last, which together also show how it was cut. */
static optstate_status sample_member(ost_mgr_reader *reader, const ost_mgr_member *member, ost_mgr_sample *sample,
                                     optstate_error *error) {
    const ost_box first = ost_mgr_member_box(member, 0);
    const ost_box last = ost_mgr_member_box(member, member->is_gated);
    const int64_t count = ost_mgr_sample_elems(member->key, member->weight, ost_box_elems(&first));
    ost_tensor *masters = member->bucket->master->item->tensor;
    OST_TRY(ost_tensor_seal(reader->arena, masters, error));
    OST_TRY(ost_mgr_sample_span(reader, (ost_mgr_span){member->weight, &first},
                                (ost_mgr_span){masters, NULL, member->begin}, count, sample, error));
    return count == member->elems
               ? OPTSTATE_OK
               : ost_mgr_sample_span(reader, (ost_mgr_span){member->weight, &last, ost_box_elems(&last) - count},
                                     (ost_mgr_span){masters, NULL, member->begin + member->elems - count}, count,
                                     sample, error);
}

/* All layers have one order, so one layer in which two parameters' weights differ tells them apart in all. */
static optstate_status note_twins(flat_form *form, const ost_mgr_member *a, const ost_mgr_member *b, bool are_apart,
                                  optstate_error *error) {
    ost_arena *scratch = &form->reader->index.scratch;
    const ost_mgr_row *rows[] = {a->row, b->row};
    const ost_value pair = {.kind = OPTSTATE_BYTES, .text = (const char *)rows, .size = sizeof rows};
    const ost_value *known = ost_map_find(form->twins, &pair);
    if (known && (!are_apart || known->kind == OPTSTATE_NONE)) {
        return OPTSTATE_OK;
    }
    const char *names = ost_arena_printf(scratch, "%s and %s", a->key, b->key);
    OST_NEED(names && ost_map_put(scratch, form->twins, ost_value_copy(scratch, &pair),
                                  are_apart ? ost_value_new(scratch, OPTSTATE_NONE) : ost_value_string(scratch, names)),
             error);
    return OPTSTATE_OK;
}

/* Parameters of one size whose weights are equal, such as norms that are still 1, pass both proofs in either order.
 * In Megatron's own layers, a parameter between two such keeps each with its module. With --spec, nothing does. */
static optstate_status compare_neighbours(flat_form *form, const ost_mgr_member *members, const ost_mgr_sample *samples,
                                          size_t last, optstate_error *error) {
    const bool is_stock = !ost_mgr_arg(form->reader, "spec");
    const size_t reach = is_stock ? MOST_NEIGHBOURS : (size_t)4 * MOST_NEIGHBOURS;
    const ost_mgr_member *own = &members[last];
    for (size_t i = last; i-- > 0 && last - i <= reach && (!is_stock || members[i].elems == own->elems);) {
        const bool is_same_layer = members[i].layer == own->layer;
        if (members[i].elems == own->elems && members[i].row != own->row && is_same_layer && !members[i].is_copy) {
            const bool are_apart =
                samples[i].digest != samples[last].digest && !samples[i].is_inexact && !samples[last].is_inexact;
            OST_TRY(note_twins(form, &members[i], own, are_apart, error));
        }
    }
    return OPTSTATE_OK;
}

/* A copy may have drifted from the weight that was saved. `verify` compares it with the first. */
static optstate_status prove_masters(flat_form *form, const ost_mgr_buffer *buffer, optstate_error *error) {
    ost_mgr_reader *reader = form->reader;
    ost_mgr_sample *samples = OST_NEW(&reader->index.scratch, ost_mgr_sample, buffer->count);
    OST_NEED(samples, error);
    for (size_t i = 0; i < buffer->count && !reader->damage; i++) {
        const ost_mgr_member *member = &buffer->members[i];
        if (member->is_copy) {
            continue;
        }
        OST_TRY(sample_member(reader, member, &samples[i], error));
        if (samples[i].disagrees) {
            return OST_MGR_DAMAGE(reader, error,
                                  "the master in the place of %s does not round to that weight. The files are damaged "
                                  "or from two different saves, or the model has its parameters in an unknown order, "
                                  "which the form dp_reshardable does not record",
                                  member->key);
        }
        OST_TRY(compare_neighbours(form, buffer->members, samples, i, error));
    }
    return OPTSTATE_OK;
}

static optstate_status refuse_twins(flat_form *form, optstate_error *error) {
    for (size_t i = 0; i < form->twins->count && !form->reader->damage; i++) {
        if (form->twins->items[i]->kind == OPTSTATE_STRING) {
            return OST_MGR_UNREAD(form->reader, error,
                                  UNPROVED "nothing proves which is which of %s, whose weights are still equal",
                                  form->twins->items[i]->text);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status paste_member(ost_mgr_reader *reader, const ost_mgr_member *member, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_tensor *weight = member->weight;
    ost_value *states = ost_mgr_states_of(reader, member->key);
    OST_NEED(states, error);
    for (size_t k = 0; k < member->bucket->count; k++) {
        const flat_state *state = &member->bucket->states[k];
        ost_tensor *flat = state->item->tensor;
        ost_tensor *whole = ost_value_as_tensor(ost_map_get(states, state->name));
        if (!whole) {
            OST_TRY(ost_tensor_create(arena, flat->dtype, weight->ndim, weight->shape, &whole, error));
            OST_NEED(ost_map_set(arena, states, state->name, ost_value_tensor(arena, whole)), error);
        }
        OST_TRY(ost_tensor_seal(arena, flat, error));
        for (int half = 0; half <= member->is_gated; half++) {
            const ost_box box = ost_mgr_member_box(member, half);
            const int64_t elems = ost_box_elems(&box);
            OST_TRY(ost_view_paste_flat(arena, whole, &box, 0, flat, member->begin + half * elems, elems, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_mgr_read_buckets(ost_mgr_reader *reader, optstate_error *error) {
    ost_arena *scratch = &reader->index.scratch;
    flat_form form = {reader, ost_value_new(scratch, OPTSTATE_MAP),
                      .wanted = OST_NEW(scratch, bool, reader->index.chunk_count),
                      .twins = ost_value_new(scratch, OPTSTATE_MAP)};
    OST_NEED(form.places && form.wanted && form.twins, error);
    OST_TRY(list_buckets(&form, error));
    if (!form.buckets || reader->unread) {
        return OPTSTATE_OK;
    }
    if (reader->states->count) {
        return OST_MGR_UNREAD(reader, error, "it is partly in flat buckets, and partly under names");
    }
    OST_TRY(ost_mgr_derive_buffers(reader, form.master_chunks, form.optimizers, &form.buffers, error));
    OST_TRY(prove_borders(&form, error));
    if (reader->unread) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_mgr_read_chunks(reader, form.wanted, error));
    for (size_t i = 0; i < form.buffers.count; i++) {
        const ost_mgr_buffer *buffer = &form.buffers.items[i];
        OST_TRY(prove_masters(&form, buffer, error));
        for (size_t m = 0; m < buffer->count; m++) {
            OST_TRY(paste_member(reader, &buffer->members[m], error));
        }
    }
    return refuse_twins(&form, error);
}

#include "formats/deepspeed/read/names.h"

#include "base/checked.h"
#include "formats/deepspeed/read/samples.h"

/* Each costs a look at every weight. */
#define STRANGERS_TRACED 8

/* A list of names, which the buffers take one run each of. */
typedef struct dealer {
    const ost_dsr_naming *naming;
    const char *origin;        /* for messages */
    const ost_value *recorded; /* the old param_shapes, one map for all groups; or NULL */
    ost_value *const *names;
    size_t count;
    size_t next;
    bool from_user;
} dealer;

bool ost_dsr_is_round_robin(const ost_dsr_reader *reader) {
    /* It was always on before it became a setting. */
    const bool always = reader->version >= OST_DSR_VERSION(0, 3, 17) && reader->version < OST_DSR_VERSION(0, 4, 4);
    const ost_value *fields = reader->wrapper;
    return (ost_map_get(fields, "single_partition_of_fp32_groups") || reader->files.universal) &&
           ost_map_get(fields, "loss_scaler") && !reader->files.sharded_model &&
           (always || reader->config.partitioning.round_robin == 1);
}

size_t ost_dsr_round_robin_position(size_t index, size_t count, size_t ranks) {
    const size_t hand = index % ranks;
    return hand * (count / ranks) + OST_MIN(hand, count % ranks) + index / ranks;
}

static optstate_status next_shape(const dealer *deal, ost_value **value, ost_dsr_shape *shape, optstate_error *error) {
    const ost_dsr_part *part = deal->naming->part;
    const ost_value *name = deal->names[deal->next];
    const ost_tensor *weight = ost_value_as_tensor(ost_map_find(part->module, name));
    *value = ost_map_find(deal->recorded, name);
    if (!*value && (!weight || ost_dsr_is_placeholder(part, name))) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s has \"%s\", which is no parameter in %s", deal->origin,
                        ost_dsr_text(name), deal->naming->reader->files.folder);
    }
    if (!*value) {
        *value = ost_value_ints(deal->naming->reader->arena, OPTSTATE_TUPLE, weight->shape, (size_t)weight->ndim);
        OST_NEED(*value, error);
    }
    return ost_dsr_shape_of(deal->naming->optimizer->path, name, *value, shape, error);
}

static optstate_status take_next(dealer *deal, ost_value *shapes, ost_value *shape, optstate_error *error) {
    ost_value *name = deal->names[deal->next++];
    if (ost_map_find(shapes, name)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s has %s twice", deal->origin, name->text);
    }
    OST_NEED(ost_map_put(deal->naming->reader->arena, shapes, name, shape), error);
    return OPTSTATE_OK;
}

static optstate_status refuse_fit(const dealer *deal, const ost_dsr_buffer *buffer, int64_t elems, int64_t stored,
                                  optstate_error *error) {
    ost_error_set(error, OPTSTATE_BAD_ARGUMENT,
                  "%s does not fit %s: the names that fall to group %zu have %lld elements, but it holds %lld. ",
                  deal->origin, deal->naming->optimizer->path, buffer->group, (long long)elems, (long long)stored);
    ost_error_append(error, OST_DSR_ASK_FOR_NAMES);
    return OPTSTATE_BAD_ARGUMENT;
}

/* Stage 3 has no padding between or after its slices, so the sizes settle where a buffer ends. */
static optstate_status deal_sub_group(dealer *deal, const ost_dsr_buffer *buffer, ost_value *shapes,
                                      optstate_error *error) {
    const int64_t stored = buffer->flats[0].span_elems;
    int64_t elems = 0;
    while (elems < stored && deal->next < deal->count) {
        ost_value *value = NULL;
        ost_dsr_shape shape;
        OST_TRY(next_shape(deal, &value, &shape, error));
        OST_TRY(take_next(deal, shapes, value, error));
        elems += OST_MIN(OST_DIV_UP(shape.elems, (int64_t)buffer->flats[0].count), stored + 1);
    }
    return elems == stored ? OPTSTATE_OK : refuse_fit(deal, buffer, elems, stored, error);
}

/* Whether the next name cannot start at `position`, since only padding is left there and its weight is not zeros. */
static optstate_status meets_padding(const dealer *deal, const ost_tensor *master, int64_t position, bool *meets,
                                     optstate_error *error) {
    ost_dsr_reader *reader = deal->naming->reader;
    ost_tensor *weight = ost_value_as_tensor(ost_map_find(deal->naming->part->module, deal->names[deal->next]));
    bool is_zero = false;
    OST_TRY(ost_dsr_is_zero(&reader->gatherer, master, position, master->elems, meets, error));
    if (*meets && weight) {
        OST_TRY(ost_tensor_seal(reader->arena, weight, error));
        OST_TRY(ost_dsr_is_zero(&reader->gatherer, weight, 0, weight->elems, &is_zero, error));
    }
    *meets = *meets && !is_zero;
    return OPTSTATE_OK;
}

static optstate_status deal_group(dealer *deal, const ost_dsr_buffer *buffer, const ost_tensor *master,
                                  ost_value *shapes, optstate_error *error) {
    int64_t position = 0;
    bool at_end = false;
    while (deal->next < deal->count) {
        ost_value *value = NULL;
        ost_dsr_shape shape;
        OST_TRY(next_shape(deal, &value, &shape, error));
        OST_TRY(meets_padding(deal, master, position, &at_end, error));
        if (at_end || shape.elems > master->elems - position) {
            break;
        }
        OST_TRY(take_next(deal, shapes, value, error));
        position += shape.elems;
    }
    OST_TRY(ost_dsr_is_zero(&deal->naming->reader->gatherer, master, position, master->elems, &at_end, error));
    return at_end ? OPTSTATE_OK : refuse_fit(deal, buffer, position, master->elems, error);
}

static optstate_status deal_round_robin(ost_arena *arena, size_t ranks, ost_value **shapes, optstate_error *error) {
    const ost_value *ordered = *shapes;
    *shapes = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(*shapes, error);
    for (size_t hand = 0; hand < ranks; hand++) {
        for (size_t i = hand; i < ordered->count; i += ranks) {
            OST_NEED(ost_map_put(arena, *shapes, ordered->keys[i], ordered->items[i]), error);
        }
    }
    return OPTSTATE_OK;
}

/* A master that is not its given weight's, and is another's, proves the order wrong. */
static optstate_status refuse_if_anothers(const dealer *deal, const ost_tensor *master, int64_t position,
                                          const char *name, int64_t elems, optstate_error *error) {
    ost_dsr_reader *reader = deal->naming->reader;
    const ost_value *module = deal->naming->part->module;
    for (size_t i = 0; i < module->count; i++) {
        ost_tensor *weight = ost_value_as_tensor(module->items[i]);
        bool same = false;
        if (weight && weight->elems == elems) {
            OST_TRY(ost_tensor_seal(reader->arena, weight, error));
            OST_TRY(ost_dsr_samples_round_to(&reader->gatherer, master, position, weight, &same, error));
        }
        if (same) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "--names does not fit %s: the master in the place of %s is that of %s. Give the names in "
                            "the optimizer's order",
                            deal->naming->optimizer->path, name, ost_dsr_text(module->keys[i]));
        }
    }
    return OPTSTATE_OK;
}

/* Otherwise the user's word stands, since weights that were changed after the last step are one reason to give it. */
static optstate_status warn_of_strangers(const dealer *deal, const ost_tensor *master, const ost_value *shapes,
                                         optstate_error *error) {
    ost_dsr_reader *reader = deal->naming->reader;
    const char *first = NULL;
    size_t strangers = 0;
    int64_t position = 0;
    for (size_t i = 0; i < shapes->count; i++) {
        ost_tensor *weight = ost_value_as_tensor(ost_map_find(deal->naming->part->module, shapes->keys[i]));
        ost_dsr_shape shape;
        bool same = true;
        OST_TRY(ost_dsr_shape_of(deal->origin, shapes->keys[i], shapes->items[i], &shape, error));
        if (weight) {
            OST_TRY(ost_tensor_seal(reader->arena, weight, error));
            OST_TRY(ost_dsr_samples_round_to(&reader->gatherer, master, position, weight, &same, error));
        }
        if (!same && strangers < STRANGERS_TRACED) {
            OST_TRY(refuse_if_anothers(deal, master, position, shapes->keys[i]->text, shape.elems, error));
        }
        first = first || same ? first : shapes->keys[i]->text;
        strangers += !same;
        position += shape.elems;
    }
    return first ? ost_state_warn(
                       reader->state, error,
                       "with the order that --names gives, %zu of a group's %u masters do not round to their "
                       "weights, %s first: check the order, unless the weights were changed after the last step",
                       strangers, shapes->count, first)
                 : OPTSTATE_OK;
}

static optstate_status deal_buffer(dealer *deal, const ost_dsr_buffer *buffer, ost_value **shapes,
                                   optstate_error *error) {
    ost_dsr_reader *reader = deal->naming->reader;
    ost_tensor *master = NULL;
    *shapes = ost_value_new(reader->arena, OPTSTATE_MAP);
    OST_NEED(*shapes, error);
    if (deal->naming->optimizer->scheme == OST_DSR_SUB_GROUPS) {
        return deal_sub_group(deal, buffer, *shapes, error);
    }
    OST_TRY(ost_dsr_flat_whole(reader->arena, &buffer->flats[0], &master, error));
    OST_TRY(deal_group(deal, buffer, master, *shapes, error));
    if (deal->from_user && ost_dsr_is_round_robin(reader)) {
        OST_TRY(deal_round_robin(reader->arena, buffer->flats[0].count, shapes, error));
    }
    return deal->from_user ? warn_of_strangers(deal, master, *shapes, error) : OPTSTATE_OK;
}

static optstate_status deal_all(dealer *deal, const ost_value **shapes, optstate_error *error) {
    const ost_dsr_naming *naming = deal->naming;
    ost_value *all = ost_value_new(naming->reader->arena, OPTSTATE_LIST);
    OST_NEED(all, error);
    for (size_t b = 0; b < naming->optimizer->buffer_count; b++) {
        ost_value *of_buffer = NULL;
        OST_TRY(deal_buffer(deal, naming->shares[b].by_rank, &of_buffer, error));
        OST_NEED(ost_list_append(naming->reader->arena, all, of_buffer), error);
    }
    if (deal->next < deal->count && (!deal->from_user || naming->stage == naming->reader->pp - 1)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s does not fit %s: it has no room for %s. " OST_DSR_ASK_FOR_NAMES, deal->origin,
                        naming->optimizer->path, ost_dsr_text(deal->names[deal->next]));
    }
    *shapes = all;
    return OPTSTATE_OK;
}

/* Stage 3 saves no weights to compare with, so the order of the old param_shapes is all that there is. */
static optstate_status trust_stage3_order(const ost_dsr_naming *naming, optstate_error *error) {
    const ost_dsr_optimizer *optimizer = naming->optimizer;
    if (naming->reader->version >= OST_DSR_VERSION(0, 4, 3)) {
        return OPTSTATE_OK;
    }
    if (optimizer->group_count > 1) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s does not record which parameters are in which of its %zu groups. " OST_DSR_ASK_FOR_NAMES,
                        optimizer->path, optimizer->group_count);
    }
    return ost_state_warn(
        naming->reader->state, error,
        "the files do not record the optimizer's order; its one group is taken to be in module order");
}

optstate_status ost_dsr_buffer_shapes(const ost_dsr_naming *naming, const ost_value **shapes, optstate_error *error) {
    const ost_dsr_optimizer *optimizer = naming->optimizer;
    const ost_torch_file *model = ost_dsr_model_of(naming->reader, naming->part, naming->stage);
    const ost_value *given = naming->reader->input->names;
    const ost_value *recorded = ost_map_get(model->root, "param_shapes");
    recorded = ost_value_is_container(recorded) ? recorded : ost_map_get(optimizer->top, "param_shapes");
    if (ost_value_is_sequence(recorded)) {
        *shapes = recorded;
        return recorded->count == optimizer->buffer_count
                   ? OPTSTATE_OK
                   : OST_FAIL(error, OPTSTATE_CORRUPT,
                              "%s and %s are from two different saves: they have %u and %zu flat buffers", model->path,
                              optimizer->path, recorded->count, optimizer->buffer_count);
    }
    recorded = ost_value_is(recorded, OPTSTATE_MAP) ? recorded : NULL;
    const bool is_stage3 = optimizer->scheme == OST_DSR_SUB_GROUPS;
    if (is_stage3 && !recorded) {
        return OST_FAIL(
            error, OPTSTATE_UNSUPPORTED,
            "%s: the first versions of ZeRO stage 3 saved no shapes, so its parameters cannot be told apart",
            optimizer->path);
    }
    if (given) {
        dealer deal = {naming, "--names", recorded, given->items, given->count, naming->part->names_used, true};
        OST_TRY(deal_all(&deal, shapes, error));
        naming->part->names_used = deal.next;
        return OPTSTATE_OK;
    }
    if (recorded && (is_stage3 || naming->reader->version >= OST_DSR_VERSION(0, 4, 4))) {
        dealer deal = {naming, "param_shapes", recorded, recorded->keys, recorded->count, 0, false};
        OST_TRY(is_stage3 ? trust_stage3_order(naming, error) : OPTSTATE_OK);
        return deal_all(&deal, shapes, error);
    }
    return ost_dsr_recover_shapes(naming, recorded, shapes, error);
}

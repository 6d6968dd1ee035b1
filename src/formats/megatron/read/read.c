/* From a step's folder to the usual tree. */
#include <limits.h>
#include <string.h>

#include "formats/megatron/read/reader.h"
#include "training/attributes.h"
#include "training/build.h"
#include "training/omissions.h"
#include "training/remainder.h"

#define WEIGHTS_ALONE "To take the weights alone, pass --exclude optimizer, or exclude=\"optimizer\" in Python"

static optstate_status refuse_read(void *damage, uint64_t offset, void *data, size_t size, optstate_error *error) {
    (void)offset, (void)data, (void)size;
    return OST_FAIL(error, OPTSTATE_CORRUPT, "%s", (const char *)damage);
}

/* The tensors keep their names and shapes, and whoever reads one gets the cause: a command, a load or a program. */
static optstate_status withhold(ost_mgr_reader *reader, const ost_value *states, optstate_error *error) {
    ost_arena *arena = reader->arena;
    char *text = ost_arena_printf(arena, "%s: the optimizer's state is damaged: %s. " WEIGHTS_ALONE,
                                  reader->index.folder, reader->damage);
    const optstate_stream stream = {refuse_read, .context = text};
    const ost_source *source = ost_source_stream(arena, "the optimizer's damaged state", &stream, UINT64_MAX);
    OST_NEED(text && source, error);
    for (size_t i = 0; i < states->count; i++) {
        const ost_value *own = states->items[i];
        for (size_t k = 0; k < own->count; k++) {
            ost_tensor **tensor = &own->items[k]->tensor;
            OST_TRY(ost_value_is_string(own->keys[k], "step")
                        ? OPTSTATE_OK
                        : ost_tensor_stored(arena, (*tensor)->dtype, (*tensor)->ndim, (*tensor)->shape, NULL, source, 0,
                                            tensor, error));
        }
    }
    return ost_state_warn(reader->state, error, "%s", text);
}

/* Megatron's `adam` is AdamW unless it is told otherwise. Where the groups have a switch for that, it counts. */
static optstate_status record_optimizer(ost_mgr_reader *reader, optstate_error *error) {
    const char *name = ost_value_as_string(ost_mgr_arg(reader, "optimizer"));
    const bool is_decoupled = ost_value_int_or(ost_mgr_arg(reader, "decoupled_weight_decay"), 1) != 0;
    optstate_optimizer_class ran = {.name = name};
    if (ost_is_among(name, OST_WORDS("adam", "sgd"))) {
        ran = (optstate_optimizer_class){strcmp(name, "adam") == 0 && is_decoupled ? "adamw" : name};
    }
    return optstate_state_record_optimizer(reader->state, OST_OPTIMIZER, &ran, OST_MODEL, error);
}

/* In the order of the weights, each with its master first. */
static optstate_status list_states(ost_mgr_reader *reader, optstate_error *error) {
    ost_arena *arena = reader->arena;
    for (size_t i = 0; i < reader->weights->count; i++) {
        const char *key = reader->weights->keys[i]->text;
        const ost_value *found = ost_map_get(reader->states, key);
        if (!found) {
            continue;
        }
        ost_value *own = ost_state_moments(reader->state, key);
        ost_value *master = ost_map_get(found, "master");
        OST_NEED(own && ost_attribute_set(arena, reader->weights->items[i]->tensor, OST_ATTR_ROLE,
                                          ost_value_string(arena, "parameter")),
                 error);
        OST_NEED(!master || ost_map_set(arena, own, "master", master), error);
        for (size_t k = 0; k < found->count; k++) {
            OST_NEED(ost_map_put(arena, own, found->keys[k], found->items[k]), error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status read_optimizer(ost_mgr_reader *reader, optstate_error *error) {
    OST_TRY(ost_mgr_read_named(reader, error));
    OST_TRY(reader->unread ? OPTSTATE_OK : ost_mgr_read_buckets(reader, error));
    if (reader->unread) {
        return ost_state_note_unread(reader->state, OST_OPTIMIZER "/state", error,
                                     "%s: the optimizer's state is not read: %s. The weights can be taken alone. For "
                                     "the rest, resume the run and save it with --dist-ckpt-optim-fully-reshardable "
                                     "and without --overlap-grad-reduce",
                                     reader->index.folder, reader->unread);
    }
    if (!reader->states->count) {
        return OPTSTATE_OK;
    }
    OST_TRY(list_states(reader, error));
    ost_value *optimizer = ost_map_get(reader->state->root, OST_OPTIMIZER);
    OST_TRY(ost_mgr_settle_groups(reader, optimizer, error));
    OST_TRY(reader->damage ? withhold(reader, ost_map_get(optimizer, "state"), error) : OPTSTATE_OK);
    return record_optimizer(reader, error);
}

static optstate_status put_count(ost_arena *arena, ost_value *trainer, const char *name, const ost_value *count,
                                 optstate_error *error) {
    OST_NEED(
        !ost_value_is(count, OPTSTATE_INT) || ost_map_set(arena, trainer, name, ost_value_int(arena, count->integer)),
        error);
    return OPTSTATE_OK;
}

static optstate_status read_trainer(ost_mgr_reader *reader, optstate_error *error) {
    ost_arena *arena = reader->arena;
    ost_value *trainer = ost_state_trainer(reader->state);
    const ost_value *common = reader->common;
    const ost_value *scale = ost_map_get(ost_map_get(reader->framework, OST_MEGATRON_GRAD_SCALER), "scale");
    double loss_scale = 0;
    OST_NEED(trainer, error);
    OST_TRY(put_count(arena, trainer, "global_steps", ost_map_get(common, "iteration"), error));
    OST_TRY(put_count(arena, trainer, "global_samples", ost_mgr_arg(reader, "consumed_train_samples"), error));
    if (scale) {
        OST_TRY(ost_value_read_number(arena, scale, &loss_scale, error));
        OST_NEED(ost_map_set(arena, trainer, "loss_scale", ost_value_float(arena, loss_scale)), error);
    }
    ost_value *own = ost_map_branch(arena, ost_map_branch(arena, trainer, "framework"), "megatron");
    for (size_t i = 0; i < common->count; i++) {
        const bool is_taken = ost_is_among(ost_value_as_string(common->keys[i]), OST_WORDS("optimizer", "iteration"));
        OST_NEED(is_taken || ost_map_put(arena, own, common->keys[i], common->items[i]), error);
    }
    for (size_t i = 0; i < reader->framework->count; i++) {
        OST_NEED(ost_map_put(arena, own, reader->framework->keys[i], reader->framework->items[i]), error);
    }
    return OPTSTATE_OK;
}

static int ranks_of(const ost_mgr_reader *reader, const char *name) {
    const int64_t ranks = ost_value_int_or(ost_mgr_arg(reader, name), -1);
    return ranks >= 1 && ranks <= INT_MAX ? (int)ranks : -1;
}

static optstate_status read_step(ost_mgr_reader *reader, const ost_input *step, optstate_error *error) {
    ost_dcp_index *index = &reader->index;
    ost_value **const maps[] = {&index->keys, &index->files, &index->paths};
    for (size_t i = 0; i < OST_COUNT_OF(maps); i++) {
        OST_NEED(*maps[i] = ost_value_new(&index->scratch, OPTSTATE_MAP), error);
    }
    OST_NEED((reader->weights = ost_state_model(reader->state)) &&
                 (reader->states = ost_value_new(reader->arena, OPTSTATE_MAP)) &&
                 (reader->framework = ost_value_new(reader->arena, OPTSTATE_MAP)) &&
                 (reader->groups = ost_value_new(&index->scratch, OPTSTATE_LIST)),
             error);
    ost_value *remainder = NULL;
    OST_TRY(ost_remainder_read(reader->state, step->path, &remainder, error));
    OST_TRY(ost_mgr_read_items(reader, step, error));
    if (!reader->weights->count) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s holds no weights, so it is one part of a checkpoint, as in verl's Megatron layout. Such "
                        "parts are not joined; for the weights, pass the folder that has them",
                        step->path);
    }
    OST_TRY(read_optimizer(reader, error));
    OST_TRY(read_trainer(reader, error));
    reader->state->layout = (optstate_layout){.ranks = ranks_of(reader, "world_size"),
                                              .dp = ranks_of(reader, "data_parallel_size"),
                                              .tp = ranks_of(reader, "tensor_model_parallel_size"),
                                              .pp = ranks_of(reader, "pipeline_model_parallel_size"),
                                              .ep = ranks_of(reader, "expert_model_parallel_size"),
                                              .zero_stage = -1};
    return ost_remainder_put_back(reader->state, remainder, error);
}

optstate_status ost_megatron_read(ost_state *state, const ost_input *input, optstate_error *error) {
    ost_input step;
    OST_TRY(ost_mgr_find_step(&state->arena, input, &step, error));
    ost_mgr_reader reader = {state, &state->arena, {.state = state, .folder = step.path}};
    const optstate_status status = read_step(&reader, &step, error);
    ost_gatherer_release(&reader.gatherer);
    ost_arena_release(&reader.index.scratch);
    return status;
}

#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "codecs/torch_file.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/hf/hf.h"
#include "formats/open_copy.h"
#include "formats/trainer/trainer.h"
#include "io/folder.h"
#include "training/build.h"

/* What accelerate writes for FSDP: whole state dicts, or one distributed checkpoint each for model and optimizer. */
#define FSDP_WEIGHTS "pytorch_model_fsdp.bin"
#define FSDP_OPTIMIZER "optimizer.bin"
#define FSDP_SHARDED_WEIGHTS "pytorch_model_fsdp_0"
#define FSDP_SHARDED_OPTIMIZER "optimizer_0"

bool ost_trainer_is_rng_file(const char *name, int *rank) {
    *rank = 0;
    return strcmp(name, "rng_state.pth") == 0 || ost_match_numbers("rng_state_#.pth", name, rank);
}

static const char *weights_file(const ost_value *entries) {
    return ost_map_get(entries, FSDP_WEIGHTS) ? FSDP_WEIGHTS : ost_hf_weights_file(entries);
}

optstate_status ost_trainer_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    const ost_value *entries = input->entries;
    *bid = OST_BID_NO;
    if (ost_hf_has_neuron_shards(entries)) {
        return OPTSTATE_OK;
    }
    const bool has_optimizer = ost_map_get(entries, "optimizer.pt") || ost_map_get(entries, FSDP_OPTIMIZER);
    if (!ost_map_get(entries, OST_TRAINER_STATE_FILE) && !(has_optimizer && weights_file(entries))) {
        return OPTSTATE_OK;
    }
    ost_bid inner;
    OST_TRY(ost_deepspeed_probe(scratch, input, &inner, error));
    if (inner != OST_BID_NO || has_optimizer || weights_file(entries) || ost_map_get(entries, FSDP_SHARDED_WEIGHTS)) {
        *bid = OST_BID_WRAPPER;
    }
    return OPTSTATE_OK;
}

/* `root` is NULL if the folder has no such file. */
static OST_FALLIBLE load_part(ost_state *state, const ost_input *input, const char *name, ost_value **root,
                              optstate_error *error) {
    *root = NULL;
    if (!ost_map_get(input->entries, name)) {
        return OPTSTATE_OK;
    }
    const char *path = ost_path_join(&state->arena, input->path, name);
    OST_NEED(path, error);
    ost_torch_file file;
    OST_TRY(ost_torch_load(state, path, &file, error));
    *root = file.root;
    return OPTSTATE_OK;
}

static OST_FALLIBLE read_optimizer(ost_state *state, const ost_input *input, optstate_error *error) {
    const char *name = ost_map_get(input->entries, FSDP_OPTIMIZER) ? FSDP_OPTIMIZER : "optimizer.pt";
    ost_value *optimizer;
    OST_TRY(load_part(state, input, name, &optimizer, error));
    if (!optimizer && ost_map_get(input->entries, FSDP_SHARDED_OPTIMIZER)) {
        return ost_state_warn(
            state, error,
            "the optimizer is a distributed checkpoint of its own, and is not read: open %s/" FSDP_SHARDED_OPTIMIZER,
            input->path);
    }
    if (!optimizer) {
        return ost_map_get(input->entries, "scheduler.pt")
                   ? ost_state_warn(state, error,
                                    "%s has a scheduler but no optimizer.pt, so the optimizer's state is absent",
                                    input->path)
                   : OPTSTATE_OK;
    }
    if (!ost_value_is(ost_map_get(optimizer, "state"), OPTSTATE_MAP) ||
        !ost_value_is_sequence(ost_map_get(optimizer, "param_groups"))) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s/%s is not an optimizer's state dict: it lacks `state` or `param_groups`", input->path,
                        name);
    }
    OST_NEED(ost_map_set(&state->arena, state->root, "optimizer", optimizer), error);
    return OPTSTATE_OK;
}

static OST_FALLIBLE read_without_deepspeed(ost_state *state, const ost_input *input, optstate_error *error) {
    const char *file = weights_file(input->entries);
    if (!file && ost_map_get(input->entries, FSDP_SHARDED_WEIGHTS)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s has its model and its optimizer in two distributed checkpoints. Open each by "
                        "itself: " FSDP_SHARDED_WEIGHTS " and " FSDP_SHARDED_OPTIMIZER,
                        input->path);
    }
    if (!file) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s is a Trainer checkpoint without its weights, model.safetensors or an index of shards. "
                        "optimizer.pt can be opened by itself",
                        input->path);
    }
    OST_TRY(ost_hf_read_weights(state, input->path, file, error));
    OST_TRY(ost_hf_check_other_forms(state, input, file, error));
    return read_optimizer(state, input, error);
}

/* The Trainer exports the weights beside DeepSpeed's files, maybe under other names, and never writes an optimizer. */
static OST_FALLIBLE read_with_deepspeed(ost_state *state, const ost_input *input, optstate_error *error) {
    OST_TRY(ost_deepspeed_read(state, input, error));
    const char *other = ost_map_get(input->entries, "optimizer.pt")   ? "optimizer.pt"
                        : ost_map_get(input->entries, FSDP_OPTIMIZER) ? FSDP_OPTIMIZER
                                                                      : NULL;
    ost_likeness likeness = {0};
    if (!other && ost_hf_weights_file(input->entries)) {
        OST_TRY(ost_copy_compare(state, &ost_format_hf, input, &likeness, error));
        other = likeness.different ? ost_hf_weights_file(input->entries) : NULL;
    }
    if (other) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s holds two saves, DeepSpeed's files and %s, and nothing tells which is the newer; move one "
                        "away, or pass the folder of DeepSpeed's tag",
                        input->path, other);
    }
    return OPTSTATE_OK;
}

/* DeepSpeed's own copy of a value comes first. */
static bool supply(ost_arena *arena, ost_value *map, const char *key, ost_value *value) {
    return !value || ost_map_get(map, key) || ost_map_set(arena, map, key, value);
}

static OST_FALLIBLE read_progress(ost_state *state, const ost_input *input, ost_value *framework,
                                  optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_value *trainer = ost_state_trainer(state), *progress, *scheduler, *scaler;
    OST_TRY(ost_hf_read_config(arena, input->path, OST_TRAINER_STATE_FILE, &progress, error));
    if (!progress) {
        OST_TRY(ost_state_warn(state, error,
                               "%s lacks " OST_TRAINER_STATE_FILE
                               ", which the Trainer writes last: the save may not have finished",
                               input->path));
    }
    OST_TRY(load_part(state, input, "scheduler.pt", &scheduler, error));
    OST_TRY(load_part(state, input, "scaler.pt", &scaler, error));
    OST_NEED(trainer && supply(arena, trainer, "global_steps", ost_map_get(progress, "global_step")) &&
                 supply(arena, trainer, "lr_scheduler", scheduler) &&
                 supply(arena, trainer, "loss_scale", ost_map_get(scaler, "scale")) &&
                 supply(arena, framework, "trainer_state", progress) && supply(arena, framework, "scaler", scaler),
             error);
    return OPTSTATE_OK;
}

static OST_FALLIBLE read_rng_states(ost_state *state, const ost_input *input, ost_value *framework,
                                    optstate_error *error) {
    ost_arena *arena = &state->arena;
    const ost_value *entries = input->entries;
    const char **paths = OST_NEW(arena, const char *, entries->count);
    int *ranks = OST_NEW(arena, int, entries->count);
    OST_NEED(paths && ranks, error);
    size_t count = 0;
    for (size_t i = 0; i < entries->count; i++) {
        if (ost_trainer_is_rng_file(entries->keys[i]->text, &ranks[count])) {
            paths[count] = ost_path_join(arena, input->path, entries->keys[i]->text);
            OST_NEED(paths[count++], error);
        }
    }
    if (count == 0) {
        return OPTSTATE_OK;
    }
    ost_torch_file *files = OST_NEW(arena, ost_torch_file, count);
    ost_value *states = ost_map_branch(arena, framework, "rng_state");
    OST_NEED(files && states, error);
    OST_TRY(ost_torch_load_many(state, arena, paths, count, files, error));
    states->per_rank = true;
    for (size_t i = 0; i < count; i++) {
        OST_NEED(ost_map_put(arena, states, ost_value_int(arena, ranks[i]), files[i].root), error);
    }
    /* Without DeepSpeed, nothing else tells the size of the run. */
    if (state->layout.ranks < 0 && state->layout.dp < 0) {
        state->layout.ranks = state->layout.dp = (int)states->count;
    }
    return OPTSTATE_OK;
}

optstate_status ost_trainer_read(ost_state *state, const ost_input *input, optstate_error *error) {
    ost_bid inner;
    OST_TRY(ost_deepspeed_probe(&state->arena, input, &inner, error));
    OST_TRY(inner != OST_BID_NO ? read_with_deepspeed(state, input, error)
                                : read_without_deepspeed(state, input, error));
    ost_value *framework = ost_map_branch(&state->arena, ost_state_trainer(state), "framework");
    OST_NEED(framework, error);
    OST_TRY(read_progress(state, input, framework, error));
    return read_rng_states(state, input, framework, error);
}

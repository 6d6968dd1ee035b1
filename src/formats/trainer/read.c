#include <string.h>

#include "base/text.h"
#include "codecs/torch_file.h"
#include "formats/accelerate/accelerate.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/hf/hf.h"
#include "formats/trainer/trainer.h"
#include "io/folder.h"
#include "training/build.h"

bool ost_trainer_is_rng_file(const char *name, int *rank) {
    *rank = 0;
    return strcmp(name, "rng_state.pth") == 0 || ost_match_numbers("rng_state_#.pth", name, rank);
}

static bool has_fsdp_weights(const ost_value *entries) {
    return ost_map_get(entries, OST_ACCELERATE_FSDP_WEIGHTS) || ost_map_get(entries, OST_ACCELERATE_SHARDED_WEIGHTS);
}

/* An adapter that is not called "default" is in a subfolder. A config that cannot be parsed is left to other bids. */
static OST_FALLIBLE has_named_adapter(ost_arena *scratch, const ost_input *input, bool *has, optstate_error *error) {
    ost_hf_adapters adapters;
    const optstate_status status = ost_hf_list_adapters(scratch, input->path, input->entries, &adapters, error);
    *has = status == OPTSTATE_OK && adapters.count && adapters.items[0].file;
    return status == OPTSTATE_CORRUPT ? OPTSTATE_OK : status;
}

/* save_model() leaves the same files as a save that stops after the model, but not under a step's name. */
static OST_FALLIBLE is_begun_save(ost_arena *scratch, const ost_input *input, bool *is_begun, optstate_error *error) {
    *is_begun = false;
    if (ost_map_get(input->entries, "training_args.bin")) {
        const char *path = NULL;
        int step = 0;
        OST_TRY(ost_path_resolve(scratch, input->path, &path, error));
        OST_NEED(path = ost_path_name(scratch, path), error);
        *is_begun = ost_match_numbers("checkpoint-#", path, &step);
    }
    return OPTSTATE_OK;
}

optstate_status ost_trainer_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    const ost_value *entries = input->entries;
    ost_bid inner;
    *bid = OST_BID_NO;
    OST_TRY(ost_accelerate_probe(scratch, input, &inner, error));
    const char *neuron_adapter = NULL;
    OST_TRY(ost_hf_find_neuron_adapter(scratch, input->path, entries, &neuron_adapter, error));
    if (inner != OST_BID_NO || ost_hf_has_neuron_shards(entries) || neuron_adapter) {
        return OPTSTATE_OK;
    }
    const bool has_fsdp = has_fsdp_weights(entries);
    const bool has_weights = has_fsdp || ost_hf_weights_file(entries);
    const bool has_optimizer = ost_map_get(entries, "optimizer.pt") || ost_map_get(entries, OST_ACCELERATE_OPTIMIZER);
    bool is_marked = ost_map_get(entries, OST_TRAINER_STATE_FILE) || has_fsdp || (has_optimizer && has_weights);
    OST_TRY(is_marked ? OPTSTATE_OK : is_begun_save(scratch, input, &is_marked, error));
    if (!is_marked) {
        return OPTSTATE_OK;
    }
    bool is_state = has_weights || has_optimizer;
    OST_TRY(ost_deepspeed_probe(scratch, input, &inner, error));
    is_state |= inner != OST_BID_NO;
    OST_TRY(is_state ? OPTSTATE_OK : has_named_adapter(scratch, input, &is_state, error));
    *bid = is_state ? OST_BID_WRAPPER : OST_BID_NO;
    return OPTSTATE_OK;
}

/* `is_read` stays false unless the weights are PEFT's adapters. */
static OST_FALLIBLE read_adapters(ost_state *state, const ost_input *input, bool *is_read, optstate_error *error) {
    const char *file = ost_hf_weights_file(input->entries);
    *is_read = false;
    if (has_fsdp_weights(input->entries) || (file && !ost_starts_with(file, "adapter_"))) {
        return OPTSTATE_OK;
    }
    ost_hf_adapters adapters;
    OST_TRY(ost_hf_list_adapters(&state->arena, input->path, input->entries, &adapters, error));
    *is_read = adapters.count && !(file && adapters.items[0].subfolder);
    OST_TRY(*is_read ? ost_hf_read_adapters(state, &adapters, error) : OPTSTATE_OK);
    return *is_read && file ? ost_hf_check_other_forms(state, input, file, error) : OPTSTATE_OK;
}

static OST_FALLIBLE read_without_deepspeed(ost_state *state, const ost_input *input, optstate_error *error) {
    const char *file = NULL;
    bool has_adapters = false;
    OST_TRY(ost_accelerate_refuse_rank_files(input, error));
    OST_TRY(read_adapters(state, input, &has_adapters, error));
    OST_TRY(has_adapters ? OPTSTATE_OK : ost_accelerate_read_model(state, input, 0, &file, error));
    if (!file && !has_adapters) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s is a Trainer checkpoint without its weights, model.safetensors or an index of shards. "
                        "optimizer.pt can be opened by itself",
                        input->path);
    }
    state->has_saved_names = !has_fsdp_weights(input->entries);
    OST_TRY(ost_accelerate_read_optimizer(state, input, 0, "optimizer.pt", &file, error));
    return !file && ost_map_get(input->entries, "scheduler.pt")
               ? ost_state_warn(state, error,
                                "%s has a scheduler but no optimizer.pt, so the optimizer's state is absent",
                                input->path)
               : OPTSTATE_OK;
}

/* The Trainer exports the weights beside DeepSpeed's files, maybe under other names, and never writes an optimizer. */
static OST_FALLIBLE read_with_deepspeed(ost_state *state, const ost_input *input, optstate_error *error) {
    OST_TRY(ost_deepspeed_read(state, input, error));
    return ost_accelerate_check_export(state, input, "optimizer.pt", error);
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
    OST_TRY(ost_accelerate_load(state, input, "scheduler.pt", &scheduler, error));
    OST_TRY(ost_accelerate_load(state, input, "scaler.pt", &scaler, error));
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
    /* Without DeepSpeed or FSDP's shards, nothing else tells the size of the run. */
    if (state->layout.ranks < 0 && state->layout.dp < 0) {
        state->layout.ranks = state->layout.dp = (int)states->count;
    }
    return OPTSTATE_OK;
}

/* DeepSpeed's files know their own size. */
static OST_FALLIBLE read_ranks(ost_state *state, const ost_input *input, bool has_deepspeed, optstate_error *error) {
    ost_value *recorded;
    OST_TRY(ost_hf_read_config(&state->arena, input->path, OST_TRAINER_RANKS_FILE, &recorded, error));
    const int64_t ranks = ost_value_int_or(ost_map_get(recorded, "ranks"), 0);
    if (!has_deepspeed && ranks > 0 && ranks <= INT32_MAX) {
        state->layout.ranks = state->layout.dp = (int)ranks;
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
    OST_TRY(read_ranks(state, input, inner != OST_BID_NO, error));
    return read_rng_states(state, input, framework, error);
}

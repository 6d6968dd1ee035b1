/* A Trainer folder for another run under DeepSpeed: new DeepSpeed files, and the rest of the source's folder. */
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "codecs/torch_file.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/hf/hf.h"
#include "formats/trainer/trainer.h"
#include "io/folder.h"
#include "training/training.h"

static bool is_replaced(const char *name, const char *old_tag) {
    static const char *const globs[] = {"latest",       "latest_universal", "global_step*",
                                        "optimizer.pt", "optimizer.bin",    "pytorch_model_fsdp.bin",
                                        "scaler.pt",    "scheduler.pt",     ".*"};
    for (size_t i = 0; i < OST_COUNT_OF(globs); i++) {
        if (ost_glob_match(globs[i], name)) {
            return true;
        }
    }
    return old_tag && strcmp(name, old_tag) == 0;
}

/* An adapter's file does not have the live model's names, and the Trainer lets DeepSpeed skip names that it cannot
 * find. */
static OST_FALLIBLE refuse_adapter_names(const ost_state *state, const ost_value *entries, optstate_error *error) {
    const ost_value *model = ost_map_get(state->root, OST_MODEL);
    for (size_t i = 0; ost_map_get(entries, "adapter_config.json") && i < ost_value_count(model); i++) {
        const char *name = ost_value_as_string(optstate_value_key(model, i));
        if (name && ost_glob_match("*.lora_?.weight", name)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "model/%s is named as in the adapter's file, and DeepSpeed would silently skip it. Give "
                            "--plan a file with {\"rename\": {\"*.lora_A.weight\": \"*.lora_A.default.weight\", "
                            "\"*.lora_B.weight\": \"*.lora_B.default.weight\"}}",
                            name);
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE copy_as(ost_output *output, const char *folder, const char *from, const char *to,
                            optstate_error *error) {
    const char *path = ost_path_join(output->arena, folder, from);
    OST_NEED(path && to, error);
    ost_output_file *file;
    OST_TRY(ost_output_add_file(output, to, &file, error));
    return ost_output_copy(file, path, error);
}

/* Ranks that both runs have keep their RNG state. A copy would give a new rank another's dropout masks. */
static OST_FALLIBLE add_rng_files(ost_state *state, const ost_value *entries, int ranks, ost_output *output,
                                  optstate_error *error) {
    int found = 0, kept = 0;
    for (size_t i = 0; i < entries->count; i++) {
        int rank;
        const char *from = entries->keys[i]->text;
        if (!ost_trainer_is_rng_file(from, &rank) ||
            (strcmp(from, "rng_state.pth") == 0 && ost_map_get(entries, "rng_state_0.pth"))) {
            continue;
        }
        found++;
        if (rank < ranks) {
            const char *to = ranks == 1 ? "rng_state.pth" : ost_arena_printf(output->arena, "rng_state_%d.pth", rank);
            OST_TRY(copy_as(output, state->path, from, to, error));
            kept++;
        }
    }
    if (found > 0 && kept < ranks) {
        OST_TRY(ost_state_warn(state, error,
                               "%d of the %d ranks have no RNG state in the source, and start from the run's seed",
                               ranks - kept, ranks));
    }
    if (found > 0 && found != ranks) {
        OST_TRY(
            ost_state_warn(state, error,
                           "the Trainer finds its place in the data from the step count: going from %d to %d ranks, "
                           "keep ranks x per_device_train_batch_size x gradient_accumulation_steps the same",
                           found, ranks));
    }
    return OPTSTATE_OK;
}

/* ZeRO has one optimizer file for each rank of the run. */
static int count_ranks(const ost_state *state, const optstate_convert_options *options, const ost_output *output) {
    int files = 0;
    for (const ost_output_file *file = output->first; file; file = file->next) {
        files += ost_ends_with(file->name, "_optim_states.pt");
    }
    return files > 0 ? files : options->dp > 0 ? options->dp : OST_MAX(state->layout.dp, 1);
}

static OST_FALLIBLE add_scheduler(const ost_state *state, ost_output *output, optstate_error *error) {
    const ost_value *scheduler = ost_tree_find(state->root, "trainer/lr_scheduler");
    if (!scheduler) {
        return OPTSTATE_OK;
    }
    ost_output_file *file;
    OST_TRY(ost_output_add_file(output, "scheduler.pt", &file, error));
    return ost_torch_write(file, scheduler, error);
}

optstate_status ost_trainer_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                  optstate_error *error) {
    ost_value *entries;
    OST_TRY(ost_folder_list(&state->arena, state->path, &entries, error));
    OST_TRY(refuse_adapter_names(state, entries, error));
    const char *old_tag = ost_value_as_string(ost_tree_find(state->root, "trainer/framework/" OST_DS_TAG));
    OST_TRY(ost_deepspeed_write(state, options, output, error));
    const int ranks = count_ranks(state, options, output);
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->keys[i]->text;
        int rank;
        if (!is_replaced(name, old_tag) && !ost_trainer_is_rng_file(name, &rank)) {
            OST_TRY(ost_hf_copy_entry(output, state->path, name, error));
        }
    }
    if (ost_map_get(entries, "scheduler.pt")) {
        OST_TRY(add_scheduler(state, output, error));
    }
    return add_rng_files(state, entries, ranks, output, error);
}

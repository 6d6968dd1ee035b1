#include "base/text.h"
#include "formats/hf/hf.h"
#include "io/folder.h"

static bool has_entry(const ost_value *entries, const char *glob) {
    for (size_t i = 0; i < ost_value_count(entries); i++) {
        if (ost_glob_match(glob, entries->keys[i]->text)) {
            return true;
        }
    }
    return false;
}

static bool has_shards(const ost_value *entries) {
    return has_entry(entries, "*-0*-of-0*.safetensors") || has_entry(entries, "*-0*-of-0*.bin");
}

bool ost_hf_has_neuron_shards(const ost_value *entries) {
    return ost_map_get(entries, "shards") || ost_map_get(entries, "tensor_parallel_shards") ||
           ost_map_get(entries, "adapter_shards");
}

static OST_FALLIBLE probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    (void)scratch, (void)error;
    const ost_value *entries = input->entries;
    if (!entries) {
        *bid = ost_ends_with(input->path, ".index.json") ? OST_BID_YES : OST_BID_NO;
    } else if (ost_hf_weights_file(entries)) {
        /* Weights are often exported into the folder of the DeepSpeed or Neuron checkpoint that they came from. */
        const bool is_export = ost_map_get(entries, "latest") || ost_hf_has_neuron_shards(entries);
        *bid = is_export ? OST_BID_TRACES : OST_BID_YES;
    } else {
        *bid = has_shards(entries) ? OST_BID_TRACES : OST_BID_NO;
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE read_folder(ost_state *state, const ost_input *input, optstate_error *error) {
    state->has_saved_names = true;
    if (!input->entries) {
        const char *folder = ost_path_parent(&state->arena, input->path);
        const char *index = ost_path_name(&state->arena, input->path);
        OST_NEED(folder && index, error);
        return ost_hf_read_weights(state, folder, index, error);
    }
    const char *file = ost_hf_weights_file(input->entries);
    if (!file) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s has shards of a Hugging Face model but not their index, model.safetensors.index.json or "
                        "pytorch_model.bin.index.json. It is written last, so the save or the copy did not finish",
                        input->path);
    }
    OST_TRY(ost_hf_read_weights(state, input->path, file, error));
    return ost_hf_check_other_forms(state, input, file, error);
}

static const char *adapter_beside_model(const ost_value *entries) {
    const char *file = ost_hf_weights_file(entries);
    const char *adapter = ost_map_get(entries, "adapter_model.bin") ? "adapter_model.bin" : "adapter_model.safetensors";
    return file && !ost_starts_with(file, "adapter_") && ost_map_get(entries, adapter) ? adapter : NULL;
}

/* One file, or shards and their index. */
#define FORMS(stem, ending) stem ending, stem "-#-of-#" ending, stem ending ".index.json"

const ost_format ost_format_hf = {
    .name = "hf",
    .holds = OST_HOLDS_MODEL,
    .has_hf_names = true,
    .options = OST_TAKES_SHARDS | OST_TAKES_ASSETS,
    .casts_itself = true,
    .keeps_metadata = true,
    .files = OST_WORDS(FORMS("model", ".safetensors"), FORMS("pytorch_model", ".bin"),
                       FORMS("diffusion_pytorch_model", ".safetensors"), FORMS("diffusion_pytorch_model", ".bin"),
                       "adapter_model.safetensors", "adapter_model.bin"),
    .second_save = adapter_beside_model,
    .lone_hint = "the file or the index of its weights",
    .part_names = OST_WORDS("*-0*-of-0*"),
    .probe = probe,
    .read = read_folder,
    .write = ost_hf_write,
};

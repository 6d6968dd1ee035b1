/* Merges a LoRA adapter into its base model as PEFT's merge_and_unload does, rounding where that does. */
#include "base/checked.h"
#include "formats/hf/lora.h"
#include "formats/hf/merge_base.h"
#include "formats/hf/peft_methods.h"
#include "formats/merge_lora.h"
#include "formats/model_config.h"
#include "io/folder.h"
#include "io/open_log.h"
#include "kernels/cast_floats.h"
#include "state/computed.h"
#include "state/view.h"
#include "training/edit/edits.h"
#include "training/layout/sizes.h"
#include "training/record.h"

/* What a thread takes to write, beside the adapter's matrices. */
#define WRITER_BYTES (10 * OST_MIB)

enum {
    LINEAR_A,
    LINEAR_B,
    BIAS,
    EMBEDDING_A,
    EMBEDDING_B,
    PART_COUNT
};

static const char *const endings[PART_COUNT] = {".lora_A.weight", ".lora_B.weight", ".lora_B.bias", ".lora_embedding_A",
                                                ".lora_embedding_B"};
/* Their layers are transformers' Conv1D, which holds its weight transposed. */
static const char *const *const transposed_types = OST_WORDS("gpt2", "openai-gpt", "imagegpt");
static const char *const *const mixed_types =
    OST_WORDS("clvp", "decision_transformer", "vision-encoder-decoder", "encoder-decoder", "speech-encoder-decoder");
static const char *const *const heads = OST_WORDS("lm_head", "score", "classifier", "qa_outputs", ".summary");

typedef struct layer {
    const char *module;
    const char *weight; /* its name */
    ost_tensor *parts[PART_COUNT];
} layer;

typedef struct merging {
    ost_state *state;
    ost_arena *arena;
    optstate_dtype dtype; /* of the result, if it is not the base's */
    ost_lora lora;
    layer *layers;
    size_t count;
    ost_value *names;  /* of the base's weights that change: to a layer's position, or None */
    ost_value *copies; /* from such a name to the tensor that the adapter has in its place */
    ost_merge_base base;
    bool has_plain, has_transposed; /* among the layers that are no head, as far as their shapes show */
    uint64_t thread_bytes;
} merging;

static optstate_status add_part(merging *job, const char *key, int part, ost_tensor *tensor, optstate_error *error) {
    const char *module = ost_arena_copy(job->arena, key, strlen(key) - strlen(endings[part]));
    const char *weight = module ? ost_arena_printf(job->arena, "%s.weight", module) : NULL;
    OST_NEED(weight, error);
    const int64_t position = ost_value_int_or(ost_map_get(job->names, weight), (int64_t)job->count);
    if (position == (int64_t)job->count) {
        job->layers[job->count++] = (layer){module, weight};
        OST_NEED(ost_map_set(job->arena, job->names, weight, ost_value_int(job->arena, position)), error);
    }
    job->layers[position].parts[part] = tensor;
    return OPTSTATE_OK;
}

static optstate_status add_copy(merging *job, const char *key, ost_value *tensor, optstate_error *error) {
    if (strstr(key, "lora_") || strstr(key, "token_adapter")) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "the adapter's %s is no part of plain LoRA; " OST_MERGE_WAY_OUT,
                        key);
    }
    /* The frozen original of a module that is saved beside it. */
    if (ost_key_find_part(key, "original_module")) {
        return OPTSTATE_OK;
    }
    const char *wrapper = ost_key_find_part(key, "base_layer");
    wrapper = wrapper ? wrapper : ost_key_find_part(key, "modules_to_save");
    const char *rest = wrapper ? strchr(wrapper, '.') : NULL;
    const char *name = rest ? ost_arena_printf(job->arena, "%.*s%s", (int)(wrapper - key), key, rest + 1) : key;
    OST_NEED(name && ost_map_set(job->arena, job->copies, name, tensor), error);
    OST_NEED(ost_map_get(job->names, name) ||
                 ost_map_set(job->arena, job->names, name, ost_value_new(job->arena, OPTSTATE_NONE)),
             error);
    return OPTSTATE_OK;
}

static optstate_status sort_weights(merging *job, const ost_value *weights, optstate_error *error) {
    OST_NEED((job->layers = OST_NEW(job->arena, layer, weights->count)) &&
                 (job->names = ost_value_new(job->arena, OPTSTATE_MAP)) &&
                 (job->copies = ost_value_new(job->arena, OPTSTATE_MAP)),
             error);
    for (size_t i = 0; i < weights->count; i++) {
        const char *key = weights->keys[i]->text;
        key += ost_starts_with(key, OST_PEFT_MODEL) ? strlen(OST_PEFT_MODEL) : 0;
        int part = 0;
        while (part < PART_COUNT && !ost_ends_with(key, endings[part])) {
            part++;
        }
        OST_TRY(part < PART_COUNT ? add_part(job, key, part, weights->items[i]->tensor, error)
                                  : add_copy(job, key, weights->items[i], error));
    }
    return OPTSTATE_OK;
}

/* PEFT loads a copy into the base model, and so in its dtype. */
static optstate_status take_copies(merging *job, optstate_error *error) {
    optstate_dtype usual = OPTSTATE_DTYPE_NONE;
    for (size_t i = job->base.count; i-- > 0;) {
        const optstate_dtype dtype = job->base.weights[i].first->tensor->dtype;
        usual = ost_dtype_has_vectors(dtype) ? dtype : usual;
    }
    for (size_t i = 0; i < job->copies->count; i++) {
        const char *name = job->copies->keys[i]->text;
        const ost_base_weight *weight = ost_merge_base_find(&job->base, name);
        const bool unties = ost_lora_unties(&job->lora, name);
        ost_tensor *tensor = job->copies->items[i]->tensor;
        if (!weight && !unties) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the adapter has %s, and %s has no such weight; pass the model that it was trained on",
                            name, job->base.state->path);
        }
        const optstate_dtype dtype = job->dtype ? job->dtype : weight ? weight->first->tensor->dtype : usual;
        OST_TRY(optstate_dtype_is_float(tensor->dtype) && optstate_dtype_is_float(dtype)
                    ? ost_view_cast(job->arena, tensor, dtype, &tensor, error)
                    : OPTSTATE_OK);
        OST_TRY(ost_merge_base_replace(&job->base, name, tensor, unties, error));
        OST_TRY(weight ? OPTSTATE_OK
                       : ost_state_warn(job->state, error,
                                        "%s is the adapter's alone, so the base model's config does not describe it; "
                                        "--assets DIR supplies another",
                                        name));
    }
    return OPTSTATE_OK;
}

static bool is_embedding(const layer *each) {
    return each->parts[EMBEDDING_A] || each->parts[EMBEDDING_B];
}

/* The layer's B @ A has `rows` and `columns`. */
typedef struct factors {
    ost_tensor *a, *b;
    int64_t rows, columns;
    ost_base_weight *weight;
    bool fits_plain, fits_transposed;
} factors;

static optstate_status find_factors(const merging *job, const layer *each, factors *found, optstate_error *error) {
    ost_tensor *a = each->parts[is_embedding(each) ? EMBEDDING_A : LINEAR_A];
    ost_tensor *b = each->parts[is_embedding(each) ? EMBEDDING_B : LINEAR_B];
    if (!a || !b || a->ndim < 2 || b->ndim != a->ndim || !a->elems || !b->elems || b->shape[1] != a->shape[0] ||
        b->elems != b->shape[0] * b->shape[1] || !optstate_dtype_is_float(a->dtype) ||
        !optstate_dtype_is_float(b->dtype)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "the adapter has no A and B of one rank for %s. It was saved in part, or --include or "
                        "--exclude has left one out",
                        each->module);
    }
    *found = (factors){a, b, b->shape[0], a->elems / a->shape[0], ost_merge_base_find(&job->base, each->weight)};
    if (!found->weight) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the adapter changes %s, and %s has no such weight; pass the model that it was trained on, "
                        "or " OST_MERGE_WAY_OUT,
                        each->weight, job->base.state->path);
    }
    const ost_tensor *base = found->weight->first->tensor;
    if (!ost_dtype_has_vectors(base->dtype)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s: %s is %s. Pass the base model in fp32, bf16 or fp16, not a quantized one",
                        job->base.state->path, each->weight, optstate_dtype_torch_name(base->dtype));
    }
    found->fits_plain = !is_embedding(each) && base->ndim == a->ndim && base->shape[0] == found->rows &&
                        memcmp(base->shape + 1, a->shape + 1, (size_t)(a->ndim - 1) * sizeof *a->shape) == 0;
    found->fits_transposed = a->ndim == 2 && ost_tensor_has_shape(base, 2, (int64_t[]){found->columns, found->rows});
    if (!found->fits_plain && !found->fits_transposed) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the adapter's B and A for %s have the shapes %s and %s, and its weight in %s has %s; pass "
                        "the model that it was trained on",
                        each->module, ost_shape_format(b->ndim, b->shape).text,
                        ost_shape_format(a->ndim, a->shape).text, job->base.state->path,
                        ost_shape_format(base->ndim, base->shape).text);
    }
    return OPTSTATE_OK;
}

/* PEFT goes by each layer's class, and leaves in fan_in_fan_out only what the last one was. */
static optstate_status is_square_transposed(const merging *job, const layer *each, bool *is_transposed,
                                            optstate_error *error) {
    const char *type = ost_value_as_string(ost_map_get(job->base.config, "model_type"));
    const bool is_known = type && !ost_map_get(job->base.config, "auto_map") && !ost_is_among(type, mixed_types);
    const bool is_told = ost_value_int_or(ost_map_get(job->lora.config, "fan_in_fan_out"), false);
    *is_transposed =
        is_known ? ost_is_among(type, transposed_types) && !ost_ends_with_any(each->module, heads) : is_told;
    if (*is_transposed ? job->has_plain : job->has_transposed && !ost_ends_with_any(each->module, heads)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s is square, and the model has both plain and transposed layers, so nothing shows which it "
                        "is; " OST_MERGE_WAY_OUT,
                        each->weight);
    }
    return OPTSTATE_OK;
}

static optstate_status add_product(merging *job, ost_base_weight *weight, ost_low_rank terms, bool rounds_product,
                                   optstate_error *error) {
    terms.base = weight->first->tensor;
    const optstate_dtype dtype = job->dtype ? job->dtype : terms.base->dtype;
    terms.rounds_to = rounds_product && dtype == terms.base->dtype ? dtype : OPTSTATE_F32;
    job->thread_bytes = OST_MAX(job->thread_bytes, ost_low_rank_bytes(&terms));
    return ost_computed_low_rank(job->arena, &terms, dtype, &weight->first->tensor, error);
}

static optstate_status merge_bias(merging *job, const layer *each, float scale, optstate_error *error) {
    const char *name = ost_arena_printf(job->arena, "%s.bias", each->module);
    OST_NEED(name, error);
    ost_base_weight *bias = ost_merge_base_find(&job->base, name);
    const ost_tensor *own = each->parts[BIAS], *base = bias ? bias->first->tensor : NULL;
    if (!base || !own->elems || !ost_tensor_has_shape(base, own->ndim, own->shape) ||
        !ost_dtype_has_vectors(base->dtype)) {
        return OST_FAIL(
            error, OPTSTATE_UNSUPPORTED,
            "the adapter has a lora_bias for %s, and the base model no bias to add it to; keep the two apart",
            each->module);
    }
    ost_tensor *one = NULL, *row = NULL;
    OST_TRY(ost_tensor_literal(job->arena, OPTSTATE_F32, 2, (int64_t[]){1, 1}, &(float){1}, &one, error));
    OST_TRY(ost_view_reshape(job->arena, own, 0, 2, (int64_t[]){1, own->elems}, &row, error));
    return add_product(job, bias, (ost_low_rank){NULL, one, row, scale}, false, error);
}

static optstate_status merge_layer(merging *job, const layer *each, optstate_error *error) {
    factors found;
    float scale = 0;
    OST_TRY(find_factors(job, each, &found, error));
    OST_TRY(ost_lora_scale(&job->lora, each->module, found.a->shape[0], &scale, error));
    bool is_transposed = found.fits_transposed;
    OST_TRY(found.fits_plain && is_transposed ? is_square_transposed(job, each, &is_transposed, error) : OPTSTATE_OK);
    ost_tensor *left = found.b, *right = found.a;
    if (is_transposed) {
        OST_TRY(ost_view_transpose(job->arena, found.a, 0, 1, &left, error));
        OST_TRY(ost_view_transpose(job->arena, found.b, 0, 1, &right, error));
    }
    OST_TRY(add_product(job, found.weight, (ost_low_rank){NULL, left, right, scale}, is_embedding(each), error));
    if (found.weight->first->followers) {
        OST_TRY(ost_state_warn(job->state, error,
                               "%s is tied to another weight, so the merge changes both, as PEFT's does. The result "
                               "computes what the adapter did only if the base model is untied first",
                               each->weight));
    }
    return each->parts[BIAS] ? merge_bias(job, each, scale, error) : OPTSTATE_OK;
}

/* A tied weight takes the embedding's product before the head's, as the modules follow each other. */
static optstate_status merge_layers(merging *job, optstate_error *error) {
    for (const layer *each = job->layers; each < job->layers + job->count; each++) {
        factors found;
        OST_TRY(find_factors(job, each, &found, error));
        if (!is_embedding(each) && found.a->ndim == 2 && !ost_ends_with_any(each->module, heads)) {
            job->has_plain |= !found.fits_transposed;
            job->has_transposed |= !found.fits_plain;
        }
    }
    for (int embeddings = 1; embeddings >= 0; embeddings--) {
        for (const layer *each = job->layers; each < job->layers + job->count; each++) {
            OST_TRY(is_embedding(each) == embeddings ? merge_layer(job, each, error) : OPTSTATE_OK);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status read_adapter(merging *job, const optstate_convert_options *options, ost_hf_model_folder *folder,
                                    optstate_error *error) {
    ost_state *state = job->state;
    ost_value *files = NULL;
    OST_TRY(ost_edit_for_export(state, error));
    OST_TRY(ost_hf_export_adapters(state, options->assets_folder, folder, &files, error));
    if (!folder->adapters.count) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--merge-lora: %s has no " OST_HF_ADAPTER_CONFIG
                        ". The source is the adapter, and the option names its base model; --assets DIR supplies the "
                        "adapter's config",
                        state->path ? state->path : "the state");
    }
    const ost_hf_adapter *adapter = folder->adapters.items;
    if (folder->adapters.count > 1) {
        OST_TRY(adapter->subfolder
                    ? OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                               "%s has several adapters, and none is the default; pass the folder of one", folder->path)
                    : ost_state_warn(state, error, "of several adapters, only the default one is merged"));
    }
    const char *path = ost_path_join(job->arena, adapter->path, OST_HF_ADAPTER_CONFIG);
    OST_NEED(path, error);
    ost_open_log *outer = ost_open_log_swap((ost_open_log *)state->files_read);
    ost_open_log_note(path);
    ost_open_log_swap(outer);
    OST_TRY(ost_lora_read(job->arena, path, adapter->config, &job->lora, error));
    return sort_weights(job, files->items[0], error);
}

/* The adapter's own tokenizer knows the tokens that its run added. */
static optstate_status become_merged(merging *job, const ost_hf_model_folder *folder, optstate_convert_options *options,
                                     optstate_error *error) {
    ost_state *state = job->state;
    ost_value *model = NULL;
    OST_TRY(ost_merge_base_model(&job->base, &model, error));
    OST_NEED(ost_map_set(job->arena, state->root = ost_value_new(job->arena, OPTSTATE_MAP), OST_MODEL, model), error);
    ost_forget_training(state);
    state->record = NULL;
    state->is_merged = true;
    state->hf_folder = job->base.folder;
    state->hf_tokenizer_folder = ost_hf_has_tokenizer(folder->entries) ? folder->path : NULL;
    state->hf_adapter_config = NULL;
    state->hf_config = job->base.config;
    state->is_config_given |= job->base.is_config_changed;
    state->has_saved_names = job->base.state->has_saved_names;
    options->assets_folder = folder->is_given ? NULL : options->assets_folder;
    options->work.threads = ost_work_threads(&options->work, WRITER_BYTES + job->thread_bytes);
    OST_TRY(state->hf_config ? ost_record_put(state, OST_RECORDED_CONFIG, state->hf_config, error) : OPTSTATE_OK);
    return ost_state_finish(state, error);
}

optstate_status ost_merge_lora(ost_state *state, optstate_convert_options *options, optstate_error *error) {
    merging job = {state, &state->arena, options->dtype};
    ost_hf_model_folder folder;
    OST_TRY(read_adapter(&job, options, &folder, error));
    state->hf_config = state->is_config_given ? state->hf_config : NULL;
    OST_TRY(options->assets_folder ? ost_find_model_config(state, options->assets_folder, error) : OPTSTATE_OK);
    OST_TRY(ost_merge_base_open(job.arena, options->lora_base, state->hf_config, job.names, &job.base, error));
    OST_TRY(take_copies(&job, error));
    OST_TRY(merge_layers(&job, error));
    return become_merged(&job, &folder, options, error);
}

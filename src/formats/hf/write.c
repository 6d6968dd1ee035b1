/* Exports the weights, from the masters where there are any, as safetensors shards with an index. */
#include "formats/hf/write.h"

#include <string.h>

#include "base/name_list.h"
#include "base/text.h"
#include "codecs/safetensors.h"
#include "io/folder.h"
#include "state/metadata.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/wrappers.h"

#define DEFAULT_SHARD_BYTES 5000000000ULL

typedef struct exporter {
    ost_state *state;
    ost_arena *arena;
    const optstate_convert_options *options;
    bool keeps_names;
    ost_hf_model_folder folder;
    ost_training *training;
    const ost_model *model;
    ost_value *metadata;         /* of each shard */
    ost_value *weights;          /* under their plain names */
    ost_value **origins;         /* the key of each in the model */
    ost_value *trained;          /* for an adapter, the names of those that training changes */
    optstate_dtype config_dtype; /* OPTSTATE_DTYPE_NONE while the weights have the dtypes of the source's model */
} exporter;

static OST_FALLIBLE find_model(exporter *job, optstate_error *error) {
    OST_TRY(ost_training_of(job->state, &job->training, error));
    job->model = ost_model_named(job->training, OST_MODEL);
    return job->model ? OPTSTATE_OK
                      : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                                 "the source has no weights to export: no branch of it is a state dict. `optstate "
                                 "inspect` shows its names, and --model KEY takes a branch as the model");
}

static OST_FALLIBLE export_tensor(exporter *job, ost_tensor *tensor, ost_value **exported, optstate_error *error) {
    const ost_parameter *parameter = ost_parameter_of(job->training, tensor);
    OST_TRY(parameter ? ost_parameter_check_master(parameter, error) : OPTSTATE_OK);
    ost_tensor *master = parameter ? parameter->master : NULL;
    const bool is_widened = master || (job->options->weights_from_master && tensor->dtype == OPTSTATE_F32);
    tensor = master ? master : tensor;
    job->config_dtype = job->config_dtype || !is_widened ? job->config_dtype : tensor->dtype;
    *exported = ost_value_tensor(job->arena, tensor);
    OST_NEED(*exported, error);
    return OPTSTATE_OK;
}

static bool is_trained(const exporter *job, ost_tensor *tensor) {
    const ost_value *role = ost_attribute(tensor, OST_ATTR_ROLE);
    const ost_parameter *parameter = ost_parameter_of(job->training, tensor);
    return parameter ? ost_value_count(parameter->states) > 0 : ost_value_is_string(role, "parameter");
}

/* NULL for an entry that is not exported. */
static OST_FALLIBLE name_entry(const exporter *job, size_t index, size_t wrapper_depth, ost_value **name,
                               optstate_error *error) {
    ost_value *key = job->model->branch->keys[index];
    const ost_tensor *tensor = job->model->branch->items[index]->tensor;
    if (!ost_safetensors_has_dtype(tensor->dtype)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "model/%s is %s, which safetensors cannot hold. Leave it out with --exclude", key->text,
                        optstate_dtype_torch_name(tensor->dtype));
    }
    OST_NEED(*name = ost_plain_name(job->arena, key, wrapper_depth), error);
    if (wrapper_depth && ost_is_wrapper_entry(key)) {
        *name = NULL;
    } else if (ost_map_find(job->weights, *name)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "model/%s would be exported as %s, and so would another weight. Leave one out with --exclude",
                        key->text, (*name)->text);
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE collect_weights(exporter *job, optstate_error *error) {
    const ost_value *model = job->model->branch;
    const size_t wrapper_depth = ost_model_wrapper_depth(job->model);
    ost_name_list values = {0}, objects = {0};
    OST_NEED(ost_value_reserve(job->arena, job->weights, model->count) &&
                 (job->origins = OST_NEW(job->arena, ost_value *, model->count + 1)),
             error);
    for (size_t i = 0; i < model->count; i++) {
        ost_value *name = NULL, *exported = NULL;
        if (!ost_value_is(model->keys[i], OPTSTATE_STRING)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the model is no state dict: not all of its keys are strings");
        }
        if (model->items[i]->kind != OPTSTATE_TENSOR) {
            ost_name_list_add(ost_holds_tensor(model->items[i]) ? &objects : &values, model->keys[i]->text);
            continue;
        }
        OST_TRY(name_entry(job, i, wrapper_depth, &name, error));
        OST_TRY(name ? export_tensor(job, model->items[i]->tensor, &exported, error) : OPTSTATE_OK);
        job->origins[job->weights->count] = model->keys[i];
        OST_NEED(!name || ost_map_put(job->arena, job->weights, name, exported), error);
        if (name && job->folder.adapters.count && is_trained(job, model->items[i]->tensor)) {
            OST_NEED(ost_map_put(job->arena, job->trained, name, exported), error);
        }
    }
    if (objects.count) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "a model folder holds only dense tensors, and these entries of the model are something else, "
                        "such as a sparse or quantized tensor or a table: %s. Leave them out with --exclude",
                        ost_name_list_text(&objects));
    }
    if (job->weights->count == 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the model has no tensors to export. `optstate inspect` shows its names");
    }
    return values.count == 0 ? OPTSTATE_OK
                             : ost_state_warn(job->state, error, "left out of model/, as they are not tensors: %s",
                                              ost_name_list_text(&values));
}

static bool has_unowned_masters(const ost_optimizer *optimizer) {
    bool found = false;
    for (size_t i = 0; !optimizer->is_owned && i < optimizer->count; i++) {
        found |= optimizer->parameters[i].master && !optimizer->parameters[i].model;
    }
    return found;
}

static OST_FALLIBLE name_the_rest(exporter *job, optstate_error *error) {
    const ost_training *training = job->training;
    for (size_t i = 0; i < training->optimizer_count; i++) {
        if (has_unowned_masters(&training->optimizers[i])) {
            OST_TRY(ost_state_warn(job->state, error,
                                   "the optimizer's masters have no names, so the model's own weights are exported; "
                                   "--names FILE supplies the names"));
        }
    }
    if (!job->options->weights_from_master && ost_count_dropped_masters(job->state)) {
        OST_TRY(ost_state_warn(job->state, error,
                               "--include or --exclude left out the fp32 masters, so the model's own, rounded weights "
                               "are exported; add --weights master to take the masters"));
    }
    ost_name_list others = {0};
    for (const ost_model *model = training->models; model < training->models + training->model_count; model++) {
        if (model != job->model) {
            ost_name_list_add(&others, ost_branch_spelling(model->name));
        }
    }
    return others.count == 0
               ? OPTSTATE_OK
               : ost_state_warn(
                     job->state, error,
                     "a model folder holds one model, so these are left out: %s; --model KEY exports one of them",
                     ost_name_list_text(&others));
}

static OST_FALLIBLE cast_weights(const exporter *job, ost_value *weights, optstate_error *error) {
    for (size_t i = 0; job->options->dtype && i < weights->count; i++) {
        ost_tensor *tensor = weights->items[i]->tensor;
        if (optstate_dtype_is_float(tensor->dtype)) {
            OST_TRY(ost_view_cast(job->arena, tensor, job->options->dtype, &tensor, error));
            OST_NEED(weights->items[i] = ost_value_tensor(job->arena, tensor), error);
        }
    }
    return OPTSTATE_OK;
}

/* Shards fill in order. A tensor above the limit gets one of its own. */
static ost_value *cut_into_shards(ost_arena *arena, const ost_value *weights, uint64_t limit) {
    ost_value *shards = ost_value_new(arena, OPTSTATE_LIST), *shard = NULL;
    uint64_t filled = 0;
    for (size_t i = 0; i < weights->count; i++) {
        const uint64_t bytes = ost_tensor_bytes(weights->items[i]->tensor);
        if (!shard || (filled > 0 && filled + bytes > limit)) {
            shard = ost_value_new(arena, OPTSTATE_MAP);
            filled = 0;
            if (!ost_list_append(arena, shards, shard)) {
                return NULL;
            }
        }
        filled += bytes;
        if (!ost_map_put(arena, shard, weights->keys[i], weights->items[i])) {
            return NULL;
        }
    }
    return shards;
}

static OST_FALLIBLE choose_metadata(exporter *job, optstate_error *error) {
    OST_NEED(job->metadata = ost_metadata_for_header(job->state), error);
    const char *format = ost_map_get(job->metadata, "format")->text;
    if (ost_is_among(format, OST_WORDS("pt", "tf", "flax", "mlx"))) {
        return OPTSTATE_OK;
    }
    OST_NEED(ost_map_set(job->arena, job->metadata, "format", ost_value_string(job->arena, "pt")), error);
    return ost_state_warn(job->state, error,
                          "__metadata__[\"format\"] is written as pt, since transformers 4 refuses %s", format);
}

static OST_FALLIBLE add_shard(const exporter *job, ost_output *output, const char *name, const ost_value *weights,
                              optstate_error *error) {
    OST_NEED(name, error);
    ost_output_file *file;
    OST_TRY(ost_output_add_file(output, name, &file, error));
    return ost_safetensors_write(file, weights, &(ost_safetensors_options){.metadata = job->metadata}, error);
}

static OST_FALLIBLE add_shards(const exporter *job, ost_output *output, const char *stem, const ost_value *shards,
                               optstate_error *error) {
    ost_arena *arena = output->arena;
    ost_value *index = ost_value_new(arena, OPTSTATE_MAP);
    ost_value *metadata = ost_map_branch(arena, index, "metadata"),
              *weight_map = ost_map_branch(arena, index, "weight_map");
    uint64_t total_bytes = 0;
    for (size_t s = 0; s < shards->count; s++) {
        const ost_value *shard = shards->items[s];
        const char *name = ost_arena_printf(arena, "%s-%05zu-of-%05u.safetensors", stem, s + 1, shards->count);
        OST_TRY(add_shard(job, output, name, shard, error));
        ost_value *file = ost_value_string(arena, name);
        for (size_t i = 0; i < shard->count; i++) {
            total_bytes += ost_tensor_bytes(shard->items[i]->tensor);
            OST_NEED(ost_map_put(arena, weight_map, shard->keys[i], file), error);
        }
    }
    const char *name = ost_arena_printf(arena, "%s.safetensors.index.json", stem);
    OST_NEED(name && ost_map_set(arena, metadata, "total_size", ost_value_int(arena, (int64_t)total_bytes)), error);
    ost_output_file *file;
    OST_TRY(ost_hf_add_json(output, name, index, &file, error));
    file->is_marker = true;
    return OPTSTATE_OK;
}

static OST_FALLIBLE add_adapters(const exporter *job, ost_output *output, optstate_error *error) {
    ost_value *files;
    OST_TRY(ost_hf_pick_adapters(job->state, &job->folder, job->weights, job->trained, &files, error));
    for (size_t i = 0; i < files->count; i++) {
        const char *subfolder = job->folder.adapters.items[i].subfolder, *name = OST_HF_ADAPTER_FILE;
        if (subfolder) {
            const char *config = ost_path_join(job->arena, subfolder, OST_HF_ADAPTER_CONFIG);
            OST_NEED(config && (name = ost_path_join(job->arena, subfolder, name)), error);
            OST_TRY(ost_hf_copy_entry(output, job->folder.path, config, error));
        }
        OST_TRY(cast_weights(job, files->items[i], error));
        OST_TRY(add_shard(job, output, name, files->items[i], error));
    }
    return job->options->max_shard_bytes == 0
               ? OPTSTATE_OK
               : ost_state_warn(job->state, error, "PEFT loads an adapter from one file, so it is not sharded");
}

static OST_FALLIBLE add_weights(exporter *job, ost_output *output, optstate_error *error) {
    const uint64_t limit = job->options->max_shard_bytes;
    OST_TRY(ost_hf_settle_names(job->state, job->folder.config, job->keeps_names, job->origins, &job->weights, error));
    OST_TRY(cast_weights(job, job->weights, error));
    const char *stem = ost_map_get(job->folder.config, "_diffusers_version") ? "diffusion_pytorch_model" : "model";
    const ost_value *shards = cut_into_shards(job->arena, job->weights, limit > 0 ? limit : DEFAULT_SHARD_BYTES);
    OST_NEED(shards, error);
    return shards->count == 1
               ? add_shard(job, output, ost_arena_printf(job->arena, "%s.safetensors", stem), job->weights, error)
               : add_shards(job, output, stem, shards, error);
}

/* As save_pretrained finds it. */
static optstate_dtype model_dtype(const ost_value *weights) {
    for (size_t i = 0; i < weights->count; i++) {
        const optstate_dtype dtype = weights->items[i]->tensor->dtype;
        if (optstate_dtype_is_float(dtype) && optstate_dtype_bytes(dtype) > 1) {
            return dtype;
        }
    }
    return OPTSTATE_DTYPE_NONE;
}

static OST_FALLIBLE begin(ost_state *state, const optstate_convert_options *options, exporter *job,
                          optstate_error *error) {
    *job = (exporter){.state = state,
                      .arena = &state->arena,
                      .options = options,
                      .weights = ost_value_new(&state->arena, OPTSTATE_MAP),
                      .trained = ost_value_new(&state->arena, OPTSTATE_MAP),
                      .config_dtype = options->dtype};
    OST_NEED(job->weights && job->trained, error);
    OST_TRY(find_model(job, error));
    OST_TRY(ost_hf_find_model_folder(state, options->assets_folder, &job->folder, error));
    OST_TRY(ost_hf_choose_adapter(state, &job->folder, error));
    OST_TRY(ost_hf_choose_config(state, &job->folder, error));
    return collect_weights(job, error);
}

optstate_status ost_hf_export_adapters(ost_state *state, const char *assets, ost_hf_model_folder *folder,
                                       ost_value **files, optstate_error *error) {
    const optstate_convert_options options = {.assets_folder = assets};
    exporter job;
    OST_TRY(begin(state, &options, &job, error));
    *folder = job.folder;
    *files = NULL;
    return folder->adapters.count ? ost_hf_pick_adapters(state, folder, job.weights, job.trained, files, error)
                                  : OPTSTATE_OK;
}

static OST_FALLIBLE export_model(ost_state *state, const optstate_convert_options *options, bool keeps_names,
                                 ost_output *output, optstate_error *error) {
    exporter job;
    OST_TRY(begin(state, options, &job, error));
    job.keeps_names = keeps_names;
    /* Only a config that was saved with these weights tells their dtype. */
    if (!job.config_dtype && (job.folder.is_config_new || state->hf_folder)) {
        job.config_dtype = model_dtype(job.weights);
    }
    OST_TRY(choose_metadata(&job, error));
    OST_TRY(name_the_rest(&job, error));
    OST_TRY(ost_hf_carry_files(state, &job.folder, job.config_dtype, output, error));
    return job.folder.adapters.count ? add_adapters(&job, output, error) : add_weights(&job, output, error);
}

optstate_status ost_hf_write_model(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                   optstate_error *error) {
    return export_model(state, options, true, output, error);
}

optstate_status ost_hf_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                             optstate_error *error) {
    ost_training *training;
    OST_TRY(ost_edit_tables_for_serving(state, error));
    OST_TRY(export_model(state, options, false, output, error));
    OST_TRY(ost_training_of(state, &training, error));
    for (size_t i = 0; i < training->optimizer_count; i++) {
        if (ost_value_count(training->optimizers[i].states)) {
            return ost_state_warn(state, error,
                                  "a model folder holds weights only, so the optimizer and trainer state are left out");
        }
    }
    return OPTSTATE_OK;
}

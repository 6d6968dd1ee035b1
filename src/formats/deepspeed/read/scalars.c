/* Counters, settings and client state. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/words.h"
#include "formats/deepspeed/read/reader.h"
#include "state/sample.h"
#include "training/build.h"
#include "training/layout/sizes.h"
#include "training/omissions.h"
#include "training/record.h"

#define SCALER_MODULE "deepspeed.runtime.fp16.loss_scaler"

/* The engine's keys in a model file, by where they go. Client state is mixed in with them, unmarked. */
static const char *const trainer_keys[] = {"global_steps", "skipped_steps", "global_samples", "lr_scheduler", NULL};
static const char *const framework_keys[] = {"ds_config",
                                             "ds_version",
                                             "universal_checkpoint_info",
                                             "num_experts",
                                             "ds_autoep_layers",
                                             "data_sampler",
                                             "random_ltd",
                                             "sparse_tensor_module_names",
                                             "csr_tensor_module_names",
                                             NULL};
static const char *const consumed_keys[] = {"module",
                                            "optimizer",
                                            "buffer_names",
                                            "param_shapes",
                                            "shared_params",
                                            "frozen_param_shapes",
                                            "frozen_param_fragments",
                                            "dp_world_size",
                                            "mp_world_size",
                                            "checkpoint_parallel_dimensions",
                                            "autoep_layers",
                                            OST_DS_MODEL_CONFIG,
                                            NULL};

static bool is_client_key(const ost_value *key) {
    const char *text = ost_dsr_text(key);
    return !ost_is_among(text, trainer_keys) && !ost_is_among(text, framework_keys) &&
           !ost_is_among(text, consumed_keys);
}

static int parse_version(const char *text) {
    int version = 0;
    for (int field = 0; field < 3; field++) {
        char *end = NULL;
        const long number = isdigit((unsigned char)*text) ? strtol(text, &end, 10) : -1;
        if (number < 0 || number > 999 || (field < 2 && *end != '.')) {
            return 0;
        }
        version = version * 1000 + (int)number;
        text = end + 1;
    }
    return version;
}

optstate_status ost_dsr_note_settings(ost_dsr_reader *reader, const ost_value *top, optstate_error *error) {
    reader->version = reader->version ? reader->version : parse_version(ost_dsr_text(ost_map_get(top, "ds_version")));
    const ost_value *model_config = ost_map_get(top, OST_DS_MODEL_CONFIG);
    OST_TRY(model_config ? ost_record_put(reader->state, OST_RECORDED_CONFIG, model_config, error) : OPTSTATE_OK);
    return reader->config.engine
               ? OPTSTATE_OK
               : ost_config_read_saved(reader->arena, ost_map_get(top, "ds_config"), &reader->config, error);
}

optstate_status ost_dsr_check_same_save(const ost_dsr_reader *reader, const ost_torch_file *model,
                                        optstate_error *error) {
    static const char *const counters[] = {"global_steps", "dp_world_size", "mp_world_size"};
    if (!ost_value_is(model->root, OPTSTATE_MAP) || !ost_map_get(model->root, "module")) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s is not a DeepSpeed model file: it has no `module`", model->path);
    }
    for (size_t i = 0; i < OST_COUNT_OF(counters); i++) {
        const int64_t own = ost_value_int_or(ost_map_get(model->root, counters[i]), -1);
        const int64_t first = ost_value_int_or(ost_map_get(reader->top, counters[i]), -1);
        if (own != first) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s and %s are from two different saves: their %s are %lld and %lld", model->path,
                            reader->models[0].path, counters[i], (long long)own, (long long)first);
        }
    }
    return OPTSTATE_OK;
}

static bool may_differ(const ost_value *first, const ost_value *key, const ost_value *item) {
    const ost_value *own = ost_map_find(first, key);
    return is_client_key(key) && !(own && ost_value_equal(own, item));
}

/* `kept` lives as long as the state, and `other` as long as `scratch`. Tensors are compared by sample. */
static optstate_status look_alike(ost_arena *arena, ost_arena *scratch, const ost_value *kept, const ost_value *other,
                                  bool *alike, optstate_error *error) {
    *alike = kept && kept->kind == other->kind && ost_value_count(kept) == ost_value_count(other);
    if (*alike && kept->kind == OPTSTATE_TENSOR) {
        OST_TRY(ost_tensor_seal(arena, kept->tensor, error));
        return ost_tensors_look_alike(scratch, kept->tensor, other->tensor, alike, error);
    }
    if (*alike && ost_value_count(kept) == 0) {
        *alike = ost_value_equal(kept, other);
    }
    for (size_t i = 0; *alike && i < ost_value_count(kept); i++) {
        const ost_value *item = ost_value_has_keys(kept) ? ost_map_find(kept, other->keys[i]) : kept->items[i];
        OST_TRY(look_alike(arena, scratch, item, other->items[i], alike, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_compare_client_state(ost_dsr_reader *reader, const ost_torch_file *first,
                                             const ost_torch_file *other, ost_arena *scratch, optstate_error *error) {
    const ost_value *root = other->root;
    for (size_t i = 0; i < root->count; i++) {
        bool alike = true;
        if (may_differ(first->root, root->keys[i], root->items[i])) {
            OST_TRY(look_alike(reader->arena, scratch, ost_map_find(first->root, root->keys[i]), root->items[i], &alike,
                               error));
        }
        if (!alike) {
            OST_TRY(ost_state_note_unread(reader->state, "trainer/framework/data_rank_client_state", error,
                                          "the data ranks saved different client state \"%s\"; only rank 0's is given",
                                          ost_dsr_text(root->keys[i])));
        }
    }
    return OPTSTATE_OK;
}

static bool is_step_given(const ost_value *settings) {
    for (size_t i = 0; settings && i < settings->count; i++) {
        if (ost_glob_match(settings->keys[i]->text, "optimizer/state/*/step")) {
            return true;
        }
    }
    return false;
}

static optstate_status derive_step(ost_dsr_reader *reader, int start_steps, double *step, optstate_error *error) {
    const int64_t taken = ost_value_int_or(ost_map_get(reader->top, "global_steps"), -1);
    const int64_t skipped = ost_value_int_or(ost_map_get(reader->top, "skipped_steps"), -1);
    if (skipped < 0 || taken < skipped) {
        *step = -1;
        return ost_state_warn(reader->state, error,
                              "the files do not hold Adam's step count; give it with --set 'optimizer/state/*/step=N'");
    }
    start_steps = reader->version >= OST_DSR_VERSION(0, 13, 2) ? 0 : start_steps;
    *step = (double)(taken - skipped) + start_steps;
    if (is_step_given(reader->input->settings)) {
        return OPTSTATE_OK;
    }
    return ost_state_warn(reader->state, error,
                          "the files do not hold Adam's step count, so it is derived as %.0f: global_steps - "
                          "skipped_steps%s. If the run had been resumed from such files, its own count restarted then",
                          *step, start_steps ? " + the one step that DeepSpeed took at start-up" : "");
}

optstate_status ost_dsr_settle_step(ost_dsr_reader *reader, ost_value *states, const ost_value *group, int start_steps,
                                    optstate_error *error) {
    const ost_value *saved = ost_map_get(states, "step");
    saved = saved ? saved : ost_map_get(group, "step");
    saved = saved ? saved : ost_map_get(reader->wrapper, "base_optimizer_state_step");
    double step = -1;
    if (saved) {
        const optstate_status status = ost_value_read_number(reader->arena, saved, &step, error);
        if (status != OPTSTATE_OK) {
            ost_error_prefix(error, "%s: the optimizer's step", reader->files.folder);
            return status;
        }
    } else if (start_steps != OST_DSR_NO_COUNT) {
        OST_TRY(derive_step(reader, start_steps, &step, error));
    }
    OST_NEED(
        step < 0 || ost_map_set(reader->arena, states, "step", ost_value_scalar_tensor(reader->arena, (float)step)),
        error);
    return OPTSTATE_OK;
}

optstate_status ost_dsr_note_wrapper(ost_dsr_reader *reader, const char *class_name, int zero_stage,
                                     optstate_error *error) {
    ost_arena *arena = reader->arena;
    reader->state->layout.zero_stage = zero_stage;
    OST_NEED(!class_name || ost_map_set(arena, reader->framework, OST_DS_WRAPPER, ost_value_string(arena, class_name)),
             error);
    return OPTSTATE_OK;
}

optstate_status ost_dsr_note_zero_wrapper(ost_dsr_reader *reader, const ost_value *fields, optstate_error *error) {
    const ost_value *stage = ost_map_get(fields, "zero_stage");
    const int configured = reader->config.placement.stage;
    if (reader->files.sharded_model) {
        return ost_dsr_note_wrapper(reader, "DeepSpeedZeroOptimizer_Stage3", 3, error);
    }
    if (!stage && !ost_map_get(fields, "loss_scaler")) {
        return ost_dsr_note_wrapper(reader, "BF16_Optimizer", configured == 1, error);
    }
    /* The first stage 2 recorded no stage, and for some versions stage 1 called itself 2. */
    const int64_t unrecorded = ost_map_get(fields, "partition_count") ? 2 : 1;
    const int64_t recorded = ost_dsr_stage_or(fields, unrecorded);
    const bool mislabelled = configured == 1 && reader->version > 0 && ost_value_is(stage, OPTSTATE_INT);
    return ost_dsr_note_wrapper(reader, "DeepSpeedZeroOptimizer", mislabelled || recorded == 1 ? 1 : 2, error);
}

static bool is_given(const ost_value *value) {
    return value && value->kind != OPTSTATE_NONE;
}

static optstate_status copy_keys(ost_arena *arena, const ost_value *from, const char *const *keys, ost_value *to,
                                 optstate_error *error) {
    for (; *keys; keys++) {
        ost_value *item = ost_map_get(from, *keys);
        OST_NEED(!is_given(item) || ost_map_set(arena, to, *keys, item), error);
    }
    return OPTSTATE_OK;
}

static optstate_status read_loss_scaler(ost_dsr_reader *reader, ost_value *trainer, optstate_error *error) {
    static const char *const plain_keys[] = {
        "cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis", NULL};
    ost_arena *arena = reader->arena;
    const ost_value *scaler = ost_map_get(reader->wrapper, "loss_scaler");
    ost_value *fields = ost_map_get(scaler, "state");
    const char *class_name = ost_value_as_string(ost_map_get(scaler, "name"));
    if (!fields || !class_name) {
        const bool is_dynamic = ost_value_int_or(ost_map_get(reader->wrapper, "dynamic_loss_scale"), 0);
        class_name = is_dynamic ? "DynamicLossScaler" : "LossScaler";
        fields = ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(fields, error);
        OST_TRY(copy_keys(arena, reader->wrapper, plain_keys, fields, error));
    }
    ost_value *scale = ost_map_get(fields, "cur_scale");
    OST_NEED(!scale || (ost_map_set(arena, trainer, "loss_scale", scale) &&
                        ost_map_set(arena, reader->framework, OST_DS_LOSS_SCALER,
                                    ost_object_instance(arena, SCALER_MODULE, class_name, fields))),
             error);
    return OPTSTATE_OK;
}

static optstate_status read_client_state(ost_dsr_reader *reader, ost_value *trainer, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_value *top = reader->top;
    for (size_t i = 0; i < top->count; i++) {
        ost_value *key = top->keys[i];
        if (is_client_key(key)) {
            const bool collides = ost_value_is_string(key, "framework") || ost_value_is_string(key, "loss_scale");
            ost_value *to = collides ? ost_map_branch(arena, reader->framework, OST_DS_CLIENT_STATE) : trainer;
            OST_NEED(ost_map_put(arena, to, key, top->items[i]), error);
        }
    }
    for (int rank = 1; rank < reader->tp * reader->pp; rank++) {
        const ost_value *root = reader->models[rank].root;
        ost_value *own = ost_value_new(arena, OPTSTATE_MAP);
        OST_NEED(own, error);
        for (size_t i = 0; i < root->count; i++) {
            OST_NEED(!may_differ(top, root->keys[i], root->items[i]) ||
                         ost_map_put(arena, own, root->keys[i], root->items[i]),
                     error);
        }
        OST_NEED(
            own->count == 0 || ost_map_put(arena, ost_map_branch(arena, reader->framework, OST_DS_RANK_CLIENT_STATE),
                                           ost_value_int(arena, rank), own),
            error);
    }
    return OPTSTATE_OK;
}

/* An optimizer that the script passed in overrides the config's, so the config counts only where the state is in doubt.
 */
static optstate_status name_optimizer(ost_dsr_reader *reader, optstate_error *error) {
    const ost_optimizer_choice *configured = &reader->config.optimizer;
    const char *recorded =
        ost_value_as_string(ost_map_get(ost_map_get(reader->config.engine, OST_DS_OWN), OST_DS_OWN_KIND));
    if (!ost_map_get(reader->state->root, OST_OPTIMIZER) || reader->state->optimizer) {
        return OPTSTATE_OK;
    }
    if (!recorded) {
        reader->state->optimizer = configured->is_named ? configured->algorithm : NULL;
        return OPTSTATE_OK;
    }
    const optstate_optimizer_class ran = {optstate_optimizer_kind_named(recorded) ? recorded : NULL, recorded};
    return optstate_state_record_optimizer(reader->state, OST_OPTIMIZER, &ran, OST_MODEL, error);
}

optstate_status ost_dsr_read_scalars(ost_dsr_reader *reader, optstate_error *error) {
    static const char *const wrapper_keys[] = {"dynamic_loss_scale", "overflow", "clip_grad", NULL};
    ost_arena *arena = reader->arena;
    ost_value *framework = reader->framework;
    ost_value *trainer = ost_state_trainer(reader->state);
    OST_NEED(trainer && ost_map_set(arena, framework, OST_DS_TAG, ost_value_string(arena, reader->files.tag)), error);
    OST_TRY(copy_keys(arena, reader->top, trainer_keys, trainer, error));
    OST_TRY(copy_keys(arena, reader->top, framework_keys, framework, error));
    OST_TRY(copy_keys(arena, reader->wrapper, wrapper_keys, framework, error));
    /* The model file of a mixture of experts had no config until lately; the optimizer files did. */
    const ost_value *config = reader->config.engine;
    OST_NEED(!config || ost_map_set(arena, framework, "ds_config", ost_value_copy(arena, config)), error);
    OST_TRY(read_loss_scaler(reader, trainer, error));
    OST_TRY(read_client_state(reader, trainer, error));
    OST_NEED(ost_map_set(arena, trainer, "framework", framework), error);
    return name_optimizer(reader, error);
}

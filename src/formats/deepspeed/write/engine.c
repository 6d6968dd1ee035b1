/* What the engine restores beside tensors: counters, the scheduler, client state and the loss scaler. */
#include <math.h>
#include <string.h>

#include "base/name_list.h"
#include "base/words.h"
#include "codecs/torch_file.h"
#include "formats/deepspeed/write/writer.h"
#include "state/transfer.h"
#include "training/layout/sizes.h"

/* Client state shares the model file's top level with these. */
static const char *const engine_keys[] = {"module",
                                          "buffer_names",
                                          "optimizer",
                                          "param_shapes",
                                          "frozen_param_shapes",
                                          "shared_params",
                                          "frozen_param_fragments",
                                          "lr_scheduler",
                                          "data_sampler",
                                          "random_ltd",
                                          "sparse_tensor_module_names",
                                          "skipped_steps",
                                          "global_steps",
                                          "global_samples",
                                          "dp_world_size",
                                          "mp_world_size",
                                          "checkpoint_parallel_dimensions",
                                          "ds_config",
                                          "ds_version",
                                          "universal_checkpoint_info",
                                          "num_experts",
                                          "autoep_layers",
                                          "ds_autoep_layers",
                                          "csr_tensor_module_names",
                                          NULL};

static const char *key_text(const ost_value *key) {
    return ost_value_is(key, OPTSTATE_STRING) ? key->text : "a numbered key";
}

/* A generic checkpoint keeps beside its model what a framework's has under trainer/. */
static ost_value *trainer_entry(const ost_ds_writer *writer, const char *key) {
    ost_value *value = ost_map_get(writer->trainer, key);
    return value ? value : ost_map_get(writer->state->root, key);
}

static OST_FALLIBLE take_counter(ost_ds_writer *writer, const char *key, int64_t fallback, optstate_error *error) {
    const ost_value *value = trainer_entry(writer, key);
    int64_t count = ost_value_int_or(value, fallback);
    if (value && !ost_value_is(value, OPTSTATE_INT)) {
        double number = -1;
        if (ost_value_is(value, OPTSTATE_FLOAT) || ost_value_is(value, OPTSTATE_TENSOR)) {
            OST_TRY(ost_value_read_number(writer->arena, value, &number, error));
        }
        if (!(number >= 0 && number < 9e18 && number == floor(number))) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is not a count. Replace it with --set trainer/%s=N", key,
                            key);
        }
        count = (int64_t)number;
    }
    OST_NEED(ost_map_set(writer->arena, writer->engine_state, key, ost_value_int(writer->arena, count)), error);
    return OPTSTATE_OK;
}

static OST_FALLIBLE take_counters(ost_ds_writer *writer, optstate_error *error) {
    const int64_t step =
        writer->group_count > 0 ? ost_value_int_or(ost_map_get(writer->groups[0].scalars, "step"), 0) : 0;
    if (!trainer_entry(writer, "global_steps") && writer->group_count > 0) {
        OST_TRY(ost_state_warn(writer->state, error,
                               "the source has no trainer/global_steps, so the engine resumes at the optimizer's "
                               "count, %lld; --set trainer/global_steps=N gives another",
                               (long long)step));
    }
    OST_TRY(take_counter(writer, "skipped_steps", 0, error));
    OST_TRY(take_counter(writer, "global_steps", step, error));
    /* The engine works out a missing sample count from its batch size. */
    return trainer_entry(writer, "global_samples") ? take_counter(writer, "global_samples", 0, error) : OPTSTATE_OK;
}

static OST_FALLIBLE take_scheduler(ost_ds_writer *writer, optstate_error *error) {
    ost_value *scheduler = trainer_entry(writer, "lr_scheduler");
    if (!scheduler && !writer->framework) {
        scheduler = trainer_entry(writer, "scheduler");
    }
    const bool may_need_one = !writer->framework || (writer->target.given_config && writer->target.run.has_scheduler);
    if (!scheduler && may_need_one && writer->group_count > 0) {
        OST_TRY(ost_state_warn(writer->state, error,
                               "the source has no scheduler state. An engine that has a scheduler must load with "
                               "load_lr_scheduler_states=False, unless it is supplied, as in "
                               "--set 'trainer/lr_scheduler={\"last_batch_iteration\": N}'"));
    }
    OST_NEED(ost_map_set(writer->arena, writer->engine_state, "lr_scheduler",
                         scheduler ? scheduler : ost_value_new(writer->arena, OPTSTATE_NONE)),
             error);
    return OPTSTATE_OK;
}

static OST_FALLIBLE take_framework_keys(ost_ds_writer *writer, optstate_error *error) {
    ost_arena *arena = writer->arena;
    const ost_ds_target *target = &writer->target;
    ost_value *state = writer->engine_state;
    /* The engine skips these where the key is missing, but would hand a None to its sampler. */
    static const char *const kept[] = {"data_sampler", "random_ltd", "num_experts", "universal_checkpoint_info"};
    const bool joins_tp = target->tp == 1 && writer->state->layout.tp > 1;
    for (size_t i = 0; i < OST_COUNT_OF(kept); i++) {
        ost_value *value = ost_map_get(writer->framework, kept[i]);
        const bool is_stale = joins_tp && strcmp(kept[i], "universal_checkpoint_info") == 0;
        OST_NEED(!value || is_stale || ost_map_set(arena, state, kept[i], value), error);
    }
    ost_value *sparse = ost_map_get(writer->framework, "sparse_tensor_module_names");
    ost_value *dimensions = ost_map_branch(arena, state, "checkpoint_parallel_dimensions");
    OST_NEED(ost_map_set(arena, dimensions, "pp_degree", ost_value_int(arena, target->pp)) &&
                 ost_map_set(arena, dimensions, "tp_degree", ost_value_int(arena, target->tp)) &&
                 ost_map_set(arena, state, "sparse_tensor_module_names",
                             sparse ? sparse : ost_value_new(arena, OPTSTATE_SET)) &&
                 ost_map_set(arena, state, "dp_world_size", ost_value_int(arena, target->dp)) &&
                 ost_map_set(arena, state, "mp_world_size", ost_value_int(arena, (int64_t)target->tp * target->pp)) &&
                 ost_map_set(arena, state, "ds_config", target->config) &&
                 ost_map_set(arena, state, "ds_version", ost_value_string(arena, OST_DS_WRITTEN_VERSION)),
             error);
    /* A Trainer's folder has a config.json beside the engine's files. */
    const ost_value *config = NULL;
    if (!ost_tree_find(writer->state->root, OST_TRAINER "/framework/trainer_state")) {
        OST_TRY(ost_model_config(writer->state, &config, error));
    }
    OST_NEED(!config || ost_map_set(arena, state, OST_DS_MODEL_CONFIG, ost_value_copy(arena, config)), error);
    return OPTSTATE_OK;
}

/* Whether the engine's own entry of this key was made from this very item. */
static bool is_taken(const ost_ds_writer *writer, const ost_value *key, const ost_value *item) {
    static const char *const taken[] = {"global_steps", "skipped_steps", "global_samples", "lr_scheduler", NULL};
    return ost_is_among(key_text(key), taken) && ost_value_equal(trainer_entry(writer, key->text), item);
}

static OST_FALLIBLE take_client_keys(ost_ds_writer *writer, const char *branch, const char *const *ours,
                                     ost_name_list *lost, optstate_error *error) {
    const ost_value *from = *branch ? ost_tree_find(writer->state->root, branch) : writer->state->root;
    for (size_t i = 0; ost_value_is(from, OPTSTATE_MAP) && i < from->count; i++) {
        ost_value *key = from->keys[i];
        if (ost_is_among(key_text(key), ours) || is_taken(writer, key, from->items[i])) {
            continue;
        }
        if (ost_is_among(key_text(key), engine_keys) || ost_map_find(writer->engine_state, key)) {
            const char *name = *branch ? ost_name_join(writer->arena, branch, key_text(key)) : key_text(key);
            OST_NEED(name, error);
            ost_name_list_add(lost, name);
            continue;
        }
        OST_NEED(ost_map_put(writer->arena, writer->engine_state, key, from->items[i]), error);
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE refuse_optimizer_extras(const ost_optimizer *optimizer, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(optimizer->branch); i++) {
        const ost_value *item = optimizer->branch->items[i];
        if (item != optimizer->states && item != optimizer->group_list) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "DeepSpeed keeps an optimizer's states and groups, so optimizer/%s would be lost. Leave it "
                            "out with --exclude",
                            key_text(optimizer->branch->keys[i]));
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE take_client_state(ost_ds_writer *writer, optstate_error *error) {
    static const char *const none[] = {NULL};
    const bool has_framework = ost_value_is(ost_map_get(writer->trainer, "framework"), OPTSTATE_MAP);
    const char *const in_trainer[] = {"loss_scale", has_framework ? "framework" : NULL, NULL};
    const char *const in_root[] = {OST_MODEL, OST_OPTIMIZER,
                                   ost_value_is(writer->trainer, OPTSTATE_MAP) ? OST_TRAINER : NULL, NULL};
    ost_name_list lost = {0};
    OST_TRY(take_client_keys(writer, "trainer", in_trainer, &lost, error));
    OST_TRY(take_client_keys(writer, "trainer/framework/" OST_DS_CLIENT_STATE, none, &lost, error));
    OST_TRY(take_client_keys(writer, "", in_root, &lost, error));
    const ost_value *optimizer = ost_map_get(writer->state->root, OST_OPTIMIZER);
    if (optimizer && optimizer != writer->optimizer->branch && optimizer->kind != OPTSTATE_NONE) {
        ost_name_list_add(&lost, OST_OPTIMIZER);
    }
    OST_TRY(refuse_optimizer_extras(writer->optimizer, error));
    if (lost.count > 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "DeepSpeed's model file uses these keys itself, so %s would be lost. Leave them out with "
                        "--exclude, or rename them in the source",
                        ost_name_list_text(&lost));
    }
    const bool joins_tp = writer->target.tp == 1 && writer->state->layout.tp > 1;
    if (joins_tp && ost_map_get(writer->framework, OST_DS_RANK_CLIENT_STATE)) {
        return OST_FAIL(
            error, OPTSTATE_BAD_ARGUMENT,
            "the tensor-parallel ranks saved client state of their own, and only the first's would be kept. "
            "To go on with that, pass --exclude 'trainer/framework/" OST_DS_RANK_CLIENT_STATE "/*'");
    }
    return OPTSTATE_OK;
}

static ost_value *number_value(ost_arena *arena, double number) {
    return number == floor(number) && number < 9e18 ? ost_value_int(arena, (int64_t)number)
                                                    : ost_value_float(arena, number);
}

/* The attributes of a scaler that the config has just made. `fp16` is NULL for a run that does not scale. */
static bool start_scaler(ost_arena *arena, const ost_precision *fp16, bool dynamic, ost_value *scaler) {
    const double scale = !fp16                  ? 1
                         : dynamic              ? exp2(fp16->initial_scale_power)
                         : fp16->loss_scale > 0 ? fp16->loss_scale
                                                : 1;
    if (!ost_map_set(arena, scaler, "cur_scale", ost_value_float(arena, scale)) ||
        !ost_map_set(arena, scaler, "dynamic", ost_value_bool(arena, dynamic))) {
        return false;
    }
    return !fp16 || !dynamic ||
           (ost_map_set(arena, scaler, "cur_iter", ost_value_int(arena, 0)) &&
            ost_map_set(arena, scaler, "last_overflow_iter", ost_value_int(arena, -1)) &&
            ost_map_set(arena, scaler, "scale_factor", ost_value_float(arena, 2)) &&
            ost_map_set(arena, scaler, "scale_window", number_value(arena, fp16->loss_scale_window)) &&
            ost_map_set(arena, scaler, "min_scale", number_value(arena, fp16->min_loss_scale)) &&
            ost_map_set(arena, scaler, "delayed_shift", number_value(arena, fp16->hysteresis)) &&
            ost_map_set(arena, scaler, "cur_hysteresis", number_value(arena, fp16->hysteresis)) &&
            ost_map_set(arena, scaler, "consecutive_hysteresis", ost_value_bool(arena, fp16->consecutive_hysteresis)) &&
            ost_map_set(arena, scaler, "raise_error_at_min_scale", ost_value_bool(arena, true)) &&
            ost_map_set(arena, scaler, "dtype", ost_torch_dtype_object(arena, OPTSTATE_F16)));
}

/* The loaded scaler replaces the live one, so an fp16 run must not get the fixed scale of 1 that other runs save. */
static OST_FALLIBLE take_scaler(ost_ds_writer *writer, optstate_error *error) {
    ost_arena *arena = writer->arena;
    const ost_ds_target *target = &writer->target;
    const bool scales = target->dtype == OPTSTATE_F16, scaled = target->source_dtype == OPTSTATE_F16;
    const ost_value *saved = scales && scaled ? ost_map_get(writer->framework, OST_DS_LOSS_SCALER) : NULL;
    ost_value *scale = ost_map_get(writer->trainer, "loss_scale");
    const double number = ost_value_number_or(scale, scale ? NAN : 1);
    if (!(number > 0)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the loss scale is not a positive number. Replace it with --set trainer/loss_scale=N");
    }
    if (!scales && number != 1) {
        OST_TRY(
            ost_state_warn(writer->state, error, "the loss scale %g is left out: only an fp16 run has one", number));
    }
    if (scales ? !scaled && number == 1 : number != 1) {
        scale = NULL;
    }
    if (writer->group_count == 0 || (!scale && !saved && (target->stage == 1 || target->stage == 2))) {
        return OPTSTATE_OK;
    }
    if (scales && !scale && !saved && !target->given_config) {
        OST_TRY(ost_state_warn(writer->state, error,
                               "the source has no loss scale, so the run gets DeepSpeed's default dynamic one; "
                               "--config or --set trainer/loss_scale=N gives another"));
    }
    const ost_precision *fp16 = scales ? &target->run.precision : NULL;
    const bool dynamic = saved ? ost_object_is(saved, NULL, "DynamicLossScaler") : scales && fp16->loss_scale == 0;
    writer->scaler = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(start_scaler(arena, fp16, dynamic, writer->scaler), error);
    const ost_value *fields = ost_map_get(saved, "state");
    for (size_t i = 0; ost_value_is(fields, OPTSTATE_MAP) && i < fields->count; i++) {
        OST_NEED(ost_map_put(arena, writer->scaler, fields->keys[i], fields->items[i]), error);
    }
    OST_NEED(!scale || ost_map_set(arena, writer->scaler, "cur_scale", scale), error);
    return OPTSTATE_OK;
}

optstate_status ost_ds_gather_engine_state(ost_ds_writer *writer, optstate_error *error) {
    writer->engine_state = ost_value_new(writer->arena, OPTSTATE_MAP);
    OST_NEED(writer->engine_state, error);
    OST_TRY(take_scheduler(writer, error));
    OST_TRY(take_counters(writer, error));
    OST_TRY(take_framework_keys(writer, error));
    OST_TRY(take_client_state(writer, error));
    return take_scaler(writer, error);
}

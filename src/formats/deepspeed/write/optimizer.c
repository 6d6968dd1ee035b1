/* The optimizer's state dict, in the form of each of DeepSpeed's wrappers. */
#include "codecs/pickle.h"
#include "formats/deepspeed/write/writer.h"

/* A torch optimizer's state dict, with the wrapper's lists that go beside it. */
typedef struct inner_state {
    ost_value *dict;
    ost_value *masters;
    ost_value *paddings;
    ost_value *partition_counts;
    ost_value *slices;
    int64_t next_index;
} inner_state;

static OST_FALLIBLE start_inner(const ost_ds_out_rank *rank, inner_state *inner, optstate_error *error) {
    ost_arena *arena = rank->writer->arena;
    *inner = (inner_state){.dict = ost_value_new(arena, OPTSTATE_MAP),
                           .masters = ost_value_new(arena, OPTSTATE_LIST),
                           .paddings = ost_value_new(arena, OPTSTATE_LIST),
                           .partition_counts = ost_value_new(arena, OPTSTATE_LIST),
                           .slices = ost_value_new(arena, OPTSTATE_LIST)};
    ost_value *groups = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(inner->masters && inner->paddings && inner->partition_counts && inner->slices &&
                 ost_map_set(arena, inner->dict, "state", ost_value_new(arena, OPTSTATE_MAP)) &&
                 ost_map_set(arena, inner->dict, "param_groups", groups),
             error);
    for (size_t g = 0; g < rank->group_count; g++) {
        ost_value *fields = ost_value_copy(arena, rank->groups[g].fields);
        OST_NEED(ost_map_set(arena, fields, "params", ost_value_new(arena, OPTSTATE_LIST)) &&
                     ost_list_append(arena, groups, fields),
                 error);
    }
    return OPTSTATE_OK;
}

/* Gives the flat's group one more parameter, with that state. */
static bool add_parameter(const ost_ds_out_rank *rank, inner_state *inner, const ost_ds_flat *flat, ost_value *state) {
    ost_arena *arena = rank->writer->arena;
    ost_value *group = ost_value_item(ost_map_get(inner->dict, "param_groups"), flat->group - rank->groups);
    ost_value *index = ost_value_int(arena, inner->next_index++);
    return ost_list_append(arena, ost_map_get(group, "params"), index) &&
           (ost_value_count(state) == 0 || ost_map_put(arena, ost_map_get(inner->dict, "state"), index, state));
}

static OST_FALLIBLE partitioned_inner(const ost_ds_out_rank *rank, const ost_ds_flats *flats, int dp_rank,
                                      inner_state *inner, optstate_error *error) {
    ost_arena *arena = rank->writer->arena;
    OST_TRY(start_inner(rank, inner, error));
    for (size_t i = 0; i < flats->count; i++) {
        ost_ds_partition partition;
        OST_TRY(ost_ds_cut_partition(rank->writer, &flats->items[i], dp_rank, &partition, error));
        OST_NEED(
            add_parameter(rank, inner, &flats->items[i], partition.state) &&
                ost_list_append(arena, inner->masters, partition.master) &&
                ost_list_append(arena, inner->paddings, ost_value_int(arena, partition.padding)) &&
                ost_list_append(arena, inner->partition_counts, ost_value_int(arena, flats->items[i].partitions)) &&
                (!partition.slices || ost_list_append(arena, inner->slices, partition.slices)),
            error);
    }
    return OPTSTATE_OK;
}

static bool add_scaler(const ost_ds_writer *writer, ost_value *dict) {
    ost_arena *arena = writer->arena;
    const bool dynamic = ost_value_int_or(ost_map_get(writer->scaler, "dynamic"), false) != 0;
    const bool overflow = ost_value_int_or(ost_map_get(writer->framework, "overflow"), false) != 0;
    return !writer->scaler ||
           (ost_map_set(arena, dict, "loss_scaler",
                        ost_object_instance(arena, "deepspeed.runtime.fp16.loss_scaler",
                                            dynamic ? "DynamicLossScaler" : "LossScaler", writer->scaler)) &&
            ost_map_set(arena, dict, "dynamic_loss_scale", ost_value_bool(arena, dynamic)) &&
            ost_map_set(arena, dict, "overflow", ost_value_bool(arena, overflow)));
}

/* BF16_Optimizer loads this form too. A saved clip_grad overrides the config's, so with --config none is saved. */
static bool add_stage_1_and_2(const ost_ds_writer *writer, const inner_state *inner, ost_value *dict) {
    ost_arena *arena = writer->arena;
    ost_value *clip = writer->target.given_config ? NULL : ost_map_get(writer->framework, "clip_grad");
    return (!clip || ost_map_set(arena, dict, "clip_grad", clip)) &&
           ost_map_set(arena, dict, "base_optimizer_state", inner->dict) &&
           ost_map_set(arena, dict, "single_partition_of_fp32_groups", inner->masters) &&
           ost_map_set(arena, dict, "group_paddings", inner->paddings) &&
           ost_map_set(arena, dict, "partition_count", inner->partition_counts) &&
           ost_map_set(arena, dict, "ds_version", ost_value_string(arena, OST_DS_WRITTEN_VERSION)) &&
           ost_map_set(arena, dict, "param_slice_mappings", inner->slices);
}

static bool add_stage_3(const ost_ds_writer *writer, const inner_state *inner, ost_value *dict) {
    ost_arena *arena = writer->arena;
    return ost_map_set(arena, dict, "partition_count", ost_value_int(arena, writer->target.dp)) &&
           ost_map_set(arena, dict, "optimizer_state_dict", inner->dict) &&
           ost_map_set(arena, dict, "fp32_flat_groups", inner->masters);
}

optstate_status ost_ds_add_zero_file(ost_ds_out_rank *rank, const ost_ds_flats *flats, int dp_rank,
                                     optstate_error *error) {
    ost_ds_writer *writer = rank->writer;
    ost_arena *arena = writer->arena;
    const ost_ds_target *target = &writer->target;
    inner_state inner;
    OST_TRY(partitioned_inner(rank, flats, dp_rank, &inner, error));
    ost_value *root = ost_value_new(arena, OPTSTATE_MAP), *dict = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, dict, "zero_stage", ost_value_int(arena, target->stage)) && add_scaler(writer, dict) &&
                 (target->stage == 3 ? add_stage_3(writer, &inner, dict) : add_stage_1_and_2(writer, &inner, dict)) &&
                 ost_map_set(arena, root, "optimizer_state_dict", dict) &&
                 ost_map_set(arena, root, "ds_config", target->config) &&
                 ost_map_set(arena, root, "ds_version", ost_value_string(arena, OST_DS_WRITTEN_VERSION)),
             error);
    const char *name = ost_arena_printf(arena, "%szero_pp_rank_%d_mp_rank_%02d_optim_states.pt",
                                        target->dtype == OPTSTATE_BF16 ? "bf16_" : "", dp_rank, rank->number);
    return ost_ds_add_file(writer, name, root, error);
}

/* Each weight is a parameter of its own. `masters` gets a list for each group. */
static OST_FALLIBLE unflattened_inner(const ost_ds_out_rank *rank, const ost_ds_flats *flats, inner_state *inner,
                                      optstate_error *error) {
    ost_arena *arena = rank->writer->arena;
    OST_TRY(start_inner(rank, inner, error));
    for (const ost_ds_flat *flat = flats->items; flat < flats->items + flats->count; flat++) {
        ost_value *masters = ost_value_new(arena, OPTSTATE_LIST);
        OST_NEED(ost_list_append(arena, inner->masters, masters), error);
        for (size_t i = 0; i < flat->count; i++) {
            const ost_value *states = flat->members[i].states;
            ost_value *master = ost_map_get(states, "master");
            ost_value *state = NULL;
            if (master) {
                OST_TRY(ost_ds_copy_scalars(arena, flat->group, &state, error));
                OST_NEED(ost_list_append(arena, masters, master), error);
            }
            for (size_t k = 0; k < states->count; k++) {
                OST_NEED(states->items[k] == master || ost_map_put(arena, state, states->keys[k], states->items[k]),
                         error);
            }
            OST_NEED(add_parameter(rank, inner, flat, state), error);
        }
    }
    return OPTSTATE_OK;
}

/* Without ZeRO, a 16-bit run flattens its groups only for FusedAdam. */
static bool is_fused(const ost_ds_writer *writer) {
    const ost_value *wrapper = ost_map_get(writer->framework, OST_DS_WRAPPER);
    const ost_config *given = writer->target.given_config;
    if (given && given->optimizer.is_named) {
        return given->optimizer.is_deepspeed_adam && !given->optimizer.on_cpu;
    }
    return ost_value_is_string(wrapper, "FP16_Optimizer");
}

/* FP16_Optimizer needs a saved clip_grad, and that overrides the config's. */
static OST_FALLIBLE add_clipping(const ost_ds_writer *writer, ost_value *dict, optstate_error *error) {
    const ost_ds_target *target = &writer->target;
    const ost_value *configured = target->run.max_grad_norm, *saved = ost_map_get(writer->framework, "clip_grad");
    const bool is_open = ost_config_is_auto(configured);
    if (is_open && !saved) {
        return ost_ds_refuse_auto(target, "gradient_clipping", NULL, error);
    }
    const double clip = ost_value_number_or(saved && (is_open || !target->given_config) ? saved : configured, 0);
    OST_NEED(ost_map_set(writer->arena, dict, "clip_grad", ost_value_float(writer->arena, clip)), error);
    return OPTSTATE_OK;
}

optstate_status ost_ds_unpartitioned_optimizer(ost_ds_out_rank *rank, const ost_ds_flats *flats, ost_value **optimizer,
                                               optstate_error *error) {
    const ost_ds_writer *writer = rank->writer;
    ost_arena *arena = writer->arena;
    const bool bare = ost_ds_target_is_bare(&writer->target), fused = !bare && is_fused(writer);
    inner_state inner;
    OST_TRY(fused ? partitioned_inner(rank, flats, 0, &inner, error) : unflattened_inner(rank, flats, &inner, error));
    *optimizer = inner.dict;
    if (bare) {
        return OPTSTATE_OK;
    }
    ost_value *dict = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, dict, "dynamic_loss_scale", ost_map_get(writer->scaler, "dynamic")) &&
                 ost_map_set(arena, dict, "cur_iter", ost_value_int(arena, 0)),
             error);
    static const char *const scaler_keys[] = {"cur_scale",    "cur_iter",     "last_overflow_iter",
                                              "scale_factor", "scale_window", "cur_hysteresis"};
    for (size_t i = 0; i < OST_COUNT_OF(scaler_keys); i++) {
        ost_value *value = ost_map_get(writer->scaler, scaler_keys[i]);
        OST_NEED(!value || ost_map_set(arena, dict, scaler_keys[i], value), error);
    }
    OST_NEED(ost_map_set(arena, dict, "optimizer_state_dict", inner.dict) &&
                 ost_map_set(arena, dict, fused ? "fp32_groups_flat" : "fp32_groups", inner.masters),
             error);
    OST_TRY(fused ? add_clipping(writer, dict, error) : OPTSTATE_OK);
    *optimizer = dict;
    return OPTSTATE_OK;
}

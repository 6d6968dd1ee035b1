/* DeepSpeed checkpoints: the entry points, and what the reader records so that a writer can build the same structure
 * at another rank count. All of it lives in the tree or in attributes, and so survives the native format. Any of it
 * may be absent: the state may come from another framework, or from a version that did not save it. */
#ifndef OST_FORMATS_DEEPSPEED_H
#define OST_FORMATS_DEEPSPEED_H

#include "formats/format.h"

extern const ost_format ost_format_deepspeed;

/* `input` is a tag folder, or the folder above it: the one that `latest` or `latest_universal` names is read, or else
 * the only one. Other entries of the folder are ignored. */
OST_FALLIBLE ost_deepspeed_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error);
OST_FALLIBLE ost_deepspeed_read(ost_state *state, const ost_input *input, optstate_error *error);
OST_FALLIBLE ost_deepspeed_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                 optstate_error *error);
/* Its two halves, for a folder with several engines: one engine's files under `tag`, and the file that names a tag. */
OST_FALLIBLE ost_deepspeed_write_tag(ost_state *state, const optstate_convert_options *options, const char *tag,
                                     ost_output *output, int *ranks, optstate_error *error);
OST_FALLIBLE ost_deepspeed_write_latest(const char *tag, ost_output *output, optstate_error *error);

/* The optimizer.
 *
 * optimizer/param_groups is a list of maps. `params` has the names in the optimizer's own order: round-robin order is
 * undone, and stage 3's sub-groups are joined. Elastic files give groups that hold nothing but `params`. Every
 * parameter has its own `step` if the optimizer counts. Where stage 0 files allow no names, optimizer/state and
 * `params` keep their integer indices.
 *
 * The trainer.
 *
 * trainer/global_steps, skipped_steps, global_samples, loss_scale (a number, which overrides the scaler's cur_scale)
 * and lr_scheduler (absent if it was None) are the engine's. Every other key but `framework` is client state.
 *
 * trainer/framework has these keys of the model file unchanged, unless they were None: ds_config, ds_version,
 * universal_checkpoint_info, num_experts, ds_autoep_layers, data_sampler, random_ltd and sparse_tensor_module_names;
 * these of rank 0's optimizer: dynamic_loss_scale, overflow and clip_grad; and the following. */

/* A key of our own in the model file, for the record's config.json. The engine hands it back as client state. */
#define OST_DS_MODEL_CONFIG "optstate_hf_config"

/* The folder's name, such as "global_step3". */
#define OST_DS_TAG "tag"
/* The class that wrapped the optimizer, by today's name: "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3",
 * "BF16_Optimizer", "FP16_Optimizer" or "FP16_UnfusedOptimizer". Absent for a bare optimizer. */
#define OST_DS_WRAPPER "wrapper"
/* An OPTSTATE_OBJECT of the class LossScaler or DynamicLossScaler in deepspeed.runtime.fp16.loss_scaler, whose "state"
 * has the fields that were saved. Old versions saved fewer. Stage 0's plain keys are gathered into one too. */
#define OST_DS_LOSS_SCALER "loss_scaler"
/* Client state whose keys would collide with ours: "framework" and "loss_scale". */
#define OST_DS_CLIENT_STATE "client_state"
/* True where the files show that they were saved with exclude_frozen_parameters: a frozen weight's second name is in
 * the module, and its first is not. */
#define OST_DS_FROZEN_EXCLUDED "frozen_excluded"
/* Where the module's state dict has a dictionary for each submodule, as Megatron's does: those, without the rest. */
#define OST_DS_SUBMODULES "submodules"
/* The names of the parameters that stage 3 saved no values for. */
#define OST_DS_UNSAVED "unsaved"
/* For a PipelineModule: [stage][that stage's group] is a list of names, in the optimizer's own order. A tied module's
 * parameters are in several stages here, and once in optimizer/param_groups. */
#define OST_DS_STAGE_PARAMS "stage_params"
/* For a PipelineModule: the numbers of all layer files. A layer without tensors has one too. */
#define OST_DS_LAYERS "layers"
/* Under model parallelism: {model-parallel rank: {key: value}}, the client state of ranks after the first where it may
 * differ from the first's, as random number generators do. */
#define OST_DS_RANK_CLIENT_STATE "rank_client_state"

/* Our writer's key in ds_config, which DeepSpeed does not read back. It has what the files cannot say otherwise: */
#define OST_DS_OWN "optstate"
#define OST_DS_OWN_KIND "optimizer" /* the optimizer's kind */
#define OST_DS_OWN_UNFROZEN \
    "not_known_frozen" /* a map whose keys are stored like frozen parameters, in case they are */

/* Attributes, beside those of training/attributes.h.
 *
 * `role` is absent where old files do not tell a buffer from a parameter, and "frozen" only where the files say so,
 * which those of stages 0 and 1 do not. An alias has `alias_of` and the role
 * and split of its first name.
 *
 * Tensor parallelism: every tensor has `split_axis`, and `split_sizes` or `fused_sizes` where they apply. */

/* Only where those cannot describe the split, such as fused parts that are cut unevenly. For each rank a list of
 * [begin, length] on `split_axis`: its shard is those runs, end to end. */
#define OST_DS_ATTR_TP_RUNS "deepspeed.tp_runs"
/* The length of axis 0 that the shards add up to, where the reader cut a vocabulary's padding off. */
#define OST_DS_ATTR_PADDED_ROWS "deepspeed.padded_rows"

/* Pipelines: a tensor has `stage`, unless it is frozen and its layer lies between two stages' known layers. The key k
 * of the file layer_NN is model/<NN as a number>.k. A tied module's tensors are model/tied_modules.<key>.k, with the
 * first stage that holds them; its layer files give aliases, each with the stage of that layer.
 *
 * Experts: names carry the global number (".deepspeed_moe.experts.deepspeed_experts.<E>."), and so does `expert`. An
 * expert group keeps its `moe` and `name` ("ep_size_2") and lists the experts of all ranks; leaving out those of other
 * ranks gives one rank's order. state->layout.ep is the largest expert-parallel size. */

/* L in the name of the expert's file, layer_L_expert_E_mp_rank_MM_model_states.pt. */
#define OST_DS_ATTR_MOE_LAYER "deepspeed.moe_layer"

#endif

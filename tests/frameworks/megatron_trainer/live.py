"""What a running Megatron holds. It is gathered from the parameters, and owes nothing to Megatron's checkpoint code."""

import collections
import contextlib
import re
from unittest import mock

import torch
import torch.distributed as dist
from adam import MOMENTS
from megatron.core import mpu
from megatron.core.utils import unwrap_model
from megatron.training import get_args

SAVED_AS = {
    "input_layernorm.bias": "self_attention.linear_qkv.layer_norm_bias",
    "pre_mlp_layernorm.bias": "mlp.linear_fc1.layer_norm_bias",
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}
# `block` is the layer, the expert and the tensor-parallel rank. `values` are flat, and begin at `start` in that block.
Share = collections.namedtuple("Share", "name block shape axis start values")


def gather(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def locate(chunk, name):
    """The weight's key in a checkpoint, and this rank's block of it."""
    rank = mpu.get_tensor_model_parallel_rank()
    if name == "output_layer.weight" and chunk.share_embeddings_and_output_weights:
        name = "embedding.word_embeddings.weight"
    match = re.fullmatch(r"decoder\.layers\.(\d+)\.(?:mlp\.experts\.local_experts\.(\d+)\.)?(.+)", name)
    if not match:
        return name, (rank,)
    layer = chunk.decoder.layers[int(match[1])]
    prefix, stacked = "decoder.layers", (layer.layer_number - 1,)
    if chunk.config.moe_layer_freq != 1:
        prefix, stacked = f"decoder.layers.{layer.layer_number - 1}", ()
    if match[2] is None:
        return f"{prefix}.{SAVED_AS.get(match[3], match[3])}", (*stacked, rank)
    expert = layer.mlp.local_expert_indices[int(match[2])]
    return f"{prefix}.mlp.experts.experts.{match[3]}", (*stacked, expert, mpu.get_expert_tensor_parallel_rank())


def stepped_by(optimizer, weight):
    """The group, master, state and first element of what this rank updates of a weight, or None."""
    for part in optimizer.chained_optimizers:
        master, start = getattr(weight, "main_param", weight), 0
        if place := getattr(part, "model_param_group_index_map", {}).get(weight):
            master = part.optimizer.param_groups[place[0]]["params"][place[1]]
            start = part._get_model_param_range_map(weight)["param"].start
        for group in part.optimizer.param_groups:
            if any(master is member for member in group["params"]):
                return group, master, part.optimizer.state.get(master, {}), start
    return None


def local_shares(chunks, optimizer):
    shares, settings = [], {}
    for chunk in unwrap_model(chunks):
        for local_name, weight in chunk.named_parameters():
            name, block = locate(chunk, local_name)
            where = (block, weight.shape, weight.partition_dim if getattr(weight, "tensor_model_parallel", 0) else None)
            shares.append(Share(f"model/{name}", *where, 0, weight.detach().flatten().clone()))
            if found := stepped_by(optimizer, weight):
                group, master, state, start = found
                for kind, values in {"master": master, **{key: state[key] for key in MOMENTS if key in state}}.items():
                    shares.append(Share(f"optimizer/state/{name}/{kind}", *where, start, values.detach().flatten() * 1))
                settings[name] = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "wd_mult")}
                settings[name]["step"] = int(state.get("step", group.get("step", 0)))
    return shares, settings


def join(shares):
    """One whole tensor. Its replicas must agree."""
    name, axis, shape = shares[0].name, shares[0].axis, shares[0].shape
    blocks = [(*share.block[:-1], 0) if axis is None else share.block for share in shares]
    counts = [max(indices) + 1 for indices in zip(*blocks, strict=True)]
    grid = torch.full((*counts, shape.numel()), torch.nan, dtype=shares[0].values.dtype)
    for block, share in zip(blocks, shares, strict=True):
        target = grid[block].narrow(0, share.start, len(share.values))
        assert (target.isnan() | target.eq(share.values)).all(), f"the replicas of {name} differ"
        target.copy_(share.values)
    assert not grid.isnan().any(), f"no rank holds a part of {name}"
    stacked = len(counts) - 1
    ranks = grid.unflatten(-1, shape).unbind(stacked)
    if axis is None:
        return ranks[0].clone()
    if get_args().swiglu and re.search(r"linear_fc1\.(weight|bias)", name):
        return torch.cat([rank.unflatten(stacked, (2, -1)) for rank in ranks], stacked + 1).flatten(
            stacked, stacked + 1
        )
    return torch.cat(ranks, stacked + axis)


@torch.no_grad()
def logits_of(chunks, tokens):
    """Of the sharded model, computed in fp32."""
    length = tokens.shape[1]
    inputs = (tokens, torch.arange(length).expand_as(tokens), ~torch.ones(1, 1, length, length).tril().bool())
    hidden = None
    for chunk in unwrap_model(chunks):
        weights = {name: weight.detach().float() for name, weight in chunk.named_parameters()}
        with contextlib.ExitStack() as undo:
            undo.enter_context(mock.patch.object(chunk.config, "params_dtype", torch.float32))
            for module in chunk.modules():
                undo.enter_context(mock.patch.object(module, "input_in_float16", False, create=True))
                undo.enter_context(mock.patch.object(module, "training", False))
            for stage in range(mpu.get_pipeline_model_parallel_world_size()):
                output = None
                if stage == mpu.get_pipeline_model_parallel_rank():
                    chunk.set_input_tensor(hidden)
                    output = torch.func.functional_call(chunk, weights, inputs, {"runtime_gather_output": True})
                # With sequence parallelism, each tensor-parallel rank passes on its own tokens.
                rank = mpu.get_tensor_model_parallel_rank()
                hidden = next(found for of, found in gather((rank, output)) if found is not None and of == rank)
    return hidden


def snapshot(chunks, optimizer, scheduler, iteration):
    by_name, settings = collections.defaultdict(list), {}
    for shares, of_rank in gather(local_shares(chunks, optimizer)):
        settings |= of_rank
        for share in shares:
            by_name[share.name].append(share)
    args = get_args()
    tokens = torch.arange(12)[None] ** 2 * 7 % args.vocab_size
    return {
        "tensors": {name: join(shares) for name, shares in by_name.items()},
        "settings": settings,
        "scheduler": scheduler.state_dict(),
        "iteration": iteration,
        "consumed_train_samples": args.consumed_train_samples,
        "loss_scale": optimizer.get_loss_scale().item(),
        "tokens": tokens,
        "logits": logits_of(chunks, tokens)[..., : args.vocab_size],
    }

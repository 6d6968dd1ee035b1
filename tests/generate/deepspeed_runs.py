"""Trains a small model with DeepSpeed on CPU processes, saves it, and takes the right answers from the live engine.

The answers never come from the files or from param_shapes. A parameter's place in a flat buffer is its address, and a
tensor-parallel shard's place in the whole is found from the starting values, which are all different.
"""

import contextlib
import copy
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # it takes seconds, and each rank would import it
import torch
import torch.distributed as dist
from deepspeed.runtime.swap_tensor import optimizer_utils
from deepspeed.utils import groups, safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file

STEPS = 3
VOCABULARY = 23
BATCH = 4
HOW = (
    "tests/generate/deepspeed_cases.py: trained on the CPU accelerator over gloo (CPU processes stand in for GPUs), "
    "then save_checkpoint. Answers gathered from the live engine."
)


def two_groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0, "lr": 0.02},
    ]


def adamw(model):
    return torch.optim.AdamW(two_groups(model), lr=0.01, betas=(0.9, 0.95))


@dataclass
class Run:
    covers: str
    model: Callable
    ranks: int
    config: dict
    optimizer: Callable | None = adamw  # None: the config's
    tp: int = 1
    whole_model: Callable | None = None  # the unsharded model, if `model` builds one rank's shard
    mpu: Callable | None = None
    universal: bool = False
    rename: Callable = lambda name: name
    client_state: dict = field(default_factory=dict)
    how: str = ""


def gather(tensor, group):
    parts = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, tensor.detach().clone(), group=group)
    return parts


def flat_states(wrapper):
    """Stages 1 and 2, and BF16_Optimizer."""
    is_bf16 = hasattr(wrapper, "bf16_groups")
    weights = wrapper.bf16_groups if is_bf16 else wrapper.bit16_groups
    flats = wrapper.bf16_groups_flat if is_bf16 else wrapper.bit16_groups_flat
    states = {}
    for g, group in enumerate(wrapper.optimizer.param_groups):
        master, ranks = group["params"][0], wrapper.real_dp_process_group[g]
        for key, value in {"master": master, **wrapper.optimizer.state[master]}.items():
            if not torch.is_tensor(value) or value.ndim == 0:
                whole = None
            elif group.get("use_muon") and key == "momentum_buffer":
                whole = muon_momentum(wrapper, g, value)
            else:
                whole = torch.cat(gather(value, ranks))
            for p in weights[g]:
                begin = (p.data_ptr() - flats[g].data_ptr()) // p.element_size()
                own = value if whole is None else whole[begin : begin + p.numel()].view(p.shape)
                states.setdefault(p, {})[key] = own
    return states


def muon_momentum(wrapper, g, local):
    """A rank keeps the momentum of each parameter that touches its partition, whole."""
    flat, held = wrapper.bit16_groups_flat[g], wrapper.params_in_partition[g]
    begins = torch.tensor([(p.data_ptr() - flat.data_ptr()) // p.element_size() for p in held])
    whole = torch.zeros(flat.numel(), dtype=local.dtype)
    ranks = wrapper.real_dp_process_group[g]
    for begin, values in reversed(list(zip(gather(begins, ranks), gather(local, ranks), strict=True))):
        whole[begin[0] : begin[0] + len(values)] = values
    return whole


def stage3_states(wrapper):
    states = {}
    for members, flat in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
        for p in members:
            states[p] = {"master": safe_get_full_fp32_param(p)}
            for key, value in wrapper.optimizer.state[flat].items():
                is_flat = torch.is_tensor(value) and value.ndim > 0
                states[p][key] = safe_get_full_optimizer_state(p, key) if is_flat else value
    return states


def stage0_states(wrapper):
    if not hasattr(wrapper, "fp16_groups"):
        return dict(wrapper.state)
    states = {}
    for g, members in enumerate(wrapper.fp16_groups):
        begin = 0
        for i, p in enumerate(members):
            is_fused = hasattr(wrapper, "fp32_groups_flat")
            master = wrapper.fp32_groups_flat[g] if is_fused else wrapper.fp32_groups[g][i]
            states[p] = {"master": master, **wrapper.optimizer.state[master]}
            for key, value in states[p].items():
                if is_fused and torch.is_tensor(value) and value.ndim > 0:
                    states[p][key] = value[begin : begin + p.numel()].view(p.shape)
            begin += p.numel()
    return states


def weights_of(engine):
    is_stage3 = engine.zero_optimization_stage() == 3
    weights = {}
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        with deepspeed.zero.GatheredParameters([tensor]) if is_stage3 else contextlib.nullcontext():
            weights[name] = tensor.detach().clone()
    return weights


def places_of(engine, original):
    """For each tensor that this rank holds a shard of: the whole's shape, and the shard's elements in it."""
    places = {}
    for name, shard in weights_of(engine).items():
        if name in original and shard.shape != original[name].shape:
            values, order = original[name].flatten().sort()
            assert len(values.unique()) == len(values)
            places[name] = (original[name].shape, order[torch.searchsorted(values, shard.flatten())])
    return places


def expert_places(engine):
    places = {}
    for name, module in engine.module.named_modules():
        for key, p in module.experts.named_parameters() if getattr(module, "_is_autoep_layer", False) else ():
            local = torch.Size(getattr(p, "ds_shape", p.shape))
            elements = torch.arange(local.numel()) + module.ep_rank * local.numel()
            places[f"{name}.experts.{key}"] = ((module.num_experts, *local[1:]), elements)
    return places


def global_name(engine, name):
    match = re.fullmatch(r"(.*)(\.deepspeed_moe\.experts\.deepspeed_experts\.)(\d+)(.*)", name)
    if not match:
        return name
    layer = engine.module.get_submodule(match[1])
    first = groups._get_expert_parallel_rank(layer.expert_group_name) * layer.num_local_experts
    return f"{match[1]}{match[2]}{first + int(match[3])}{match[4]}"


def live_answers(run, engine, places):
    """Maps each full name to (tensor, its place in the whole or None)."""
    stage, wrapper = engine.zero_optimization_stage(), engine.optimizer
    states = stage3_states(wrapper) if stage == 3 else flat_states(wrapper) if stage else stage0_states(wrapper)
    answers = {}
    for name, weight in weights_of(engine).items():
        answers[f"model/{run.rename(global_name(engine, name))}"] = (weight, places.get(name))
    for name, p in engine.module.named_parameters():
        for key, value in states.get(p, {}).items():
            value = torch.as_tensor(value, dtype=torch.float32 if key == "step" else None).detach().clone()
            place = places.get(name) if value.ndim else None
            answers[f"optimizer/state/{run.rename(global_name(engine, name))}/{key}"] = (value, place)
    return answers


def train(run, engine):
    generator = torch.Generator().manual_seed(dist.get_rank() // run.tp)
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (BATCH, 6), generator=generator)
        if isinstance(engine, deepspeed.PipelineEngine):
            engine.train_batch(iter([(tokens, tokens.roll(1, 1))]))
        else:
            output = engine(tokens)
            engine.backward(language_loss(getattr(output, "logits", output), tokens.roll(1, 1)))
            engine.step()


def language_loss(logits, targets):
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


def scalars_of(engine, group_names):
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    values = {key: getattr(engine, key) for key in ("global_steps", "skipped_steps", "global_samples")}
    if not engine.zero_elastic_checkpoint():
        for key in ("lr", "weight_decay", "betas", "eps"):
            if all(key in group for group in inner.param_groups):
                values[key] = [group[key] for group in inner.param_groups]
    if group_names and not engine.has_moe_layers and not isinstance(engine, deepspeed.PipelineEngine):
        values["param_groups"] = group_names
    return values


def rank_main(run, rank, checkpoint, scratch):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(run.ranks), LOCAL_SIZE=str(run.ranks))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(scratch)
    torch.set_num_threads(1)
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    optimizer_utils.MIN_AIO_BYTES = 1024
    dist.init_process_group("gloo", f"file://{scratch}/store", world_size=run.ranks, rank=rank)
    deepspeed.init_distributed("gloo")

    torch.manual_seed(1)
    mpu = run.mpu and run.mpu()
    original = copy.deepcopy((run.whole_model or run.model)().state_dict()) if run.tp > 1 else {}
    torch.manual_seed(1)
    model = run.model()
    optimizer = run.optimizer and run.optimizer(model)
    names = {p: name for name, p in model.named_parameters()}
    group_names = optimizer and [[names[p] for p in group["params"]] for group in optimizer.param_groups]
    config = {"train_micro_batch_size_per_gpu": BATCH, "zero_allow_untested_optimizer": True, **run.config}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        config=config,
        mpu=mpu,
        model_parameters=None if optimizer else model.parameters(),
    )
    places = (places_of(engine, original) if original else {}) | expert_places(engine)
    train(run, engine)
    engine.save_checkpoint(str(checkpoint), client_state=run.client_state)
    torch.save((live_answers(run, engine, places), scalars_of(engine, group_names)), f"{rank}.pt")
    dist.barrier()


def run_processes(targets):
    """Forks, since importing DeepSpeed takes longer than a run."""
    processes = [multiprocessing.get_context("fork").Process(target=target, args=args) for target, *args in targets]
    try:
        for process in processes:
            process.start()
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            assert multiprocessing.connection.wait(running, timeout=900), "DeepSpeed hangs"
            assert not any(process.exitcode for process in processes), "DeepSpeed failed"
        assert not any(process.exitcode for process in processes), "DeepSpeed failed"
    finally:
        for process in processes:
            process.kill()
            process.join()


def join_answers(by_rank):
    """Where ranks hold the same elements, the lowest one's count."""
    whole = {}
    for answers in reversed(by_rank):
        for name, (tensor, place) in answers.items():
            if place:
                shape, elements = place
                whole.setdefault(name, torch.full(shape, torch.nan, dtype=tensor.dtype)).view(-1)[elements] = (
                    tensor.flatten()
                )
            else:
                whole[name] = tensor.contiguous()
    return whole


def make_universal(checkpoint):
    from deepspeed.checkpoint import ds_to_universal

    tag = checkpoint / (checkpoint / "latest").read_text()
    ds_to_universal.main(
        ds_to_universal.argparse.Namespace(
            input_folder=str(tag),
            output_folder=f"{tag}_universal",
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=False,
            inject_missing_state=True,
        )
    )
    shutil.rmtree(tag)
    (checkpoint / "latest").unlink()


def write_case(run, folder):
    """Writes checkpoint/, expected.safetensors and case.json, as the corpus has them."""
    checkpoint = Path(folder).resolve() / "checkpoint"
    with tempfile.TemporaryDirectory() as scratch:
        run_processes([(rank_main, run, rank, checkpoint, scratch) for rank in range(run.ranks)])
        answers, scalars = zip(*(torch.load(Path(scratch, f"{rank}.pt")) for rank in range(run.ranks)), strict=True)
    for script in checkpoint.glob("*.py"):
        script.unlink()
    if run.universal:
        run_processes([(make_universal, checkpoint)])
    expected = join_answers(answers)
    save_file(expected, checkpoint.parent / "expected.safetensors")
    steps = [int(tensor) for name, tensor in expected.items() if name.endswith("/step")]
    stages = run.config.get("pipeline", {}).get("stages", 1)
    facts = {
        "writer": f"DeepSpeed {deepspeed.__version__}, torch {torch.__version__.split('+')[0]}",
        "path": "checkpoint",
        "layout": {
            "dp": run.ranks // run.tp // stages,
            "tp": run.tp,
            "pp": stages,
            "zero_stage": run.config.get("zero_optimization", {}).get("stage", 0),
            "dtype": "bf16" if "bf16" in run.config else "fp32",
            **({"universal": True} if run.universal else {}),
        },
        "covers": run.covers,
        "how": f"{HOW} {run.how}".strip(),
        "values": {
            **({"step": steps[0]} if steps else {}),
            **scalars[0],
            **({"client_state": run.client_state} if run.client_state else {}),
        },
    }
    (checkpoint.parent / "case.json").write_text(json.dumps(facts, indent=1) + "\n")

"""Small DeepSpeed runs on CPU ranks, and everything that a live engine holds, gathered without any checkpoint code."""

import multiprocessing
import os
import sys
from collections import ChainMap
from dataclasses import dataclass, field
from itertools import chain

import torch
import torch.distributed as dist
from torch import nn

from support.ranks import run_ranks
from support.tensors import assert_same_bits

# DeepSpeed takes seconds to import, so the server that ranks are forked from does it once.
os.environ["DS_ACCELERATOR"] = "cpu"
TORCH_MODULES = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
TRAINER_MODULES = ["deepspeed", "transformers.trainer", "transformers.models.llama.modeling_llama", "peft"]
multiprocessing.set_forkserver_preload(["pytest", *TORCH_MODULES, *TRAINER_MODULES])

VOCABULARY, WIDTH, LENGTH, GLOBAL_BATCH = 41, 13, 7, 12
CLIENT_STATE = {"epoch": 2, "note": "warm", "losses": [4.5, 4.25]}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 29), nn.Linear(29, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """Has a tied head, a frozen embedding, buffers, and a parameter with fewer elements than there are ranks."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1) + 1)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("calls", torch.randint(100, ()))
        self.embed, self.pos = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH).requires_grad_(False)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) + self.pos(torch.arange(LENGTH))
        return next_token_loss(self.head(self.blocks(x + self.shift.to(x.dtype)) * self.gain / 4), tokens)


def next_token_loss(logits, tokens):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(-1, 1).flatten())


def batch(step, rank, ranks):
    """The ranks' batches add up to the same one at any size."""
    tokens = torch.randint(VOCABULARY, (GLOBAL_BATCH, LENGTH), generator=torch.Generator().manual_seed(step))
    return tokens.chunk(ranks)[rank]


def decay_groups(model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": 0.1, "name": "decay"},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0, "lr": 0.02, "name": "rest"},
    ]


def adamw(groups):
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))


@dataclass(frozen=True)
class Run:
    """A run's layout. Subclasses change its model."""

    dp: int
    stage: int
    dtype: str = "bf16"
    zero: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)
    model_ranks = 1

    def config(self):
        config = {
            "train_micro_batch_size_per_gpu": GLOBAL_BATCH // self.dp,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
            "gradient_clipping": 0.0,
        }
        config["zero_optimization"].update(self.zero)
        if self.dtype == "fp16":
            config["fp16"] = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}
        elif self.dtype == "bf16":
            config["bf16"] = {"enabled": True}
        return config | self.extra

    def build(self):
        """The arguments of deepspeed.initialize."""
        model = Net()
        optimizer = adamw(decay_groups(model))
        return {"model": model, "optimizer": optimizer, "lr_scheduler": decaying(optimizer)}

    def step(self, engine):
        rank = dist.get_rank(engine.data_parallel_group)
        engine.backward(self.loss(engine, batch(engine.global_steps, rank, self.dp)))
        engine.step()

    def loss(self, engine, tokens):
        return engine(tokens)

    def place(self, engine, parameter):
        """Tells apart the ranks that hold different tensors under one name."""
        return ""

    def train(self, folder):
        """Saves after three steps. Returns the state that was saved, and the state one step later."""
        return _unite(run_ranks(self.dp * self.model_ranks, _train, self, str(folder)))

    def resume(self, folder):
        """Loads into a differently initialized engine. Returns the state then, and one step later."""
        return _unite(run_ranks(self.dp * self.model_ranks, _resume, self, str(folder)))


def decaying(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def prepare_deepspeed():
    import deepspeed

    # It would compile an extension that gloo does not need. The attribute deepspeed.comm.torch is another module.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    torch.compiler.set_stance("force_eager")  # DeepSpeed compiles Muon
    deepspeed.init_distributed(dist_backend="gloo", auto_mpi_discovery=False)
    return deepspeed


def _start(run, seed):
    deepspeed = prepare_deepspeed()
    torch.manual_seed(seed)
    return deepspeed.initialize(config=run.config(), **run.build())[0]


def _train(run, folder):
    engine = _start(run, seed=1)
    for _ in range(3):
        run.step(engine)
    engine.save_checkpoint(folder, client_state=CLIENT_STATE)
    saved = snapshot(engine, run.place) | {f"client/{key}": value for key, value in CLIENT_STATE.items()}
    run.step(engine)
    return saved, snapshot(engine, run.place)


def _resume(run, folder):
    engine = _start(run, seed=2)
    _, client = engine.load_checkpoint(folder)
    loaded = snapshot(engine, run.place) | {f"client/{key}": client.get(key) for key in CLIENT_STATE}
    run.step(engine)
    return loaded, snapshot(engine, run.place)


def _unite(results):
    """One state from all ranks' states. Where several ranks have a name, the lowest counts."""
    return tuple(dict(ChainMap(*states)) for states in zip(*results, strict=True))


def _gathered(part, group):
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, part.detach().contiguous(), group)
    return parts


def _states_of_flat_groups(wrapper):
    groups = getattr(wrapper, "round_robin_bit16_groups", None) or wrapper.bf16_groups
    for number, parameters in enumerate(groups):
        (master,) = wrapper.optimizer.param_groups[number]["params"]
        for key, part in {"master": master, **wrapper.optimizer.state[master]}.items():
            if key == "momentum_buffer":
                continue  # Muon's has a length of its own on each rank. The next step shows whether it is right.
            whole = None if key == "step" else torch.cat(_gathered(part, wrapper.real_dp_process_group[number]))
            start = parameters[0].storage_offset()
            for p in parameters:
                yield (
                    p,
                    key,
                    part if key == "step" else whole.narrow(0, p.storage_offset() - start, p.numel()).view(p.shape),
                )


def _states_of_stage_3(wrapper):
    for master, parameters in zip(wrapper.fp32_partitioned_groups_flat, wrapper.fp16_groups, strict=True):
        for key, part in {"master": master, **wrapper.optimizer.state[master]}.items():
            if key == "step":
                yield from ((p, key, part) for p in parameters)
                continue
            shares = [
                rank.split([p.partition_numel() for p in parameters])
                for rank in _gathered(part, wrapper.dp_process_group)
            ]
            for p, pieces in zip(parameters, zip(*shares, strict=True), strict=True):
                yield p, key, torch.cat(pieces)[: p.ds_numel].view(p.ds_shape)


def _states_without_zero(optimizer):
    if hasattr(optimizer, "fp32_groups"):
        pairs = zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True)
    else:
        pairs = ((p, p) for group in optimizer.param_groups for p in group["params"])
    for p, master in pairs:
        yield from ((p, key, item) for key, item in {"master": master, **optimizer.state[master]}.items())


def snapshot(engine, place=lambda engine, parameter: ""):
    """Maps names to copies of the engine's tensors and values."""
    import deepspeed

    stage = engine.zero_optimization_stage()
    walk = [_states_without_zero, _states_of_flat_groups, _states_of_flat_groups, _states_of_stage_3][stage]
    state = {
        f"{key}/{place(engine, p)}{engine.param_names[p]}": float(item) if key == "step" else item.detach().clone()
        for p, key, item in walk(engine.optimizer)
    }
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters()), enabled=stage == 3):
        for name, tensor in engine.module.state_dict(keep_vars=True).items():
            state[f"weight/{place(engine, tensor)}{name}"] = tensor.detach().clone()
    for number, group in enumerate(engine.optimizer.param_groups):
        state |= {f"group/{place(engine, None)}{number}/{key}": item for key, item in group.items() if key != "params"}
    state |= {f"engine/{key}": getattr(engine, key) for key in ("global_steps", "skipped_steps", "global_samples")}
    if engine.lr_scheduler is not None:
        state["engine/scheduler"] = dict(engine.lr_scheduler.state_dict())
    if hasattr(engine.optimizer, "loss_scaler") and engine.fp16_enabled():
        state["engine/scaler"] = dict(vars(engine.optimizer.loss_scaler))
    return state


def assert_restored(loaded, saved, ignore=()):
    """Every tensor is bit-equal and every value equal, but for names that start with one of `ignore`."""
    assert any(name.startswith("exp_avg_sq/") for name in saved)
    for name, expected in saved.items():
        if name.startswith(ignore):
            continue
        if torch.is_tensor(expected):
            assert_same_bits(loaded[name], expected, name)
        else:
            assert loaded[name] == expected, name


def assert_same_update(after, expected_after, before, tolerance):
    """The masters moved as the original run's did. Gradients are summed in another order, so not bit for bit."""
    names = [name for name in before if name.startswith("master/")]
    moved = torch.cat([(expected_after[name] - before[name]).flatten() for name in names]).norm()
    missed = torch.cat([(after[name] - expected_after[name]).flatten() for name in names]).norm()
    assert moved > 0
    assert missed <= tolerance * moved
    assert all(after[name] == count for name, count in expected_after.items() if name.startswith("step/"))

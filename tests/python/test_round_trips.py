"""Random states go through every writer and come back equal, or are refused by the name of what would be lost."""

import collections
import copy
import random
import subprocess
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import nn

import optstate.torch as ost
from optstate._values import join_name
from support.cli import TOOL
from support.odd_values import assert_same, own_classes, plain_data

SEEDS = range(60)
KEYS = [
    "a",
    "b.c",
    "x/y",
    "back\\slash",
    "é😀",
    " ",
    "",
    "state",
    "framework",
    "step",
    "w_0",
    7,
    -1,
    (1, "t"),
    None,
    2.5,
]
# Some format cannot hold one of these, and must then say so.
HARD_KEYS = ["nul\0led", "long" * 1200, "module", "autoep_layers", "__metadata__", "odd.moment1_0"]
DTYPES = [torch.float64, torch.bfloat16, torch.int8, torch.uint16, torch.bool, torch.complex128, torch.float8_e5m2]
OPTIMIZERS = [
    *[torch.optim.AdamW] * 4,
    lambda groups: torch.optim.Adam(groups, weight_decay=0.1, amsgrad=True),
    lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
    torch.optim.SGD,
    torch.optim.Adagrad,
    torch.optim.Adamax,
    torch.optim.NAdam,
    torch.optim.RAdam,
    lambda groups: torch.optim.RMSprop(groups, momentum=0.5, centered=True),
    torch.optim.Adafactor,
]


def random_tensor(rng):
    dtype, shape = rng.choice(DTYPES), [rng.randrange(4) for _ in range(rng.randrange(3))]
    noise = torch.randint(2 if dtype is torch.bool else 256, [*shape, dtype.itemsize], dtype=torch.uint8)
    return noise.view(dtype).reshape(shape) if noise.numel() else torch.empty(shape, dtype=dtype)


def random_value(rng, pool, depth=0):
    kind = rng.randrange(6 if depth < 3 else 3)
    if kind == 0:
        return random_tensor(rng)
    if kind < 3:
        return copy.deepcopy(rng.choice(pool))
    items = [random_value(rng, pool, depth + 1) for _ in range(rng.randrange(4))]
    return [list, tuple, lambda items: dict(zip(rng.sample(KEYS, len(items)), items, strict=True))][kind - 3](items)


class Quantizer(nn.Module):
    def get_extra_state(self):
        return {"history": [0.5, 1], "scale": torch.ones(2), "unused": {}}


def random_model(rng):
    model = nn.Module()
    model.embed, model.head = nn.Embedding(rng.randrange(1, 6), 4), nn.Linear(4, 3)
    model.norm, model.gain = nn.BatchNorm1d(3), nn.Parameter(torch.rand([2] * rng.randrange(2)))
    if rng.random() < 0.5:
        model.a_twin = nn.Module()
        model.a_twin.weight = model.embed.weight
    if rng.random() < 0.4:
        rng.choice([model.embed, model.head.bias]).requires_grad_(False)
    if rng.random() < 0.3:
        model.register_buffer(rng.choice(["mask", "a/b", "é", *HARD_KEYS[:2]]), random_tensor(rng))
    if rng.random() < 0.15:
        model.quantizer = Quantizer()
    return model


def random_optimizer(rng, model, classes=OPTIMIZERS):
    """Takes the frozen parameters too, or leaves a trainable one out, now and then."""
    takes_frozen, skipped = rng.random() < 0.3, model.norm.bias if rng.random() < 0.15 else None
    named = [
        (name, p) for name, p in model.named_parameters() if (p.requires_grad or takes_frozen) and p is not skipped
    ]
    rng.shuffle(named)
    cut = rng.randrange(len(named))
    groups = [{"params": part, "lr": rng.random() / 10} for part in (named[:cut], named[cut:]) if part]
    optimizer = rng.choice(classes)(groups)
    for _ in range(rng.randrange(1, 3)):
        for _, p in named:
            p.grad = torch.randn_like(p) if p.requires_grad else None
        optimizer.step()
    return optimizer


def named_state(optimizer):
    """The optimizer's state_dict, by name."""
    whole = optimizer.state_dict()
    names = {
        i: name
        for group in whole["param_groups"]
        for i, name in zip(group["params"], group["param_names"], strict=True)
    }
    groups = [{**group, "params": group.pop("param_names")} for group in whole["param_groups"]]
    groups = [{key: item for key, item in group.items() if key != "param_names"} for group in groups]
    return {"state": {names[i]: states for i, states in whole["state"].items()}, "param_groups": groups}


Case = collections.namedtuple("Case", "path tree model optimizer doubts")


def random_case(seed, folder):
    """Saved by ost.save if the seed is even, or else by torch.save. `doubts` has what a refusal may name."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    keys = rng.choice([("model", "optimizer")] * 3 + [("state_dict", "optim"), ("net", "opt")])
    model, has_masters = random_model(rng), rng.random() < 0.2
    for p in model.parameters() if has_masters else ():
        p.data = p.data.bfloat16()
    live = dict(
        zip(keys, (model, random_optimizer(rng, model, [ost.AdamW] if has_masters else OPTIMIZERS)), strict=True)
    )
    if keys[0] == "model" and rng.random() < 0.4:
        live["critic"] = random_model(rng)
        live |= {"critic_optimizer": random_optimizer(rng, live["critic"])} if rng.random() < 0.5 else {}
    pool = [1, -0.0, "text", b"\0", None, 2**70, [1, (2.5, "x")], {}]
    pool += [*plain_data().values(), *list(own_classes().values())[: rng.choice([0, 0, 6])]] if seed % 2 else []
    extras = {key: random_value(rng, pool) for key in rng.sample(KEYS[:6], rng.randrange(4))}
    weights = [key for item in live.values() if isinstance(item, nn.Module) for key in item.state_dict()]
    doubts = [key[:20].partition("\0")[0] for key in weights] + [f"objects in {join_name('', key)}" for key in extras]
    if rng.random() < 0.25:
        extras[hard := rng.choice(HARD_KEYS)] = random_tensor(rng)
        doubts.append(hard[:3])
    if rng.random() < 0.1:
        extras |= {"dotted": {"twice": 1}, "dotted.twice": torch.ones(1)}
        doubts.append("dotted.twice")
    if rng.random() < 0.1:
        extras["deep"] = torch.ones(1)
        for _ in range(rng.choice([80, 89, 95]) if seed % 2 == 0 else 80):
            extras["deep"] = {"d": extras["deep"]}
        doubts.append("deep")
    tree = {
        key: dict(item.state_dict()) if isinstance(item, nn.Module) else named_state(item) for key, item in live.items()
    }
    path = folder / f"source-{seed}"
    torch.save(tree | extras, path) if seed % 2 else ost.save(live | extras, path)
    return Case(path, tree | extras, *keys, doubts)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {seed: random_case(seed, folder) for seed in SEEDS}


def convert(source, target, *flags):
    """Returns the error, or None."""
    run = subprocess.run([TOOL, "convert", source, target, *flags], capture_output=True, text=True, timeout=100)
    assert run.returncode in (0, 2), run.stderr
    assert target.exists() == (run.returncode == 0)
    return run.stderr.rpartition("error: ")[2] if run.returncode else None


def read_back(path):
    """Through our reader and torch.load; None for what is too deep for a pickle."""
    whole = path.with_name(f"{path.name}.pt")
    error = convert(path, whole, "--to", "torch", "--trust-objects")
    if error and "deep" in error:
        error = convert(path, whole, "--to", "torch", "--trust-objects", "--exclude", "*deep/*")
    assert error is None
    return torch.load(whole, weights_only=False)


def blank(value):
    """What a program would hand to dcp.load: the same tree, with other tensors and values."""
    if torch.is_tensor(value):
        return torch.empty_like(value) if type(value) is torch.Tensor else nn.Parameter(torch.empty_like(value))
    if not isinstance(value, (dict, list)):
        return None
    emptied = copy.copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        emptied[key] = blank(item)
    return emptied


def judge_dcp(path, tree):
    """dcp.load gives what it gives for PyTorch's own save, which turns keys into strings and fails on some trees."""
    ours, theirs = blank(tree), blank(tree)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(tree, checkpoint_id=f"{path}.theirs")
        try:
            dcp.load(theirs, checkpoint_id=f"{path}.theirs")
        except dcp.CheckpointException:
            return False
        dcp.load(ours, checkpoint_id=path)
    assert_same(ours, theirs)
    return True


def judge_safetensors(path, case):
    with safe_open(path, "pt") as file:
        for key, weight in case.tree[case.model].items():
            if torch.is_tensor(weight) and weight.dtype is not torch.complex128 and "\0" not in key:
                assert_same(file.get_tensor(join_name(case.model, key)), weight, key)


def assert_same_optimizer(found, expected, drops_frozen):
    for name, states in expected["state"].items():
        for key, item in states.items():
            assert_same(found["state"][name][key], item, f"{name}/{key}")
    groups = expected["param_groups"]
    if drops_frozen:  # ZeRO holds only what it trains
        trained = found["state"].keys()
        groups = [group | {"params": [name for name in group["params"] if name in trained]} for group in groups]
        groups, found_groups = (
            [group for group in each if group["params"]] for each in (groups, found["param_groups"])
        )
    else:
        found_groups = found["param_groups"]
    for found_group, group in zip(found_groups, groups, strict=True):
        assert_same({key: found_group[key] for key in group}, group)


def assert_same_training(found, case, target):
    """A framework's reader gives the usual names, and DeepSpeed's gives client state under `trainer`."""
    rest = {key: item for key, item in case.tree.items() if key != "deep" or "deep" in found}
    assert_same(dict(found["model"]), rest.pop(case.model))
    assert_same_optimizer(found["optimizer"], rest.pop(case.optimizer), drops_frozen=target == "deepspeed")
    beside = found["trainer"] if target == "deepspeed" else found
    assert_same({key: beside[key] for key in rest}, rest)


@pytest.mark.parametrize(
    ("target", "flags", "share"),
    [
        ("native", [], 1),
        ("safetensors", [], 1),
        ("torch", ["--trust-objects"], 0.9),
        ("dcp", [], 0.7),
        ("deepspeed", ["--dp", "3", "--stage", "2"], 0.6),
        ("deepspeed", ["--dp", "2", "--stage", "3"], 0.4),
        ("neuron", ["--dp", "2"], 0.6),
        ("paddle", [], 0.4),
    ],
)
def test_what_is_written_comes_back_the_same(cases, target, flags, share, tmp_path):
    written = judged = 0
    for seed, case in cases.items():
        path = tmp_path / str(seed)
        try:
            error = convert(case.path, path, "--to", target, *flags)
            if error and "Choose with --model" in error:
                error = convert(case.path, path, "--to", target, *flags, "--model", case.model)
            if error:
                assert any(name in error for name in case.doubts), error
                assert "--" in error, f"no way out: {error}"
                continue
            written += 1
            found = torch.load(path, weights_only=False) if target == "torch" else read_back(path)
            if target in ("deepspeed", "neuron", "paddle"):
                assert_same_training(found, case, target)
                continue
            assert_same(found, {key: item for key, item in case.tree.items() if key != "deep" or key in found})
            if target == "dcp":
                judged += judge_dcp(path, case.tree)
            if target == "safetensors":
                judge_safetensors(path, case)
        except Exception as failure:
            raise AssertionError(f"seed {seed}: {failure!r:.500}") from failure
    assert (judged if target == "dcp" else written) >= share * len(cases)

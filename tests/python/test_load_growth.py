"""Whatever a save accepts, a load restores: containers and tensors that grow, shrink or start empty."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import optstate
import optstate.torch as ost

pytestmark = pytest.mark.filterwarnings("error::optstate.CheckpointWarning")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


class Holder:
    def __init__(self, data):
        self.data = data

    def state_dict(self):
        return {"data": self.data}

    def load_state_dict(self, saved):
        self.data = saved["data"]


class Extra(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def get_extra_state(self):
        return self.data

    def set_extra_state(self, data):
        self.data = data


def plain(item):
    """Equal only for equal types and contents."""
    if isinstance(item, (Holder, Extra)):
        return type(item), plain(item.data)
    if isinstance(item, (torch.Tensor, np.ndarray)):
        return type(item), item.dtype, tuple(item.shape), item.tolist()
    if isinstance(item, dict):
        return type(item), {key: plain(child) for key, child in item.items()}
    return type(item), [plain(child) for child in item] if isinstance(item, (list, tuple)) else item


def some_tensor(rng, shape=None, dtype=None):
    shape = [rng.randrange(4) for _ in range(rng.randrange(3))] if shape is None else shape
    numbers = torch.randint(100, tuple(shape), generator=torch.Generator().manual_seed(rng.randrange(1000)))
    return numbers.to(dtype or rng.choice(DTYPES))


def some_key(rng):
    return rng.choice([rng.randrange(50), f"k{rng.randrange(50)}", f"a/{rng.randrange(9)}", f"_{rng.randrange(9)}x"])


def some_data(rng, depth=0):
    count = rng.randrange(4)
    leaves = [
        lambda: rng.choice([None, True, rng.randrange(99), rng.random(), "text", b"\0"]),
        lambda: set(rng.sample(range(9), count)),
        lambda: np.arange(float(count)),
        lambda: some_tensor(rng),
        lambda: some_tensor(rng),
    ]
    branches = [
        lambda: [some_data(rng, depth + 1) for _ in range(count)],
        lambda: tuple(some_data(rng, depth + 1) for _ in range(count)),
        lambda: {some_key(rng): some_data(rng, depth + 1) for _ in range(count)},
    ]
    return rng.choice(leaves + branches * (3 - depth))()


def form(item):
    """A load gives a sequence, and a number, the class of the live one."""
    is_number = isinstance(item, (torch.Tensor, np.ndarray, int, float))
    return "number" if is_number else "sequence" if isinstance(item, (list, tuple)) else type(item)


def later(rng, item, inside):
    """What a run may make of it. Inside an object it may become anything; outside, what is there keeps its form."""
    if isinstance(item, (Holder, Extra)):
        return type(item)(later(rng, item.data, True))
    if inside and rng.random() < 0.15:
        while form(other := some_data(rng, 1)) == form(item):
            pass
        return other
    if isinstance(item, torch.Tensor):
        is_free = not item.numel() or (inside and rng.random() < 0.5)
        return some_tensor(rng, [4, *item.shape[1:]]) if is_free else some_tensor(rng, item.shape, item.dtype)
    if isinstance(item, np.ndarray):
        return np.ones(rng.randrange(5)) if inside or not item.size else item + 1
    if isinstance(item, dict):
        kept = {key: later(rng, child, inside) for key, child in item.items() if not inside or rng.random() < 0.7}
        return {some_key(rng): some_data(rng, 2) for _ in range(rng.randrange(3))} | kept
    if isinstance(item, (list, tuple)):
        length = max(len(item) + rng.randrange(-2, 3), 0)
        kept = [later(rng, child, inside or length != len(item)) for child in item[:length]]
        return type(item)(kept + [some_data(rng, 2) for _ in range(length - len(kept))])
    return set(rng.sample(range(9), 3)) if isinstance(item, set) else item


def test_random_states_come_back_whole(tmp_path):
    for seed in range(300):
        rng = random.Random(seed)
        start = {f"e{i}": rng.choice([Holder, Extra, copy.copy, copy.copy])(some_data(rng)) for i in range(4)}
        saved = {key: later(rng, item, False) for key, item in start.items()}
        ost.save(saved, tmp_path)
        report = ost.load(start, tmp_path)
        assert plain(start) == plain(saved), seed
        assert report == ost.LoadReport(), seed


def test_containers_are_filled_in_place_and_keep_their_classes(tmp_path):
    def make():
        return {
            "seen": collections.Counter(a=0),
            "by": collections.defaultdict(collections.Counter),
            "q": [torch.ones(1)],
        }

    state, fresh = make(), make()
    state["seen"]["b"] += 2
    state["by"][3]["x"] += 1
    state["q"].append(torch.ones(2))
    seen, queue = fresh["seen"], fresh["q"]
    ost.save(state, tmp_path)
    ost.load(fresh, tmp_path)
    assert plain(fresh) == plain(state)
    assert fresh["seen"] is seen and fresh["q"] is queue


@pytest.mark.parametrize("wrap", [Holder, dict])
@pytest.mark.parametrize("first", ["model", "best"])
def test_entries_that_start_on_the_same_memory_each_get_their_own(wrap, first, tmp_path):
    def make(model, best, pair):
        state = {"model": model, "best": wrap(best), "pair": pair, "view": model.bias.detach()}
        return {first: None} | state

    model, live = nn.Linear(3, 3), nn.Linear(3, 3)
    state = make(model, dict(nn.Linear(3, 3).state_dict()), [torch.ones(2), torch.zeros(2)])
    fresh = make(live, dict(live.state_dict()), [torch.empty(2)] * 2)
    ost.save(state, tmp_path)
    ost.load(fresh, tmp_path)
    assert torch.equal(live.weight, model.weight)
    assert plain([fresh["best"], fresh["pair"]]) == plain([state["best"], state["pair"]])
    assert fresh["view"].data_ptr() == live.bias.data_ptr()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ost.AdamW])
def test_an_optimizer_gets_the_group_that_the_run_added(kind, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        return {"model": model, "optimizer": kind(model[1].parameters())}

    def step(state):
        state["model"].zero_grad()
        state["model"](torch.ones(3)).sum().backward()
        state["optimizer"].step()

    state, fresh, frozen = make(), make(), make()
    state["optimizer"].add_param_group({"params": state["model"][0].parameters(), "lr": 0.5})
    step(state)
    ost.save(state, tmp_path)
    ost.load(fresh, tmp_path)
    step(state), step(fresh)
    assert plain(fresh["model"].state_dict()) == plain(state["model"].state_dict())

    frozen["model"][0].requires_grad_(False)
    with pytest.raises(optstate.MismatchError, match=r"state/0\.weight: .* has no such parameter"):
        ost.load(frozen, tmp_path)
    ost.load(frozen, tmp_path, exclude="optimizer/state/0.*")
    assert len(frozen["optimizer"].param_groups) == 1


def test_an_optimizers_own_containers_keep_their_dtypes_and_strings(tmp_path):
    class Odd(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 1})

    model = nn.Linear(2, 2, dtype=torch.bfloat16)
    saved, fresh = Odd(model.parameters()), Odd(model.parameters())
    saved.state[model.weight] = {"phase": "warm", "past": [torch.rand(3)], "more": {"at": torch.tensor([1001])}}
    ost.save({"model": model, "optimizer": saved}, tmp_path)
    ost.load({"model": model, "optimizer": fresh}, tmp_path)
    assert plain(fresh.state[model.weight]) == plain(saved.state[model.weight])


class Merging(Holder):
    def load_state_dict(self, saved):
        self.data.update(saved["data"])


class Copying(Holder):
    def load_state_dict(self, saved):
        self.data.copy_(saved["data"])


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        ([Holder(1), Holder(2)], [Holder(0)], "x/1: .* no object"),
        ({"a": Holder(1), "b": Holder(2)}, {"a": Holder(0)}, "x/b: .* no object"),
        ({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1)}, {"a": nn.Linear(1, 1)}, "x/b: .* no object"),
        ({"a": 1}, {"a": 0, "b": 0}, "x/b: not in the checkpoint"),
        (torch.ones(3), torch.ones(2), r"x: saved with shape \[3\]"),
        (Holder(torch.ones(3)), Copying(torch.ones(2)), "Copying does not take what was saved"),
        (Holder({}), Merging({"a": torch.ones(1)}), "x/data/a: not in the checkpoint"),
    ],
)
def test_what_cannot_be_restored_is_an_error(saved, live, message, tmp_path):
    ost.save({"x": saved}, tmp_path)
    with pytest.raises(optstate.MismatchError, match=message):
        ost.load({"x": live}, tmp_path)

"""ost.load gives a module what load_state_dict gives it, and is as strict."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import optstate
import optstate.torch as ost
from support.ranks import run_ranks
from support.tensors import assert_same_bits


def layers(*numbers):
    return nn.ModuleDict({str(number): nn.Linear(4, 4) for number in numbers})


def linear():
    return nn.Linear(4, 4)


def assert_same_module(found, expected):
    assert found.state_dict().keys() == expected.state_dict().keys()
    for key, tensor in expected.state_dict().items():
        assert_same_bits(found.state_dict()[key], tensor, key)


class Percent(nn.Linear):
    """Version 1 kept its weight as a fraction."""

    _version = 2

    def __init__(self):
        super().__init__(4, 4)

    def _load_from_state_dict(self, entries, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            entries[f"{prefix}weight"] = entries[f"{prefix}weight"] * 100
        super()._load_from_state_dict(entries, prefix, metadata, *rest)


class Overriding(nn.Linear):
    def load_state_dict(self, entries):
        super().load_state_dict({key: -tensor for key, tensor in entries.items()})


def hooked(edit, module=None):
    module = module or linear()
    module._register_load_state_dict_pre_hook(lambda entries, prefix, *_: edit(entries, prefix))
    return module


def transposing():
    return hooked(lambda entries, prefix: entries.update({f"{prefix}weight": entries[f"{prefix}weight"].T}))


def renaming():
    return hooked(lambda entries, prefix: entries.update({f"{prefix}bias": entries.pop(f"{prefix}beta")}))


def with_beta():
    module = nn.Linear(4, 4, bias=False)
    module.beta = nn.Parameter(torch.rand(4))
    return module


def forgiving():
    module = linear()
    module.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear() or keys.unexpected_keys.clear())
    return module


def observer():
    return torch.ao.quantization.PerChannelMinMaxObserver()


def used(module):
    module(torch.rand(4, 4))
    return module


def twice(module):
    return nn.Sequential(module, module)


CASES = {
    "transposed": (linear, transposing),
    "renamed": (with_beta, renaming),
    "renamed under a wrapper": (with_beta, lambda: checkpoint_wrapper(renaming())),
    "hooked and shared": (lambda: twice(linear()), lambda: twice(transposing())),
    "excused": (with_beta, forgiving),
    "old version": (linear, Percent),
    "same version": (Percent, Percent),
    "observer": (lambda: used(observer()), observer),
    "lazy": (linear, lambda: nn.LazyLinear(4)),
    "lazy norm": (lambda: used(nn.BatchNorm1d(4)), nn.LazyBatchNorm1d),
    "weight norm": (lambda: parametrizations.weight_norm(linear()),) * 2,
    "old weight norm": (lambda: nn.utils.weight_norm(linear()), lambda: parametrizations.weight_norm(linear())),
    "spectral norm": (lambda: used(nn.utils.spectral_norm(linear())), lambda: nn.utils.spectral_norm(linear())),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:Lazy modules")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "save", [ost.save, lambda model, path: torch.save(model.state_dict(), path)], ids=["ours", "pt"]
)
def test_a_load_gives_what_load_state_dict_gives(case, save, tmp_path):
    def make(part):
        torch.manual_seed(0)
        return nn.Sequential(linear(), CASES[case][part]())

    saved, live, judge = make(0), make(1), make(1)
    for parameter in saved.parameters():
        nn.init.normal_(parameter)
    save(saved, tmp_path / "saved")
    judge.load_state_dict(copy.deepcopy(saved.state_dict()))
    assert ost.load(live, tmp_path / "saved") == ost.LoadReport()
    assert_same_module(live, judge)


def test_a_modules_own_load_state_dict_runs(tmp_path):
    ost.save(saved := linear(), tmp_path)
    ost.load(live := Overriding(4, 4), tmp_path)
    assert torch.equal(live.weight, -saved.weight)


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_a_lazy_module_resumes_with_its_optimizer(tmp_path):
    saved, live = ({"model": m, "optimizer": torch.optim.Adam(m.parameters())} for m in (linear(), nn.LazyLinear(4)))
    saved["model"](torch.ones(4)).sum().backward()
    saved["optimizer"].step()
    ost.save(saved, tmp_path)
    ost.load(live, tmp_path)
    assert torch.equal(*(state["optimizer"].state[state["model"].weight]["exp_avg"] for state in (saved, live)))


def test_masters_follow_what_a_hook_made_of_the_weight(tmp_path):
    ost.save(saved := linear().bfloat16(), tmp_path)
    live = transposing().bfloat16()
    optimizer = ost.SGD(live.parameters(), lr=0)
    live.weight.grad = torch.ones_like(live.weight)
    optimizer.step()
    ost.load(live, tmp_path)
    optimizer.step()
    assert torch.equal(live.weight, saved.weight.T)


@pytest.mark.parametrize("start", [None, torch.zeros(0)])
def test_a_buffer_that_starts_empty_is_restored(start, tmp_path):
    saved, live = linear(), linear()
    saved.register_buffer("seen", torch.arange(5))
    live.register_buffer("seen", start)
    ost.save(saved, tmp_path)
    ost.load(live, tmp_path)
    assert_same_module(live, saved)


def test_weights_that_are_older_than_batch_norms_counter_load(tmp_path):
    saved = used(nn.BatchNorm1d(4))
    save_file({key: item for key, item in saved.state_dict().items() if item.dim()}, tmp_path / "old.safetensors")
    ost.load(live := nn.BatchNorm1d(4), tmp_path / "old.safetensors")
    assert torch.equal(live.running_mean, saved.running_mean)


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("bare", [False, True])
def test_strictness_goes_both_ways(hook, bare, tmp_path):
    def live(*numbers):
        return hooked(lambda *_: None, layers(*numbers)) if hook else layers(*numbers)

    saved, path = layers(0, 1), tmp_path / "saved"
    torch.save(saved.state_dict(), path) if bare else ost.save({"model": saved, "epoch": 1}, path)
    prefix = "" if bare else "model/"
    with pytest.raises(optstate.MismatchError, match=r"1\.weight: .* no place for it"):
        ost.load(live(0), path)
    with pytest.raises(optstate.MismatchError, match=r"2\.weight: not in the checkpoint"):
        ost.load(live(0, 1, 2), path)
    ost.load(live(0), path, exclude=f"{prefix}1.*")
    model = live(0, 2)
    model["0"].bias = nn.Parameter(torch.zeros(9))
    report = ost.load(model, path, strict=False)
    assert set(report.missing) == {prefix + key for key in ("0.bias", "2.weight", "2.bias")}
    assert set(report.unexpected) - {"epoch"} == {f"{prefix}1.weight", f"{prefix}1.bias"}
    assert torch.equal(model["0"].weight, saved["0"].weight)


def test_a_hooked_module_is_not_given_a_number_that_it_would_make_infinite(tmp_path):
    nn.init.constant_((saved := linear()).weight, 1e6)
    ost.save(saved, tmp_path)
    with pytest.raises(optstate.ArgumentError, match="out of the range of F16"):
        ost.load(transposing().half(), tmp_path)


def load_stages(path):
    rank = dist.get_rank()
    ost.save({"model": layers(0, 1), "own": {"a": 1, "b": 2, "c": 3}, "last": layers(0, 1)}, path / "two")
    ost.save({"model": layers(0, 1, 2)}, path / "three")
    for stage in (layers(rank), hooked(lambda *_: None, layers(rank))):
        ost.load(state := {"model": stage, "own": {"ab"[rank]: 0}}, path / "two")
        assert state["own"] == {"ab"[rank]: rank + 1, "c": 3}
        with pytest.raises(optstate.MismatchError, match=r"model/2\.weight") as raised:
            ost.load(stage, path / "three")
        assert "model/0." not in str(raised.value) and "model/1." not in str(raised.value)
    with pytest.raises(optstate.MismatchError, match=r"last/1\.weight"):
        ost.load({"last": layers(0)} if rank else {"model": layers(0, 1)}, path / "two")


def test_pipeline_stages_are_refused_only_what_none_takes(tmp_path):
    run_ranks(2, load_stages, tmp_path)


class Scaled(torch.Tensor):
    """Codes, and a scale that is no tensor. It has no copy_."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], (self.scale, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner, settings, *_):
        return Scaled(inner["codes"], settings[0])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        assert function is torch.ops.aten.detach.default, function
        return Scaled(arguments[0].codes, arguments[0].scale)


class Quantizing(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})


def quantized(code, scale):
    model = linear()
    model.weight = nn.Parameter(Scaled(torch.full((4, 4), code, dtype=torch.int8), scale), requires_grad=False)
    return {"model": model, "optimizer": Quantizing([model.bias])}


@pytest.mark.filterwarnings("ignore:.*not plain and dense")
@pytest.mark.parametrize("scale", [1.0, 0.5])
@pytest.mark.parametrize("how", ["save", "lazy", "torch"])
def test_tensor_subclasses_come_back_as_weights_and_as_optimizer_state(how, scale, tmp_path):
    saved, live, path = quantized(3, scale), quantized(0, 1.0), tmp_path / "saved"
    saved["optimizer"].state[saved["model"].bias] = {"moment": Scaled(torch.arange(4), 2.0)}
    if how == "torch":
        torch.save({key: item.state_dict() for key, item in saved.items()}, path)
    else:
        ost.save(saved, path) if how == "save" else ost.async_save(saved, path, snapshot="lazy").result()
    weight = live["model"].weight
    ost.load(live, path)
    moment = live["optimizer"].state[live["model"].bias]["moment"]
    assert live["model"].weight is weight and isinstance(weight, nn.Parameter)
    assert (weight.codes.unique().tolist(), weight.scale) == ([3], scale)
    assert (type(moment), moment.codes.tolist(), moment.scale) == (Scaled, [0, 1, 2, 3], 2.0)


def test_a_subclass_that_no_load_could_create_is_refused(tmp_path):
    state = quantized(1, range(3))
    ost.save(state, tmp_path)
    ost.load(state, tmp_path)
    with pytest.raises(optstate.UnsupportedError, match="more than data"):
        ost.load(quantized(1, range(4)), tmp_path)
    state["optimizer"].state[state["model"].bias] = {"moment": Scaled(torch.arange(4), range(3))}
    with pytest.raises(optstate.UnsupportedError, match="no load could create"):
        ost.save(state, tmp_path)

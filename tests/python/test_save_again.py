"""What is kept from one save to the next never outlives a change to the state, on one rank or on all."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import optstate
import optstate.torch as ost
from optstate.torch._checkpoint.save import background, job, layout, replicas
from support.ranks import run_ranks
from support.tensors import assert_same_bits
from support.training import trained


def lazily(state, path):
    return ost.async_save(state, path, snapshot="lazy")


def forget():
    layout._kept.clear()
    replicas._plans.clear()


def contents(path):
    with optstate.open(path) as saved:
        leaves = {
            name: (item.stored_dtype, item.shape, item.attributes, item[...].tobytes())
            if isinstance(item, optstate.Tensor)
            else item
            for name, item in saved.items()
        }
        return list(leaves.items()), saved.layout, saved.optimizer


def make_state(make=torch.optim.AdamW, **options):
    state = trained(make, **options)
    return state | {"loose": nn.Parameter(torch.arange(9.0).view(3, 3)), "plain": torch.ones(4), "n": [1, 2]}


def change_in(state):
    """Each is a line that may use these names."""
    model, optimizer = state["model"], state["optimizer"]
    weight = model.up.weight
    names = {"model": model, "optimizer": optimizer, "weight": weight, "held": optimizer.state[weight]}
    return lambda line: exec(line, {"torch": torch, "nn": nn, "ost": ost, "state": state, **names})


CHANGES = [
    "weight.data.mul_(2)",
    "weight.data = torch.rand(18, 7)",
    "weight.data = torch.rand(7, 18).t()",
    "weight.data = torch.rand(2, 18, 7)[1]",
    "weight.requires_grad_(False)",
    "model.half()",
    "model.calls += 5",
    "model.calls = torch.tensor(77)",
    "model.calls = torch.ones(2, 2)",
    "model.calls = None",
    "model._non_persistent_buffers_set.add('calls')",
    "model.register_buffer('new', torch.ones(2))",
    "del model.calls; model.calls = nn.Parameter(torch.tensor(0), requires_grad=False)",
    "model.extra = nn.Linear(2, 2)",
    "model.again = model.up",
    "model.up, model.down = model.down, model.up",
    "model.first = model.up; del model.up",
    "model.norm.weight, model.norm.bias = model.norm.bias, model.norm.weight",
    "model.up._version = 3",
    "model.register_state_dict_post_hook(lambda _, entries, *__: entries.update(added=torch.ones(1), calls=5))",
    "state['net'] = state.pop('model')",
    "state['twin'] = model",
    "held['exp_avg'] = torch.rand(18, 7)",
    "held['step'] += 3",
    "held['step'] = 9",
    "held['more'] = torch.ones(3)",
    "del optimizer.state[weight]",
    "optimizer.state.clear()",
    "optimizer.param_groups[0]['lr'] = 7.0",
    "optimizer.param_groups[0]['params'].reverse()",
    "optimizer.param_groups[1]['params'].append(optimizer.param_groups[0]['params'].pop())",
    "optimizer.add_param_group({'params': [state['loose']]})",
    "state['optimizer'] = torch.optim.SGD(model.parameters())",
    "ost.mark_shard(weight, (18, 7), (0, 0))",
    "state['loose'].data = torch.rand(9)",
    "state['loose'].data = torch.rand(3, 3).double()",
    "state['loose'] = state['loose'].detach().numpy()",
    "state['loose'], state['plain'] = state['plain'], state['loose']",
    "state['plain'].t_().resize_(2, 2)",
    "state['plain'] = torch.randn(4, dtype=torch.complex64).conj().imag",
    "state['plain'] = ost.PerRank(state['plain'])",
    "state['plain'] = 3",
    "state['n'].append(torch.ones(1))",
]


@pytest.mark.parametrize("line", CHANGES)
def test_a_save_after_a_change_equals_a_first_save(tmp_path, line):
    state = make_state()
    lazily(state, tmp_path / "before").result()
    change_in(state)(line)
    lazily(state, tmp_path / "after").result()
    forget()
    ost.save(state, tmp_path / "afresh")
    assert contents(tmp_path / "after") == contents(tmp_path / "afresh") != contents(tmp_path / "before")


@pytest.mark.parametrize("line", ["weight.data.mul_(2)", "held['master'] = held['master'] + 1e-6", "held['step'] += 3"])
def test_our_optimizers_state_is_asked_for_anew(tmp_path, line):
    state = make_state(ost.AdamW, dtype=torch.bfloat16)
    lazily(state, tmp_path / "before").result()
    change_in(state)(line)
    lazily(state, tmp_path / "after").result()
    ost.save(state, tmp_path / "afresh")
    assert contents(tmp_path / "after") == contents(tmp_path / "afresh") != contents(tmp_path / "before")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("weight.untyped_storage().resize_(0)", "memory has been freed"),
        ("state['plain'] = torch.ones(4, device='meta')", "meta device"),
        ("state['plain'] = torch.ones(4).to_sparse()", "sparse"),
        ("weight.ds_id = 1", "ZeRO-3"),
        ("model.up.weight = nn.Parameter(weight.detach())", "in no module"),
        ("ost.mark_shard(state['loose'], (3, 3), (0, 0)).data = torch.ones(4, 3)", "does not lie in"),
        ("ost.mark_shard(state['loose'], (6, 3), (0, 0))", "do not make up"),
        ("state['n'] = object()", "cannot be saved"),
    ],
)
def test_what_a_first_save_refuses_a_later_one_does(tmp_path, line, complaint):
    state = make_state()
    lazily(state, tmp_path).result()
    change_in(state)(line)
    for _ in range(2):
        with pytest.raises(optstate.Error, match=complaint):
            lazily(state, tmp_path).result()


def test_an_unchanged_state_is_not_worked_out_again_and_is_saved_as_at_the_call(tmp_path):
    state = make_state()
    ost.save(state, tmp_path / "expected")
    lazily({"model": state["model"]}, tmp_path / "between").result()
    with mock.patch.object(layout, "held_by", side_effect=AssertionError):
        prepare = job.Job.prepare

        def late(*arguments):
            assert arguments[0].is_deferred
            for line in ("model.calls += 1", "held['step'] += 1", "state['plain'].zero_()", "state['n'].clear()"):
                change_in(state)(line)
            change_in(state)("weight.data = torch.zeros(3); optimizer.param_groups.clear(); del model.down")
            prepare(*arguments)

        with mock.patch.object(job.Job, "prepare", late):
            lazily(state, tmp_path / "found").result()
    assert contents(tmp_path / "found") == contents(tmp_path / "expected")


def test_much_that_is_not_lazy_is_copied_at_the_call_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "MOST_CLONED_BYTES", 8)
    monkeypatch.setattr(torch, "stack", None)
    state = {"plain": torch.ones(4)}
    lazily(state, tmp_path).result()
    pending = lazily(state, tmp_path)
    state["plain"].zero_()
    assert_same_bits(ost.read(pending.result())["plain"], torch.ones(4), "plain")


def test_a_refusal_after_the_call_is_raised_by_the_next_one(tmp_path):
    lazily({"n": 1}, tmp_path).result()
    lazily({"n": {object()}}, tmp_path)
    with pytest.raises(optstate.UnsupportedError, match="the one before it was refused"):
        lazily({"n": 2}, tmp_path)
    background.finish_pending()
    assert optstate.open(tmp_path)["n"] == 2


def test_nothing_that_is_kept_holds_memory_or_changes_the_collector(tmp_path):
    state, thresholds = make_state(), gc.get_threshold()
    for _ in range(2):
        lazily(state, tmp_path).result()
    storages = [weakref.ref(each.untyped_storage()) for each in (*state["model"].parameters(), state["plain"])]
    del state
    gc.collect()
    assert not any(storage() for storage in storages)
    assert gc.get_threshold() == thresholds


def replicated():
    """`big` is cut among its holders, so a rank that kept its old share would leave a gap or write old elements."""
    torch.manual_seed(0)
    model = nn.Module()
    model.big, model.small = nn.Parameter(torch.rand(1024, 1024)), nn.Parameter(torch.rand(3))
    model.register_buffer("running_mean", torch.zeros(3))
    return {"model": model, "n": 1}


ON_ONE_RANK = {
    "del model.big": None,
    "state.clear()": None,
    "model.own = nn.Parameter(torch.ones(2))": None,
    "model.big.data = model.big.t().contiguous().t()": None,
    "model._parameters = dict(reversed(model._parameters.items()))": None,
    "state['own'] = 5": None,
    "model.running_mean += 1": None,
    "model.big.data[700, 3] += 1": r"model/big \(ranks 0 and 2\)",
    "model.small.data = model.small.double()": r"model/small \(ranks 0 and 2\)",
    "model.small.data = torch.ones(4)": r"model/small \(ranks 0 and 2\)",
    "state['n'] = 2": r"n \(ranks 0 and 2\)",
    "state['n'] = object()": "cannot be saved",
    "path = path.with_name('elsewhere')": "different folders",
}


def one_rank_changes(folder):
    rank = dist.get_rank()
    for number, (line, complaint) in enumerate(ON_ONE_RANK.items()):
        state = replicated()
        names = {"torch": torch, "nn": nn, "state": state, "model": state["model"], "path": folder / str(number)}
        lazily(state, folder / "before").result()
        if rank == 2:
            exec(line, names)
        if complaint:
            with pytest.raises(optstate.Error, match=complaint):
                lazily(state, names["path"]).result()
            assert not (folder / str(number) / "optstate.manifest").exists()
            continue
        saved = ost.read(lazily(state, names["path"]).result())
        assert torch.equal(saved["model"]["big"], replicated()["model"].big), line
        assert ("own" in saved, "own" in saved["model"]) == ("['own']" in line, ".own" in line)
        assert ("optstate_buffers" in saved) == ("running_mean" in line)


def placements_change(folder):
    whole = torch.arange(64.0).view(8, 8)
    grid, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (4,))
    turned = type(grid)("cpu", [[0, 2], [1, 3]])
    rank = dist.get_rank()
    tensors = [
        distribute_tensor(whole, mesh, placements, src_data_rank=None)
        for mesh, placements in [
            (grid, [Shard(0), Shard(1)]),
            (grid, [Shard(1), Shard(0)]),
            (turned, [Shard(1), Shard(0)]),
            (grid, [Replicate(), Shard(0)]),
            (grid, [Shard(0), Replicate()]),
            (line, [Shard(0)]),
        ]
    ]
    tensors += [ost.mark_shard(whole[row : row + 2], (8, 8), (row, 0)) for row in (2 * rank, 6 - 2 * rank)]
    for tensor in tensors:
        assert torch.equal(ost.read(lazily({"t": tensor}, folder / "placed").result())["t"], whole)
    pairs = [dist.new_group(members) for members in ([0, 1], [2, 3])]
    state = replicated()
    for group, name in ((None, "all"), (pairs[rank // 2], f"pair {rank // 2}")) * 2:
        path = ost.async_save(state, folder / name, snapshot="lazy", group=group).result()
        assert torch.equal(ost.read(path)["model"]["big"], state["model"].big)


@pytest.mark.parametrize("scenario", [one_rank_changes, placements_change])
def test_on_four_ranks(tmp_path, scenario):
    run_ranks(4, scenario, tmp_path)

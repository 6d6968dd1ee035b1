"""Saving on one layout and loading on another, with real processes over gloo."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import optstate
import optstate.torch as ost
from optstate.torch._core.placement import Span, _mesh_place, span_pieces
from support.ranks import run_ranks
from support.tensors import assert_same_bits
from support.training import Net, assert_same_state, fresh, train, two_groups, whole_state


def build(layout, seed, dtype=torch.float32):
    model, ranks = Net(seed).to(dtype), dist.get_world_size()
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    elif layout == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=("replica", "shard")))
    elif layout.startswith("tp+fsdp"):
        mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    if layout in ("zero", "tp+fsdp, ours"):
        return {"model": model, "optimizer": ost.AdamW(two_groups(model), lr=0.01, shard=layout == "zero")}
    return {"model": model, "optimizer": torch.optim.AdamW(two_groups(model), lr=0.01, foreach=False)}


def relay(layout, source, destination, dtype=torch.float32):
    """Loads, trains on and saves. Returns the whole state as it was loaded and as it was saved."""
    state, loaded = build(layout, 9 if source else 0, dtype), None
    if source:
        assert ost.load(state, source) == ost.LoadReport()
        loaded = whole_state(**state)
    train(**state)
    ost.save(state, destination)
    return loaded, whole_state(**state)


@pytest.mark.parametrize(
    ("chain", "dtype"),
    [
        ([("zero", 4), ("zero", 3), ("zero", 1), ("zero", 5)], torch.bfloat16),
        ([("tp+fsdp", 4), ("fsdp", 3), ("zero", 2), ("hsdp", 4), ("tp+fsdp, ours", 4)], torch.float32),
    ],
    ids=["dp 4 to 3 to 1 to 5", "tp2 x dp2 to dp3 and on"],
)
def test_chains_of_layouts_are_bit_exact(tmp_path, chain, dtype):
    source = expected = None
    for i, (layout, ranks) in enumerate(chain):
        results = run_ranks(ranks, relay, layout, source, tmp_path / str(i), dtype)
        for loaded, _ in results if source else ():
            assert_same_state(loaded, expected)
        source, expected = tmp_path / str(i), results[0][1]
        assert expected["optimizer/state/head.bias/step"] == 2 * (i + 1)
        assert "optimizer/state/up.weight/exp_avg_sq" in expected
    alone = fresh(ost.AdamW, dtype)
    ost.load(alone, source)
    assert_same_state(whole_state(**alone), expected)


SPLIT_AXES = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


def own_part(name, whole, tp):
    axis = next((axis for key, axis in SPLIT_AXES.items() if key in name), None)
    return whole if axis is None or whole.dim() == 0 else whole.chunk(tp, axis)[dist.get_rank() % tp]


def step_on_fixed_gradients(model, optimizer, cut=lambda name, whole: whole):
    for step in range(2):
        generator = torch.Generator().manual_seed(step)
        for name, whole in Net().named_parameters():
            gradient = torch.randn(whole.shape, generator=generator).bfloat16()
            model.get_parameter(name).grad = cut(name, gradient).contiguous()
        optimizer.step()


def zero_over_plain_shards(tp, source, destination, expected):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = Net(9 if source else 0).bfloat16()
    for name, axis in SPLIT_AXES.items():
        whole = model.get_parameter(name).detach()
        local = nn.Parameter(own_part(name, whole, tp).clone())
        offset = [rank % tp * local.shape[axis] * (i == axis) for i in range(whole.dim())]
        module, leaf = name.split(".")
        setattr(model.get_submodule(module), leaf, ost.mark_shard(local, whole.shape, offset))
    group = [dist.new_group(list(range(first, ranks, tp))) for first in range(tp)][rank % tp]
    offload = {"offload": "nvme", "offload_dir": destination.parent} if tp == 3 else {}
    state = {"model": model, "optimizer": ost.AdamW(two_groups(model), lr=0.01, shard=group, **offload)}
    if source:
        ost.load(state, source)
    else:
        step_on_fixed_gradients(**state, cut=lambda name, whole: own_part(name, whole, tp))
    assert_same_state(whole_state(**state), {name: own_part(name, whole, tp) for name, whole in expected.items()})
    ost.save(state, destination)


def test_zero_on_tensor_parallelism_moves_to_another_tp_and_dp(tmp_path):
    model = Net(0).bfloat16()
    reference = {"model": model, "optimizer": ost.AdamW(two_groups(model), lr=0.01)}
    step_on_fixed_gradients(**reference)
    expected = whole_state(**reference)
    run_ranks(4, zero_over_plain_shards, 2, None, tmp_path / "tp2-dp2", expected)
    run_ranks(3, zero_over_plain_shards, 3, tmp_path / "tp2-dp2", tmp_path / "tp3-dp1", expected)
    run_ranks(6, zero_over_plain_shards, 2, tmp_path / "tp3-dp1", tmp_path / "tp2-dp3", expected)
    alone = fresh(ost.AdamW, torch.bfloat16)
    ost.load(alone, tmp_path / "tp2-dp3")
    assert_same_state(whole_state(**alone), expected)


def placements_round_trip(path):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    mesh, pair = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [1, 2])
    whole = torch.arange(7 * 9.0).reshape(7, 9)
    kinds = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]
    layouts = [(mesh, both) for both in itertools.product(kinds, kinds[:3])] + [(pair, [Shard(1)])]

    def spread(tensor, shift):
        shifted = layouts[shift:] + layouts[:shift]
        return [distribute_tensor(tensor.clone(), *layout, src_data_rank=None) for layout in shifted]

    def sharded(axis):
        return sharded_tensor.zeros(ChunkShardingSpec(axis, [f"rank:{rank}/cpu" for rank in range(4)]), 7, 9)

    def box(shard):
        corners = zip(shard.metadata.shard_offsets, shard.tensor.shape, strict=True)
        return whole[tuple(slice(start, start + length) for start, length in corners)]

    rows = sharded(0)
    for shard in rows.local_shards():
        shard.tensor.copy_(box(shard))
    ost.save({"d": spread(whole, 0), "s": rows}, path)
    with optstate.open(path) as checkpoint:
        assert [name for name in checkpoint if checkpoint[name][...].tolist() != whole.tolist()] == []
    loaded = {"d": spread(torch.zeros(7, 9), 4), "s": sharded(1)}
    ost.load(loaded, path)
    for found, expected in zip(loaded["d"], spread(whole, 4), strict=True):
        assert_same_bits(found.to_local(), expected.to_local(), found.placements)
    assert all(torch.equal(shard.tensor, box(shard)) for shard in loaded["s"].local_shards())

    partial = DTensor.from_local(whole, mesh, [torch.distributed.tensor.Partial(), Replicate()])
    with pytest.raises(optstate.UnsupportedError, match=r"sum: a DTensor placed as Partial"):
        ost.save({"sum": partial}, path)
    return len(checkpoint)


def test_every_placement_and_sharded_tensor(tmp_path):
    assert run_ranks(4, placements_round_trip, tmp_path) == [17] * 4


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_spans_of_a_strided_shard_lie_where_pytorch_puts_them(axis):
    whole, placement = torch.arange(5 * 7 * 6).reshape(5, 7, 6), _StridedShard(axis, split_factor=2)
    local = placement._split_tensor(whole, 2, with_padding=False)[0][1]
    place = _mesh_place(tuple(whole.shape), tuple(local.shape), (placement,), (2,), (1,))
    found = []
    for piece in span_pieces(Span(5, 61, torch.int64, "stream", 80), place):
        box = whole[tuple(slice(start, start + n) for start, n in zip(piece.offset, piece.extent, strict=True))]
        assert piece.address == 80 + 8 * len(found)
        found += box.flatten()[slice(*piece.flat or (None,))].tolist()
    assert found == local.flatten()[5:61].tolist()

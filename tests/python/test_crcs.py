"""Conversions and loads check the CRCs of the zip entries that they use, however they go through them."""

import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import DeviceMesh, Shard, zeros

import optstate.torch as ost
from optstate import CorruptError
from optstate import open as open_checkpoint
from support.cli import optstate
from support.ranks import run_ranks
from support.tensors import assert_same_bits

MARK = b"\x7f\x7f\x7f\x7f"


def state_with_mark():
    weight = torch.zeros(1500, 2000, dtype=torch.int32)
    weight[1000, 1000] = int.from_bytes(MARK, "little")
    return weight


def damage(path):
    content = bytearray(path.read_bytes())
    content[content.index(MARK)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("target", ["native", "safetensors"])
@pytest.mark.parametrize(
    "views",
    [lambda w: [w], lambda w: [w.t()], lambda w: [w[:, 900:1100]], lambda w: [w[:1200], w[800:], w]],
    ids=["whole", "transposed", "columns", "overlapping"],
)
def test_a_flipped_bit_stops_it(views, target, tmp_path):
    source = tmp_path / "state.pt"
    torch.save({"views": views(state_with_mark())}, source)
    optstate("convert", source, tmp_path / "good", "--to", target)
    damage(source)
    for destination in ("good", "new"):
        complaint = optstate("convert", source, tmp_path / destination, "--to", target, "--force", status=2).stderr
        assert "state.pt" in complaint
        assert "CRC" in complaint
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good", "state.pt"]
    changes = optstate("diff", source, tmp_path / "good", "--ignore-crcs", status=1).stdout
    assert "views/0" in changes  # the old result stayed


def test_the_rest_of_a_damaged_file_can_be_rescued(tmp_path):
    source = tmp_path / "state.pt"
    torch.save({"bad": state_with_mark(), "good": torch.arange(9)}, source)
    damage(source)
    optstate("convert", source, tmp_path / "rest.safetensors", "--exclude", "bad")
    assert_same_bits(load_file(tmp_path / "rest.safetensors")["good"], torch.arange(9))
    optstate("convert", source, tmp_path / "all.safetensors", "--ignore-crcs")
    assert_same_bits(load_file(tmp_path / "all.safetensors")["bad"], torch.load(source)["bad"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_load_notices_a_flipped_bit_in_what_it_takes(tmp_path):
    source = tmp_path / "state.pt"
    torch.save({"bad": state_with_mark(), "good": torch.arange(9)}, source)
    damage(source)
    state = {"good": torch.zeros(9, dtype=torch.int64)}
    ost.load(state, source)
    assert_same_bits(state["good"], torch.arange(9))
    state["bad"] = state_with_mark()
    with pytest.raises(CorruptError, match=r"(?s)state\.pt.*CRC.*--ignore-crcs"):
        ost.load(state, source)
    with pytest.raises(dcp.CheckpointException, match="CRC"):
        dcp.load(state, storage_reader=ost.StorageReader(source))


def load_shards(good, bad, axis):
    extent, offset = [1500, 2000], [0, 0]
    extent[axis] //= dist.get_world_size()
    offset[axis] = extent[axis] * dist.get_rank()
    state = {"weight": ost.mark_shard(torch.zeros(extent, dtype=torch.int32), (1500, 2000), offset)}
    ost.load(state, good)
    with pytest.raises(CorruptError, match=r"bad\.pt.*CRC"):
        ost.load(state, bad)


@pytest.mark.parametrize("axis", [0, 1])
def test_ranks_that_each_read_a_part_of_an_entry_all_hear_of_its_damage(axis, tmp_path):
    for name in ("good.pt", "bad.pt"):
        torch.save({"weight": state_with_mark()}, tmp_path / name)
    damage(tmp_path / "bad.pt")
    run_ranks(4, load_shards, tmp_path / "good.pt", tmp_path / "bad.pt", axis)


def load_a_few_rows(sources):
    for source in sources:
        rows = ost.mark_shard(torch.zeros(2, 2000, dtype=torch.int32), (1500, 2000), (999 + 2 * dist.get_rank(), 0))
        with pytest.raises(CorruptError, match=rf"{source.name}.*CRC"):
            ost.load({"weight": rows}, source)


def test_an_entry_of_which_the_ranks_load_only_a_little_is_checked(tmp_path):
    sources = [tmp_path / f"{'x' * length}.pt" for length in (1, 70, 140)]  # the name moves the entry in its file
    for source in sources:
        torch.save({"weight": state_with_mark()}, source)
        damage(source)
    run_ranks(3, load_a_few_rows, sources)


def load_through_dcp(good, bad, in_pairs):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    group = pairs[dist.get_rank() // 2] if in_pairs else dist.group.WORLD
    mesh = DeviceMesh.from_group(group, "cpu")
    state = {"weight": zeros(1500, 2000, dtype=torch.int32, device_mesh=mesh, placements=[Shard(0)])}
    dcp.load(state, storage_reader=ost.StorageReader(good), process_group=group)
    assert_same_bits(state["weight"].to_local(), state_with_mark().chunk(mesh.size())[mesh.get_local_rank()])
    if not in_pairs or dist.get_rank() < 2:  # the other pair must not be needed
        with pytest.raises(dcp.CheckpointException, match="CRC"):
            dcp.load(state, storage_reader=ost.StorageReader(bad), process_group=group)


@pytest.mark.parametrize("in_pairs", [False, True])
def test_dcp_load_checks_on_all_ranks_or_on_a_group(in_pairs, tmp_path):
    for name in ("good.pt", "bad.pt"):
        torch.save({"weight": state_with_mark()}, tmp_path / name)
    damage(tmp_path / "bad.pt")
    run_ranks(4, load_through_dcp, tmp_path / "good.pt", tmp_path / "bad.pt", in_pairs)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def deflate(path):
    with zipfile.ZipFile(path) as stored:
        entries = {name: stored.read(name) for name in stored.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as packed:
        for name, data in entries.items():
            packed.writestr(name, data)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["torch", "deflated", "dcp"])
def test_open_refuses_any_part_of_a_damaged_entry_on_every_thread(form, tmp_path):
    state = {"before": torch.arange(9), "bad": state_with_mark(), "after": torch.arange(9)}
    path = tmp_path if form == "dcp" else tmp_path / "state.pt"
    dcp.save(state, checkpoint_id=path) if form == "dcp" else torch.save(state, path)
    if form == "deflated":
        deflate(path)
    damage(next(path.glob("*.distcp")) if form == "dcp" else path)

    def read(row):
        with pytest.raises(CorruptError, match=r"CRC"):
            checkpoint["bad"][row, -1]
        return checkpoint["before"][-1], checkpoint["after"][0]

    with open_checkpoint(path) as checkpoint, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, [0, 1000, 1499] * 3)) == [(8, 0)] * 9
    with open_checkpoint(path, check=False) as checkpoint:
        assert checkpoint["bad"][1000, 1000] == 0x7F7F7F7E


def test_open_checks_an_entry_once_and_only_if_it_is_read_from(tmp_path):
    weight = state_with_mark()
    torch.save({"read": weight, "other": weight.clone()}, tmp_path / "state.pt")
    with open_checkpoint(tmp_path / "state.pt") as checkpoint, ThreadPoolExecutor(4) as threads:
        before = bytes_read()
        rows = list(threads.map(checkpoint["read"].__getitem__, range(990, 1010)))
        assert weight.nbytes < bytes_read() - before < 1.2 * weight.nbytes
    assert [row.tolist() for row in rows] == weight[990:1010].tolist()


def test_diff_and_stats_check_what_they_read(tmp_path):
    good, bad = tmp_path / "good.pt", tmp_path / "bad.pt"
    for path in (good, bad):
        torch.save({"sound": torch.ones(3), "weight": state_with_mark().t()}, path)
    damage(bad)
    for command in (["diff", bad, bad], ["diff", good, bad], ["diff", bad, good], ["inspect", "--stats", bad]):
        assert re.search(r"bad\.pt.*CRC", optstate(*command, status=2).stderr)
        optstate(*command, "--include", "sound")
    assert "1 of 3000000 elements" in optstate("diff", good, bad, "--ignore-crcs", status=1).stdout

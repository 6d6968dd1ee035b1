"""Loads that fail halfway, ranks that see copies of a checkpoint, and how a load's work grows."""

import gc
import os
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import optstate
import optstate.torch as ost
from optstate.torch._checkpoint import unfinished
from support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def trained(kind=torch.optim.AdamW):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    state = {"model": model, "optimizer": kind(model.parameters())}
    model(torch.ones(64)).sum().backward()
    state["optimizer"].step()
    return state


def damage(path):
    for shard in path.glob("*.safetensors"):
        data = bytearray(shard.read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        data[start::64] = bytes(byte ^ 1 for byte in data[start::64])
        shard.write_bytes(data)


@pytest.fixture
def saves(tmp_path):
    for name in ("good", "bad"):
        ost.save(trained(), tmp_path / name)
    damage(tmp_path / "bad")
    return tmp_path


def assert_refused(call, *arguments, **options):
    with pytest.raises((optstate.StorageError, dcp.CheckpointException), match="did not finish"):
        call(*arguments, **options)


def fail(state, path):
    with pytest.raises(optstate.CorruptError):
        ost.load(state, path)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ost.AdamW])
def test_a_half_loaded_state_is_neither_saved_nor_stepped_until_it_is_loaded(kind, saves):
    state, other, out = trained(kind), trained(kind), saves / "out"
    model, optimizer = state.values()
    fail(state, saves / "bad")
    for part in (state, model, model[1], {"weights": model.state_dict()}, {"optimizer": optimizer}):
        assert_refused(ost.save, part, out)
    assert_refused(ost.async_save, state, out)
    for save in (dcp.save, dcp.async_save):
        assert_refused(save, {"model": model}, storage_writer=ost.StorageWriter(out))
    with ost.CheckpointManager(saves / "run") as manager:
        assert_refused(manager.save, state, 1)
    assert_refused(optimizer.step)
    assert_refused(torch.optim.SGD(model[0].parameters()).step)
    other["optimizer"].step()
    ost.save(other, out)

    ost.load(model, saves / "good")
    ost.save(model, out)
    assert_refused(optimizer.step)
    ost.load(state, saves / "good")
    optimizer.step()
    ost.save(state, out)


def test_only_what_is_loaded_again_is_cleared(saves):
    model = trained()["model"]
    fail(model, saves / "bad")
    ost.load(model, saves / "good", exclude="model/1.*", strict=False)
    assert_refused(ost.save, model.double(), saves / "out")
    model.load_state_dict({}, strict=False)
    assert_refused(ost.save, model, saves / "out")
    model.load_state_dict(trained()["model"].state_dict())
    ost.save(model, saves / "out")


def test_a_load_that_is_refused_before_it_reads_marks_nothing(saves):
    state = trained()
    with pytest.raises(optstate.MismatchError):
        ost.load(state | {"absent": 0}, saves / "bad")
    state["optimizer"].step()


def test_marks_die_with_the_state(saves):
    gc.collect()
    before = len(unfinished._marks)
    fail(trained(), saves / "bad")
    gc.collect()
    assert len(unfinished._marks) == before


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_object_that_raises_marks_the_state(error, tmp_path):
    class Failing:
        __slots__ = ("error",)

        def state_dict(self):
            return {"at": 1}

        def load_state_dict(self, _):
            if self.error:
                raise self.error

    state = trained() | {"loader": (loader := Failing())}
    ost.save(state, tmp_path)
    loader.error = error
    with pytest.raises(error):
        ost.load(state, tmp_path)
    assert_refused(state["optimizer"].step)
    assert_refused(ost.save, {"loader": loader}, tmp_path)
    loader.error = None
    ost.load(state, tmp_path)
    ost.save(state, tmp_path)


def test_the_storage_reader_marks_and_clears_too(saves):
    model = trained()["model"]
    with pytest.raises(dcp.CheckpointException):
        dcp.load({"model": model}, storage_reader=ost.StorageReader(saves / "bad"))
    assert_refused(ost.save, model, saves / "out")
    fail(model, saves / "bad")
    dcp.load({"model": model}, storage_reader=ost.StorageReader(saves / "good"))
    ost.save(model, saves / "out")


def on_hosts(path):
    rank = dist.get_rank()
    for load in (ost.load, lambda state, where: dcp.load(state, storage_reader=ost.StorageReader(where))):
        for name in ("native", "w.safetensors", "w.pt"):
            state = {"w": torch.zeros(99_999)}
            load(state, path / ("copy" if rank == 2 else "first") / name)
            assert torch.equal(state["w"], torch.arange(99_999.0))
            with pytest.raises((optstate.StorageError, dcp.CheckpointException), match="different saves"):
                load(state, path / ("other" if rank == 2 else "first") / name)
        state = {"w": torch.zeros(99_999)}
        with pytest.raises((optstate.CorruptError, dcp.CheckpointException)):
            load(state, path / ("bad" if rank == 2 else "first") / "native")
        assert_refused(ost.save, state, path / f"out{rank}", collective=False)


def test_ranks_load_copies_of_one_save_and_fail_together(tmp_path):
    for folder in (tmp_path / "first", tmp_path / "other"):
        weight = torch.arange(99_999.0)
        weight[54_321] += folder.name == "other"
        ost.save({"w": weight}, folder / "native")
        save_file({"w": weight}, folder / "w.safetensors")
        torch.save({"w": weight}, folder / "w.pt")
        for file in folder.iterdir():
            os.utime(file, (1, 1))
    for name in ("copy", "bad"):
        shutil.copytree(tmp_path / "first", tmp_path / name, copy_function=shutil.copy)
    damage(tmp_path / "bad" / "native")
    run_ranks(3, on_hosts, tmp_path)


def count_lines(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("kind", [torch.optim.AdamW, ost.AdamW])
def test_work_is_linear_in_modules_and_optimizers(kind, tmp_path):
    def lines(count):
        modules = {f"m{i}": nn.Linear(1, 1, bias=False) for i in range(count)}
        state = modules | {f"o{i}": kind(module.parameters()) for i, module in enumerate(modules.values())}
        state["tensors"] = [torch.ones(1) for _ in range(count)]
        return count_lines(lambda: ost.save(state, tmp_path)), count_lines(lambda: ost.load(state, tmp_path))

    lines(1)
    for few, many in zip(lines(20), lines(200), strict=True):
        assert many < 10.5 * few

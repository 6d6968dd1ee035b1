"""ost.async_save: snapshots, lazy copies and where errors surface."""

import subprocess
import sys
import threading

import pytest
import torch

import optstate
import optstate.torch as ost
from optstate.torch._checkpoint.save.lazy import LazyTensors
from support.training import assert_same_state, fresh, train, trained, whole_state


@pytest.fixture
def copy_gate(monkeypatch):
    """Until it is set, a lazy save does not count as copied."""
    gate, describe_changes = threading.Event(), LazyTensors.describe_changes
    monkeypatch.setattr(LazyTensors, "describe_changes", lambda lazy: gate.wait(60) and describe_changes(lazy))
    yield gate
    gate.set()


@pytest.mark.parametrize("snapshot", ["eager", "lazy"])
@pytest.mark.parametrize("tier", ["stock", "cpu", "nvme"])
def test_training_goes_on_and_the_save_holds_the_moment_of_the_call(tmp_path, snapshot, tier):
    options = {"stock": {}, "cpu": {}, "nvme": {"offload": "nvme", "offload_dir": tmp_path}}[tier]
    make = torch.optim.AdamW if tier == "stock" else ost.AdamW
    state, loaded = trained(make, **options) | {"history": [1]}, fresh(make, **options) | {"history": None}
    for _ in range(2):
        expected, history = whole_state(**state), list(state["history"])
        pending = ost.async_save(state, tmp_path / "saved", snapshot=snapshot)
        state["history"].append(2)
        train(state["model"], state["optimizer"])
        assert pending.result() == tmp_path / "saved"
        ost.load(loaded, tmp_path / "saved")
        assert_same_state(whole_state(**loaded), expected)
        assert loaded["history"] == history


@pytest.mark.parametrize("make", [torch.optim.AdamW, ost.AdamW])
def test_a_step_waits_for_a_lazy_copy(tmp_path, copy_gate, make):
    state = trained(make)
    pending = ost.async_save(state, tmp_path, snapshot="lazy")
    stepping = threading.Thread(target=state["optimizer"].step)
    stepping.start()
    stepping.join(0.1)
    assert stepping.is_alive()
    copy_gate.set()
    stepping.join()
    pending.result()


@pytest.mark.parametrize("change", [lambda p: p.detach()[3, 3].add_(1), lambda p: p.data.mul_(2)])
def test_a_parameter_changed_before_its_copy_fails_the_save(tmp_path, copy_gate, change):
    state = trained()
    ost.save({"n": 1}, tmp_path)
    pending = ost.async_save(state, tmp_path, snapshot="lazy")
    change(state["model"].up.weight)
    copy_gate.set()
    with pytest.raises(optstate.Error, match=r"changed before a lazy save had copied them:\n  model/up\.weight"):
        pending.result()
    assert list(optstate.open(tmp_path)) == ["n"]


def test_a_normal_exit_waits_and_a_forked_child_does_not(tmp_path):
    script = """
import os, sys, torch, optstate.torch as ost
ost.async_save({"t": torch.nn.Parameter(torch.ones(1 << 22))}, sys.argv[1], snapshot="lazy")
if os.fork() == 0:
    ost.async_save({"n": 1}, sys.argv[2]).result()
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a", tmp_path / "b"], check=True, stdout=subprocess.PIPE)
    assert optstate.open(tmp_path / "a")["t"][...].sum() == 1 << 22
    assert optstate.open(tmp_path / "b")["n"] == 1


def test_a_snapshot_larger_than_the_cache_holds_every_byte(tmp_path):
    """It is copied in whole cache lines, with odd bytes at both ends."""
    whole = torch.randint(256, (40 << 20,), dtype=torch.uint8)
    state = {"large": whole[3:-2], "columns": whole[:90000].view(9, -1)[:, 5:], "short": whole[1:4098]}
    ost.async_save(state, tmp_path).result()
    loaded = dict.fromkeys(state)
    ost.load(loaded, tmp_path)
    for name, tensor in state.items():
        assert torch.equal(loaded[name], tensor), name

"""The stand-in device catches each wait that is taken out of the library, and counts what a real one does not show."""

import contextlib
import importlib
import inspect
import subprocess
import sys

import pytest
import torch

import optstate.torch as ost
from gpu import test_loading, test_staging
from optstate.torch._checkpoint.load import targets
from optstate.torch._core import staging
from support.paths import ROOT
from support.sharing import random_weights
from support.stand_in import StandIn

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="hide the real GPU with CUDA_VISIBLE_DEVICES=")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "SLOT_BYTES", test_loading.SLOT_BYTES)
    ost.save({"model": random_weights(0)}, tmp_path)
    return tmp_path


def nothing(*_):
    pass


def take_at_once(slots):
    if len(slots._in_flight) < targets.SLOTS:
        return staging.host_buffer([slots._slot_bytes], torch.uint8, [slots._device])
    return slots._in_flight.pop(0)[0]


def unpin_at_once(pages):
    torch.cuda.cudart().cudaHostUnregister(pages.pinned[0])


FAULTS = [
    (staging.Fence, "wait", nothing, test_staging.test_a_download_follows_the_current_stream),
    (staging.Fence, "_order", nothing, test_staging.test_a_download_follows_the_current_stream),
    (staging.Fence, "_order", nothing, test_staging.test_another_thread_downloads_behind_a_fence),
    (staging.Fence, "_order", nothing, test_staging.test_an_upload_is_not_overwritten_by_earlier_work),
    (staging.Fence, "_order", nothing, test_loading.test_a_load_goes_through_two_slots),
    (staging.Fence, "__or__", lambda _, last: last, test_staging.test_one_fence_covers_every_device),
    (
        staging.Fence,
        "order_current_streams",
        nothing,
        test_staging.test_a_write_that_is_ordered_behind_a_download_does_not_show,
    ),
    (staging, "borrow", nothing, test_staging.test_a_tensor_that_is_freed_during_its_download_arrives),
    (
        staging._Registered,
        "__del__",
        unpin_at_once,
        test_staging.test_pinned_memory_that_is_dropped_outlives_its_upload,
    ),
    (targets.Slots, "take", take_at_once, test_loading.test_a_load_goes_through_two_slots),
    (targets.Slots, "wait", nothing, test_loading.test_any_stream_may_use_what_has_been_loaded),
]


@pytest.mark.parametrize(("owner", "name", "fault", "test"), FAULTS, ids=lambda each: getattr(each, "__name__", each))
def test_a_missing_wait_is_caught(owner, name, fault, test, saved, monkeypatch):
    for outcome in (contextlib.nullcontext(), pytest.raises(AssertionError)):
        with outcome, StandIn() as gpu:
            test(*[gpu, saved][: len(inspect.signature(test).parameters)])
        monkeypatch.setattr(owner, name, fault)


def test_a_load_reads_while_the_last_slot_is_being_copied(saved, monkeypatch):
    requests_into, in_flight = targets.requests_into, []
    with StandIn() as gpu:
        monkeypatch.setattr(
            targets, "requests_into", lambda *both: in_flight.append(bool(gpu.pending())) or requests_into(*both)
        )
        ost.load({"model": random_weights(9).to(gpu.device)}, saved)
    assert in_flight == [False] + [True] * 15


def test_only_calls_that_block_count_as_synchronisations():
    with StandIn() as gpu:
        local = torch.ones(8, device="cuda") * 2
        host = staging.staging_for(local)
        copied = staging.download([staging.Copy(local, host)])
        copied.order_current_streams()
        assert (gpu.syncs, gpu.bytes_down, gpu.pinned_bytes, copied.is_reached()) == (0, 32, 32, False)
        blocking = [copied.wait, local.cpu, local[0].item, local.nonzero, host.cuda, torch.cuda.synchronize]
        for count, call in enumerate(blocking, 1):
            call()
            assert gpu.syncs == count


def test_pytorch_pins_where_the_driver_will_not_register_pages():
    with StandIn() as gpu:
        gpu.runtime.can_register = False
        test_staging.test_a_download_follows_the_current_stream(gpu)
        assert gpu.pinnings == 1


def test_the_gpu_benchmark_runs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    benchmark = importlib.import_module("bench_gpu")
    monkeypatch.delenv("OPTSTATE_STAND_IN", raising=False)
    assert benchmark.run() == []
    monkeypatch.setenv("OPTSTATE_STAND_IN", "1")
    assert [round(1 / result.target, 2) for result in benchmark.run() if result.ratio > 0] == [1.15, 1.2, 1.3]


@pytest.mark.parametrize("target", [["test-gpu"], ["bench", "BENCH=gpu"]])
def test_without_a_gpu_make_reports_a_skip(target, monkeypatch):
    monkeypatch.delenv("OPTSTATE_STAND_IN", raising=False)
    made = subprocess.run(["make", *target, f"PYTHON={sys.executable}"], cwd=ROOT, capture_output=True, text=True)
    assert made.returncode == 0 and "SKIPPED" in made.stdout

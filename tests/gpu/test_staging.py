"""Each test here fails without one of staging's waits, which tests/python/test_stand_in.py shows."""

import threading

import pytest
import torch

from optstate.torch._core import staging
from support.tensors import assert_same_bits

ELEMS = 1 << 12


def late(gpu, number):
    """A tensor whose elements the current stream has yet to write."""
    local = torch.zeros(ELEMS, device=gpu.device)
    torch.cuda.synchronize()
    gpu.keep_busy()
    return local.add_(number)


def slow_lane(gpu, lane):
    with staging.side_stream(gpu.device, lane=lane):
        gpu.keep_busy()


def test_a_download_follows_the_current_stream(gpu):
    host = staging.staging_for(torch.empty(ELEMS, device=gpu.device))
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        local = late(gpu, 7)
        staging.download([staging.Copy(local, host)]).wait()
    assert host.eq(7).all()


def test_another_thread_downloads_behind_a_fence(gpu):
    host = staging.staging_for(torch.empty(ELEMS, device=gpu.device))
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        local, written = late(gpu, 7), staging.fence([gpu.device])
    thread = threading.Thread(target=lambda: staging.download([staging.Copy(local, host)], written).wait())
    thread.start()
    thread.join()
    assert host.eq(7).all()


def test_a_write_that_is_ordered_behind_a_download_does_not_show(gpu):
    local = late(gpu, 7)
    host = staging.staging_for(local)
    slow_lane(gpu, "down")
    copied = staging.download([staging.Copy(local, host)])
    copied.order_current_streams()
    local.add_(1)
    copied.wait()
    assert host.eq(7).all() and local.eq(8).all()


def test_a_tensor_that_is_freed_during_its_download_arrives(gpu):
    local = late(gpu, 7)
    host = staging.staging_for(local)
    slow_lane(gpu, "down")
    copied = staging.download([staging.Copy(local, host)])
    del local
    other = torch.full([ELEMS], 3.0, device=gpu.device)
    copied.wait()
    assert host.eq(7).all() and other.eq(3).all()


def test_an_upload_is_not_overwritten_by_earlier_work(gpu):
    host = staging.staging_for(torch.empty(ELEMS, device=gpu.device)).fill_(5)
    local = late(gpu, 7)
    staging.upload([staging.Copy(local, host)]).wait()
    assert local.eq(5).all()


def test_pinned_memory_that_is_dropped_outlives_its_upload(gpu):
    local = late(gpu, 7)
    host = staging.staging_for(local).fill_(5)
    slow_lane(gpu, "up")
    sent = staging.upload([staging.Copy(local, host)])
    del host
    sent.wait()
    assert local.eq(5).all()


VIEWS = {
    "transposed": lambda whole: whole.permute(2, 0, 1),
    "with gaps": lambda whole: whole[1:, ::2, 3:],
    "one column": lambda whole: whole[0, :, 1],
    "conjugated": lambda whole: whole.conj(),
    "one element": lambda whole: whole[1, 2, 3],
    "empty": lambda whole: whole[:0],
}


@pytest.mark.parametrize("name", VIEWS)
def test_any_stretch_of_a_view_goes_both_ways(gpu, name, monkeypatch):
    monkeypatch.setattr(staging, "SCRATCH_BYTES", 100)
    whole = torch.randn(4, 5, 7, dtype=torch.complex64)
    on_device, view = whole.to(gpu.device), VIEWS[name]
    flat = view(whole).resolve_conj().reshape(-1).clone()
    begin, end = len(flat) // 3, len(flat) - len(flat) // 5
    host = staging.staging_for(view(on_device)).view(-1)[begin:end]
    staging.download([staging.Copy(view(on_device), host, begin)]).wait()
    assert_same_bits(host, flat[begin:end])
    flat[begin:end] = host.mul_(2)
    view(whole).copy_(flat.view(view(whole).shape))
    staging.upload([staging.Copy(view(on_device), host, begin)]).wait()
    assert_same_bits(on_device.cpu(), whole)


def test_one_fence_covers_every_device(gpu):
    tensors = [torch.full([ELEMS], 1.0 + index, device=f"cuda:{index}") for index in range(torch.cuda.device_count())]
    hosts = staging.PinnedBuffer().lay_out([(ELEMS, torch.float32)] * len(tensors), gpu.device)
    staging.download(map(staging.Copy, tensors, hosts)).wait()
    assert [host.unique().tolist() for host in hosts] == [[1.0 + index] for index in range(len(tensors))]


def test_a_buffer_is_pinned_once_and_not_rounded_up(gpu):
    buffer, size = staging.PinnedBuffer(), (1 << 20) + 4096
    first = buffer.reserve(size, gpu.device)
    assert first.is_pinned() and first.untyped_storage().nbytes() == size
    assert buffer.reserve(size - 100, gpu.device).data_ptr() == first.data_ptr()
    del first
    assert buffer.reserve(size // 2, gpu.device).untyped_storage().nbytes() == size // 2
    buffer.release()
    assert gpu.is_real or (gpu.pinnings, gpu.peak_pinned_bytes, gpu.pinned_bytes) == (2, size, 0)

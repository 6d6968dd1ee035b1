"""Copies between a device and pinned host memory, for the tensors that the library cannot reach.

Every call may be made from any thread, and acts on the device of the tensor, whichever is the current one.
"""

import contextlib
import itertools
import mmap
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

ALIGNMENT = 64
SCRATCH_BYTES = 32 << 20  # of the device memory through which a tensor that is not contiguous is copied
ASYNCHRONOUS = ("cuda", "xpu")  # devices that copy to and from pinned memory in the background
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_side_streams: dict[tuple[torch.device, str], Any] = {}


def needs_staging(local: torch.Tensor) -> bool:
    return not local.is_cpu or local.is_conj() or local.is_neg()


def has_streams(local: torch.Tensor) -> bool:
    """If not, only the caller's thread copies it, and whole: XLA would compile a program for each part."""
    return local.is_cpu or local.device.type in ASYNCHRONOUS


def step_needs_staging(weights: Iterable[torch.Tensor]) -> bool:
    return os.environ.get("OPTSTATE_STAGING") == "1" or any(map(needs_staging, weights))


def _runtime(device: torch.device) -> Any:
    """torch.cuda, or its like."""
    return getattr(torch, device.type)


# Pinned memory


class _Registered(mmap.mmap):
    """Pages pinned where they are. They are mapped as shared, so a fork neither copies nor moves them."""

    pinned: tuple[int, torch.device, int] | None = None  # the address, the device and the process

    def __del__(self) -> None:
        # At exit CUDA may be gone, and a forked child must not call it.
        with contextlib.suppress(Exception):
            if self.pinned and self.pinned[2] == os.getpid():
                for (device, _), stream in list(_side_streams.items()):
                    with _runtime(device).device(device):
                        stream.synchronize()  # PyTorch does not know of these pages, so it would not wait
                with torch.cuda.device(self.pinned[1]):
                    torch.cuda.cudart().cudaHostUnregister(self.pinned[0])


def _registered(size: int, device: torch.device) -> torch.Tensor | None:
    pages = _Registered(-1, size)
    buffer = torch.frombuffer(pages, dtype=torch.uint8)
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, _PORTABLE)) == 0:
            pages.pinned = buffer.data_ptr(), device, os.getpid()
            return buffer
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)  # CUDA reports the failure again at this thread's next kernel
    return None


def staging_for(local: torch.Tensor) -> torch.Tensor:
    """A new contiguous host tensor like `local`, pinned for its device. Pinning is slow, so keep it.

    It pins the exact size: PyTorch's own allocator rounds up to a power of two, and never gives memory back.
    """
    device, size = local.device, local.numel() * local.element_size()
    with torch.inference_mode(False):
        if device.type == "cuda" and size and (buffer := _registered(size, device)) is not None:
            return buffer.view(local.dtype).view(local.shape)
        return host_buffer(local.shape, local.dtype, [device])


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class PinnedBuffer:
    """One buffer that is used again. Its user sees to it that the copies of one use are over before the next."""

    def __init__(self) -> None:
        self._bytes: torch.Tensor | None = None
        self._device_type = ""

    @property
    def nbytes(self) -> int:
        return 0 if self._bytes is None else self._bytes.nbytes

    def reserve(self, size: int, device: torch.device) -> torch.Tensor:
        """`size` bytes. It pins anew only if it has too few, or over a tenth too many."""
        if self._bytes is None or not size <= self.nbytes <= size + size // 10 or device.type != self._device_type:
            self.release()
            self._bytes = staging_for(torch.empty((), dtype=torch.uint8, device=device).expand(size))
            self._device_type = device.type
        return self._bytes[:size]

    def lay_out(self, parts: Sequence[tuple[int, torch.dtype]], device: torch.device) -> list[torch.Tensor]:
        """A flat tensor for each (elements, dtype), one after another."""
        starts = list(itertools.accumulate((aligned(elems * dtype.itemsize) for elems, dtype in parts), initial=0))
        whole = self.reserve(starts.pop(), device)
        return [
            whole[start : start + elems * dtype.itemsize].view(dtype)
            for start, (elems, dtype) in zip(starts, parts, strict=True)
        ]

    def release(self) -> None:
        """The memory goes with its last view."""
        self._bytes = None


# Streams and events


class Fence:
    """A point in some streams, which is reached when all that was queued there before it has run."""

    def __init__(self, events: Iterable[tuple[torch.device, Any]] = ()) -> None:
        self._events = tuple(events)

    def __or__(self, other: "Fence") -> "Fence":
        return Fence(self._events + other._events)

    def wait(self) -> None:
        """Blocks this thread, without the GIL."""
        for device, event in self._events:
            with _runtime(device).device(device):  # or else a new thread would make a context on device 0
                event.synchronize()

    def order_current_streams(self) -> None:
        """What this thread queues on the fence's devices from now on runs after it. The host does not wait."""
        for device, event in self._events:
            with _runtime(device).device(device):
                _runtime(device).current_stream(device).wait_event(event)

    def is_reached(self) -> bool:
        for device, event in self._events:
            with _runtime(device).device(device):
                if not event.query():
                    return False
        return True

    def _order(self, stream: Any) -> None:
        for _, event in self._events:
            stream.wait_event(event)


def fence(devices: Iterable[torch.device]) -> Fence:
    """Behind what is queued on this thread's current streams. Another thread has other current streams."""
    events = []
    for device in devices:
        if device.type in ASYNCHRONOUS:
            runtime = _runtime(device)
            event = runtime.Event(blocking=True) if device.type == "cuda" else runtime.Event()  # it sleeps, not spins
            with runtime.device(device):
                event.record(runtime.current_stream(device))
            events.append((device, event))
    return Fence(events)


@contextlib.contextmanager
def side_stream(device: torch.device, after: Fence | None = None, lane: str = "down") -> Iterator[None]:
    """Queues the work inside on a side stream, behind `after`, or else behind the current stream.

    A lane is one stream: its work runs in order, and beside that of other lanes. `fence` inside marks the work so far.
    Pass each tensor from outside to `borrow`.
    """
    if device.type not in ASYNCHRONOUS:
        yield
        return
    runtime = _runtime(device)
    with runtime.device(device):
        stream = _side_streams.get((device, lane)) or _side_streams.setdefault((device, lane), runtime.Stream(device))
        (fence([device]) if after is None else after)._order(stream)
        with runtime.stream(stream):
            yield


def borrow(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Keeps their memory from being given out again until the current stream is done with it."""
    if device.type in ASYNCHRONOUS:
        stream = _runtime(device).current_stream(device)
        for local in tensors:
            local.record_stream(stream)


# Copies on side streams


class Copy(NamedTuple):
    """Between all of `host` and as many elements of `local`, from `begin` on in row-major order."""

    local: torch.Tensor  # of any strides
    host: torch.Tensor  # contiguous, and of the same dtype
    begin: int = 0


def flat_parts(local: torch.Tensor, begin: int, end: int, most: int) -> Iterator[torch.Tensor]:
    """Views of at most `most` elements each, which in order make up the elements [begin, end) in row-major order."""
    if begin >= end:
        return
    if local.dim() <= 1 or local.is_contiguous():
        flat = local if local.dim() == 1 else local.view(-1)
        yield from (flat[start : min(start + most, end)] for start in range(begin, end, most))
        return
    row_elems = local.numel() // len(local)
    while begin < end:
        row, within = divmod(begin, row_elems)
        if rows := 0 if within else min(end - begin, most) // row_elems:
            yield local[row : row + rows]
            begin += rows * row_elems
        else:
            stop = min(row_elems, within + end - begin)
            yield from flat_parts(local[row], within, stop, most)
            begin += stop - within


def _queue(copy: Copy, is_download: bool, non_blocking: bool) -> None:
    local, host, begin = copy
    elems = host.numel()
    if local.dtype != host.dtype or not host.is_contiguous() or not 0 <= begin <= local.numel() - elems:
        raise ValueError(f"a host buffer of {elems} {host.dtype} does not fit {list(local.shape)} {local.dtype}")
    if local.is_contiguous() and not (local.is_conj() or local.is_neg()):
        if begin or local.shape != host.shape:
            local, host = local.view(-1)[begin : begin + elems], host.view(-1)
        (host if is_download else local).copy_(local if is_download else host, non_blocking=non_blocking)
        return
    # Left to itself, PyTorch would copy the whole tensor on the device, and conjugate on the host before it arrives.
    most, host, done = max(SCRATCH_BYTES // local.element_size(), 1), host.view(-1), 0
    scratch = local.new_empty(min(most, elems))
    for part in flat_parts(local, begin, begin + elems, most):
        dense, there = scratch[: part.numel()], host[done : done + part.numel()]
        if is_download:
            dense.view(part.shape).copy_(part)
            there.copy_(dense, non_blocking=non_blocking)
        else:
            dense.copy_(there, non_blocking=non_blocking)
            part.copy_(dense.view(part.shape))
        done += part.numel()


def _transfer(copies: Iterable[Copy], after: Fence | None, lane: str, is_download: bool) -> Fence:
    by_device: dict[torch.device, list[Copy]] = {}
    for copy in copies:
        by_device.setdefault(copy.local.device, []).append(copy)
    done = Fence()
    for device, own in by_device.items():
        # Only in inference mode may both parameters and inference tensors be written.
        with side_stream(device, after, lane), torch.inference_mode():
            borrow((copy.local for copy in own), device)
            try:
                for copy in own:
                    _queue(copy, is_download, device.type in ASYNCHRONOUS)
            except BaseException:
                (done | fence([device])).wait()  # the caller gets no fence to wait for
                raise
            done |= fence([device])
    return done


def download(copies: Iterable[Copy], after: Fence | None = None, lane: str = "down") -> Fence:
    """Starts copies to the host, as `side_stream` orders them. Until the fence, leave both sides alone."""
    return _transfer(copies, after, lane, is_download=True)


def upload(copies: Iterable[Copy], after: Fence | None = None, lane: str = "up") -> Fence:
    """As `download`, to the device."""
    return _transfer(copies, after, lane, is_download=False)


def spread(copies: Iterable[Copy]) -> None:
    """As `upload`, on the current stream, where each `host` is part of a buffer on a device."""
    with torch.inference_mode():
        for copy in copies:
            _queue(copy, is_download=False, non_blocking=False)


# Copies on the current stream, for small tensors that are needed at once


def host_buffer(shape: Sequence[int], dtype: torch.dtype, devices: Collection[torch.device]) -> torch.Tensor:
    """PyTorch keeps pinned memory for reuse, so a later call pins nothing anew."""
    for device in devices:
        if device.type in ASYNCHRONOUS:
            with _runtime(device).device(device):
                return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    return torch.empty(shape, dtype=dtype, device="cpu")


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    non_blocking = (source if target.is_cpu else target).device.type in ASYNCHRONOUS
    target.copy_(source.resolve_conj().resolve_neg(), non_blocking=non_blocking)


def wait_for_copies(devices: Collection[torch.device]) -> None:
    fence(devices).wait()


class Downloads:
    """Copies to the host that overlap each other."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()

    def start(self, local: torch.Tensor) -> torch.Tensor:
        self._devices.add(local.device)
        buffer = host_buffer(local.shape, local.dtype, [local.device])
        start_copy(buffer, local.detach())
        return buffer

    def wait(self) -> None:
        wait_for_copies(self._devices)

"""What a background save has borrowed: a step waits for it, and any other change to it fails the save."""

import operator
import threading
from typing import Any

import torch

from optstate import _native
from optstate.torch._checkpoint.objects import listed
from optstate.torch._checkpoint.save.layout import Layout
from optstate.torch._core import staging
from optstate.torch._core.placement import box_place, tensor_pieces

SAMPLE_ELEMS = 512  # of a tensor on a device
_HASH_BYTES = 8  # of sample_ranges
_version_of, _nbytes_of = operator.attrgetter("_version"), operator.attrgetter("nbytes")


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(_version_of, tensors))
    except RuntimeError:  # an inference tensor has none
        return list(map(_version, tensors))


class _HostSamples:
    def __init__(self, indices: list[int], locals_: list[torch.Tensor]) -> None:
        self._strided = [(i, locals_[i]) for i in indices if not locals_[i].is_contiguous()]
        self._dense = sorted(set(indices).difference(i for i, _ in self._strided)) if self._strided else indices
        dense = list(map(locals_.__getitem__, self._dense))
        self._ranges = list(map(torch.Tensor.data_ptr, dense)), list(map(_nbytes_of, dense))
        self._before = self._take()

    def _take(self) -> tuple[bytes, list[bytes]]:
        pieces = (tensor_pieces(local, box_place(tuple(local.shape)))[0] for _, local in self._strided)
        return _native.sample_ranges(*self._ranges), list(map(_native.sample, pieces))

    def changed(self) -> list[int]:
        if (after := self._take()) == self._before:
            return []
        before, now = (
            [hashes[at : at + _HASH_BYTES] for at in range(0, len(hashes), _HASH_BYTES)] + samples
            for hashes, samples in (self._before, after)
        )
        indices = [*self._dense, *(i for i, _ in self._strided)]
        return [i for i, old, new in zip(indices, before, now, strict=True) if old != new]


def _sample_of(local: torch.Tensor) -> torch.Tensor:
    """A view. An odd step does not stay in one column."""
    while local.dim() > 1 and not local.is_contiguous():
        local = local[len(local) // 2]
    elems, stride = local.numel(), local.stride(0) if local.dim() == 1 else 1
    step = elems // SAMPLE_ELEMS | 1
    return local.as_strided([-(-elems // step)], [step * stride])


class _DeviceSamples:
    """Of tensors of one device and dtype. They are taken in the stream's order, and the host does not wait for them."""

    def __init__(self, indices: list[int], locals_: list[torch.Tensor]) -> None:
        self._indices, self._views = indices, [_sample_of(locals_[i]) for i in indices]
        self._before = torch.cat(self._views)
        self._differs: torch.Tensor | None = None

    def compare(self, after: staging.Fence) -> staging.Fence:
        device = self._before.device
        with staging.side_stream(device, after):
            self._differs = torch.cat(self._views).view(torch.uint8) != self._before.view(torch.uint8)
            return staging.fence([device])

    def changed(self) -> list[int]:
        """Once the comparison has run."""
        if self._differs is None:
            return []
        with staging.side_stream(self._before.device, staging.Fence()):
            differs = self._differs.cpu().numpy()
        if not differs.any():
            return []
        parts = torch.from_numpy(differs).split([view.nbytes for view in self._views])
        return [i for i, part in zip(self._indices, parts, strict=True) if part.any()]


class LazyTensors:
    """The version of a tensor misses a write through `.data`, and one that is still going on; a sample seldom does."""

    def __init__(self, is_on_host: bool) -> None:
        """`is_on_host` tells that it borrows memory of the host besides the tensors that it watches."""
        self._is_on_host = is_on_host
        self._layout: Layout | None = None
        self._indices: list[int] = []
        self._counted: list[torch.Tensor] = []  # the watched tensors, and then their local ones
        self._versions: list[int] = []
        self._moved: list[int] | None = None
        self._samples: _HostSamples | None = None
        self._device_samples: list[_DeviceSamples] = []
        self._lock = threading.Lock()
        self._fence = staging.Fence()
        self._queued, self._copied = threading.Event(), threading.Event()

    def watch(self, layout: Layout, tensors: list[torch.Tensor], locals_: list[torch.Tensor]) -> None:
        """`locals_` are aliases, which share their versions with the local tensors."""
        self._layout, self._indices = layout, layout.lazy_on_host + layout.lazy_staged
        self._is_on_host |= bool(layout.lazy_on_host)
        self._counted = [*map(tensors.__getitem__, self._indices), *map(locals_.__getitem__, self._indices)]
        self._versions = _versions(self._counted)
        self._samples = _HostSamples(layout.lazy_on_host, locals_)
        groups: dict[object, list[int]] = {}
        for i in layout.lazy_staged:
            groups.setdefault((locals_[i].device, locals_[i].dtype), []).append(i)
        self._device_samples = [_DeviceSamples(indices, locals_) for indices in groups.values()]

    def note_queued(self, reads: staging.Fence) -> None:
        """`reads` is behind all that the save does with the tensors on their devices."""
        self._fence = reads
        for samples in self._device_samples:
            self._fence |= samples.compare(reads)
        self._queued.set()

    def wait(self) -> None:
        """Before a change. For tensors on a device, only the current stream waits until they are copied."""
        self._queued.wait()
        if self._is_on_host:
            self._copied.wait()
        elif not self._copied.is_set():
            self._moved_versions()
            self._fence.order_current_streams()

    def _moved_versions(self) -> list[int]:
        """They are looked at once: when the copies are done, or when the stream is told to wait for them."""
        with self._lock:
            if self._moved is None:
                now = _versions(self._counted)
                versions = zip(self._indices * 2, self._versions, now, strict=True)
                self._moved = [] if now == self._versions else [i for i, old, new in versions if old != new]
            return self._moved

    def describe_changes(self) -> str | None:
        """Once the host's memory is copied."""
        if self._layout is None or self._samples is None:
            return None
        self._fence.wait()
        changed = {*self._moved_versions(), *self._samples.changed()}
        changed.update(i for samples in self._device_samples for i in samples.changed())
        if not changed:
            return None
        names = list(dict.fromkeys(self._layout.entries[i].name for i in sorted(changed)))
        return (
            f"these tensors changed before a lazy save had copied them:{listed(names, 10)}\n"
            'Change parameters only in optimizer.step(), which waits for the copy, or use snapshot="eager".'
        )

    def give_back(self) -> None:
        try:
            self._fence.wait()
        finally:
            self._copied.set()
            self._queued.set()

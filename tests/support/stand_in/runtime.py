"""What stands in for torch.cuda: devices, streams, events and pinned memory."""

import contextlib
import threading
import weakref

import torch

from support.stand_in.streams import Scheduler

DEVICES = 2
_pinned = {}  # the size at each address. A buffer that is kept for reuse outlives one stand-in.


def is_pinned(tensor):
    address = tensor.untyped_storage().data_ptr()
    return tensor.is_cpu and any(start <= address < start + size for start, size in list(_pinned.items()))


class Stream:
    def __init__(self, runtime, index):
        self._runtime, self.device = runtime, torch.device("cuda", index)
        self.queue = runtime.scheduler.new_queue()

    def wait_event(self, event):
        self._runtime.scheduler.add(self.queue, behind=event.point)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event(self._runtime)
        event.record(self)
        return event

    def synchronize(self):
        self._runtime.scheduler.wait(self.queue)


class Event:
    def __init__(self, runtime):
        self._runtime, self.point, self._was_asked = runtime, None, False

    def record(self, stream=None):
        queue = (stream or self._runtime.current_stream()).queue
        with self._runtime.scheduler.lock:
            self.point, self._was_asked = (queue, queue.end), False

    def wait(self, stream=None):
        (stream or self._runtime.current_stream()).wait_event(self)

    def synchronize(self):
        if self.point:
            self._runtime.scheduler.wait(*self.point)

    def query(self):
        """Work that is left runs when it is asked after the second time, so that polling ends."""
        if self.point and self._was_asked:
            self._runtime.scheduler.run(*self.point)
        self._was_asked = True
        return not self.point or self.point[0].done >= self.point[1]


class _Current(threading.local):
    def __init__(self):
        self.index, self.streams = 0, {}


class Runtime:
    def __init__(self):
        self.scheduler = Scheduler()
        self.faults = []
        self.pinned_bytes = self.peak_pinned_bytes = self.pinnings = 0
        self.can_register = True
        self.tell_pytorch = None  # of a change of the current device
        self._own_pinned = set()
        self._current = _Current()
        self._default_streams = [Stream(self, index) for index in range(DEVICES)]

    def index_of(self, device=None):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self._current.index if index is None or index < 0 else index

    def set_device(self, device):
        self._current.index = self.index_of(device)
        self.tell_pytorch(self._current.index)

    @contextlib.contextmanager
    def device(self, device):
        before = self._current.index
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def default_stream(self, device=None):
        return self._default_streams[self.index_of(device)]

    def current_stream(self, device=None):
        return self._current.streams.get(self.index_of(device)) or self.default_stream(device)

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream(stream.device)
        self._current.streams[stream.device.index] = stream
        try:
            with self.device(stream.device):
                yield
        finally:
            self._current.streams[stream.device.index] = before

    def synchronize(self, device=None):
        with self.scheduler.lock:
            self.scheduler.syncs += 1
            for queue in sorted(self.scheduler.queues, key=lambda q: -q.work[-1].serial if q.work else 0):
                self.scheduler.run(queue)

    def _pin(self, address, size):
        with self.scheduler.lock:
            _pinned[address] = size
            self._own_pinned.add(address)
            self.pinnings += 1
            self.pinned_bytes += size
            self.peak_pinned_bytes = max(self.peak_pinned_bytes, self.pinned_bytes)

    def _unpin(self, address):
        with self.scheduler.lock:
            size = _pinned.pop(address, 0)
            if address in self._own_pinned:
                self._own_pinned.remove(address)
                self.pinned_bytes -= size
            return size

    def pin(self, tensor):
        """As PyTorch's allocator, which rounds up to a power of two."""
        if size := tensor.untyped_storage().nbytes():
            block = torch.full([1 << (size - 1).bit_length()], 0xFF, dtype=torch.uint8, device="cpu").untyped_storage()
            self._pin(block.data_ptr(), block.nbytes())
            weakref.finalize(block, self._unpin, block.data_ptr())
            tensor.set_(block, 0, tensor.shape, tensor.stride())
        return tensor

    def cudaHostRegister(self, address, size, flags):
        if not self.can_register:
            return 801  # cudaErrorNotSupported
        self._pin(address, size)
        return 0

    def cudaHostUnregister(self, address):
        size = self._unpin(address)
        if any(address <= copy.address < address + size for copy in self.scheduler.pending()):
            self.faults.append("pinned memory was freed while a copy was queued")
            self.synchronize()
        return 0

    def functions(self):
        """By their names in torch.cuda."""
        own = ("set_device", "device", "default_stream", "current_stream", "stream", "synchronize")
        seeds = [torch.zeros(16, dtype=torch.uint8, device="cpu") for _ in range(DEVICES)]
        return {name: getattr(self, name) for name in own} | {
            "Stream": lambda device=None, priority=0: Stream(self, self.index_of(device)),
            "Event": lambda **options: Event(self),
            "cudart": lambda: self,
            "current_device": self.index_of,
            "device_count": lambda: DEVICES,
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "get_rng_state": lambda device="cuda": seeds[self.index_of(device)].clone(),
            "set_rng_state": lambda state, device="cuda": seeds[self.index_of(device)].copy_(state),
            "manual_seed_all": lambda seed: None,
            "_lazy_init": lambda: None,
        }

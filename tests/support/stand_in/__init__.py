"""Two CUDA devices for a PyTorch that has none, or was built without CUDA. Their work completes late and out of order.

Inside `with StandIn():`, tensors on "cuda" are plain tensors, and torch.cuda has streams, events and pinned memory.
Code that lacks a wait reads garbage. `backward()` does not work, since PyTorch's engine asks the real driver.
"""

import contextlib
import ctypes
import functools
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._device import _device_constructors

from optstate.torch._core import staging
from support.stand_in import nccl
from support.stand_in.kernels import Kernels
from support.stand_in.runtime import Runtime, is_pinned

_CUDA = 1  # c10::DeviceType
_SET_DEVICE = 3  # among the virtual methods of c10::impl::DeviceGuardImplInterface


@contextlib.contextmanager
def _device_guard():
    """Installs the guard of PyTorch's fake tensors, and gives the function that sets its current device.

    PyTorch switches devices through a table of C++ objects. It puts that guard in the place of one that has no devices.
    """
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    real = guards[_CUDA]
    zero = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    methods = (type(zero) * 64)(*[zero] * 64)
    without_devices = ctypes.pointer(methods)
    guards[_CUDA] = ctypes.addressof(without_devices)
    try:
        torch._C._ensureCUDADeviceGuardSet()
        assert guards[_CUDA] != ctypes.addressof(without_devices)
        method = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint16)
        set_device = ctypes.cast(guards[_CUDA], ctypes.POINTER(ctypes.POINTER(method)))[0][_SET_DEVICE]
        yield lambda index: set_device(guards[_CUDA], index << 8 | _CUDA)
    finally:
        guards[_CUDA] = real


@functools.cache
def _built_in_operators():
    """Those for which a build with CUDA has kernels, which the dispatcher would prefer to a fallback."""
    names = (name.partition("::") for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"))
    parts = (name.partition(".") for space, _, name in names if space == "aten" and name not in ("copy_", "_to_copy"))
    return [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts]


def _clone_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


class StandIn(contextlib.ExitStack):
    is_real = False

    def __init__(self, nccl_only=False):
        """Under `nccl_only`, every process group refuses CPU tensors."""
        super().__init__()
        self.device = torch.device("cuda", 0)
        self.runtime = Runtime()
        self.kernels = Kernels(self.runtime)
        self.collectives = []
        self._nccl_only = nccl_only

    def __enter__(self):
        self.runtime.tell_pytorch = self.enter_context(_device_guard())
        self.runtime.set_device(0)
        fallback, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self.callback(fallback._destroy)
        self.callback(operators._destroy)
        fallback.fallback(self.kernels.call, "CUDA")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of overriding a kernel
            for op in _built_in_operators():
                operators.impl(op, functools.partial(self.kernels.call_built_in, op), "CUDA")
            operators.impl("copy_", self.kernels.copy, "CUDA")
            operators.impl("_to_copy", self.kernels.to_copy, "CUDA")
        self._patch(torch.cuda, self.runtime.functions())
        _device_constructors()  # a default device must go on knowing the real factories
        self._patch(torch, {name: self._pinning(getattr(torch, name)) for name in ("empty", "zeros")})
        methods = {
            "record_stream": lambda tensor, stream: self.kernels.record_stream(tensor, stream),
            "is_pinned": is_pinned,
            "pin_memory": lambda tensor: self.runtime.pin(torch.empty_like(tensor)).copy_(tensor),
        }
        self._patch(torch.Tensor, methods)
        self._patch(torch.UntypedStorage, {"clone": _clone_storage})
        self._patch(staging, {"_side_streams": {}})
        if self._nccl_only:
            self._patch(dist, nccl.functions(self.runtime, self.kernels, self.collectives))
            self._patch(torch.cuda.nccl, {"version": lambda: (2, 0, 0)})
        return self

    def __exit__(self, *failure):
        super().__exit__(*failure)
        assert failure[0] or not self.runtime.faults, self.runtime.faults

    def _patch(self, owner, replacements):
        self.enter_context(mock.patch.multiple(owner, **replacements))

    def _pinning(self, factory):
        def make(*args, pin_memory=False, **kwargs):
            tensor = factory(*args, **kwargs)
            if pin_memory and not tensor.is_cpu:
                raise RuntimeError("Only dense CPU tensors can be pinned")
            return tensor.pin_memory() if pin_memory else tensor

        return make

    def keep_busy(self):
        """Work that is queued next on the current stream starts late. Here all work does."""

    def pending(self):
        """The copies to and from the host that are queued and have not run: (direction, address, nbytes)."""
        return self.runtime.scheduler.pending()

    syncs = property(lambda self: self.runtime.scheduler.syncs, doc="How often the host has waited for a device.")
    pinned_bytes = property(lambda self: self.runtime.pinned_bytes)
    peak_pinned_bytes = property(lambda self: self.runtime.peak_pinned_bytes)
    pinnings = property(lambda self: self.runtime.pinnings, doc="How many buffers have been pinned.")
    peak_device_bytes = property(lambda self: self.kernels.peak_device_bytes)
    bytes_down = property(lambda self: self.kernels.moved["down"])
    bytes_up = property(lambda self: self.kernels.moved["up"])

"""Tensors on "cuda" without a GPU. Each operator queues the CPU's kernel on a stream."""

import collections
import ctypes
import weakref
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.stand_in.runtime import is_pinned
from support.stand_in.streams import HostCopy, Queue

aten = torch.ops.aten
GARBAGE = 0xFF  # a NaN in every float format
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_COMPOSITE = [f"Composite{kind}" for kind in ("ExplicitAutogradNonFunctional", "ExplicitAutograd", "ImplicitAutograd")]
_DLPACK_CUDA = 2
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_TAKE_HOST_INDICES = {aten.index, aten.index_put_, aten._index_put_impl_}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass
class _Block:
    """An allocation. The tensor's own address holds garbage, so host code that uses data_ptr() goes wrong."""

    memory: torch.Tensor
    queue: Queue  # of the stream on which it was made
    recorded: set[Queue] = field(default_factory=set)


def _garbage(size):
    return torch.full([size], GARBAGE, dtype=torch.uint8, device="cpu")


def _labelled_cuda(tensor, index):
    capsule = torch._C._to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)  # DLTensor's second field
    device[:] = _DLPACK_CUDA, index
    return torch._C._from_dlpack(capsule)


def _alias(storage, like):
    view = torch.empty(0, dtype=like.dtype, device="cpu").set_(
        storage, like.storage_offset(), like.shape, like.stride()
    )
    torch._C._set_conj(view, like.is_conj())
    torch._C._set_neg(view, like.is_neg())
    return view


def _with_numbers_wrapped(op, args):
    """The dispatcher gives a number for the tensor that it had made of one, and few operators take that back."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args
    return [
        torch.tensor(given, dtype=torch.float64 if isinstance(given, float) else None, device="cpu")
        if isinstance(given, (int, float)) and isinstance(argument.type, torch.TensorType)
        else given
        for argument, given in zip(op._schema.arguments, args, strict=False)
    ]


class Kernels:
    def __init__(self, runtime):
        self._runtime, self._scheduler = runtime, runtime.scheduler
        self._blocks = {}
        self._freed = collections.deque()
        self.moved = {"down": 0, "up": 0}
        self.device_bytes = self.peak_device_bytes = 0

    def _queue_of(self, device):
        return self._runtime.current_stream(device).queue

    # Memory

    def _allocate(self, like, device):
        size, index = like.untyped_storage().nbytes(), self._runtime.index_of(device)
        storage = _labelled_cuda(_garbage(size), index).untyped_storage()
        if size:
            block = self._blocks[storage.data_ptr()] = _Block(_garbage(size), self._queue_of(index))
            weakref.finalize(storage, self._freed.append, (storage.data_ptr(), block))
            self.device_bytes += size
            self.peak_device_bytes = max(self.peak_device_bytes, self.device_bytes)
        tensor = _labelled_cuda(torch.empty(0, dtype=like.dtype, device="cpu"), index)
        return aten.set_.source_Storage_storage_offset.redispatch(
            _CPU_KEY, tensor, storage, 0, like.shape, like.stride()
        )

    def _reuse_freed(self):
        """As PyTorch's allocator: the stream that made a block writes to it next, unless record_stream forbids it."""
        while self._freed:
            address, block = self._freed.popleft()
            if self._blocks.get(address) is block:
                del self._blocks[address]
            self.device_bytes -= block.memory.nbytes
            if block.recorded <= {block.queue}:
                self._scheduler.add(block.queue, lambda memory=block.memory: memory.fill_(GARBAGE))

    def record_stream(self, tensor, stream):
        assert tensor.is_cuda, "record_stream is for tensors on a device"
        if block := self._blocks.get(tensor.untyped_storage().data_ptr()):
            block.recorded.add(stream.queue)

    def contents(self, tensor):
        """The memory of a device's tensor as it is now. Of a CPU tensor, a copy."""
        if tensor.is_cpu:
            return tensor.detach().clone()
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return _alias(self._blocks[tensor.untyped_storage().data_ptr()].memory.untyped_storage(), tensor)

    def _resize(self, tensor, shape, memory_format=None):
        like = torch.empty(shape, dtype=tensor.dtype, device="meta", memory_format=memory_format)
        if like.nbytes + tensor.storage_offset() * tensor.itemsize > tensor.untyped_storage().nbytes():
            assert not tensor.numel(), "the stand-in enlarges only empty tensors"
            return aten.set_.source_Tensor.redispatch(_CPU_KEY, tensor, self._allocate(like, tensor.device))
        return aten.resize_.default.redispatch(_CPU_KEY, tensor, shape, memory_format=memory_format)

    # Operators

    def copy(self, target, source, non_blocking=False):
        with self._scheduler.lock:
            self._reuse_freed()
            if target.is_cuda and source.is_cuda:
                self._copy_on_devices(target, source)
            elif target.numel():
                self._copy_with_host(target, source, non_blocking)
        return target

    def to_copy(self, source, **options):
        if options.get("non_blocking") and options.get("device") == torch.device("cpu"):
            target = torch.empty(source.shape, dtype=options.get("dtype") or source.dtype, device="cpu")
            return self.copy(self._runtime.pin(target), source, non_blocking=True)
        return aten._to_copy.default.redispatch(_CPU_KEY, source, **options)

    def _copy_on_devices(self, target, source):
        written, read = self.contents(target), self.contents(source).expand(target.shape)
        theirs, own = self._queue_of(target.device), self._queue_of(source.device)
        if theirs is not own:
            self._scheduler.add(own, behind=(theirs, theirs.end))
        self._scheduler.add(own, lambda: written.copy_(read))
        if theirs is not own:
            self._scheduler.add(theirs, behind=(own, own.end))

    def _copy_with_host(self, target, source, non_blocking):
        host, local, direction = (target, source, "down") if target.is_cpu else (source, target, "up")
        is_direct = is_pinned(host) and (host.dtype, host.shape) == (local.dtype, local.shape) and host.is_contiguous()
        storage = host.untyped_storage()
        if is_direct and not storage.resizable():  # pinned by the caller, so that nothing keeps it alive for the copy
            storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), host.device, storage.nbytes())
        there = _alias(storage, host) if is_direct or target.is_cpu else self.contents(host)
        written, read = (there, self.contents(local)) if target.is_cpu else (self.contents(local), there)
        read, queue = read.expand(written.shape), self._queue_of(local.device)
        self.moved[direction] += local.nbytes
        self._scheduler.add(queue, lambda: written.copy_(read), copy=HostCopy(direction, there.data_ptr(), host.nbytes))
        if not non_blocking or (target.is_cpu and not is_direct):
            self._scheduler.wait(queue)

    def call_built_in(self, op, *args, **kwargs):
        """Goes the way of a build without CUDA: through the operator's general form, if it has one."""
        for key in _COMPOSITE:
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                return op._op_dk(getattr(torch._C.DispatchKey, key), *_with_numbers_wrapped(op, args), **kwargs)
        return self.call(op, *args, **kwargs)

    def call(self, op, *args, **kwargs):
        with self._scheduler.lock:
            self._reuse_freed()
            if op.is_view or op.overloadpacket in (aten.set_, aten.is_set_to):
                return op.redispatch(_CPU_KEY, *args, **kwargs)
            if op is aten.resize_.default:
                return self._resize(*args, **kwargs)
            if op.overloadpacket in (aten.empty, aten.empty_strided):
                return self._allocate(op(*args, **kwargs | {"device": "meta"}), kwargs["device"])
            return self._launch(op, _with_numbers_wrapped(op, args), kwargs)

    def _launch(self, op, args, kwargs):
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        devices = {t.device for t in tensors if t.is_cuda or (t.dim() and op.overloadpacket not in _TAKE_HOST_INDICES)}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {devices}")
        device = devices.pop() if devices else kwargs["device"]
        queue, schema = self._queue_of(device), op._schema
        host_args, host_kwargs = tree_map_only(torch.Tensor, self.contents, (args, kwargs))
        if "device" in host_kwargs:
            host_kwargs["device"] = "cpu"

        def kernel():
            return op(*host_args, **host_kwargs)

        def by_name(args, kwargs):
            return dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs

        given, on_host = by_name(args, kwargs), by_name(host_args, host_kwargs)
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        unsized = [name for name in written if isinstance(given[name], torch.Tensor) and not given[name].numel()]
        gives_new = any(result.alias_info is None for result in schema.returns)
        masks = op.overloadpacket is not aten.index or any(t.dtype == torch.bool for t in tensors[1:])
        is_synchronous = masks and _DATA_DEPENDENT & set(op.tags)
        # Random numbers are drawn at once, so that they do not depend on when the stream runs.
        if not (is_synchronous or unsized or gives_new or torch.Tag.nondeterministic_seeded in op.tags):
            self._scheduler.add(queue, kernel)
            results = None
        else:
            (self._scheduler.wait if is_synchronous else self._scheduler.run)(queue)
            results = kernel()
            for name in unsized:
                self._deliver(self._resize(given[name], on_host[name].shape), on_host[name])
        if gives_new:
            return tree_map_only(torch.Tensor, lambda result: self._new(result, device), results)
        outputs = [given[name] for name in written][: len(schema.returns)]
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def _new(self, result, device):
        return self._deliver(self._allocate(torch.empty_like(result, device="meta"), device), result)

    def _deliver(self, tensor, result):
        """A kernel that had to run to tell its result's shape still writes that result late."""
        written = self.contents(tensor)
        self._scheduler.add(self._queue_of(tensor.device), lambda: written.copy_(result))
        return tensor

    def through_host(self, inputs, outputs, work):
        """Calls `work` with CPU tensors for both lists, in stream order."""
        with self._scheduler.lock:
            self._scheduler.run(self._queue_of(outputs[0].device))
            hosts = [[self.contents(tensor).clone() for tensor in tensors] for tensors in (inputs, outputs)]
        work(*hosts)
        for tensor, result in zip(outputs, hosts[1], strict=True):
            self._deliver(tensor, result)

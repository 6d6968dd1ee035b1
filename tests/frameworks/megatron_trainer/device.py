"""Puts the CPU where Megatron expects a GPU. Its layers, optimizer and checkpoint code stay as they are."""

import contextlib
import sys
import typing
from unittest import mock

import torch
import torch.utils._device

FACTORIES = "arange as_tensor empty empty_like full ones ones_like rand randint randn tensor zeros zeros_like"
NO_OPS = "empty_cache reset_peak_memory_stats set_device set_stream synchronize"
GAUGES = (
    "current_device device_memory_used max_memory_allocated max_memory_reserved memory_allocated memory_reserved"
    " is_current_stream_capturing"
)


class Queue(contextlib.nullcontext):
    """Any stream or event. It never has work to wait for."""

    def __init__(self, *_, **__):
        super().__init__(self)

    def query(self):
        return True

    def elapsed_time(self, _):
        return 0.0

    def record(self, *_):
        return self

    record_event = synchronize = wait = wait_event = wait_stream = record


def is_gpu(device):
    return type(device) is int or (isinstance(device, str | torch.device) and "cuda" in str(device))


def without_gpu(function):
    def call(*arguments, pin_memory=False, **options):
        if is_gpu(options.get("device")):
            options["device"] = "cpu"
        return function(*arguments, **options)

    return call


def asked_by(module):
    """PyTorch itself must go on seeing that there is no GPU."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(module)


def patch_tensors():
    torch.utils._device._device_constructors()  # it caches the factories that `with torch.device(...)` acts on
    for name in FACTORIES.split():
        setattr(torch, name, without_gpu(getattr(torch, name)))
    tensor = torch.Tensor
    move, type_of = without_gpu(tensor.to), tensor.type

    def to(self, *arguments, **options):
        if arguments and is_gpu(arguments[0]):
            arguments = ("cpu", *arguments[1:])
        return move(self, *arguments, **options)

    def type_name(self, *arguments, **options):
        if arguments or options or not asked_by("megatron"):
            return type_of(self, *arguments, **options)
        return "torch.cuda." + type_of(self).removeprefix("torch.")

    tensor.to, tensor.type, tensor.new_empty = to, type_name, without_gpu(tensor.new_empty)
    tensor.cuda = tensor.pin_memory = tensor.record_stream = lambda self, *_, **__: self


def patch_cuda():
    cuda = torch.cuda
    for name in NO_OPS.split():
        setattr(cuda, name, lambda *_, **__: None)
    for name in GAUGES.split():
        setattr(cuda, name, lambda *_: 0)
    cuda.Event = cuda.Stream = cuda.current_stream = cuda.default_stream = cuda.stream = Queue
    cuda.nvtx.range_pop = cuda.nvtx.range_push = lambda *_: None
    cuda.memory_stats = lambda *_: {}
    cuda.is_available = lambda: asked_by("megatron.training.initialize")
    cuda.device_count = lambda: 1 if asked_by("megatron") else 0
    cuda.get_device_capability = lambda *_: (8, 0)
    cuda.get_device_properties = lambda *_: mock.Mock(major=8, minor=0, total_memory=2**30)
    # Megatron forks the device's generator to give each tensor-parallel rank weights of its own.
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def patch_collectives():
    """NCCL takes parts of unequal sizes, such as each expert's tokens. Gloo does not."""
    dist = torch.distributed
    gather_equal = dist.all_gather

    def all_gather(parts, mine, group=None, **options):
        if all(part.shape == mine.shape for part in parts):
            return gather_equal(parts, mine, group, **options)
        parts[dist.get_rank(group)].copy_(mine)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)

    def reduce_scatter(mine, parts, group=None):
        total = torch.cat(parts)
        dist.all_reduce(total, group=group)
        mine.copy_(total.split([len(part) for part in parts])[dist.get_rank(group)])

    dist.all_gather, dist.reduce_scatter = all_gather, reduce_scatter


def allow_sequence_parallelism(norm_class):
    """Experts need it with tensor parallelism. Of a norm it only asks a mark, which the GPU's fused ones carry."""
    make = norm_class.__new__

    def make_marked(cls, config, *arguments, **options):
        with mock.patch.object(config, "sequence_parallel", False):
            norm = make(cls, config, *arguments, **options)
        for weight in norm.parameters():
            weight.sequence_parallel = config.sequence_parallel
        return norm

    norm_class.__new__ = make_marked


def import_megatron():
    if not hasattr(typing, "override"):
        typing.override = lambda method: method
    sys.modules["megatron.core.transformer.moe.paged_stash"] = mock.MagicMock()  # it is off, and needs Triton
    patch_tensors()
    patch_cuda()
    patch_collectives()

    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import torch_norm
    from megatron.core.transformer.moe import token_dispatcher
    from megatron.training import initialize, training

    def to_host(value, as_numpy=False, **_):
        return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value

    allow_sequence_parallelism(torch_norm.WrappedTorchNorm)
    random._set_cuda_rng_state = torch.cuda.set_rng_state
    token_dispatcher.maybe_move_tensor_to_cpu = to_host
    initialize._compile_dependencies = training.set_jit_fusion_options = lambda *_, **__: None

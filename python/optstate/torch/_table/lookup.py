"""Lookups as autograd functions, and the update at the end of a backward pass."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.autograd.function import once_differentiable

from optstate._errors import ArgumentError
from optstate._native import table as native
from optstate.torch._core.ranks import attempt
from optstate.torch._table.routing import Route, send_ids
from optstate.torch._table.rows import int64_tensor
from optstate.torch._table.settings import POOLINGS

if TYPE_CHECKING:
    from optstate.torch._table.table import KVTable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps torch.compile out, which may free a tensor once its address has been taken.

    torch.compiler.disable as a decorator would import the compiler for everyone.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*arguments, **options)

    return call


class Batch(NamedTuple):
    handle: "native.Batch"
    outputs: int


def indices(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        raise ArgumentError(f"{name} must be an int64 or int32 tensor, not {getattr(tensor, 'dtype', type(tensor))}")
    return _plain(name, tensor, torch.int64)


def _plain(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor whose address the extension can read."""
    if (
        not tensor.is_cpu
        or tensor.layout != torch.strided
        or tensor.is_nested
        or (tensor.numel() and not tensor.data_ptr())
    ):
        raise ArgumentError(f"{name} must be a plain dense tensor on the CPU, where the table is")
    return tensor.detach().to(dtype).resolve_neg().contiguous()


def _floats(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def id_batch(table: "KVTable", ids: torch.Tensor, forwarded: bool = False) -> Batch:
    ids, scale = indices("ids", ids), 1.0 if forwarded else _gradient_scale(table)
    return Batch(
        native.create_batch(table._handle, ids.data_ptr(), ids.numel(), 0, 0, 0, 0, scale, forwarded), ids.numel()
    )


def _gradient_scale(table: "KVTable") -> float:
    if not table.gradient_scale:
        raise ArgumentError("gradient_scale must not be 0; requires_grad_(False) freezes a table")
    return table.gradient_scale


def _bag_starts(ids: torch.Tensor, offsets: torch.Tensor | None, include_last_offset: bool) -> torch.Tensor:
    if ids.dim() == 2 and offsets is None:
        return torch.arange(len(ids), device="cpu") * ids.shape[1]
    if ids.dim() != 1 or offsets is None:
        raise ArgumentError(
            f"ids must be 1-D with offsets, or 2-D without; they are {ids.dim()}-D "
            f"{'without' if offsets is None else 'with'} offsets"
        )
    offsets = indices("offsets", offsets)
    if offsets.dim() != 1:
        raise ArgumentError(f"offsets must be 1-D, not of the shape {list(offsets.shape)}")
    if include_last_offset and offsets[-1:].tolist() != [len(ids)]:
        raise ArgumentError(f"with include_last_offset, offsets must end with the number of ids, {len(ids)}")
    return offsets[:-1] if include_last_offset else offsets


def bag_batch(
    table: "KVTable",
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    mode: str,
    include_last_offset: bool,
) -> Batch:
    ids = indices("ids", ids)
    starts = _bag_starts(ids, offsets, include_last_offset)
    if weights is not None:
        if not isinstance(weights, torch.Tensor) or not weights.is_floating_point() or weights.shape != ids.shape:
            raise ArgumentError(f"per_sample_weights must be a floating tensor of the ids' shape, {list(ids.shape)}")
        weights = _plain("per_sample_weights", weights, torch.float32)
    handle = native.create_batch(
        table._handle,
        ids.data_ptr(),
        ids.numel(),
        POOLINGS.index(mode),
        starts.data_ptr(),
        len(starts),
        0 if weights is None else weights.data_ptr(),
        _gradient_scale(table),
        False,
    )
    return Batch(handle, len(starts))


class _BackwardPass:
    """The callback for the end of a backward pass. Only autograd holds it, so it dies with a pass that fails."""

    def __init__(self, updates: "Updates") -> None:
        self._updates = updates

    def __call__(self) -> None:
        self._updates.end_pass()


class Updates:
    """Decides when a table's waiting gradients become a step."""

    def __init__(self, table: "KVTable") -> None:
        self._table = weakref.proxy(table)
        self._pass: weakref.ref[_BackwardPass] | None = None
        self._accumulations = 0
        self._has_gradients = False

    def join_pass(self) -> None:
        """Call during a backward pass. One that runs inside another, as reentrant checkpointing does, joins that."""
        self._forget_failed_pass()
        if self._pass is None:
            callback = _BackwardPass(self)
            self._pass = weakref.ref(callback)
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    def add(self, batch: Batch, gradient: torch.Tensor) -> None:
        self.join_pass()
        self._has_gradients = True
        native.backward(self._table._handle, batch.handle, gradient.data_ptr())

    def end_pass(self) -> None:
        self._pass = None
        self._settle(apply=True)

    @contextlib.contextmanager
    def accumulate(self) -> Iterator[None]:
        self._forget_failed_pass()
        self._accumulations += 1
        completed = False
        try:
            yield
            completed = True
        finally:
            self._forget_failed_pass()
            self._accumulations -= 1
            self._settle(apply=completed)

    def _forget_failed_pass(self) -> None:
        if self._pass is not None and self._pass() is None:
            self._pass = None
            self._settle(apply=False)

    def _settle(self, apply: bool) -> None:
        if self._has_gradients and not self._accumulations:
            self._has_gradients = False
            native.settle_gradients(self._table._handle, apply)


def _look_up(table: "KVTable", batch: Batch, training: bool) -> torch.Tensor:
    out = _floats(batch.outputs, table.dim)
    native.lookup(table._handle, batch.handle, training, out.data_ptr())
    return out


class _Lookup(torch.autograd.Function):
    """The outputs of a batch whose rows this rank owns. `anchor` is only there to require a gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor | None, table: "KVTable", batch: Batch) -> torch.Tensor:
        ctx.table, ctx.batch = table, batch
        return _look_up(table, batch, anchor is not None)

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        ctx.table._updates.add(ctx.batch, _plain("the gradient", gradient, torch.float32))
        return None, None, None


class _DistinctRows(torch.autograd.Function):
    """One row for each of a batch's distinct ids. `ids` are those that this rank is asked for."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor | None, table: "KVTable", ids: torch.Tensor, route: Route | None
    ) -> torch.Tensor:
        def look_up() -> torch.Tensor:
            ctx.batch = id_batch(table, ids, forwarded=True)
            return _look_up(table, ctx.batch, anchor is not None)

        ctx.table, ctx.route = table, route
        return look_up() if route is None else route.from_owners(attempt(look_up), table.dim)

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        gradient = gradient.contiguous()
        ctx.table._updates.add(ctx.batch, gradient if ctx.route is None else ctx.route.to_owners(gradient))
        return None, None, None, None


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor | None, batch: Batch) -> torch.Tensor:
        ctx.batch, ctx.rows_shape = batch, rows.shape
        if weights is not None and weights.requires_grad:
            ctx.weights_shape = weights.shape
            ctx.save_for_backward(rows)
        out = _floats(batch.outputs, rows.shape[1])
        native.pool(batch.handle, rows.data_ptr(), out.data_ptr())
        return out

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradient = _plain("the gradient", gradient, torch.float32)
        of_rows = of_weights = None
        if ctx.needs_input_grad[0]:
            of_rows = _floats(*ctx.rows_shape)
            native.sum_gradients(ctx.batch.handle, gradient.data_ptr(), of_rows.data_ptr())
        if ctx.needs_input_grad[1]:
            of_weights, rows = (
                _floats(*ctx.weights_shape),
                _plain("a saved tensor", ctx.saved_tensors[0], torch.float32),
            )
            native.weight_gradients(ctx.batch.handle, rows.data_ptr(), gradient.data_ptr(), of_weights.data_ptr())
        return of_rows, of_weights, None


def distinct_ids(table: "KVTable", batch: Batch | Exception, doing: str) -> tuple[Route | None, torch.Tensor]:
    """The ids that this rank must look up."""
    if table._group is not None:
        call = doing, table.dim, table._describe().settings[:-1]
        return send_ids(table._group, batch if isinstance(batch, Exception) else batch.handle, call)
    if isinstance(batch, Exception):
        raise batch
    return None, int64_tensor(native.route(batch.handle, 1)[0])


def embed(table: "KVTable", batch: Batch | Exception, weights: torch.Tensor | None = None) -> torch.Tensor:
    """The batch's outputs. An exception in its place is raised, on every rank of a sharded table."""
    training = table.training and table._anchor.requires_grad and torch.is_grad_enabled()
    anchor = table._anchor if training else None
    if training and torch._C._current_graph_task_id() != -1:  # activation checkpointing is repeating this lookup
        table._updates.join_pass()
    out: torch.Tensor
    if table._group is None and isinstance(batch, Batch) and (weights is None or not weights.requires_grad):
        out = _Lookup.apply(anchor, table, batch)  # type: ignore[no-untyped-call]
    else:
        route, ids = distinct_ids(table, batch, "training" if training else "evaluation")
        rows = _DistinctRows.apply(anchor, table, ids, route)  # type: ignore[no-untyped-call]
        out = _Pool.apply(rows, weights, batch)  # type: ignore[no-untyped-call]
    return out

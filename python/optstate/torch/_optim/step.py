"""One step: on one rank or many, with clipping and loss scaling."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, overload

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from optstate._errors import ArgumentError, MismatchError, StorageError, UnsupportedError
from optstate._native import optim
from optstate.torch._core.placement import dtype_name, place_of
from optstate.torch._core.ranks import Grid, digest, global_rank
from optstate.torch._optim.binding import Binding, Tensors
from optstate.torch._optim.masters import Versions
from optstate.torch._optim.native import STEPPABLE_DTYPES, Algorithm, Batch, Row, Settings
from optstate.torch._optim.runners import Entry
from optstate.torch._optim.sharding import count_holders, model_peers, sample_digest
from optstate.torch._optim.state import StateKeeper

SEED = "rounding_seed"


class Options(TypedDict, total=False):
    """What every optimizer takes besides its algorithm's settings. docs/optimizers.md describes them."""

    max_grad_norm: float | None
    shard: Any
    offload: str
    offload_dir: str | os.PathLike[str] | None
    offload_buffer_bytes: int
    state_dtype: torch.dtype | None
    seed: int
    threads: int


class Optimizer(StateKeeper):
    """The base of optstate's optimizers.

    After a step, `grad_norm` is the global norm before clipping (None without `max_grad_norm`), and `step_skipped`
    says whether a gradient that was not finite made it change nothing.
    """

    _step_supports_amp_scaling = True  # GradScaler then leaves unscaling and skipping to step()
    grad_norm: float | None = None
    step_skipped = False

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None = None,
        shard: Any = False,
        offload: str = "cpu",
        offload_dir: str | os.PathLike[str] | None = None,
        offload_buffer_bytes: int = 0,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        threads: int = 0,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ArgumentError(f"max_grad_norm must be positive, or None for no clipping; it is {max_grad_norm}")
        if not 0 <= seed < 1 << 63 or threads < 0:
            raise ArgumentError(f"seed must be in [0, 2**63) and threads at least 0; they are {seed} and {threads}")
        for unsupported in ("capturable", "differentiable"):
            if defaults.get(unsupported):
                raise UnsupportedError(f"{unsupported}=True needs a step made of PyTorch's operations; use torch.optim")
        if state_dtype == torch.bfloat16:
            defaults[SEED] = seed
        self.max_grad_norm = max_grad_norm
        self.threads = threads
        state_dtype = state_dtype or torch.float32
        super().__init__(params, defaults, shard, offload, offload_dir, offload_buffer_bytes, state_dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm, "threads": self.threads}

    def _unbind(self) -> None:
        self._binding: Binding | None = None
        self._peers: tuple[bool, Grid | None] | None = None
        self._copies: dict[int, int] = {}
        self._local_ranks = 0
        self._replicas_checked = False

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates the parameters that have gradients, and leaves the gradients as they are."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_once()
        return loss

    # Unlike torch.compiler.disable, this does not import the compiler along with the module.
    @_disable_dynamo
    @torch.no_grad()
    def _step_once(self) -> None:
        found_inf = getattr(self, "found_inf", None)
        peers = self._find_peers(measuring=bool(self.max_grad_norm) or found_inf is not None)
        # Where GradScaler has looked for infinities and nothing is clipped, the gradients need no pass of their own.
        sum_squares = math.inf if found_inf else None if self.max_grad_norm else 0.0
        self._stateless: list[torch.Tensor] = []
        try:
            tensors, batch, sum_squares = self._begin_together(peers, sum_squares)
            norm = self._update(tensors, batch, sum_squares)
        finally:
            for parameter in self._stateless:  # a step that did not happen leaves no state behind
                self.state.pop(parameter, None)
            if self._binding:
                self._binding.runner.release()
        self.grad_norm = norm if self.max_grad_norm else None
        self.step_skipped = not math.isfinite(norm)

    def _find_peers(self, measuring: bool) -> Grid | None:
        """The ranks that this step concerns. The first time, it learns how they hold the model and share the host."""
        if self._peers is None or self._peers[0] != measuring:
            self._unbind()
            parameters = [parameter for parameter, _ in self._members()]
            peers = model_peers(parameters, self._sharding) if measuring else self._sharding
            if peers and measuring:
                holders = count_holders(peers, parameters) if self.max_grad_norm else []
                self._copies = {position: count // self._shard_count() for position, count in enumerate(holders)}
            if peers and (neighbours := peers.count_on_this_host()) > 1:
                self._local_ranks = neighbours
            self._peers = measuring, peers
        return self._peers[1]

    def _bind(self, settings: Sequence[Settings]) -> Tensors:
        """Points the binding at this step's tensors, after making a new one if need be."""
        conditions = [
            (len(group["params"]), each.amsgrad, each.momentum != 0)
            for group, each in zip(self.param_groups, settings, strict=True)
        ]
        if self._binding and not self._binding.holds(self.param_groups, self.state, conditions):
            self._binding = None
        if self._binding and (tensors := self._binding.bind_as_before()):
            return tensors
        listed = [parameter for parameter, _ in self._members()]
        tensors = Tensors.of(listed)
        sparse = any(each.grad is not None and each.grad.layout != torch.strided for each in listed)
        if sparse and settings[0].algorithm not in (Algorithm.SGD, Algorithm.ADAGRAD):
            raise UnsupportedError(f"{type(self).__name__} takes no sparse gradients; use KVEmbeddingBag or Adagrad")
        if not (self._binding and self._binding.fits(tensors)):
            self._binding = None
            self._binding = Binding(listed, tensors, self._entries(tensors), self.state, conditions)
        self._binding.bind(tensors)
        return tensors

    def _begin(self) -> tuple[Tensors, Batch]:
        self._check_sound()
        settings = list(map(self._settings, self.param_groups))
        tensors = self._bind(settings)
        assert self._binding
        scale = getattr(self, "grad_scale", None)
        seed = self.param_groups[0].get(SEED, 0) if self.param_groups else 0
        threads = self.threads or min(optim.threads(0), optim.threads(self._local_ranks))
        threads = 1 if self._binding.overlaps else threads
        batch = Batch(settings, self._tier.store, float(scale or 0), self.max_grad_norm or 0.0, seed, threads)
        return tensors, batch

    def _begin_together(self, peers: Grid | None, sum_squares: float | None) -> tuple[Tensors, Batch, float | None]:
        """As _begin, and sums the squares over the ranks. What fails on one rank is raised on all."""
        if not peers:
            return *self._begin(), sum_squares
        failure, numbers = None, [0.0] * 4
        try:
            tensors, batch = self._begin()
            assert self._binding
            sample = sample_digest(tensors.grads) if self._sharding and not self._replicas_checked else 0.0
            local = self._binding.runner.measure(batch) if sum_squares is None else sum_squares
            numbers = [local, global_rank(), self._layout_digest, sample]
        except Exception as error:
            failure = error
        rows = peers.agree(failure, numbers).tolist()
        sum_squares = sum(row[0] for row in rows)
        if self._sharding:
            members = set(self._sharding.members)
            self._check_replicas([row[2:] for row in rows if row[1] in members], math.isfinite(sum_squares))
        return tensors, batch, sum_squares

    def _check_replicas(self, digests: Sequence[Sequence[float]], finite: bool) -> None:
        if len({layout for layout, _ in digests}) > 1:
            raise MismatchError(
                "shard needs the same parameters, with gradients for the same ones, on every rank of its group, and "
                "they differ. Under tensor parallelism pass the data-parallel group as `shard`; under FSDP leave it out"
            )
        if finite and len({sample for _, sample in digests}) > 1:
            raise MismatchError(
                "shard needs gradients that are already equal on every rank of its group, and they differ. Wrap the "
                "model in DistributedDataParallel or all-reduce them; under tensor parallelism pass the data-parallel "
                "group as `shard`"
            )
        self._replicas_checked |= finite

    def _update(self, tensors: Tensors, batch: Batch, sum_squares: float | None) -> float:
        assert self._binding
        if sum_squares is not None and not math.isfinite(sum_squares):
            return sum_squares
        try:
            norm = self._run_and_gather(tensors, batch, sum_squares)
            if math.isfinite(norm):
                self._stateless = []
                tensors.write_back()
                self._versions = Versions(tensors.parameters if self._binding.has_masters else ())
        except BaseException as error:
            at_once = not (self._binding.staged or self._sharding or tensors.copied)
            refused = isinstance(error, ArgumentError) and not self._sharding  # before anything changed
            if isinstance(error, StorageError) or not (at_once or refused):
                self._fault = f"an earlier step failed halfway ({str(error) or type(error).__name__})"
            elif not isinstance(error, Exception):  # Ctrl-C is held back until the one call is over
                self._stateless = []
            raise
        return norm

    def _run_and_gather(self, tensors: Tensors, batch: Batch, sum_squares: float | None) -> float:
        assert self._binding
        if not self._sharding:
            return self._binding.runner.step(batch, sum_squares)
        failure, norm = None, 0.0
        try:
            norm = self._binding.runner.step(batch, sum_squares)
        except Exception as error:
            failure = error
        self._sharding.agree(failure)
        self._sharding.gather(tensors.parameters, tensors.weights)
        return norm

    def _entries(self, tensors: Tensors) -> list[Entry]:
        self._follow_groups()
        groups = [(number, group) for number, group in enumerate(self.param_groups) for _ in group["params"]]
        positions = [position for position, (each, _) in enumerate(self._members()) if each.grad is not None]
        role_names = [self._settings(group).role_names for group in self.param_groups]
        known: dict[tuple[int, torch.dtype], dict[str, torch.dtype]] = {}
        entries, layouts = [], []
        for position, parameter, weight, grad in zip(
            positions, tensors.parameters, tensors.weights, tensors.grads, strict=True
        ):
            self._check_steppable(parameter, weight, grad)
            number, group = groups[position]
            if not self.state.get(parameter):
                self._stateless.append(parameter)
            dtypes = known[number, weight.dtype] = known.get((number, weight.dtype)) or self._state_dtypes(
                parameter, group
            )
            state, owned = self._ready_state(parameter, group, dtypes), self._owned(parameter)
            row = Row(
                elems=len(owned),
                weight_dtype=dtype_name(weight.dtype),
                grad_dtype=dtype_name(grad.dtype),
                state_dtype=dtype_name(self.state_dtype),
                group=number,
                step=state["step"].data_ptr(),
                copies=self._copies.get(position, 1),
                key=position,
                begin=owned.start,
                box=_box_of(parameter) if self.state_dtype == torch.bfloat16 else None,
            )
            arrays = tuple(state[name] if name in dtypes else None for name in role_names[number])
            entries.append(Entry(row, arrays, weight.dtype, grad.dtype))
            if self._sharding:
                layouts.append((position, weight.dtype, place_of(parameter), parameter.requires_grad))
        self._layout_digest = digest(layouts)
        return entries

    def _check_steppable(self, parameter: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor) -> None:
        if grad.dtype not in STEPPABLE_DTYPES:
            raise UnsupportedError(f"{_describe(parameter)} has a {grad.dtype} gradient; use fp32, bf16 or fp16")
        if grad.shape != weight.shape or grad.device != weight.device:
            found = f"{list(grad.shape)} on {grad.device}"
            raise ArgumentError(f"{_describe(parameter)} on {weight.device} has a gradient of shape {found}")
        flattened = hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")
        swapped_in = type(parameter) is torch.Tensor and id(parameter) not in self._given
        if (flattened or swapped_in) and (self.max_grad_norm or self._sharding):
            raise UnsupportedError(
                f"{_describe(parameter)} is a partition made by FSDP1 or DeepSpeed, which does not say what it is a "
                "part of. Leave out max_grad_norm and shard, and use that framework's own clipping"
            )


def _describe(parameter: torch.Tensor) -> str:
    return f"a parameter of shape {list(parameter.shape)}"


def _box_of(parameter: torch.Tensor) -> tuple[tuple[int, int, int], ...] | None:
    place = place_of(parameter)
    if not place.described or not all(place.runs):
        return None
    if any(len(runs) > 1 for runs in place.runs):
        raise UnsupportedError("bfloat16 state needs each local shard to be one box; use state_dtype=torch.float32")
    return tuple((length, *runs[0]) for length, runs in zip(place.shape, place.runs, strict=True))

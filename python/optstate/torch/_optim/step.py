"""One step: on one rank or many, with clipping and loss scaling."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, overload

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from optstate._errors import ArgumentError, StorageError, UnsupportedError
from optstate._native import optim
from optstate.torch._core.placement import dtype_name, is_dtensor, place_of
from optstate.torch._core.ranks import Ranks, digest, global_rank, is_distributed
from optstate.torch._optim.binding import Binding, Entry, Tensors
from optstate.torch._optim.copies import count_copies, count_holders, holdings, sample_digest
from optstate.torch._optim.native import STEPPABLE_DTYPES, Algorithm, Batch, Operation, Row, Settings
from optstate.torch._optim.peers import Everyone, Peers, Report, stage_of
from optstate.torch._optim.pipeline import Pipeline, Work
from optstate.torch._optim.replicas import FIRST_STEPS, compare_with_replicas, is_early
from optstate.torch._optim.scaling import Scaling
from optstate.torch._optim.state import StateKeeper
from optstate.torch._optim.tiers import locate

SEED = "rounding_seed"


class Options(TypedDict, total=False):
    """What every optimizer takes besides its algorithm's settings. docs/optimizers.md describes them."""

    max_grad_norm: float | None
    norm_group: Any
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
    _norm_group: Ranks | None = None
    _knows_model = False  # norm_group was given, if only as False
    _has_agreed = False  # with its peers, at some step
    _spans_everyone: bool | None = None  # whether any stage in the norm group cannot name its ranks

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None = None,
        norm_group: Any = None,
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
        self._knows_model = norm_group is not None
        if norm_group is not None and norm_group is not False:
            self._norm_group = Ranks.of("norm_group, unless None or False,", norm_group)
        state_dtype = state_dtype or torch.float32
        super().__init__(params, defaults, shard, offload, offload_dir, offload_buffer_bytes, state_dtype)

    def __getstate__(self) -> dict[str, Any]:
        if self._norm_group:
            raise UnsupportedError("an optimizer with a norm_group cannot be copied or pickled; use state_dict()")
        options = {"max_grad_norm": self.max_grad_norm, "threads": self.threads, "_knows_model": self._knows_model}
        return {**super().__getstate__(), **options}

    def _open(self) -> None:
        self._first_digests: list[str] = []
        self._local_ranks = 0
        self._pipeline = Pipeline()
        self._unbind()
        super()._open()

    def _unbind(self) -> None:
        self._binding = Binding()
        self._forget_peers()

    def _forget_peers(self) -> None:
        self._peers: tuple[tuple[bool, bool], Peers | None] | None = None
        self._copies: dict[int, int] = {}
        self._sampled_steps = 0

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
        # Where GradScaler has looked for infinities and nothing is clipped, the gradients need no pass of their own.
        sum_squares = math.inf if found_inf else None if self.max_grad_norm else 0.0
        self._stateless: list[torch.Tensor] = []
        try:
            if not is_distributed():
                norm = self._update(*self._begin(), sum_squares)
            else:
                norm = self._step_among_ranks(None if found_inf is None else Scaling(self), sum_squares)
        except BaseException:
            if found_inf is not None:  # GradScaler would leave them here, and multiply the next scale by this one
                for name in ("grad_scale", "found_inf"):
                    vars(self).pop(name, None)
            raise
        finally:
            for parameter in self._stateless:  # a step that did not happen leaves no state behind
                self.state.pop(parameter, None)
        self.grad_norm = norm if self.max_grad_norm else None
        self.step_skipped = not math.isfinite(norm)

    def _step_among_ranks(self, scaling: Scaling | None, sum_squares: float | None) -> float:
        peers = self._find_peers(clipping=bool(self.max_grad_norm), scaling=scaling is not None)
        if peers and self._has_agreed and not (self.max_grad_norm or scaling):
            peers = peers.of_shards  # the stages have nothing more to tell each other
        if scaling and scaling.overflowed_in_group(sum_squares == math.inf):
            sum_squares = math.inf
        if peers:
            tensors, batch, total = self._begin_together(peers, scaling, sum_squares)
            if total.uncounted and math.isfinite(total.sum_squares):
                self._count_copies(peers, tensors)
                tensors, batch, total = self._begin_together(peers, scaling, sum_squares)
            sum_squares = total.sum_squares
        else:
            tensors, batch = self._begin()
        if self._doubts_replicas(peers, scaling):
            sample = total.weights if peers else sample_digest([*tensors.weights, *tensors.grads])
            compare_with_replicas(self._first_digests, (sample, sum_squares == math.inf))
        if scaling:
            scaling.report(sum_squares is not None and not math.isfinite(sum_squares))
        return self._update(tensors, batch, sum_squares)

    def _doubts_replicas(self, peers: Peers | None, scaling: Scaling | None) -> bool:
        """Whether this is an early step that is right only if the ranks beyond the peers are replicas."""
        if self._knows_model or not (self.max_grad_norm or scaling) or not is_early(self._first_digests):
            return False
        in_touch = peers.stage_size if peers else 1
        if scaling and scaling.ranks and not self.max_grad_norm:
            in_touch = max(in_touch, scaling.ranks.count)
        return in_touch < Ranks().count

    def _find_peers(self, clipping: bool, scaling: bool) -> Peers | None:
        """The ranks that this step concerns. The first time, it learns how they hold the model and share the host."""
        if self._peers is None or self._peers[0] != (clipping, scaling):
            self._forget_peers()
            self._follow()  # the copies are about to be counted by the present positions
            parameters = [parameter for parameter, _ in self._members()]
            group = self._norm_group
            stage = stage_of(parameters, self._sharding) if clipping or scaling or group else self._sharding
            # One stage alone may come here again, after a load or add_param_group, and must then call no other.
            is_first = self._spans_everyone is None
            if group and is_first:
                self._spans_everyone = group.any(isinstance(stage, Everyone))
            stage = Everyone() if self._spans_everyone else stage
            if stage and clipping and not group:
                holders = count_holders(stage, parameters)
                self._copies = {position: count // self._shard_count() for position, count in enumerate(holders)}
            if stage and is_first and (neighbours := stage.count_on_this_host()) > 1:
                self._local_ranks = neighbours
            peers = Peers(stage, self._sharding, group) if stage or group else None
            self._peers = (clipping, scaling), peers
        return self._peers[1]

    def _follow(self) -> None:
        if self._binding.follow(self.param_groups, self.state, self._copies):
            self._follow_groups()

    def _bind(self, settings: Sequence[Settings]) -> Tensors:
        self._follow()
        clips = bool(self.max_grad_norm)
        groups = [
            (len(group["params"]), each.amsgrad | (each.momentum != 0) << 1 | clips << 2)
            for group, each in zip(self.param_groups, settings, strict=True)
        ]
        describe = functools.partial(self._entry, settings, {})
        return self._binding.bind(groups, self.state, self._copies, describe, bool(self._sharding))

    def _begin(self) -> tuple[Tensors, Batch]:
        self._check_sound()
        settings = list(map(self._settings, self.param_groups))
        tensors = self._bind(settings)
        scale = getattr(self, "grad_scale", None)
        seed = self.param_groups[0].get(SEED, 0) if self.param_groups else 0
        threads = self.threads or min(optim.threads(0), optim.threads(self._local_ranks))
        threads = 1 if self._binding.shares_memory else threads
        batch = Batch(settings, self._tier.store, float(scale or 0), self.max_grad_norm or 0.0, seed, threads)
        return tensors, batch

    def _begin_together(
        self, peers: Peers, scaling: Scaling | None, sum_squares: float | None
    ) -> tuple[Tensors, Batch, Report]:
        """As _begin, and sums the squares over the ranks. What fails on one rank is raised on all."""
        failure, own = None, Report(global_rank())
        try:
            tensors, batch = self._begin()
            # GradScaler looked at partial gradients, whose sum may still overflow.
            if sum_squares is None or (scaling and not sum_squares and any(map(_is_partial, tensors.parameters))):
                sum_squares = self._measure(tensors, batch)
            scale, limit = scaling.scale if scaling else 0.0, self.max_grad_norm or 0.0
            own = Report(
                own.rank, sum_squares, scale, limit, self._has_uncounted(tensors), self._layout_digest(tensors)
            )
            if peers.wants_samples() or ((scaling or limit) and self._sampled_steps < FIRST_STEPS):
                boxes = digest([place_of(parameter) for parameter, _ in self._members()])
                grads, weights = sample_digest(tensors.grads), sample_digest(tensors.weights)
                own = own._replace(boxes=boxes, grads=grads, weights=weights)
        except Exception as error:
            failure = error
        total = peers.agree(failure, own)
        self._sampled_steps += 1
        self._has_agreed = True
        return tensors, batch, total

    def _has_uncounted(self, tensors: Tensors) -> bool:
        if not (self._norm_group and self.max_grad_norm):
            return False
        pairs = zip(tensors.positions, tensors.grads, strict=True)
        return any(position not in self._copies and grad.any() for position, grad in pairs)

    def _count_copies(self, peers: Peers, tensors: Tensors) -> None:
        stage = peers.stage_name([place_of(parameter) for parameter, _ in self._members()])
        own = holdings(stage, self._shard_count(), tensors)
        self._copies.update(count_copies(own, peers.collect(own)))

    def _layout_digest(self, tensors: Tensors) -> float:
        if not self._sharding:
            return 0.0
        return digest(hash((*tensors.positions, *(entry.digest for entry in self._binding.entries(tensors)))))

    def _work(self, tensors: Tensors) -> Work:
        return Work(self._binding.table, [entry.row.elems for entry in self._binding.entries(tensors)], tensors.remote)

    def _measure(self, tensors: Tensors, batch: Batch) -> float:
        if tensors.remote:
            return self._pipeline.measure(self._work(tensors), batch)
        return batch.run(Operation.MEASURE, self._binding.table)

    def _run(self, tensors: Tensors, batch: Batch, sum_squares: float | None) -> float:
        if tensors.remote:
            return self._pipeline.step(self._work(tensors), batch, sum_squares, self._binding.shares_memory)
        return batch.run(Operation.STEP, self._binding.table, sum_squares)

    def _update(self, tensors: Tensors, batch: Batch, sum_squares: float | None) -> float:
        if sum_squares is not None and not math.isfinite(sum_squares):
            return sum_squares
        try:
            norm = self._run_and_gather(tensors, batch, sum_squares)
            if math.isfinite(norm):
                self._stateless = []
                tensors.write_back()
        except BaseException as error:
            at_once = not (tensors.remote or self._sharding or tensors.copied)
            has_begun = self._sharding or (tensors.remote and self._pipeline.has_updated)
            refused = isinstance(error, ArgumentError) and not has_begun
            if isinstance(error, StorageError) or not (at_once or refused):
                self._fault = f"an earlier step failed halfway ({str(error) or type(error).__name__})"
            elif not isinstance(error, Exception):  # Ctrl-C is held back until the one call is over
                self._stateless = []
            raise
        return norm

    def _run_and_gather(self, tensors: Tensors, batch: Batch, sum_squares: float | None) -> float:
        if not self._sharding:
            return self._run(tensors, batch, sum_squares)
        failure, norm = None, 0.0
        try:
            norm = self._run(tensors, batch, sum_squares)
        except Exception as error:
            failure = error
        self._sharding.agree(failure)
        self._sharding.gather(tensors.parameters, tensors.weights)
        return norm

    def _entry(
        self,
        settings: Sequence[Settings],
        known: dict[tuple[int, torch.dtype], dict[str, torch.dtype]],
        number: int,
        parameter: torch.Tensor,
        weight: torch.Tensor,
        grad: torch.Tensor,
    ) -> Entry:
        """Of a parameter in group `number`. `known` keeps the dtypes of the state, by group and weight's dtype."""
        group = self.param_groups[number]
        if grad.layout != torch.strided and settings[number].algorithm not in (Algorithm.SGD, Algorithm.ADAGRAD):
            raise UnsupportedError(f"{type(self).__name__} takes no sparse gradients; use KVEmbeddingBag or Adagrad")
        self._check_steppable(parameter, weight, grad)
        if not self.state.get(parameter):
            self._stateless.append(parameter)
        if not (dtypes := known.get((number, weight.dtype))):
            dtypes = known[number, weight.dtype] = self._state_dtypes(parameter, group)
        state, owned = self._ready_state(parameter, group, dtypes), self._owned(parameter)
        arrays = tuple(state[name] if name in dtypes else None for name in settings[number].role_names)
        row = Row(
            elems=len(owned),
            weight_dtype=dtype_name(weight.dtype),
            grad_dtype=dtype_name(grad.dtype),
            state_dtype=dtype_name(self.state_dtype),
            step=state["step"].data_ptr(),
            state=tuple(map(locate, arrays)),
            begin=owned.start,
            box=_box_of(parameter) if self.state_dtype == torch.bfloat16 else None,
        )
        layout = digest((weight.dtype, place_of(parameter), parameter.requires_grad)) if self._sharding else 0.0
        return Entry(row, state, arrays, layout)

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


def _is_partial(parameter: Any) -> bool:
    return is_dtensor(parameter.grad) and any(each.is_partial() for each in parameter.grad.placements)


def _box_of(parameter: torch.Tensor) -> tuple[tuple[int, int, int], ...] | None:
    place = place_of(parameter)
    if not place.described or not all(place.runs):
        return None
    if any(len(runs) > 1 for runs in place.runs):
        raise UnsupportedError("bfloat16 state needs each local shard to be one box; use state_dtype=torch.float32")
    return tuple((length, *runs[0]) for length, runs in zip(place.shape, place.runs, strict=True))

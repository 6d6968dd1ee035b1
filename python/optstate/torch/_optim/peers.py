"""The ranks that between them step one model, and what they tell each other before each step."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from optstate._errors import MismatchError
from optstate.torch._core.placement import Place, is_dtensor, place_of
from optstate.torch._core.ranks import Grid, Ranks, attempt, digest, global_rank
from optstate.torch._optim.copies import Holding
from optstate.torch._optim.sharding import Sharding


class Everyone(Grid):
    """Stands for a stage whose ranks the parameters do not name. It may include other stages."""

    def __init__(self) -> None:
        super().__init__([Ranks()])


def stage_of(parameters: Sequence[torch.Tensor], sharding: Sharding | None) -> Grid | None:
    """The ranks that hold these parameters between them. None if this rank does alone."""
    if any(not is_dtensor(parameter) and place_of(parameter).described for parameter in parameters):
        return Everyone()
    dtensors: list[Any] = [parameter for parameter in parameters if is_dtensor(parameter)]
    meshes = {mesh: set(mesh.mesh.flatten().tolist()) for mesh in dict.fromkeys(each.device_mesh for each in dtensors)}
    if not meshes:
        return sharding
    widest = max(meshes, key=lambda mesh: len(meshes[mesh]))
    if not all(ranks <= meshes[widest] for ranks in meshes.values()):
        return Everyone()
    axes = list(map(Ranks, widest.get_all_groups()))
    if sharding is None or set(sharding.members) <= meshes[widest]:
        return Grid(axes)
    crosses = len(meshes[widest].intersection(sharding.members)) == 1
    return Grid([*axes, sharding.ranks]) if crosses else Everyone()


class Report(NamedTuple):
    """From one rank, or for a whole stage from its lowest."""

    rank: float
    sum_squares: float = 0.0
    scale: float = 0.0
    max_grad_norm: float = 0.0
    uncounted: float = 0.0  # not 0 if a gradient's copies have yet to be counted
    layout: float = 0.0  # under `shard`, a digest of which parameters have gradients
    # Digests for the checks of the first steps; 0 later.
    boxes: float = 0.0
    grads: float = 0.0
    weights: float = 0.0


def _combined(reports: Sequence[Report]) -> Report:
    if len(scales := {each.scale for each in reports}) > 1:
        raise MismatchError(
            f"the ranks' loss scales differ: {sorted(scales)}. Give their scalers the same settings and state; if "
            "they also step an optimizer that not all these ranks step together, use ShardedGradScaler"
        )
    if len(limits := {each.max_grad_norm for each in reports}) > 1:
        raise MismatchError(f"max_grad_norm must be the same on the ranks of one model, and is {sorted(limits)}")
    return Report(
        min(each.rank for each in reports),
        sum(each.sum_squares for each in reports),
        scales.pop(),
        limits.pop(),
        any(each.uncounted for each in reports),
        weights=digest(sorted({(each.weights, each.grads) for each in reports})) if reports[0].weights else 0.0,
    )


def _check_replicas(ranks: Sequence[tuple[Hashable, Hashable]]) -> None:
    """Takes what each rank holds, and its values there."""
    if len(set(ranks)) > len({held for held, _ in ranks}):
        raise MismatchError(
            "ranks that hold the same shards have different weights or gradients. If they are pipeline stages, pass "
            "norm_group=, a process group that has a rank of each; if they are replicas, all-reduce the gradients"
        )


class Peers:
    """A stage, and with `norm_group` the stages of that group's other ranks."""

    def __init__(self, stage: Grid | None, sharding: Sharding | None, norm_group: Ranks | None) -> None:
        self.stage = stage or Grid([])
        self._sharding, self._norm_group = sharding, norm_group
        self._across = Grid([norm_group]) if norm_group else None
        self._assumes_replicas = isinstance(stage, Everyone) and not norm_group
        self._shards_checked = False
        self.stage_size = 1
        self._first_rank = global_rank()

    @functools.cached_property
    def of_shards(self) -> "Peers | None":
        """Only those that this rank shares its parameters with."""
        if self._norm_group is None or self._sharding is None:
            return self if self._sharding else None
        return Peers(self._sharding, self._sharding, None)

    def wants_samples(self) -> bool:
        return bool(self._sharding) and not self._shards_checked

    def agree(self, failure: Exception | None, own: Report) -> Report:
        """The report for the whole model. What has failed on one rank is raised on all."""
        if not self._across:
            return self._agree_in_stage(failure, own)
        stage = attempt(lambda: self._agree_in_stage(failure, own))
        rows = self._across.agree(stage, own) if isinstance(stage, Exception) else self._across.agree(None, stage)
        stages = {row[0]: Report(*row) for row in rows.tolist()}  # the group may have several ranks of one stage
        return _combined([stages[rank] for rank in sorted(stages)])

    def _agree_in_stage(self, failure: Exception | None, own: Report) -> Report:
        reports = [Report(*row) for row in self.stage.agree(failure, own).tolist()]
        total = _combined(reports)
        self.stage_size, self._first_rank = len(reports), int(total.rank)
        finite = math.isfinite(total.sum_squares)
        if self._sharding:
            members = set(self._sharding.members)
            self._check_shards([each for each in reports if each.rank in members], finite)
        if self._assumes_replicas and own.max_grad_norm and finite:
            _check_replicas([(each.boxes, (each.grads, each.weights)) for each in reports if each.boxes])
        return total

    def _check_shards(self, reports: Sequence[Report], finite: bool) -> None:
        if len({each.layout for each in reports}) > 1:
            raise MismatchError(
                "shard needs the same parameters, with gradients for the same ones, on every rank of its group, and "
                "they differ. Under tensor parallelism pass the data-parallel group as `shard`; under FSDP leave it out"
            )
        if finite and len({each.grads for each in reports}) > 1:
            raise MismatchError(
                "shard needs gradients that are already equal on every rank of its group, and they differ. Wrap the "
                "model in DistributedDataParallel or all-reduce them; under tensor parallelism pass the data-parallel "
                "group as `shard`"
            )
        self._shards_checked |= finite

    def stage_name(self, places: Sequence[Place]) -> float:
        """The same on ranks whose optimizers list the same parameters. `places` are theirs. It is collective."""
        if not (self._norm_group and isinstance(self.stage, Everyone)):
            return self._first_rank
        # In the norm group, each further rank with the same boxes is of a further stage.
        boxes = self._norm_group.gather(digest(places))
        shapes = [(place.shape, place.described) for place in places]
        return digest((shapes, boxes[: self._norm_group.rank].count(digest(places))))

    def collect(self, own: Sequence[Holding]) -> list[Holding]:
        """Those of all ranks of all stages."""
        assert self._across
        in_stage = self.stage.collect((global_rank(), own))
        if isinstance(self.stage, Everyone):
            by_rank = dict(in_stage)
            boxes = (tuple((each.stage, each.position, each.box) for each in held) for held in by_rank.values())
            _check_replicas(list(zip(boxes, map(tuple, by_rank.values()), strict=True)))
        else:
            by_rank = {rank: held for stage in self._across.collect(in_stage) for rank, held in stage}
        return [holding for held in by_rank.values() for holding in held]

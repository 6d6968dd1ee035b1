"""How our own optimizers and tables take part in a save or a load."""

import abc
import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from optstate import _native
from optstate.torch._core.placement import Span
from optstate.torch._core.ranks import Ranks


class SpanOptimizer(torch.optim.Optimizer, abc.ABC):
    """An optimizer that keeps its state in spans. Its `param_groups` are saved and loaded as any optimizer's are.

    None of these methods may call a collective.
    """

    live: ClassVar["weakref.WeakSet[SpanOptimizer]"] = weakref.WeakSet()  # for refreshing masters

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        optimizer = super().__new__(cls)
        SpanOptimizer.live.add(optimizer)
        return optimizer

    @abc.abstractmethod
    def _kind(self) -> str:
        """The algorithm: "adam", "adamw", "sgd", "adagrad" or "lion"."""

    @abc.abstractmethod
    def _shard_count(self) -> int:
        """Over how many ranks each parameter's state is spread; 1 without `shard`."""

    @abc.abstractmethod
    def _state_dtypes(self, parameter: torch.Tensor, group: Mapping[str, Any]) -> dict[str, torch.dtype]:
        """The spans that the parameter has, or would have, under these settings: "exp_avg", ..., "master"."""

    @abc.abstractmethod
    def _held_states(self, group: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int, dict[str, Span]]]:
        """Each parameter of the group that has state, with its step count and spans: the same names on every rank.

        Raises if the state is not fit to be saved. A "master" may lag behind a weight that was changed from outside.
        """

    @abc.abstractmethod
    def _begin_load(self, parameters: Sequence[torch.Tensor]) -> list[dict[str, Span]]:
        """Creates the state of these parameters without stepping, and returns spans that may be written.

        `param_groups` already holds the loaded settings. Until _end_load the optimizer refuses to step or save.
        """

    @abc.abstractmethod
    def _end_load(self, steps: Mapping[torch.Tensor, int | None]) -> None:
        """The spans and the weights have been written.

        A count of None returns that parameter to having no state; parameters that are not listed keep theirs.
        _refresh_masters follows for the parameters whose weight came without a master.
        """

    @abc.abstractmethod
    def _refresh_masters(self, parameters: Sequence[torch.Tensor]) -> None:
        """Sets the masters of these parameters, where they have one, from their weights."""


class WeightSource(NamedTuple):
    """As optstate_table_source in optstate/table.h."""

    weight: str
    weight_id: str | None
    metadata: str | None
    optimizer_state: str | None
    column_shard: int
    column_shards: int


class SubtreeModule(torch.nn.Module, abc.ABC):
    """A module that saves and loads its own subtree in C, as a table does, at the top of a state or inside a model.

    `name` is the subtree's full name: "bag", or "model/sparse.bag" for a submodule.
    """

    @abc.abstractmethod
    def _save_subtree(self, state: _native.State, name: str, ranks: Ranks) -> None:
        """Puts a snapshot of this rank's share under `name`, where an empty map stands. The state owns the snapshot.

        Every rank calls this in the same order, even after a failure, so it may be collective over `ranks`.
        """

    @abc.abstractmethod
    def _stage_subtree(self, state: _native.State, name: str) -> None:
        """Reads the subtree, which exists, and changes nothing live. Not collective."""

    @abc.abstractmethod
    def _stage_weight(self, state: _native.State, source: WeightSource) -> None:
        """The same where the checkpoint has a plain embedding weight in the subtree's place."""

    @abc.abstractmethod
    def _keeps_optimizer_state(self) -> bool: ...

    @abc.abstractmethod
    def _takes_serving_export(self) -> bool:
        """Whether _stage_subtree takes ids and weights alone, which may also lie flat as NAME.weight and so on."""

    @abc.abstractmethod
    def _settle_subtree(self, apply: bool) -> None:
        """Applies what was staged, or drops it because the load has failed on some rank. The state is still open."""


_walking = contextvars.ContextVar("optstate_walking", default=False)


def subtrees_left_out() -> bool:
    """True while a save or load calls state_dict() or load_state_dict(): a SubtreeModule then does nothing there."""
    return _walking.get()


@contextlib.contextmanager
def leaving_subtrees_out() -> Iterator[None]:
    token = _walking.set(True)
    try:
        yield
    finally:
        _walking.reset(token)


borrowers: list[Callable[[], object]] = []  # each waits until one background save has copied what it borrowed


def wait_until_copied() -> None:
    """Call before changing or freeing spans anywhere but in step(), which has a hook that does."""
    for wait in borrowers.copy():
        wait()

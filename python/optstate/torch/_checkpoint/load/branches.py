"""A checkpoint's models and optimizers, as the library finds them, held against a live state."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from optstate import _native
from optstate._errors import ArgumentError, MismatchError
from optstate._native import training
from optstate._values import encode_name, join_name
from optstate.torch._checkpoint.kinds import KINDS, Kind
from optstate.torch._checkpoint.objects import SCALARS, is_optimizer, is_stateful


class OptimizerInfo(NamedTuple):
    """An optstate_optimizer_info."""

    kind: Kind | None
    class_name: str | None
    is_flattened: bool


def saved_optimizers(handle: _native.State) -> dict[str, OptimizerInfo]:
    _, rows = training.branches(handle)
    return {name: OptimizerInfo(KINDS.get(kind or ""), class_name, flat) for name, kind, class_name, flat in rows}


def check_optimizer(
    handle: _native.State, name: str, kind: Kind | None, class_name: str | None, fields: Iterable[object]
) -> None:
    """Raises unless a live optimizer of that kind, or with those fields, can go on from the saved one."""
    named = tuple(field for field in fields if isinstance(field, str))
    try:
        training.check_optimizer(handle, encode_name(name), kind.name if kind else None, class_name, named)
    except ArgumentError as error:
        raise MismatchError(*error.args) from None


def lineage(name: str) -> Iterator[str]:
    """The name, and those of the branches that it lies in."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def entries(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    """The entries of a live state that each take a leaf or a whole branch."""
    if isinstance(item, Mapping) and item and not is_stateful(item):
        for key, child in item.items():
            yield from entries(join_name(name, key), child)
    elif isinstance(item, (list, tuple)) and not all(isinstance(child, SCALARS) for child in item):
        for position, child in enumerate(item):
            yield from entries(join_name(name, position), child)
    else:
        yield name, item


def names_as_stored(options: Mapping[str, Any]) -> bool:
    """Whether the reading options leave torchtitan's own names standing."""
    return options.get("model") in (None, "/") and not options.get("model_layout")


def is_shaped_as_stored(state: Mapping[Any, Any]) -> bool:
    """Whether the state is laid out as torchtitan's own is: with no `model`, or with a flattened optimizer."""
    optimizer = state.get("optimizer")
    if isinstance(optimizer, Mapping) and optimizer:
        return not optimizer.keys() & {"state", "param_groups"}
    if is_stateful(optimizer) and not is_optimizer(optimizer):
        return True
    return not state.keys() & {"model", "trainer", "global_steps"}


def _choose(what: str, branches: Iterable[str], state: Mapping[Any, Any]) -> bytes | None:
    """The branch that no other entry of the state loads."""
    taken = {name for name, _ in entries("", state)}
    above = {ancestor for name in taken for ancestor in lineage(name)}
    free = [branch for branch in branches if branch not in above and taken.isdisjoint(lineage(branch))]
    if len(free) > 1:
        raise MismatchError(
            f"the checkpoint has no `{what}`, and several that could be it: {', '.join(map(repr, free[:20]))}. "
            f"Choose one, as in {what}={free[0]!r}. Nothing was loaded."
        )
    return encode_name(free[0]) if free else None


def take_model(handle: _native.State, state: Mapping[Any, Any]) -> bool:
    """Makes the model that was saved under another key `model`. Returns whether there was one."""
    branch = _choose("model", filter(None, training.branches(handle)[0]), state)
    if branch is not None:
        training.take_model(handle, branch)
    return branch is not None


def take_optimizer(handle: _native.State, state: Mapping[Any, Any]) -> bool:
    """As take_model."""
    branch = _choose("optimizer", saved_optimizers(handle), state)
    if branch is not None:
        training.take_optimizer(handle, branch, b"optimizer")
    return branch is not None


def nest_flattened(handle: _native.State, state: Mapping[Any, Any]) -> None:
    """Gives PyTorch's nested form to each flattened optimizer that a live one loads."""
    if flattened := {name for name, info in saved_optimizers(handle).items() if info.is_flattened}:
        for name, item in entries("", state):
            if name in flattened and is_optimizer(item):
                training.take_optimizer(handle, encode_name(name), encode_name(name))

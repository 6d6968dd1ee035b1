"""Marks what a failed load has overwritten in part, so that it is neither saved nor stepped until it is loaded anew."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optstate._checkpoint import Path
from optstate._errors import StorageError
from optstate.torch._checkpoint.objects import PerRank, is_optimizer, is_stateful, parameters_of
from optstate.torch._checkpoint.subclasses import inner_tensors, is_wrapper
from optstate.torch._core.placement import is_instance, is_lazy, local_tensor
from optstate.torch._core.protocols import leaving_subtrees_out, subtrees_left_out


class _Mark(NamedTuple):
    item: Callable[[], Any]
    path: str


# By id. A tensor's mark follows it to another device, and its storage's covers the aliases that state_dict() makes.
_marks: dict[int, _Mark] = {}


def _locals(tensor: Any) -> Iterator[torch.Tensor]:
    if is_instance(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        yield from (shard.tensor for shard in tensor.local_shards())
    elif is_wrapper(local := local_tensor(tensor)):
        for inner in inner_tensors(local).values():
            yield from _locals(inner)
    elif local.layout is torch.strided and not is_lazy(local):
        yield local


def _with_storages(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield item
        if isinstance(item, torch.Tensor):
            yield from (local.untyped_storage() for local in _locals(item))


def _parts(item: Any) -> Iterator[Any]:
    """The objects and tensors that a save of it would read."""
    if isinstance(item, torch.Tensor):
        yield item
    elif isinstance(item, torch.nn.Module):
        yield from item.modules()
        with leaving_subtrees_out():
            entries = item.state_dict(keep_vars=True)
        yield from _parts(entries)
    elif is_optimizer(item):
        yield item
        yield from _parts(getattr(item, "state", None))
    elif isinstance(item, PerRank):
        yield from _parts(item.value)
    elif is_stateful(item):
        yield item
        yield from _parts(item.state_dict())
    elif isinstance(item, (Mapping, list, tuple)):
        for child in item.values() if isinstance(item, Mapping) else item:
            yield from _parts(child)


def _refuse(items: Iterable[Any], action: str) -> None:
    for item in _with_storages(items):
        if mark := _marks.get(id(item)):
            raise StorageError(
                f"a load of {mark.path} did not finish and left this state partly overwritten, so it cannot be "
                f"{action}. Load a whole checkpoint into it, or build it anew."
            )


def refuse_to_save(state: Any) -> None:
    if _marks:
        _refuse(_parts(state), "saved")


def _refuse_to_step(optimizer: Any, *_: object) -> None:
    if _marks:
        _refuse([*parameters_of(optimizer), *_parts(optimizer)], "stepped")


@functools.cache
def _guard_steps() -> None:
    register_optimizer_step_pre_hook(_refuse_to_step)


def _add_mark(item: Any, path: str) -> None:
    key = id(item)
    try:
        _marks[key] = _Mark(weakref.ref(item, lambda _: _marks.pop(key, None)), path)
    except TypeError:  # a class with __slots__ is kept alive instead
        _marks[key] = _Mark(lambda: item, path)


def _clear(items: Iterable[Any]) -> None:
    addresses: set[int] = set()
    for item in _with_storages(items):
        _marks.pop(id(item), None)
        if isinstance(item, torch.Tensor):
            addresses.update(local.data_ptr() for local in _locals(item))
    for key, mark in list(_marks.items()):
        if isinstance(tensor := mark.item(), torch.Tensor) and all(t.data_ptr() in addresses for t in _locals(tensor)):
            _marks.pop(key, None)


def _clear_reloaded(module: torch.nn.Module, keys: Any) -> None:
    """A hook: PyTorch's own load_state_dict mends a module too."""
    if _marks and not subtrees_left_out() and not keys.missing_keys:
        _clear(_parts(module))


@contextlib.contextmanager
def overwriting(path: Path, touched: list[Any], modules: Iterable[torch.nn.Module] = ()) -> Iterator[None]:
    """The block adds each tensor and object to `touched` before it changes that."""
    try:
        yield
    except BaseException:
        _guard_steps()
        for item in _with_storages(touched):
            _add_mark(item, os.fspath(path))
        for module in modules:
            if _clear_reloaded not in module._load_state_dict_post_hooks.values():
                module.register_load_state_dict_post_hook(_clear_reloaded)
        raise
    if _marks:
        _clear(touched)


def note_loaded(state: Any) -> None:
    """All of it has been loaded, also what its objects copied into place themselves."""
    if _marks:
        _clear(_parts(state))

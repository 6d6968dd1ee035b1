"""ost.StorageReader: torch.distributed.checkpoint loads from a checkpoint of any format."""

import contextlib
import dataclasses
import functools
import io
import operator
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from optstate import _native
from optstate._checkpoint import Path, open_state
from optstate._errors import ArgumentError, Error, MismatchError, UnsupportedError
from optstate._native import training
from optstate._paths import is_url
from optstate._values import InertObject, StoredTensor, WithClass, join_name
from optstate.torch._checkpoint import unfinished
from optstate.torch._checkpoint.load.branches import check_optimizer, names_as_stored, saved_optimizers
from optstate.torch._checkpoint.load.copies import copy_of, require_one_save
from optstate.torch._checkpoint.load.crcs import read_and_check
from optstate.torch._checkpoint.load.masters import Masters
from optstate.torch._checkpoint.load.reading import Reading, torch_dtype
from optstate.torch._checkpoint.load.values import as_plain_data
from optstate.torch._checkpoint.objects import listed
from optstate.torch._checkpoint.save import background
from optstate.torch._checkpoint.save.describe import NUMPY
from optstate.torch._core.placement import Held, box_place
from optstate.torch._core.ranks import Ranks

_BATCH_BYTES = 256 << 20  # of the tensors on a device that are asked of the planner at once
# Fields of a group that only choose PyTorch's code path or turn an option on; other frameworks have no such fields.
_SWITCHES = {"amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}


class _Entries(dict[str, Any]):
    """dcp.load insists on every field of a live group. This admits those that a saved group lacks, as ost.load does."""

    def __init__(self) -> None:
        super().__init__()
        self.unlisted: dict[str, Any] = {}  # second names, which a load of everything does not get

    def _has(self, name: object) -> bool:
        return super().__contains__(name) or name in self.unlisted

    def __contains__(self, name: object) -> bool:
        group = str(name).rpartition(".")[0]
        return self._has(name) or (".param_groups." in group and self._has(f"{group}.params"))

    def __missing__(self, name: str) -> Any:
        return self.unlisted.get(name) or BytesStorageMetadata()


def _bare(node: Any) -> Any:
    """The class of a dict that the planner looks into does not matter, nor that of a tensor that it fills."""
    return node.value if isinstance(node, WithClass) and isinstance(node.value, (dict, StoredTensor)) else node


def _is_tensor(handle: _native.State, node: Any) -> bool:
    """To DCP, a NumPy array is a value."""
    return isinstance(node, StoredTensor) and not handle.attributes(node.address).get(NUMPY)


def _is_flattened(handle: _native.State, node: Any) -> bool:
    """Whether DCP's planner looks into it. It never looks into a tuple."""
    if isinstance(node, list):
        return any(_is_tensor(handle, item) or _is_flattened(handle, item) for item in map(_bare, node))
    return isinstance(node, dict) and not isinstance(node, InertObject)


def _flatten(handle: _native.State, path: tuple[Any, ...], node: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The leaves as DCP's planner finds them."""
    node = _bare(node)
    if not _is_flattened(handle, node):
        yield path, node
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from _flatten(handle, (*path, str(key)), item)
    else:
        for position, item in enumerate(node):
            yield from _flatten(handle, (*path, position), item)


def _absolute(path: Path) -> Path:
    return os.path.join(os.getcwd(), path) if os.fspath(path) and not (os.path.isabs(path) or is_url(path)) else path


class StorageReader(storage.StorageReader):
    """Pass it as `storage_reader` to dcp.load. `options` are the reading options of ost.load."""

    def __init__(self, path: Path | None = None, **options: Any) -> None:
        self.path: Path | None = None
        self.reset(path)
        # The files are opened by dcp.load, and the working folder may have changed by then.
        self._options: dict[str, Any] = options | {
            key: _absolute(options[key]) for key in ("names", "plan", "hf_config") if options.get(key)
        }
        self._leaves: dict[str, Any] = {}
        self._paths: dict[str, tuple[Any, ...]] = {}

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self.path = self.path if checkpoint_id is None else _absolute(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        with contextlib.suppress(ArgumentError):
            return is_url(checkpoint_id) or os.path.exists(checkpoint_id)
        return False

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        if self.path is None:
            raise ArgumentError("StorageReader has no path; give it one, or pass checkpoint_id")
        background.wait_for_pending()
        options: dict[str, Any] = {"as_stored": names_as_stored(self._options), **self._options}
        self._handle = open_state(self.path, **options)
        self._copy = copy_of(self._handle, self.path)
        self._reading, tree = Reading(self._handle, with_classes=True), self._handle.tree_with_classes()
        self._masters = Masters(self._reading)
        entries = _Entries()
        self._leaves, self._paths = {}, {}
        for path, leaf in _flatten(self._handle, (), tree):
            name = ".".join(map(str, path))
            if name in self._leaves:
                raise ArgumentError(f"{self.path}: two entries are both {name} to dcp.load; use ost.load")
            entries[name] = self._offer(name, path, leaf)
        metadata = Metadata(entries, planner_data=dict(self._paths))
        if self._copy.format == "torchtitan":
            self._offer_usual_names(entries.unlisted)
        return metadata

    def _offer(self, name: str, path: tuple[Any, ...], leaf: Any) -> TensorStorageMetadata | BytesStorageMetadata:
        self._leaves[name], self._paths[name] = leaf, path
        return _describe(leaf) if _is_tensor(self._handle, leaf) else BytesStorageMetadata()

    def _offer_usual_names(self, entries: dict[str, Any]) -> None:
        """torchtitan asks for its own keys, and other programs for those of get_state_dict."""
        if "" in training.branches(self._handle)[0]:
            training.take_model(self._handle, b"/")
        if "optimizer" in saved_optimizers(self._handle):
            training.take_optimizer(self._handle, b"optimizer", b"optimizer")
        for path, leaf in _flatten(self._handle, (), self._handle.tree_with_classes()):
            if (name := ".".join(map(str, path))) not in self._leaves:
                entries[name] = self._offer(name, path, leaf)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """read_metadata has done it all."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._copy)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        copies = [plan.storage_data for plan in plans]
        # A reader is not told its group, so ranks can compare copies and share checks only if all of the job's load.
        is_whole_job = len(plans) == Ranks().count
        if not is_whole_job and len({copy.identity for copy in copies}) > 1:
            raise Error(f"{self.path}: the ranks opened different saves; load again once no save is running")
        told = [] if not is_whole_job else copies if len(set(copies)) > 1 else copies[:1]
        return [dataclasses.replace(plan, storage_data=told) for plan in plans]

    def _name(self, item: ReadItem) -> str:
        return functools.reduce(join_name, self._paths[item.storage_index.fqn], "")

    def _value(self, item: ReadItem) -> io.BytesIO:
        """The planner unpickles what it is given, so it gets only what is pickled here, from plain data."""
        try:
            value = as_plain_data(self._reading.new(self._leaves[item.storage_index.fqn], now=True))
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{self.path}: {self._name(item)} cannot be loaded: {error}. Leave it out of the state; optstate.open "
                "reads it as data, and of ost.StorageWriter's values, ['args'][0] is what torch.save wrote"
            ) from None
        stream = io.BytesIO()
        torch.save(value, stream)
        stream.seek(0)
        return stream

    def _misfit(self) -> MismatchError:
        return MismatchError(f"{self.path} does not fit the state:{listed(self._reading.problems)}")

    def _plan_tensor(self, item: ReadItem, target: torch.Tensor) -> None:
        name, saved = self._name(item), self._leaves[item.storage_index.fqn]
        if target.shape != item.lengths:
            raise ArgumentError(f"{name}: wanted {list(item.lengths)}, for {list(target.shape)}")
        source = self._masters.source_of([name], saved, target.dtype)
        if not self._reading.fits(name, source, saved.shape, target.dtype):
            raise self._misfit()
        place = box_place(saved.shape, tuple(map(operator.index, item.storage_offsets)), tuple(item.lengths))
        self._reading.into_held(source, target, Held(saved.shape, True, [(target, place)]))

    def _fill_from_array(self, item: ReadItem, live: torch.Tensor) -> None:
        """The planner would put the array in the tensor's place."""
        if not self._reading.into_tensor(self._name(item), self._leaves[item.storage_index.fqn], live.detach()):
            raise self._misfit()
        self._reading.read()

    def _read_tensors(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        """In batches, since a planner may make a tensor on the device for each, which it frees when it is committed."""
        batch = []
        for item in items:
            batch.append((item, planner.resolve_tensor(item).detach()))
            self._plan_tensor(*batch[-1])
            if self._reading.staged_bytes >= _BATCH_BYTES or item is items[-1]:
                self._reading.read()
                for filled in batch:
                    planner.commit_tensor(*filled)
                batch = []

    def _check_optimizers(self, plan: LoadPlan) -> None:
        """A live optimizer shows only its groups' fields here. One that was not saved may mean another kind."""
        fields: dict[str, list[str]] = {}
        for item in plan.items:
            group, _, field = item.storage_index.fqn.rpartition(".")
            if ".param_groups." in group and f"{group}.params" in self._leaves:
                fields.setdefault(group, []).append(field)
        optimizers = saved_optimizers(self._handle)
        for group, wanted in fields.items():
            name = functools.reduce(join_name, self._paths[f"{group}.params"][:-3], "")
            if name in optimizers and any(f"{group}.{field}" not in self._leaves for field in set(wanted) - _SWITCHES):
                check_optimizer(self._handle, name, None, None, wanted)

    def _read_items(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        self._handle.watch_crcs()
        self._check_optimizers(plan)
        values = []
        for item in plan.items:
            name = item.storage_index.fqn
            if name in self._leaves and item.type == LoadItemType.BYTE_IO:
                live = getattr(planner, "state_dict", {}).get(name)
                if isinstance(live, torch.Tensor) and isinstance(self._leaves[name], StoredTensor):
                    self._fill_from_array(item, live)
                else:
                    values.append((item, self._value(item)))
            elif name not in self._leaves and name.rpartition(".")[2] not in _SWITCHES:
                self._reading.warn(f"{self.path} has no {name}; the live value stays")
        self._read_tensors([item for item in plan.items if item.type == LoadItemType.TENSOR], planner)
        for item, stream in values:
            planner.load_bytes(item, stream)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        path, ranks = self.path or "", Ranks(collective=bool(plan.storage_data))
        try:
            require_one_save(path, plan.storage_data or [self._copy], ranks, self._options)
            with unfinished.overwriting(path, self._reading.touched):
                read_and_check(self._handle, ranks, lambda: self._read_items(plan, planner))
        finally:
            self._handle.close()
        self._reading.warn_of_narrowing()
        self._reading.issue_warnings()
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _describe(leaf: StoredTensor) -> TensorStorageMetadata:
    """A tensor is offered as one chunk: the library finds the stored pieces of whatever box is asked for."""
    size = torch.Size(leaf.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(torch_dtype(leaf.dtype)), size, [whole])

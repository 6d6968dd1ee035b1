"""ost.StorageReader: torch.distributed.checkpoint loads from a checkpoint of any format."""

import dataclasses
import io
import operator
import os
import warnings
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
from optstate._errors import ArgumentError, CheckpointWarning, Error
from optstate._values import InertObject, Piece, StoredTensor
from optstate.torch._checkpoint.load.crcs import read_and_check
from optstate.torch._checkpoint.load.reading import Reading, torch_dtype
from optstate.torch._core import staging
from optstate.torch._core.placement import box_place, tensor_pieces
from optstate.torch._core.ranks import Ranks
from optstate.torch._plugins.dcp_writer import PICKLED

_STAGING_BYTES = 256 << 20
# Fields of a group that only choose PyTorch's code path or turn an option on; other frameworks have no such fields.
_SWITCHES = {"amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}


class _Entries(dict[str, Any]):
    """dcp.load insists on every field of a live group. This admits those that a saved group lacks, as ost.load does."""

    def __contains__(self, name: object) -> bool:
        group = str(name).rpartition(".")[0]
        return super().__contains__(name) or (".param_groups." in group and super().__contains__(f"{group}.params"))

    def __missing__(self, name: str) -> BytesStorageMetadata:
        return BytesStorageMetadata()


def _is_flattened(node: Any) -> bool:
    """Whether DCP's planner looks into it. It never looks into a tuple."""
    if isinstance(node, list):
        return any(isinstance(item, StoredTensor) or _is_flattened(item) for item in node)
    return isinstance(node, dict) and not isinstance(node, InertObject)


def _flatten(path: tuple[Any, ...], node: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The leaves as DCP's planner finds them."""
    if not _is_flattened(node):
        yield path, node
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from _flatten((*path, str(key)), item)
    else:
        for position, item in enumerate(node):
            yield from _flatten((*path, position), item)


class StorageReader(storage.StorageReader):
    """Pass it as `storage_reader` to dcp.load. `options` are those of optstate.open."""

    def __init__(self, path: Path | None = None, **options: Any) -> None:
        self.path = path
        self._options = options
        self._leaves: dict[str, Any] = {}
        self._masters: dict[int, StoredTensor] = {}  # by the address of the weight
        self._handle: _native.State

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self.path = self.path if checkpoint_id is None else checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return os.path.exists(checkpoint_id)

    def _find_masters(self, tree: dict[Any, Any]) -> None:
        self._masters = {}
        model = tree.get("model")
        for key, weight in model.items() if isinstance(model, dict) else ():
            if isinstance(weight, StoredTensor):
                owner = self._handle.attributes(weight.address).get("alias_of", f"model/{key}").removeprefix("model/")
                master = self._leaves.get(f"optimizer.state.{owner}.master")
                if isinstance(master, StoredTensor) and master.shape == weight.shape:
                    self._masters[weight.address] = master

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        if self.path is None:
            raise ArgumentError("StorageReader has no path; give it one, or pass checkpoint_id")
        self._handle = open_state(self.path, **self._options)
        facts, tree = self._handle.facts(), self._handle.tree()
        for text in facts["warnings"]:
            warnings.warn(text, CheckpointWarning, stacklevel=2)
        metadata = Metadata(_Entries(), planner_data={})
        self._leaves = {}
        for path, leaf in _flatten((), tree):
            name = ".".join(map(str, path))
            if name in self._leaves:
                raise ArgumentError(f"{self.path}: two entries are both {name} to dcp.load; use ost.load")
            self._leaves[name] = leaf
            metadata.planner_data[name] = path
            metadata.state_dict_metadata[name] = _describe(leaf)
        self._find_masters(tree)
        return metadata

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """read_metadata has done it all."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._handle.facts()["identity"])

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise Error(f"{self.path}: the ranks opened different saves; load again once no save is running")
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def _pickled(self, item: ReadItem) -> io.BytesIO:
        value = self._leaves[item.storage_index.fqn]
        if isinstance(value, InertObject) and PICKLED.items() <= value.items():
            return io.BytesIO(value["args"][0])
        stream = io.BytesIO()
        torch.save(Reading(self._handle).new(value, now=True), stream)
        stream.seek(0)
        return stream

    def _read_batch(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        """Reads and takes off the list as many tensors as the staging memory allows."""
        requests: list[tuple[int, Piece]] = []
        filled, staged_bytes = [], 0
        while items and staged_bytes < _STAGING_BYTES:
            item = items.pop()
            target = planner.resolve_tensor(item).detach()
            stored = self._leaves[item.storage_index.fqn]
            if target.dtype == torch.float32:
                stored = self._masters.get(stored.address, stored)
            if target.shape != item.lengths:
                raise ArgumentError(f"{item.storage_index.fqn}: wanted {list(item.lengths)}, for {list(target.shape)}")
            local = (
                staging.host_buffer(target.shape, target.dtype, [target.device])
                if staging.needs_staging(target)
                else target
            )
            staged_bytes += 0 if local is target else local.nbytes
            offset = tuple(map(operator.index, item.storage_offsets))
            pieces = tensor_pieces(local, box_place(stored.shape, offset, tuple(item.lengths)))
            requests += [(stored.address, piece) for piece in pieces]
            filled.append((item, target, local))
        self._handle.read(requests)
        for item, target, local in filled:
            if local is not target:
                target.copy_(local)
            elif not target.is_inference():
                torch.autograd.graph.increment_version(target)
            planner.commit_tensor(item, target)

    def _read_items(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        self._handle.watch_crcs()
        tensors = [item for item in reversed(plan.items) if item.type == LoadItemType.TENSOR]
        while tensors:
            self._read_batch(tensors, planner)
        for item in plan.items:
            name = item.storage_index.fqn
            if name in self._leaves and item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, self._pickled(item))
            elif name not in self._leaves and name.rpartition(".")[2] not in _SWITCHES:
                warnings.warn(f"{self.path} has no {name}; the live value stays", CheckpointWarning, stacklevel=2)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        # A reader is not told its group, so ranks can share the checks only where all of the job's take part.
        foreign = self._handle.facts()["format"] != "native"
        ranks = Ranks(collective=foreign and plan.storage_data == Ranks().count)
        try:
            read_and_check(self._handle, ranks, lambda: self._read_items(plan, planner))
        finally:
            self._handle.close()
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _describe(leaf: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    """A tensor is offered as one chunk: the library finds the stored pieces of whatever box is asked for."""
    if not isinstance(leaf, StoredTensor):
        return BytesStorageMetadata()
    size = torch.Size(leaf.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(torch_dtype(leaf.dtype)), size, [whole])

"""ost.StorageWriter: torch.distributed.checkpoint saves in the native format."""

import collections
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from optstate import _native
from optstate._errors import ArgumentError, Error, MismatchError, UnsupportedError
from optstate._paths import Location, folder_to_write, is_url
from optstate._values import InertObject, NewTensor, Piece
from optstate.torch._checkpoint.load.reading import TORCH_SAVED, parse_torch_saved
from optstate.torch._checkpoint.load.values import as_plain_data
from optstate.torch._checkpoint.save.api import DEFAULT_TIMEOUT
from optstate.torch._checkpoint.save.buffers import is_counter, is_statistic
from optstate.torch._checkpoint.save.checksums import Checksums
from optstate.torch._checkpoint.save.downloads import Downloads, device_pieces
from optstate.torch._checkpoint.save.replicas import list_differing
from optstate.torch._checkpoint.unfinished import refuse_to_save
from optstate.torch._core import staging
from optstate.torch._core.placement import Place, box_place, dtype_name, held_by, tensor_pieces

_PLAIN = (type(None), bool, int, float, str, bytes)
_ELSEWHERE: Any = object()  # a value that another rank writes
_seeds: dict[tuple[int, int], bytes] = {}  # on a coordinator, by its process id and its number of ranks
_issued: collections.Counter[bytes] = collections.Counter()  # by seed: how many saves have had tickets
_drawn: collections.Counter[bytes] = collections.Counter()  # by seed: the number of this rank's latest save


@dataclasses.dataclass
class _Ticket:
    """What the coordinator tells a rank."""

    seed: bytes
    number: int  # of the save; 0 once the ticket has been used
    rank: int
    ranks: int
    items: list[WriteItem]  # all that the rank has, before replicas were dealt out
    replicas: list[WriteItem]  # those of its tensors that another rank has too
    uses_devices: bool  # some rank may have them on a device, so all take a device's checksum

    def draw_id(self) -> bytes:
        """Fresh, and the same on every rank, although a planner that caches gives some ranks an old ticket again."""
        number, self.number = self.number or _drawn[self.seed] + 1, 0
        _drawn[self.seed] = max(_drawn[self.seed], number)
        return hashlib.blake2b(b"%d" % number, key=self.seed, digest_size=16).digest()


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in _PLAIN


def _is_value(item: WriteItem) -> bool:
    return item.type == WriteItemType.BYTE_IO


def _value_of(item: WriteItem, planner: SavePlanner) -> Any:
    """The planner gives the bytes of torch.save. They are read as StorageReader will read them."""
    stream: Any = planner.resolve_data(item)
    try:
        value = parse_torch_saved(stream.getvalue(), with_classes=True)
        as_plain_data(value)
    except Error as error:
        raise UnsupportedError(
            f"{item.index.fqn} cannot be saved: {error}. Turn it into numbers, strings, lists, dicts and tensors."
        ) from None
    return value if _is_plain(value) else InertObject(TORCH_SAVED, args=(stream.getvalue(),))


class StorageWriter(BlockingAsyncStager, storage.StorageWriter):
    """Pass it as `storage_writer` to dcp.save or dcp.async_save."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.path: Location | None = None
        self._has_staged = False
        self.reset(path)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Under dcp.async_save, write_data sees only copies."""
        refuse_to_save(state_dict)
        self._has_staged = True
        return super().stage(state_dict)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self.path = folder_to_write(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        try:
            is_url(checkpoint_id)
        except ArgumentError:
            return False
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if self.path is None:
            raise ArgumentError("StorageWriter has no path; give it one, or pass checkpoint_id")
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError("StorageWriter commits all ranks' parts as one; leave use_collectives on")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """A plan does not say where its tensors are."""
        uses_device = not self._has_staged and (torch.cuda.is_initialized() or torch.xpu.is_initialized())
        self._has_staged = False
        return dataclasses.replace(plan, storage_data=(list(plan.items), uses_device))

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Rank 0 takes over every value that it has, so that the tree keeps its order."""
        seed = _seeds.setdefault((os.getpid(), len(plans)), os.urandom(16))
        _issued[seed] += 1
        number = _issued[seed]
        held, devices = zip(*(plan.storage_data or ([], False) for plan in plans), strict=True)
        values = [item for item in held[0] if _is_value(item)]
        taken = {item.index.fqn for item in values}
        tensors = [[item for item in items if not _is_value(item)] for items in held]
        holders = collections.Counter(_box_of(item) for items in tensors for item in items)
        replicas = [[item for item in items if holders[_box_of(item)] > 1] for items in tensors]
        return [
            dataclasses.replace(
                plan,
                items=[item for item in plan.items if item.index.fqn not in taken] + (values if rank == 0 else []),
                storage_data=_Ticket(seed, number, rank, len(plans), held[rank], replicas[rank], any(devices)),
            )
            for rank, plan in enumerate(plans)
        ]

    def _options(self, save_id: bytes, rank: int, ranks: int) -> "_native.SaveOptions":
        return os.fsencode(self.path or ""), save_id, rank, ranks, DEFAULT_TIMEOUT, False, None, None

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        ticket: _Ticket = plan.storage_data
        save_id = ticket.draw_id()
        hashes = _hash_replicas(ticket, planner)
        with contextlib.closing(Downloads()) as downloads, contextlib.closing(_native.create_state()) as handle:
            leaves = _leaves(plan, ticket, planner)
            downloads.start((leaf for leaf in leaves.items() if isinstance(leaf[1], NewTensor)), None, lazily=False)
            for key, item in _tree(leaves, ticket, planner).items():
                handle.put(key, item)
            downloads.all.wait()
            _native.save_part(handle, self._options(save_id, ticket.rank, ticket.ranks))
        # One result even from a rank with nothing to write: it carries the id and the hashes to finish().
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(""), 0, (save_id, hashes))])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        ids, hashes = zip(*(result[0].storage_data for result in results), strict=True)
        if differing := list_differing(list(hashes)):
            for rank in range(len(results)):
                _native.save_discard(self._options(ids[0], rank, len(results)))
            raise MismatchError(
                f"DCP takes these tensors for replicas, but they differ between ranks:{differing}\nGive what a rank "
                "keeps for itself a key with its rank in it, or pass the module to ost.save, which keeps each rank's "
                "buffers. Otherwise the ranks have diverged. Nothing was saved."
            )
        _native.save_commit(self._options(ids[0], 0, len(results)))


def _box_of(item: WriteItem) -> tuple[str, str]:
    return item.index.fqn, str(tuple(item.index.offset or ()))


def _pieces(local: torch.Tensor, place: Place) -> list[Piece]:
    local = local if staging.has_streams(local) else local.cpu()
    return (device_pieces if staging.needs_staging(local) else tensor_pieces)(local, place)


def _hash_replicas(ticket: _Ticket, planner: SavePlanner) -> list[tuple[str, str, str]]:
    """Any rank's statistics and counters will do, and the planner picks one."""
    pieces = {}
    for item in ticket.replicas:
        local = held_by(item.index.fqn, planner.resolve_data(item)).shards[0][0].detach()
        shape = tuple(local.shape)
        if is_statistic(item.index.fqn.rpartition(".")[2]) or is_counter(dtype_name(local.dtype), shape):
            continue
        for piece in _pieces(local, box_place(shape)):
            pieces[_box_of(item)] = piece, ticket.uses_devices
    return [(*box, mark) for box, mark in zip(pieces, Checksums(list(pieces.values()), None).result(), strict=True)]


def _leaves(plan: SavePlan, ticket: _Ticket, planner: SavePlanner) -> dict[str, Any]:
    """By flat key. Every tensor of this rank is there, with the pieces that were dealt to it."""
    leaves: dict[str, Any] = {}
    for item in (*ticket.items, *plan.items):
        tensor = item.tensor_data
        blank = tensor and NewTensor(dtype_name(tensor.properties.dtype), tuple(tensor.size), [], [], {})
        leaves.setdefault(item.index.fqn, blank or _ELSEWHERE)
    for item in plan.items:
        name = item.index.fqn
        if item.tensor_data is None:
            leaves[name] = _value_of(item, planner)
            continue
        local = held_by(name, planner.resolve_data(item)).shards[0][0].detach()
        refuse_to_save(local)
        chunk = item.tensor_data.chunk
        if local.shape != chunk.sizes:
            raise ArgumentError(f"{name}: the planner announced {list(chunk.sizes)} and gave {list(local.shape)}")
        if not leaves[name].pieces:  # a cached plan does not notice a change of dtype
            leaves[name] = leaves[name]._replace(dtype=dtype_name(local.dtype))
        pieces = _pieces(local, box_place(leaves[name].shape, tuple(chunk.offsets), tuple(chunk.sizes)))
        leaves[name].pieces.extend(pieces)
        leaves[name].shares.extend([(0, 1)] * len(pieces))
    return leaves


def _with_lists(node: Any) -> Any:
    """DCP's paths have an integer only for a position in a list."""
    if type(node) is not collections.OrderedDict:
        return node
    if list(node) == list(range(len(node))):
        return [_with_lists(item) for item in node.values()]
    return {key: _with_lists(item) for key, item in node.items() if item is not _ELSEWHERE}


def _tree(leaves: dict[str, Any], ticket: _Ticket, planner: SavePlanner) -> dict[Any, Any]:
    paths: Mapping[str, tuple[Any, ...]] = getattr(planner, "mappings", None) or {}
    root: collections.OrderedDict[Any, Any] = collections.OrderedDict()
    for name, leaf in leaves.items():
        *branches, key = paths.get(name, (name,))
        node = root
        for branch in branches:
            node = node.setdefault(branch, collections.OrderedDict())
        if leaf is _ELSEWHERE and isinstance(key, int):  # a list cannot leave an item to another rank
            leaf = _value_of(next(item for item in ticket.items if item.index.fqn == name), planner)
        node[key] = leaf
    return {key: _with_lists(item) for key, item in root.items() if item is not _ELSEWHERE}

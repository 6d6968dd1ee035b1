"""One rank's save: it takes the state, agrees with the other ranks on who writes what, and builds its part in C."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from optstate import _native
from optstate._errors import ArgumentError, Error
from optstate._paths import Location
from optstate.torch._checkpoint.local.saving import LocalSave
from optstate.torch._checkpoint.objects import as_state
from optstate.torch._checkpoint.save import replicas
from optstate.torch._checkpoint.save.buffers import Differing, keep_for_each_rank
from optstate.torch._checkpoint.save.collector import rare_collections
from optstate.torch._checkpoint.save.describe import Description
from optstate.torch._checkpoint.save.downloads import Downloads
from optstate.torch._checkpoint.save.layout import layout_of
from optstate.torch._checkpoint.save.lazy import LazyTensors
from optstate.torch._checkpoint.save.rendezvous import Rendezvous
from optstate.torch._checkpoint.save.reuse import Reuse
from optstate.torch._checkpoint.save.walk import Walk
from optstate.torch._checkpoint.unfinished import refuse_to_save
from optstate.torch._core import staging
from optstate.torch._core.placement import local_tensor
from optstate.torch._core.ranks import LostContactError, Ranks

State = Mapping[Any, Any] | torch.nn.Module
# To return before it knows its share, a lazy save copies all of what is not lazy. With more than this it waits instead.
MOST_CLONED_BYTES = 16 << 20
_FLAGS = ("sharded_optimizer", "sharded_tensors", "has_subtrees", "has_buffers", "waits")


def _check_partitions(offers: list[dict[str, Any]]) -> None:
    """ZeroRedundancyOptimizer deals out whole parameters, so an absent rank leaves no gap that a commit would find."""
    present = {tuple(partition) for offer in offers for partition in offer["partitions"]}
    for name, count in {(name, count) for name, _, count in present}:
        if absent := [rank for rank in range(count) if (name, rank, count) not in present]:
            raise ArgumentError(
                f"{name}: ZeroRedundancyOptimizer keeps part of its state on its ranks {absent}, which are not saving "
                "it; every one of them must make this call, with the optimizer under the same key"
            )


def _agree(offers: list[dict[str, Any]]) -> dict[str, Any]:
    if len(folders := {offer["folder"] for offer in offers}) > 1:
        raise ArgumentError(f"the ranks name different folders or steps ({sorted(folders)}); all must pass the same")
    if len({offer["tiers"] for offer in offers}) > 1:
        raise ArgumentError("the ranks' managers differ in `local`, `local_every` or `save_every`; all must agree")
    if len({offer["compress"] for offer in offers}) > 1:
        raise ArgumentError("the ranks differ in `compress`; all must agree")
    _check_partitions(offers)
    flags = {flag: any(offer[flag] for offer in offers) for flag in _FLAGS}
    return flags | {
        "id": offers[0]["id"],
        "local": offers[0]["local"],
        "reuse": offers[0]["reuse"],
        "plan": replicas.find_plan([offer["claims"] for offer in offers]),
    }


class Job:
    """`take` runs on the caller's thread. So does `prepare`, unless the job `is_deferred`."""

    def __init__(
        self,
        path: Location,
        ranks: Ranks,
        snapshot: str | None,
        timeout: float,
        compress: bool,
        reuse: Reuse | None = None,
        local: LocalSave | None = None,
    ) -> None:
        """`snapshot` is None for a save that blocks."""
        self.path, self.ranks, self.snapshot, self.timeout = path, ranks, snapshot, timeout
        self.id, self.local = b"", local
        self._compress, self._reuses = bool(compress), (reuse, local.reuse if local else None)
        self.is_deferred = False
        self.lazy: LazyTensors | None = None
        self.handle = _native.create_state()
        self._downloads = Downloads()
        self._replicas: replicas.Replicas | None = None

    @property
    def options(self) -> "_native.SaveOptions":
        path = self.local.path if self.local and not self.local.is_also_durable else self.path
        reuse, local_reuse = (each.options if each else None for each in self._reuses)
        ranks = self.ranks
        return os.fsencode(path), self.id, ranks.rank, ranks.count, self.timeout, self._compress, reuse, local_reuse

    @property
    def has_downloads(self) -> bool:
        return bool(self._layout.devices)

    @rare_collections()
    def take(self, state: State, may_defer: bool = False) -> None:
        """A save is deferred only if its tensors are as at the last one, so that mistakes show at the call."""
        refuse_to_save(state)
        self._walk = walk = Walk(as_state(state), self.ranks)
        self._locals = list(map(local_tensor, walk.tensors))
        self._layout = layout = layout_of(walk.labels, walk.tensors, self._locals)
        for i in layout.without_streams:
            self._locals[i] = self._locals[i].detach().cpu().resolve_conj().resolve_neg()
        defers = False
        if self.snapshot == "lazy":
            # An alias keeps the memory even if the tensor is given other data.
            for i in (*layout.lazy_on_host, *layout.lazy_staged):
                self._locals[i] = self._locals[i].detach()
            self.lazy = LazyTensors(walk.has_spans)
            self.lazy.watch(layout, walk.tensors, self._locals)
            is_known = layout.agreed_as == (self.ranks.rank, self.ranks.count)
            defers = may_defer and is_known and not walk.subtrees and layout.eager_bytes <= MOST_CLONED_BYTES
        elif self.snapshot and walk.has_stored_spans:
            self.lazy = LazyTensors(is_on_host=True)
        groups = layout.eager_groups.values() if defers else ()
        with torch.no_grad():
            self._clones = [(group, torch.stack([self._locals[i] for i in group])) for group in groups]
        self._after, self.is_deferred = staging.fence(layout.devices), defers

    @rare_collections()
    def prepare(self, rendezvous: Rendezvous, first: Callable[[], None]) -> None:
        """Collective. `first` is the start of this rank's offer, so its failure is everyone's."""

        def offer() -> dict[str, Any]:
            first()
            for group, clones in self._clones:
                for i, clone in zip(group, clones.unbind(), strict=True):
                    self._locals[i] = clone
            self._description = Description(self._walk, self._layout.entries, self._locals, self.snapshot)
            self._claims = self._description.claims() if self.ranks.count > 1 else []
            own: dict[str, Any] = {"id": os.urandom(16).hex(), "folder": self.path.name, "waits": not self.is_deferred}
            own |= {"local": self.local and self.local.name, "tiers": self.local and self.local.is_also_durable}
            own |= {"compress": self._compress, "reuse": [each and each.choice for each in self._reuses]}
            return vars(self._walk.facts) | own | {"claims": replicas.summary_of(self._claims, self.ranks)}

        agreed = rendezvous.decide(offer, _agree)
        self.id = bytes.fromhex(agreed["id"])
        if self.local:
            self.local.name = agreed["local"]
        for reuse, choice in zip(self._reuses, agreed["reuse"], strict=True):
            if reuse and choice:
                reuse.choice = choice
        self.handle.describe(
            ranks=self.ranks.count,
            dp=-1 if agreed["sharded_tensors"] else self.ranks.count,
            zero_stage=1 if agreed["sharded_optimizer"] else -1,
        )
        if self.ranks.count == 1:
            self._build([])
        else:
            self._share_and_build(rendezvous, agreed)
        if agreed["has_subtrees"]:
            rendezvous.decide(self._add_subtrees, lambda _: None)
        self._layout.agreed_as = self.ranks.rank, self.ranks.count

    def _share_and_build(self, rendezvous: Rendezvous, agreed: dict[str, Any]) -> None:
        self._replicas = shared = replicas.Replicas(
            self._claims, agreed["plan"], rendezvous, self.ranks.rank, leaves_lazy=self.snapshot is not None
        )
        differing = shared.differing_buffers(rendezvous, self._after) if agreed["has_buffers"] else []

        def build_and_mark() -> None:
            self._build(differing)
            shared.mark_eager()
            shared.sample_lazy()

        if agreed["waits"]:
            shared.compare(rendezvous, build_and_mark)
        else:
            self._build(differing)

    def _build(self, differing: list[Differing]) -> None:
        tree = self._description.tree
        tensors = self._description.tensors + keep_for_each_rank(differing, tree, self.ranks.rank)
        if self.has_downloads:
            self._downloads.start(tensors, self._after, lazily=self.snapshot == "lazy")
        checksums = self._replicas.start_checksums(self._after) if self._replicas else staging.Fence()
        if self.lazy:
            self.lazy.note_queued(self._after | self._downloads.all | checksums)
        for key, item in tree.items():
            try:
                self.handle.put(key, item)
            except Error as error:
                raise type(error)(f"{key}: {error}") from None
        self._walk.record.write(self.handle)
        if not self.is_deferred:
            (self._downloads.eager if self.snapshot == "lazy" else self._downloads.all | checksums).wait()

    def _add_subtrees(self) -> None:
        failures = []
        for name, subtree in self._walk.subtrees:
            try:
                subtree._save_subtree(self.handle, name, self.ranks)
            except Exception as error:  # the later ones may be collective, so they run all the same
                failures.append(error)
        if failures:
            raise failures[0]

    def wait_for_downloads(self) -> None:
        self._downloads.all.wait()

    @rare_collections()
    def hash_lazy(self) -> None:
        """While the lazy tensors are still borrowed."""
        if self._replicas:
            self._replicas.mark_eager()
            self._replicas.mark_lazy()

    def compare(self, rendezvous: Rendezvous, write: Callable[[], None]) -> None:
        """Returns once `write` has on every rank, and the replicas have proved equal."""
        if self._replicas:
            self._replicas.compare(rendezvous, write)
        else:
            write()

    def commit(self, rendezvous: Rendezvous) -> None:
        rendezvous.commit(lambda: _native.save_commit(self.options))

    @contextlib.contextmanager
    def discarded_on_failure(self) -> Iterator[None]:
        try:
            yield
        except LostContactError:
            raise  # rank 0 may be committing these very files
        except Exception:
            _native.save_discard(self.options)
            raise

    def conclude(self, rendezvous: Rendezvous, write: Callable[[], None]) -> None:
        with self.discarded_on_failure():
            self.compare(rendezvous, write)
            self.commit(rendezvous)

    def close(self) -> None:
        self.handle.close()
        try:
            self._downloads.close()
        finally:
            if self.lazy:
                self.lazy.give_back()

"""What every key-value table has, whichever way it is looked up."""

import atexit
import itertools
import operator
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from optstate import _native
from optstate._errors import ArgumentError, CheckpointWarning, Error, MismatchError, UnsupportedError
from optstate._native import table as native
from optstate._paths import local_folder
from optstate.torch._core.placement import dtype_name
from optstate.torch._core.protocols import SubtreeModule, WeightSource, subtrees_left_out
from optstate.torch._core.ranks import Ranks
from optstate.torch._table.exchange import table_number
from optstate.torch._table.features import indices, one_feature, rows_feature
from optstate.torch._table.freezing import Freezable
from optstate.torch._table.lookup import embed, prefetch
from optstate.torch._table.routing import place_rows, summing_over, table_ranks
from optstate.torch._table.rows import RowForm, Rows, Snapshot, addresses, filled
from optstate.torch._table.scaling import follow_scalers
from optstate.torch._table.settings import (
    OPTIMIZERS,
    TIERS,
    Hyper,
    Info,
    Settings,
    choose,
    is_decoupled,
    parse_info,
    positive,
)
from optstate.torch._table.tracing import untraced
from optstate.torch._table.updates import Updates, accumulating

Window = Mapping[str, torch.Tensor]

_on_ssd: "weakref.WeakSet[KVTable]" = weakref.WeakSet()


@atexit.register
def _remove_scratch_folders() -> None:
    for table in list(_on_ssd):
        table.close()


class KVTable(Freezable, SubtreeModule):
    """An embedding table with one row for each int64 id, which steps its own optimizer. docs/tables.md has the options.

    In a process group it is sharded by default, and then lookups, prefetch, backward and evict are collective.
    """

    def __init__(
        self,
        dim: int,
        optimizer: str = "rowwise_adagrad",
        lr: float = 0.01,
        *,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        weight_decay_mode: str | None = None,
        max_gradient: float | None = None,
        max_norm: float | None = None,
        rowwise_bias_correction: bool = False,
        gradient_scale: float = 1.0,
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        name: str = "",
        init_range: float = 0.01,
        admit_after: int = 1,
        admit_capacity: int | None = None,
        buckets: int | None = None,
        bucket_size: int | None = None,
        num_embeddings: int | None = None,
        tier: str = "ram",
        path: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        offload_state: bool = True,
        shard: "bool | dist.ProcessGroup | None" = None,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(dtype, torch.dtype):
            raise ArgumentError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
        self.dim, self.dtype, self.gradient_scale = operator.index(dim), dtype, gradient_scale
        self.optimizer = choose("optimizer", optimizer, OPTIMIZERS)
        self.tier = choose("tier", tier, TIERS)
        self.num_embeddings, self.offload_state = num_embeddings, offload_state
        self._path = os.fsencode(os.path.abspath(local_folder(path, "path"))) if path else b""
        self._cache_bytes = positive("cache_bytes", cache_bytes)
        self._threads = positive("threads", threads) or (
            0 if "OPTSTATE_THREADS" in os.environ else torch.get_num_threads()
        )
        self._group = table_ranks(shard)
        self._add_flag()
        decoupled = is_decoupled(self.optimizer, weight_decay_mode)
        hyper = Hyper(
            lr, eps, *betas, weight_decay, max_gradient or 0, max_norm or 0, decoupled, rowwise_bias_correction
        )
        rule = positive("buckets", buckets), positive("bucket_size", bucket_size)
        admission = positive("admit_after", admit_after), positive("admit_capacity", admit_capacity)
        self._open(Settings((seed + 2**63) % 2**64 - 2**63, name, init_range, *rule, 0, hyper, *admission))

    def _open(self, settings: Settings) -> None:
        self._form = RowForm(self.dim, self.dtype, self.optimizer)
        self._updates = Updates()
        self._buffers_to_fill: Rows | None = None
        self._table: native.Table | None = native.create(
            self.dim,
            dtype_name(self.dtype),
            OPTIMIZERS.index(self.optimizer),
            positive("num_embeddings", self.num_embeddings),
            TIERS.index(self.tier),
            self._path,
            self._cache_bytes,
            not self.offload_state,
            *self._shard(),
            self._threads,
            settings,
        )
        self._number = table_number(self._group, settings.name, self.dim)
        follow_scalers()
        if self.tier == "ssd":
            _on_ssd.add(self)

    def close(self) -> None:
        """Frees the rows and removes the SSD tier's folder, once no save or export needs them."""
        self._table = None

    @property
    def _handle(self) -> "native.Table":
        if self._table is None:
            raise ArgumentError("the table has been closed")
        return self._table

    def _shard(self) -> tuple[int, int]:
        return (0, 1) if self._group is None else (self._group.rank, self._group.count)

    def _describe(self) -> Info:
        return parse_info(native.describe(self._handle))

    @property
    def num_rows(self) -> int:
        """The rows on this rank."""
        return self._describe().rows

    @property
    def step_count(self) -> int:
        return self._describe().settings.step

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has dropped because of a gradient that was not finite."""
        return self._updates.skipped_steps

    @property
    def lr(self) -> float:
        """May be set between steps."""
        return self._describe().settings.hyper.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        native.set_hyper(self._handle, self._describe().settings.hyper._replace(lr=float(lr)))

    def stats(self) -> dict[str, int]:
        """This rank's rows and buckets, the cache's size, and the rows read from and written to the SSD."""
        info = self._describe()
        names = "rows", "first_bucket", "end_bucket", "cache_bytes", "store_reads", "store_writes"
        return {name: getattr(info, name) for name in names}

    def extra_repr(self) -> str:
        return f"dim={self.dim}, optimizer={self.optimizer!r}, tier={self.tier!r}"

    # Training

    @untraced
    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's row as fp32, of the shape [*ids.shape, dim]."""
        return embed([self], lambda: one_feature(rows_feature, self, ids))[0]

    @untraced
    def prefetch(self, ids: torch.Tensor) -> None:
        """Starts to read these ids' rows from the SSD into the cache, and returns."""
        prefetch([self], lambda: one_feature(rows_feature, self, ids))

    def accumulate(self) -> AbstractContextManager[None]:
        """Backward passes inside the block add up to one step, taken as it ends. An exception discards them."""
        return accumulating([self])

    def evict(self, *, max_age: int | None = None, min_count: int | None = None, max_rows: int | None = None) -> int:
        """Removes the rows that were last updated more than `max_age` steps ago, those with fewer than `min_count`
        updates, and then the oldest, until all ranks together hold `max_rows`. Returns how many this rank lost."""
        if max_age is None and min_count is None and max_rows is None:
            raise ArgumentError("evict needs max_age, min_count or max_rows")
        add_up = None if self._group is None else summing_over(self._group)
        return native.evict(
            self._handle, max_age is not None, max_age or 0, min_count or 0, max_rows is not None, max_rows or 0, add_up
        )

    # Export

    def export(self) -> Rows:
        """This rank's rows, sorted by bucket and id: weight [N, D], weight_id [N, 1], metadata [N, 1], the optimizer's
        momentum1 and momentum2, bucket [owned buckets, 1], step [] and, with admit_after, sightings."""
        if self._buffers_to_fill is not None:
            return dict(self._buffers_to_fill)
        snapshot = Snapshot(self._handle, self._form)
        return snapshot.window(0, snapshot.info.rows)

    def export_windows(self, rows: int = 65536) -> Iterator[Rows]:
        """The table as it is now, in windows of export()'s form. There is at least one."""
        if self._buffers_to_fill is not None:
            raise ArgumentError("the staged buffers are in memory already: use export()")
        return Snapshot(self._handle, self._form).windows(positive("rows", rows))

    def split_optimizer_states(self, ids: torch.Tensor | list[torch.Tensor] | None = None) -> list[list[torch.Tensor]]:
        """[table][state], so here a list of one: row i of each state belongs to ids[i]. None is export()'s order."""
        return [list(self.get_optimizer_state(ids)[0].values())]

    def get_optimizer_state(self, ids: torch.Tensor | list[torch.Tensor] | None = None) -> list[Rows]:
        """The same as split_optimizer_states, with each state under its name."""
        given = ids[0] if isinstance(ids, list | tuple) and len(ids) == 1 else ids
        flat = None if given is None else indices("ids", given).view(-1)  # type: ignore[arg-type]
        if self._buffers_to_fill is not None:
            if flat is not None and not torch.equal(flat, self._buffers_to_fill["weight_id"].view(-1)):
                raise ArgumentError("the staged buffers' states go with their own ids: pass export()['weight_id']")
            return [{name: self._buffers_to_fill[name] for name in self._form.states}]
        if flat is None:
            snapshot = Snapshot(self._handle, self._form)
            return [snapshot.read(0, snapshot.info.rows, snapshot.form.states)]
        states = self._form.allocate(len(flat), self._form.shown_by(self._describe()).states)
        native.fetch(self._handle, addresses(len(flat), {**states, "weight_id": flat}))
        return [states]

    # Import

    def stage_load(self, rows: Window | Iterable[Window] | int | None = None, /, **parts: Any) -> None:
        """Stages rows of this rank's buckets, which apply_load() then puts in place of the table's.

        `rows` is what export() or export_windows() gave; its entries may also be passed by keyword. Given a number of
        rows instead, export() and split_optimizer_states() return buffers of that size, for the caller to fill.
        """
        self.discard_load()
        settings = self._describe().settings._replace(weights_only=False)
        if isinstance(rows, int):
            if rows < 0 or parts:
                raise ArgumentError("stage_load takes a number of rows alone, and it must be 0 or more")
            native.stage(self._handle, settings, 0, 0)
            info = self._describe()
            self._buffers_to_fill = self._form.blank(rows, info.end_bucket - info.first_bucket)
        elif rows is None or isinstance(rows, Mapping):
            self._stage(settings, [{**(rows or {}), **parts}], None)
        elif set(parts) - {"step"}:
            raise ArgumentError("beside windows, stage_load takes only step")
        else:
            self._stage(settings, rows, parts.get("step"))

    def _stage(self, settings: Settings, windows: Iterable[Window], step: int | None, is_copy: bool = False) -> None:
        try:
            remaining = iter(windows)
            first = list(itertools.islice(remaining, 1))
            head = first[0] if first and isinstance(first[0], Mapping) else {}
            step = int(head["step"]) if step is None and "step" in head else step
            settings = settings if step is None else settings._replace(step=int(step))
            if head and self._form.states and not self._trains and head.keys().isdisjoint(self._form.states):
                settings = settings._replace(weights_only=True)
            counts = indices("sightings", head["sightings"]) if "sightings" in head else None
            native.stage(
                self._handle,
                settings if is_copy else settings._replace(import_step=settings.step),
                *((0, 0) if counts is None else (counts.data_ptr(), counts.numel())),
            )
            form = self._form.shown_by(self._describe())
            for window in itertools.chain(first, remaining):
                parts = form.checked(window)
                native.import_rows(self._handle, addresses(len(parts["weight"]), parts))
            if step is None and self.optimizer.endswith("adam") and form.states and self.num_rows:
                raise ArgumentError("Adam's bias correction needs the step that these rows had reached: pass step")
        except BaseException:
            native.settle_load(self._handle, False)
            raise

    def apply_load(self) -> None:
        """Replaces the table's rows with the staged ones. With nothing staged it does nothing."""
        buffers, self._buffers_to_fill = self._buffers_to_fill, None
        if buffers is not None:
            self._stage(self._describe().settings, [filled(buffers)], None)
        native.settle_load(self._handle, True)

    def discard_load(self) -> None:
        self._buffers_to_fill = None
        native.settle_load(self._handle, False)

    # ost.save and ost.load

    def _save_subtree(self, state: _native.State, name: str, ranks: Ranks) -> None:
        if placed := place_rows(name, lambda: self._applied_snapshot("saving"), *self._shard(), ranks):
            snapshot, first_row, total_rows = placed
            native.put_snapshot(snapshot.handle, state, name, first_row, total_rows)

    def _applied_snapshot(self, doing: str) -> Snapshot:
        if self._describe().is_staged:
            raise ArgumentError(f"a load is staged in this table; apply it or discard it before {doing}")
        return Snapshot(self._handle, self._form)

    def _stage_subtree(self, state: _native.State, name: str) -> None:
        self.discard_load()
        before = self._describe().settings
        stored = native.stage_state(self._handle, state, name)
        after = self._describe().settings
        if after.weights_only and self._trains:
            raise MismatchError(
                f"{name} was stored without its optimizer's state, as for serving. Call eval() on the model before the "
                "load, or load a whole checkpoint"
            )
        self._warn_of_rounding(f"{name}/weight", stored)
        if (before.buckets, before.bucket_size) != (after.buckets, after.bucket_size):
            message = f"{name} keeps its saved buckets={after.buckets} and bucket_size={after.bucket_size or None}"
            warnings.warn(message, CheckpointWarning, stacklevel=2)

    def _stage_weight(self, state: _native.State, source: WeightSource) -> None:
        self.discard_load()
        stored, is_merged = native.stage_weight(self._handle, state, source)
        self._warn_of_rounding(source.weight, stored)
        if is_merged:
            message = (
                f"{source.weight}: its optimizer kept several values for each row, and this table takes their mean. "
                "To take the saved run's very steps, give optstate.torchrec column_shards or data_parallel"
            )
            warnings.warn(message, CheckpointWarning, stacklevel=2)

    def _warn_of_rounding(self, name: str, stored: str) -> None:
        if self.dtype != torch.float32 and stored != dtype_name(self.dtype):
            message = f"{name} was rounded from {stored} to {dtype_name(self.dtype)}"
            warnings.warn(message, CheckpointWarning, stacklevel=3)

    def _keeps_optimizer_state(self) -> bool:
        return bool(self._form.states)

    def _takes_serving_export(self) -> bool:
        return not self._trains

    def _settle_subtree(self, apply: bool) -> None:
        native.settle_load(self._handle, apply)

    # state_dict(), pickle and deepcopy hold the whole table in memory

    def _whole(self) -> dict[str, Any]:
        self._refuse_sharded()
        snapshot = self._applied_snapshot("copying it")
        settings = snapshot.info.settings
        extra = {**settings._asdict(), "hyper": settings.hyper._asdict(), "optimizer": self.optimizer}
        del extra["step"]
        return {**snapshot.window(0, snapshot.info.rows), "_extra_state": extra}

    def _refuse_sharded(self) -> None:
        if self._group is not None:
            raise UnsupportedError(
                "no rank holds all of a sharded table, so it has no state_dict: use ost.save and ost.load on the "
                "model, or export() for this rank's rows"
            )

    def _load_whole(self, whole: Mapping[str, Any]) -> None:
        extra = whole["_extra_state"]
        if extra["optimizer"] != self.optimizer and not extra.get("weights_only"):
            raise ArgumentError(f"it was trained with {extra['optimizer']}, and this table uses {self.optimizer}")
        self.discard_load()
        rows = {name: tensor for name, tensor in whole.items() if name != "_extra_state"}
        self._stage(_settings_of(extra, self._describe().settings), [rows], None, is_copy=True)
        self.apply_load()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not subtrees_left_out():
            destination.update({prefix + name: item for name, item in self._whole().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = [] if subtrees_left_out() else [*self._form.parts, "bucket", "step", "_extra_state"]
        if names and isinstance(extra := state_dict.get(prefix + "_extra_state"), Mapping):
            if extra.get("weights_only"):
                names = [name for name in names if name not in self._form.states]
            elif extra.get("admit_after", 1) > 1:
                names.append("sightings")
        whole = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        others = {key: item for key, item in state_dict.items() if key.removeprefix(prefix) not in whole}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        missing_keys.extend(prefix + name for name in names if name not in whole)
        if whole and len(whole) == len(names):
            try:
                self._refuse_sharded()
                self._load_whole(whole)
            except Error as error:
                error_msgs.append(f"the table {prefix.rstrip('.')}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_table": self._whole(), "_updates": None, "_form": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        anchor = vars(self).pop("_anchor", None)  # what a pickle of 0.2.0 or before has for the flag
        self._add_flag(anchor is None or anchor.requires_grad)
        self._open(_settings_of(state["_table"]["_extra_state"], None))
        self._load_whole(state["_table"])


def _settings_of(extra: Mapping[str, Any], own: Settings | None) -> Settings:
    """As in a checkpoint, a table that was saved without admit_after leaves it as it is."""
    given = {**extra, "step": 0, "hyper": Hyper(**extra["hyper"])}
    if own is not None and given.get("admit_after", 1) == 1:
        given.update(admit_after=own.admit_after, admit_capacity=own.admit_capacity)
    return Settings(**{name: given[name] for name in Settings._fields if name in given})

"""ost.load: every rank plans, then reads, then assigns, and the ranks agree after each stage."""

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from optstate import _native
from optstate._checkpoint import Globs, Path, Settings, open_state
from optstate._paths import is_url
from optstate._values import join_name
from optstate.torch._checkpoint import origins, unfinished
from optstate.torch._checkpoint.load.branches import is_shaped_as_stored, names_as_stored
from optstate.torch._checkpoint.load.copies import Copy, copy_of, require_one_save
from optstate.torch._checkpoint.load.crcs import read_and_check
from optstate.torch._checkpoint.load.fetching import fetch_shared
from optstate.torch._checkpoint.load.modules import NO_PLACE, partly_loaded
from optstate.torch._checkpoint.load.reading import LoadReport
from optstate.torch._checkpoint.load.sharing import hints_of, read_shared
from optstate.torch._checkpoint.load.surplus import Keys, unclaimed
from optstate.torch._checkpoint.load.tree import TreeLoad
from optstate.torch._checkpoint.objects import as_state
from optstate.torch._checkpoint.save import background
from optstate.torch._checkpoint.save.collector import rare_collections
from optstate.torch._core.protocols import SubtreeModule
from optstate.torch._core.ranks import Group, Ranks


def _refuse_leftovers(by_rank: list[Keys]) -> None:
    names = [join_name(module, key) for module, keys in unclaimed(by_rank).items() for key in keys]
    if names:
        raise partly_loaded([f"{name}: {NO_PLACE}" for name in names])


@rare_collections()
def run_load(
    state: Any,
    path: Path,
    ranks: Ranks,
    strict: bool,
    options: Mapping[str, Any],
    optional: Mapping[str, Any],
    shard_copies: tuple[tuple[bytes, str], ...] = (),
) -> LoadReport:
    """ost.load, which also loads the entries of `optional` that the checkpoint has."""
    options, grow = {key: each for key, each in options.items() if key != "grow"}, options.get("grow") or ()
    handles: list[_native.State] = []
    loads: list[TreeLoad] = []
    staged: list[SubtreeModule] = []

    def require_fit() -> None:
        if strict and loads[0].reading.problems:
            raise loads[0].misfit(path)

    def plan() -> tuple[Copy, bool, set[int], bool]:
        background.wait_for_pending()
        live = as_state(state)
        as_stored = names_as_stored(options) and is_shaped_as_stored(live)
        handles.append(open_state(path, **options, as_stored=as_stored, copies=shard_copies))
        handles[0].watch_crcs()
        loads.append(load := TreeLoad(handles[0], live, ranks, strict, options, grow))
        load.plan(live, optional)
        require_fit()
        for name, subtree in load.subtrees:
            staged.append(subtree)
            subtree._stage_subtree(handles[0], name)
        for subtree, source in load.embeddings.sources:
            staged.append(subtree)
            subtree._stage_weight(handles[0], source)
        return copy_of(handles[0], path), bool(load.surplus), hints_of(load.reading), is_url(path)

    def plan_unclaimed(by_rank: list[Keys]) -> None:
        loads[0].surplus.settle(by_rank)
        require_fit()

    def assign() -> Keys:
        while staged:
            loads[0].reading.touched.append(staged[0])
            staged.pop(0)._settle_subtree(True)
        return loads[0].assign()

    try:
        copies, surpluses, hints, are_urls = zip(*ranks.agree(plan), strict=True)
        require_one_save(path, list(copies), ranks, options)
        load, reading = loads[0], loads[0].reading
        if any(surpluses):
            ranks.agree(functools.partial(plan_unclaimed, ranks.gather(load.surplus.keys)))
        with unfinished.overwriting(path, reading.touched, (module.view.module for module in load.modules)):
            if all(are_urls):
                fetch_shared(reading, ranks)
            else:
                read_shared(reading, ranks, hints)
            read_and_check(handles[0], ranks, load.read)
            leftovers = ranks.agree(assign)
            if strict:
                _refuse_leftovers(leftovers)
        reading.note_sources()
    finally:
        for subtree in staged:
            subtree._settle_subtree(False)
        for handle in handles:
            handle.close()
    if not (reading.report.missing or reading.report.per_rank):
        unfinished.note_loaded(state)
    reading.issue_warnings()
    return reading.report


def load(
    state: MutableMapping[Any, Any] | torch.nn.Module,
    path: Path,
    *,
    strict: bool = True,
    grow: Globs = (),
    include: Globs = (),
    exclude: Globs = (),
    set: Settings = (),
    names: Path | None = None,
    plan: Path | None = None,
    model: str | None = None,
    optimizer: str | None = None,
    model_layout: str | None = None,
    hf_config: Path | None = None,
    group: Group = None,
    collective: bool = True,
) -> LoadReport:
    """Fills `state` in place from a checkpoint of any format and layout. Values are assigned into the dict.

    An entry that is missing or misshapen, or that a module has no place for, raises; with `strict=False` it is
    reported instead. What a failed load has partly overwritten cannot be saved or stepped until it is loaded again.
    A tensor that matches `grow` may have more rows than were saved: those keep their values, and get zero moments.
    Every rank of `group` makes the call. With `collective=False` this process loads alone.
    """
    options: dict[str, Any] = {"include": include, "exclude": exclude, "set": set, "names": names, "plan": plan}
    options |= {
        "model": model,
        "optimizer": optimizer,
        "model_layout": model_layout,
        "hf_config": hf_config,
        "grow": grow,
    }
    ranks = Ranks(group, collective)
    report = run_load(state, path, ranks, strict, options, {})
    if ranks.rank == 0:
        origins.note_load(state, path)
    return report

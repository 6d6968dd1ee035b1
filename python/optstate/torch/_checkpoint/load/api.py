"""ost.load: every rank plans, then reads, then assigns, and the ranks agree after each stage."""

import os
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from optstate import _native
from optstate._checkpoint import Globs, Path, Settings, open_state
from optstate._errors import StorageError
from optstate.torch._checkpoint import origins
from optstate.torch._checkpoint.load.crcs import read_and_check
from optstate.torch._checkpoint.load.reading import LoadReport
from optstate.torch._checkpoint.load.tree import TreeLoad
from optstate.torch._checkpoint.objects import as_state
from optstate.torch._checkpoint.save import background
from optstate.torch._core.protocols import SubtreeModule
from optstate.torch._core.ranks import Group, Ranks


def _warn_of_surplus(load: TreeLoad, surplus_by_rank: list[list[str]]) -> None:
    """A model with too few layers would otherwise load without a word. Pipeline stages each take a part."""
    if names := sorted(frozenset(surplus_by_rank[0]).intersection(*surplus_by_rank[1:])):
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        load.reading.warn(
            f"the model has no place for {names[0]}{more}. Check that it is the model that was saved; if it is meant "
            "to take only a part, pass strict=False"
        )


def run_load(
    state: Any, path: Path, ranks: Ranks, strict: bool, options: Mapping[str, Any], optional: Mapping[str, Any]
) -> LoadReport:
    """ost.load, which also loads the entries of `optional` that the checkpoint has."""
    handles: list[_native.State] = []
    loads: list[TreeLoad] = []
    staged: list[SubtreeModule] = []

    def plan() -> str:
        background.wait_for_pending()
        live = as_state(state)
        handles.append(open_state(path, **options))
        handles[0].watch_crcs()
        # What `exclude` left out must not be replaced by its likeness, as a model by its averaged copy.
        load = TreeLoad(handles[0], live, ranks, searches=not options.get("exclude"))
        loads.append(load)
        load.plan(live, optional, bool(options.get("include") or options.get("exclude")))
        if strict and load.reading.problems:
            raise load.misfit(path)
        for name, subtree in load.subtrees:
            staged.append(subtree)
            subtree._stage_subtree(handles[0], name)
        return handles[0].facts()["identity"]

    def read() -> list[str]:
        loads[0].reading.read()
        return loads[0].surplus_weights() if strict else []

    def assign() -> None:
        while staged:
            staged.pop(0)._settle_subtree(True)
        for assignment in loads[0].reading.assignments:
            assignment()

    try:
        if len(set(ranks.agree(plan))) > 1:
            raise StorageError(
                f"{os.fspath(path)}: the ranks see different saves. Nothing was loaded. Check that all name one "
                "folder on a shared file system, and that no job is saving there; then load again."
            )
        _warn_of_surplus(loads[0], read_and_check(handles[0], ranks, read))
        ranks.agree(assign)
    finally:
        for subtree in staged:
            subtree._settle_subtree(False)
        for handle in handles:
            handle.close()
    loads[0].reading.issue_warnings()
    return loads[0].reading.report


def load(
    state: MutableMapping[Any, Any] | torch.nn.Module,
    path: Path,
    *,
    strict: bool = True,
    include: Globs = (),
    exclude: Globs = (),
    set: Settings = (),
    names: Path | None = None,
    plan: Path | None = None,
    model: str | None = None,
    optimizer: str | None = None,
    group: Group = None,
    collective: bool = True,
) -> LoadReport:
    """Fills `state` in place from a checkpoint of any format and layout. Values are assigned into the dict.

    A missing or misshapen entry raises before anything is overwritten; with `strict=False` it is reported instead.
    Every rank of `group` makes the call. With `collective=False` this process loads alone.
    """
    options: dict[str, Any] = {"include": include, "exclude": exclude, "set": set, "names": names, "plan": plan}
    options |= {"model": model, "optimizer": optimizer}
    ranks = Ranks(group, collective)
    report = run_load(state, path, ranks, strict, options, {})
    if ranks.rank == 0:
        origins.note_load(state, path)
    return report

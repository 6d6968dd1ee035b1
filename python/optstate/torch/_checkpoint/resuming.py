"""The steps that a run can resume from: those of its folder, and those that its hosts can put together."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from optstate import _native
from optstate._errors import ArgumentError, CheckpointWarning, CorruptError
from optstate._paths import Location
from optstate.torch._checkpoint.load.api import run_load
from optstate.torch._checkpoint.load.reading import LoadReport
from optstate.torch._checkpoint.local import hosts
from optstate.torch._checkpoint.local.peers import Peers
from optstate.torch._checkpoint.local.survey import MANIFEST, Survey, holding_of
from optstate.torch._core.ranks import Ranks


class Found(NamedTuple):
    step: int
    name: str
    path: Location
    survey: Survey | None = None  # of a local step

    @property
    def is_durable(self) -> bool:
        return self.survey is None

    def load(
        self,
        state: Any,
        ranks: Ranks,
        strict: bool,
        options: Mapping[str, Any],
        extras: Mapping[str, Any],
        timeout: float,
    ) -> LoadReport:
        """Collective."""
        if self.survey is None:
            return run_load(state, self.path, ranks, strict, options, extras)
        with contextlib.ExitStack() as stack:
            url_of: Callable[[int, str], str] = "{} {}".format  # a lone process has no peer to name
            if ranks.count > 1:
                peers = Peers(ranks, ranks.on_first(lambda: os.urandom(8).hex()), Path(self.path), timeout)
                url_of = stack.enter_context(contextlib.closing(peers)).url_of
            places = self.survey.places(ranks.rank, Path(self.path), url_of)
            manifest, _ = places.pop(MANIFEST)[0]
            copies = tuple((os.fsencode(path), place) for each in places.values() for path, place in each)
            return run_load(state, manifest, ranks, strict, options, extras, copies)


def _warn(text: str) -> None:
    warnings.warn(text, CheckpointWarning, stacklevel=4)


class Search:
    """All of it is collective."""

    def __init__(self, folder: Location, local: Path | None, ranks: Ranks) -> None:
        self._folder, self._local, self._ranks = folder, local, ranks
        self._passed_over: set[int] = set()

    @functools.cached_property
    def _opened(self) -> "tuple[list[_native.Job], int, int]":
        jobs: list[_native.Job] = []

        def open_job() -> tuple[int, int]:
            jobs.append(_native.job_open(os.fsencode(self._folder)))
            return _native.job_highest_steps(jobs[0])

        return jobs, *self._ranks.on_first(open_job)

    @property
    def job(self) -> "_native.Job | None":
        """On the first rank."""
        return next(iter(self._opened[0]), None)

    def _durable(self) -> Iterator[Found]:
        """It raises after the last, unless the run is new."""
        before = None
        while True:
            ask = functools.partial(_native.run_latest, os.fsencode(self._folder), before)
            step, name, passed_over = self._ranks.on_first(ask)
            for text in passed_over:
                _warn(text)
            if step < 0:
                return
            yield Found(step, name, self._folder / name)
            before = step, name

    def _local_names(self, folder: Path) -> tuple[list[list[int]], list[tuple[int, str]]]:
        """The hosts, and the steps of the run's line of which any has a part, newest first."""

        def look() -> tuple[object, list[str]]:
            with contextlib.suppress(OSError):
                return hosts.identity_of(folder), hosts.steps_in(folder)
            return self._ranks.rank, hosts.steps_in(folder)

        def choose() -> list[tuple[int, str]]:
            taken = ((_native.job_takes_local(jobs[0], name), name) for name in set().union(*names))
            return [(key[0], name) for key, name in sorted((each for each in taken if each[0]), reverse=True) if key]

        jobs = self._opened[0]
        identities, names = zip(*self._ranks.agree(look), strict=True)
        return hosts.group(identities), self._ranks.on_first(choose)

    def _survey(self, step: int, path: Path, members: list[list[int]]) -> Found | None:
        is_leader = any(host[0] == self._ranks.rank for host in members)
        holdings: list[Any] = self._ranks.agree(lambda: holding_of(path) if is_leader else None)
        found = Found(step, path.name, path, survey := Survey(members, [holdings[host[0]] for host in members]))
        if flaw := survey.flaw():
            self.pass_over(found, flaw)
        return None if flaw else found

    def newest_first(self) -> Iterator[Found]:
        """The run's folder is asked only once it may have a higher step than the hosts, so that none of it is read."""
        durable, ahead, exhausted = self._durable(), None, None
        members, steps = self._local_names(self._local) if self._local else ([], [])
        highest = self._opened[1] if steps else -1
        for step, name in steps:
            while highest > step:
                if ahead:
                    yield ahead
                try:
                    ahead = next(durable, None)
                except CorruptError as error:
                    ahead, exhausted = None, error
                highest = ahead.step if ahead else -1
            if self._local and (found := self._survey(step, self._local / name, members)):
                yield found
        if exhausted:
            raise exhausted
        yield from [ahead] if ahead else []
        yield from durable

    def numbered(self, step: int) -> Iterator[Found]:
        members, steps = self._local_names(self._local) if self._local else ([], [])
        for name in (name for number, name in steps if number == step):
            if self._local and (found := self._survey(step, self._local / name, members)):
                yield found
        try:
            _, name = self._ranks.on_first(lambda: _native.run_find(os.fsencode(self._folder), step))
        except ArgumentError as error:
            on_hosts = sorted({number for number, _ in steps} - {step})
            raise (ArgumentError(f"{error}. Its hosts have {on_hosts}") if on_hosts else error) from None
        yield Found(step, name, self._folder / name)

    def pass_over(self, found: Found, cause: object) -> None:
        self._passed_over.add(found.step)
        what = f"{found.name} is damaged" if found.is_durable else f"the local step {found.step} cannot be used"
        _warn(f"{what} and is passed over: {cause}")

    def settle_on(self, found: Found, is_chosen: bool) -> None:
        """Says that the job has loaded it."""
        jobs, _, last_local = self._opened
        self._ranks.on_first(lambda: _native.job_continue(jobs[0], os.fsencode(found.name)))
        if last_local > found.step and last_local not in self._passed_over and not is_chosen:
            why = "none of these hosts has it" if self._local else "this manager has no `local`"
            _warn(
                f"the run had saved step {last_local} to its hosts' own disks, but {why}; it resumes from {found.step}"
            )

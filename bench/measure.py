"""What the benchmarks share. Each bench_*.py has `run() -> list[Result]`, and ends with `main(run)`."""

from __future__ import annotations

import itertools
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
TOOL = BUILD / "optstate"
MEDIA = {"tmpfs": Path("/dev/shm"), "disk": BUILD}


@dataclass(frozen=True)
class Result:
    """A cost of ours beside a peer's from the same run, or beside a fixed bound. Less is better."""

    job: str
    ours: float
    peer: str  # "bound" for a fixed figure
    theirs: float
    unit: str = "s"
    target: float | None = None  # the least theirs / ours that meets it: 2 for "2 x faster", 1 / 1.25 for "1.25 x"
    headline: bool = False  # shown in the README's chart

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        return "met" if self.ratio >= self.target else "MISSED"


def best_seconds(work: Callable[[], object], repeats: int = 5, before: Callable[[], object] = lambda: None) -> float:
    """The fastest of several runs; `before` runs untimed ahead of each."""
    times = []
    for _ in range(repeats):
        before()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_mib(command: Sequence[object]) -> float:
    """Runs the command and returns its peak resident memory. GNU time forks it from a small process."""
    with tempfile.NamedTemporaryFile("r") as report:
        timed = ["/usr/bin/time", "-f", "%M", "-o", report.name, *map(str, command)]
        done = subprocess.run(timed, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
        return int(report.read()) / 1024


@contextmanager
def scratch(medium: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="optstate-bench-", dir=MEDIA[medium]) as folder:
        yield Path(folder)


def table(results: Sequence[Result]) -> str:
    rows = ["| Job | optstate | Peer | Peer / optstate | Target | |", "|---|---|---|---|---|---|"]
    for result in results:
        target = "" if result.target is None else f"{result.target:.2f}"
        rows.append(
            f"| {result.job} | {result.ours:.4g} {result.unit} | {result.peer}: {result.theirs:.4g} {result.unit} "
            f"| {result.ratio:.2f} | {target} | {result.verdict} |"
        )
    return "\n".join(rows)


def _ratio(result: Result) -> str:
    return f"**{result.ratio:.2f}**" if result.headline else f"{result.ratio:.2f}"


def headlines(page: str) -> dict[str, float]:
    """The ratios that `figures` has put in bold, by their job and peer."""
    found, job = {}, ""
    for first, peer, ratio in re.findall(r"^\|(.*?)\|.*?\|(.*?)\|(.*?)\|$", page, re.MULTILINE):
        job = first.strip() or job
        if "**" in ratio:
            found[f"{job}\nbeside {peer.rpartition(':')[0].strip()}"] = float(ratio.strip(" *"))
    return found


def figures(results: Sequence[Result]) -> str:
    """The manual's table: each figure once, with a row for each peer. It has no targets or bounds."""
    rows = ["| Job | optstate | Peer | Peer / optstate |", "|---|---|---|---|"]
    for (job, ours, unit), same in itertools.groupby(results, lambda result: (result.job, result.ours, result.unit)):
        peers = [f"{one.peer}: {one.theirs:.4g} {unit} | {_ratio(one)}" for one in same if one.peer != "bound"]
        first, *others = peers or ["|"]
        rows += [f"| {job} | {ours:.4g} {unit} | {first} |", *(f"| | | {peer} |" for peer in others)]
    return "\n".join(rows)


def main(run: Callable[[], Sequence[Result]]) -> None:
    print(table(run()))

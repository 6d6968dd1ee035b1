"""The busiest rank's work and memory in a save and a resume by simulated ranks, divided by their number."""

from __future__ import annotations

import json
import shutil
import subprocess
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from measure import BUILD, Result, best_seconds, main, peak_mib, scratch
from optstate import _native
from optstate.torch._checkpoint.local import hosts
from optstate.torch._checkpoint.local.saving import LocalSave
from optstate.torch._checkpoint.local.survey import Holding, Survey
from optstate.torch._checkpoint.save import replicas
from optstate.torch._checkpoint.save.collector import rare_collections

FEW, MANY = 1024, 16384
RANKS_A_HOST = 8
TENSORS = 100
LEEWAY = 1.5  # sorting adds a logarithm, and a larger job leaves the caches


def judging_a_save(ranks: int, folder: Path) -> Callable[[], object]:
    """Rank 0's: who holds which replica, and the three rounds of a local save. Each answer is sent as JSON."""
    own = np.random.default_rng(0).integers(1 << 62, size=(ranks, TENSORS), dtype=np.uint64)
    own[:, :10] = own[0, :10]
    own[:, 10:20] = own[np.arange(ranks) % RANKS_A_HOST, 10:20]
    claims = [replicas._packed(hashes) for hashes in own]
    save = LocalSave(folder, 1, False)
    save.begin(_native.job_open(bytes(folder / f"run{ranks}")))
    offers = [(f"host {rank // RANKS_A_HOST}", None, [save.name] * 3) for rank in range(ranks)]

    @rare_collections()  # as in a save
    def work() -> None:
        later = [save._judge(offers, lambda: None, is_last) for is_last in (False, True)]
        for verdicts in replicas._find_teams(claims), save._cast(offers), *later:
            for verdict in verdicts:
                json.dumps(verdict)

    return work


def planning_a_resume(ranks: int, folder: Path) -> Callable[[], object]:
    identities = [f"host {rank // RANKS_A_HOST}" for rank in range(ranks)]
    names = [f"{'0' * 32}-rank{rank:05}-0.safetensors" for rank in range(ranks)]
    pairs = ((first, (first + ranks // 2) % ranks) for first in range(0, ranks, RANKS_A_HOST))
    holdings = [Holding([name for at in pair for name in names[at : at + RANKS_A_HOST]], ranks, True) for pair in pairs]

    def work() -> None:
        survey = Survey(hosts.group(identities), holdings)
        assert survey.flaw() is None
        survey.places(ranks - 1, folder, "peer://{}/{}".format)

    return work


def costs_of(ranks: int) -> Iterator[tuple[str, float, float]]:
    """Each stage's seconds and bytes."""
    with scratch("tmpfs") as folder:
        for stage, make in {
            "rank 0 judges a save": judging_a_save,
            "a rank finds the copies": planning_a_resume,
        }.items():
            seconds = best_seconds(work := make(ranks, folder), 3)
            tracemalloc.start()
            work()
            yield stage, seconds, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()

        def program(step: str) -> list[object]:
            return [BUILD / "bench/many_ranks", step, folder / "step", str(ranks), str(TENSORS)]

        subprocess.check_output(program("write"))
        seconds = float(subprocess.check_output(program("commit")))
        shutil.rmtree(folder / "step")
        subprocess.check_output(program("write"))
        yield "rank 0 commits", seconds, peak_mib(program("commit")) * 2**20
        seconds = min(float(subprocess.check_output(program("plan"))) for _ in range(3))
        yield "a rank opens and plans", seconds, peak_mib(program("plan")) * 2**20


def run() -> list[Result]:
    results = []
    for (stage, *few), (_, *many) in zip(list(costs_of(FEW)), list(costs_of(MANY)), strict=True):
        for what, unit, scale, small, large in zip(("", ", memory"), ("us", "bytes"), (1e6, 1), few, many, strict=True):
            job = f"{stage}{what}, for each of {MANY:,} ranks"
            results.append(Result(job, large * scale / MANY, f"of {FEW:,}", small * scale / FEW, unit, 1 / LEEWAY))
    return results


if __name__ == "__main__":
    main(run)

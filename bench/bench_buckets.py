"""Saves, loads and conversions on MinIO, through a relay that adds 20 ms to each request."""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

from measure import ROOT, TOOL, Result, best_seconds, main, peak_mib, scratch

sys.path.append(str(ROOT / "tests"))
from support import servers
from support.relay import Relay
from support.sparse import sparse_safetensors

TENSORS, SHAPE = 100, (768, 1024)
DELAY_SECONDS = 0.02
MIB = 1 << 20
PEER = "DCP with s3torchconnector"


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / MIB


def time_job(who: str, job: str, threads: int) -> None:
    """Prints its best time, and the peak of memory beyond the state and the imports."""
    import torch
    import torch.distributed.checkpoint as dcp
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    import optstate._buckets.bucket  # noqa: F401
    import optstate.torch as ost

    torch.manual_seed(job == "save")
    state = {f"t{number}": torch.rand(SHAPE) for number in range(TENSORS)}
    url, config = f"s3://test/{who}", {"s3client_config": S3ClientConfig(force_path_style=True)}
    work = {
        ("ours", "save"): lambda: ost.save(state, url),
        ("ours", "load"): lambda: ost.load(state, url),
        ("dcp", "save"): lambda: dcp.save(
            state, storage_writer=S3StorageWriter("us-east-1", url, thread_count=threads, **config), no_dist=True
        ),
        ("dcp", "load"): lambda: dcp.load(
            state, storage_reader=S3StorageReader("us-east-1", url, **config), no_dist=True
        ),
    }[who, job]
    before = resident_mib()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before
    print(json.dumps([best_seconds(work), peak]))
    torch.manual_seed(True)
    assert all(torch.equal(tensor, torch.rand(SHAPE)) for tensor in state.values())


def measured(who: str, job: str, threads: int = 1) -> list[float]:
    variables = os.environ | {"PYTHONPATH": str(ROOT / ".venv-s3-peers"), "PYTHONWARNINGS": "ignore"}
    words = [sys.executable, __file__, who, job, str(threads)]
    return json.loads(subprocess.run(words, env=variables, check=True, stdout=subprocess.PIPE).stdout)


def s5cmd_seconds(source: str, target: str) -> float:
    def copy(part_mib: int, parts: int) -> None:
        program = [servers.PROGRAMS / "s5cmd", "--endpoint-url", os.environ["AWS_ENDPOINT_URL"], "--log", "error"]
        subprocess.run([*program, "cp", "-p", str(part_mib), "-c", str(parts), source, target], check=True)

    return min(best_seconds(lambda each=each: copy(*each), 3) for each in [(50, 5), (16, 8), (8, 16)])


def saves_and_loads(folder: Path) -> list[Result]:
    ours, theirs = {}, {}
    for job in "save", "load":
        ours[job] = measured("ours", job)
    for threads in 1, 4:
        for job in "save", "load":
            theirs[job] = min(measured("dcp", job, threads), theirs.get(job, [float("inf")]))
    bare = {"load": s5cmd_seconds("s3://test/ours/*", f"{folder}/files/")}
    bare["save"] = s5cmd_seconds(f"{folder}/files/*", "s3://test/s5cmd/")
    results = []
    for job in "save", "load":
        name = f"{job} 315 MB in a bucket"
        results += [
            Result(name, ours[job][0], "s5cmd", bare[job], target=1 / 1.25),
            Result(name, ours[job][0], PEER, theirs[job][0], target=1, headline=job == "load"),
            Result(f"{job}, memory beyond the state", ours[job][1], PEER, theirs[job][1], "MiB", target=1),
        ]
    return results


def conversions(folder: Path) -> list[Result]:
    source = sparse_safetensors(folder / "large.safetensors", 10 * TENSORS * SHAPE[0] * SHAPE[1])
    interpreter = peak_mib([TOOL, "inspect", "s3://test/ours"])
    jobs = {
        "3.1 GB from a disk to a bucket": [source, "s3://test/large"],
        "3.1 GB from bucket to bucket, as DCP": ["s3://test/large", "s3://other/large", "--to", "dcp"],
    }
    return [
        Result(f"{name}, memory", peak_mib([TOOL, "convert", *words]) - interpreter, "bound", 256, "MiB", target=1)
        for name, words in jobs.items()
    ]


def measure_offline() -> None:
    servers.forget_clouds()
    with scratch("tmpfs") as folder, servers.minio(folder) as endpoint, Relay(endpoint, DELAY_SECONDS) as relay:
        os.environ.update(servers.VARIABLES, AWS_ENDPOINT_URL=relay.endpoint)
        print(json.dumps([vars(result) for result in saves_and_loads(folder) + conversions(folder)]))


def run() -> list[Result]:
    words = [ROOT / "scripts/offline", sys.executable, __file__, "offline"]
    return [Result(**each) for each in json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)]


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["offline"]:
            measure_offline()
        case [who, job, threads]:
            time_job(who, job, int(threads))
        case _:
            main(run)

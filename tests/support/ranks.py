"""Runs a function on real processes joined by gloo."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

# Ranks fork from a server that has imported these once, so each starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "pytest"]
)


def _rank_main(rank, ranks, folder, collective_timeout, function, arguments):
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        timeout = datetime.timedelta(seconds=collective_timeout)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=ranks, rank=rank)
        outcome = (True, function(*arguments))
    except BaseException:
        outcome = (False, traceback.format_exc())
    Path(folder, f"{rank}.tmp").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.tmp").rename(Path(folder, str(rank)))
    # A rank that left now could break a collective that a slower one is still finishing. The parent ends it.
    time.sleep(600)


def run_ranks(ranks, function, *arguments, timeout=240, collective_timeout=120, may_die=()):
    """Returns what `function(*arguments)` gave on each rank; None for a rank in `may_die` that did."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, ranks, folder, collective_timeout, function, arguments))
            for rank in range(ranks)
        ]
        results = {}
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            while waiting := [rank for rank in range(ranks) if rank not in results]:
                assert time.monotonic() < deadline, f"ranks {waiting} hang"
                time.sleep(0.02)
                for rank in waiting:
                    if Path(folder, str(rank)).exists():
                        succeeded, results[rank] = pickle.loads(Path(folder, str(rank)).read_bytes())
                        assert succeeded, f"rank {rank} failed:\n{results[rank]}"
                    elif not processes[rank].is_alive():
                        assert rank in may_die, f"rank {rank} died with exit code {processes[rank].exitcode}"
                        results[rank] = None
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
        return [results[rank] for rank in range(ranks)]

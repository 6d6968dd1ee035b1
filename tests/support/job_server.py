"""Jobs of a trainer that lives in a process of its own. That imports the trainer once, and forks each job's ranks."""

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from support.paths import ROOT

SECONDS_FOR_A_JOB = 600


class JobFailed(Exception):
    """Its text is the end of the log of the rank that failed first."""


class JobServer:
    """Runs `script`, which calls `serve`, with an overlay in front of the environment's packages."""

    def __init__(self, script, overlay):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT / overlay), str(ROOT / "tests")]),
            "PYTHONWARNINGS": "ignore",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCHDYNAMO_DISABLE": "1",
            "HF_HUB_OFFLINE": "1",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, script], env=environment, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def submit(self, ranks, **options):
        """What the job returned on rank 0. The ranks work in an empty folder."""
        with tempfile.TemporaryDirectory() as folder:
            pickle.dump((ranks, folder, options), self._process.stdin)
            self._process.stdin.flush()
            failed = pickle.load(self._process.stdout)
            if failed is not None:
                raise JobFailed(f"rank {failed}: ...{Path(folder, f'{failed}.log').read_text()[-5000:]}")
            return pickle.loads(Path(folder, "result").read_bytes())


def _be_rank(job, rank, folder, options):
    status = 1
    try:
        os.chdir(folder)
        log = os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        signal.alarm(SECONDS_FOR_A_JOB)
        result = job(**options)
        if rank == 0:
            Path(folder, "result").write_bytes(pickle.dumps(result))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _first_failure(job, ranks, folder, options):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(unused.getsockname()[1]), WORLD_SIZE=str(ranks))
    running = {os.fork() or _be_rank(job, rank, folder, options): rank for rank in range(ranks)}
    failed = None
    while running:
        pid, status = os.wait()
        rank = running.pop(pid, None)
        if status and failed is None and rank is not None:
            failed = rank
            for other in running:
                os.kill(other, signal.SIGKILL)
    return failed


def serve(import_job):
    """The server's side. `import_job()` gives the function that each rank calls, with torchrun's variables set."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    job = import_job()
    gc.freeze()  # trainers collect garbage often, and each rank would walk all that is imported
    while sys.stdin.buffer.peek(1):
        pickle.dump(_first_failure(job, *pickle.load(sys.stdin.buffer)), answers)
        answers.flush()

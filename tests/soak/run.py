"""Stops a job under torchrun at random moments, and starts it again. Half of the restarts keep one rank count, and
must end in the bits of an uninterrupted run. The rest have 1 to 4 ranks. Each epoch must have every sample once.

torchrun and its ranks are forked from this process, which has imported PyTorch, so that a restart is cheap.
"""

import argparse
import collections
import functools
import os
import random
import select
import shutil
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch._dynamo
import torch.distributed.run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

import optstate
import optstate.torch as ost

PATIENCE_SECONDS = 120
STOPS = ("SIGKILL to all", "SIGKILL to a rank", "SIGTERM to all", "SIGTERM to torchrun")


def require(condition, failure):
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def torchrun(ranks, *arguments):
    """Its store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    store = functools.partial(torch.distributed.TCPStore, master_listen_fd=listener.fileno())
    static_tcp_rendezvous.TCPStore = store
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = f"--nproc-per-node {ranks} --start-method fork --monitor-interval 0.02 --local-addr 127.0.0.1"
    options += f" --master-addr 127.0.0.1 --master-port {listener.getsockname()[1]} --run-path"
    torch.distributed.run.main([*options.split(), str(Path(__file__).with_name("job.py")), *map(str, arguments)])


class Attempt:
    """One torchrun, in a process group of its own. Signals go only to that group and its members."""

    def __init__(self, folder, ranks, epochs=10**9):
        self.log, self.output = folder.with_suffix(".log"), folder.with_suffix(".out")
        self.log.write_text("")
        self._alive, held_by_all = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                os.setpgid(0, 0)
                output = os.open(self.output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
                os.dup2(output, 1)
                os.dup2(output, 2)
                tempfile.tempdir = str(folder.parent)  # what a killed job leaves goes with the soak's folder
                torchrun(ranks, folder, self.log, epochs)
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        os.setpgid(self.pid, self.pid)
        os.close(held_by_all)

    def logged(self, word):
        return [int(line.split()[1]) for line in self.log.read_text().splitlines() if line.startswith(word)]

    def has_ended(self):
        """It is not reaped yet, so no other process can get the group's number."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def wait_until(self, condition):
        deadline, size = time.monotonic() + PATIENCE_SECONDS, 0
        while not condition() and not self.has_ended():
            if size < (size := self.log.stat().st_size):
                deadline = time.monotonic() + PATIENCE_SECONDS
            require(time.monotonic() < deadline, f"the job hangs; see {self.output}")
            time.sleep(0.01)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self.pid, signal.SIGKILL)
        select.select([self._alive], [], [], PATIENCE_SECONDS)
        os.close(self._alive)
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class Run:
    def __init__(self, folder):
        self.folder = folder
        self.lowest = self.highest = self.epoch = 0  # the steps that the next start may resume

    def account_for(self, attempt, has_saved_all=False):
        require(not attempt.logged("miscounted"), f"an epoch has a sample twice or not at all; see {attempt.log}")
        for step in attempt.logged("resumed"):
            require(self.lowest <= step <= self.highest, f"resumed {step}, not one of {self.lowest}..{self.highest}")
        if resumed := attempt.logged("resumed"):
            self.highest = max(resumed + attempt.logged("trained"))
            self.lowest = self.highest if has_saved_all else max(resumed + attempt.logged("committed"))
        self.epoch = max([self.epoch, *attempt.logged("epoch")])

    def interrupt(self, ranks, stop, dice):
        with Attempt(self.folder, ranks) as attempt:
            if stop == "SIGKILL to a rank" or dice.random() < 0.85:
                steps = dice.randrange(1, 20)
                attempt.wait_until(lambda: len(attempt.logged("trained")) >= steps * ranks)
                time.sleep(dice.uniform(0, 0.1))
            else:  # while it starts or resumes
                time.sleep(dice.uniform(0, 1))
            require(not attempt.has_ended(), f"the job ended by itself; see {attempt.output}")
            is_training = len(attempt.logged("resumed")) == ranks
            number = signal.SIGKILL if "SIGKILL" in stop else signal.SIGTERM
            if stop.endswith("all"):
                os.killpg(attempt.pid, number)
            else:
                os.kill(dice.choice(attempt.logged("pid")) if stop.endswith("rank") else attempt.pid, number)
            attempt.wait_until(lambda: False)
        self.account_for(attempt, has_saved_all=is_training and number == signal.SIGTERM)

    def finish(self, ranks, epochs):
        with Attempt(self.folder, ranks, epochs) as attempt:
            attempt.wait_until(lambda: False)
        self.account_for(attempt)
        require(attempt.status == 0, f"the last start failed; see {attempt.output}")
        with optstate.open(ost.CheckpointManager(self.folder, sigterm=False).latest()) as last:
            require(last["epochs_checked"] == epochs, f"{last['epochs_checked']} of {epochs} epochs were counted")
            return {name: last[name][...].tobytes() for name in last if name.startswith(("model/", "optimizer/state/"))}


def soak(folder, rank_counts, dice):
    run, stops = Run(folder), collections.Counter()
    for number, ranks in enumerate(rank_counts, 1):
        stop = dice.choice(STOPS)
        run.interrupt(ranks, stop, dice)
        stops[stop] += 1
        print(f"{folder.name} {number}: {ranks} ranks, {stop} after step {run.highest}", flush=True)
    epochs = run.epoch + 2
    final = run.finish(rank_counts[-1], epochs)
    print(f"{folder.name}: each of {epochs} epochs had every sample once, through {dict(stops)}", flush=True)
    return final, epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("restarts", type=int, nargs="?", default=100)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    require(arguments.restarts >= 2, "it takes at least two restarts")
    dice, scratch = random.Random(arguments.seed), Path(tempfile.mkdtemp(prefix="optstate-soak-"))
    print(f"seed {arguments.seed}, in {scratch}", flush=True)

    ranks, half = dice.randint(2, 4), arguments.restarts // 2
    found, epochs = soak(scratch / "fixed", [ranks] * half, dice)
    expected = Run(scratch / "uninterrupted").finish(ranks, epochs)
    require(expected and found == expected, "the weights or their optimizer state differ from the uninterrupted run's")
    print(f"fixed: all {len(found)} tensors equal the uninterrupted run's, bit for bit", flush=True)
    soak(scratch / "elastic", [dice.randint(1, 4) for _ in range(arguments.restarts - half)], dice)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()

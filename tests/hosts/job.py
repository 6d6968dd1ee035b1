"""Usage: job.py NOTES FOLDER ACT...

Trains with FSDP2 across the hosts, and does each act in turn. An act leaves a note for the test under its name.
"""

import hashlib
import json
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import optstate
import optstate.torch as ost
from optstate.torch._checkpoint.local.streams import Stream
from support.training import Net, train, two_groups, whole_state

NOTES, FOLDER = Path(sys.argv[1]), Path(sys.argv[2])
TIMEOUT = 24


def note(topic, contents):
    (draft := NOTES / f"draft.{dist.get_rank()}").write_text(json.dumps(contents))
    draft.rename(NOTES / f"{topic}.{dist.get_rank()}")


def digest_of(state):
    tensors = whole_state(**state)
    return hashlib.sha256(
        b"".join(name.encode() + each.numpy().tobytes() for name, each in tensors.items())
    ).hexdigest()


def new_state(is_sharded_by_us=False):
    model = Net(dist.get_world_size(), hidden=40_000)
    if is_sharded_by_us:
        return {"model": model, "optimizer": ost.AdamW(two_groups(model), shard=True, max_grad_norm=1.0)}
    return {"model": fully_shard(model), "optimizer": torch.optim.AdamW(two_groups(model))}


class Run:
    def __init__(self):
        tiers = {"save_every": 4, "local": FOLDER / "local", "local_every": 1}
        self.manager = ost.CheckpointManager(FOLDER / "run", **tiers, timeout=TIMEOUT, rng=False)
        self.state, self.step = new_state(), 0

    def resume(self, _=None):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", optstate.CheckpointWarning)
            self.step = self.manager.resume(self.state)
        found = {"step": self.step, "digest": digest_of(self.state), "sources": self.manager.report.sources}
        return found | {"warnings": [str(each.message) for each in caught]}

    def _advance(self):
        train(**self.state, steps=1, start=self.step)
        self.step += 1
        return self.manager.step(self.state, self.step)

    def train_to(self, last):
        digests = {}
        while self.step < int(last):
            self._advance()
            digests[self.step] = digest_of(self.state)  # collectives, beside the copies
        self.manager.wait()
        return digests

    def stall_in_copy(self):
        """Each rank stops with its link open, until the test has done its harm."""

        def send_later(stream, file, *rest):
            if file.suffix == ".safetensors":
                note("copying", None)
                self.wait_for("harmed")
            send(stream, file, *rest)

        send, Stream.send_range = Stream.send_range, send_later
        pending = self._advance()
        self.wait_for("harmed")
        start, error = time.monotonic(), pending.exception()
        return {"seconds": time.monotonic() - start, "error": isinstance(error, optstate.StorageError) and str(error)}

    def wait_for(self, topic):
        while not (NOTES / topic).exists():
            time.sleep(0.02)

    def save_plainly(self):
        """With our own sharded optimizer, beside one that is not sharded."""
        state, whole = new_state(True), new_state(True)
        whole["optimizer"] = ost.AdamW(two_groups(whole["model"]), max_grad_norm=1.0)
        train(**state), train(**whole)
        ost.save(state, FOLDER / "blocking")
        ost.async_save(state, FOLDER / "background", snapshot="lazy").result()
        torch.testing.assert_close(state["model"].state_dict(), whole["model"].state_dict())
        return digest_of(state)

    def load_plainly(self):
        states = {name: new_state(name == "blocking") for name in ("blocking", "background")}
        for name, state in states.items():
            ost.load(state, FOLDER / name)
        return [digest_of(state) for state in states.values()]


dist.init_process_group("gloo")
run = Run()
for act in sys.argv[3:]:
    name, *arguments = act.split(":")
    note(act, getattr(run, name)(*arguments))
run.wait_for("the end")
os._exit(1)

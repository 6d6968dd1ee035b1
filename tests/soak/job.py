"""One rank of the soak's training job. Arguments: the run's folder, a log, and the number of epochs."""

import datetime
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import optstate.torch as ost

SAMPLES = 203  # no multiple of any global batch
signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a forked rank has torchrun's handler
folder, log_path, epochs = sys.argv[1], sys.argv[2], int(sys.argv[3])
log_file = os.open(log_path, os.O_WRONLY | os.O_APPEND)


def log(word, number):
    os.write(log_file, f"{word} {number}\n".encode())


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index, torch.arange(16.0).mul(index).sin() + 0.1 * torch.randn(16)


def train_step(indices, inputs):
    optimizer.zero_grad()
    (model(inputs) - inputs).square().sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    scheduler.step()
    counts = torch.bincount(indices, minlength=SAMPLES)
    dist.all_reduce(counts)
    state["seen"] += counts


torch.set_num_threads(1)
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
log("pid", os.getpid())
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 99), nn.GELU(), nn.Dropout(0.1), nn.Linear(99, 16))
torch.manual_seed(1 + dist.get_rank())
optimizer = ost.AdamW(model.parameters(), lr=0.003, shard=True)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9995)
# The result may depend on neither of these, so they differ from start to start.
workers, persistent = 1 + os.getppid() % 2, os.getppid() % 4 > 1
loader = ost.ElasticLoader(Samples(), 3, shuffle=True, num_workers=workers, persistent_workers=persistent)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
state |= {"seen": torch.zeros(SAMPLES, dtype=torch.int64), "epochs_checked": 0}

with ost.CheckpointManager(folder, keep=2, save_every=3, snapshot="lazy") as manager:
    step = manager.resume(state)
    log("resumed", step)
    while loader.epoch < epochs:
        log("epoch", loader.epoch)
        for batch in loader:
            step += 1
            train_step(*batch)
            log("trained", step)
            if pending := manager.step(state, step):
                pending.add_done_callback(lambda save, step=step: save.exception() or log("committed", step))
        if not state["seen"].eq(1).all():
            log("miscounted", loader.epoch - 1)
            sys.exit(1)
        state["seen"].zero_()
        state["epochs_checked"] += 1
    manager.save(state, step + 1)
dist.barrier()
dist.destroy_process_group()

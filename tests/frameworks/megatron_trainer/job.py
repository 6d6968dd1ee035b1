"""One rank of a job: Megatron's own `pretrain` and GPT builder, on made-up tokens, watched from outside."""

import functools
import io
import multiprocessing
import os
import sys

import adam
import live
import torch
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, get_args, training

PLAIN_TYPES = (bool, int, float, str, type(None))


class Samples(torch.utils.data.Dataset):
    """A sample follows from its number, so a job that resumes at another one has another loss."""

    def __len__(self):
        return 10_000

    def __getitem__(self, number):
        args = get_args()
        return torch.randint(args.vocab_size, (args.seq_length + 1,), generator=torch.Generator().manual_seed(number))


def datasets(_, vp_stage=None):
    return Samples(), None, None


datasets.is_distributed = True  # every rank reads for itself


def forward_step(batches, model):
    batch = next(batches)
    tokens, labels = batch[:, :-1], batch[:, 1:]
    length = tokens.shape[1]
    future = ~torch.ones(1, 1, length, length).tril().bool()

    def total(losses):
        loss, count = losses.float().sum(), torch.tensor(losses.numel(), dtype=torch.int)
        return loss, count, {"lm loss": torch.stack([loss.detach(), count])}

    return model(tokens, torch.arange(length).expand_as(tokens), future, labels=labels), total


class Finished(Exception):
    pass


class Job:
    def __init__(self, steps, fused_adam):
        self.steps, self.fused_adam = steps, fused_adam
        self.report = {"losses": []}

    def load_checkpoint(self, stock, *objects, **options):
        load = functools.partial(stock, *objects, **options)
        iteration, flops = load() if self.fused_adam else adam.load_into_torch_adam(load, objects[1])
        self.report["loaded"] = live.snapshot(*objects, iteration)
        if not self.steps:
            raise Finished
        return iteration, flops

    def save_checkpoint(self, stock, iteration, *objects, **options):
        # This fills fresh memory with NaN. Megatron saves the padding of its buffers without ever setting it.
        torch.use_deterministic_algorithms(True)
        stock(iteration, *objects, **options)
        torch.use_deterministic_algorithms(False)
        self.report["saved"] = live.snapshot(*objects[:3], iteration)

    def train_step(self, stock, *objects, **options):
        result = stock(*objects, **options)
        of_last_stage = live.gather(result[0].get("lm loss"))[-1]
        self.report["losses"].append(float(of_last_stage))
        return result

    def checkpoint_and_decide_exit(self, stock, *objects):
        stock(*objects)
        if len(self.report["losses"]) == self.steps:
            self.report["final"] = live.snapshot(*objects[:4])
            raise Finished
        return False


def run(flags, steps, fused_adam, cwd):
    os.chdir(cwd)
    job = Job(steps, fused_adam)
    for name in ("load_checkpoint", "save_checkpoint", "train_step", "checkpoint_and_decide_exit"):
        setattr(training, name, functools.partial(getattr(job, name), getattr(training, name)))
    if fused_adam:
        adam.use_fused_adam()
    # The stock queue is a manager's, whose process would import PyTorch again for each rank.
    queue = filesystem_async._results_queue = multiprocessing.Queue()
    queue.get_nowait = functools.partial(queue.get, timeout=120)

    sys.argv[1:] = flags
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    try:
        training.pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
    except Finished:
        torch.distributed.barrier()
        job.report["args"] = {name: value for name, value in vars(args).items() if type(value) in PLAIN_TYPES}
        # Megatron makes a plain pickle of a tensor name a function of its own.
        torch.save(job.report, report := io.BytesIO())
        return report.getvalue()
    raise AssertionError("the run ended before it had made its steps")

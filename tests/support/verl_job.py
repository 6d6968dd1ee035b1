"""The other end of verl_runs.Verl."""

import importlib
import os

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch.distributed.fsdp import FullyShardedDataParallel, _init_utils
from torch.distributed.tensor import DTensor
from torchdata.stateful_dataloader import StatefulDataLoader

from support.job_server import serve

BATCH = 12
IN_FP32 = {"param_dtype": "fp32", "reduce_dtype": "fp32", "buffer_dtype": "fp32"}


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def plain_name(name):
    return name.replace("_fsdp_wrapped_module.", "")


class Rank:
    """The public methods are the actions."""

    def __init__(self, job, model_folder):
        from verl.trainer.config import CheckpointConfig
        from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
        from verl.workers.engine.fsdp import FSDPEngine

        model = {"load_tokenizer": False, "use_remove_padding": False, "enable_gradient_checkpointing": False}
        model["override_config"] = {"attn_implementation": "eager", "_experts_implementation": "eager"}
        schedule = {"lr_warmup_steps": 2, "total_training_steps": 10, "lr_scheduler_type": "cosine"}
        self.engine = FSDPEngine(
            HFModelConfig(path=model_folder, **model | job["model"]),
            FSDPEngineConfig(**{"use_torch_compile": False, "mixed_precision": IN_FP32} | job["engine"]),
            FSDPOptimizerConfig(
                **{"lr": 0.02, "betas": (0.9, 0.95), "weight_decay": 0.1} | schedule | job["optimizer"]
            ),
            CheckpointConfig(**job["checkpoint"]),
        )
        torch.manual_seed(3)
        self.engine.initialize()
        self.module, self.optimizer = self.engine.module, self.engine.optimizer
        self.vocabulary = job["config"]["vocab_size"]
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        samples = range(20 * BATCH)
        sampler = torch.utils.data.DistributedSampler(samples, self.ranks, self.rank, drop_last=True)
        self.loader = StatefulDataLoader(samples, max(BATCH // self.ranks, 1), sampler=sampler)
        self.batches = None

    def train(self, steps, tokens=None):
        """Returns the losses. A step's batch, `tokens` or else random, is the same on any number of ranks."""
        losses = []
        for _ in range(steps):
            seeded = torch.Generator().manual_seed(self.engine.lr_scheduler.last_epoch)
            batch = torch.tensor(tokens) if tokens else torch.randint(self.vocabulary, (BATCH, 9), generator=seeded)
            own = batch[self.rank :: self.ranks]
            self.engine.optimizer_zero_grad()
            loss = self.module.train()(input_ids=own, labels=own, use_cache=False).loss
            loss = loss * len(own) * self.ranks / len(batch)
            loss.backward()
            self.engine.optimizer_step()
            self.engine.lr_scheduler_step()
            losses.append(sum(gathered(loss.item())) / self.ranks)
        return losses

    def logits(self, tokens):
        with torch.no_grad():
            return self.module.eval()(input_ids=torch.tensor(tokens), use_cache=False).logits.tolist()

    def save(self, folder):
        self.engine.save_checkpoint(str(folder))

    def load(self, folder):
        self.engine.load_checkpoint(str(folder), del_local_after_load=False)

    def _supervised(self, run):
        from verl.utils.checkpoint import CheckpointHandler

        return CheckpointHandler(self.engine, self.loader, default_local_dir=str(run))

    def save_run(self, run):
        """As the supervised trainer does, with its data loader and the tracker file."""
        self._supervised(run).save_checkpoint(self.engine.lr_scheduler.last_epoch)

    def load_run(self, run):
        return self._supervised(run).load_checkpoint()

    def next_samples(self):
        self.batches = self.batches or iter(self.loader)
        return sorted(sample for batch in gathered(next(self.batches).tolist()) for sample in batch)

    def _fsdp1_state(self):
        with FullyShardedDataParallel.summon_full_params(self.module, writeback=False):
            named = self.module.named_parameters(remove_duplicate=False)
            weights = {plain_name(name): weight.detach().clone() for name, weight in named}
        # full_optim_state_dict mixes up the moments of original parameters on a CPU, so FSDP's own tables are asked.
        states, shards = {}, self.engine.device_mesh.shape[-1]
        for prefix, unit in self.module.named_modules():
            if not isinstance(unit, FullyShardedDataParallel) or not unit._handle:
                continue
            flat = unit._handle.flat_param
            names = [plain_name(f"{prefix}.{name}".lstrip(".")) for name in flat._fqns]
            owners = zip(flat._params, ([name] for name in names), strict=True) if flat._params else [(flat, names)]
            for parameter, members in owners:
                held = [state for state in gathered(self.optimizer.state.get(parameter))[:shards] if state]
                sizes = [weights[name].numel() for name in members]
                for key in held[0] if held else ():
                    joined = torch.cat([state[key].flatten() for state in held])
                    for at, name in enumerate(members):
                        part = (
                            joined[0] if key == "step" else joined[: sum(sizes)].split(sizes)[at].view_as(weights[name])
                        )
                        states.setdefault(name, {})[key] = part
        return weights, states

    def dump(self, file):
        """Writes the live weights and optimizer state, whole, under the names of a state. Returns the group."""
        if isinstance(self.module, FullyShardedDataParallel):
            weights, states = self._fsdp1_state()
        else:
            weights = dict(self.module.named_parameters(remove_duplicate=False))
            states = {name: self.optimizer.state.get(weight, {}) for name, weight in self.module.named_parameters()}
        tensors = {f"model/{name}": weight for name, weight in weights.items()}
        tensors |= {f"optimizer/state/{name}/{key}": item for name in states for key, item in states[name].items()}
        whole = {name: item.full_tensor() if isinstance(item, DTensor) else item for name, item in tensors.items()}
        if self.rank == 0:
            save_file({name: item.detach().contiguous().clone() for name, item in whole.items()}, str(file))
        group = {key: self.optimizer.param_groups[0][key] for key in ("lr", "betas", "eps", "weight_decay")}
        return group | {"last_epoch": self.engine.lr_scheduler.last_epoch}


def merge(folder, target):
    from verl.model_merger import base_model_merger, fsdp_model_merger

    # The tests' models have no tokenizer.
    base_model_merger.hf_tokenizer = base_model_merger.hf_processor = lambda *_, **__: None
    config = base_model_merger.ModelMergerConfig(
        "merge", "fsdp", target_dir=target, local_dir=folder, hf_model_config_path=f"{folder}/huggingface"
    )
    fsdp_model_merger.FSDPModelMerger(config).merge_and_save()


def run(merged=None, **job):
    if merged:
        return merge(*merged)
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        torch.manual_seed(7)
        config = transformers.AutoConfig.for_model(**job["config"])
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    dist.barrier()
    rank = Rank(job, os.path.abspath("model"))
    answers = [getattr(rank, action)(*arguments) for action, *arguments in job["actions"]]
    dist.barrier()
    return answers


def import_job():
    os.environ.update(VERL_PLATFORM="nvidia", USE_HUB_KERNELS="NO")
    from verl.plugin.platform.platform_cuda import PlatformCUDA

    # verl has no platform for a CPU, so the CPU takes the place of CUDA's device.
    PlatformCUDA.device_name, PlatformCUDA.device_module = "cpu", torch.cpu
    PlatformCUDA.current_device = lambda _: torch.device("cpu")
    PlatformCUDA.communication_backend_name = lambda _: "gloo"
    torch.cpu.empty_cache = lambda: None
    torch.cpu.memory_allocated = torch.cpu.memory_reserved = lambda *_: 0
    torch.cpu.mem_get_info = lambda *_: (0, 0)
    _init_utils._check_module_states_for_sync_module_states = lambda *_: None
    importlib.import_module("verl.workers.engine.fsdp.transformer_impl").load_fsdp_model_to_gpu = lambda _: None
    # Each rank would import these for itself.
    for family in ("llama", "qwen2", "qwen3", "qwen3_moe"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return run


if __name__ == "__main__":
    serve(import_job)

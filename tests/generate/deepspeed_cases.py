"""DeepSpeed runs, each of which saves another variant of the format.

    cd tests && python -m generate.deepspeed_cases corpus [CASE...]

writes those of CORPUS, or the ones named, to that folder. The others are run by
tests/frameworks/test_deepspeed_variants.py.
"""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

from generate.deepspeed_runs import VOCABULARY, Run, adamw, language_loss, two_groups, write_case

# isort: split
import peft
import transformers
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

WIDTH = 7
BF16 = {"bf16": {"enabled": True}}
TORCH_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}


def zero(stage, **settings):
    return {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000, **settings}
    }


def feed_forward(width=WIDTH):
    return nn.Sequential(nn.Linear(width, 11), nn.Tanh(), nn.Linear(11, width))


class Tiny(nn.Module):
    """Has a tied head, a frozen parameter and buffers of two dtypes."""

    def __init__(self, block=feed_forward, width=WIDTH):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5, requires_grad=False)
        self.register_buffer("shift", torch.rand(width))
        self.register_buffer("calls", torch.tensor(0))
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        self.calls += 1
        x = self.embed(tokens) * self.gain
        x = x + self.shift.to(x.dtype)
        for block in self.blocks:
            y = block(x)
            x = x + (y[0] if isinstance(y, tuple) else y)
        return self.head(self.norm(x))


def mixture(*ep_sizes):
    def build():
        sizes = iter(ep_sizes)
        model = Tiny(lambda width: MoE(width, feed_forward(), num_experts=4, ep_size=next(sizes), min_capacity=24))
        torch.manual_seed(dist.get_rank())
        for name, p in model.named_parameters():
            if "deepspeed_experts" in name:
                nn.init.normal_(p, std=0.3)
        return model

    return build


def expert_adamw(model):
    named = [{**group, "name": f"dense{g}"} for g, group in enumerate(two_groups(model))]
    return torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer(named), lr=0.01)


def one_group(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def language_model(kind, **settings):
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 6}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes | tokens | {"use_cache": False} | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def lora():
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(language_model("Llama", tie_word_embeddings=True), settings)


class Fused(nn.Module):
    """Fused projections, as in Phi-3, that work on any rank's share."""

    def __init__(self, width, hidden=12):
        super().__init__()
        self.qkv_proj, self.o_proj = nn.Linear(width, 20), nn.Linear(12, width)
        self.gate_up_proj, self.down_proj = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x):
        *queries, keys, values = self.qkv_proj(x).chunk(5, -1)
        x = self.o_proj(torch.cat([query * keys + values for query in queries], -1))
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(gate.sigmoid() * up)


def fused(hidden=12):
    return Tiny(lambda width: Fused(width, hidden))


FUSED_LAYERS = [
    {"patterns": [r".*\.qkv_proj\.weight$"], "partition_type": "column", "shape": [[12, 4, 4], -1]},
    {"patterns": [r".*\.gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1]},
    {"patterns": [r".*\.(o|down)_proj\.weight$"], "partition_type": "row"},
]
FUSED_RULES = {"use_default_specs": False, "layer_specs": FUSED_LAYERS}
FUSED_AUTOTP = {"tensor_parallel": {"autotp_size": 2, "partition_config": FUSED_RULES}, **TORCH_ADAM}


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    return language_model("Mixtral", num_local_experts=4, **sizes)


AUTOTP = {"tensor_parallel": {"autotp_size": 2}, **TORCH_ADAM}


AUTOEP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}}


class Table(nn.Module):
    """Embeds tokens and scores activations. Each stage that holds it trains a `scale` of its own."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.scale = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return (x * self.scale) @ self.weight.T if x.is_floating_point() else self.weight[x] * self.scale


def pipeline(tied=True):
    end = TiedLayerSpec("table", Table) if tied else LayerSpec(Table)
    layers = [
        end,
        LayerSpec(nn.Linear, WIDTH, WIDTH),
        LayerSpec(nn.Tanh),
        LayerSpec(nn.LayerNorm, WIDTH),
        torch.tanh,
        end,
    ]
    return PipelineModule(layers, num_stages=2, loss_fn=language_loss, partition_method="uniform", seed_layers=True)


def name_last_scale(name):
    return "5.scale" if name == "tied_modules.table.scale" and dist.get_rank() >= dist.get_world_size() // 2 else name


class Parallel(nn.Module):
    """A gated block as Megatron cuts it: `up` in two fused parts on axis 0, and `down` on axis 1.

    It leaves out the reductions, so the ranks' replicas drift apart, as they can in real runs."""

    def __init__(self, width, ranks=2):
        super().__init__()
        rank = dist.get_rank() % ranks
        self.up = nn.Parameter(torch.cat([part.chunk(ranks)[rank] for part in torch.randn(2, 6, width)]))
        self.down = nn.Parameter(torch.randn(width, 6).chunk(ranks, 1)[rank].clone())

    def forward(self, x):
        gate, value = (x @ self.up.T).chunk(2, -1)
        return (gate.sigmoid() * value) @ self.down.T


def grid_of_two():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    across = [dist.new_group([first, first + 1]) for first in range(0, ranks, 2)][rank // 2]
    along = [dist.new_group(list(range(first, ranks, 2))) for first in range(2)][rank % 2]
    facts = {"model_parallel": (rank % 2, 2, across), "data_parallel": (rank // 2, ranks // 2, along)}
    return SimpleNamespace(
        **{
            f"get_{axis}_{what}": lambda value=value: value
            for axis, values in facts.items()
            for what, value in zip(("rank", "world_size", "group"), values, strict=True)
        }
    )


def parallel_pipeline():
    layers = [LayerSpec(Table), LayerSpec(Parallel, WIDTH), LayerSpec(Parallel, WIDTH), LayerSpec(Table)]
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
    return PipelineModule(
        layers, topology=topology, loss_fn=language_loss, partition_method="uniform", seed_layers=True
    )


def whole_pipeline():
    layers = nn.Sequential()
    for number, build in enumerate([Table, lambda: Parallel(WIDTH, 1), lambda: Parallel(WIDTH, 1), Table]):
        torch.manual_seed(1234 + number)
        layers.append(build())
    return layers


STAGES = {"pipeline": {"stages": 2}}
NVME = {"device": "nvme", "nvme_path": "nvme"}
CPU_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
MUON = {"optimizer": {"type": "Muon", "params": {"lr": 0.01}}}

CORPUS = {
    "deepspeed-moe-ep2-dp4": Run(
        "ZeRO-2 with two MoE layers of 4 experts on 2 expert-parallel ranks: a file for each expert, local numbers in "
        "param_shapes, and expert groups with 2 partitions where the others have 4",
        mixture(2, 2),
        4,
        zero(2) | BF16,
        expert_adamw,
    ),
    "deepspeed-zero3-nvme-dp2": Run(
        "ZeRO-3 with the optimizer on NVMe: large sub-groups in offloaded_tensors/, small ones in the .pt files",
        lambda: Tiny(width=48),
        2,
        zero(3, offload_optimizer=NVME, sub_group_size=500) | BF16 | CPU_ADAM | {"aio": {"block_size": 1024}},
        None,
        how="The size from which DeepSpeed swaps a tensor was lowered from 1 MiB to 1 KiB, to keep the files small.",
    ),
    "deepspeed-zero3-lora-dp3": Run(
        "ZeRO-3 with a PEFT LoRA model: the frozen base, which has a tied head, only as slices in the model files",
        lora,
        3,
        zero(3) | BF16,
        one_group,
    ),
    "deepspeed-zero2-round-robin-dp3": Run(
        "ZeRO-2 with round_robin_gradients and parameter_alignment: a reordered flat buffer with padding inside it",
        Tiny,
        3,
        zero(2, round_robin_gradients=True, parameter_alignment=True) | BF16,
        client_state={"epoch": 2},
    ),
    "deepspeed-zero2-elastic-dp3": Run(
        "ZeRO-2 with elastic_checkpoint: lists of trimmed moments, and no param_groups",
        Tiny,
        3,
        zero(2, elastic_checkpoint=True) | BF16,
    ),
    "deepspeed-universal-from-zero3": Run(
        "Universal checkpoint made from ZeRO-3 with sub-groups: bare flat tensors, and the step in optimizer_state.pt",
        Tiny,
        2,
        zero(3, sub_group_size=100) | BF16,
        universal=True,
    ),
    "deepspeed-autotp-fused-tp2": Run(
        "AutoTP with fused qkv_proj and gate_up_proj, described by affine_map and sub-parameter patterns",
        fused,
        2,
        zero(1) | FUSED_AUTOTP,
        None,
        tp=2,
    ),
    "deepspeed-pipe-tied-pp2-dp2": Run(
        "PipelineModule with a tied layer in both stages, a parameter of it that is not tied, and an empty layer file",
        pipeline,
        4,
        zero(1) | BF16 | STAGES,
        rename=name_last_scale,
    ),
}

OTHERS = {
    "zero0-bf16": Run("The unfused wrapper, with two groups", Tiny, 1, BF16),
    "zero0-fp32": Run("A bare optimizer", Tiny, 1, {}, one_group),
    "zero1-nadam": Run("A scalar state", Tiny, 2, zero(1) | BF16, lambda model: torch.optim.NAdam(two_groups(model))),
    "zero3-adagrad": Run("Another state", Tiny, 2, zero(3), lambda model: torch.optim.Adagrad(two_groups(model))),
    "zero2-muon": Run("Momentum that is not partitioned", Tiny, 3, zero(2, reduce_scatter=False) | BF16 | MUON, None),
    "zero2-lora": Run("A frozen base in the module", lora, 2, zero(2) | BF16, one_group),
    "moe-zero0": Run("An optimizer file for each expert-parallel rank", mixture(2, 2), 2, {}, one_group),
    "moe-zero0-bf16": Run("The same with masters", mixture(2, 2), 2, BF16, expert_adamw),
    "moe-data-first": Run(
        "Two expert-parallel sizes, on ranks in the other order",
        mixture(2, 4),
        4,
        zero(1) | BF16 | {"use_data_before_expert_parallelism": True},
        expert_adamw,
    ),
    "autoep-zero2": Run("Stacked experts", mixtral, 4, zero(2) | BF16 | AUTOEP | TORCH_ADAM, None),
    "autoep-zero3": Run("Stacked experts in stage 3", mixtral, 4, zero(3) | BF16 | AUTOEP | TORCH_ADAM, None),
    "autoep-universal": Run("Stacked experts", mixtral, 2, zero(1) | BF16 | AUTOEP | TORCH_ADAM, None, universal=True),
    "autotp-uneven": Run(
        "Three heads on two ranks",
        lambda: language_model("Llama", num_key_value_heads=3, intermediate_size=11),
        4,
        zero(2) | AUTOTP,
        None,
        tp=2,
    ),
    "autotp-fused-uneven": Run(
        "Fused parts that are cut unevenly",
        lambda: fused(11),
        2,
        zero(1) | FUSED_AUTOTP,
        None,
        tp=2,
    ),
    "autotp-zero0": Run("No ZeRO", fused, 2, FUSED_AUTOTP, None, tp=2),
    "autotp-zero3": Run("Stage 3", fused, 4, zero(3) | FUSED_AUTOTP, None, tp=2),
    "autotp-universal": Run("Universal", fused, 2, zero(1) | FUSED_AUTOTP, None, tp=2, universal=True),
    "pipe-zero0": Run("Names from the layers' order", lambda: pipeline(tied=False), 2, STAGES, one_group),
    "pipe-zero0-bf16": Run("Names from the layers' values", lambda: pipeline(tied=False), 2, BF16 | STAGES),
    "pipe-universal": Run("No layer files", lambda: pipeline(tied=False), 2, zero(1) | BF16 | STAGES, universal=True),
    "megatron-tp2-dp2": Run(
        "An mpu", lambda: Tiny(Parallel), 4, zero(1), adamw, 2, lambda: Tiny(lambda w: Parallel(w, 1)), grid_of_two
    ),
    "megatron-tp2-pp2": Run(
        "Layer files for each rank",
        parallel_pipeline,
        4,
        zero(1) | {"pipeline": {"stages": 2, "pipe_partitioned": False, "grad_partitioned": False}},
        one_group,
        2,
        whole_pipeline,
    ),
}

if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    # Once, here, and not in every rank.
    for build in (lora, mixtral):
        build()
    for name in names or CORPUS:
        shutil.rmtree(Path(folder, name), ignore_errors=True)
        write_case((CORPUS | OTHERS)[name], Path(folder, name))

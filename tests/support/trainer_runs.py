"""Short runs of the stock Trainer, with or without DeepSpeed, inside a rank of support.ranks."""

import os
import random
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig

from support.cli import optstate
from support.tensors import assert_same_bits
from support.zero_engine import prepare_deepspeed, snapshot

ROWS, SAVED_STEP, GLOBAL_BATCH = 96, 2, 12
SMALL = {"vocab_size": ROWS, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


class Tower(nn.Module):
    """No model of transformers, and not in the order of its names. Its shapes alone prove the order."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(ROWS, 6)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6)) for _ in range(11)))
        self.answer = nn.Linear(6, 3)

    def forward(self, input_ids, labels):
        return {"loss": self.answer(self.blocks(self.words(input_ids))).square().mean()}


def build(name):
    import peft
    import transformers as hf

    def llama(made=hf.LlamaForCausalLM):
        return made(hf.LlamaConfig(intermediate_size=8, pad_token_id=0, **SMALL))

    def lora(model, **options):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))

    def frozen():
        model = llama()
        model.model.embed_tokens.requires_grad_(False)
        return model

    dense = SMALL | {"intermediate_size": 8, "num_key_value_heads": 2}
    # With these sizes an expert's matrices are square, so that no shape tells them apart.
    sparse = dense | {"moe_intermediate_size": 8, "num_experts": 3, "num_experts_per_tok": 2}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    parts = {
        "text_config": {"model_type": "llama", **dense},
        "vision_config": {"model_type": "clip_vision_model", **vision},
    }
    return {
        "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=3, **dense)),
        "qwen2_moe": lambda: hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(shared_expert_intermediate_size=8, **sparse)),
        "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sparse)),
        "gpt_neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(intermediate_size=8, rotary_pct=1, **SMALL)),
        "llava": lambda: hf.LlavaForConditionalGeneration(hf.LlavaConfig(**parts)),
        "gemma3": lambda: hf.Gemma3ForConditionalGeneration(
            hf.Gemma3Config(text_config=dense | {"head_dim": 4}, vision_config=vision, mm_tokens_per_image=4)
        ),
        "llama": llama,
        "frozen": frozen,
        "tower": Tower,
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_positions=8, **SMALL)),
        "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(ffn_dim=8, word_embed_proj_dim=8, **SMALL)),
        "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(intermediate_size=8, **SMALL)),
        "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(d_kv=4, d_ff=8, decoder_start_token_id=0, **SMALL)),
        "lora": lambda: lora(llama(), target_modules="all-linear"),
        "dora": lambda: lora(llama(), target_modules=["k_proj", "q_proj"], use_dora=True, modules_to_save=["lm_head"]),
        "biased": lambda: lora(llama(), target_modules=["k_proj", "q_proj"], lora_bias=True),
        "named": lambda: peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False), "tuned"),
        "ia3": lambda: peft.get_peft_model(llama(), peft.IA3Config()),
        "prompt": lambda: peft.get_peft_model(
            llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ),
    }[name]()


def pretend_to_have_gpus():
    """Accelerate uses FSDP only where its processes have accelerators. FSDP itself runs on CPUs."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    stock = AcceleratorState.__init__

    def init(self, *given, fsdp_plugin=None, **options):
        if fsdp_plugin is not None:
            state = PartialState(cpu=True)
            state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")
        stock(self, *given, fsdp_plugin=fsdp_plugin, **options)

    AcceleratorState.__init__ = init
    # FSDP1 frees what it has offloaded, which crashes where that was on the CPU already.
    for config in (FullStateDictConfig, FullOptimStateDictConfig):
        config.offload_to_cpu = property(lambda _: False, lambda *_: None)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def plain_snapshot(trainer):
    state = {f"weight/{name}": whole(tensor) for name, tensor in trainer.model.state_dict().items()}
    for name, p in trainer.model.named_parameters():
        for key, item in ({"master": p} | trainer.optimizer.state[p]).items() if p.requires_grad else ():
            state[f"{key}/{name}"] = float(item) if key == "step" else whole(item)
    return state


@dataclass
class Seen:
    state: dict = None  # at the saved step
    rows: list = field(default_factory=list)  # of each step after it, from all ranks
    rates: list = field(default_factory=list)


@dataclass(frozen=True)
class TrainerRun:
    model: str
    stage: int | None = None
    batch: int | None = None
    deepspeed: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)

    def under(self, stage, **changes):
        return replace(self, stage=stage, **changes)

    def config(self):
        automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
        zero = {"stage": self.stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
        return {
            "zero_optimization": zero,
            "bf16": {"enabled": "auto"},
            **dict.fromkeys(automatic, "auto"),
            **self.deepspeed,
        }

    def train(self, folder, resume_from=None):
        """Saves into `folder` at SAVED_STEP, or resumes there, and takes two more steps."""
        import transformers as hf

        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        if self.stage:
            prepare_deepspeed()
            os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        options = {
            "per_device_train_batch_size": self.batch or GLOBAL_BATCH // dist.get_world_size(),
            "max_steps": SAVED_STEP + 2,
            "save_steps": SAVED_STEP,
            "learning_rate": 0.01,
            "weight_decay": 0.1,
            "optim": "adamw_torch",
            "use_cpu": True,
            "deepspeed": self.config() if self.stage else None,
            "disable_tqdm": True,
            "report_to": [],
            "remove_unused_columns": False,
        }
        arguments = hf.TrainingArguments(str(folder), **options | self.arguments)
        seen, stage, rows = Seen(), self.stage, []

        class Watcher(hf.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == SAVED_STEP:
                    seen.state = snapshot(trainer.model_wrapped) if stage else plain_snapshot(trainer)
                if state.global_step >= SAVED_STEP:
                    seen.rates.append(trainer.optimizer.param_groups[0]["lr"])
                random.random(), np.random.rand()  # so that a resume has generators to restore
                rows.clear()

            def on_step_end(self, args, state, control, **_):
                if state.global_step > SAVED_STEP:
                    gathered = [None] * dist.get_world_size()
                    dist.all_gather_object(gathered, rows)
                    seen.rows.append(sorted(row for own in gathered for row in own))

        torch.manual_seed(1)
        model = build(self.model)
        with torch.no_grad():  # a frozen base is in no checkpoint, and all else must come from one
            for p in model.parameters():
                p.add_(1 if resume_from and p.requires_grad else 0)
        model.register_forward_pre_hook(lambda _, a, k: rows.extend(k["input_ids"][:, 0].tolist()), with_kwargs=True)
        data = [dict.fromkeys(["input_ids", "labels"], (torch.arange(4) + row) % ROWS) for row in range(ROWS)]
        trainer = hf.Trainer(model, arguments, train_dataset=data, callbacks=[Watcher()])
        trainer.train(resume_from and str(resume_from))
        dist.barrier()
        return seen


def convert(*arguments):
    if dist.get_rank() == 0:
        optstate("convert", *arguments)
    dist.barrier()


def assert_goes_on(resumed, first, label):
    """The masters and moments are the same bits, and the next steps have the same rows and rates."""
    kept = [name for name in first.state if name.startswith(("master/", "exp_avg", "step/"))]
    assert any(first.state[name].any() for name in kept if name.startswith("exp_avg_sq/")), label
    for name in kept:
        if name.startswith("step/"):
            assert resumed.state[name] == first.state[name], (label, name)
        else:
            assert_same_bits(resumed.state[name], first.state[name], f"{label}: {name}")
    for name in (name for name in first.state if name.startswith("weight/")):
        assert_same_bits(resumed.state[name].to(first.state[name].dtype), first.state[name], f"{label}: {name}")
    assert len(first.rows) == 2
    assert (resumed.rows, resumed.rates) == (first.rows, first.rates), label

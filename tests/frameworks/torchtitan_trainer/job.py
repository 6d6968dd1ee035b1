"""One rank of a job of torchtitan's Trainer. support/torchtitan.py has the options."""

import functools
import json
import os
from pathlib import Path

import datasets
import tokenizers
import torch
import torch.distributed as dist
import torchtitan
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torchtitan.components.optimizer import ParamGroupConfig
from torchtitan.hf_datasets import text_datasets
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm
from torchtitan.models.llama3.config_registry import llama3_debugmodel

ROWS, LENGTH = 12, 8  # of a step's batch, on any number of ranks
MOMENTS = ("exp_avg", "exp_avg_sq")


def model_spec(twin, fused_qkv):
    """torchtitan's form of the model that a config.json describes."""
    hidden, vocabulary, head = twin["hidden_size"], twin["vocab_size"], twin["head_dim"]
    rope = {"dim": head, "max_seq_len": LENGTH, "theta": twin["rope_theta"]}
    sizes = {"n_layers": twin["num_hidden_layers"], "dim": hidden, "fuse_qkv": fused_qkv, "attn_backend": "flex"}
    sizes |= {"n_heads": twin["num_attention_heads"], "n_kv_heads": twin["num_key_value_heads"]}
    if twin["model_type"] == "llama":
        spec, model = llama3.model_registry("debugmodel"), llama3.Llama3Model
        sizes |= {"hidden_dim": twin["intermediate_size"], "rope": ComplexRoPE.Config(**rope)}
        # Its own Llamas' heads all add up to the hidden size.
        llama3.make_gqa_config = functools.partial(llama3.make_gqa_config, head_dim=head)
        layers = llama3._build_llama3_layers(**sizes)
    elif twin["model_type"] == "qwen3":
        spec, model = qwen3.model_registry("debugmodel"), qwen3.Qwen3Model
        sizes |= {"hidden_dim": twin["intermediate_size"], "rope": CosSinRoPE.Config(**rope)}
        layers = qwen3._build_qwen3_layers(**sizes, head_dim=head)
    else:
        spec, model = qwen3.model_registry("debugmodel_moe"), qwen3.Qwen3Model
        sizes |= {"moe_hidden_dim": twin["moe_intermediate_size"], "rope": CosSinRoPE.Config(**rope)}
        sizes |= {"num_experts": twin["num_experts"], "top_k": twin["num_experts_per_tok"]}
        layers = qwen3._build_qwen3_moe_layers(**sizes, head_dim=head, moe_comm_backend="standard")
    drawn = {"weight": functools.partial(torch.nn.init.normal_, std=0.2)}
    spec.model = model.Config(
        dim=hidden,
        vocab_size=vocabulary,
        layers=layers,
        enable_weight_tying=twin["tie_word_embeddings"],
        tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=hidden, param_init=drawn),
        norm=RMSNorm.Config(
            normalized_shape=hidden, eps=twin["rms_norm_eps"], param_init={"weight": torch.nn.init.ones_}
        ),
        lm_head=Linear.Config(in_features=hidden, out_features=vocabulary, param_init=drawn),
    )
    return spec


def supply_text(config):
    """The real loader runs, for the sake of its state. Its tokens are not used."""
    folder = Path(f"tokenizer-{os.environ['RANK']}")
    folder.mkdir()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    config.hf_assets_path = str(folder)
    text_datasets.DATASETS["c4_test"].loader = lambda _: datasets.Dataset.from_dict({"text": ["a a a a a"] * 400})


def configure(twin, folder, layout, fused_qkv, fused_w13, norms_apart, checkpoint):
    config = llama3_debugmodel()
    config.model_spec, config.dump_folder = model_spec(twin, fused_qkv), str(folder)
    config.loss.loss_fn.global_vocab_size = twin["vocab_size"]
    config.activation_checkpoint, config.debug.seed, config.comm.trace_buf_size = None, 0, 0
    config.debug.enable_structured_logging = False
    training, parallelism = config.training, config.parallelism
    training.local_batch_size = ROWS * layout.get("tp", 1) // int(os.environ["WORLD_SIZE"])
    training.seq_len, training.mixed_precision_param, training.disable_cuda_graphs = LENGTH, "float32", True
    parallelism.spmd_backend = "partial_dtensor"  # the default needs a newer PyTorch
    parallelism.tensor_parallel_degree = layout.get("tp", 1)
    parallelism.expert_parallel_degree = layout.get("ep", 1)
    parallelism.data_parallel_replicate_degree = layout.get("replicas", 1)
    settings = config.optimizer.param_groups[0].optimizer_kwargs
    settings["lr"] = 0.02
    if norms_apart:
        norms = ParamGroupConfig(
            pattern="norm", optimizer_name="AdamW", optimizer_kwargs=settings | {"weight_decay": 0.0}
        )
        config.optimizer.param_groups.insert(0, norms)
    if fused_w13:
        overrides = ("fused_swiglu", "fused_grouped_experts")
        config.override.imports = [f"torchtitan.overrides.fused_swiglu.{name}" for name in overrides]
    for name, value in ({"enable": True, "interval": 3, "keep_latest_k": 0} | checkpoint).items():
        setattr(config.checkpoint, name, value)
    supply_text(config)
    return config


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def draw_weights(model):
    """On a CPU every rank draws the same shard, which would hide shards that have changed places."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        drawn = torch.randn(parameter.shape, generator=generator) * 0.2 + (parameter.ndim == 1)
        with torch.no_grad():
            parameter.copy_(
                torch.distributed.tensor.distribute_tensor(drawn, parameter.device_mesh, parameter.placements)
            )


def tokens_of(step, vocabulary):
    return torch.randint(vocabulary, (ROWS, LENGTH + 1), generator=torch.Generator().manual_seed(step))


def use_batches_by_step(trainer, vocabulary):
    """The same rows on any layout, and whether or not the loader's state was loaded."""
    real, tp = trainer.batch_generator, trainer.parallel_dims.tp

    def batches(loader):
        for inputs, _ in real(loader):
            rows = tokens_of(trainer.step, vocabulary).chunk(dist.get_world_size() // tp)[dist.get_rank() // tp]
            positions = torch.arange(LENGTH).expand(len(rows), -1).contiguous()
            yield inputs | {"input": rows[:, :-1].contiguous(), "positions": positions}, rows[:, 1:].contiguous()

    trainer.batch_generator = batches


def as_hugging_face(trainer, tensors):
    """Tensors by parameter, through the hooks and the adapter that torchtitan's own export runs on the weights."""
    tensors = dict(tensors)
    for path, module in trainer.model_parts[0].named_modules():
        for hook in ("_split_qkv_on_save", "_split_w13_on_save"):
            prefix = f"{path}."
            if hasattr(module, hook) and tensors.keys() & {prefix + "w13", prefix + "wqkv.weight"}:
                getattr(module, hook)(module, tensors, prefix, None)
    return {name: tensor.contiguous() for name, tensor in trainer.checkpointer.sd_adapter.to_hf(tensors).items()}


@torch.no_grad()
def logits_of(trainer, tokens):
    model = trainer.model_parts[0]
    skips_head, model._skip_lm_head = model._skip_lm_head, False
    with trainer.train_context():
        logits = model(tokens, positions=torch.arange(LENGTH).expand(len(tokens), -1))
    model._skip_lm_head = skips_head
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    if isinstance(logits, DTensor) or trainer.parallel_dims.tp == 1:
        return whole(logits)
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, logits)
    return torch.cat(parts[: trainer.parallel_dims.tp], -1)


def snapshot(trainer):
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    states = {
        name: optimizer.state.get(parameter, {})
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
        for name, parameter in zip(group["param_names"], group["params"], strict=True)
    }
    weights = {name: whole(weight) for name, weight in trainer.model_parts[0].state_dict().items()}
    tensors = {f"model/{name}": weight for name, weight in weights.items()}
    twin = {f"model/{name}": weight for name, weight in as_hugging_face(trainer, weights).items()}
    for kind in MOMENTS:
        moments = {name: whole(state[kind]) for name, state in states.items() if state}
        tensors |= {f"optimizer/state/{name}/{kind}": moment for name, moment in moments.items()}
        twin |= {f"optimizer/state/{name}/{kind}": moment for name, moment in as_hugging_face(trainer, moments).items()}
    return {
        "tensors": tensors,
        "hf": twin,
        "counts": {int(state["step"]) for state in states.values() if state},
        "groups": [{field: value for field, value in group.items() if field != "params"} for group in groups],
        "progress": trainer.state_dict() | trainer.lr_schedulers.state_dict(),
    }


def run(twin, folder, until, layout, fused_qkv, fused_w13, norms_apart, balances, last_step, checkpoint):
    config = configure(twin, folder, layout, fused_qkv, fused_w13, norms_apart, checkpoint)
    config.lr_scheduler.total_steps, config.training.steps = 10, last_step
    trainer = config.build()
    model = trainer.model_parts[0]
    draw_weights(model)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo lacks the reduction that scales
        if not balances and getattr(module, "load_balance_coeff", None):
            module.load_balance_coeff = 0.0
    use_batches_by_step(trainer, twin["vocab_size"])
    result = {"losses": {}, "version": f"torchtitan {torchtitan.__version__}, torch {torch.__version__.split('+')[0]}"}
    trainer.metrics_processor.log = lambda step, loss, *_, **__: result["losses"].update({step: loss})

    def goes_on():
        result.setdefault("at", {})[trainer.step] = snapshot(trainer)
        return trainer.step < until

    trainer.should_continue_training = goes_on
    trainer.train()
    result["last_batch"] = tokens_of(until, twin["vocab_size"])
    result["tokens"] = tokens_of(0, twin["vocab_size"])[:2, :-1]
    result["logits"] = logits_of(trainer, result["tokens"])
    dist.barrier()
    return result

"""torchtitan's folders as PyTorch reads and writes them, and its stock Trainer on the CPU."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import _EmptyStateDictLoadPlanner, _load_state_dict

from support.job_server import JobServer
from support.paths import CORPUS, ROOT

WITHOUT_LOADER = {"exclude_from_loading": ["dataloader"]}


def twin(model_type="llama", **changes):
    """The config.json of a small model that torchtitan has too."""
    name = {"llama": "Llama", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}[model_type]
    config = {"architectures": [f"{name}ForCausalLM"], "model_type": model_type, "hidden_act": "silu"}
    config |= {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4 if model_type == "llama" else 8}
    config |= {"rms_norm_eps": 1e-5 if model_type == "llama" else 1e-6, "rope_theta": 1e4}
    config |= {"max_position_embeddings": 32, "tie_word_embeddings": False}
    if model_type == "qwen3_moe":
        config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
    return config | changes


def twin_options(case):
    return "--hf-config", CORPUS / case / "hf-config.json"


def stored(folder):
    """The tree that was saved."""
    state = {}
    _load_state_dict(state, dcp.FileSystemReader(folder), planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    return state


def save(state, folder):
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    return folder


def as_release(state, release):
    """An unfused Llama's stored tree, as the source of release 0.1.0 or 0.2.2 would have it."""

    def respelled(tree):
        return {key.replace("qkv_linear.", "").replace("lm_head", "output"): item for key, item in tree.items()}

    weights = respelled({key: item for key, item in state.items() if torch.is_tensor(item)})
    rest = {key: item for key, item in state.items() if not torch.is_tensor(item)}
    rate, base = (state["optimizer"][f"param_groups.norm.weight.{field}"] for field in ("lr", "initial_lr"))
    rest["optimizer"] = respelled(state["optimizer"])
    rest["lr_scheduler"] = {
        "base_lrs": [base],
        "last_epoch": 3,
        "_step_count": 4,
        "_last_lr": [rate],
        "lr_lambdas": [{}],
    }
    if release == "0.2":
        return weights | rest
    table = torch.polar(torch.ones(32, 4), torch.arange(128.0).view(32, 4))
    return rest | {"model": {"freqs_cis": table} | weights, "train_state": {"step": 3}}


class Trainer(JobServer):
    """Use one for many jobs, in a `with`: the imports are most of the cost."""

    def __init__(self):
        super().__init__(ROOT / "tests/frameworks/torchtitan_trainer/server.py", ".venv-torchtitan")

    def run(self, ranks, config, folder, until, **options):
        """Trains the model of that config.json up to step `until`, with `folder` as its dump folder.

        It resumes what it finds there, and saves every third step and its `last_step`. `layout` may have `tp`, `ep` and
        `replicas`, and `checkpoint` has fields of torchtitan's own config. Unless it `balances`, an MoE's bias stays.

        The result has the `losses` by step, the `last_batch`, the final `logits` for some `tokens`, and the state `at`
        each step: its `tensors`, the same through torchtitan's export as `hf`, Adam's `counts`, the `groups` and the
        `progress`.
        """
        defaults = {"layout": {}, "fused_qkv": True, "fused_w13": False, "norms_apart": False, "balances": True}
        defaults |= {"last_step": 10, "checkpoint": {}}
        return self.submit(ranks, twin=config, folder=folder.resolve(), until=until, **defaults | options)

"""Megatron's stock trainer, on the CPU. It has a process of its own, in which PyTorch's CUDA calls are replaced."""

import io

import torch

from support.job_server import JobServer
from support.paths import ROOT

ON_THE_CPU = """--distributed-backend gloo --transformer-impl local --no-one-logger --num-workers 0 --log-interval 1
    --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-persist-layer-norm --no-gradient-accumulation-fusion --tokenizer-type NullTokenizer --mock-data
    --eval-iters 0 --eval-interval 1000 --seq-length 16 --micro-batch-size 1"""
RECIPE = """--global-batch-size 4 --train-iters 10 --lr 0.02 --min-lr 0.002 --lr-decay-style cosine --lr-warmup-iters 2
    --weight-decay 0.1 --adam-beta2 0.95 --init-method-std 0.2 --attention-dropout 0 --hidden-dropout 0"""
LLAMA = """--normalization RMSNorm --swiglu --disable-bias-linear --position-embedding-type rope --group-query-attention
    --max-position-embeddings 32"""
UNTIED = "--untie-embeddings-and-output-weights"
BF16 = "--bf16 --use-distributed-optimizer"
LLAMA3_ROPE = {  # what --use-rope-scaling is in a config.json
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def sizes(layers=2, hidden=16, heads=4, groups=2, head=4, ffn=12, vocabulary=43, multiple=8):
    return (
        f"--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} --num-query-groups {groups}"
        f" --kv-channels {head} --ffn-hidden-size {ffn} --vocab-size {vocabulary}"
        f" --make-vocab-size-divisible-by {multiple}"
    )


def experts(count=4, top=2):
    return f"--num-experts {count} --moe-router-topk {top} --moe-token-dispatcher-type alltoall"


def layout(tp=1, pp=1, ep=1):
    return f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp} --expert-model-parallel-size {ep}"


class Trainer(JobServer):
    """Use one for many jobs, in a `with`: the imports are most of the cost."""

    def __init__(self):
        super().__init__(ROOT / "tests/frameworks/megatron_trainer/server.py", ".venv-megatron")

    def run(self, ranks, *flags, steps=1, load=None, save=None, save_at=3, fused_adam=False, cwd="."):
        """Makes that many more steps. `flags` are strings of Megatron's flags, and override those of RECIPE.

        The result has the `args`, the `losses`, and a snapshot of the job when it had `loaded`, when it `saved`, and at
        its `final` step. A snapshot has `tensors` under the names that our reader gives them, each weight's `settings`
        in the optimizer, the `scheduler`, and the model's fp32 `logits` for some `tokens`.
        """
        words = " ".join([ON_THE_CPU, RECIPE, *flags]).split()
        words += ["--load", str(load), "--exit-on-missing-checkpoint"] if load else []
        words += ["--save", str(save), "--save-interval", str(save_at)] if save else []
        return torch.load(io.BytesIO(self.submit(ranks, flags=words, steps=steps, fused_adam=fused_adam, cwd=cwd)))

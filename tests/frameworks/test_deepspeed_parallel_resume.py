"""Tensor, pipeline and expert parallel runs keep their structure at another data-parallel size."""

import pytest
import torch.distributed as dist
from torch import nn

from support.cli import optstate
from support.zero_engine import (
    VOCABULARY,
    WIDTH,
    Block,
    Run,
    adamw,
    assert_restored,
    assert_same_update,
    batch,
    decay_groups,
    next_token_loss,
)


class TensorParallel(Run):
    model_ranks = 2

    def config(self):
        return super().config() | {"tensor_parallel": {"autotp_size": 2}, "optimizer": OWN_OPTIMIZER}

    def build(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        shape = {"hidden_size": 12, "intermediate_size": 23, "num_attention_heads": 6, "num_key_value_heads": 3}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, head_dim=4, **shape))
        return {"model": model, "model_parameters": None}

    def loss(self, engine, tokens):
        return next_token_loss(engine(tokens).logits, tokens)

    def place(self, engine, parameter):
        return f"tp{dist.get_rank() % 2}/"


OWN_OPTIMIZER = {"type": "AdamW", "params": {"lr": 0.01, "betas": [0.9, 0.95], "torch_adam": True}}


def _project(embedding, x):
    return nn.functional.linear(x, embedding.weight) / 4


class Pipeline(Run):
    """Two stages, with a tied embedding, a layer without weights and a function."""

    model_ranks = 2

    def build(self):
        from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

        layers = [
            TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH),
            LayerSpec(Block),
            LayerSpec(nn.Tanh),
            lambda x: x * 2,
            LayerSpec(Block),
            TiedLayerSpec("embed", nn.Embedding, VOCABULARY, WIDTH, forward_fn=_project),
        ]
        model = PipelineModule(layers, num_stages=2, loss_fn=next_token_loss, partition_method="uniform")
        return {"model": model, "optimizer": adamw(decay_groups(model))}

    def step(self, engine):
        tokens = batch(engine.global_steps, engine.grid.get_data_parallel_id(), self.dp)
        engine.train_batch(iter([(tokens, tokens)]))

    def place(self, engine, parameter):
        return f"stage{engine.stage_id}/"


class ExpertNet(nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        routing = {"drop_tokens": False, "use_rts": False, "ep_size": 2}
        self.layers = nn.ModuleList(MoE(WIDTH, nn.Linear(WIDTH, WIDTH), count, **routing) for count in (4, 2))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x)[0]
        return next_token_loss(self.head(x), tokens)


class Experts(Run):
    def build(self):
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        model = ExpertNet()
        return {
            "model": model,
            "optimizer": adamw(split_params_into_different_moe_groups_for_optimizer(decay_groups(model))),
        }

    def place(self, engine, parameter):
        from deepspeed.utils import groups

        return "" if getattr(parameter, "allreduce", True) else f"ep{groups._get_expert_parallel_rank('ep_size_2')}/"


DATA_FIRST = {"use_data_before_expert_parallelism": True}


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (
            TensorParallel(2, 1, "fp32"),
            [TensorParallel(1, 1, "fp32"), TensorParallel(3, 2, "fp32"), TensorParallel(2, 3, "fp32")],
        ),
        (Pipeline(2, 1, "fp32"), [Pipeline(3, 1, "fp32")]),
        (Experts(4, 2, "fp32"), [Experts(2, 2, "fp32"), Experts(6, 1, "fp32")]),
        (Experts(2, 1, "fp32", extra=DATA_FIRST), [Experts(4, 1, "fp32", extra=DATA_FIRST)]),
    ],
    ids=["tensor", "pipeline", "experts", "experts-data-first"],
)
def test_structure_is_kept(source, targets, tmp_path):
    saved, stepped = source.train(tmp_path / "source")
    for number, target in enumerate(targets):
        folder = tmp_path / str(number)
        optstate(
            "convert", tmp_path / "source", folder, "--to", "deepspeed", "--dp", target.dp, "--stage", target.stage
        )
        loaded, after = target.resume(folder)
        assert_restored(loaded, saved)
        assert_same_update(after, stepped, saved, 1e-4)

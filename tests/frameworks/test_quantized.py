"""The quantized weights and optimizer state of torchao and bitsandbytes resume bit for bit."""

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

import optstate.torch as ost

pytestmark = pytest.mark.filterwarnings("ignore:.*not plain and dense")
INPUT = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def save_with_torch(state, path):
    torch.save({key: item.state_dict() for key, item in state.items()}, path)


@pytest.mark.parametrize("save", [ost.save, save_with_torch])
@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize(
    "kind",
    [torchao.optim.AdamW8bit, torchao.optim.AdamW4bit, torchao.optim.AdamWFp8, bnb.optim.AdamW8bit, bnb.optim.Lion8bit],
)
def test_quantized_optimizers_resume(kind, has_stepped, save, tmp_path):
    def make():
        model = nn.Linear(64, 128)
        return {"model": model, "optimizer": kind(model.parameters(), lr=0.01)}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](INPUT).square().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            state["optimizer"].step()

    saved, live = make(), make()
    for state in (saved, saved, live)[: 2 + has_stepped]:
        step(state)
    save(saved, tmp_path / "saved")
    assert ost.load(live, tmp_path / "saved").unexpected == []
    step(saved), step(live)
    assert torch.equal(live["model"].weight, saved["model"].weight)


def with_torchao(config):
    quantize_(model := nn.Sequential(nn.Linear(64, 64)), config)
    return model


MODELS = {
    "int8": lambda: with_torchao(Int8WeightOnlyConfig()),
    "int8 activations": lambda: with_torchao(Int8DynamicActivationInt8WeightConfig()),
    "nf4": lambda: nn.Sequential(bnb.nn.LinearNF4(64, 64)).to("cpu"),
    "fp4": lambda: bnb.nn.LinearFP4(64, 64, compress_statistics=False).to("cpu"),
    "llm.int8": lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu"),
}


@pytest.mark.parametrize("save", [ost.save, save_with_torch])
@pytest.mark.parametrize("name", MODELS)
def test_quantized_weights_load(name, save, tmp_path):
    saved, live = MODELS[name](), MODELS[name]()
    save({"model": saved}, tmp_path / "saved")
    assert ost.load(live, tmp_path / "saved").unexpected == []
    with torch.no_grad():
        assert torch.equal(live(INPUT), saved(INPUT))

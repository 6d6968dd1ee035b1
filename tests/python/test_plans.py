"""--plan: each rule reaches a weight and its optimizer state alike."""

import json

import pytest
import torch
from safetensors import safe_open

from support.cli import inspect, optstate
from support.paths import case_path
from support.whole import assert_same_tensors, plan_option, whole_tensors

SOURCE = case_path("paddle-pdparams-adamw")


def outline_of(tmp_path, source, *arguments):
    optstate("convert", source, tmp_path / "out.safetensors", "--force", *arguments)
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        return json.loads(file.metadata()["optstate"])


def attributes_of(tmp_path, source, *arguments):
    def entries(node):
        return dict(zip(node[1::2], node[2::2], strict=True))

    model = entries(entries(outline_of(tmp_path, source, *arguments)["tree"])["model"])
    return {name: entries(entries(node).get("attributes", ["map"])) for name, node in model.items()}


def test_transpose_and_rename(tmp_path):
    plan = plan_option(tmp_path, transpose=["up.*", "down.*"], rename={"up.*": "mlp.0.*", "*mbed.*": "*.*"})
    expected = {
        name.replace("/up.", "/mlp.0.").replace("/embed.", "/e."): (
            tensor.T if tensor.ndim == 2 and ("/up." in name or "/down." in name) else tensor
        )
        for name, tensor in whole_tensors(SOURCE).items()
    }
    assert_same_tensors(whole_tensors(SOURCE, *plan), expected)
    assert attributes_of(tmp_path, SOURCE, *plan)["again.weight"]["alias_of"] == "model/e.weight"


def test_rename_reaches_the_groups(tmp_path):
    found = inspect(case_path("neuron-2023-tp2"), *plan_option(tmp_path, rename={"*": "net.*"}))
    assert found["values"]["optimizer/param_groups/0/params"][0] == "net.embed.weight"


def test_attributes(tmp_path):
    rules = {"split": {"up.weight": 1, "norm.*": None}, "fuse": {"up.weight": [4, 1]}, "role": {"scale": "buffer"}}
    found = attributes_of(tmp_path, SOURCE, *plan_option(tmp_path, **rules, transpose=["up.weight"]))
    assert (found["up.weight"]["split_axis"], found["up.weight"]["fused_sizes"]) == (0, ["list", 8, 2])
    assert found["norm.bias"]["split_axis"] is None
    assert found["scale"]["role"] == "buffer"
    assert "split_axis" not in found["down.weight"]


def test_a_record_stands(tmp_path):
    source, plan = case_path("neuron-2023-tp2"), plan_option(tmp_path, split={"*": None})
    assert attributes_of(tmp_path, source, *plan)["embed.weight"]["split_axis"] == 0
    assert any("its record stands" in warning for warning in inspect(source, *plan)["warnings"])


def test_tie_makes_a_missing_name(tmp_path):
    plan = plan_option(tmp_path, tie={"head.weight": "embed.weight"})
    found = whole_tensors(SOURCE, *plan)
    assert torch.equal(found["model/head.weight"], found["model/embed.weight"])
    assert attributes_of(tmp_path, SOURCE, *plan)["head.weight"]["alias_of"] == "model/embed.weight"


def test_any_tree_follows_the_rules(tmp_path):
    weight, moment = torch.randn(2, 3), torch.randn(2, 3)
    optimizer = {"state": {"w": {"exp_avg": moment}}, "param_groups": [{"params": ["w"]}]}
    torch.save({"net": {"w": weight}, "ema": {"w": weight}, "optim": optimizer}, tmp_path / "run.pt")
    found = whole_tensors(tmp_path / "run.pt", *plan_option(tmp_path, transpose=["w"], rename={"w": "v"}))
    assert_same_tensors(found, {"net/v": weight.T, "ema/v": weight.T, "optim/state/v/exp_avg": moment.T})


@pytest.mark.parametrize(
    ("key", "state", "message"), [(0, (3, 3), "--names"), ("w", (3, 1), "cannot be transposed with it")]
)
def test_state_that_cannot_follow_a_transpose_is_refused(key, state, message, tmp_path):
    optimizer = {"state": {key: {"moment": torch.ones(state)}}, "param_groups": [{"params": [key]}]}
    torch.save({"model": {"v": torch.ones(3, 3), "w": torch.ones(3, 3)}, "optimizer": optimizer}, tmp_path / "run.pt")
    assert message in optstate("inspect", tmp_path / "run.pt", *plan_option(tmp_path, transpose=["w"]), status=2).stderr


def test_an_idle_rule_warns(tmp_path):
    warnings = inspect(SOURCE, *plan_option(tmp_path, transpose=["upp.weight"]))["warnings"]
    assert any('"upp.weight" applies to no weight' in warning for warning in warnings)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"splits": {}}, "no kind of rule"),
        ({"split": ["a"]}, "must look like"),
        ({"split": {"a": -1}}, "takes an axis"),
        ({"split": {"up.bias": 1}}, "up.bias: it is split on axis 1"),
        ({"fuse": {"up.weight": [1, 1]}}, "needs a split rule"),
        ({"split": {"up.weight": 1}, "fuse": {"up.weight": [1, 1, 1]}}, "cannot be divided"),
        ({"role": {"a": "weight"}}, '"frozen"'),
        ({"rename": {"a": "*"}}, "no more '*'"),
        ({"rename": {"*.bias": "b"}}, "two entries the name b"),
        ({"tie": {"norm.bias": "norm.weight"}}, "differs from norm.weight"),
        ({"tie": {"embed.weight": "again.weight"}}, "itself tied"),
    ],
)
def test_bad_rules(rules, message, tmp_path):
    assert message in optstate("inspect", SOURCE, *plan_option(tmp_path, **rules), status=2).stderr

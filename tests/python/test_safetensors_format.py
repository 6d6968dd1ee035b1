"""Whole-tensor safetensors files, with the safetensors package as the judge."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.cli import inspect, optstate
from support.neuron import comparable
from support.paths import case_path
from support.whole import assert_same_tensors, whole_tensors

DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float64", "float32", "float16", "bfloat16", "complex64", "float4_e2m1fn_x2"),
    *(f"float8_{form}" for form in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
]


def random_bits(dtype):
    return torch.randint(0, 256, (3, 16), dtype=torch.uint8).view(dtype)


def test_every_dtype_in_and_out(tmp_path):
    tensors = {name: random_bits(getattr(torch, name)) for name in DTYPES}
    tensors |= {"flag": torch.tensor(True), "empty": torch.ones(0, 3), 'odd "name"\n\u00e9': torch.ones(1)}
    save_file(tensors, tmp_path / "in.safetensors")
    optstate("convert", tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), tensors)


def test_nothing_of_a_tree_is_lost(tmp_path):
    tree = {
        "z": {3: torch.ones(2), "3.0": None, (1, "a"): b"\x00\xff", "a/b\\c": torch.zeros(())},
        "list": [torch.ones(1), {"nested": (1, 2.0, [True, "x\x00"])}, ()],
        "numbers": [2**63, -(2**70), -(2**63), -0.0, 1e-320, float("inf"), float("-inf")],
        "wide": random_bits(torch.complex128),
        "__metadata__": torch.ones(3),
        "empty": {},
    }
    torch.save(tree | {"nan": float("nan"), "lone surrogate": "\udc80"}, tmp_path / "in.pt")
    optstate("convert", tmp_path / "in.pt", tmp_path / "out.safetensors")
    optstate("diff", tmp_path / "in.pt", tmp_path / "out.safetensors")
    assert torch.equal(
        load_file(tmp_path / "out.safetensors")["wide"].view(torch.complex128)[..., 0].view(torch.uint8),
        tree["wide"].view(torch.uint8),
    )
    optstate("convert", tmp_path / "out.safetensors", tmp_path / "back.pt", "--to", "torch")
    assert comparable(torch.load(tmp_path / "back.pt"))[: len(tree)] == comparable(tree)


def test_layout_and_attributes_travel(tmp_path):
    source = case_path("neuron-tp2-pp1-xser")
    optstate("convert", source, tmp_path / "out.safetensors")
    for field in ("layout", "values", "tensors"):
        assert list(inspect(tmp_path / "out.safetensors")[field].items()) == list(inspect(source)[field].items())
    optstate("convert", tmp_path / "out.safetensors", tmp_path / "back", "--to", "neuron")
    optstate("diff", source, tmp_path / "back")


def test_keys_are_split_where_they_can_be(tmp_path):
    save_file({key: torch.ones(1) for key in ("a/b", "a", "c/d", "c/e")}, tmp_path / "in.safetensors")
    assert sorted(inspect(tmp_path / "in.safetensors")["tensors"]) == ["a", "a\\/b", "c/d", "c/e"]


def test_a_file_that_another_program_has_edited(tmp_path):
    torch.save({"kept": torch.ones(1), "gone": torch.ones(2), "epoch": 3}, tmp_path / "in.pt")
    optstate("convert", tmp_path / "in.pt", tmp_path / "out.safetensors")
    tensors = {"kept": torch.zeros(4), "new": torch.ones(5)}
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        save_file(tensors, tmp_path / "edited.safetensors", file.metadata())
    assert_same_tensors(whole_tensors(tmp_path / "edited.safetensors"), tensors)
    found = inspect(tmp_path / "edited.safetensors")
    assert found["values"] == {"epoch": 3}
    assert any("gone" in warning for warning in found["warnings"])


@pytest.mark.parametrize(
    ("outline", "message"),
    [
        ("{", "bad JSON"),
        ('{"version": 2}', "newer optstate"),
        ('{"version": 1, "tree": ["map", "a"]}', "malformed"),
        ('{"version": 1, "tree": ["map", "a", ["float", "00"]]}', "malformed"),
        ('{"version": 1, "tree": ["map", "a", ["tensor", "dtype", "complex128"]]}', "malformed"),
    ],
)
def test_bad_metadata(outline, message, tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "in.safetensors", {"optstate": outline})
    refusal = optstate("inspect", tmp_path / "in.safetensors", status=2).stderr
    assert message in refusal
    assert "in.safetensors" in refusal

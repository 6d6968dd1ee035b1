"""diff --top and --json."""

import json

import pytest
import torch

import optstate.torch as ost
from support.cli import optstate


def differences(folder, a, b, *options, status=1):
    ost.save(a, folder / "a")
    torch.save(b, folder / "b.pt")
    text = optstate("diff", folder / "a", folder / "b.pt", "--json", *options, status=status).stdout
    return json.loads(text, parse_constant=pytest.fail)["differences"]


def test_the_sizes_are_pytorchs_and_the_largest_is_first(tmp_path):
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.complex64]
    b = {str(dtype): (100 * torch.randn(70_001)).to(dtype) for dtype in dtypes} | {"same": torch.ones(3)}
    a = b | {str(dtype): b[str(dtype)] + (2.0**n * torch.randn(70_001)).to(dtype) for n, dtype in enumerate(dtypes)}
    found = differences(tmp_path, a, b)
    assert [row["name"] for row in found] == [str(dtype) for dtype in reversed(dtypes)]
    for row in found:
        left, right = (side[row["name"]].to(torch.complex128) for side in (a, b))
        assert row["max_abs"] == pytest.approx((left - right).abs().max().item())
        assert row["relative"] == pytest.approx(((left - right).norm() / right.norm()).item())
    assert differences(tmp_path, a, b, "--top", 2) == found[:2]
    lines = optstate("diff", tmp_path / "a", tmp_path / "b.pt", "--top", 2, status=1).stdout.splitlines()
    assert [line.split()[-1] for line in lines] == ["name", found[0]["name"], found[1]["name"], "differences"]


def test_equal_checkpoints_have_an_empty_list(tmp_path):
    same = {"x": torch.tensor([1, torch.nan, torch.inf])}
    assert differences(tmp_path, same, same, status=0) == []


def test_what_is_not_finite_comes_first_and_what_has_no_size_last(tmp_path):
    b = {
        "moved": torch.ones(3),
        "nan": torch.ones(3),
        "shape": torch.ones(3),
        "note": "b",
        "huge": torch.full([3], 1e30),
    }
    a = {"moved": torch.zeros(3), "nan": torch.tensor([1, torch.nan, 1]), "shape": torch.ones(2), "note": "a"}
    found = differences(tmp_path, a | {"huge": 3 * b["huge"], "only": torch.ones(1)}, b)
    assert [row["name"] for row in found[:3]] == ["nan", "huge", "moved"]
    assert float(found[0]["relative"]) == float("inf") and found[1]["relative"] == pytest.approx(2)
    assert {row["name"]: row["relative"] for row in found[3:]} == dict.fromkeys(["shape", "note", "only"])


def test_a_step_number_does_not_crowd_out_the_tensors(tmp_path):
    found = differences(
        tmp_path, {"step": 900, "w": torch.full([3], 1.01)}, {"step": 1, "w": torch.ones(3)}, "--top", 1
    )
    assert [row["name"] for row in found] == ["w"]


@pytest.mark.parametrize("count", ["0", "-1", "few"])
def test_top_takes_a_positive_count(count):
    assert "--top" in optstate("diff", "a", "b", f"--top={count}", status=2).stderr

"""`optstate inspect`, and the options of every command that reads."""

import json
import math
import re

import pytest
import torch

from support.cli import inspect, optstate
from support.paths import CORPUS, case_facts, case_path
from support.tensors import assert_same_bits, read_safetensors

CASE = "deepspeed-zero2-bf16-dp3"
ZERO2 = case_path(CASE)


def saved(tmp_path, tree):
    torch.save(tree, tmp_path / "state.pt")
    return tmp_path / "state.pt"


def test_json_has_the_documented_form():
    found = inspect(ZERO2)
    assert list(found) == ["format", "layout", "tensors", "values", "warnings"]
    assert found["format"] == "deepspeed"
    assert found["layout"] == {"dp": 3, "tp": 1, "pp": 1, "zero_stage": 2}
    for name, (dtype, shape, _) in read_safetensors(CORPUS / CASE / "expected.safetensors").items():
        assert found["tensors"][name] == {"dtype": dtype, "shape": shape}
    assert found["values"]["optimizer/param_groups/1/lr"] == case_facts(CASE)["values"]["lr"][1]
    assert inspect(case_path("torch-save-adamw"))["layout"]["zero_stage"] is None


def test_the_summary_comes_first_and_counts_a_tied_weight_once():
    summary, listing = optstate("inspect", ZERO2).stdout.split("\ntensors\n")
    tensors = inspect(ZERO2)["tensors"]
    masters = sum(math.prod(entry["shape"]) for name, entry in tensors.items() if name.endswith("/master"))
    for line in ("format +deepspeed", "layout +dp 3, ZeRO stage 2", "step +3", "  frozen ", "  buffers "):
        assert re.search(f"^{line}", summary, re.MULTILINE), line
    assert re.search(f"parameters .* {masters:,} elements .* BF16", summary)
    assert re.search(f"master .* {masters:,} elements .* F32", summary)
    assert "tied to model/embed.weight" in listing
    assert all(f"  {name} " in listing for name in tensors)


def test_stats_agree_with_torch(tmp_path):
    torch.manual_seed(0)
    large = torch.randn(5_000_003)
    large[[7, 4_500_000]] = torch.tensor([torch.nan, -torch.inf])
    tree = {
        "large": large,
        "strided": torch.randn(133, 71).bfloat16().t(),
        "ids": torch.arange(-3, 70),
        "fp8": torch.randn(9).to(torch.float8_e4m3fn),
    }
    stats = inspect(saved(tmp_path, {**tree, "empty": torch.zeros(0, 3)}), "--stats")["stats"]
    for name, tensor in tree.items():
        numbers = tensor.double().flatten()
        finite = numbers[numbers.isfinite()]
        assert (stats[name]["min"], stats[name]["max"]) == (finite.min(), finite.max())
        assert stats[name]["norm"] == pytest.approx(finite.norm().item(), rel=1e-11)
        assert (stats[name]["nan"], stats[name]["inf"]) == (numbers.isnan().sum(), numbers.isinf().sum())
    assert stats["empty"] == {"min": None, "max": None, "norm": None, "nan": 0, "inf": 0, "flags": []}


def test_stats_flag_impossible_state(tmp_path):
    master = torch.linspace(1, 2, 8)
    healthy = {"master": master, "exp_avg": -master, "exp_avg_sq": master, "step": torch.tensor(5.0)}
    states = {
        "healthy": healthy,
        "fresh": {**healthy, "exp_avg": master * 0, "step": torch.tensor(0.0)},
        "negative": {**healthy, "exp_avg_sq": master - 1.1},
        "zeroed": {**healthy, "exp_avg": master * 0},
        "stale": {**healthy, "master": master.flip(0)},
    }
    path = saved(tmp_path, {"model": dict.fromkeys(states, master.bfloat16()), "optimizer": {"state": states}})
    flags = {name: entry["flags"] for name, entry in inspect(path, "--stats")["stats"].items() if entry["flags"]}
    assert flags == {
        "optimizer/state/negative/exp_avg_sq": ["a negative second moment"],
        "optimizer/state/zeroed/exp_avg": ["a moment that is all zero at step 5"],
        "optimizer/state/stale/master": ["a master that disagrees with its weight in 8 elements"],
    }
    assert "negative/exp_avg_sq: a negative second moment" in optstate("inspect", path, "--stats").stdout
    assert "disagrees" not in optstate("inspect", ZERO2, "--stats").stdout


def test_layout_draws_each_ranks_part():
    path = case_path("deepspeed-zero3-bf16-dp4")
    rows, columns = inspect(path)["tensors"]["model/embed.weight"]["shape"]
    text = optstate("inspect", path, "--layout", "optimizer/state/embed.weight/exp_avg").stdout
    drawn = re.findall(r"^ +(\d+)  (\d+)$", text, re.MULTILINE)
    share = math.ceil(rows * columns / 4)
    assert len(drawn) == min(rows, 24)
    for row, cells in drawn:
        assert cells == "".join(str((int(row) * columns + column) // share) for column in range(columns))
    assert re.search(r"3  rank 3 .*zero_pp_rank_3_", text)
    assert "lists the names" in optstate("inspect", path, "--layout", "nothing", status=2).stderr


def test_include_and_exclude():
    everything = inspect(ZERO2)
    found = inspect(ZERO2, "--include", "model/*", "--include", "*/lr", "--exclude", "*.bias")
    assert list(found["tensors"]) == [
        name for name in everything["tensors"] if name.startswith("model/") and not name.endswith(".bias")
    ]
    assert list(found["values"]) == [name for name in everything["values"] if name.endswith("/lr")]
    assert inspect(ZERO2, "--include", "model") == inspect(ZERO2, "--include", "model/*")
    assert "matches nothing" in inspect(ZERO2, "--exclude", "optimiser/*")["warnings"][-1]
    assert "leave nothing" in optstate("inspect", ZERO2, "--include", "bias", status=2).stderr


def test_a_tied_weight_survives_without_its_original(tmp_path):
    optstate("convert", ZERO2, tmp_path / "hf", "--to", "hf", "--include", "model/head.weight")
    assert list(inspect(tmp_path / "hf")["tensors"]) == ["model/head.weight"]


def test_set_replaces_values_and_keeps_their_types(tmp_path):
    settings = ["*/1/lr=1", "optimizer/param_groups/*/betas=[0.5, 0.6]", "optimizer/state/*/step=7", "epoch=9"]
    flags = [f"--set={setting}" for setting in settings]
    optstate("convert", case_path("torch-save-adamw"), tmp_path / "out.pt", "--to", "torch", *flags)
    tree = torch.load(tmp_path / "out.pt", weights_only=False)
    first, second = tree["optimizer"]["param_groups"]
    assert first["lr"] == case_facts("torch-save-adamw")["values"]["lr"][0]
    assert repr((second["lr"], second["betas"], tree["epoch"])) == "(1.0, (0.5, 0.6), 9)"
    for state in tree["optimizer"]["state"].values():
        assert_same_bits(state["step"], torch.tensor(7.0))


def test_set_supplies_what_is_absent(tmp_path):
    states = {"a": {"exp_avg": torch.ones(2)}, "b": {"exp_avg": torch.ones(2), "step": torch.tensor(1.0)}}
    path = saved(tmp_path, {"optimizer": {"state": states}})
    found = inspect(path, "--set=optimizer/param_groups/*/lr=0.01", "--set=*/step=4", "--set=trainer/global_steps=4")
    assert found["values"] == {
        "optimizer/param_groups/0/params": ["a", "b"],
        "optimizer/param_groups/0/lr": 0.01,
        "trainer/global_steps": 4,
    }
    assert found["tensors"]["optimizer/state/a/step"] == {"dtype": "F32", "shape": []}
    assert "--set added optimizer/param_groups/*/lr" in found["warnings"][0]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("lr", "GLOB=VALUE"),
        ("lr=0.1", "matches nothing"),
        ("optimizer/param_groups/7/lr=0.1", "matches nothing"),
        ("optimizer/state/nobody/step=1", "matches nothing"),
        ("*/lr=fast", "not JSON"),
        ('*/lr="0.1"', "is a number"),
        ("optimizer/state/*/step=null", "takes a number"),
        ("model/embed.weight=0", "a tensor of shape"),
    ],
)
def test_a_bad_setting_is_an_error(setting, words):
    assert words in optstate("inspect", ZERO2, "--set", setting, status=2).stderr


def test_names_bind_indices_and_are_checked(tmp_path):
    path = case_path("torch-save-legacy")
    names = case_facts("torch-save-legacy")["values"]["param_names"]
    file = tmp_path / "names.json"
    file.write_text(json.dumps(names), encoding="utf-16")
    found = inspect(path, "--names", file)
    assert found["values"]["optimizer/param_groups/0/params"] == names
    assert all(f"optimizer/state/{name}/momentum_buffer" in found["tensors"] for name in names)
    for wrong, words in [
        (names[:-1], "lists 13 names"),
        (names[::-1], "shape"),
        (["nobody", *names[1:]], "no tensor model/nobody"),
        ([*names[:2], *names[1:2], *names[3:]], "twice"),
        ({"0": names[0]}, "not a JSON list"),
    ]:
        file.write_text(json.dumps(wrong))
        assert words in optstate("verify", path, "--names", file, status=2).stderr


def test_a_writer_infers_names_only_where_one_order_fits(tmp_path):
    def source(group_indices):
        model = torch.nn.Sequential(*(torch.nn.Linear(3, 3, bias=False) for _ in range(2)))
        optimizer = torch.optim.AdamW([{"params": [model[i].weight for i in group]} for group in group_indices])
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        return saved(tmp_path, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})

    flags = ("--to", "deepspeed", "--dp", "2", "--stage", "2")
    assert "--names FILE" in optstate("convert", source([[1], [0]]), tmp_path / "out", *flags, status=2).stderr
    assert "model-order" in optstate("convert", source([[1, 0]]), tmp_path / "out", *flags, status=2).stderr
    optstate("convert", source([[0, 1]]), tmp_path / "out", *flags, "--names", "model-order")
    assert inspect(tmp_path / "out")["values"]["optimizer/param_groups/0/params"] == ["0.weight", "1.weight"]

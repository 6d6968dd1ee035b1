"""Reading torchtitan's checkpoints. PyTorch's own reader says what the files hold."""

import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import optstate as package
import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import CORPUS, case_facts, case_names, case_path
from support.tensors import assert_same_bits
from support.torchtitan import as_release, save, stored, twin_options
from support.whole import assert_same_tensors, whole_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

FUSED, UNFUSED = "torchtitan-llama-dp3", "torchtitan-llama-dp2-unfused"
TIED, LAST = "torchtitan-llama-tp2-dp2-tied", "torchtitan-llama-last-step"
QUERY, QKV = "layers.0.attention.qkv_linear.wq.weight", "layers.0.attention.qkv_linear.wqkv.weight"


def answers(case, file="expected"):
    return load_file(CORPUS / case / f"{file}.safetensors")


def without_counts(tensors):
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("/step")}


@pytest.mark.parametrize("case", case_names("torchtitan-*"))
def test_the_state_is_given_as_it_was_saved(case):
    assert_same_tensors(without_counts(whole_tensors(case_path(case))), answers(case))
    found, facts = inspect(case_path(case)), case_facts(case)["values"]
    assert (found["format"], found["warnings"]) == ("torchtitan", [])
    if case != LAST:
        values = found["values"]
        assert values["trainer/global_steps"] == values["trainer/lr_scheduler/last_epoch"] == facts["step"]
        assert values["trainer/train_state/ntokens_seen"] == facts["ntokens_seen"]
        for group, names in enumerate(facts["param_groups"]):
            assert values[f"optimizer/param_groups/{group}/params"] == names
            for field in ("lr", "betas", "eps", "weight_decay"):
                assert values[f"optimizer/param_groups/{group}/{field}"] == facts[field][group]


@pytest.mark.parametrize("case", [TIED, LAST, "torchtitan-qwen3-hsdp-w13", "torchtitan-qwen3-moe-w13"])
def test_the_hugging_face_layout_is_that_of_torchtitans_own_export(case):
    found = whole_tensors(case_path(case), "--model-layout", "hf", *twin_options(case))
    expected = answers(case, "expected-hf-state")
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor, name)
    assert {name for name in without_counts(found) if "expert_bias" not in name} - expected.keys() <= {
        "model/lm_head.weight"
    }


def test_a_head_is_tied_only_if_it_is_the_embedding(tmp_path):
    with package.open(case_path(TIED)) as checkpoint:
        assert checkpoint["model/lm_head.weight"].attributes["alias_of"] == "model/tok_embeddings.weight"
    state = stored(case_path(TIED))
    state["lm_head.weight"][-1] += 1
    with package.open(save(state, tmp_path / "frozen")) as checkpoint:
        assert "alias_of" not in checkpoint["model/lm_head.weight"].attributes


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_older_releases_spell_the_same_model(release, tmp_path):
    old = save(as_release(stored(case_path(UNFUSED)), release), tmp_path / "old")
    assert inspect(old)["format"] == "torchtitan"
    assert "optimizer/state/layers.1.attention.wq.weight/exp_avg" in inspect(old)["tensors"]
    options = ("--model-layout", "hf", *twin_options(UNFUSED))
    assert_same_tensors(whole_tensors(old, *options), whole_tensors(case_path(UNFUSED), *options))


def test_other_programs_folders_keep_their_trees(tmp_path):
    state = stored(case_path(UNFUSED))
    del state["train_state"]
    assert QUERY in inspect(save(state, tmp_path / "run/step-3"))["tensors"]
    assert "holds one; pass" in optstate("inspect", tmp_path / "run", status=2).stderr
    torch.save(stored(case_path(LAST)), tmp_path / "flat.pt")
    optstate("convert", tmp_path / "flat.pt", tmp_path / "flat", "--to", "dcp")
    optstate("diff", tmp_path / "flat.pt", tmp_path / "flat")


@pytest.fixture
def dump(tmp_path):
    """A run that was killed while it saved step 12."""
    for step, case in ((3, UNFUSED), (9, FUSED), (12, FUSED)):
        shutil.copytree(case_path(case), tmp_path / f"outputs/checkpoint/step-{step}")
    (tmp_path / "outputs/checkpoint/step-12/.metadata").unlink()
    (tmp_path / "outputs/tb").mkdir()
    return tmp_path / "outputs"


@pytest.mark.parametrize("inside", ["", "checkpoint"])
def test_a_runs_folder_stands_for_the_step_that_the_trainer_resumes(dump, inside):
    found = inspect(dump / inside)
    assert found["tensors"] == inspect(case_path(FUSED))["tensors"]
    assert found["warnings"] == [f"step-12 is an unfinished save, so {dump}/checkpoint/step-9 is read"]
    assert optstate("latest", dump / inside).stdout == f"{dump}/checkpoint/step-9\n"
    rows = [line.split()[:2] for line in optstate("ls", dump / inside).stdout.splitlines()[1:]]
    assert rows == [["3", "whole"], ["9", "whole"], ["12", "unfinished"]]


def test_a_newest_step_that_is_damaged_or_has_only_weights_is_not_passed_over(dump):
    (dump / "checkpoint/step-9/__1_0.distcp").unlink()
    assert "step-9/__1_0.distcp" in optstate("inspect", dump, status=2).stderr
    shutil.copytree(case_path(LAST), dump / "checkpoint/step-20")
    assert "step-20 is the newest step, and has only weights" in inspect(dump)["warnings"][0]


def emptied(tree):
    if isinstance(tree, dict):
        return {key: emptied(item) for key, item in tree.items()}
    return torch.zeros_like(tree) if torch.is_tensor(tree) else None


def test_storage_reader_keeps_the_stored_keys():
    ours, stock = (reader(case_path(FUSED)).read_metadata() for reader in (ost.StorageReader, dcp.FileSystemReader))
    assert ours.state_dict_metadata.keys() == stock.state_dict_metadata.keys()
    assert ours.planner_data == stock.planner_data
    expected = stored(case_path(FUSED))
    state = emptied(expected)
    dcp.load(state, storage_reader=ost.StorageReader(case_path(FUSED)))
    assert str(state) == str(expected)
    assert_same_bits(state["optimizer"][f"state.{QKV}.exp_avg"], expected["optimizer"][f"state.{QKV}.exp_avg"])


def test_storage_reader_also_fills_the_usual_tree():
    expected = answers(UNFUSED)
    state = {"model": {QUERY: torch.zeros(16, 16)}, "optimizer": {"param_groups": [{"lr": 0.0}]}}
    state["optimizer"]["state"] = {QUERY: {"exp_avg": torch.zeros(16, 16)}}
    dcp.load(state, storage_reader=ost.StorageReader(case_path(UNFUSED)))
    assert_same_bits(state["model"][QUERY], expected[f"model/{QUERY}"])
    assert_same_bits(state["optimizer"]["state"][QUERY]["exp_avg"], expected[f"optimizer/state/{QUERY}/exp_avg"])
    assert state["optimizer"]["param_groups"][0]["lr"] == case_facts(UNFUSED)["values"]["lr"][0]


def test_load_fills_a_state_of_torchtitans_shape_or_of_the_usual_one():
    expected = stored(case_path(FUSED))
    state = emptied(expected)
    assert ost.load(state, case_path(FUSED)).unexpected == []
    assert str(state) == str(expected)
    state = {"model": {}, "optimizer": None, "train_state": {"step": 0}, "global_steps": 0}
    ost.load(state, case_path(FUSED))
    assert state["global_steps"] == state["train_state"]["step"] == 3
    assert_same_bits(state["model"][QUERY], expected[QUERY])
    assert_same_bits(state["optimizer"]["state"][QKV]["exp_avg"], expected["optimizer"][f"state.{QKV}.exp_avg"])


def test_the_stored_tree_can_be_had():
    assert ost.read(case_path(FUSED), as_stored=True).keys() == stored(case_path(FUSED)).keys()
    assert "train_state/step" in inspect(case_path(FUSED), "--model", "/")["values"]


def test_fused_moments_do_not_load_into_separate_parameters():
    model = torch.nn.Module()
    for name, weight in ost.read(case_path(FUSED))["model"].items():
        module = model
        for part in name.split(".")[:-1]:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.weight = torch.nn.Parameter(weight)
    with pytest.raises(package.MismatchError, match=re.escape(f"optimizer/state/{QUERY}")):
        ost.load({"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, case_path(FUSED))


@pytest.mark.parametrize("target", ["deepspeed", "neuron", "paddle"])
def test_a_target_that_pairs_state_with_weights_asks_for_the_split(target, tmp_path):
    refusal = optstate("convert", case_path(FUSED), tmp_path / "out", "--to", target, status=2).stderr
    assert f"{QKV} is saved in parts" in refusal
    assert "--model-layout hf" in refusal

"""A mistyped option, or state that a reader cannot give, never yields a smaller result that passes for the whole."""

import shutil

import pytest
import torch

import optstate as package
import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import case_path
from support.zero_files import copy_case, edit, json_file

ZERO2 = "deepspeed-zero2-bf16-dp3"


def test_an_include_that_matches_nothing_is_an_error(tmp_path):
    source, globs = case_path(ZERO2), ["--include", "model/*", "--include", "optimiser/*"]
    for words in (["convert", source, tmp_path / "out"], ["verify", source], ["diff", source, source]):
        assert "'optimiser/*' matches nothing" in optstate(*words, *globs, status=2).stderr
    assert not list(tmp_path.iterdir())
    assert "'optimiser/*' matches nothing" in inspect(source, *globs)["warnings"][-1]
    with pytest.raises(package.ArgumentError, match="optimiser"):
        package.open(source, include=["model/*", "optimiser/*"])


def test_diff_takes_what_matches_on_one_side(tmp_path):
    torch.save({"model": {"a": torch.ones(2)}}, tmp_path / "a.pt")
    torch.save({"model": {"b": torch.ones(2)}}, tmp_path / "b.pt")
    pair = tmp_path / "a.pt", tmp_path / "b.pt"
    optstate("diff", *pair, "--plan", json_file(tmp_path, {"rename": {"a": "b"}}))
    assert "model/b" in optstate("diff", *pair, "--include", "model/b", status=1).stdout
    assert "no weight" in optstate("diff", *pair, "--plan", json_file(tmp_path, {"transpose": ["c"]}), status=2).stderr


@pytest.mark.parametrize("rule", [{"transpose": ["wieght"]}, {"split": {"wieght": 1, "*": 0}}, {"rename": {"b": "c"}}])
def test_a_rule_that_applies_to_nothing_is_an_error(rule, tmp_path):
    """A square weight fits either way round, so nothing later would show that the rule was mistyped."""
    model = torch.nn.Linear(3, 3)
    torch.save({"model": model.state_dict()}, source := tmp_path / "run.pt")
    plan = json_file(tmp_path, rule)
    assert "applies to no weight" in optstate("convert", source, tmp_path / "out", "--plan", plan, status=2).stderr
    with pytest.raises(package.ArgumentError, match="applies to no weight"):
        ost.load(model, source, plan=plan)


def test_a_rule_for_all_other_weights_may_have_none(tmp_path):
    torch.save({"model": {"w": torch.ones(2)}}, source := tmp_path / "run.pt")
    optstate("convert", source, tmp_path / "out", "--plan", json_file(tmp_path, {"split": {"w": None, "*": 0}}))


def quantized_moments(folder):
    def quantize(content):
        for state in content["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            state["absmax"] = torch.ones(3)

    edit(tag := copy_case(ZERO2, folder), "*optim_states.pt", quantize)
    return tag


def unknown_optimizer(folder):
    tag = copy_case("deepspeed-zero0-fp32-dp2", folder)
    edit(tag, "*model_states.pt", lambda content: content.update(optimizer={"history": torch.ones(4)}))
    return tag


def nameless_neuron_state(folder):
    source = shutil.copytree(case_path("neuron-2023-tp2"), folder / "neuron")
    edit(source, "*/*.pt", lambda file: file["optimizer_state_dict"]["param_groups"][0].update(params=[0, 3, 4, 5]))
    return source


@pytest.mark.parametrize("make", [quantized_moments, unknown_optimizer, nameless_neuron_state])
def test_state_that_cannot_be_read_is_dropped_only_on_request(make, tmp_path):
    source = make(tmp_path)
    assert inspect(source)["warnings"]
    refusal = optstate("convert", source, tmp_path / "out", status=2).stderr
    assert "would not be whole" in refusal
    assert not (tmp_path / "out").exists()
    optstate("convert", source, tmp_path / "out", "--exclude", refusal.split("--exclude '")[1].split("'")[0])
    optstate("diff", source, tmp_path / "out", "--include", "model/*")
    optstate("convert", source, tmp_path / "weights", "--include", "model/*")
    optstate("convert", source, tmp_path / "export", "--to", "hf")


def with_client_state(folder, of_rank):
    tag = copy_case("deepspeed-zero3-bf16-dp4", folder)
    for rank in range(4):
        edit(tag, f"zero_pp_rank_{rank}_*model_states.pt", lambda content, rank=rank: content.update(of_rank(rank)))
    return tag


@pytest.mark.parametrize(
    "of_rank",
    [lambda rank: {"loader": {"next": rank // 3}}, lambda rank: {"loader": [{"rng": torch.full([9], rank // 3)}]}],
)
def test_each_data_ranks_client_state_is_dropped_only_on_request(of_rank, tmp_path):
    words = ["convert", with_client_state(tmp_path, of_rank), tmp_path / "out", "--to", "deepspeed"]
    assert 'different client state "loader"' in optstate(*words, status=2).stderr
    optstate(*words, "--exclude", "trainer/framework/data_rank_client_state")


def test_client_state_that_the_data_ranks_share_converts(tmp_path):
    source = with_client_state(tmp_path, lambda rank: {"loader": {"next": (3, {4}), "rng": [torch.arange(9)]}})
    assert inspect(source)["warnings"] == []
    optstate("convert", source, tmp_path / "out", "--to", "deepspeed")


@pytest.mark.parametrize(
    ("case", "part"), [("hf-sharded", "model-00001-*"), ("deepspeed-autotp-tp2-dp2", "mp_rank_00_model_states.pt")]
)
def test_one_part_is_converted_only_on_request(case, part, tmp_path):
    words = ["convert", next(case_path(case).rglob(part)), tmp_path / "out"]
    assert "pass the checkpoint's folder" in optstate(*words, "--to", "hf", status=2).stderr
    optstate(*words, "--exclude", "other_parts")


def test_a_users_own_file_of_states_is_no_part(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "train_states.pt")
    optstate("convert", tmp_path / "train_states.pt", tmp_path / "out")

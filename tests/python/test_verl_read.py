"""Reading verl's roles, steps and runs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import CORPUS, case_facts, case_names, case_path
from support.tensors import assert_holds_case, read_safetensors
from support.verl_files import FACTS, as_older_torch, copy_role, load, ppo_run, rewrite, tensors_of

TRACKER = "latest_checkpointed_iteration.txt"


def expected(case):
    return read_safetensors(CORPUS / case / "expected.safetensors")


def assert_reads_as(case, path, tmp_path):
    tensors_of(path, tmp_path)
    assert_holds_case(tmp_path / "whole.safetensors", case)


@pytest.mark.parametrize("case", case_names("verl-*"))
def test_the_layout_and_the_scalars_are_those_of_the_run(case):
    tree, facts = ost.read(case_path(case)), case_facts(case)
    (group,) = tree["optimizer"]["param_groups"]
    assert [group["lr"]] == facts["values"]["lr"]
    assert group["params"] == list(tree["optimizer"]["state"])
    assert tree["trainer"]["global_steps"] == tree["trainer"]["lr_scheduler"]["last_epoch"] == 3
    found, layout = tree["trainer"]["framework"]["verl"], {"fsdp_size": -1, "use_orig_params": False} | facts["layout"]
    keys = ("ranks", "strategy", "fsdp_size", "use_orig_params")
    assert [found[key] for key in keys] == [layout[key] for key in keys]
    assert inspect(case_path(case))["warnings"] == []


@pytest.mark.parametrize("case", ["verl-fsdp1-hybrid-dp4", "verl-fsdp2-hybrid-dp4"])
def test_a_tied_head_is_exported_once_beside_the_config_and_the_tokenizer(case, tmp_path):
    role = copy_role(case, tmp_path / "actor")
    (role / "huggingface/tokenizer.json").write_text("{}")
    assert "huggingface" not in optstate("convert", role, tmp_path / "model", "--to", "hf").stderr
    assert "lm_head.weight" not in load_file(tmp_path / "model/model.safetensors")
    assert {"config.json", "tokenizer.json"} < {path.name for path in (tmp_path / "model").iterdir()}


@pytest.mark.parametrize("version", ["2.6", "2.11", None])
@pytest.mark.parametrize("case", ["verl-fsdp2-lora-dp4", "verl-fsdp1-hybrid-dp4"])
def test_the_meshes_of_other_releases_of_torch(case, version, tmp_path):
    role = copy_role(case, tmp_path / "actor")
    rewrite(role, "[mo]*.pt", as_older_torch(version))
    assert_reads_as(case, role, tmp_path)
    assert ost.read(role)["trainer"]["framework"]["verl"]["fsdp_size"] == (2 if "hybrid" in case else -1)


def test_a_buffer_is_no_parameter_of_the_optimizer(tmp_path):
    def add_buffer(weights):
        later = [weights.popitem() for _ in range(5)]
        weights["model.layers.1.counts"] = torch.arange(5.0)
        weights.update(reversed(later))

    role = copy_role("verl-fsdp1-dp3", tmp_path / "actor")
    rewrite(role, "model_*", add_buffer)
    assert_reads_as("verl-fsdp1-dp3", role, tmp_path)
    optstate("convert", role, tmp_path / "resized", "--to", "verl", "--dp", 2)
    assert type(load(tmp_path / "resized/model_world_size_2_rank_1.pt")["model.layers.1.counts"]) is torch.Tensor


def merge_layers(optimizer):
    first, second = optimizer["state"][1], optimizer["state"].pop(2)
    first.update({key: torch.cat([first[key], second[key]]) for key in ("exp_avg", "exp_avg_sq")})
    optimizer["param_groups"][0]["params"].pop()


def swap_units(optimizer):
    states = optimizer["state"]
    states[0], states[1] = states[1], states[0]


def fill_padding(optimizer):
    optimizer["state"][0]["exp_avg"][-1] = 1


@pytest.mark.parametrize("change", [merge_layers, swap_units, fill_padding])
def test_a_wrapping_that_is_not_proved_gives_only_the_weights(change, tmp_path):
    role = copy_role("verl-fsdp1-dp3", tmp_path / "actor")
    rewrite(role, "optim_*", change)
    assert "--exclude 'optimizer/*'" in optstate("convert", role, tmp_path / "out", status=2).stderr
    found = tensors_of(role, tmp_path, "--exclude", "optimizer/*")
    assert {name: found.get(name) for name in expected("verl-fsdp1-dp3")} == {
        name: item if name.startswith("model/") else None for name, item in expected("verl-fsdp1-dp3").items()
    }
    optstate("convert", role, tmp_path / "model", "--to", "hf")


@pytest.mark.parametrize("kind", ["model", "optim", "extra_state"])
def test_a_missing_rank_is_named(kind, tmp_path):
    role = copy_role("verl-fsdp2-hybrid-dp4", tmp_path / "actor")
    (role / f"{kind}_world_size_4_rank_3.pt").unlink()
    assert f"lacks {kind}_world_size_4_rank_3.pt" in optstate("inspect", role, status=2).stderr


@pytest.mark.parametrize("case", ["verl-fsdp1-dp3", "verl-fsdp1-nomesh-dp2"])
def test_one_ranks_file_in_the_place_of_anothers_is_damage(case, tmp_path):
    role = copy_role(case, tmp_path / "actor")
    shutil.copy(next(role.glob("model_*_0.pt")), next(role.glob("model_*_1.pt")))
    assert "was saved by rank 0" in optstate("inspect", role, status=2).stderr


def test_shards_without_their_dtensors_are_not_taken_for_replicas(tmp_path):
    role = copy_role("verl-fsdp1-orig-dp2", tmp_path / "actor")
    rewrite(role, "model_*", lambda weights: weights.update({k: v._local_tensor[:3] for k, v in weights.items()}))
    assert "plain tensors that are not those of rank 0" in optstate("inspect", role, status=2).stderr


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("optim_*_2.pt", lambda saved: [state["step"].add_(1) for state in saved["state"].values()]),
        ("extra_*_1.pt", lambda saved: saved["lr_scheduler"].update(last_epoch=9)),
    ],
)
def test_a_rank_of_another_step_is_damage(file, change, tmp_path):
    role = copy_role("verl-fsdp1-dp3", tmp_path / "actor")
    rewrite(role, file, change)
    assert "from two saves" in optstate("convert", role, tmp_path / "out", status=2).stderr


def test_of_two_sizes_in_one_folder_the_config_tells_the_newer(tmp_path):
    role = copy_role("verl-fsdp2-dp3", tmp_path / "actor")
    for file in case_path("verl-fsdp1-orig-dp2").glob("*.pt"):
        shutil.copy(file, role)
    assert "model_world_size_2_rank_0.pt" in optstate("convert", role, tmp_path / "out").stderr
    assert_reads_as("verl-fsdp2-dp3", role, tmp_path)
    (role / "fsdp_config.json").unlink()
    assert "holds two saves" in optstate("inspect", role, status=2).stderr


def test_an_optimizer_without_the_models_files(tmp_path):
    for case in ("verl-fsdp1-dp3", "verl-fsdp2-dp3"):
        shutil.copytree(case_path(case), tmp_path / case, ignore=shutil.ignore_patterns("model_*"))
    assert "lacks model_world_size_3" in optstate("inspect", tmp_path / "verl-fsdp1-dp3", status=2).stderr
    first = tensors_of(tmp_path / "verl-fsdp2-dp3", tmp_path)["optimizer/state/0/exp_avg"]
    assert first == expected("verl-fsdp2-dp3")["optimizer/state/model.embed_tokens.weight/exp_avg"]


@pytest.mark.parametrize("inside", ["", "global_step_3"])
def test_a_step_has_its_critic_and_its_data_loader(inside, tmp_path):
    run = ppo_run(tmp_path / "run", steps=(2, 3))
    (run / TRACKER).write_bytes(b"\xef\xbb\xbf3 \r\n")
    found = tensors_of(run / inside, tmp_path)
    wanted = expected("verl-fsdp1-dp3") | {f"critic/{k}": item for k, item in expected("verl-fsdp2-dp3").items()}
    assert [name for name in wanted if found[name] != wanted[name]] == []
    assert inspect(run / inside)["values"][f"{FACTS}/data/_num_yielded"] == 3


def test_each_role_is_exported_with_its_own_config(tmp_path):
    run = ppo_run(tmp_path / "run")
    assert "critic/model" in optstate("convert", run, tmp_path / "actor", "--to", "hf").stderr
    optstate("convert", run, tmp_path / "critic", "--to", "hf", "--model", "critic/model")
    for role, case in {"actor": "verl-fsdp1-dp3", "critic": "verl-fsdp2-dp3"}.items():
        twin = CORPUS / case / "expected-hf.safetensors"
        assert read_safetensors(tmp_path / role / "model.safetensors") == read_safetensors(twin)
        assert (tmp_path / role / "config.json").read_text() == (
            case_path(case) / "huggingface/config.json"
        ).read_text()


def test_a_runs_steps_are_listed_and_the_cut_one_is_passed_over(tmp_path):
    run = ppo_run(tmp_path / "run", steps=(1, 2, 4, 10, 3))
    (run / "global_step_1/critic/optim_world_size_3_rank_1.pt").unlink()
    (run / "global_step_10/actor/model_world_size_3_rank_2.pt").unlink()
    listed = json.loads(optstate("ls", run, "--json").stdout)["steps"]
    assert [step["status"] for step in listed] == ["damaged", "whole", "whole", "unfinished", "unfinished"]
    assert optstate("latest", run).stdout.strip() == str(run / "global_step_3")
    (run / TRACKER).unlink()
    shutil.rmtree(run / "global_step_4/critic")
    (run / "global_step_4/data.pt").unlink()
    assert optstate("latest", run).stdout.strip() == str(run / "global_step_3")


@pytest.mark.parametrize(
    ("text", "cause"), [("", "does not hold the number"), ("7", "global_step_7, which is missing")]
)
def test_a_tracker_that_leads_nowhere(text, cause, tmp_path):
    (ppo_run(tmp_path) / TRACKER).write_text(text)
    assert cause in optstate("inspect", tmp_path, status=2).stderr


def test_lora_is_exported_as_an_adapter(tmp_path):
    role = copy_role("verl-fsdp2-lora-dp4", tmp_path / "actor")
    optstate("convert", role, tmp_path / "adapter", "--to", "hf")
    wanted = {
        name.removeprefix("model/").replace(".default.", "."): item
        for name, item in expected("verl-fsdp2-lora-dp4").items()
        if name.startswith("model/") and "lora_" in name
    }
    assert read_safetensors(tmp_path / "adapter/adapter_model.safetensors") == wanted
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (3, 6, 7)
    (role / "lora_train_meta.json").unlink()
    assert "lora_alpha" in optstate("convert", role, tmp_path / "guess", "--to", "hf", status=2).stderr
    optstate("convert", role, tmp_path / "given", "--to", "hf", "--assets", tmp_path / "adapter")
    assert read_safetensors(tmp_path / "given/adapter_model.safetensors") == wanted

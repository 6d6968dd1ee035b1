"""--to verl, beside the files that verl wrote itself. tests/frameworks has verl resume from it."""

import json
import pickletools
import zipfile

import pytest
import torch

from support.cli import inspect, optstate
from support.paths import CORPUS, case_facts, case_names, case_path
from support.tensors import assert_holds_case, assert_same_bits
from support.verl_files import FACTS, as_older_torch, copy_role, load, ppo_run, rewrite, tensors_of

FSDP2 = ("--set", f'{FACTS}/strategy="fsdp2"')
ORIGINAL = ("--set", f'{FACTS}/strategy="fsdp"', "--set", f"{FACTS}/use_orig_params=true")


def assert_same_files(found, wanted, name=""):
    if hasattr(wanted, "_spec"):
        assert (found._spec, found.shape, found.stride()) == (wanted._spec, wanted.shape, wanted.stride()), name
        assert found.device_mesh.get_coordinate() == wanted.device_mesh.get_coordinate()
        assert_same_bits(found._local_tensor, wanted._local_tensor, name)
    elif isinstance(wanted, torch.Tensor):
        assert_same_bits(found, wanted, name)
    elif isinstance(wanted, dict):
        assert list(found) == list(wanted), name
        for key in wanted:
            assert_same_files(found[key], wanted[key], f"{name}/{key}")
    else:
        assert repr(found) == repr(wanted), name


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("case", [case for case in case_names("verl-*") if "nomesh" not in case])
def test_there_and_back_gives_what_verl_wrote(case, tmp_path):
    source = case_path(case)
    other = ORIGINAL if case_facts(case)["layout"]["strategy"] == "fsdp2" else FSDP2
    optstate("convert", source, tmp_path / "wide", "--to", "verl", "--dp", 12, *other)
    tensors_of(tmp_path / "wide", tmp_path)
    assert_holds_case(tmp_path / "whole.safetensors", case)
    assert optstate("convert", tmp_path / "wide", tmp_path / "back", "--to", "verl", "--like", source).stderr == ""
    assert files_in(tmp_path / "back") == files_in(source)
    for name in files_in(source):
        if name.endswith(".pt"):
            found = load(tmp_path / "back" / name)
            found.pop("global_steps", None)
            assert_same_files(found, load(source / name), name)


def test_shardedtensors_become_the_dtensors_of_todays_verl(tmp_path):
    said = optstate("convert", case_path("verl-fsdp1-nomesh-dp2"), tmp_path / "out", "--to", "verl", "--dp", 3).stderr
    assert "pickled for torch 2.13" in said
    assert load(tmp_path / "out/model_world_size_3_rank_0.pt")["lm_head.weight"].device_mesh.device_type == "cpu"


@pytest.mark.parametrize("inside", ["", "global_step_3"])
def test_a_step_or_a_run_keeps_every_role_and_the_data_loader(inside, tmp_path):
    source = ppo_run(tmp_path / "run") / inside
    optstate("convert", source, tmp_path / "out", "--to", "verl", "--dp", 5)
    step = tmp_path / "out" / ("" if inside else "global_step_3")
    assert sorted(path.name for path in step.iterdir()) == ["actor", "critic", "data.pt"]
    assert inside or (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == "3"
    for role, version in {"actor": 1, "critic": 2}.items():
        assert json.loads((step / role / "fsdp_config.json").read_text()) == {"FSDP_version": version, "world_size": 5}
        config = f"{role}/huggingface/config.json"
        assert (step / config).read_text() == (tmp_path / "run/global_step_3" / config).read_text()
    optstate("diff", source, tmp_path / "out", "--exclude", "*/verl/ranks")


def test_force_replaces_a_steps_files_of_any_size_but_no_run(tmp_path):
    run = ppo_run(tmp_path / "run", steps=(2, 3))
    optstate("convert", run / "global_step_3", run / "global_step_2", "--to", "verl", "--dp", 2, "--force")
    assert [name for name in files_in(run / "global_step_2") if "size_3" in name] == []
    before = files_in(run)
    optstate("convert", case_path("verl-supervised-dp2"), run, "--to", "verl", "--force", status=2)
    assert files_in(run) == before


def test_the_supervised_loaders_deal_the_same_samples_again(tmp_path):
    source = case_path("verl-supervised-dp2")
    optstate("convert", source, tmp_path / "out", "--to", "verl", "--dp", 3)
    loaders = [load(path) for path in (tmp_path / "out").glob("global_step_3/data_*.pt")]
    assert [loader["_sampler_iter_state"]["samples_yielded"] for loader in loaders] == [12] * 3
    words = ("convert", source, tmp_path / "odd", "--to", "verl", "--dp", 5)
    assert "cannot be dealt out evenly" in optstate(*words, status=2).stderr
    optstate(*words, "--exclude", f"{FACTS}/rank_data/*")


def mesh_pickle(path):
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)]


@pytest.mark.parametrize("version", ["2.6", "2.11"])
def test_the_mesh_has_the_fields_of_the_torch_that_saved_like(version, tmp_path):
    like = copy_role("verl-fsdp2-hybrid-dp4", tmp_path / "like")
    rewrite(like, "[mo]*.pt", as_older_torch(version))
    optstate("convert", case_path("verl-fsdp2-hybrid-dp4"), tmp_path / "out", "--to", "verl", "--like", like)
    found, wanted = (
        load(role / "model_world_size_4_rank_3.pt")["lm_head.weight"]._spec for role in (tmp_path / "out", like)
    )
    assert (vars(found).keys(), vars(found.mesh).keys()) == (vars(wanted).keys(), vars(wanted.mesh).keys())
    if version == "2.11":
        assert vars(found.mesh._layout) == {"shape": (2, 2), "stride": (2, 1)}
    else:
        fields = vars(found.mesh)
        assert (fields["device_type"], fields["mesh"].tolist()) == ("cuda", [[0, 1], [2, 3]])
        assert [ranks for _, ranks, _ in fields["_dim_group_infos"]] == [[1, 3], [2, 3]]
    assert mesh_pickle(tmp_path / "out/model_world_size_4_rank_3.pt").count("_coordinate_on_dim") == 1


def test_original_parameters_of_another_wrapping_are_read_but_not_cut_again(tmp_path):
    role = copy_role("verl-fsdp1-orig-dp2", tmp_path / "actor")
    paths = sorted(role.glob("optim_*"))
    first, second = map(load, paths)
    second["state"][1] = first["state"].pop(1)
    torch.save(first, paths[0]), torch.save(second, paths[1])
    assert "wrap_policy" in optstate("convert", role, tmp_path / "out", "--to", "verl", status=2).stderr
    optstate("convert", role, tmp_path / "out", "--to", "verl", *FSDP2)
    tensors_of(tmp_path / "out", tmp_path)
    assert_holds_case(tmp_path / "whole.safetensors", "verl-fsdp1-orig-dp2")


def test_a_mesh_with_unknown_fields_is_not_written(tmp_path):
    role = copy_role("verl-fsdp2-dp3", tmp_path / "actor")
    rewrite(role, "[mo]*.pt", as_older_torch(None))
    assert "the field _cells" in optstate("convert", role, tmp_path / "out", "--to", "verl", status=2).stderr
    optstate("convert", role, tmp_path / "out", "--to", "verl", "--exclude", f"*{FACTS}/dtensor/*")


@pytest.mark.parametrize(
    ("case", "options", "cause"),
    [
        ("verl-fsdp1-hybrid-dp4", ("--dp", 3), "fsdp_size of 2 does not divide 3"),
        ("verl-fsdp1-dp3", ("--tp", 2), "no tensor parallelism"),
        ("verl-fsdp1-dp3", ("--set", f"{FACTS}/strategy=2"), "strategy is"),
        ("verl-fsdp1-dp3", ("--like", case_path("verl-fsdp2-dp3")), "is of another model"),
        ("verl-fsdp1-dp3", ("--like", case_path("hf-sharded")), "no checkpoint of verl"),
        ("verl-fsdp1-dp3", ("--set", "optimizer/state/model.norm.weight/step=1"), "use_orig_params=true"),
        ("dcp-fsdp2-dp3", ("--dp", 2), "order of the model's modules"),
    ],
)
def test_what_verl_could_not_resume_is_refused(case, options, cause, tmp_path):
    assert cause in optstate("convert", case_path(case), tmp_path / "out", "--to", "verl", *options, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_a_source_in_no_order_gets_that_of_its_family(tmp_path):
    case = CORPUS / "verl-fsdp1-dp3"
    group = {"lr": 0.1, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1}
    options = [f"--set=optimizer/param_groups/*/{key}={json.dumps(value)}" for key, value in group.items()]
    options += ["--set=optimizer/state/*/step=3", "--hf-config", case / "hf-config.json"]
    optstate("convert", case / "expected.safetensors", tmp_path / "out", "--to", "verl", "--dp", 3, *options)
    name = "optim_world_size_3_rank_1.pt"
    found, wanted = load(tmp_path / "out" / name)["state"], load(case_path(case.name) / name)["state"]
    assert_same_files(
        {i: dict(sorted(s.items())) for i, s in found.items()}, {i: dict(sorted(s.items())) for i, s in wanted.items()}
    )
    assert inspect(tmp_path / "out")["values"]["trainer/lr_scheduler/last_epoch"] == 3
    assert (tmp_path / "out/huggingface/config.json").exists()


def test_a_strangers_code_is_not_passed_on(tmp_path):
    run = ppo_run(tmp_path / "run")
    torch.save({"hook": json.JSONEncoder()}, run / "global_step_3/data.pt")
    assert "--trust-objects" in optstate("convert", run, tmp_path / "out", "--to", "verl", status=2).stderr

"""Rescuing old DeepSpeed checkpoints. Generations that the corpus lacks are made by editing their neighbours."""

import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import CORPUS, case_facts, case_names, case_path
from support.ranks import run_ranks
from support.tensors import assert_same_bits
from support.zero_files import assert_scalars, copy_case, edit, json_file, load, wrong_tensors

OLD = case_names("deepspeed-v0.*")
FUSED = "deepspeed-v0.2.0-fp16-dp2"
ROUND_ROBIN = "deepspeed-v0.5.10-zero2-dp3"
MODEL, OPTIMIZER = "*mp_rank_*_model_states.pt", "*optim_states.pt"


def groups_of(case):
    facts = case_facts(case)
    return facts["layout"].get("groups") or facts["values"]["param_groups"]


def names_option(case, folder):
    return "--names", json_file(folder, [name for group in groups_of(case) for name in group])


def clone_module(content):
    content["module"] = {name: tensor.clone() for name, tensor in content["module"].items()}


def forget_shapes(content):
    content.pop("param_shapes", None)


@pytest.mark.parametrize("case", OLD)
def test_names_come_from_values_where_no_storage_is_shared(case, tmp_path):
    tag = copy_case(case, tmp_path)
    edit(tag, "*.pt", forget_shapes)
    edit(tag, MODEL, clone_module)
    assert wrong_tensors(tmp_path / case) == []
    assert_scalars(tmp_path / case)
    assert any("head.weight has the bits of embed.weight" in warning for warning in inspect(tag)["warnings"])


@pytest.mark.parametrize("case", [case for case in OLD if "unfused" not in case])
def test_weights_that_were_changed_take_names(case, tmp_path):
    def change_weights(content):
        content["module"] = {name: tensor + 1 for name, tensor in content["module"].items()}

    tag = copy_case(case, tmp_path)
    edit(tag, "*.pt", forget_shapes)
    edit(tag, MODEL, change_weights)
    assert "--names" in optstate("inspect", tag, status=2).stderr
    names = names_option(case, tmp_path)
    assert {name.split("/")[0] for name in wrong_tensors(tmp_path / case, *names, "--ignore-checks")} == {"model"}
    assert_scalars(tmp_path / case, *names)
    assert any("do not round to their weights" in warning for warning in inspect(tag, *names)["warnings"])


def test_equal_weights_are_not_guessed_between(tmp_path):
    def untrain_norms(content):
        for name in ("blocks.0.norm.weight", "blocks.1.norm.weight"):
            begin = content["module"][name].fill_(1).storage_offset()
            content["optimizer"]["fp32_groups_flat"][1].data[begin : begin + 13] = 1

    tag = copy_case(FUSED, tmp_path)
    edit(tag, MODEL, untrain_norms)
    changed = wrong_tensors(tmp_path / FUSED)
    assert len(changed) == 4
    edit(tag, MODEL, clone_module)
    assert "do not tell blocks.0.norm.weight from blocks.1.norm.weight" in optstate("inspect", tag, status=2).stderr
    assert wrong_tensors(tmp_path / FUSED, *names_option(FUSED, tmp_path)) == changed


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda names: names[:-1], "does not fit"),
        (lambda names: [*names, "gain"], "no room for gain"),
        (lambda names: ["nothing", *names], "which is no parameter"),
        (lambda names: [names[1], *names], "twice"),
    ],
)
def test_names_that_do_not_fit_are_refused(change, complaint, tmp_path):
    case = "deepspeed-v0.3.3-zero1-dp4"
    names = json_file(tmp_path, change([name for group in groups_of(case) for name in group]))
    assert complaint in optstate("inspect", case_path(case), "--names", names, status=2).stderr


def test_names_that_the_masters_disprove_are_refused(tmp_path):
    case = "deepspeed-v0.3.3-zero1-dp4"
    weights = load_file(CORPUS / case / "expected.safetensors")
    names = [name for group in groups_of(case) for name in group]
    sizes = [weights[f"model/{name}"].numel() for name in names]
    a, b = next((a, b) for b in range(len(names)) for a in range(b) if sizes[a] == sizes[b])
    names[a], names[b] = names[b], names[a]
    run = optstate("convert", case_path(case), tmp_path / "out", "--names", json_file(tmp_path, names), status=2)
    assert f"in the place of {names[a]} is that of {names[b]}" in run.stderr


def test_swapped_rank_files_are_named(tmp_path):
    tag = copy_case("deepspeed-v0.3.4-zero1-dp3", tmp_path)
    _, second, third = sorted(tag.glob(OPTIMIZER))
    contents = second.read_bytes(), third.read_bytes()
    third.write_bytes(contents[0])
    second.write_bytes(contents[1])
    assert f"{second} do not round" in optstate("inspect", tag, status=2).stderr


def compact(value):
    if isinstance(value, dict):
        value.update({key: compact(item) for key, item in value.items()})
    return value.clone() if torch.is_tensor(value) else [*map(compact, value)] if isinstance(value, list) else value


def test_compacted_files_are_read_unless_values_were_lost(tmp_path):
    for case in ("deepspeed-v0.3.3-zero1-dp4", "deepspeed-v0.3.2-zero1-dp3"):
        tag = copy_case(case, tmp_path)
        edit(tag, OPTIMIZER, compact)
    assert wrong_tensors(tmp_path / "deepspeed-v0.3.3-zero1-dp4") == []
    assert "optim_states.pt" in optstate("inspect", tag, status=2).stderr


def test_what_elastic_files_lack_is_reported():
    lacking, derived = inspect(case_path("deepspeed-v0.3.4-zero1-dp3"))["warnings"]
    assert "no lr, betas, eps or weight_decay" in lacking
    assert "derived as 4" in derived
    assert inspect(case_path("deepspeed-v0.3.4-zero1-dp3"), "--set", "optimizer/state/*/step=9")["warnings"] == [
        lacking
    ]


@pytest.mark.parametrize("case", ["deepspeed-v0.2.0-zero1-dp2", "deepspeed-v0.2.0-zero2-dp2"])
def test_the_derived_count_is_the_one_that_was_saved(case, tmp_path):
    def forget_steps(content):
        for group in content["optimizer_state_dict"]["optimizer_state_dict"]["param_groups"]:
            del group["step"]

    tag = copy_case(case, tmp_path)
    edit(tag, OPTIMIZER, forget_steps)
    assert f"derived as {case_facts(case)['values']['optimizer_step']}:" in inspect(tag)["warnings"][0]


@pytest.mark.parametrize(("version", "count"), [("0.13.1", 4), ("0.13.2+0a1b2c3", 3)])
def test_the_count_of_universal_files_that_have_none(version, count, tmp_path):
    tag = copy_case("deepspeed-universal-from-zero2", tmp_path)
    edit(tag, MODEL, lambda content: content.update(ds_version=version))
    for path in tag.glob("zero/*/step.pt"):
        path.unlink()
    assert f"derived as {count}:" in inspect(tag)["warnings"][0]


def test_v0_1(tmp_path):
    case = "deepspeed-v0.2.0-zero2-dp2"
    tag = copy_case(case, tmp_path)
    edit(tag, OPTIMIZER, lambda content: content["optimizer_state_dict"].pop("partition_count"))
    assert wrong_tensors(tmp_path / case) == []
    assert inspect(tag)["layout"]["zero_stage"] == 1
    last = max(tag.glob(OPTIMIZER))
    last.unlink()
    assert f"{last} is missing" in optstate("inspect", tag, status=2).stderr


def one_dictionary(case, shapes, order):
    """param_shapes as it was before it had groups."""
    flat = {name: shape for group in shapes for name, shape in group.items()}
    own = [name for group in groups_of(case) for name in group]
    names = flat if order == "flat" else own if order == "optimizer" else order
    return {name: flat.get(name, torch.Size([13])) for name in names}


@pytest.mark.parametrize(("version", "order"), [("0.4.0", "module"), ("0.4.3", "optimizer"), ("0.5.0", "flat")])
def test_param_shapes_without_groups(version, order, tmp_path):
    tag = copy_case(ROUND_ROBIN, tmp_path)
    parameters = [name for name in load(min(tag.glob(MODEL)))["module"] if name not in ("pos", "seen", "head.weight")]

    def age(content):
        content["ds_version"] = version
        if order != "flat":
            del content["ds_config"]["zero_optimization"]["round_robin_gradients"]
        if "param_shapes" in content:
            content["param_shapes"] = one_dictionary(
                ROUND_ROBIN, content["param_shapes"], parameters if order == "module" else order
            )

    edit(tag, "*.pt", age)
    assert wrong_tensors(tmp_path / ROUND_ROBIN) == []
    assert_scalars(tmp_path / ROUND_ROBIN)


@pytest.mark.parametrize("version", ["0.4.0", "0.5.0"])
def test_old_stage3(version, tmp_path):
    case = "deepspeed-zero3-subgroups-dp2"
    tag = copy_case(case, tmp_path)
    model = load(min(tag.glob(MODEL)))
    shapes = one_dictionary(case, model["param_shapes"], "flat" if version == "0.5.0" else list(model["module"]))

    def age(content):
        content["ds_version"] = version
        if content.pop("param_shapes", None):
            content["module"] = {name: torch.ones(1).bfloat16() for name in content["module"]}
        else:
            content["param_shapes"] = shapes

    edit(tag, "*.pt", age)
    names = names_option(case, tmp_path) if version == "0.4.0" else ()
    assert not names or "which of its 2 groups" in optstate("inspect", tag, status=2).stderr
    assert wrong_tensors(tmp_path / case, *names) == []
    assert_scalars(tmp_path / case, *names)


@pytest.mark.parametrize("case", ["deepspeed-moe-ep2-dp4", "deepspeed-pipe-pp2-dp2", "deepspeed-autotp-tp2-dp2"])
def test_parallel_runs_without_param_shapes(case, tmp_path):
    def age(content):
        for key in ("param_shapes", "buffer_names", "shared_params", "checkpoint_parallel_dimensions", "ds_config"):
            del content[key]

    edit(copy_case(case, tmp_path), "mp_rank_*", age)
    assert wrong_tensors(tmp_path / case) == []
    assert_scalars(tmp_path / case)


def test_one_file_for_each_expert_number(tmp_path):
    case = "deepspeed-moe-ep2-dp4"
    tag = copy_case(case, tmp_path)
    edit(tag, "mp_rank_*", lambda content: content.update(num_experts=4, param_shapes=None))
    for expert in range(4):
        name = f"expert_{expert}_mp_rank_00_model_states.pt"
        first, second = sorted(tag.glob(f"layer_*_{name}"))
        torch.save(load(first) | load(second), tag / name)
        first.unlink()
        second.unlink()
    assert wrong_tensors(tmp_path / case) == []


def test_a_tied_pipeline_whose_param_shapes_have_no_groups(tmp_path):
    case = "deepspeed-pipe-tied-pp2-dp2"

    def age(content):
        content["param_shapes"] = {name: shape for group in content["param_shapes"] for name, shape in group.items()}
        content["ds_version"] = "0.5.0"

    tag = copy_case(case, tmp_path)
    edit(tag, "mp_rank_*", age)
    assert wrong_tensors(tmp_path / case) == []


def model_like(case):
    layout, model = case_facts(case)["layout"], nn.Module()
    for key, tensor in load_file(CORPUS / case / "expected.safetensors").items():
        if not key.startswith("model/"):
            continue
        *path, last = key.removeprefix("model/").split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        zeros = torch.zeros_like(tensor, dtype=torch.float32 if tensor.is_floating_point() else None)
        if last in layout["buffers"]:
            owner.register_buffer(last, zeros)
        else:
            owner.register_parameter(last, nn.Parameter(zeros, requires_grad=last not in layout["frozen"]))
    model.head.weight = model.embed.weight
    return model


def resume_all(shard):
    for case in OLD:
        model, facts = model_like(case), case_facts(case)
        groups = [{"params": [model.get_parameter(name) for name in group]} for group in groups_of(case)]
        optimizer = ost.AdamW(groups, lr=0.125, shard=shard)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = ost.load({"model": model, "optimizer": optimizer}, case_path(case))
        values = facts["values"] | facts.get("values_not_in_files", {})
        assert [group["lr"] for group in optimizer.param_groups] == facts["values"].get("lr", [0.125] * len(groups))
        assert "lr" in facts["values"] or any("keeps its own" in warning for warning in report.warnings)
        expected = load_file(CORPUS / case / "expected.safetensors")
        states = optimizer.state_dict()["state"]
        for index, name in enumerate(name for group in groups_of(case) for name in group):
            assert states[index]["step"] == values["optimizer_step"]
            assert_same_bits(model.get_parameter(name), expected[f"optimizer/state/{name}/master"], name)
            for key in ("exp_avg", "exp_avg_sq"):
                assert_same_bits(states[index][key], expected[f"optimizer/state/{name}/{key}"], name)


def test_every_generation_resumes_at_other_rank_counts():
    resume_all(False)
    run_ranks(5, resume_all, True)

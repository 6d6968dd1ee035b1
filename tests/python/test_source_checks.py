"""What `verify` calls mixed or hollow, `convert` refuses and `latest` passes over."""

import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import optstate.torch as ost
from support.cli import optstate
from support.paths import case_path
from support.zero_files import copy_case, edit

ZERO2 = "deepspeed-zero2-bf16-dp3"
MODEL_FILE = "mp_rank_00_model_states.pt"
EMPTY = torch.zeros(0)


def assert_refused(source, out, words, *flags):
    assert words in optstate("verify", source, status=1).stdout
    for more in ([], ["--dry-run"]):
        assert words in optstate("convert", source, out, *flags, *more, status=2).stderr
    assert not out.exists()
    optstate("convert", source, out, "--ignore-checks", "--dry-run")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "folder/model.safetensors"])
@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({}, "holds no tensors"),
        ({"w1": EMPTY, "w2": EMPTY.half(), "position_ids": torch.arange(3)}, "ZeRO-3"),
        ({"fc.weight": EMPTY, "fc.bias": torch.ones(4), "head.weight": torch.ones(2, 4)}, "fc.weight"),
    ],
)
def test_placeholders_are_no_checkpoint(tmp_path, name, tensors, words):
    (tmp_path / "folder").mkdir()
    (save_file if name.endswith("safetensors") else torch.save)(tensors, tmp_path / name)
    assert_refused(tmp_path / name.removesuffix("/model.safetensors"), tmp_path / "out", words)


def test_a_trainers_random_state_does_not_make_up_for_an_empty_adapter(tmp_path):
    (tmp_path / "step").mkdir()
    save_file({}, tmp_path / "step" / "adapter_model.safetensors")
    torch.save({"cpu": torch.get_rng_state()}, tmp_path / "step" / "rng_state.pth")
    (tmp_path / "step" / "trainer_state.json").write_text('{"global_step": 1}')
    assert_refused(tmp_path / "step", tmp_path / "out", "no tensors in its model")


@pytest.mark.parametrize("flags", [[], ["--quick"]])
def test_latest_passes_over_placeholders(tmp_path, flags):
    torch.save({"model": {"weight": torch.ones(2, 2)}}, tmp_path / "step-1.pt")
    torch.save({"model": {"weight": EMPTY}, "rng": torch.get_rng_state()}, tmp_path / "step-2.pt")
    torch.save({"epoch": 3}, tmp_path / "step-3.pt")
    ost.save({"model": {"weight": EMPTY, "bias": EMPTY.clone(), "mean": torch.ones(2)}}, tmp_path / "step-4")
    run = optstate("latest", tmp_path, *flags)
    assert run.stdout == f"{tmp_path}/step-1.pt\n"
    assert run.stderr.count("engine.save_checkpoint") == 2


def test_what_is_meant_to_be_empty_is_whole(tmp_path):
    ost.save({"epoch": 3}, tmp_path / "values")
    ost.save({"queue": EMPTY, "norm.weight": EMPTY.clone()}, tmp_path / "empty")
    torch.save(
        {"min_val": EMPTY, "fc.weight": torch.ones(2, 2), "table.weight": torch.ones(0, 4), "n": 1}, tmp_path / "a.pt"
    )
    for name in ("values", "empty", "a.pt"):
        optstate("verify", tmp_path / name)
        optstate("convert", tmp_path / name, tmp_path / f"{name}.out")
    for kept in ("n", "min_val"):
        optstate("convert", tmp_path / "a.pt", tmp_path / kept, "--include", kept)


def with_masters(weight, master):
    states = {"w": {"master": master, "exp_avg": master, "exp_avg_sq": master.abs(), "step": torch.tensor(1.0)}}
    return {"model": {"w": weight}, "optimizer": {"state": states, "param_groups": [{"params": ["w"], "lr": 0.1}]}}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("units", "status"), [(1, 0), (2, 1)])
def test_verify_compares_every_element_with_its_master(tmp_path, dtype, units, status):
    master = torch.randn(3_000_000, generator=torch.Generator().manual_seed(0))
    master[:3] = torch.tensor([-0.0, torch.nan, torch.inf])
    weight = master.to(dtype)
    weight[0], weight[1] = 0, -weight[1]
    weight.view(torch.int16)[1_000_001] += units
    torch.save(with_masters(weight, master), tmp_path / "state.pt")
    optstate("verify", tmp_path / "state.pt", status=status)


@pytest.mark.parametrize("changed", [slice(0, 1), slice(1_500_000, 1_500_001), slice(-1, None)])
def test_convert_samples_a_large_weight_at_both_ends_and_between(tmp_path, changed):
    master = torch.ones(3_000_000)
    weight = master.bfloat16()
    weight[changed] = 2
    torch.save(with_masters(weight, master), tmp_path / "state.pt")
    assert "model/w" in optstate("convert", tmp_path / "state.pt", tmp_path / "out", status=2).stderr


@pytest.mark.parametrize(
    ("case", "dtype"), [(ZERO2, "fp16"), (ZERO2, "fp32"), ("deepspeed-zero2-fp16-offload-dp2", "bf16")]
)
def test_weights_that_were_cast_still_agree(tmp_path, case, dtype):
    optstate("convert", case_path(case), tmp_path / "out", "--dtype", dtype)
    optstate("verify", tmp_path / "out")


@pytest.mark.parametrize("target", ["native", "hf", "deepspeed"])
def test_a_weight_that_disagrees_needs_a_choice(tmp_path, target):
    tag = copy_case(ZERO2, tmp_path)
    edit(tag, MODEL_FILE, lambda content: content["module"]["norm.weight"].mul_(2))
    assert_refused(tag, tmp_path / "out", "model/norm.weight", "--to", target)
    for name, choice in (("masters", ["--weights", "master"]), ("weights", ["--exclude", "*/master"])):
        optstate("convert", tag, tmp_path / name, "--to", target, *choice)
        optstate("verify", tmp_path / name)
    optstate("diff", tmp_path / "masters", tmp_path / "weights", "--include", "model/norm.weight", status=1)


@pytest.mark.parametrize(
    "section",
    [
        {"zero_optimization": {"stage": 2, "zenflow": {"topk_ratio": 0.1}}},
        {"compression_training": {"weight_quantization": {"shared_parameters": {"enabled": True}}}},
    ],
)
def test_training_that_keeps_weights_from_their_masters_is_whole(tmp_path, section):
    def change(content):
        content["ds_config"].update(section)
        content["module"]["embed.weight"].mul_(2)

    tag = copy_case(ZERO2, tmp_path)
    edit(tag, MODEL_FILE, change)
    optstate("convert", tag, tmp_path / "out")
    for path in (tag, tmp_path / "out"):
        optstate("verify", path)


def test_only_the_weights_that_are_trained_must_agree(tmp_path):
    master = torch.randn(70, generator=torch.Generator().manual_seed(0))
    state = {"model": {"w": (master / 2).bfloat16()}, "online": {"w": master.bfloat16()}}
    state["optim"] = with_masters(None, master)["optimizer"]
    torch.save(state, tmp_path / "ema.pt")
    optstate("verify", tmp_path / "ema.pt")
    state["online"]["w"][0] += 1
    torch.save(state, tmp_path / "changed.pt")
    assert_refused(tmp_path / "changed.pt", tmp_path / "out", "online/w")


def test_masters_of_two_saves_are_no_side_to_choose(tmp_path):
    tag = copy_case("deepspeed-zero1-fp32-sgd-dp3", tmp_path)
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    edit(tag, name, lambda content: content["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data.add_(1))
    for choice in (["--weights", "master"], ["--exclude", "*/master"], ["--include", "model/*", "--weights=master"]):
        assert name in optstate("convert", tag, tmp_path / "out", *choice, status=2).stderr
    optstate("convert", tag, tmp_path / "out", "--exclude", "optimizer")


def test_a_lost_optimizer_is_not_converted_into_a_whole_checkpoint(tmp_path):
    tag = copy_case(ZERO2, tmp_path)
    for file in tag.glob("*optim_states.pt"):
        file.unlink()
    assert "--exclude 'optimizer/*'" in optstate("convert", tag, tmp_path / "out", status=2).stderr
    optstate("convert", tag, tmp_path / "out", "--exclude", "optimizer/*")
    optstate("convert", tag, tmp_path / "model", "--to", "hf")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_files_of_two_saves(tmp_path):
    for step in (3, 5):
        states = {f"p{i}": {"step": torch.tensor(float(step))} for i in range(6)}
        writer = dcp.FileSystemWriter(tmp_path / str(step), thread_count=2)
        dcp.save({"optimizer": {"state": states}}, storage_writer=writer)
    shutil.copy(tmp_path / "5" / "__0_1.distcp", tmp_path / "3")
    assert_refused(tmp_path / "3", tmp_path / "out", "from different saves")


def test_paddle_files_of_two_saves(tmp_path):
    folder = shutil.copytree(case_path("paddle-tp2"), tmp_path / "copy")
    content = pickle.loads((folder / "1_0.distcp").read_bytes())
    for key, item in content.items():
        if "beta2_pow" in key:
            (item[1] if isinstance(item, tuple) else item)[...] *= 0.999
    (folder / "1_0.distcp").write_bytes(pickle.dumps(content, 4))
    assert_refused(folder, tmp_path / "out", "from different saves")


@pytest.mark.parametrize("is_another_save", [False, True])
def test_replicas_that_differ(tmp_path, is_another_save):
    folder = shutil.copytree(case_path("neuron-2023-tp2"), tmp_path / "copy")
    (victim,) = folder.rglob("tp_rank_01*")
    tree = torch.load(victim, weights_only=False)
    tree["model"]["layers.0.norm.weight"] += 1
    if is_another_save:
        states = tree["optimizer_state_dict"]["state"].values()
        weights = (weight for name, weight in tree["model"].items() if "layers." in name)
        for tensor in [*weights, *(state[key] for state in states for key in ("exp_avg", "exp_avg_sq"))]:
            tensor *= 1.5
    torch.save(tree, victim)
    if is_another_save:
        assert_refused(folder, tmp_path / "out", victim.name)
    else:
        assert "copies of model/layers.0.norm.weight differ" in optstate("convert", folder, tmp_path / "out").stderr

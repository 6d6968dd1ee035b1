"""A folder that two saves went into never gives the older one."""

import itertools
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import optstate as package
import optstate.torch as ost
from support.cli import inspect, optstate
from support.paths import case_path
from support.ranks import run_ranks

SOURCE = case_path("neuron-tp2-pp1-xser")
ZERO2 = case_path("deepspeed-zero2-bf16-dp3")
FORMATS = ["native", "dcp", "hf", "deepspeed", "neuron", "paddle", "trainer"]


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"fc.weight": torch.randn(40, 50, generator=generator), "fc.bias": torch.randn(40, generator=generator)}


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """A folder of each format, all with the same names and with weights of their own."""
    room = tmp_path_factory.mktemp("saves")
    for seed, name in enumerate(FORMATS):
        torch.save({"model": weights(seed)}, room / "source.pt")
        if name in ("deepspeed", "neuron"):
            shutil.copytree(ZERO2 if name == "deepspeed" else SOURCE, room / name)
        else:
            optstate("convert", room / "source.pt", room / name, "--to", name.replace("trainer", "hf"))
    (room / "trainer" / "trainer_state.json").write_text('{"global_step": 1}')
    return room


@pytest.mark.parametrize("pair", [pair for pair in itertools.combinations(FORMATS, 2) if pair != ("hf", "trainer")])
def test_two_formats_in_one_folder_are_an_error(saves, tmp_path, pair):
    for name in pair:
        shutil.copytree(saves / name, tmp_path, dirs_exist_ok=True)
    if pair == ("deepspeed", "trainer"):
        torch.save({"state": {}, "param_groups": []}, tmp_path / "optimizer.pt")
    assert "nothing tells which is the newer" in optstate("inspect", tmp_path, status=2).stderr


def with_storage_writer(state, path):
    try:
        dcp.save(state, storage_writer=ost.StorageWriter(path), no_dist=True)
    except dcp.CheckpointException as failure:
        raise failure.failures[0][0] from None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save", [ost.save, lambda *given: ost.async_save(*given).result(), with_storage_writer])
@pytest.mark.parametrize("old", FORMATS[1:])
def test_a_save_leaves_another_formats_folder_alone(saves, tmp_path, old, save):
    folder = shutil.copytree(saves / old, tmp_path / "folder")
    with pytest.raises(package.ArgumentError, match=f"another format, {old}"):
        save({"model": weights(9)}, folder)
    assert {path.name for path in folder.iterdir()} == {path.name for path in (saves / old).iterdir()}
    optstate("diff", saves / old, folder)


def _save_on_a_rank(folder):
    with pytest.raises(package.ArgumentError, match="another format, dcp"):
        ost.save({"model": weights(9)}, folder)


def test_every_rank_hears_of_the_refusal(saves, tmp_path):
    folder = shutil.copytree(saves / "dcp", tmp_path / "folder")
    run_ranks(2, _save_on_a_rank, folder)
    assert not list(folder.glob("*.safetensors"))
    optstate("diff", saves / "dcp", folder)


def test_a_save_shares_its_folder_with_files_that_are_no_checkpoint(tmp_path):
    for name in ("config.json", "tokenizer.json", "__0_0.distcp"):
        (tmp_path / name).write_text("{}")
    for seed in (1, 2):
        ost.save({"model": weights(seed)}, tmp_path)
    assert inspect(tmp_path)["format"] == "native"


@pytest.mark.parametrize("target", ["native", "dcp"])
def test_an_export_beside_its_checkpoint_is_no_second_save(tmp_path, target):
    torch.save({"app": {"net": {f"module.{key}": weight for key, weight in weights(1).items()}}}, tmp_path / "in.pt")
    step = tmp_path / "run" / "step-2"
    optstate("convert", tmp_path / "in.pt", step, "--to", target)
    shutil.copytree(step, tmp_path / "run" / "step-1")
    save_file({key: weight.bfloat16() for key, weight in weights(1).items()}, step / "model.safetensors")
    assert inspect(step)["format"] == target

    save_file({**weights(1), "fc.bias": weights(1)["fc.bias"] * 1.0001}, step / "model.safetensors")
    assert "fc.bias differs" in optstate("inspect", step, status=2).stderr
    assert optstate("latest", tmp_path / "run").stdout == f"{step}\n"
    if target == "native":
        optstate("diff", tmp_path / "in.pt", step / "optstate.manifest")


@pytest.mark.parametrize("is_trainer", [False, True])
def test_an_export_beside_deepspeed_must_have_its_weights(tmp_path, is_trainer):
    run = shutil.copytree(ZERO2, tmp_path / "run")
    if is_trainer:
        (run / "trainer_state.json").write_text('{"global_step": 3}')
    for case, status in (("deepspeed-zero2-bf16-dp3", 0), ("deepspeed-zero2-fp16-offload-dp2", 2)):
        optstate("convert", case_path(case), tmp_path / case, "--to", "hf")
        shutil.copy(tmp_path / case / "model.safetensors", run)
        assert ("tag" in optstate("inspect", run, status=status).stderr) == bool(status)
    optstate("diff", ZERO2, run / "global_step3")


def save_shards(tensors, folder):
    files = {key: f"model-0000{number}-of-00002.safetensors" for number, key in enumerate(tensors, 1)}
    for key, file in files.items():
        save_file({key: tensors[key]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    "save", [lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"), save_shards]
)
def test_two_forms_of_a_model_must_be_the_same(tmp_path, save):
    save_file({key: weight.half() for key, weight in weights(1).items()}, tmp_path / "model.safetensors")
    save(weights(1), tmp_path)
    assert inspect(tmp_path)["tensors"]["model/fc.bias"]["dtype"] == "F16"
    save(weights(2), tmp_path)
    assert "holds two saves, model.safetensors and" in optstate("inspect", tmp_path, status=2).stderr


def test_a_form_that_cannot_be_read_is_no_second_save(tmp_path):
    save_shards(weights(1), tmp_path)
    (tmp_path / "model-00001-of-00002.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    save_file(weights(2), tmp_path / "model.safetensors")
    optstate("verify", tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcps_two_kinds_of_metadata_are_two_saves(tmp_path):
    for seed, use_collectives in enumerate([True, False]):
        dcp.save(weights(seed), checkpoint_id=tmp_path, use_collectives=use_collectives)
    assert "__0.metadata" in optstate("inspect", tmp_path, status=2).stderr


def test_paddles_two_forms_are_two_saves(tmp_path):
    for case in ("paddle-tp2", "paddle-pdparams-adamw"):
        source = case_path(case)
        shutil.copytree(source if source.is_dir() else source.parent, tmp_path, dirs_exist_ok=True)
    assert "nothing tells which is the newer" in optstate("inspect", tmp_path, status=2).stderr

"""What a source holds beside its tree is carried along, or named as left out."""

import json
import re
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from support.cli import inspect, optstate
from support.paths import case_names, case_path

METADATA = {"format": "pt", "license": "mit", "modelspec.title": 'café "x"'}


def left_out(*arguments, **options):
    lines = re.findall(
        r"files of the source that are left out: (.*)", optstate("convert", *arguments, **options).stderr
    )
    return {name for line in lines for name in line.split(", ")}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


@pytest.mark.parametrize("case", case_names())
def test_a_checkpoints_own_files_are_not_named(tmp_path, case):
    unread = {
        "hf-sharded": {"config.json", "generation_config.json"},
        "paddleformers-flex-dp2": {"training_args.bin"},
        "paddleformers-split-dp2": {"config.json", "training_args.bin"},
        "paddleformers-unified-bf16": {"config.json", "training_args.bin"},
        "deepspeed-0.13.5-moe-ep2-dp4": {f"global_step3/expp_rank_{r}_mp_rank_00_optim_states.pt" for r in (0, 1)},
    }
    assets = case_path(case).rglob("huggingface/generation_config.json")
    unread.setdefault(case, {str(path.relative_to(case_path(case))) for path in assets})
    assert left_out(case_path(case), tmp_path / "out", "--dry-run") == unread[case]


@pytest.mark.parametrize("target", ["native", "torch", "hf"])
@pytest.mark.parametrize(
    ("case", "inside"),
    [
        ("deepspeed-zero3-nvme-dp2", "global_step3/"),
        ("dcp-fsdp2-dp3", ""),
        ("neuron-tp2-pp1-xser", "shards/optim/"),
        ("paddle-tp2", ""),
        (None, ""),
    ],
)
def test_every_other_file_is_named(tmp_path, case, inside, target):
    source = tmp_path / "source"
    if case:
        shutil.copytree(case_path(case), source)
    else:
        optstate("convert", case_path("dcp-fsdp2-dp3"), source)
    put(source, f"{inside}ema.pkl", "dataloader.pt", "logs/a/b.txt")
    (source / "loop").symlink_to("loop")
    named = left_out("./source/", "out", "--to", target, cwd=tmp_path)
    assert named == {f"{inside}ema.pkl", "dataloader.pt", "logs/", "loop"}
    assert "dataloader.pt" in optstate("verify", source).stderr


def test_a_file_that_is_carried_is_not_named_and_one_that_is_superseded_is(tmp_path):
    source = shutil.copytree(case_path("hf-sharded"), tmp_path / "source")
    put(source, "tokenizer.json", "training_args.bin", "model-00001-of-00002.safetensors", "adapter_model.bin")
    named = left_out(source, tmp_path / "out", "--to", "hf", "--dtype", "fp16")
    assert named == {"training_args.bin", "model-00001-of-00002.safetensors", "adapter_model.bin"}
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_an_export_names_the_files_of_the_run(tmp_path):
    source = shutil.copytree(case_path("hf-sharded"), tmp_path / "source")
    torch.save({"state": {}, "param_groups": []}, source / "optimizer.pt")
    torch.save({"last_epoch": 7}, source / "scheduler.pt")
    put(source, "trainer_state.json")
    assert left_out(source, tmp_path / "model", "--to", "hf") == {"optimizer.pt", "scheduler.pt", "trainer_state.json"}
    assert left_out(source, tmp_path / "whole") == {"config.json", "generation_config.json"}


def test_many_numbered_files_take_one_line(tmp_path):
    source = shutil.copytree(case_path("dcp-fsdp2-dp3"), tmp_path / "source")
    put(source, "scheduler.bin", *(f"random_states_{rank}.pkl" for rank in range(1024)))
    (warning,) = optstate("convert", source, tmp_path / "out").stderr.splitlines()
    assert warning.count("random_states") == 8
    assert warning.endswith("scheduler.bin and 1016 more")


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return {key: text for key, text in file.metadata().items() if key != "optstate"}


@pytest.mark.parametrize("name", ["lone.safetensors", "folder/model.safetensors"])
@pytest.mark.parametrize("through", ["safetensors", "native", "hf"])
def test_metadata_survives(tmp_path, name, through):
    (tmp_path / "folder").mkdir()
    save_file({"a.weight": torch.ones(300), "b.weight": torch.ones(300)}, tmp_path / name, METADATA)
    source = tmp_path / name.removesuffix("/model.safetensors")
    assert inspect(source)["values"] == {}
    assert "__metadata__" not in optstate("convert", source, tmp_path / "middle", "--to", through).stderr
    optstate("convert", tmp_path / "middle", tmp_path / "back.safetensors")
    optstate("convert", tmp_path / "middle", tmp_path / "shards", "--to", "hf", "--max-shard-size", "2KB")
    files = [tmp_path / "back.safetensors", *(tmp_path / "shards").glob("*.safetensors")]
    assert [metadata_of(file) for file in files] == [METADATA] * 3


def test_metadata_that_cannot_go_along_is_named(tmp_path):
    files = {key: f"model-0000{number}-of-00002.safetensors" for number, key in enumerate("ab", 1)}
    for key, file in files.items():
        save_file({key: torch.ones(2)}, tmp_path / file, {"format": "np", "part": key, f"of_{key}": "1"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    source = tmp_path / "model.safetensors.index.json"
    warnings = optstate("convert", source, tmp_path / "out.pt").stderr
    assert 'differ in __metadata__["part"]' in warnings
    assert all(key in warnings.split("__metadata__, which is left out")[1] for key in ("format", "of_a", "of_b"))
    assert "refuses np" in optstate("convert", source, tmp_path / "out", "--to", "hf").stderr
    assert metadata_of(tmp_path / "out" / "model.safetensors") == {
        "format": "pt",
        "part": "a",
        "of_a": "1",
        "of_b": "1",
    }


def test_metadata_is_no_difference(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "a.safetensors", METADATA)
    save_file({"w": torch.ones(2)}, tmp_path / "b.safetensors", {"format": "pt"})
    optstate("diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert optstate("convert", tmp_path / "b.safetensors", tmp_path / "out.pt").stderr == ""

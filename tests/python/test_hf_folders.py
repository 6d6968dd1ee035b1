"""Hugging Face model folders and Trainer checkpoints, without transformers. tests/frameworks has the real loaders."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.cli import inspect, optstate
from support.paths import CORPUS, case_path
from support.tensors import assert_holds_case, assert_same_bits

EMBEDDING = "model.embed_tokens.weight"
CAUSAL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float32"}


def weights():
    generator = torch.Generator().manual_seed(0)
    return {EMBEDDING: torch.randn(5, 3, generator=generator), "model.norm.weight": torch.randn(3, generator=generator)}


def model_folder(path, config=CAUSAL, name="model.safetensors", tensors=None):
    path.mkdir()
    (save_file if name.endswith(".safetensors") else torch.save)(tensors or weights(), path / name)
    (path / "config.json").write_text(json.dumps(config))
    return path


def sharded_copy(tmp_path):
    return shutil.copytree(case_path("hf-sharded"), tmp_path / "model")


@pytest.mark.parametrize("inside", ["", "model.safetensors.index.json"])
def test_the_corpus_case_reads(inside, tmp_path):
    optstate("convert", case_path("hf-sharded") / inside, tmp_path / "whole.safetensors")
    assert_holds_case(tmp_path / "whole.safetensors", "hf-sharded")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "adapter_model.bin", "model.fp16.safetensors"]
)
def test_single_files_read(name, tmp_path):
    found = inspect(model_folder(tmp_path / "model", {}, name))
    assert (found["format"], list(found["tensors"])) == ("hf", [f"model/{key}" for key in weights()])


def test_sharded_bin_files_read(tmp_path):
    files = {name: f"pytorch_model-0000{number + 1}-of-00002.bin" for number, name in enumerate(weights())}
    for name, file in files.items():
        torch.save({name: weights()[name]}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    optstate("diff", tmp_path, model_folder(tmp_path / "single", {}))


@pytest.mark.parametrize(
    ("config", "is_tied"),
    [
        (CAUSAL | {"tie_word_embeddings": True}, True),
        (CAUSAL, True),
        (CAUSAL | {"tie_word_embeddings": False}, False),
        ({"architectures": ["LlamaForSequenceClassification"], "tie_word_embeddings": True}, False),
    ],
)
def test_the_config_restores_a_tied_head(config, is_tied, tmp_path):
    source = model_folder(tmp_path / "model", config)
    assert ("model/lm_head.weight" in inspect(source)["tensors"]) == is_tied
    optstate("convert", source, tmp_path / "out", "--to", "hf")
    assert sorted(load_file(tmp_path / "out" / "model.safetensors")) == sorted(weights())
    optstate("diff", source, tmp_path / "out")


def test_a_tie_that_cannot_be_named_is_reported_and_a_plan_restores_it(tmp_path):
    source = model_folder(tmp_path / "model", {"architectures": ["T5ForConditionalGeneration"]})
    assert any('{"tie"' in warning for warning in inspect(source)["warnings"])
    (tmp_path / "plan.json").write_text(json.dumps({"tie": {"lm_head.weight": EMBEDDING}}))
    assert "model/lm_head.weight" in inspect(source, "--plan", tmp_path / "plan.json")["tensors"]


@pytest.mark.parametrize("config_ties", [True, False])
def test_a_tie_in_a_bin_file_is_dropped_only_if_the_config_restores_it(config_ties, tmp_path):
    tensors = weights()
    tensors["lm_head.weight"] = tensors[EMBEDDING]
    source = model_folder(
        tmp_path / "model", CAUSAL | {"tie_word_embeddings": config_ties}, "pytorch_model.bin", tensors
    )
    optstate("convert", source, tmp_path / "out", "--to", "hf")
    assert ("lm_head.weight" in load_file(tmp_path / "out" / "model.safetensors")) != config_ties
    optstate("diff", source, tmp_path / "out")


def edit_index(folder, file):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"][EMBEDDING] = file
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model-00002-of-00004.safetensors").unlink(), "model-00002-of-00004.safetensors"),
        (lambda folder: (folder / "model.safetensors.index.json").unlink(), "not their index"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{}"), "has no weight_map"),
        (lambda folder: edit_index(folder, "model-00003-of-00004.safetensors"), "from different saves"),
        (lambda folder: edit_index(folder, "../elsewhere.safetensors"), "../elsewhere.safetensors"),
        (lambda folder: edit_index(folder, 3), "has no file name"),
    ],
)
def test_damage_is_named(damage, message, tmp_path):
    folder = sharded_copy(tmp_path)
    damage(folder)
    assert message in optstate("inspect", folder, status=2).stderr


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
def test_export_rounds_the_masters_once(dtype, tmp_path):
    case = "deepspeed-zero3-bf16-dp4"
    run = optstate("convert", case_path(case), tmp_path / "out", "--to", "hf", *(["--dtype", dtype] if dtype else []))
    assert "no config.json" in run.stderr
    expected, found = (
        load_file(CORPUS / case / "expected.safetensors"),
        load_file(tmp_path / "out" / "model.safetensors"),
    )
    assert sorted(f"model/{name}" for name in found) == sorted(name for name in expected if name.startswith("model/"))
    for name, tensor in found.items():
        first = "embed.weight" if name == "head.weight" else name
        best = expected.get(f"optimizer/state/{first}/master", expected[f"model/{name}"])
        assert_same_bits(tensor, best.to(getattr(torch, dtype)) if dtype and best.is_floating_point() else best, name)


def test_shards_keep_to_the_limit_and_files_go_along(tmp_path):
    source, out = sharded_copy(tmp_path), tmp_path / "out"
    for name in ("tokenizer.json", "modeling_custom.py", "notes.txt"):
        (source / name).write_text(name)
    config = json.loads((source / "config.json").read_text()) | {"text_config": {"torch_dtype": "bfloat16"}}
    (source / "config.json").write_text(json.dumps(config))
    optstate("convert", source, out, "--to", "hf", "--dtype", "fp32", "--max-shard-size", 8000)

    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = {file: load_file(out / file) for file in index["weight_map"].values()}
    assert {name: file for file, shard in shards.items() for name in shard} == index["weight_map"]
    sizes = [[tensor.nbytes for tensor in shard.values()] for shard in shards.values()]
    assert all(sum(shard) <= 8000 or len(shard) == 1 for shard in sizes)
    assert index["metadata"]["total_size"] == sum(map(sum, sizes))
    others = {
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "modeling_custom.py",
        "model.safetensors.index.json",
    }
    assert {path.name for path in out.iterdir()} == others | shards.keys()
    assert json.loads((out / "config.json").read_text()) == config | {
        "dtype": "float32",
        "text_config": {"torch_dtype": "float32"},
    }


def test_a_bare_state_dict_exports_with_the_config_beside_it(tmp_path):
    source = model_folder(tmp_path / "model", CAUSAL, "pytorch_model.bin")
    optstate("convert", source / "pytorch_model.bin", tmp_path / "out", "--to", "hf")
    optstate("diff", source, tmp_path / "out")


@pytest.fixture
def trainer_folder(tmp_path):
    folder = model_folder(tmp_path / "checkpoint-7")
    parameters = [tensor.requires_grad_() for tensor in weights().values()]
    optimizer = torch.optim.AdamW([{"params": [p]} for p in parameters])
    sum(p.sum() for p in parameters).backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save({"last_epoch": 7}, folder / "scheduler.pt")
    for rank in range(2):
        torch.save({"cpu": torch.full((4,), rank, dtype=torch.uint8)}, folder / f"rng_state_{rank}.pth")
    (folder / "trainer_state.json").write_text('{"global_step": 7}')
    return folder


def test_a_trainer_folder_keeps_its_indices(trainer_folder):
    found = inspect(trainer_folder)
    assert (found["format"], found["layout"]["dp"]) == ("trainer", 2)
    assert {"optimizer/state/1/exp_avg", "model/lm_head.weight", "trainer/framework/rng_state/1/cpu"} <= found[
        "tensors"
    ].keys()
    assert (found["values"]["trainer/global_steps"], found["values"]["trainer/lr_scheduler/last_epoch"]) == (7, 7)


@pytest.mark.parametrize(("dp", "rng_files"), [(1, ["rng_state.pth"]), (3, ["rng_state_0.pth", "rng_state_1.pth"])])
def test_a_trainer_folder_is_written_whole(trainer_folder, dp, rng_files, tmp_path):
    out, names = tmp_path / "out", tmp_path / "names.json"
    flags = ["--to", "deepspeed", "--dp", dp, "--stage", 3]
    assert "--names" in optstate("convert", trainer_folder, out, *flags, status=2).stderr
    names.write_text(json.dumps(list(weights())))
    assert "gradient_accumulation_steps" in optstate("convert", trainer_folder, out, *flags, "--names", names).stderr
    kept = ["config.json", "global_step7", "latest", "model.safetensors", "scheduler.pt", "trainer_state.json"]
    assert sorted(path.name for path in out.iterdir()) == sorted(kept + rng_files)
    assert torch.load(out / "scheduler.pt") == {"last_epoch": 7}
    assert inspect(out)["format"] == "trainer"


@pytest.mark.parametrize(
    ("lost", "message"), [("optimizer.pt", "no optimizer.pt"), ("trainer_state.json", "may not have finished")]
)
def test_a_trainer_folder_that_lacks_a_file_warns(trainer_folder, lost, message):
    (trainer_folder / lost).unlink()
    assert any(message in warning for warning in inspect(trainer_folder)["warnings"])

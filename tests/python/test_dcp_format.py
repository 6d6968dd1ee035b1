"""PyTorch's distributed checkpoints, in and out, with PyTorch as the judge."""

import argparse
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from support.cli import inspect, optstate
from support.paths import case_facts, case_names, case_path
from support.ranks import run_ranks
from support.tensors import assert_holds_case, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def as_torch(source, folder):
    optstate("convert", source, folder / "whole.pt", "--to", "torch", "--force")
    return torch.load(folder / "whole.pt", weights_only=True)


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def complaint(folder):
    run = optstate("verify", folder, status=1)
    return run.stdout + run.stderr


@pytest.fixture
def fsdp(tmp_path):
    return shutil.copytree(case_path("dcp-fsdp2-dp3"), tmp_path / "fsdp")


@pytest.mark.parametrize("case", case_names("dcp-*"))
def test_corpus(case, tmp_path):
    optstate("convert", case_path(case), tmp_path / "all.safetensors")
    assert_holds_case(tmp_path / "all.safetensors", case)
    values, facts = inspect(case_path(case))["values"], case_facts(case)["values"]
    for field in ("lr", "betas", "eps", "weight_decay"):
        assert [values[f"optimizer/param_groups/{i}/{field}"] for i in range(len(facts[field]))] == facts[field]
    optstate("verify", case_path(case))


def whole_tensors():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(7, 5, generator=generator) for name in ("hsdp", "grid", "columns", "replicated")}


def save_on_a_mesh(folder):
    mesh = init_device_mesh("cpu", (2, 2))
    placements = [Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(1), Shard(1)], [Replicate(), Replicate()]
    pairs = zip(whole_tensors().items(), placements, strict=True)
    model = {name: distribute_tensor(tensor, mesh, placement) for (name, tensor), placement in pairs}
    state = {"model": model, "epoch": 3}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "threads", thread_count=2))
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "files", single_file_per_rank=False))
    dcp.save(state | {"position": 10 * dist.get_rank()}, checkpoint_id=folder / "per_rank", use_collectives=False)


@pytest.fixture(scope="module")
def meshed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshed")
    run_ranks(4, save_on_a_mesh, folder)
    return folder


@pytest.mark.parametrize("variant", ["threads", "files", "per_rank"])
def test_two_dimensional_meshes(variant, meshed, tmp_path):
    found = as_torch(meshed / variant, tmp_path)
    assert list(found["model"]) == list(whole_tensors())
    for name, tensor in whole_tensors().items():
        assert_same_bits(found["model"][name], tensor, name)
    assert found["epoch"] == 3
    assert found.get("position") == ({0: 0, 1: 10, 2: 20, 3: 30} if variant == "per_rank" else None)


@pytest.mark.parametrize("rank", [1, 3])
def test_a_rank_without_its_metadata(rank, meshed, tmp_path):
    folder = shutil.copytree(meshed / "per_rank", tmp_path / "copy")
    (folder / f"__{rank}.metadata").unlink()
    assert f"__{rank}.metadata" in complaint(folder)


def test_a_gap_that_the_stock_loader_misses(fsdp):
    edit_metadata(fsdp, lambda metadata: metadata.state_dict_metadata["model.head.weight"].chunks.pop(0))
    shape = inspect(case_path("dcp-fsdp2-dp3"))["tensors"]["model/head.weight"]["shape"]
    state = {"model": {"head.weight": torch.full(shape, torch.nan)}}
    dcp.load(state, checkpoint_id=fsdp)
    assert state["model"]["head.weight"].isnan().any()
    assert "model/head.weight" in complaint(fsdp)
    assert "model/head.bias" in inspect(fsdp, "--exclude", "model/head.weight")["tensors"]


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata"])
def test_a_missing_or_truncated_file_is_named(name, fsdp):
    (fsdp / name).write_bytes((fsdp / name).read_bytes()[:-100])
    assert name in (message := complaint(fsdp))
    assert "truncated" in message
    (fsdp / name).unlink()
    assert name in complaint(fsdp)


def test_a_file_from_another_save(fsdp):
    shutil.copy(case_path("dcp-tp2-dp2") / "__1_0.distcp", fsdp)
    assert "__1_0.distcp" in complaint(fsdp)


@pytest.mark.parametrize(("later_steps", "is_reported"), [([5, 5, 5, 5, 5, 5], True), ([3, 5, 3, 5, 5, 3], False)])
def test_files_of_two_saves_that_fit_each_other(later_steps, is_reported, tmp_path):
    for name, steps in (("early", [3] * 6), ("late", later_steps)):
        state = {f"p{i}": {"step": torch.tensor(float(step))} for i, step in enumerate(steps)}
        dcp.save({"optimizer": {"state": state}}, storage_writer=dcp.FileSystemWriter(tmp_path / name, thread_count=2))
        assert inspect(tmp_path / name)["warnings"] == []
    shutil.copy(tmp_path / "late" / "__0_1.distcp", tmp_path / "early")
    warnings = optstate("verify", tmp_path / "early", status=int(is_reported)).stderr
    assert ("different saves" in warnings and "__0_1.distcp" in warnings) == is_reported


def test_a_flipped_bit(tmp_path):
    dcp.save({"weight": torch.full((64,), ord("w"), dtype=torch.uint8)}, checkpoint_id=tmp_path)
    data = tmp_path / "__0_0.distcp"
    data.write_bytes(data.read_bytes().replace(b"wwww", b"wwvw", 1))
    assert "CRC" in complaint(tmp_path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("relative_path", "../outside.distcp", "outside"), ("transform_descriptors", ["stream.zstd/1"], "stream.zstd")],
)
def test_places_that_are_refused(field, value, message, fsdp):
    shutil.copy(fsdp / "__0_0.distcp", fsdp.parent / "outside.distcp")

    def edit(metadata):
        for place in metadata.storage_data.values():
            if place.relative_path == "__0_0.distcp":
                setattr(place, field, value)

    edit_metadata(fsdp, edit)
    assert message in optstate("inspect", fsdp, status=2).stderr


def test_keys_are_flat_without_planner_data(fsdp):
    edit_metadata(fsdp, lambda metadata: setattr(metadata, "planner_data", None))
    assert "model.head.weight" in inspect(fsdp)["tensors"]


def test_indexed_optimizer_state_gets_its_integers_back(tmp_path):
    optimizer = {"state": {0: {"sum": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path / "dcp")
    assert list(as_torch(tmp_path / "dcp", tmp_path)["optimizer"]["state"]) == [0]


def odd_tree(fill):
    tied = torch.full((2, 3), fill)
    return {
        "model": {"a.b": tied, "tied": tied, "empty": torch.ones(0, 2), "count": torch.tensor(int(fill))},
        "list": [{}, [torch.full((2,), fill)], {"x": fill}, fill],
        "pair": (fill, torch.full((1,), fill)),
        "keys": {1: fill, None: [fill], (2, "a"): fill},
        "nothing": {},
    }


def test_any_tree_passes_through(tmp_path):
    torch.save(odd_tree(2.0), tmp_path / "source.pt")
    optstate("convert", tmp_path / "source.pt", tmp_path / "dcp", "--to", "dcp")
    optstate("diff", tmp_path / "source.pt", tmp_path / "dcp")
    loaded = odd_tree(0.0)
    del loaded["keys"]  # dcp.load cannot assign to a key that is no string
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    assert str(loaded) == str({key: value for key, value in odd_tree(2.0).items() if key != "keys"})
    back = as_torch(tmp_path / "dcp", tmp_path)
    assert str(back) == str(odd_tree(2.0))
    assert back["model"]["tied"].data_ptr() == back["model"]["a.b"].data_ptr()


@pytest.mark.parametrize(("shape", "chunks"), [((2501, 4000), 2), ((2, 1, 2101, 4000), 4)])
def test_a_large_tensor_is_written_in_chunks(tmp_path, shape, chunks):
    weight = torch.randn(shape)
    torch.save({"model": {"weight": weight}}, tmp_path / "source.pt")
    optstate("convert", tmp_path / "source.pt", tmp_path / "dcp", "--to", "dcp")
    items = dcp.FileSystemReader(tmp_path / "dcp").read_metadata().state_dict_metadata
    assert len(items["model.weight"].chunks) == chunks
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "stock.pt")
    assert_same_bits(torch.load(tmp_path / "stock.pt")["model"]["weight"], weight)


def test_two_entries_with_one_flat_key_are_refused(tmp_path):
    torch.save({"a.b": torch.ones(1), "a": {"b": 2}}, tmp_path / "source.pt")
    assert "a.b" in optstate("convert", tmp_path / "source.pt", tmp_path / "dcp", "--to", "dcp", status=2).stderr
    assert not (tmp_path / "dcp").exists()


def test_a_key_cannot_name_code_for_the_metadata(tmp_path):
    key = b"ctorch.distributed.checkpoint.metadata\nos.getpid\n)R"
    (tmp_path / "source.pkl").write_bytes(b"\x80\x04}" + key + b"K\x01s.")
    assert (
        "run code"
        in optstate(
            "convert", tmp_path / "source.pkl", tmp_path / "dcp", "--to", "dcp", "--ignore-checks", status=2
        ).stderr
    )


def test_only_a_dcp_source_may_bring_objects_that_run_code(tmp_path):
    state = {"args": argparse.Namespace(lr=0.1), "parser": argparse.FileType("r"), "w": torch.ones(1)}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    torch.save(state, tmp_path / "torch")
    refusal = optstate("convert", tmp_path / "torch", tmp_path / "out", "--to", "dcp", status=2).stderr
    assert "objects in parser." in refusal
    for source, flags in (("dcp", []), ("torch", ["--trust-objects"])):
        optstate("convert", tmp_path / source, tmp_path / f"from_{source}", "--to", "dcp", *flags)
        loaded = {"args": None}
        dcp.load(loaded, checkpoint_id=tmp_path / f"from_{source}")
        assert loaded["args"] == state["args"]

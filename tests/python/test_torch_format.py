"""torch.save files, in and out, with PyTorch as the judge."""

import argparse
import collections
import enum
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support.cli import inspect, optstate
from support.paths import case_facts, case_names, case_path
from support.tensors import assert_holds_case, assert_same_bits

DTYPES = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "bool",
    "complex32",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
]


def rewritten(source, *flags):
    """What stock PyTorch loads from our copy of the file."""
    target = Path(f"{source}.copy")
    warnings = optstate("convert", source, target, "--to", "torch", *flags).stderr
    return torch.load(target, weights_only="needs weights_only=False" not in warnings)


def saved(folder, state, **options):
    torch.save(state, folder / "state.pt", **options)
    return folder / "state.pt"


def repacked(path, compression=zipfile.ZIP_STORED, edit=lambda name, data: data):
    target = path.with_name("repacked.pt")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(target, "w", compression) as archive:
        for name in sorted(source.namelist(), reverse=True):
            if (data := edit(name, source.read(name))) is not None:
                archive.writestr(name, data)
    return target


def views():
    base = torch.randn(6, 8, 10)
    tagged = torch.arange(3)
    tagged.note = "kept apart"
    return {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "strided": base[1:5:2, 3:, ::3],
        "expanded": base[2, 3].expand(4, 10),
        "windows": base.flatten().unfold(0, 7, 3),
        "scalar": base[5, 7, 9],
        "empty": base[:, :0],
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.randn(5)),
        "tagged": tagged,
    }


def assert_same_tensors(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor, name)


@pytest.mark.parametrize("case", case_names("torch-*"))
def test_corpus(case, tmp_path):
    optstate("convert", case_path(case), tmp_path / "all.safetensors")
    assert_holds_case(tmp_path / "all.safetensors", case)
    assert inspect(case_path(case))["values"]["optimizer/param_groups/0/lr"] == case_facts(case)["values"]["lr"][0]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_views_and_values(protocol, zipped, tmp_path):
    values = {
        "numbers": [0, 255, 256, -1, 2**31, -(2**63), 2**64, -(10**40), 0.1, float("inf")],
        "text": ["", "é\U0001f600", "long" * 2000, b"", bytes(range(256)) * 20],
        7: (None, True, {1, 2}, (), {}, torch.bfloat16, torch.device("cpu"), 1 + 2j),
        "a/b": collections.OrderedDict(z=1, a=collections.defaultdict(list, k=[2])),
        "shape": torch.Size([2, 3]),
        "counts": collections.Counter([30, 30, 80]),
    }
    tensors = views()
    state = {"tensors": tensors, "values": values}
    found = rewritten(saved(tmp_path, state, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped))
    assert_same_tensors(found["tensors"], tensors)
    assert found["values"] == values


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dense_dtype(tmp_path):
    tensors = {}
    for name in DTYPES:
        dtype = getattr(torch, name)
        noise = torch.randint(0, 2 if dtype is torch.bool else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8)
        tensors[name] = noise.view(dtype)[1:]
    assert_same_tensors(rewritten(saved(tmp_path, tensors)), tensors)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("container", ["zip", "deflated", "legacy", "bare"])
def test_numpy(protocol, container, tmp_path):
    large = np.random.default_rng(0).standard_normal((90, 70, 3)).astype(np.float32)
    arrays = {"large": large, "fortran": np.asfortranarray(large), "small": np.arange(6, dtype=np.uint16)}
    arrays |= {"zero_dim": np.array(1.5), "empty": np.zeros((0, 2), np.int8), "mask": np.array([True, False])}
    scalars = [np.float64(0.1), np.float32(0.1), np.float16(3), np.int8(-3), np.uint64(2**64 - 1), np.bool_(True)]
    state = {"arrays": arrays, "scalars": scalars}
    path = saved(tmp_path, state, pickle_protocol=protocol, _use_new_zipfile_serialization=container != "legacy")
    if container == "deflated":
        path = repacked(path, zipfile.ZIP_DEFLATED)
    if container == "bare":
        path.write_bytes(pickle.dumps(state, protocol))
    found = rewritten(path)
    assert {type(array) for array in found["arrays"].values()} == {torch.Tensor if container == "bare" else np.ndarray}
    assert_same_tensors(
        *({k: torch.as_tensor(array) for k, array in each.items()} for each in (found["arrays"], arrays))
    )
    assert [(type(value), value) for value in found["scalars"]] == [(type(s), s) for s in scalars]


def test_a_zip_repacked_with_deflate(tmp_path):
    flat = torch.randn(600_000)
    tensors = views() | {"late": flat[300_000:], "early": flat[:300_000].view(500, 600).T}
    path = repacked(saved(tmp_path, tensors), zipfile.ZIP_DEFLATED)
    assert_same_tensors(rewritten(path), tensors)
    optstate("verify", path)


def test_written_zips_have_true_crcs_and_can_be_mapped(tmp_path):
    tensors = views() | {"large": torch.randn(3_000_001)}
    rewritten(saved(tmp_path, tensors))
    with zipfile.ZipFile(tmp_path / "state.pt.copy") as archive:
        assert archive.testzip() is None
    mapped = torch.load(tmp_path / "state.pt.copy", mmap=True)
    assert_same_tensors(mapped, tensors)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in mapped.values())


def test_tied_weights_stay_tied(tmp_path):
    weight = torch.randn(4, 4)
    model = {"turned": weight.T, "embed": weight, "equal": weight.clone(), "head": weight.detach()}
    found = rewritten(saved(tmp_path, {"model": model}))["model"]
    assert_same_tensors(found, model)
    assert [name for name in found if found[name].data_ptr() == found["embed"].data_ptr()] == ["embed", "head"]


@pytest.mark.parametrize(("state", "name"), [(torch.ones(2), "value"), ([3, torch.ones(2)], "1")])
def test_a_file_that_holds_no_dictionary(state, name, tmp_path):
    assert inspect(saved(tmp_path, state))["tensors"] == {name: {"dtype": "F32", "shape": [2]}}
    assert repr(rewritten(tmp_path / "state.pt")) == repr(state)


class Mode(enum.Enum):
    FAST = 1


def test_objects_pass_through(tmp_path):
    state = {"args": argparse.Namespace(lr=0.1, mode=Mode.FAST, out=Path("runs")), "module": torch.nn.Linear(2, 3)}
    path = saved(tmp_path, state)
    assert "objects in args, module" in optstate("convert", path, tmp_path / "out", "--to", "torch", status=2).stderr
    copy = rewritten(path, "--trust-objects")
    assert copy["args"] == state["args"]
    assert [name for name, p in copy["module"].named_parameters() if p.requires_grad] == ["weight", "bias"]
    assert "module/state/_parameters/weight" in inspect(path)["tensors"]
    optstate("diff", path, f"{path}.copy")


def test_a_whole_module_in_the_form_without_a_zip(tmp_path):
    path = saved(tmp_path, torch.nn.Linear(2, 3), _use_new_zipfile_serialization=False)
    assert inspect(path)["tensors"]["value/state/_parameters/weight"]["shape"] == [3, 2]


def test_a_back_reference_costs_only_itself(tmp_path):
    trainer = argparse.Namespace(epoch=3)
    trainer.callback = argparse.Namespace(trainer=trainer)
    found = inspect(saved(tmp_path, {"trainer": trainer, "weight": torch.ones(2)}))
    assert "weight" in found["tensors"]
    assert "refer back" in found["warnings"][0]
    refusal = optstate(
        "convert",
        saved(tmp_path, {"run": trainer, "weight": torch.ones(2)}),
        tmp_path / "out",
        "--to",
        "torch",
        "--trust-objects",
        status=2,
    ).stderr
    assert "run: it holds an object that refers back" in refusal


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        lambda: torch.empty(3, device="meta"),
        lambda: torch.tensor([1 + 2j]).conj(),
    ],
    ids=["sparse", "quantized", "meta", "conjugate"],
)
def test_other_tensors_are_not_taken_for_dense_ones(make, tmp_path):
    found = inspect(saved(tmp_path, {"other": make(), "dense": torch.ones(2)}))
    assert "dense" in found["tensors"]
    assert "other" not in found["tensors"]
    assert "not plain and dense" in found["warnings"][0]
    assert repr(rewritten(tmp_path / "state.pt")["other"]) == repr(make())


class Call:
    """Pickles as a call of the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_tensors_of_devices_without_storage(tmp_path):
    wide = torch.randn(3, 2)
    rebuilders = {
        "cpu": (torch._utils._rebuild_device_tensor_from_cpu_tensor, wide),
        "numpy": (torch._utils._rebuild_device_tensor_from_numpy, wide.numpy()),
    }
    path = saved(tmp_path, {name: Call(*call, torch.bfloat16, "cpu", False) for name, call in rebuilders.items()})
    assert_same_tensors(rewritten(path), torch.load(path, weights_only=False))


def test_a_pickle_that_names_os_system_runs_nothing(tmp_path):
    witness = tmp_path / "ran"
    path = saved(tmp_path, {"weight": torch.ones(2), "payload": Call(os.system, f"touch {witness}")})
    assert "system" in str(inspect(path)["values"]["payload"])
    optstate("verify", path)
    for target in ("torch", "dcp"):
        assert "objects in payload" in optstate("convert", path, tmp_path / target, "--to", target, status=2).stderr
    assert list(rewritten(path, "--exclude", "payload")) == ["weight"]
    assert not witness.exists()


def flip(path, marker):
    content = bytearray(path.read_bytes())
    content[content.index(marker) + 1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("marker", [b"wwww", b"weight"], ids=["tensor", "pickle"])
def test_verify_finds_the_flipped_bit_that_torch_ignores(marker, tmp_path):
    path = saved(tmp_path, {"weight": torch.full((64,), ord("w"), dtype=torch.uint8)})
    optstate("verify", path)
    flip(path, marker)
    torch.load(path)
    run = optstate("verify", path, status=1)
    assert "state.pt" in run.stdout + run.stderr
    assert "CRC" in run.stdout + run.stderr


def test_a_file_saved_without_crcs_is_sound(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(tmp_path, {"weight": torch.ones(9)})
    finally:
        torch.serialization.set_crc32_options(True)
    optstate("verify", path)


@pytest.mark.parametrize(
    ("entry", "replacement", "complaint"),
    [
        ("data/0", None, "lacks the entry state/data/0"),
        ("data/0", b"1234", "has 4 bytes, and its tensor needs 36"),
        ("data.pkl", None, "no data.pkl"),
        ("byteorder", b"big", "big-endian"),
    ],
)
def test_a_damaged_zip_is_explained(entry, replacement, complaint, tmp_path):
    path = saved(tmp_path, {"weight": torch.ones(9)})
    path = repacked(path, edit=lambda name, data: replacement if name == f"state/{entry}" else data)
    message = optstate("inspect", path, status=2).stderr
    assert "repacked.pt" in message
    assert complaint in message


def test_a_view_may_not_leave_its_storage(tmp_path):
    path = saved(tmp_path, {"first": torch.ones(20)[:9], "second": torch.ones(500)})
    path = repacked(path, edit=lambda name, data: data.replace(b"QK\x00K\x09", b"QK\x0cK\x09"))
    assert "reaches past its storage" in optstate("inspect", path, status=2).stderr


def test_expansion_has_limits(tmp_path):
    assert "limit of 16 GiB" in optstate("inspect", saved(tmp_path, torch.ones(1).expand(2**40)), status=2).stderr
    bomb = b"\x80\x02]" + (b"(" + b"]" * 1000 + b"e") * 20_000 + b"."
    path = saved(tmp_path, {})
    path = repacked(path, zipfile.ZIP_DEFLATED, lambda name, data: bomb if name.endswith(".pkl") else data)
    assert "limit" in optstate("inspect", path, status=2).stderr


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.int64])
@pytest.mark.parametrize("shape", [(1301, 2819), (37, 70001), (70001, 37), (3, 5)])
def test_large_transposed_views(shape, dtype, tmp_path):
    whole = torch.randint(2**15, shape, dtype=dtype)
    views = {"all": whole.t(), "narrow": whole[:, 1:4].t(), "stepped": whole[1::2, ::3].t()}
    torch.save(views, tmp_path / "views.pt")
    optstate("convert", tmp_path / "views.pt", tmp_path / "out.safetensors")
    for name, found in load_file(tmp_path / "out.safetensors").items():
        assert_same_bits(found, views.pop(name), name)
    assert not views

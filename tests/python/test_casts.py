"""The library's casts against Tensor.to(), and conversions that a dtype's range does not allow."""

import pytest
import torch
from safetensors.torch import load_file

import optstate.torch as ost
from support.cli import optstate
from support.tensors import assert_same_bits

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, *FP8]


def samples(dtype):
    """Every value of a narrow dtype. For wide ones, values on and beside every tie of the narrow ones."""
    if dtype.itemsize <= 2:
        return torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    bits = (torch.arange(65536)[:, None] << 16) + torch.tensor([0, 1, 0x1000, 0x8000, 0xFFFF])
    return bits.flatten().to(torch.int32).view(torch.float32).to(dtype) if dtype.is_floating_point else bits * -77


@pytest.mark.filterwarnings("ignore::optstate.CheckpointWarning")
@pytest.mark.parametrize("source", [*FLOATS, torch.int64, torch.int16, torch.uint8], ids=str)
def test_casts_equal_pytorchs(source, tmp_path):
    every = samples(source)
    sizes = every.double().abs()
    saved = {str(dtype): every[(sizes <= torch.finfo(dtype).max) | ~sizes.isfinite()] for dtype in FLOATS}
    ost.save(saved, tmp_path / "saved")
    loaded = {str(dtype): torch.empty(saved[str(dtype)].shape, dtype=dtype) for dtype in FLOATS}
    ost.load(loaded, tmp_path / "saved")
    for dtype in FLOATS:
        values = saved[str(dtype)]
        found, expected = loaded[str(dtype)].double(), values.to(dtype).double()
        same = (found == expected) & (found.signbit() == expected.signbit()) | (found.isnan() & expected.isnan())
        assert same.all(), f"to {dtype}: {values.double()[~same][:5]} gave {found[~same][:5]}"


@pytest.mark.filterwarnings("ignore::optstate.CheckpointWarning")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("source", "target", "fits", "too_large"),
    [
        (torch.float32, torch.float16, -65519, -65520),
        (torch.bfloat16, torch.float16, 65280, 65536),
        (torch.float64, torch.float32, 3.4e38, 3.5e38),
        (torch.complex128, torch.complex64, 3.4e38j, 3.5e38j),
        (torch.int64, torch.int32, 2**31 - 1, 2**31),
        (torch.int64, torch.int32, -(2**31), -(2**31) - 1),
        (torch.int8, torch.uint8, 127, -1),
        (torch.uint8, torch.int8, 127, 128),
        (torch.int32, torch.float16, 65519, 65520),
    ],
    ids=str,
)
def test_a_load_refuses_what_the_live_dtype_cannot_hold(source, target, fits, too_large, transposed, tmp_path):
    def load(value):
        saved, live = torch.tensor([[1, 0], [value, 2]], dtype=source), torch.zeros(2, 2, dtype=target)
        ost.save({"w": saved}, tmp_path / "saved")
        ost.load(state := {"w": live.T if transposed else live}, tmp_path / "saved")
        assert torch.equal(state["w"], saved.to(target))

    load(fits)
    with pytest.raises(ValueError, match="out of the range of"):
        load(too_large)


@pytest.mark.parametrize("target", ["native", "safetensors", "hf", "torch", "dcp", "deepspeed"])
def test_no_writer_casts_a_weight_to_infinity(target, tmp_path):
    weight = torch.ones(700, 300, dtype=torch.bfloat16)
    weight[-1, -1] = -(2**17)
    torch.save({"model": {"weight": weight}}, source := tmp_path / "run.pt")
    words = ["convert", source, tmp_path / "out", "--to", target, *["--dp", 1] * (target == "deepspeed"), "--dtype"]
    assert "-131072, which is too large for F16" in optstate(*words, "fp16", status=2).stderr
    assert list(tmp_path.iterdir()) == [source]
    optstate(*words, "fp32")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("source", "name", "target", "fits", "too_large"),
    [
        (torch.float32, "fp16", torch.float16, 65519, 65520),
        (torch.float64, "fp16", torch.float16, 65519, 1e300),
        (torch.float64, "fp32", torch.float32, 3.4e38, 3.5e38),
        (torch.float16, "F8_E4M3", torch.float8_e4m3fn, 463, 465),
        (torch.float32, "F8_E5M2", torch.float8_e5m2, 61439, 61440),
    ],
)
def test_all_that_rounds_into_the_range_converts(source, name, target, fits, too_large, transposed, tmp_path):
    def convert(value, status):
        weight = torch.tensor([[1, float("-inf"), 0], [value, 2, 3]], dtype=source)
        weight = weight.T if transposed else weight
        torch.save({"model": {"w": weight}}, tmp_path / "run.pt")
        optstate("convert", tmp_path / "run.pt", tmp_path / "out.safetensors", "--dtype", name, status=status)
        return weight

    convert(too_large, status=2)
    expected = convert(fits, status=0).to(target)
    assert_same_bits(load_file(tmp_path / "out.safetensors")["model/w"], expected)

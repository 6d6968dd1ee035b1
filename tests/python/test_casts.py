"""The library's casts against Tensor.to(), through a load into other dtypes."""

import pytest
import torch

import optstate.torch as ost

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
    values = samples(source)
    ost.save({str(dtype): values.clone() for dtype in FLOATS}, tmp_path / "saved")
    loaded = {str(dtype): torch.empty(values.shape, dtype=dtype) for dtype in FLOATS}
    ost.load(loaded, tmp_path / "saved")
    for dtype in FLOATS:
        found, expected = loaded[str(dtype)].double(), values.to(dtype).double()
        same = (found == expected) & (found.signbit() == expected.signbit()) | (found.isnan() & expected.isnan())
        assert same.all(), f"to {dtype}: {values.double()[~same][:5]} gave {found[~same][:5]}"

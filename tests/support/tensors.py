"""Bit-for-bit comparison of tensors."""

import json
import struct
from pathlib import Path

from support.paths import CORPUS


def read_safetensors(path):
    """Maps each name to (dtype, shape, bytes), without our own reader."""
    blob = Path(path).read_bytes()
    (length,) = struct.unpack_from("<Q", blob)
    entries = json.loads(blob[8 : 8 + length])
    body = memoryview(blob)[8 + length :]
    return {
        name: (entry["dtype"], entry["shape"], bytes(body[entry["data_offsets"][0] : entry["data_offsets"][1]]))
        for name, entry in entries.items()
        if name != "__metadata__"
    }


def assert_holds_case(safetensors_path, case):
    """The file has every tensor that the corpus case expects."""
    found = read_safetensors(safetensors_path)
    expected = read_safetensors(CORPUS / case / "expected.safetensors")
    assert expected
    assert [name for name in expected if found.get(name) != expected[name]] == []


def assert_same_bits(found, expected, name="tensor"):
    import torch

    def raw(tensor):
        return tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)

    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    assert found.numel() == 0 or torch.equal(raw(found), raw(expected)), f"{name} differs"

"""A torch.save file with a tensor, and offsets, beyond 4 GiB."""

import zipfile

import torch

from support.cli import optstate

ELEMS = 2**32 + 4096


def test_zip64_in_and_out(tmp_path):
    source, copy = tmp_path / "source.pt", tmp_path / "copy.pt"
    # Pages that are never written take no memory.
    large = torch.empty(ELEMS, dtype=torch.uint8)
    marks = torch.tensor([0, 2**31, 2**32, ELEMS - 1])
    large[marks] = torch.tensor([1, 2, 3, 4], dtype=torch.uint8)
    try:
        torch.save({"large": large, "after": torch.arange(5)}, source)
        optstate("verify", source)
        optstate("convert", source, copy, "--to", "torch")
        found = torch.load(copy, mmap=True, weights_only=True)
        assert found["large"].shape == (ELEMS,)
        assert found["large"][marks].tolist() == [1, 2, 3, 4]
        assert found["after"].tolist() == [0, 1, 2, 3, 4]
        with zipfile.ZipFile(source) as original, zipfile.ZipFile(copy) as archive:
            assert archive.getinfo("archive/data/0").CRC == original.getinfo("source/data/0").CRC
            assert archive.testzip() is None
    finally:
        source.unlink(missing_ok=True)
        copy.unlink(missing_ok=True)

"""A reader written from docs/native-format.md alone, and the checkpoints that each released version wrote."""

import io
import math
import struct

import numpy as np
import pytest
import safetensors
import xxhash
import zstandard

from support.cli import optstate
from support.paths import ROOT, case_path
from support.tensors import read_safetensors

RELEASED = sorted((ROOT / "tests/released").glob("native-*"))
ELEMENT_BYTES = [None, 4, 2, 2, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1, 1, 1, 1, 1, 1, 1, 4, 8, 16]
hash_of = xxhash.xxh3_64_intdigest


class Stream(io.BytesIO):
    def varint(self):
        byte = self.read(1)[0]
        return byte if byte < 128 else byte - 128 + (self.varint() << 7)

    def varints(self, count):
        return [self.varint() for _ in range(count)]

    def u64(self):
        return int.from_bytes(self.read(8), "little")

    def value(self, name, tensors):
        tag = self.read(1)[0]
        if tag in (1, 2):
            zigzag = self.varint()
            return -(zigzag + 1) // 2 if zigzag % 2 else zigzag // 2
        if tag == 3:
            return struct.unpack("<d", self.read(8))[0]
        if tag in (4, 5, 6):
            data = self.read(self.varint())
            return data.decode() if tag == 4 else data
        if tag in (7, 8, 9):
            return tuple(self.value(f"{name}/{i}", tensors) for i in range(self.varint()))
        if tag in (10, 11, 13):
            keys = (self.value("", None) for _ in range(self.varint()))
            return {key: self.value(f"{name}/{key}", tensors) for key in keys}
        if tag == 12:
            tensors.append((name[1:], self.varint(), self.varints(self.varint())))
            self.value("", None)
        return None


def read_sections(folder):
    blob = (folder / "optstate.manifest").read_bytes()
    magic, version, count = struct.unpack_from("<8sII", blob)
    assert (magic, version) in [(b"OPTSTATE", 1), (b"OPTSTATE", 2)]
    assert struct.unpack_from("<Q", blob, 32 + 32 * count)[0] == hash_of(blob[: 32 + 32 * count])
    sections = {}
    for tag, _, offset, size, digest in struct.iter_unpack("<4sIQQQ", blob[32 : 32 + 32 * count]):
        assert hash_of(blob[offset : offset + size]) == digest
        sections[tag.decode()] = Stream(blob[offset : offset + size])
    return version, sections


def read_shard(folder, listing, version):
    path = folder / listing.read(listing.varint()).decode()
    blob = path.read_bytes()
    _, size, header_size, block_size = listing.varints(4)
    assert (len(blob), header_size % 4096, hash_of(blob[:header_size])) == (size, 0, listing.u64())
    seed, decoded_size = listing.u64(), listing.varint() if version == 2 else 0
    if not decoded_size:
        with safetensors.safe_open(path, "numpy") as shard:
            assert "checksums" in shard.offset_keys()
    return blob, block_size, seed, decoded_size


def decode(block, size):
    method, body = block[0], block[1:]
    if method < 3:
        return [bytes(size), body][method] if method < 2 else zstandard.decompress(body, size)
    count = size // (2 if method < 5 else 4)
    top = np.frombuffer(zstandard.decompress(body[size - count :], count), np.uint8)
    high = top.astype("<u2") << 8 | np.frombuffer(body, np.uint8, count)
    high = high >> 1 | high << 15 if method in (4, 6) else high
    return (high if method < 5 else high.astype("<u4") << 16 | np.frombuffer(body, "<u2", count, count)).tobytes()


def rounded(data, dtype):
    """Finite fp32 numbers as bfloat16 (2) or float16, to the nearest even."""
    bits = data.view("<u4")
    halves = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype("<u2") if dtype == 2 else data.view("<f4").astype("<f2")
    return halves.view(np.uint8)


def read_piece(shard, size, start, checksums_start):
    (blob, block_size, seed, decoded_size), blocks = shard, []
    for i, at in enumerate(range(start, start + size, block_size)):
        length = min(block_size, start + size - at)
        if decoded_size:
            digest, offset, stored, low_half = struct.unpack_from("<QQII", blob, checksums_start + 24 * i)
            assert hash_of(blob[offset : offset + stored], (seed + offset) % 2**64) % 2**32 == low_half
            blocks.append(decode(blob[offset : offset + stored], length))
        else:
            (digest,) = struct.unpack_from("<Q", blob, checksums_start + 8 * i)
            blocks.append(blob[at : at + length])
        assert hash_of(blocks[-1], (seed + at) % 2**64) == digest
    return np.frombuffer(b"".join(blocks), np.uint8)


def read_checkpoint(folder):
    """The tree of values, and each tensor's bytes by name."""
    (version, sections), tensors, found = read_sections(folder), [], {}
    shards = [read_shard(folder, sections["FILE"], version) for _ in range(sections["FILE"].varint())]
    tree = sections["TREE"].value("", tensors)
    index = sections["INDX"]
    for name, dtype, shape in tensors:
        whole = np.zeros([*shape, ELEMENT_BYTES[dtype]], np.uint8)
        _, pages = index.varints(2)
        for _ in range(pages):
            index.varints(2 * len(shape))
            page = Stream(sections["PIEC"].read(index.varint()))
            assert hash_of(page.getvalue()) == index.u64()
            while page.tell() < len(page.getvalue()):
                offset, extent, (shard, *starts) = page.varints(len(shape)), page.varints(len(shape)), page.varints(3)
                is_rounded = version == 2 and page.varint()
                data = read_piece(
                    shards[shard], math.prod(extent) * (4 if is_rounded else ELEMENT_BYTES[dtype]), *starts
                )
                data = rounded(data, dtype) if is_rounded else data
                box = tuple(slice(start, start + length) for start, length in zip(offset, extent, strict=True))
                whole[box] = data.reshape([*extent, -1])
        found[name] = whole.tobytes()
    return tree, found


def assert_holds(tensors, answers):
    expected = read_safetensors(answers)
    assert expected
    assert [name for name, (_, _, data) in expected.items() if tensors[name] != data] == []


@pytest.mark.parametrize("case", ["deepspeed-zero2-bf16-dp3", "deepspeed-zero2-fp16-offload-dp2"])
@pytest.mark.parametrize(("options", "version"), [([], 1), (["--compress"], 2)])
def test_the_specification_describes_what_is_written(tmp_path, case, options, version):
    source = case_path(case)
    optstate("convert", source, tmp_path / "native", *options)
    assert read_sections(tmp_path / "native")[0] == version
    tree, tensors = read_checkpoint(tmp_path / "native")
    assert_holds(tensors, source.parent / "expected.safetensors")
    if "bf16" in case:
        assert (tree["trainer"]["loss_history"], tree["trainer"]["note"]) == ((4.75, 4.5), "warm-up")


@pytest.mark.parametrize("release", RELEASED, ids=lambda path: path.name)
def test_a_released_checkpoint_still_opens(release, tmp_path):
    optstate("verify", release / "checkpoint")
    optstate("convert", release / "checkpoint", tmp_path / "whole.safetensors")
    found = {name: data for name, (_, _, data) in read_safetensors(tmp_path / "whole.safetensors").items()}
    assert_holds(found, release / "expected.safetensors")
    assert_holds(read_checkpoint(release / "checkpoint")[1], release / "expected.safetensors")

"""A reader written from docs/native-format.md alone, and the checkpoints that each released version wrote."""

import io
import math
import struct

import numpy as np
import pytest
import safetensors
import xxhash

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
    assert (magic, version) == (b"OPTSTATE", 1)
    assert struct.unpack_from("<Q", blob, 32 + 32 * count)[0] == hash_of(blob[: 32 + 32 * count])
    sections = {}
    for tag, _, offset, size, digest in struct.iter_unpack("<4sIQQQ", blob[32 : 32 + 32 * count]):
        assert hash_of(blob[offset : offset + size]) == digest
        sections[tag.decode()] = Stream(blob[offset : offset + size])
    return sections


def read_shard(folder, listing):
    path = folder / listing.read(listing.varint()).decode()
    blob = path.read_bytes()
    _, size, header_size, block_size = listing.varints(4)
    assert (len(blob), header_size % 4096, hash_of(blob[:header_size])) == (size, 0, listing.u64())
    with safetensors.safe_open(path, "numpy") as shard:
        assert "checksums" in shard.offset_keys()
    return blob, block_size, listing.u64()


def read_piece(shard, size, start, checksums_start):
    blob, block_size, seed = shard
    for i, at in enumerate(range(start, start + size, block_size)):
        digest = hash_of(blob[at : min(at + block_size, start + size)], (seed + at) % 2**64)
        assert struct.unpack_from("<Q", blob, checksums_start + 8 * i)[0] == digest
    return np.frombuffer(blob, np.uint8, size, start)


def read_checkpoint(folder):
    """The tree of values, and each tensor's bytes by name."""
    sections, tensors, found = read_sections(folder), [], {}
    shards = [read_shard(folder, sections["FILE"]) for _ in range(sections["FILE"].varint())]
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
                data = read_piece(shards[shard], math.prod(extent) * ELEMENT_BYTES[dtype], *starts)
                box = tuple(slice(start, start + length) for start, length in zip(offset, extent, strict=True))
                whole[box] = data.reshape([*extent, -1])
        found[name] = whole.tobytes()
    return tree, found


def assert_holds(tensors, answers):
    expected = read_safetensors(answers)
    assert expected
    assert [name for name, (_, _, data) in expected.items() if tensors[name] != data] == []


def test_the_specification_describes_what_is_written(tmp_path):
    source = case_path("deepspeed-zero2-bf16-dp3")
    optstate("convert", source, tmp_path / "native")
    tree, tensors = read_checkpoint(tmp_path / "native")
    assert_holds(tensors, source.parent / "expected.safetensors")
    assert (tree["trainer"]["loss_history"], tree["trainer"]["note"]) == ((4.75, 4.5), "warm-up")


@pytest.mark.parametrize("release", RELEASED, ids=lambda path: path.name)
def test_a_released_checkpoint_still_opens(release, tmp_path):
    optstate("verify", release / "checkpoint")
    optstate("convert", release / "checkpoint", tmp_path / "whole.safetensors")
    found = {name: data for name, (_, _, data) in read_safetensors(tmp_path / "whole.safetensors").items()}
    assert_holds(found, release / "expected.safetensors")
    assert_holds(read_checkpoint(release / "checkpoint")[1], release / "expected.safetensors")

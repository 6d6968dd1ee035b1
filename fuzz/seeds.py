"""Usage: seeds.py TARGET FOLDER, or seeds.py --list

Fills FOLDER with a fuzz target's first inputs, made from the checkpoints under tests/.
"""

from __future__ import annotations

import argparse
import collections
import hashlib
import io
import json
import pickle
import re
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
MAX_BYTES = 48 * 1024

CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.9, 0.95], "eps": "auto", "weight_decay": 0}},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "state"}},
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
}
HJSON = b"""# a comment
optimizer: { type: Adam
  params: { lr: 5e-4, betas: [0.9, 0.99,], note: '''two
  lines''' } }
/* another */ "zero_optimization": { 'stage': 2, name: "\\u00e9\\n" } // the end
"""
YAML = b"""defaults: &adam {lr: 1.0e-3, betas: [0.9, 0.95], eps: 1e-8}
optimizer:
  type: !!str Adam
  params:
    <<: *adam
    weight_decay: 0x10
zero_optimization: {stage: 2, offload_optimizer: {device: cpu}}
notes: [yes, ~, .inf, 1_000, "a\\tb", 1:30]
text: |
  two
  lines
"""
PLAN = {
    "split": {"*.weight": 0, "*norm*": None},
    "fuse": {"*0.weight": [2, 1, 1]},
    "transpose": ["*.weight"],
    "role": {"*.bias": "buffer"},
    "tie": {"head.weight": "embed.weight"},
    "rename": {"*.bias": "b.*"},
}


def files(*cases: str) -> Iterator[Path]:
    """The files of the checkpoints whose folders match these globs."""
    for pattern in cases:
        for case in sorted(TESTS.glob(f"{pattern}/case.json")):
            found = sorted(path for path in case.parent.rglob("*") if path.is_file())
            yield from (path for path in found if path.name not in ("case.json", "expected.safetensors"))


def is_torch_zip(path: Path) -> bool:
    return path.read_bytes().startswith(b"PK\3\4") and path.suffix != ".distcp"


def content(path: Path) -> bytes:
    """Of a torch.save zip, the pickle."""
    if not is_torch_zip(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))


def checkpoints(*cases: str) -> Iterator[bytes]:
    return (f"{path.relative_to(TESTS)}\n".encode() + content(path) for path in files(*cases))


def without_crcs(archive: bytes) -> bytes:
    """As set_crc32_options(False) leaves a zip, so that its pickle can be changed."""
    return re.sub(rb"(PK\x01\x02.{12}).{4}", rb"\1\0\0\0\0", archive, flags=re.DOTALL)


def deflated(path: Path) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return packed.getvalue()


def torch_files() -> Iterator[bytes]:
    for path in files("corpus/*"):
        if is_torch_zip(path) and path.stat().st_size < 8192:
            yield without_crcs(path.read_bytes())
            yield deflated(path)
        elif path.read_bytes().startswith(b"\x80\x02\x8a\x0a"):
            yield path.read_bytes()


def numpy_pickles() -> Iterator[bytes]:
    """Spelled out, so that making seeds needs no NumPy."""
    dtype = b"cnumpy\ndtype\nU\x02f4\x89\x88\x87R(K\x03U\x01<NNNtb"
    core = b"\x80\x04cnumpy.core.multiarray\n"
    for rows in (1, 600):
        shape = b"M" + struct.pack("<H", rows) + b"K\x02\x86"
        raw = b"\0\0\x80?" * 2 * rows
        for data in (pickle.dumps(raw, 2)[2:-1], pickle.dumps(raw, 3)[2:-1]):
            yield core + b"_reconstruct\n)R(K\x01" + shape + dtype + b"\x88" + data + b"tb."
            yield b"\x80\x05cnumpy._core.numeric\n_frombuffer\n(" + data + dtype + shape + b"U\x01CtR."
    yield core + b"scalar\n" + dtype + b"C\x04\0\0\x80?\x86R."


def pickles() -> Iterator[bytes]:
    owner = argparse.Namespace(size=2**70, path=Path("a"))
    owner.part = argparse.Namespace(owner=owner)
    plain = [None, True, -1, 0.5, "\u00e9", b"\xff", bytearray(2), {1, 2}, frozenset("a"), (1, 2, 3, 4), range(3)]
    maps = [collections.OrderedDict(a=plain), collections.defaultdict(list, b=[]), collections.Counter("ab")]
    for protocol in range(2, 6):
        yield from (pickle.dumps(value, protocol) for value in (owner, plain, maps, collections.deque([1])))
    yield from numpy_pickles()
    yield from (path.read_bytes() for path in files("corpus/*") if path.name.endswith(".metadata"))


def safetensors() -> Iterator[bytes]:
    yield from (path.read_bytes() for path in sorted(TESTS.glob("*/**/*.safetensors")))


def dcp_shards() -> Iterator[bytes]:
    chunks = {"w": ([2], [1]), "grid": ([1, 2], [0, 0]), "empty": ([0], [3])}
    header: dict[str, object] = {
        key: {"dtype": "F32", "shape": shape, "data_offsets": [8 * number, min(8 * number + 8, 16)]}
        for number, (key, (shape, _)) in enumerate(chunks.items())
    }
    places = {key: {"saved_offsets": offsets} for key, (_, offsets) in chunks.items()}
    text = json.dumps(header | {"__metadata__": {"DCP_SHARDING_INFO": json.dumps(places)}}).encode()
    yield struct.pack("<Q", len(text)) + text + bytes(16)


SEEDS: dict[str, Callable[[], Iterator[bytes] | list[bytes]]] = {
    "pickle": pickles,
    "torch_file": torch_files,
    "safetensors": safetensors,
    "json": lambda: [path.read_bytes() for path in sorted(TESTS.glob("corpus/**/*.json"))],
    "hjson": lambda: [HJSON, HJSON.decode().encode("utf-16"), json.dumps(CONFIG).encode()],
    "yaml": lambda: [YAML, json.dumps(CONFIG).encode()],
    "plan": lambda: [json.dumps(plan).encode() for plan in (PLAN, *({key: PLAN[key]} for key in PLAN))],
    "native": lambda: [b""],  # given nothing, the target writes its own
    "compressed": lambda: [b""],
    "block": lambda: [b""],
    "dcp": lambda: checkpoints("corpus/dcp-*"),
    "dcp_shards": dcp_shards,
    "deepspeed": lambda: checkpoints("corpus/deepspeed-*"),
    "other_formats": lambda: checkpoints(
        *(f"corpus/{name}-*" for name in ("torch", "hf", "trainer", "accelerate", "neuron", "paddle", "paddleformers")),
    ),
    "megatron": lambda: checkpoints("corpus/megatron-*"),
    "verl_torchtitan": lambda: checkpoints("corpus/verl-*", "corpus/torchtitan-*"),
}


def main(target: str, folder: Path) -> None:
    seeds = [seed for seed in SEEDS[target]() if len(seed) <= MAX_BYTES]
    if not seeds:
        sys.exit(f"tests/ has nothing to seed {target} with")
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    if sys.argv[1:] == ["--list"]:
        print(*SEEDS)
    elif len(sys.argv) == 3 and sys.argv[1] in SEEDS:
        main(sys.argv[1], Path(sys.argv[2]))
    else:
        sys.exit(f"{__doc__}\nTargets: {' '.join(SEEDS)}")

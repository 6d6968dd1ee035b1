"""Python values that a checkpoint may hold beside its tensors, and a comparison that minds their types."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import pathlib
import struct

import numpy as np
import torch

from support.tensors import assert_same_bits

Point = collections.namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARM = "warm"


class Level(enum.IntEnum):
    HIGH = 3


@dataclasses.dataclass
class Progress:
    seen: object


class History(dict):
    pass


def plain_data():
    """Of classes that any loader may be given."""
    return {
        "order": np.arange(12, dtype=np.int32).reshape(3, 4).T,
        "arrays": [np.array(2.5), np.zeros((0, 2), np.uint8), np.linspace(0, 1, 3000), np.array([1j], np.complex64)],
        "scalars": [np.float16(0.1), np.float32(0.1), np.float64(0.1), np.int8(-3), np.uint64(2**64 - 1), np.True_],
        "rng": np.random.RandomState(0).get_state(),
        "seen": collections.Counter("aab"),
        "losses": collections.defaultdict(list, train=[1.0]),
        "no_factory": collections.defaultdict(None, {np.int64(3): torch.ones(1)}),
        "ordered": collections.OrderedDict(z=1, a=collections.Counter()),
        "window": collections.deque([1, 2.0], maxlen=5),
        "sets": [{1, "a"}, frozenset({2}), {frozenset({3}), (4, 5)}],
        "by_set": ({frozenset("ab"): 1, b"k": 5},),
        "raw": [b"\x00\xff", bytearray(b"\x80a"), "\ud800\0é"],
        "numbers": [float("nan"), -0.0, float("-inf"), -(2**63), 10**30, True, 1 + 2j],
        "args": argparse.Namespace(lr=0.1, out=pathlib.PurePosixPath("runs"), sizes=np.arange(2)),
        "library": [datetime.date(2020, 1, 2), decimal.Decimal("0.1"), range(3), slice(1, None)],
        "of_torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), torch.nn.Parameter(torch.ones(2))],
        "empty": [{}, [], (), set(), "", {"inner": {}}],
    }


def own_classes():
    """Of classes whose code a loader has to run."""
    return {
        "point": Point(1, torch.ones(2)),
        "enums": [Phase.WARM, Level.HIGH],
        "progress": Progress(collections.Counter(a=1)),
        "history": History(a=[1]),
        "windows": collections.defaultdict(functools.partial(collections.deque, maxlen=2), a=collections.deque()),
        "words": [np.array(["a", "bc"]), np.str_("x"), np.complex64(1j)],
    }


def every_type():
    return plain_data() | own_classes()


def assert_same(found, expected, name=""):
    """The same types and the same bits, all the way down. A dictionary's order counts only if its class says so."""
    assert type(found) is type(expected), f"{name}: {type(found)} for {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert_same_bits(found, expected, name)
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), name
    elif isinstance(expected, dict):
        keys = {key: key for key in found}
        assert keys.keys() == expected.keys(), f"{name}: the keys {keys.keys() ^ expected.keys()}"
        assert not isinstance(expected, collections.OrderedDict) or list(found) == list(expected), name
        assert repr(getattr(found, "default_factory", None)) == repr(getattr(expected, "default_factory", None)), name
        for key, item in expected.items():
            assert_same(keys[key], key, name)
            assert_same(found[key], item, f"{name}/{key!r}")
    elif isinstance(expected, (list, tuple, collections.deque)):
        assert (len(found), getattr(found, "maxlen", 0)) == (len(expected), getattr(expected, "maxlen", 0)), name
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{name}/{index}")
    elif isinstance(expected, (argparse.Namespace, Progress)):
        assert_same(vars(found), vars(expected), name)
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected), name
    else:
        assert found == expected, name

"""A run's weights gathered into layers, step by step, and the layer that jumped first."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from optstate._errors import escaped

Table = NDArray[np.float64]  # a row for each layer and a column for each step: NaN if unknown, infinite if not finite
JUMP = 4.0  # times a layer's usual value
RECENT_STEPS = 5  # whose median is the usual value


class Step(NamedTuple):
    number: int
    metrics: dict[str, float]
    weights: dict[str, dict[str, Any]]


class Jump(NamedTuple):
    column: int
    factor: float
    row: int
    measure: str


def _layer_of(name: str) -> str:
    """Up to its first number, as in `layers.3`; or else its module."""
    numbered = re.match(r"(.*?\d)\.", name)
    return numbered[1] if numbered else name.rpartition(".")[0] or name


def _in_natural_order(names: Iterable[str]) -> list[str]:
    """Numbered layers by their numbers, since safetensors sorts 10 before 2. Otherwise as the model has them."""
    stems: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        stems.setdefault(name.rstrip("0123456789"), []).append(name)
    return [name for alike in stems.values() for name in sorted(alike, key=lambda name: (len(name), name))]


def _measures(weights: Sequence[dict[str, Any]]) -> tuple[float, float, float]:
    moved = [weight["update"] for weight in weights if weight["update"] is not None]
    trained = [weight for weight in weights if weight["second_moment"] is not None]
    elements = sum(weight["elements"] for weight in trained)
    return (
        math.hypot(*(weight["norm"] for weight in weights)),
        math.hypot(*moved) if moved else math.nan,
        sum(weight["second_moment"] * weight["elements"] for weight in trained) / elements if elements else math.nan,
    )


def _over_usual(table: Table, spans: Sequence[int]) -> Table:
    """A value that was gathered over more steps than the earlier ones may be so many times larger."""
    factors = np.where(np.isinf(table), np.inf, np.nan)
    for row, values in enumerate(table.tolist()):
        recent: list[tuple[float, int]] = []
        for column, (value, span) in enumerate(zip(values, spans, strict=True)):
            if 0 < value < math.inf:
                usual = [earlier * max(span / earlier_span, 1) for earlier, earlier_span in recent]
                factors[row, column] = value / statistics.median(usual) if usual else 1
                recent = [*recent, (value, span)][-RECENT_STEPS:]
    return factors


class History:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = [step.number for step in steps]
        names = dict.fromkeys(name for step in steps for name in step.metrics)
        self.metrics = {escaped(name): [step.metrics.get(name, math.nan) for step in steps] for name in names}
        names = dict.fromkeys(name for step in steps for name in step.weights)
        layer_of = {name: _layer_of(name) for name in names}
        if len(set(layer_of.values())) == 1:  # as after --include
            layer_of = {name: name for name in names}
        rows = {layer: row for row, layer in enumerate(_in_natural_order(layer_of.values()))}
        self.layers = list(map(escaped, rows))
        tables = np.full((3, len(rows), len(steps)), np.nan)
        for column, step in enumerate(steps):
            members: dict[int, list[dict[str, Any]]] = {}
            for name, weight in step.weights.items():
                members.setdefault(rows[layer_of[name]], []).append(weight)
            for row, weights in members.items():
                tables[:, row, column] = _measures(weights)
        named = zip(("weight norm", "update size", "second moment"), tables, strict=True)
        self.tables = {measure: table for measure, table in named if not np.isnan(table).all()}
        gaps = np.maximum(np.diff(self.steps, prepend=self.steps[0]), 1).tolist()
        self.factors = {
            measure: _over_usual(table, gaps if measure == "update size" else [1] * len(steps))
            for measure, table in self.tables.items()
        }
        jumps = [
            Jump(int(column), float(factors[row, column]), int(row), measure)
            for measure, factors in self.factors.items()
            for row, column in zip(*np.nonzero(factors >= JUMP), strict=True)
        ]
        first = min(jumps, key=lambda jump: (jump.column, -jump.factor), default=None)
        equals = {jump.row for jump in jumps if first and jump[:2] == first[:2]}
        self.first_jump = first if len(equals) == 1 else None
        self.summary = f"no layer jumped to {JUMP:g} times its usual values"
        if first:
            size = "not finite" if math.isinf(first.factor) else f"{first.factor:.3g} times the usual"
            who = (
                f"{self.layers[first.row]} jumped first" if self.first_jump else f"{len(equals)} layers jumped together"
            )
            self.summary = f"{who}, at step {self.steps[first.column]}: the {first.measure} is {size}"

"""The picture: the metrics, then for each measure its lines and a map of layers and steps."""

import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from optstate._plot.layers import History

MOST_METRICS, METRICS_IN_ROW = 12, 4
MOST_LAYER_LABELS, MOST_STEP_LABELS, LONGEST_LABEL = 16, 9, 36
RANGE = 100  # of the colours, above and below the usual value
MARKED = "#d62728"


def _literal(text: str) -> str:
    """Between two dollar signs matplotlib reads a formula."""
    return text.replace("\\$", "\\ $").replace("$", "\\$")


def _short(name: str) -> str:
    return _literal(name if len(name) <= LONGEST_LABEL else "..." + name[-LONGEST_LABEL:])


def _draw_line(axes: Any, steps: list[int], values: Any, **style: Any) -> None:
    axes.plot(steps, np.where(np.isfinite(values), values, np.nan), marker=".", **style)


def _finish_lines(axes: Any, history: History, title: str) -> None:
    axes.set_title(title, loc="left")
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=MOST_STEP_LABELS))
    margin = max(history.steps[-1] - history.steps[0], 1) / 40
    axes.set_xlim(history.steps[0] - margin, history.steps[-1] + margin)
    axes.spines[["top", "right"]].set_visible(False)
    if history.first_jump:
        axes.axvline(history.steps[history.first_jump.column], color=MARKED, linestyle=":", linewidth=1)


def _draw_metrics(figure: Any, history: History, names: list[str]) -> None:
    columns = min(len(names), METRICS_IN_ROW)
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(-(-len(names) // columns), columns, number)
        values = np.array(history.metrics[name], float)
        _draw_line(axes, history.steps, values)
        finite = values[np.isfinite(values)]
        if len(finite) and 0 < RANGE * finite.min() < finite.max():
            axes.set_yscale("log")
        _finish_lines(axes, history, _short(name))


def _draw_layers(axes: Any, history: History, measure: str) -> None:
    table = history.tables[measure]
    for values in table:
        _draw_line(axes, history.steps, values, color="0.65", linewidth=0.8, markersize=2)
    if jump := history.first_jump:
        _draw_line(axes, history.steps, table[jump.row], color=MARKED, linewidth=2)
        axes.legend(axes.lines[-1:], [" " + _short(history.layers[jump.row])], frameon=False)
    if (np.isfinite(table) & (table > 0)).any():
        axes.set_yscale("log", nonpositive="mask")
    _finish_lines(axes, history, f"{measure} of each layer")


def _draw_map(axes: Any, history: History, measure: str) -> None:
    factors, jump = history.factors[measure], history.first_jump
    shown = np.where(np.isinf(factors), 2 * RANGE, np.clip(factors, 1 / RANGE, RANGE))
    colours = matplotlib.colormaps["RdBu_r"].with_extremes(over="black", bad="0.85")
    image = axes.imshow(
        shown, aspect="auto", interpolation="nearest", cmap=colours, norm=LogNorm(1 / RANGE, RANGE * 1.01)
    )
    axes.figure.colorbar(image, ax=axes, extend="max", format="%g", pad=0.01)
    stride = -(-len(history.layers) // MOST_LAYER_LABELS)
    rows = range(jump.row % stride if jump else 0, len(history.layers), stride)
    axes.set_yticks(rows, [_short(history.layers[row]) for row in rows], fontsize=8)
    columns = range(0, len(history.steps), -(-len(history.steps) // MOST_STEP_LABELS))
    axes.set_xticks(columns, [history.steps[column] for column in columns])
    axes.set_xlabel("step")
    axes.set_title(f"{measure} over the layer's usual (black: not finite)", loc="left")
    if jump:
        axes.get_yticklabels()[rows.index(jump.row)].set(color=MARKED, weight="bold")


def draw(history: History, run: str, format: str) -> bytes:
    names = list(history.metrics)[:MOST_METRICS]
    heights = [2.0 * -(-len(names) // METRICS_IN_ROW)] * bool(names) + [2.7] * len(history.tables)
    left_out = len(history.metrics) - len(names)
    out = io.BytesIO()
    with matplotlib.rc_context({"text.usetex": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of letters that the font lacks
        figure = Figure(figsize=(13, sum(heights) + 0.6), layout="constrained")
        title = f"{_short(run)}: {_literal(history.summary)}" + f" ({left_out} more metrics are not shown)" * bool(
            left_out
        )
        figure.suptitle(title, weight="bold")
        parts = list(figure.subfigures(max(len(heights), 1), 1, height_ratios=heights or None, squeeze=False).flat)
        if names:
            _draw_metrics(parts.pop(0), history, names)
        for part, measure in zip(parts, history.tables, strict=False):
            lines, factors = part.subplots(1, 2)
            _draw_layers(lines, history, measure)
            _draw_map(factors, history, measure)
        figure.savefig(out, format=format, dpi=100)
    return out.getvalue()

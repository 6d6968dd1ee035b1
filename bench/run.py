"""Usage: run.py [--publish] [TOPIC...]

Runs the benchmarks, each in a process of its own, prints every result beside its peer and its target, and draws the
chart. With --publish the tables and the chart replace those in docs/; otherwise they go to build/bench.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

from measure import BUILD, ROOT, Result, figures, headlines, table

TOPICS = sorted(path.stem.removeprefix("bench_") for path in (ROOT / "bench").glob("bench_*.py"))
RESULTS = BUILD / "bench"
PAGE = ROOT / "docs/benchmarks.md"


def measure_here(topic: str) -> None:
    sys.argv[1:] = []
    results = importlib.import_module(f"bench_{topic}").run()
    (RESULTS / f"{topic}.json").write_text(json.dumps([dataclasses.asdict(result) for result in results]))


def results_of(topic: str) -> list[Result]:
    return [Result(**fields) for fields in json.loads((RESULTS / f"{topic}.json").read_text())]


def draw(page: str, path: Path) -> None:
    """From the tables, so that publishing one topic keeps the bars of the others."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = dict(sorted(headlines(page).items(), key=lambda item: item[1]))
    figure = Figure(figsize=(9, 1 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(shown), list(shown.values()), color="#2a6fb0")
    axes.bar_label(bars, [f"{ratio:.1f} x" for ratio in shown.values()], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("the peer's time / optstate's time (right of the line, optstate is faster)")
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "optstate"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def publish(topic: str) -> None:
    place = rf"(<!-- {topic} -->\n)(?:\|.*\n)*"
    PAGE.write_text(re.sub(place, lambda found: f"{found[1]}{figures(results_of(topic))}\n", PAGE.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("topics", nargs="*", help=", ".join(TOPICS))
    parser.add_argument("--publish", action="store_true")
    parser.add_argument("--here", choices=TOPICS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        measure_here(arguments.here)
        return
    if unknown := set(arguments.topics) - set(TOPICS):
        parser.error(f"no benchmark is named {', '.join(unknown)}; there are {', '.join(TOPICS)}")
    for topic in arguments.topics or TOPICS:
        print(f"\n## {topic}\n", flush=True)
        subprocess.run([sys.executable, __file__, "--here", topic], check=True)
        print(table(results_of(topic)), flush=True)
        if arguments.publish:
            publish(topic)
    chart = (ROOT / "docs" if arguments.publish else RESULTS) / "benchmarks.svg"
    measured = "\n".join(figures(results_of(topic)) for topic in arguments.topics or TOPICS)
    draw(PAGE.read_text() if arguments.publish else measured, chart)
    print(f"\nThe chart is {chart.relative_to(ROOT)}")


if __name__ == "__main__":
    main()

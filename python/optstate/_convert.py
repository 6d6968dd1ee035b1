"""optstate.convert and optstate.average. Their keywords become the command's options, so one parser reads both."""

import json
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from optstate import _native
from optstate._checkpoint import Path
from optstate._errors import ArgumentError, CheckpointWarning, escaped_lines

Progress = Callable[[int, int], object]
_SWITCHES = frozenset(("compress", "force", "dry_run", "ignore_crcs", "ignore_checks", "trust_objects"))
_REPEATED = frozenset(("include", "exclude", "set"))
_SINGLE = frozenset(
    [
        "to",
        "dp",
        "tp",
        "pp",
        "stage",
        "config",
        "like",
        "assets",
        "merge_lora",
        "dtype",
        "weights",
        "max_shard_size",
        "job",
        "part",
        "model",
        "optimizer",
        "names",
        "plan",
        "model_layout",
        "hf_config",
        "memory",
    ]
)


def _texts(name: str, value: Any) -> Iterable[Any]:
    if name == "set" and isinstance(value, Mapping):
        return [f"{glob}={json.dumps(item)}" for glob, item in value.items()]
    if name in _REPEATED and not isinstance(value, str):
        return list(value)
    if name == "part" and isinstance(value, tuple):
        return ["/".join(map(str, value))]
    return [str(value).removeprefix("torch.") if name == "dtype" else value]


def _options(command: str, keywords: Mapping[str, Any]) -> Iterator[str]:
    for name, value in keywords.items():
        flag = "--" + name.replace("_", "-")
        if name not in _SWITCHES | _REPEATED | _SINGLE:
            raise TypeError(f"{command}() got an unexpected keyword argument {name!r}")
        if name in _SWITCHES:
            yield from [flag] if value else []
        elif value is not None:
            texts = _texts(name, value)
            yield from (f"{flag}={os.fspath(text) if isinstance(text, os.PathLike) else text}" for text in texts)


def _run(words: Sequence[Path], progress: Progress | None) -> dict[str, int]:
    """On a thread of its own, so that Ctrl-C reaches this one, which then lets the work clean up."""
    if progress is not None and not callable(progress):
        raise ArgumentError(f"progress is {progress!r}; pass a function of the bytes done and the bytes in all")
    encoded, has_ended = tuple(map(os.fsencode, words)), threading.Event()
    failures: list[BaseException] = []
    results: list[tuple[dict[str, int], list[str]]] = []

    def report(done: int, total: int) -> bool:
        try:
            if progress and not failures:
                progress(done, total)
        except BaseException as error:
            failures.append(error)
        return not failures

    def work() -> None:
        try:
            results.append(_native.run_conversion(encoded, report))
        except BaseException as error:
            failures.append(error)
        has_ended.set()

    threading.Thread(target=work, name="optstate-convert").start()
    try:
        has_ended.wait()
    except BaseException as error:
        failures.insert(0, error)
        has_ended.wait()
    if failures:
        raise failures[0]
    files, texts = results[0]
    for text in texts:
        warnings.warn(escaped_lines(text), CheckpointWarning, stacklevel=3)
    return files


def convert(src: Path, dst: Path, *, progress: Progress | None = None, **options: Any) -> dict[str, int]:
    """Does what `optstate convert` does, and returns each file's size. `--max-shard-size` is `max_shard_size=`.

    `progress(done_bytes, total_bytes)` is called now and then, from any thread. If it raises, nothing is written.
    """
    return _run(["convert", *_options("convert", options), "--", src, dst], progress)


def average(
    sources: Iterable[Path],
    dst: Path,
    *,
    coefficients: Iterable[float] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, int]:
    """Does what `optstate average` does. The other keywords are those of `convert`."""
    if isinstance(sources, str | os.PathLike):
        raise ArgumentError("average takes a list of checkpoints, not one path")
    weights = [] if coefficients is None else ["--coefficients=" + ",".join(repr(float(each)) for each in coefficients)]
    return _run(["average", *weights, *_options("average", options), "--", *sources, dst], progress)

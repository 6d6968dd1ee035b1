"""The files of checkpoint-N that lie beside the state, and the run's folder of such checkpoints."""

import contextlib
import fnmatch
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from optstate import _native
from optstate._buckets import files
from optstate._errors import ArgumentError, CheckpointWarning
from optstate._paths import Location, Url, absolute, is_url, sync
from optstate.torch._core.ranks import Ranks

STATE_FILE = "trainer_state.json"
_MANIFEST = "optstate.manifest"
_SCRATCH = "_optstate-"  # the Trainer does not push what starts with an underscore
_EMPTY_FILE_BYTES = 2048  # at most, for a state dict with nothing in it
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
MODEL_FILES = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_FILES = (*MODEL_FILES, "adapter_model.safetensors", "adapter_model.bin")
_RUN_FILES = (
    *("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth", "rng_state_*.pth"),
    *("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0", "optimizer.bin", "optimizer_0"),
    *("global_step[0-9]*", "latest", "zero_to_fp32.py"),
)
_mirrored: dict[Path, Url] = {}


def checkpoint_of(run: str, step: int) -> Path:
    return Path(run, f"checkpoint-{step}")


def is_native(folder: Path) -> bool:
    return (folder / _MANIFEST).exists()


def is_stock_state(name: str) -> bool:
    """Of a file's path inside a checkpoint."""
    return any(fnmatch.fnmatchcase(part, glob) for part in name.split("/") for glob in (*_WEIGHT_FILES, *_RUN_FILES))


def entries_like(folder: Path, globs: tuple[str, ...]) -> list[Path]:
    return [entry for glob in globs for entry in folder.glob(glob)]


def _remove(entries: Iterable[Path]) -> None:
    for entry in list(entries):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _weights_in(folder: Path) -> list[Path]:
    adapters = [config.parent for config in folder.glob("*/adapter_config.json")]
    return [file for each in (folder, *adapters) for file in entries_like(each, _WEIGHT_FILES)]


def has_weights(folder: Path) -> bool:
    return bool(_weights_in(folder))


def remove_weights(folder: Path) -> None:
    _remove(_weights_in(folder))


def remove_empty_weights(folder: Path) -> None:
    _remove(file for file in _weights_in(folder) if file.stat().st_size <= _EMPTY_FILE_BYTES)


def remove_native_state(folder: Path) -> None:
    _remove(entries_like(folder, (_MANIFEST, f"{'[0-9a-f]' * 32}-rank[0-9]*")))


def make_room(folder: Path) -> None:
    """Removes a stock save of the same step, which would be a second one, and the shards of one that was cut off."""
    folder.mkdir(parents=True, exist_ok=True)
    _remove([*_weights_in(folder), *entries_like(folder, _RUN_FILES)])
    if not is_native(folder):
        remove_native_state(folder)


@contextlib.contextmanager
def scratch_in(run: str | Path) -> Iterator[Path]:
    os.makedirs(run, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=run, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def remove_scratch(run: str) -> None:
    """What a killed job has left."""
    _remove(Path(run).glob(f"{_SCRATCH}*"))


def write_whole(write: Callable[[str], None], path: str) -> None:
    """A step may be saved twice, and its checkpoint must stay whole meanwhile."""
    write(f"{path}.new")
    os.replace(f"{path}.new", path)


def move_files(source: Path, destination: Path) -> None:
    for file in [entry for entry in source.rglob("*") if entry.is_file()]:
        target = destination / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, target)


def sync_files(folder: Path) -> None:
    """They must be on the disk before the commit calls the checkpoint whole."""
    for entry in filter(Path.exists, [*folder.rglob("*"), folder, folder.parent]):
        sync(entry)


def surplus(names: Iterable[str], kept: set[str], newest: str, limit: int | None) -> list[str]:
    """The checkpoints to remove so that `limit` are left, but never those `kept`. Those of a step above the newest go
    first: the run has left them behind."""
    if not limit or limit < 0:
        return []
    steps = {match[0]: int(match[1]) for match in map(_CHECKPOINT.fullmatch, names) if match}
    others = sorted(steps.keys() - kept, key=lambda name: (steps[name] < steps[newest], steps[name]))
    return others[: max(len(steps) - limit, 0)]


def rotate(newest: Path, best: str | None, limit: int | None) -> None:
    entries = [entry for entry in newest.parent.iterdir() if entry.is_dir()]
    kept = {entry.name for entry in entries if entry.resolve() in (newest.resolve(), Path(best or newest).resolve())}
    for name in surplus((entry.name for entry in entries), kept, newest.name, limit):
        shutil.rmtree(newest.parent / name, ignore_errors=True)


@contextlib.contextmanager
def mirroring(folder: Path, url: Url) -> Iterator[None]:
    """Meanwhile `folder` has the small files of the checkpoint at `url`."""
    _mirrored[folder] = url
    try:
        yield
    finally:
        del _mirrored[folder]


def state_of(checkpoint: str | Path) -> Location:
    """Where its tensors are."""
    return _mirrored.get(Path(checkpoint), Path(checkpoint))


def _has_progress(checkpoint: Location) -> bool:
    file = checkpoint / STATE_FILE
    return files.is_file(file) if isinstance(file, Url) else file.exists()


def require_progress(checkpoint: Location) -> None:
    if not _has_progress(checkpoint):
        raise ArgumentError(
            f"{checkpoint} has no {STATE_FILE}, so it is no whole checkpoint of a Trainer. "
            "resume_from_checkpoint=True takes the newest that is; `optstate convert --to trainer` makes one"
        )


def latest(run: str) -> str:
    """The newest checkpoint-N that is whole."""

    def find() -> tuple[str | None, list[str]]:
        before, passed_over = None, []
        while is_url(run) or os.path.isdir(run):
            step, name, notes = _native.run_latest(os.fsencode(run), before)
            passed_over += notes
            if step < 0:
                break
            if _CHECKPOINT.fullmatch(name) and _has_progress(absolute(run) / name):
                return name, passed_over
            passed_over.append(f"skipping {os.path.join(run, name)}, which is no checkpoint-N with a {STATE_FILE}")
            before = step, name
        return None, passed_over

    name, passed_over = Ranks().on_first(find)
    for text in passed_over:
        warnings.warn(text, CheckpointWarning, stacklevel=3)
    if name is None:
        raise ArgumentError(f"No valid checkpoint found in {run}; to start the run, leave out resume_from_checkpoint")
    return os.path.join(run, name)

"""A run whose output_dir, or whose checkpoint to resume, is in a bucket.

The stock Trainer needs a local folder, so it gets a temporary one. That holds only the small files of each checkpoint,
which are sent before the state commits it. The state itself goes straight to the bucket and back.
"""

import contextlib
import copy
import fnmatch
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optstate._buckets import files
from optstate._errors import ArgumentError
from optstate._paths import Url, absolute, is_url
from optstate.torch._core.ranks import Ranks
from optstate.transformers import _folders
from optstate.transformers._patching import replaced
from optstate.transformers._resuming import Resuming
from optstate.transformers._saving import holds_own_state

_RESUMED_FILES = (_folders.STATE_FILE, "training_args.bin", "*adapter_config.json", "optstate.manifest")
_EXPORTED_FILES = ("*adapter_model.*", "config.json")


def _remove_unless_forked(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def _point_best_at(file: Path, run: Path | Url) -> None:
    progress = json.loads(file.read_bytes())
    if best := progress.get("best_model_checkpoint"):
        progress["best_model_checkpoint"] = str(run / os.path.basename(best))
        file.write_text(json.dumps(progress, indent=2, sort_keys=True) + "\n")


class InBucket(Resuming):
    _run_url: Url | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        given = options.get("args", args[1] if len(args) > 1 else None)
        if given is not None and given.output_dir and is_url(given.output_dir):
            self._run_url = Url(absolute(given.output_dir))
            local = copy.copy(given)
            local.output_dir = str(self._new_folder())
            args, options = (
                (args, options | {"args": local}) if "args" in options else ((args[0], local, *args[2:]), options)
            )
        super().__init__(*args, **options)
        if self._run_url and (not holds_own_state(self) or self.args.save_on_each_node or self.args.push_to_hub):
            raise ArgumentError(
                f"output_dir is {self._run_url}, but with DeepSpeed, FSDP1, XLA, save_on_each_node or push_to_hub the "
                "stock Trainer writes the files. Use a local folder, and send a checkpoint with `optstate convert`"
            )

    def _new_folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="optstate-")
        weakref.finalize(self, _remove_unless_forked, folder, os.getpid())
        return Path(folder)

    def _url_of(self, folder: str | Path) -> Url | None:
        """Where a path in the temporary folder belongs."""
        if self._run_url is None or not Path(folder).is_relative_to(self.args.output_dir):
            return None
        return Url(absolute(self._run_url / str(Path(folder).relative_to(self.args.output_dir))))

    def _send(self, folder: Path, url: Url, globs: tuple[str, ...] = ("**/*",)) -> None:
        for file in filter(Path.is_file, _folders.entries_like(folder, globs)):
            with tempfile.TemporaryDirectory() as scratch:
                name, sent = str(file.relative_to(folder)), file
                if file.name == _folders.STATE_FILE and self._run_url:
                    _point_best_at(sent := Path(shutil.copy(file, scratch)), self._run_url)
                files.upload(sent, url / name)

    # Saving

    def _settle_small_files(self, folder: Path) -> None:
        if url := self._url_of(folder):
            stock = (name for name in files.files_under(url) if _folders.is_stock_state(name))
            files.remove(url / name for name in stock)
            (folder / "optstate.manifest").unlink(missing_ok=True)  # of the step that was resumed
            self._send(folder, url)
        else:
            super()._settle_small_files(folder)

    def _folder_of_state(self, folder: Path) -> Path | Url:
        return self._url_of(folder) or folder

    def _rotate(self, newest: Path, best: str | None, limit: int | None) -> None:
        super()._rotate(newest, best, limit)
        if self._run_url and limit:
            names = [name for name in files.folders_in(self._run_url) if files.files_under(self._run_url / name)]
            for name in _folders.surplus(names, {newest.name, os.path.basename(best or "")}, newest.name, limit):
                files.remove_checkpoint(self._run_url / name)

    def _keep_stock_save(self, error: Exception) -> None:
        if self._run_url:
            raise error
        super()._keep_stock_save(error)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The stock method writes a local folder, so the model passes through one."""
        target = self.args.output_dir if output_dir is None else output_dir
        url = Url(absolute(target)) if is_url(target) else self._url_of(target)
        if url is None or self._save_draft is not None:
            super().save_model(output_dir, _internal_call)
            return
        with tempfile.TemporaryDirectory() as scratch:
            super().save_model(scratch, _internal_call)
            if self.args.should_save:
                written = {str(file.relative_to(scratch)) for file in Path(scratch).rglob("*")}
                old = [name for name in files.files_under(url) if _matches(name, _folders.MODEL_FILES)]
                self._send(Path(scratch), url)
                files.remove(url / name for name in old if name not in written)

    def _send_results(self) -> None:
        if self._run_url and self.args.should_save:
            self._send(Path(self.args.output_dir), self._run_url, ("*",))

    def save_state(self) -> None:
        super().save_state()
        self._send_results()

    def save_metrics(self, *args: Any, **options: Any) -> None:
        super().save_metrics(*args, **options)
        self._send_results()

    # Resuming

    def _mirror(self, url: Url, folder: Path) -> None:
        names = files.files_under(url)
        is_native = "optstate.manifest" in names
        for name in names:
            if _matches(name, _RESUMED_FILES if is_native else _RESUMED_FILES + _EXPORTED_FILES):
                files.download(url / name, folder / name)
        if _folders.STATE_FILE not in names:
            _folders.require_progress(url)

    @contextlib.contextmanager
    def _resuming(self, given: Any) -> Iterator[Any]:
        if given is True and self._run_url:
            given = _folders.latest(self._run_url)
        if not isinstance(given, (str, os.PathLike)) or not is_url(given):
            yield given
            return
        url = Url(absolute(given))
        if not (holds_own_state(self) or self.is_deepspeed_enabled):
            raise ArgumentError(
                f"under FSDP1 or XLA the stock Trainer reads the files; convert {url} to a local folder"
            )
        folder = self._new_folder() / url.name
        Ranks().agree(lambda: self._mirror(url, folder))
        if self._run_url:
            _point_best_at(folder / _folders.STATE_FILE, Path(self.args.output_dir))
            # The stock Trainer takes a step for gone unless it has a folder.
            for name in Ranks().on_first(lambda: files.folders_in(self._run_url or url)):
                if name.startswith("checkpoint-"):
                    Path(self.args.output_dir, name).mkdir(exist_ok=True)
        with _folders.mirroring(folder, url):
            yield folder

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        with self._resuming(resume_from_checkpoint) as checkpoint:
            result = super().train(checkpoint, *args, **options)
        if best := self.state.best_model_checkpoint and self._url_of(self.state.best_model_checkpoint):
            self.state.best_model_checkpoint = str(best)
        return result

    def _load_best_model(self) -> None:
        self.wait_for_checkpoint()
        best = self._run_url and self._run_url / os.path.basename(self.state.best_model_checkpoint)
        if not best:
            super()._load_best_model()
            return
        folder = self._new_folder() / best.name
        Ranks().agree(lambda: self._mirror(best, folder))
        with _folders.mirroring(folder, best), replaced(self.state, "best_model_checkpoint", str(folder)):
            super()._load_best_model()

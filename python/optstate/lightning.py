"""Native checkpoints under Lightning: `Trainer(plugins=[CheckpointIO()])`. Importing this module imports Lightning."""

import collections
import importlib.util
import inspect
import io
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optstate._buckets import files
from optstate._errors import ArgumentError, UnsupportedError
from optstate._paths import Location, Url, absolute, folder_to_write, is_url, sync
from optstate._values import InertObject
from optstate.torch import PendingSave, async_save, save
from optstate.torch._checkpoint.load.reading import TORCH_SAVED, torch_saved_bytes
from optstate.torch._checkpoint.load.whole import read_whole
from optstate.torch._checkpoint.objects import SCALARS, parameters_of
from optstate.torch._checkpoint.subclasses import is_wrapper
from optstate.torch._core.placement import PLAIN

__all__ = ["CheckpointIO", "as_ckpt"]

# `lightning` and `pytorch_lightning` each take only plug-ins of their own base class, and either may be absent.
_PACKAGES = [name for name in ("lightning.fabric", "lightning_fabric") if importlib.util.find_spec(name.split(".")[0])]
_STOCK: Any = [
    importlib.import_module(f"{name}.plugins").TorchCheckpointIO for name in _PACKAGES or ["lightning.fabric"]
]

PathLike = str | os.PathLike[str]
_NAMES = "optstate_parameter_names"  # for each optimizer, the name of each index; src/training/lightning.c reads it
_HYPER_PARAMETERS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
# These hand a gathered checkpoint to the plug-in, but read it back themselves, as a file of torch.save.
_FILE_READERS = ("FSDPStrategy", "ModelParallelStrategy")


class CheckpointIO(*_STOCK):  # type: ignore[misc]
    """Each `NAME.ckpt` is a native checkpoint's folder. Stock files load too.

    With `background=True` a save returns once the state is copied. The next save or load waits for it, as does the end
    of `fit`, and only then are older checkpoints removed.
    """

    def __init__(self, *, background: bool = False) -> None:
        self._background = background
        self._pending: PendingSave | None = None
        self._outdated: list[Location] = []

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise ArgumentError("optstate's CheckpointIO takes no storage_options; leave them out")
        self.teardown()
        strategy = self._calling_strategy()
        if any(kind.__name__ in _FILE_READERS for kind in type(strategy).__mro__):
            super().save_checkpoint(checkpoint, path)
            return
        folder, tree = folder_to_write(path), _storable(checkpoint)
        if "optimizer_states" in tree and (module := getattr(strategy, "lightning_module", None)) is not None:
            tree[_NAMES] = _parameter_names(module, strategy.optimizers)
        if isinstance(folder, Url):
            self._save_to_bucket(tree, folder)
            return
        is_replaced = folder.is_symlink() or folder.is_file()
        if self._background and not is_replaced:
            folder.mkdir(parents=True, exist_ok=True)  # so that Lightning gives no other checkpoint this name
            self._pending = async_save(tree, folder, collective=False)
        elif folder.exists() and not is_replaced:
            save(tree, folder, collective=False)
        else:  # Lightning takes whatever has a checkpoint's name for a whole one
            save(tree, _beside(folder), collective=False)
            folder.unlink(missing_ok=True)
            _beside(folder).rename(folder)
            sync(folder.parent)

    def _save_to_bucket(self, tree: dict[str, Any], url: Url) -> None:
        if files.is_file(url):
            raise ArgumentError(f"{url} is a stock file, which in a bucket a folder cannot replace; move it away first")
        if self._background:
            self._pending = async_save(tree, url, collective=False)
        else:
            save(tree, url, collective=False)

    def load_checkpoint(self, path: PathLike, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """Tensors come on the CPU, which is all that Lightning's strategies ask for."""
        if isinstance(map_location, (str, torch.device)) and torch.device(map_location).type != "cpu":
            raise ArgumentError("optstate's CheckpointIO loads onto the CPU; leave out map_location")
        self.teardown()
        return _load(path, weights_only, () if weights_only is False else _HYPER_PARAMETERS)

    def remove_checkpoint(self, path: PathLike) -> None:
        if _is_fsspecs(path):
            super().remove_checkpoint(path)
            return
        self._outdated.append(absolute(path))
        if self._pending is None:
            self.teardown()

    def teardown(self) -> None:
        """Waits for the last save. If that has failed, it raises, and what the save was to replace stays."""
        pending, outdated, self._pending, self._outdated = self._pending, self._outdated, None, []
        if pending is not None:
            pending.result()
        for path in outdated:
            if isinstance(path, Url):
                files.remove_checkpoint(path)
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(_beside(path), ignore_errors=True)
                shutil.rmtree(path.rename(_beside(path)))
            else:
                path.unlink(missing_ok=True)

    def __getstate__(self) -> dict[str, Any]:
        """ddp_spawn pickles the trainer."""
        self.teardown()
        return dict(vars(self))

    def _calling_strategy(self) -> Any:
        """Lightning tells a plug-in nothing of its trainer. None if the call is not a strategy's."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if getattr(caller := frame.f_locals.get("self"), "__dict__", {}).get("_checkpoint_io") is self:
                return caller
        return None


def as_ckpt(path: PathLike, weights_only: bool | None = None) -> io.BytesIO:
    """The checkpoint as a stock file in memory, for `Model.load_from_checkpoint(as_ckpt(path))`.

    `weights_only` is torch.load's, and concerns the Python objects among its values.
    """
    stream = io.BytesIO()
    torch.save(_load(path, weights_only, ()), stream)
    stream.seek(0)
    return stream


def _is_fsspecs(path: PathLike) -> bool:
    """A URL of another kind than our buckets', which Lightning's own plug-in may know."""
    try:
        is_url(path)
    except ArgumentError:
        return True
    return False


def _beside(path: Path) -> Path:
    """Where a checkpoint lies while it is not whole. Lightning's searches by name do not find that."""
    return path.with_name(f".optstate-{zlib.crc32(os.fsencode(path.name)):08x}")


def _storable(item: Any) -> Any:
    """A copy of the containers. Lightning takes any object, so what the tree has no type for is kept as a pickle."""
    if type(item) in (dict, collections.OrderedDict) and all(type(key) in (str, int) for key in item):
        entries = collections.OrderedDict((key, _storable(value)) for key, value in item.items())
        vars(entries).update(getattr(item, "__dict__", {}))  # a state_dict's _metadata
        return entries
    if type(item) in (list, tuple):
        return type(item)(map(_storable, item))
    if type(item) is np.float64:  # as a schedule may give a learning rate
        return float(item)
    is_dense = type(item) in PLAIN and item.layout == torch.strided and not (item.is_meta or item.is_quantized)
    if (
        is_dense
        or type(item) in SCALARS
        or is_wrapper(item)
        or (type(item) is np.ndarray and item.dtype.kind in "biufc")
    ):
        return item
    stream = io.BytesIO()
    torch.save(item, stream)
    return InertObject(TORCH_SAVED, args=(stream.getvalue(),))


def _parameter_names(module: torch.nn.Module, optimizers: list[Any]) -> list[list[str | None]]:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return [[names.get(id(parameter)) for parameter in parameters_of(optimizer)] for optimizer in optimizers]


def _load(path: PathLike, weights_only: bool | None, unneeded: tuple[str, ...]) -> Any:
    """Objects under the top-level keys `unneeded` stay inert, since a resume does not look at them."""

    def unpickle(name: str, inert: InertObject) -> Any:
        if name.partition("/")[0] in unneeded:
            return inert
        if pickled := torch_saved_bytes(inert):
            return torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=weights_only)
        raise UnsupportedError(
            f"{path}: {name} is a {inert.get('module')}.{inert.get('name')}, which only a pickle can restore. Load the "
            "file that `optstate convert --to torch --trust-objects` makes, with weights_only=False"
        )

    if not _is_fsspecs(path) and (is_url(path) or os.path.exists(path)):
        try:
            checkpoint = read_whole(path, {}, unpickle)
            checkpoint.pop(_NAMES, None)
            return checkpoint
        except UnsupportedError:
            if not files.is_file(Url(path)) if is_url(path) else os.path.isdir(path):
                raise
    options = {} if weights_only is None else {"weights_only": weights_only}  # Lightning has had it since 2.6
    return _STOCK[0]().load_checkpoint(path, **options)

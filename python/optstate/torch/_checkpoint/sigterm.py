"""SIGTERM: the trainer notes it and saves at its next step, and its loaders' workers last until then."""

import multiprocessing
import os
import signal
import threading
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data._utils import signal_handling, worker
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from optstate import _native


class Watch:
    """The handler. Python lets only the main thread install one."""

    def __init__(self) -> None:
        self.is_signalled = False
        self.is_open = threading.current_thread() is threading.main_thread()
        self.earlier: Any = (signal.signal(signal.SIGTERM, self) if self.is_open else None) or signal.SIG_DFL

    def __call__(self, *_: object) -> None:
        self.is_signalled = True

    def close(self) -> None:
        """Gives SIGTERM back, along with a signal that nothing has acted on."""
        if self.is_open:
            self.is_open = False
            if signal.getsignal(signal.SIGTERM) is self:
                signal.signal(signal.SIGTERM, _below(self, open_too=False))
            if self.is_signalled:
                signal.raise_signal(signal.SIGTERM)


def _below(handler: Any, open_too: bool) -> Any:
    """Managers may be closed in any order."""
    while isinstance(handler, Watch) and (open_too or not handler.is_open):
        handler.is_open = False
        handler = handler.earlier
    return handler


# A child takes no steps, so with our handler nothing but SIGKILL would end it. The signal is blocked across the fork,
# since Python drops one that reaches a child before these hooks have run.
_forking = threading.local()


def _before_fork() -> None:
    is_ours = isinstance(signal.getsignal(signal.SIGTERM), Watch)
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if is_ours else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if isinstance(handler := signal.getsignal(signal.SIGTERM), Watch):
        signal.signal(signal.SIGTERM, _below(handler, open_too=True))
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


# torchrun and Slurm signal a DataLoader's workers too. PyTorch's handler ends them, and the trainer then fails before
# its next step. There is no hook that reaches every loader, and workers may start before any manager, so three of
# PyTorch's functions are wrapped on import.
_pytorch_handlers = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]
_pytorch_loop = worker._worker_loop
_pytorch_start = _MultiProcessingDataLoaderIter.__init__


def _start_workers(self: Any, loader: Any, *arguments: Any, **options: Any) -> None:
    """They inherit the blocked signal, which then waits for their handler."""
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method == "spawn":
        resource_tracker.ensure_running()  # its start unblocks the signal
    # A fork server would pass the mask on to children of every kind.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [] if method == "forkserver" else [signal.SIGTERM])
    try:
        _pytorch_start(self, loader, *arguments, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _set_worker_signal_handlers() -> None:
    _pytorch_handlers()
    _native.outlast_sigterm()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _worker_loop(*arguments: Any, **options: Any) -> None:
    """A spawned worker imports this module to find it."""
    _pytorch_loop(*arguments, **options)


signal_handling._set_worker_signal_handlers = _set_worker_signal_handlers  # type: ignore[attr-defined]
worker._worker_loop = _worker_loop
_MultiProcessingDataLoaderIter.__init__ = _start_workers  # type: ignore[method-assign]

from optstate._native import State
from optstate._values import StoredTensor

def kinds() -> list[tuple[str, str | None, bool, list[tuple[str, bool, bool, str | None]]]]: ...
def record_model(state: State, name: bytes, /) -> None: ...
def record_optimizer(state: State, name: bytes, kind: str | None, class_name: str, model: bytes | None, /) -> None: ...
def record_owner(state: State, optimizer: bytes, key: bytes, weight: bytes, /) -> None: ...
def record_scheduler(state: State, name: bytes, optimizer: bytes, /) -> None: ...
def branches(state: State, /) -> tuple[list[str], list[tuple[str, str | None, str | None, bool]]]:
    """The models, and each optimizer's name, kind and class, and whether it is flattened."""

def masters(state: State, /) -> list[tuple[str, str, StoredTensor]]:
    """The name of each weight that has a master, the master's name, and the master."""

def check_optimizer(
    state: State, name: bytes, kind: str | None, class_name: str | None, fields: tuple[str, ...], /
) -> None: ...
def take_model(state: State, branch: bytes | None, /) -> None: ...
def take_optimizer(state: State, branch: bytes | None, to: bytes, /) -> None: ...
def fit_model(
    state: State,
    branch: bytes,
    keys: tuple[str, ...],
    model_types: tuple[str, ...],
    adapters: tuple[tuple[str, str], ...],
    /,
) -> tuple[bool, list[str]]:
    """Whether the tree changed, and the keys that an adapter's file leaves out."""

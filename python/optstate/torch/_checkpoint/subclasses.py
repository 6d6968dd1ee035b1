"""Tensor subclasses that wrap plain tensors, as torchao's do: how they are saved, and put together again."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch

from optstate._errors import UnsupportedError
from optstate._values import InertObject, Shape, StoredTensor, join_name
from optstate.torch._core.placement import PLAIN, dtype_name, is_dtensor, local_tensor

_OURS = {"module": "optstate", "name": "TensorSubclass", "call": "reduce"}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "Size": torch.Size}


def is_wrapper(tensor: Any) -> bool:
    return (
        type(tensor) not in PLAIN
        and not is_dtensor(tensor)
        and isinstance(tensor, torch.Tensor)
        and hasattr(tensor, "__tensor_flatten__")
        and local_tensor(tensor) is tensor
    )


def inner_tensors(tensor: Any) -> dict[str, Any]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _encoded(setting: Any) -> Any:
    """For JSON. What is more than data is only described, so that it can be compared."""
    if type(setting) in (type(None), bool, int, float, str):
        return setting
    if type(setting) in _SEQUENCES.values():
        return [type(setting).__name__, *map(_encoded, setting)]
    if type(setting) is dict:
        return ["dict", *map(_encoded, setting.items())]
    if isinstance(setting, torch.dtype):
        return ["dtype", dtype_name(setting)]
    if isinstance(setting, torch.device):
        return ["device"]
    return ["object", re.sub(r" at 0x[0-9a-f]+", "", repr(setting))]


def _dtype(name: Any) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise UnsupportedError(f"this version of PyTorch has no {name}")
    return dtype


def _decoded(setting: Any, device: torch.device) -> Any:
    if not isinstance(setting, list):
        return setting
    kind, *items = setting
    if kind == "object":
        raise UnsupportedError(f"its setting {items[0]} is more than data")
    if kind in ("dtype", "device"):
        return _dtype(items[0]) if items else device
    return (dict if kind == "dict" else _SEQUENCES[kind])(_decoded(item, device) for item in items)


def _settings(tensor: Any) -> str:
    return json.dumps(_encoded(tensor.__tensor_flatten__()[1]))


def require_rebuildable(name: str, tensor: torch.Tensor) -> None:
    """For one that a load must create, as it does an optimizer's state."""
    try:
        _decoded(json.loads(_settings(tensor)), tensor.device)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{name} is a {type(tensor).__name__} that no load could create: {error}. Keep plain tensors there."
        ) from None


def taken_apart(name: str, tensor: torch.Tensor, describe: Callable[[str, Any], Any]) -> InertObject:
    """What is saved for it. `describe` is given each inner tensor and its name."""
    branch = join_name(name, "state")
    return InertObject(
        _OURS,
        args=(_class_name(type(tensor)), tuple(tensor.shape), dtype_name(tensor.dtype), _settings(tensor)),
        state={key: describe(join_name(branch, key), inner) for key, inner in inner_tensors(tensor).items()},
    )


def _imported(base: type = torch.Tensor) -> Iterator[Any]:
    kinds: list[type] = base.__subclasses__()
    for kind in reversed(kinds):  # the latest, where a class was defined twice
        yield kind
        yield from _imported(kind)


def _is_data(saved: Any) -> bool:
    if isinstance(saved, (dict, list, tuple)):
        return not isinstance(saved, InertObject) and all(
            map(_is_data, saved.values() if isinstance(saved, dict) else saved)
        )
    return True


class SavedWrapper(NamedTuple):
    class_name: str
    shape: Shape
    dtype: str
    settings: str | None  # None in a file of torch.save, where they are among the attributes
    attributes: dict[str, Any]

    @staticmethod
    def of(saved: Any) -> "SavedWrapper | None":
        if not isinstance(saved, InertObject):
            return None
        match saved:
            case {"module": "optstate", "name": "TensorSubclass", "args": (kind, [*shape], dtype, str(settings))}:
                state = saved.get("state")
                return SavedWrapper(kind, tuple(shape), dtype, settings, state) if isinstance(state, dict) else None
            case {
                "name": "_rebuild_from_type_v2",
                "args": (
                    {"name": "_rebuild_wrapper_subclass"},
                    {"module": module, "name": kind},
                    (_, {"name": dtype}, [*shape], *_),
                    dict(state),
                ),
            }:
                return SavedWrapper(f"{module}.{kind}", tuple(shape), dtype, None, state)
        return None

    def is_of_class(self, live: torch.Tensor) -> bool:
        """A library may move a class to another module."""
        return self.class_name.rpartition(".")[2] == type(live).__name__

    def fills(self, live: Any) -> bool:
        """Whether reading into the live one's inner tensors makes it the saved one."""
        inner = inner_tensors(live)
        if inner.keys() != {key for key, item in self.attributes.items() if _holds_elements(item)}:
            return False
        for key, tensor in inner.items():
            saved = SavedWrapper.of(self.attributes[key]) or self.attributes[key]
            if (saved.shape, saved.dtype) != (tensor.shape, dtype_name(tensor.dtype)):
                return False
        if self.settings is not None:
            return self.settings == _settings(live)
        others = (key for key, item in self.attributes.items() if key not in inner and _is_data(item))
        return all(getattr(live, key, None) == self.attributes[key] for key in others if key != "_is_param")

    def rebuilt(self, read: Callable[[Any], Any], device: torch.device) -> torch.Tensor:
        """`read` gives an attribute with its tensors. A file chooses among the subclasses that are imported."""
        kinds = (kind for kind in _imported() if hasattr(kind, "__tensor_unflatten__"))
        kind = next((kind for kind in kinds if _class_name(kind) == self.class_name), None)
        if kind is None:
            raise UnsupportedError("its class has not been imported")
        if not all(_holds_elements(item) or _is_data(item) for item in self.attributes.values()):
            raise UnsupportedError("one of its attributes is more than data")
        attributes = {key: read(item) for key, item in self.attributes.items()}
        attributes = {key: item.to(device) if torch.is_tensor(item) else item for key, item in attributes.items()}
        if self.settings is None:
            tensor = torch.Tensor._make_wrapper_subclass(kind, self.shape, dtype=_dtype(self.dtype), device=device)
            vars(tensor).update(attributes)
        else:
            size, strides = torch.Size(self.shape), torch.empty(self.shape, device="meta").stride()
            tensor = kind.__tensor_unflatten__(attributes, _decoded(json.loads(self.settings), device), size, strides)
        return cast(torch.Tensor, tensor)


def _holds_elements(saved: Any) -> bool:
    return isinstance(saved, StoredTensor) or SavedWrapper.of(saved) is not None

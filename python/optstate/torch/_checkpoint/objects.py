"""What may stand in a state, what is refused, and what its parameters are called."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from optstate._errors import ArgumentError, UnsupportedError, escaped
from optstate._values import join_name
from optstate.torch._core.placement import is_instance
from optstate.torch._core.protocols import SubtreeModule, leaving_subtrees_out

T = TypeVar("T")
SCALARS = (type(None), bool, int, float, str, bytes)

_WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_dmp_wrapped_module")
_USE_DEEPSPEED = "use the engine's own save_checkpoint; optstate reads and converts what that writes"
_USE_FSDP2 = "use FSDP2 (fully_shard), or save the dicts that torch.distributed.checkpoint's get_state_dict gives"
_USE_OURS = "use optstate's optimizers with shard=True, or that library's own checkpoints"
# Optimizers from these packages hold a share of the state, and do not say which.
_SHARDING_PACKAGES = {
    "deepspeed.runtime.": _USE_DEEPSPEED,
    "apex.contrib.optimizers.distributed_": _USE_OURS,
    "colossalai.zero.": _USE_OURS,
    "fairscale.optim.oss": _USE_OURS,
    "megatron.": _USE_OURS,
    "neuronx_distributed.optimizer.": _USE_OURS,
    "torch_xla.distributed.": _USE_OURS,
}


class PerRank(Generic[T]):
    """An entry that differs from rank to rank, such as a random generator. A load updates `value`."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


def listed(lines: Sequence[str], limit: int = 40) -> str:
    rest = [f"... and {len(lines) - limit} more"] if len(lines) > limit else []
    return "".join(f"\n  {escaped(line)}" for line in [*lines[:limit], *rest])


def as_state(state: Any) -> Any:
    if isinstance(state, nn.Module):
        return {"model": state}
    if not isinstance(state, Mapping):
        raise ArgumentError(f'the state must be a dict such as {{"model": model}}, not a {type(state).__name__}')
    return state


def is_stateful(item: object) -> bool:
    return callable(getattr(item, "state_dict", None)) and callable(getattr(item, "load_state_dict", None))


def is_optimizer(item: object) -> bool:
    """A scheduler has an `optimizer` too, but no zero_grad."""
    return isinstance(item, Optimizer) or (
        not isinstance(item, nn.Module) and hasattr(item, "zero_grad") and hasattr(item, "optimizer")
    )


def refusal(name: str, what: str, way_out: str) -> UnsupportedError:
    return UnsupportedError(f"{name}: {what} holds a share of the state that optstate cannot place; {way_out}")


def _refuse_flattened(name: str, parameter: torch.Tensor) -> None:
    marks = vars(parameter)
    if "ds_id" in marks:
        raise refusal(name, "a parameter under DeepSpeed ZeRO-3", _USE_DEEPSPEED)
    if marks.get("_is_flat_param") or marks.get("_fsdp_flattened"):
        raise refusal(name, "a parameter under FullyShardedDataParallel (FSDP1)", _USE_FSDP2)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Unwrapped(NamedTuple):
    optimizer: Any  # whose groups list every parameter
    holder: Any  # whose `state` has this rank's; the same, except under ZeroRedundancyOptimizer


def unwrap_optimizer(name: str, item: Any) -> Unwrapped:
    for base in type(item).__mro__:
        for package, way_out in _SHARDING_PACKAGES.items():
            if base.__module__.startswith(package):
                raise refusal(name, f"{package.split('.')[0]}'s {type(item).__name__}", way_out)
    inner = getattr(item, "optimizer", item)
    if inner is not item and is_optimizer(inner):
        return unwrap_optimizer(name, inner)
    if not isinstance(item, Optimizer):
        raise refusal(name, type(item).__name__, _USE_OURS)
    for parameter in parameters_of(item):
        _refuse_flattened(name, parameter)
    members = vars(item)
    if is_instance(item, "torch.distributed.optim", "ZeroRedundancyOptimizer") and not members["_overlap_with_ddp"]:
        return Unwrapped(item, members["optim"])
    if "_overlap_with_ddp" in members or any(isinstance(member, Optimizer) for member in members.values()):
        raise refusal(name, type(item).__name__, _USE_OURS)
    return Unwrapped(item, item)


def _only_wraps(module: nn.Module) -> bool:
    return list(module._modules) == ["module"] and not module._parameters and not module._buffers


def plain_name(root: nn.Module | None, key: str) -> str:
    """`key` without what DDP, torch.compile and other wrappers add. With no `root`, a leading `module.`."""
    if "module" not in key and "_orig_mod" not in key:
        return key
    kept: list[str] = []
    module = root
    for part in key.split("."):
        parallel = isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel))
        leading = not kept and (root is None or (module is not None and _only_wraps(module)))
        if not (part in _WRAPPER_CHILDREN or (part == "module" and (parallel or leading))):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


class ModuleView:
    """A module's entries under their plain names, the live tensors themselves wherever it gives them."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module
        self.subtrees: dict[str, SubtreeModule] = {}
        self.children = children = dict(module.named_modules())
        one_of_each = {type(child): child for child in children.values()}
        for child in one_of_each.values():
            if is_instance(child, "deepspeed.runtime.engine", "DeepSpeedEngine"):
                raise refusal(name, type(child).__name__, _USE_DEEPSPEED)
            if is_instance(child, "torch.distributed.fsdp", "FullyShardedDataParallel"):
                raise refusal(name, "FullyShardedDataParallel (FSDP1)", _USE_FSDP2)
        if tables := {kind for kind in one_of_each if issubclass(kind, SubtreeModule)}:
            self.subtrees = {plain_name(module, path): each for path, each in children.items() if type(each) in tables}
        # First, since it makes FSDP2 put its sharded parameters back.
        with leaving_subtrees_out():
            self.state_dict = module.state_dict(keep_vars=True)
        self.keys = {plain_name(module, key): key for key in self.state_dict}
        if len(self.keys) != len(self.state_dict):
            raise ArgumentError(f"{name}: two entries have one name once `module.` and `_orig_mod.` are dropped")
        self.has_load_hooks = any(child._load_state_dict_post_hooks for child in children.values())
        self.buffers = {id(buffer) for child in children.values() for buffer in child._buffers.values()}
        self.parameters: dict[int, str] = {}
        for path, child in children.items():
            for key, parameter in child._parameters.items():
                if parameter is not None:
                    _refuse_flattened(name, parameter)
                    self.parameters.setdefault(id(parameter), plain_name(module, f"{path}.{key}" if path else key))


def _branches(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, (nn.Module, torch.Tensor)) or is_optimizer(item):
        yield name, item
    elif isinstance(item, PerRank):
        yield from _branches(name, item.value)
    elif isinstance(item, (Mapping, list, tuple)):
        for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
            if not isinstance(child, SCALARS):
                yield from _branches(join_name(name, key), child)


class Names:
    """The modules of a state, and the names that they give to parameters."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._views: dict[int, ModuleView] = {}
        self._holders: dict[int, list[ModuleView]] = {}  # by a parameter's id
        self._loose: dict[int, str] = {}
        self._trained: set[int] = set()
        for name, item in _branches("", state):
            if isinstance(item, torch.Tensor):
                _refuse_flattened(name, item)
                self._loose.setdefault(id(item), name)
            elif is_optimizer(item):
                self._trained.update(map(id, parameters_of(item) if hasattr(item, "param_groups") else ()))
            elif not isinstance(item, SubtreeModule):
                self.view(name, item)

    def view(self, name: str, module: nn.Module) -> ModuleView:
        if id(module) not in self._views:
            view = self._views[id(module)] = ModuleView(name, module)
            for ours in view.parameters:
                self._holders.setdefault(ours, []).append(view)
        return self._views[id(module)]

    def views(self) -> Iterable[ModuleView]:
        return self._views.values()

    def _owner(self, parameter: torch.Tensor) -> ModuleView | None:
        return self._holders[id(parameter)][0] if id(parameter) in self._holders else None

    def of_weight(self, tensor: torch.Tensor) -> Iterator[str]:
        """Its full name in each module that has it as a parameter."""
        return (join_name(view.name, view.parameters[id(tensor)]) for view in self._holders.get(id(tensor), ()))

    def free_parameters(self, optimizer: Any) -> dict[str, torch.Tensor]:
        """The trainable ones that no optimizer of the state has, by the keys that they would have in this one."""
        views = {id(view): view for view in map(self._owner, parameters_of(optimizer)) if view}
        found: dict[str, torch.Tensor] = {}
        for view in self._views.values():
            for parameter in view.module.parameters():
                if parameter.requires_grad and id(parameter) not in self._trained:
                    key = view.parameters[id(parameter)]
                    found.setdefault(key if views.keys() == {id(view)} else f"{view.name}.{key}", parameter)
        return found

    def of_optimizer(self, name: str, optimizer: Any) -> list[str] | None:
        """The name of each parameter, in the groups' order; None if the state has nothing to name them by."""
        parameters = parameters_of(optimizer)
        owners = [self._owner(parameter) for parameter in parameters]
        several = len({id(view) for view in owners if view}) > 1
        names = [
            (f"{view.name}." if several else "") + view.parameters[id(p)] if view else self._loose.get(id(p))
            for p, view in zip(parameters, owners, strict=True)
        ]
        known = [entry for entry in names if entry is not None]
        if len(known) == len(names):
            return known
        if not known and not self._holders:
            given = [plain_name(None, key) for group in optimizer.param_groups for key in group.get("param_names", ())]
            return given if len(set(given)) == len(parameters) else None
        strays = [f"number {i}, of shape {list(parameters[i].shape)}" for i, key in enumerate(names) if key is None]
        raise ArgumentError(
            f"{name}: {type(optimizer).__name__} has parameters that are in no module of the state:{listed(strays, 5)}"
            "\nPut their module, or the tensors, into the state. If the model was wrapped or sharded after the "
            "optimizer was made (by DeepSpeed or FSDP, say), the optimizer no longer holds the model's parameters."
        )

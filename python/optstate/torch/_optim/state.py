"""An optimizer's state: how it is made, checked, and handed to state_dict(), ost.save and ost.load."""

import abc
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from optstate._errors import ArgumentError, MismatchError, StorageError, UnsupportedError
from optstate._native import optim
from optstate._paths import local_folder
from optstate.torch._core.placement import Span, local_part, local_tensor, placed_like
from optstate.torch._core.protocols import SpanOptimizer, wait_until_copied
from optstate.torch._core.ranks import Ranks
from optstate.torch._optim.masters import current_master, sync_master
from optstate.torch._optim.native import (
    MASTER,
    STEPPABLE_DTYPES,
    Algorithm,
    Operation,
    Settings,
    role_dtypes,
)
from optstate.torch._optim.sharding import Sharding
from optstate.torch._optim.tiers import Array, MemoryTier, StoredArray, StoreTier, values_of

Group = Mapping[str, Any]
_ARRAY_NAMES = frozenset(name for algorithm in Algorithm for name in Settings(algorithm, 0.0, 0.0).role_names)


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and not isinstance(parameter, torch.nn.parameter.UninitializedParameter)


class StateKeeper(SpanOptimizer):
    """`state[parameter]` has `step` and row-major CPU arrays: of the local parameter's shape, or flat under `shard`."""

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        shard: Any,
        offload: str,
        offload_dir: str | os.PathLike[str] | None,
        offload_buffer_bytes: int,
        state_dtype: torch.dtype,
    ) -> None:
        if offload not in ("cpu", "nvme"):
            raise ArgumentError(f'offload must be "cpu" or "nvme", not {offload!r}')
        if (offload == "nvme") != (offload_dir is not None):
            raise ArgumentError(
                'offload="nvme" and offload_dir, a folder on the SSD, go together: give both or neither'
            )
        if state_dtype not in (torch.float32, torch.bfloat16):
            raise ArgumentError(f"state_dtype must be torch.float32 or torch.bfloat16, not {state_dtype!r}")
        if offload_buffer_bytes < 0:
            raise ArgumentError(f"offload_buffer_bytes is negative: {offload_buffer_bytes}")
        self.state_dtype = state_dtype
        # Absolute, since a copy of the optimizer makes its files there too.
        self._offload = offload_dir and str(local_folder(offload_dir, "offload_dir")), int(offload_buffer_bytes)
        ranks = Ranks.to_shard_over(shard)
        self._sharding = Sharding(ranks) if ranks else None
        self._constructed = False
        super().__init__(params, defaults)
        self._open()

    def _open(self) -> None:
        folder, buffer_bytes = self._offload
        self._tier = MemoryTier() if folder is None else StoreTier(folder, buffer_bytes)
        self._fault: str | None = None  # why the state is not to be trusted
        self._given: set[int] = set()
        self._constructed = True
        self._take_on(self.param_groups)

    @abc.abstractmethod
    def _settings(self, group: Group) -> Settings: ...

    @abc.abstractmethod
    def _unbind(self) -> None: ...

    @abc.abstractmethod
    def _forget_peers(self) -> None: ...

    def _initial_value(self, group: Group) -> float:
        return 0.0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._constructed:
            try:
                self._take_on([param_group])
            except Exception:
                self.param_groups.pop()
                raise

    def _take_on(self, groups: Sequence[Group]) -> None:
        """Shares the parameters out and reserves their room, so that a full disk shows at set-up."""
        self._forget_peers()
        parameters = [parameter for group in groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise ArgumentError("a parameter is listed twice in one group; list a tied weight once")
        self._given.update(map(id, parameters))
        if self._sharding:
            self._sharding.assign(parameters)
        for group in groups:
            names = self._settings(group).role_names
            for parameter in filter(_is_trained, group["params"]):
                for name, dtype in self._state_dtypes(parameter, group).items():
                    self._tier.reserve(parameter, names.index(name), dtype, len(self._owned(parameter)))

    def _create_state(self) -> None:
        for parameter, group in self._members():
            if _is_trained(parameter):
                self._ready_state(parameter, group)

    def _members(self) -> Iterator[tuple[torch.Tensor, Group]]:
        return ((parameter, group) for group in self.param_groups for parameter in group["params"])

    def _follow_groups(self) -> None:
        """Accelerate and DeepSpeed put other tensors into `param_groups` after the optimizer is made."""
        if not (self._tier.store or self._sharding):
            return
        parameters = [parameter for parameter, _ in self._members()]
        kept = {*parameters, *self.state}
        self._tier.forget(kept)
        if self._sharding:
            self._sharding.forget(kept)
            self._sharding.assign(parameters)

    def _owned(self, parameter: torch.Tensor) -> range:
        return self._sharding.owned(parameter) if self._sharding else range(local_tensor(parameter).numel())

    def _owned_part(self, parameter: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
        owned = self._owned(parameter)
        return local.detach().reshape(-1)[owned.start : owned.stop]

    def _new_array(self, parameter: torch.Tensor, group: Group, name: str, start: torch.Tensor | float | None) -> Array:
        shape = torch.Size([len(self._owned(parameter))]) if self._sharding else local_tensor(parameter).shape
        role = self._settings(group).role_names.index(name)
        return self._tier.create(parameter, role, self._state_dtypes(parameter, group)[name], shape, start)

    def _ready_state(
        self, parameter: torch.Tensor, group: Group, dtypes: Mapping[str, torch.dtype] | None = None
    ) -> dict[str, Any]:
        """Creates the state that is missing, and brings back what was moved or cast from outside."""
        dtypes = dtypes or self._state_dtypes(parameter, group)
        state: dict[str, Any] = self.state[parameter]
        self._check_names(state, dtypes, "a parameter")
        if "momentum_buffer" in dtypes and state.get("momentum_buffer") is None:
            state["step"] = self._tier.count(0)
        elif not (MemoryTier.holds(state.get("step"), torch.float32) and state["step"].numel() == 1):
            state["step"] = self._tier.count(state.get("step", state.get("momentum_buffer") is not None))
        if MASTER not in dtypes:
            state.pop(MASTER, None)
        elems = len(self._owned(parameter))
        for name, dtype in dtypes.items():
            array = state.get(name)
            if array is None:
                state[name] = self._new_array(parameter, group, name, self._start_of(parameter, group, name))
            elif (local := local_tensor(array)).numel() != elems:
                raise MismatchError(
                    f"{name} has {local.numel()} elements, where its parameter of shape {list(parameter.shape)} needs "
                    f"{elems}; if the parameter was resized, delete its entry in optimizer.state"
                )
            elif not self._tier.holds(array, dtype):
                state[name] = self._new_array(parameter, group, name, values_of(local))
        return state

    def _start_of(self, parameter: torch.Tensor, group: Group, name: str) -> torch.Tensor | float:
        if name != MASTER:
            return self._initial_value(group)
        # Where a copy is slow, a master starts as zeros: a step takes in the weight, as after an outside change.
        local = local_tensor(parameter)
        return 0.0 if self._tier.store or not local.is_cpu else self._owned_part(parameter, local)

    @staticmethod
    def _check_names(state: Mapping[str, Any], dtypes: Mapping[str, torch.dtype], owner: str) -> None:
        """Moments cannot be made up for a parameter that has been stepped."""
        missing = [name for name in dtypes if name not in (MASTER, "momentum_buffer") and state.get(name) is None]
        if missing and any(key != "step" or float(state[key]) > 0 for key in state if key in ("step", *_ARRAY_NAMES)):
            raise MismatchError(
                f"the state of {owner} has {sorted(state)} but no {missing}: it is from another kind of optimizer, or "
                "from other settings"
            )

    def _check_sound(self) -> None:
        if self._fault:
            raise StorageError(f"{self._fault}; reload the weights and the optimizer from a checkpoint")

    def _mark_sound(self) -> None:
        self._fault = None
        if self._tier.store:
            optim.store_recover(self._tier.store)

    def _reset_master(self, parameter: torch.Tensor) -> None:
        master = self.state.get(parameter, {}).get(MASTER)
        if master is None or parameter.dtype == torch.float32:
            return
        weight = self._owned_part(parameter, local_tensor(parameter))
        if not self._tier.holds(master, torch.float32) or master.numel() != weight.numel():
            raise MismatchError(f"the master of a parameter of shape {list(parameter.shape)} no longer fits it")
        sync_master(weight, master, self._tier.store, Operation.RESET_MASTERS)

    # state_dict() and load_state_dict(). PyTorch handles the hooks and the groups. It would cast the state to the
    # parameters' dtype and move it to their device, so hooks of our own, next to its code, carry the state past it.

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, with `master` for bf16 and fp16 parameters. It is whole, so under `shard` it is collective."""
        with self.register_state_dict_post_hook(lambda _, packed: self._make_whole(packed), prepend=True):
            return super().state_dict()

    def _make_whole(self, packed: dict[str, Any]) -> None:
        self._check_sound()
        indices = (index for group in packed["param_groups"] for index in group["params"])
        owners, wholes, places = [], [], []
        for index, (parameter, group) in zip(indices, self._members(), strict=True):
            if not self.state.get(parameter):
                continue
            entry = packed["state"][index] = dict(self._ready_state(parameter, group))
            if MASTER in entry:
                weight = self._owned_part(parameter, local_tensor(parameter))
                entry[MASTER] = current_master(weight, values_of(entry[MASTER]))
            for name in filter(_ARRAY_NAMES.__contains__, entry):
                if entry[name] is not None:
                    owners.append(parameter)
                    wholes.append(self._spread(parameter, values_of(entry[name])))
                    places.append((entry, name))
        if self._sharding:
            self._sharding.gather(owners, wholes)
        for parameter, whole, (entry, name) in zip(owners, wholes, places, strict=True):
            entry[name] = placed_like(parameter, whole)

    def _spread(self, parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """A tensor of the local parameter's shape, with this rank's values in their place."""
        shape = local_tensor(parameter).shape
        if not self._sharding:
            return values if values.shape == shape else values.view(shape)
        whole = values.new_empty(shape)
        self._owned_part(parameter, whole).copy_(values)
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a whole state_dict, of this class or of its namesake in torch.optim, and copies this rank's share."""
        wait_until_copied()
        incoming: dict[torch.Tensor, dict[str, Any]] = {}

        def take(_: object, packed: dict[str, Any]) -> dict[str, Any]:
            incoming.update(self._match(packed))
            indices = {index for group in packed["param_groups"] for index in group["params"]}
            return {**packed, "state": {key: item for key, item in packed["state"].items() if key not in indices}}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self._install(incoming), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _match(self, packed: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
        """Each parameter with its saved state, checked while nothing has changed yet."""
        if [len(group["params"]) for group in packed["param_groups"]] != [len(g["params"]) for g in self.param_groups]:
            return  # PyTorch reports it
        for saved, group in zip(packed["param_groups"], self.param_groups, strict=True):
            for index, parameter in zip(saved["params"], group["params"], strict=True):
                if entry := dict(packed["state"].get(index, {})):
                    dtypes = self._state_dtypes(parameter, {**self.defaults, **saved})
                    self._check_names(entry, dtypes, f"parameter {index}")
                    for name in filter(lambda name: entry.get(name) is not None, dtypes):
                        entry[name] = local_part(parameter, entry[name], f"{name} of parameter {index}")
                    yield parameter, entry

    def _install(self, incoming: Mapping[torch.Tensor, dict[str, Any]]) -> None:
        self._start_loading()
        for parameter, group in self._members():
            if entry := incoming.get(parameter):
                dtypes = self._state_dtypes(parameter, group)
                state = {key: self._tier.count(item) if key == "step" else item for key, item in entry.items()}
                for name in _ARRAY_NAMES.intersection(state):
                    if name in dtypes and state[name] is not None:
                        state[name] = self._new_array(parameter, group, name, self._owned_part(parameter, state[name]))
                    else:
                        del state[name]
                self.state[parameter] = state
                self._ready_state(parameter, group)
        self._mark_sound()

    def _start_loading(self) -> None:
        self._unbind()
        self._follow_groups()
        self._fault = "a load into this optimizer did not finish"

    def __getstate__(self) -> dict[str, Any]:
        if self._sharding:
            raise UnsupportedError("a sharded optimizer cannot be copied or pickled; use ost.save or state_dict()")
        self._check_sound()
        state = self.state.copy()
        for key, entry in state.items():
            if isinstance(entry, dict):
                state[key] = {name: values_of(item) for name, item in entry.items()}
        kept = {"state_dtype": self.state_dtype, "_offload": self._offload, "_sharding": None}
        return {**super().__getstate__(), **kept, "state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = dict(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        for group in self.param_groups:
            for key, value in defaults.items():
                group.setdefault(key, value)
        if "_offload" in state:
            self._open()

    # What ost.save and ost.load call.

    def _kind(self) -> str:
        return self._settings(self.param_groups[0] if self.param_groups else self.defaults).algorithm.name.lower()

    def _shard_count(self) -> int:
        return len(self._sharding.members) if self._sharding else 1

    def _state_dtypes(self, parameter: torch.Tensor, group: Group) -> dict[str, torch.dtype]:
        if parameter.dtype not in STEPPABLE_DTYPES:
            raise UnsupportedError(
                f"a parameter of shape {list(parameter.shape)} is {parameter.dtype}; these optimizers step float32, "
                "bfloat16 and float16. Convert it, or give it to a torch.optim optimizer"
            )
        return dict(role_dtypes(self._settings({**self.defaults, **group}), parameter.dtype, self.state_dtype))

    def _spans(self, parameter: torch.Tensor) -> dict[str, Span]:
        owned = self._owned(parameter)
        return {
            name: Span(owned.start, owned.stop, item.dtype, item.stream if isinstance(item, StoredArray) else item)
            for name, item in self.state[parameter].items()
            if name in _ARRAY_NAMES and item is not None
        }

    def _held_states(self, group: Group) -> Iterator[tuple[torch.Tensor, int, dict[str, Span]]]:
        self._check_sound()
        by_dtype: dict[torch.dtype, dict[str, torch.dtype]] = {}
        for parameter in group["params"]:
            if self.state.get(parameter):
                if (dtypes := by_dtype.get(parameter.dtype)) is None:
                    dtypes = by_dtype[parameter.dtype] = self._state_dtypes(parameter, group)
                state = self._ready_state(parameter, group, dtypes)
                yield parameter, int(state["step"].item()), self._spans(parameter)

    def _begin_load(self, parameters: Sequence[torch.Tensor]) -> list[dict[str, Span]]:
        wait_until_copied()
        if self._fault:  # what this load does not replace is half stepped, or half loaded
            self.state.clear()
        self._start_loading()
        groups = dict(self._members())
        for parameter in parameters:
            group, old = groups[parameter], self.state.pop(parameter, {})
            state = self.state[parameter] = {"step": self._tier.count(0)}
            for name, dtype in self._state_dtypes(parameter, group).items():
                reusable = self._tier.holds(old.get(name), dtype) and old[name].numel() == len(self._owned(parameter))
                start = self._initial_value(group) if name != MASTER else 0.0
                state[name] = old[name] if reusable else self._new_array(parameter, group, name, start)
        return [self._spans(parameter) for parameter in parameters]

    def _end_load(self, steps: Mapping[torch.Tensor, int | None]) -> None:
        for parameter, count in steps.items():
            if count is None:
                self.state.pop(parameter, None)
            elif state := self.state.get(parameter):
                # torch.optim.SGD keeps no count, and a buffer only once it has stepped.
                state["step"] = self._tier.count(max(count, "momentum_buffer" in state))
        self._mark_sound()

    def _refresh_masters(self, parameters: Sequence[torch.Tensor]) -> None:
        if not self._fault:
            wait_until_copied()
            for parameter in parameters:
                self._reset_master(parameter)

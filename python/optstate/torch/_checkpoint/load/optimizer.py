"""Loads an optimizer's state, creating it where the optimizer has not stepped."""

import itertools
import types
from collections.abc import Iterable
from typing import Any

import torch

from optstate import _native
from optstate._errors import ArgumentError, UnsupportedError
from optstate._values import InertObject, StoredTensor, join_name
from optstate.torch._checkpoint.kinds import Kind, inherited_kind, live_kind
from optstate.torch._checkpoint.load.branches import OptimizerInfo, check_optimizer
from optstate.torch._checkpoint.load.reading import ABSENT, Reading, is_unsharded, loses_precision, torch_dtype
from optstate.torch._checkpoint.load.saved_optimizer import SavedOptimizer
from optstate.torch._checkpoint.load.surplus import Surplus
from optstate.torch._checkpoint.objects import Names, parameters_of, unwrap_optimizer
from optstate.torch._checkpoint.subclasses import SavedWrapper, is_wrapper
from optstate.torch._core.placement import held_by, is_dtensor, is_lazy, place_of
from optstate.torch._core.protocols import SpanOptimizer

_BETA_POWERS = ("beta1_pow_acc", "beta2_pow_acc")
_ADDED_FIELDS = {"param_names", "initial_lr", "differentiable"}  # to any optimizer's groups, by PyTorch


class OptimizerLoad:
    """Binds at once, so that the weights can find their masters; `plan` follows once the weights are planned."""

    def __init__(
        self, reading: Reading, name: str, item: Any, branch: dict[Any, Any], names: Names, info: OptimizerInfo | None
    ) -> None:
        self._reading = reading
        self._optimizer, self.holder = unwrap_optimizer(name, item)
        self._saved = SavedOptimizer(reading, name, branch)
        self._live_kind = live_kind(self.holder)
        if info:
            fields = {*self.holder.defaults, *(field for group in self.holder.param_groups for field in group)}
            check_optimizer(reading.handle, name, self._live_kind, type(self.holder).__name__, fields)
        self._is_own_state = self._live_kind is None and self._saved_by_live_class(info)
        self._kind = self._live_kind or self._likely_kind(info)  # by whose rules the state is translated
        self._gained = self._gained_groups(names)
        self._groups = [*self._optimizer.param_groups, *self._gained]
        grown = types.SimpleNamespace(param_groups=self._groups) if self._gained else self._optimizer
        self._keys = self._saved.bind(grown, names.of_optimizer(name, grown))
        self._settings = self._saved.settings(grown, self.holder, self._kind, self._keys)
        self.mastered: set[int] = set()  # ids of the parameters whose master this load fills

    def _gained_groups(self, names: Names) -> list[dict[str, Any]]:
        """Those that the saved run added with add_param_group, if the state's modules have their parameters."""
        later = self._saved.later_groups(len(self._optimizer.param_groups))
        is_plain = self.holder is self._optimizer and "param_names" not in self.holder.param_groups[0]
        if not (later and is_plain and self._reading.is_strict):
            return []
        free = names.free_parameters(self.holder)
        whole = itertools.takewhile(lambda keys: keys and all(key in free for key in keys), later)
        return [self.holder.defaults | {"params": [free[key] for key in keys]} for keys in whole]

    def _saved_by_live_class(self, info: OptimizerInfo | None) -> bool:
        """Whether an optimizer of no known kind gets back its own state, which is then left as it is."""
        if info is None or info.kind is None:
            return True
        if info.class_name:
            return info.class_name.lower() == type(self.holder).__name__.lower()
        # A state_dict() does not say who made it, but has all of that one's fields.
        pairs = zip(self._saved.groups, self.holder.param_groups, strict=False)
        has_same_fields = all(saved.keys() - _ADDED_FIELDS == live.keys() - _ADDED_FIELDS for saved, live in pairs)
        return self._saved.is_indexed and has_same_fields and inherited_kind(self.holder) is None

    def _likely_kind(self, info: OptimizerInfo | None) -> Kind | None:
        """A subclass of PyTorch's with a step of its own takes another's state in the form that its base would."""
        kind, saved = inherited_kind(self.holder), info.kind if info else None
        is_alike = kind and saved and (kind is saved or (kind.is_adam and saved.is_adam))
        return kind if is_alike and not self._is_own_state else None

    def keeps_masters_of(self) -> Iterable[int]:
        return self._keys if isinstance(self.holder, SpanOptimizer) else ()

    def masters(self) -> dict[int, tuple[str, StoredTensor]]:
        """The name and the tensor of each parameter's saved master, by the parameter's id."""
        found = ((ours, key, self._saved.states.get(key, {}).get("master")) for ours, key in self._keys.items())
        return {
            ours: (f"{self._saved.state_name(key)}/master", master)
            for ours, key, master in found
            if isinstance(master, StoredTensor)
        }

    def plan(self, weights: dict[int, StoredTensor], surplus: Surplus, of_tables: set[str]) -> None:
        """`weights` has what each parameter is loaded from, and `of_tables` the saved states that tables take."""
        held = {id(parameter) for group in (*self.holder.param_groups, *self._gained) for parameter in group["params"]}
        filtered, bound = self._reading.is_filtered, set(self._keys.values())
        left = [key for key, entries in self._saved.states.items() if entries and key not in bound]
        left = [key for key in left if self._saved.state_name(key) not in of_tables]
        surplus.offer(join_name(self._saved.name, "state"), left, self._refuse_unclaimed)
        wanted: list[tuple[torch.Tensor, dict[str, Any], str, dict[str, Any]]] = []
        for group, settings in zip(self._groups, self._settings, strict=True):
            merged = group | settings
            for parameter in group["params"]:
                key = self._keys.get(id(parameter), "")
                name, entries = self._saved.state_name(key), self._saved.states.get(key, {})
                if id(parameter) not in held:
                    self._reading.used.add(name)
                elif entries or not parameter.requires_grad or (self._saved.lists(key) and not filtered):
                    present = {field: entry for field, entry in entries.items() if entry is not None}
                    present = self._reading.growth.of_states(name, present, parameter)
                    if stuck := [field for field, entry in present.items() if entry is None]:
                        self._reading.lacks(
                            name, f"its weight grows, and its {stuck[0]} is not kept by rows; load the model alone"
                        )
                    else:
                        wanted.append((parameter, merged, name, present))
                else:
                    self._reading.lacks(name)
        if isinstance(self.holder, SpanOptimizer):
            self._plan_spans(self.holder, wanted, weights)
        else:
            self._plan_stock(wanted)

    def _refuse_unclaimed(self, keys: list[str]) -> None:
        for key in keys:
            self._reading.has_no_place(
                self._saved.state_name(key), "in the checkpoint, and the optimizer has no such parameter"
            )

    def _check_step(self, name: str, entries: dict[str, Any], group: dict[str, Any]) -> bool:
        """Whether the count is there, or is not needed. Paddle's beta powers give way to the count that they tell."""
        if self._is_own_state:
            return True
        self._reading.used.update(f"{name}/{field}" for field in ("step", *_BETA_POWERS))
        powers = [entries.pop(field) for field in _BETA_POWERS if field in entries]
        why = "not in the checkpoint"
        if "step" not in entries and len(powers) == 2 and self._kind and self._kind.is_adam:
            first, second = (float(self._reading.new(power, now=True)) for power in powers)
            beta1, beta2 = map(float, group["betas"])
            try:
                entries["step"] = _native.paddle_step(beta1, beta2, first, second)
            except (ArgumentError, UnsupportedError) as error:
                why = str(error)
        step = entries.get("step")
        if step is None and self._kind and self._kind.counts_steps:
            hint = f"set={{{join_name(self._saved.name, 'state') + '/*/step'!r}: N}}"
            self._reading.lacks(f"{name}/step", f"{why}; {hint} gives the count")
        elif isinstance(step, StoredTensor) and any(length != 1 for length in step.shape):
            self._reading.lacks(f"{name}/step", f"saved with shape {list(step.shape)}, wanted as one number")
        else:
            return True
        return False

    def _apply_settings(self) -> None:
        while self._gained:
            self.holder.add_param_group({"params": self._gained.pop(0)["params"]})
        for optimizer in (self._optimizer, self.holder):
            for group, settings in zip(optimizer.param_groups, self._settings, strict=True):
                for field, setting in settings.items():
                    if torch.is_tensor(setting) and torch.is_tensor(group.get(field)):
                        group[field].detach().copy_(setting.reshape(group[field].shape))  # a graph may have captured it
                    else:
                        group[field] = setting

    def _plan_spans(self, holder: SpanOptimizer, wanted: list[Any], weights: dict[int, StoredTensor]) -> None:
        reading = self._reading
        sources: dict[torch.Tensor, dict[str, StoredTensor]] = {}
        steps: dict[torch.Tensor, Any] = {}
        for parameter, group, name, entries in wanted:
            dtypes = holder._state_dtypes(parameter, group)
            if not entries or (entries.keys() <= {"master"} and dtypes.keys() - {"master"}):
                steps[parameter] = None
                continue
            found = {field: entries.get(field, ABSENT) for field in dtypes}
            if found.get("master") is ABSENT:
                del found["master"]
            shape = place_of(parameter).shape
            fits = [reading.fits(f"{name}/{field}", saved, shape, dtypes[field]) for field, saved in found.items()]
            if not (self._check_step(name, entries, group) and all(fits)):
                continue
            if "master" in dtypes and id(parameter) in weights:
                found.setdefault("master", weights[id(parameter)])  # which may be wider than the parameter
            if "master" in found:
                self.mastered.add(id(parameter))
            sources[parameter] = found
            # An optimizer that keeps no count has state only once it has stepped.
            steps[parameter] = reading.new(entries.get("step", 1))

        def begin() -> None:
            self._apply_settings()
            for (parameter, found), spans in zip(sources.items(), holder._begin_load(list(sources)), strict=True):
                for field, saved in found.items():
                    reading.into_span(saved, spans[field], place_of(parameter))

        def end() -> None:
            holder._end_load({p: None if step is None else int(step) for p, step in steps.items()})
            holder._refresh_masters([parameter for parameter in sources if id(parameter) not in self.mastered])

        reading.beginnings.append(begin)
        reading.assignments.append(end)

    def _plan_stock(self, wanted: list[Any]) -> None:
        states: dict[int, dict[str, Any]] = {}
        for parameter, group, name, entries in wanted:
            keeps_master = self._is_own_state or (not self._kind and "master" in self.holder.state.get(parameter, {}))
            master = None if keeps_master else entries.pop("master", None)
            if isinstance(master, StoredTensor) and loses_precision(torch_dtype(master.dtype), parameter.dtype):
                self._reading.warn(
                    f"{self._saved.name}: {type(self.holder).__name__} keeps no fp32 masters, so the saved ones are "
                    "narrowed to the parameters; optstate's optimizers keep them"
                )
            if self._live_kind and not self._live_kind.counts_steps and entries.pop("step", None) is not None:
                self._reading.used.add(f"{name}/step")
            state = self._stock_state(parameter, group, name, entries)
            if state is not None:
                states[id(parameter)] = state
        rest = {} if type(self.holder).__module__.startswith("torch.optim.") else self._saved.rest
        self._reading.used.update(join_name(self._saved.name, key) for key in rest)
        others = self._reading.new(rest)
        self._reading.assignments.append(lambda: self._hand_over(states, others))

    def _stock_state(
        self, parameter: torch.Tensor, group: dict[str, Any], name: str, entries: dict[str, Any]
    ) -> dict[str, Any] | None:
        """The parameter's state after the load; None if it stays as it is."""
        reading, live = self._reading, self.holder.state.get(parameter, {})
        if not entries:
            return None if "step" in live and live["step"] == 0 else {}  # Adagrad makes its state at once
        required = self._live_kind.required_states(group) if self._live_kind else []
        # bitsandbytes saves some of its states in a dict of their own.
        nested = {key for entry in entries.values() if type(entry) is dict for key in entry}
        needed = required or [key for key, item in live.items() if torch.is_tensor(item) and key not in nested]
        known_problems = len(reading.problems)
        self._check_step(name, entries, group)
        state, reads = {}, []
        for field in {**entries, **dict.fromkeys(key for key in needed if key != "step")}:
            full_name, saved = join_name(name, field), entries.get(field, ABSENT)
            if isinstance(saved, InertObject):
                state[field] = self._subclass_state(full_name, saved, parameter)
                continue
            target = self._destination(parameter, field, saved, field in needed, live.get(field))
            if target is None:
                if saved is ABSENT:
                    reading.lacks(full_name)
                elif isinstance(saved, StoredTensor) and saved.shape and not is_unsharded(parameter):
                    reading.lacks(full_name, "not shaped as its sharded parameter, so where it belongs is unknown")
                reading.used.add(full_name)
                state[field] = reading.new(saved)
                continue
            held = held_by(full_name, target, None if is_dtensor(target) else place_of(parameter))
            if reading.fits(full_name, saved, held.shape, target.dtype):
                state[field] = target
                reads.append((saved, target, held))
        if len(reading.problems) > known_problems:
            return None
        for read in reads:
            reading.into_held(*read)
        return state

    def _subclass_state(self, name: str, saved: InertObject, parameter: torch.Tensor) -> Any:
        wrapper = SavedWrapper.of(saved)
        if wrapper is None:
            self._reading.lacks(
                name, f"saved as a {saved.get('module')}.{saved.get('name')}, which only a pickle makes"
            )
        elif self._live_kind or place_of(parameter).described:
            self._reading.lacks(name, f"saved as a {wrapper.class_name}, wanted as a plain tensor")
        else:
            return self._reading.like(name, saved, parameter)
        return None

    def _destination(
        self, parameter: torch.Tensor, field: str, saved: Any, needed: bool, live: Any
    ) -> torch.Tensor | None:
        """The tensor, laid out as the parameter is, that takes this state; None for a state that is not like that."""
        if field == "step" or not isinstance(saved, StoredTensor) or is_lazy(parameter):
            return None
        if is_dtensor(live):
            return live  # type: ignore[no-any-return]
        if saved.shape != place_of(parameter).shape and not (self._kind and self._kind.is_like_weight(field)):
            return None
        if torch.is_tensor(live) and live.shape == parameter.shape and not is_wrapper(live):
            return live
        dtype = torch_dtype(saved.dtype)
        if dtype.is_floating_point and (self._kind or (needed and not self._is_own_state)):
            dtype = parameter.dtype
        if is_wrapper(parameter):
            return torch.empty(parameter.shape, dtype=dtype, device=parameter.device)
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)

    def _hand_over(self, states: dict[int, dict[str, Any]], others: dict[str, Any]) -> None:
        """Goes through load_state_dict, so that the optimizer's hooks and its own conversions run."""
        holder = self.holder
        self._apply_settings()
        parameters = parameters_of(holder)
        indices = {id(parameter): i for i, parameter in enumerate(parameters)}
        by_index = {i: states.get(id(p), holder.state.get(p)) for i, p in enumerate(parameters)}
        for state in states.values():
            if "step" in state and self._kind and self._kind.counts_steps:
                step = torch.as_tensor(state["step"], device="cpu").reshape(())
                state["step"] = step if step.is_floating_point() else step.float()
            elif "step" in state and type(holder).__module__.startswith("deepspeed."):
                state["step"] = int(state["step"])
        live_groups = list(holder.param_groups)
        groups = [group | {"params": [indices[id(p)] for p in group["params"]]} for group in live_groups]
        if (
            type(holder).load_state_dict is torch.optim.Optimizer.load_state_dict
            and not holder._optimizer_load_state_dict_pre_hooks
        ):
            for group in groups:  # PyTorch searches the list for each state
                group["params"] = _as_range(group["params"])
        kept = {i: state for i, state in by_index.items() if state}
        holder.load_state_dict({**others, "state": kept, "param_groups": groups})
        # It copies the groups, and casts every state to its parameter's dtype, whatever the optimizer had chosen.
        for old, new in zip(live_groups, holder.param_groups, strict=True):
            new.update({field: setting for field, setting in old.items() if torch.is_tensor(setting)})
        for i, state in kept.items():
            loaded = holder.state[parameters[i]]
            loaded.update(
                {field: _uncast(state[field], loaded[field]) for field in state.keys() & loaded.keys() - {"step"}}
            )


def _as_range(indices: list[int]) -> list[int] | range:
    whole = range(indices[0], indices[-1] + 1) if indices else range(0)
    return whole if list(whole) == indices else indices


def _uncast(given: Any, cast: Any) -> Any:
    """`given` on the devices of `cast`, which is what load_state_dict made of it. That garbles a string, too."""
    if torch.is_tensor(given) and torch.is_tensor(cast):
        return cast if cast.dtype == given.dtype else given.to(cast.device)
    if type(given) is not type(cast):
        return cast
    if type(given) is dict and given.keys() == cast.keys():
        return {key: _uncast(item, cast[key]) for key, item in given.items()}
    if type(given) in (list, tuple) and len(given) == len(cast):
        return type(given)(map(_uncast, given, cast))
    return given if isinstance(given, str) else cast

"""The library's view of the parameters that have gradients, kept for as long as nothing about them changes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from optstate._native import optim
from optstate.torch._core import staging
from optstate.torch._core.placement import PLAIN, is_dtensor, local_tensor
from optstate.torch._optim.runners import DirectRunner, Entry, StagedRunner

_ACCESSORS = (
    *(getattr(torch.Tensor, name) for name in ("data_ptr", "is_contiguous", "grad", "dtype", "nbytes")),
    getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
)


class Tensors(NamedTuple):
    """The parameters that have gradients, and the local tensors of both, in row-major order."""

    parameters: list[torch.Tensor]
    weights: list[torch.Tensor]
    grads: list[torch.Tensor]
    copied: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()  # a weight in another order, and its stand-in

    @staticmethod
    def of(listed: Sequence[torch.Tensor]) -> "Tensors":
        parameters = [parameter for parameter in listed if parameter.grad is not None]
        originals = list(map(local_tensor, parameters))
        weights = [weight.contiguous() for weight in originals]
        copied = [pair for pair in zip(originals, weights, strict=True) if pair[0] is not pair[1]]
        return Tensors(parameters, weights, list(map(_local_grad, parameters)), copied)

    def write_back(self) -> None:
        for weight, stand_in in self.copied:
            weight.copy_(stand_in)
        torch.autograd.graph.increment_version(self.parameters)


def _local_grad(parameter: Any) -> torch.Tensor:
    grad = parameter.grad
    if is_dtensor(grad) and grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    local = local_tensor(grad)
    return (local if local.layout == torch.strided else local.to_dense()).contiguous()


def _layouts(tensors: Tensors) -> list[object]:
    every = (*tensors.weights, *tensors.grads)
    return [*map(id, tensors.parameters), *((tensor.dtype, tensor.shape, tensor.device) for tensor in every)]


def _overlap(weights: Sequence[torch.Tensor]) -> bool:
    """Whether two parameters share memory. One thread then steps them in turn, as torch.optim does."""
    spans = sorted((weight.data_ptr(), weight.nbytes) for weight in weights if weight.numel())
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))


def _flatten(mappings: Sequence[Mapping[Any, Any]]) -> list[Any]:
    return [each for mapping in mappings for item in mapping.items() for each in item]


class Binding:
    """It holds an alias of each tensor whose address it compares, so an equal address means the same memory."""

    def __init__(
        self,
        listed: list[torch.Tensor],
        tensors: Tensors,
        entries: Sequence[Entry],
        state: Mapping[Any, dict[str, Any]],
        conditions: object,
    ) -> None:
        self.staged = staging.step_needs_staging(tensors.weights)
        devices = {weight.device for weight in tensors.weights}
        self.runner = StagedRunner(entries, devices) if self.staged else DirectRunner(entries)
        self._conditions, self._listed, self._parameters = conditions, listed, tensors.parameters
        self._layouts = _layouts(tensors)
        self._state_items = _flatten([state])
        self._entries = [state[parameter] for parameter in tensors.parameters]
        self._entry_items = _flatten(self._entries)
        self._arrays = [array for entry in entries for array in entry.arrays if isinstance(array, torch.Tensor)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._arrays))
        self._aliases = [tensor.detach() for tensor in (*self._arrays, *(each["step"] for each in self._entries))]
        self._facts: tuple[list[Any], list[Any]] | None = None

    def holds(self, groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any], conditions: object) -> bool:
        """Whether the optimizer has the same parameters, and the same state in the same memory."""
        return (
            conditions == self._conditions
            and optim.hold_same_objects([group["params"] for group in groups], self._listed)
            and optim.hold_same_objects([state], self._state_items)
            and optim.hold_same_objects(self._entries, self._entry_items)
            and optim.have_addresses(self._arrays, self._addresses, _ACCESSORS)
        )

    def fits(self, tensors: Tensors) -> bool:
        return _layouts(tensors) == self._layouts

    def bind(self, tensors: Tensors) -> None:
        self.runner.bind(tensors.weights, tensors.grads)
        self.overlaps = not self.staged and _overlap(tensors.weights)
        self._facts, self._weight_aliases = None, []
        plain = {type(parameter) for parameter in self._listed} <= set(PLAIN)
        if plain and not self.staged and not tensors.copied:
            self._weight_aliases = [weight.detach() for weight in tensors.weights]
            addresses = {id(weight): weight.data_ptr() for weight in tensors.weights}
            layouts = [(grad.dtype, grad.nbytes) for grad in tensors.grads]
            self._facts = list(map(addresses.get, map(id, self._listed))), layouts

    def bind_as_before(self) -> Tensors | None:
        """The usual case, in one sweep: plain contiguous CPU tensors, of which only the gradients have moved."""
        if self._facts is None or not isinstance(self.runner, DirectRunner):
            return None
        grads = optim.bind_gradients(self.runner.table, self._listed, self._facts, _ACCESSORS)
        return None if grads is None else Tensors(self._parameters, self._parameters, grads)

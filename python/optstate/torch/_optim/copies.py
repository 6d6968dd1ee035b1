"""How many ranks measure the same elements, which the norm must count once."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch

from optstate._errors import MismatchError
from optstate.torch._core.placement import place_of
from optstate.torch._core.ranks import Grid, digest
from optstate.torch._optim.binding import Tensors

SAMPLE_ELEMS = 64
_SUMMED_ELEMS = 1 << 20  # PyTorch widens all that it sums at once

Slot = tuple[float, int]  # a stage, and a position in its optimizer


def sample_digest(tensors: Iterable[torch.Tensor]) -> float:
    """It waits once for each device, not for each tensor."""
    samples: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        sample = tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLE_ELEMS + 1]
        samples[tensor.device].append(sample.to(torch.float32, copy=True))
    return digest(b"".join(torch.cat(each).cpu().numpy().tobytes() for each in samples.values()))


def count_holders(stage: Grid, parameters: Sequence[torch.Tensor]) -> list[int]:
    """For each parameter, how many ranks hold the same box of it as this one."""
    places = [place_of(parameter) for parameter in parameters]
    if stage.exchange([digest([place.shape for place in places])]).unique().numel() > 1:
        raise MismatchError(
            "the ranks' optimizers hold parameters of different global shapes, as pipeline stages do; to clip by the "
            "norm over all of them, pass norm_group=, the process group that has a rank of each stage"
        )
    own = [digest(place.runs) for place in places]
    counts: list[int] = (stage.exchange(own) == torch.tensor(own, dtype=torch.float64, device="cpu")).sum(0).tolist()
    return counts


class Holding(NamedTuple):
    """A rank's box of one parameter that has a gradient."""

    stage: float
    position: int
    shape: float  # digests of the global shape, of the box, and of a sample of the weight and the gradient
    box: float
    sample: float
    weight_sum: int  # of all elements' bits, so the boxes' sums add up to the parameter's however it is cut
    grad_sum: int
    is_uniform: bool
    is_zero: bool
    shards: int  # the rank measures one of this many parts of the box


def _is_uniform(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 1 and bool(tensor.amin() == tensor.amax())


def _sum_of_bits(tensor: torch.Tensor) -> int:
    words = tensor.detach().reshape(-1).view(torch.int32 if tensor.element_size() == 4 else torch.int16)
    return sum(int(part.sum(dtype=torch.int64)) for part in words.split(_SUMMED_ELEMS))


def holdings(stage: float, shards: int, tensors: Tensors) -> list[Holding]:
    found = []
    for position, parameter, weight, grad in zip(
        tensors.positions, tensors.parameters, tensors.weights, tensors.grads, strict=True
    ):
        if weight.numel():
            place = place_of(parameter)
            digests = digest(place.shape), digest(place.runs), sample_digest([weight, grad])
            sums, is_uniform = (_sum_of_bits(weight), _sum_of_bits(grad)), _is_uniform(weight) and _is_uniform(grad)
            found.append(Holding(stage, position, *digests, *sums, is_uniform, not grad.any(), shards))
    return found


def _identities(parameters: Mapping[Slot, Sequence[Holding]]) -> dict[Slot, Hashable]:
    """Equal for the parameters of different stages that have the same weight and gradient, and so are one."""
    contents, totals = {}, {}
    layouts, evidence = defaultdict(set), defaultdict(list)
    for slot, boxes in parameters.items():
        contents[slot] = frozenset((each.box, each.sample, each.weight_sum, each.grad_sum) for each in boxes)
        if not all(each.is_uniform for each in boxes):
            totals[slot] = boxes[0].shape, sum(each.weight_sum for each in boxes), sum(each.grad_sum for each in boxes)
            layouts[totals[slot]].add(frozenset(each.box for each in boxes))
            evidence[slot[0]].append(contents[slot])
    stages = {stage: frozenset(held) for stage, held in evidence.items()}
    identities: dict[Slot, Hashable] = {}
    earlier: Counter[Hashable] = Counter()  # equal parameters of one stage are still two
    for slot, content in contents.items():
        identity: Hashable
        if slot not in totals:  # uniform tensors may be equal by chance, unless the rest of their stages is too
            identity = content, stages.get(slot[0], slot[0])
        else:  # only the sums can be compared between different cuts
            identity = totals[slot] if len(layouts[totals[slot]]) > 1 else content
        identities[slot] = identity, earlier[slot[0], identity]
        earlier[slot[0], identity] += 1
    return identities


def count_copies(own: Iterable[Holding], of_all_ranks: Iterable[Holding]) -> dict[int, int]:
    """By position, how many times the ranks measure this rank's box between them.

    A parameter whose gradient is zero is left out: it cannot be told from another yet, and adds nothing.
    """
    boxes: dict[Slot, dict[float, Holding]] = defaultdict(dict)
    measured: dict[tuple[float, int, float], Fraction] = defaultdict(Fraction)
    for each, count in sorted(Counter(of_all_ranks).items()):
        boxes[each.stage, each.position].setdefault(each.box, each)
        measured[each.stage, each.position, each.box] += Fraction(count, each.shards)
    parameters = {
        slot: list(held.values()) for slot, held in boxes.items() if not all(each.is_zero for each in held.values())
    }
    identities = _identities(parameters)
    in_stage = {slot: measured[(*slot, held[0].box)] for slot, held in parameters.items()}
    in_all: dict[Hashable, Fraction] = defaultdict(Fraction)
    for slot, identity in identities.items():
        in_all[identity] += in_stage[slot]
    return {
        each.position: int(measured[(*slot, each.box)] + in_all[identities[slot]] - in_stage[slot])
        for each in own
        if (slot := (each.stage, each.position)) in parameters
    }

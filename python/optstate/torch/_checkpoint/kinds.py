"""Which algorithm a live or a saved optimizer runs."""

from collections.abc import Collection
from typing import Any

from optstate.torch._core.protocols import SpanOptimizer

# The first of these that is a state's name or a group's field tells the algorithm.
_TELLTALES = {
    "max_coeff": "lamb",
    "momentum_decay": "nadam",
    "exp_inf": "adamax",
    "acc_delta": "adadelta",
    "centered": "rmsprop",
    "lambd": "asgd",
    "etas": "rprop",
    "beta2_decay": "adafactor",
    "ns_steps": "muon",
    "history_size": "lbfgs",
    "sum": "adagrad",
    "lr_decay": "adagrad",
    "dampening": "sgd",
    "momentum_buffer": "sgd",
    "exp_avg_sq": "adam",
    "exp_avg": "lion",
}
KNOWN = {*_TELLTALES.values(), "adamw", "radam"}
ELEMENTWISE = KNOWN - {"adafactor", "lbfgs"}  # each state but a scalar has its parameter's shape
_MOMENTS = {
    **dict.fromkeys(("adam", "adamw", "radam", "nadam", "lamb"), ("exp_avg", "exp_avg_sq")),
    "adagrad": ("sum",),
    "lion": ("exp_avg",),
}
COUNTING = ELEMENTWISE - {"sgd", "lion", "muon"}  # the step count enters the update


def is_stock(optimizer: Any) -> bool:
    """Whether its update is one of PyTorch's own."""
    bases = type(optimizer).__mro__
    return any(base.__module__.startswith("torch.optim.") and base.__name__ != "Optimizer" for base in bases)


def live_kind(optimizer: Any) -> str:
    if isinstance(optimizer, SpanOptimizer):
        return optimizer._kind()
    names = [base.__name__.lower() for base in type(optimizer).__mro__]
    kind = next((name for name in names if name in KNOWN), names[0])
    decoupled = any(group.get("decoupled_weight_decay") for group in optimizer.param_groups)
    return "adamw" if kind == "adam" and decoupled else kind


def _saved_kind(recorded: str | None, groups: list[dict[str, Any]], states: Collection[str]) -> tuple[str | None, bool]:
    """The algorithm, and whether it is certain: files seldom tell Adam from AdamW."""
    fields = {key: item for group in groups for key, item in group.items()}
    kind = recorded if recorded in KNOWN else None
    if kind is None:
        kind = next((told for key, told in _TELLTALES.items() if key in fields or key in states), None)
        if (
            kind in ("adam", None)
            and fields.keys() >= {"decoupled_weight_decay", "capturable"}
            and "amsgrad" not in fields
        ):
            return "radam", True
        kind = kind or ("adam" if "amsgrad" in fields else None)
    if kind in ("adam", "adamw") and "decoupled_weight_decay" in fields:
        return "adamw" if any(group.get("decoupled_weight_decay") for group in groups) else "adam", True
    return kind, recorded in KNOWN or kind != "adam"


def _family(kind: str) -> str:
    """Classes from other packages go by their names: FusedAdam and AdamW8bit keep Adam's state."""
    if kind in KNOWN and kind != "adamw":
        return kind
    return next((family for family in ("adagrad", "adam", "lamb", "lion", "sgd") if family in kind), kind)


def clashing_kind(live: str, recorded: str | None, groups: list[dict[str, Any]], states: Collection[str]) -> str | None:
    """The saved algorithm, if it is known to be another than the live one."""
    if recorded is not None and _family(recorded) != _family(live):
        return recorded
    saved, certain = _saved_kind(recorded, groups, states)
    if saved is None or live == saved or _family(live) not in KNOWN:
        return None
    if _family(live) == _family(saved):
        decays = any(group.get("weight_decay", True) for group in groups or [{}])
        return saved if certain and decays and live in KNOWN else None  # without decay, Adam and AdamW are one
    return saved if certain or _family(live) not in ("radam", "lamb") else None


def required_states(kind: str, group: dict[str, Any]) -> list[str]:
    """What a parameter that has stepped must have, besides `step`."""
    names = list(_MOMENTS.get(kind, ()))
    if kind in ("adam", "adamw") and group.get("amsgrad"):
        names.append("max_exp_avg_sq")
    if kind == "sgd" and group.get("momentum"):
        names.append("momentum_buffer")
    return names

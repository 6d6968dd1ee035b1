"""transformers and PEFT save weights under other names than their live models have. The library maps them back."""

from optstate import _native
from optstate._errors import ArgumentError, MismatchError
from optstate._native import training
from optstate._values import encode_name
from optstate.torch._checkpoint.objects import ModuleView


def _model_types(view: ModuleView) -> tuple[str, ...]:
    types = (getattr(vars(child).get("config"), "model_type", None) for child in view.children.values())
    return tuple({kind for kind in types if isinstance(kind, str)})


def _adapters(view: ModuleView) -> tuple[tuple[str, str], ...]:
    """The name and the method of each."""
    for child in view.children.values():
        members = vars(child)
        if isinstance(configs := members.get("_peft_config") or members.get("peft_config"), dict):
            methods = {name: getattr(config, "peft_type", None) for name, config in configs.items()}
            return tuple((str(name), str(getattr(method, "value", method))) for name, method in methods.items())
    return ()


def fit_model(handle: _native.State, branch: str, view: ModuleView) -> bool:
    """Gives a saved model the names of the live one. Returns whether the tree changed.

    An adapter's file has no base model, so the frozen rest leaves `view`.
    """
    types, adapters = _model_types(view), _adapters(view)
    if not (types or adapters):
        return False
    try:
        is_changed, of_base = training.fit_model(handle, encode_name(branch), tuple(view.keys), types, adapters)
    except ArgumentError as error:
        raise MismatchError(*error.args) from None
    for key in of_base:
        if not getattr(view.state_dict[view.keys[key]], "requires_grad", False):
            del view.keys[key]
    return is_changed

"""Which parts of a module run code of their own in load_state_dict, and the versions that such code asks for."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from optstate.torch._checkpoint.objects import ModuleView, plain_name

VERSIONS = "module_versions"  # the attribute of a module's first tensor that has its state_dict()'s _metadata
UNVERSIONED = {"version": 1}
# These rename keys as plain_name does, or put FSDP2's shards back. Neither is needed for a load in place.
_WRAPPER_PACKAGES = ("torch.distributed.", "torch._dynamo.", "optstate.")


def _is_own_code(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)  # as PyTorch wraps a pre-hook
    hook = getattr(hook, "func", hook)
    return not (getattr(hook, "__module__", None) or "").startswith(_WRAPPER_PACKAGES)


def is_norm(module: nn.Module) -> bool:
    """Its loading code only supplies the counter that an old file lacks."""
    return type(module)._load_from_state_dict is _NormBase._load_from_state_dict


def edits_entries(module: nn.Module) -> bool:
    """Whether it sees the entries under it before they are copied."""
    method = getattr(module._load_from_state_dict, "__func__", module._load_from_state_dict)
    if method is not nn.Module._load_from_state_dict and not is_norm(module) and _is_own_code(method):
        return True
    return bool(module._load_state_dict_pre_hooks) and any(
        map(_is_own_code, module._load_state_dict_pre_hooks.values())
    )


def edits_report(module: nn.Module) -> bool:
    """Whether it may excuse missing and unexpected keys."""
    return any(map(_is_own_code, module._load_state_dict_post_hooks.values()))


def replaces_load(module: nn.Module) -> bool:
    method = getattr(module.load_state_dict, "__func__", module.load_state_dict)
    return method is not nn.Module.load_state_dict and _is_own_code(method)


def versions_of(view: ModuleView) -> dict[str, Any]:
    """By plain name. It is saved even if empty: a later version of a class asks what this one was."""
    return {
        plain_name(view.module, path): entry
        for path, entry in getattr(view.state_dict, "_metadata", {}).items()
        if entry != UNVERSIONED and not (path in view.children and is_stock_norm(view.children[path]))
    }


def is_stock_norm(module: nn.Module) -> bool:
    return is_norm(module) and module._version == _NormBase._version and not edits_entries(module)

"""The only access to torch's private names, which any release may rename.

A name is resolved at its first use, never on import. The compiler raises `UnsupportedError` if one
is missing, and the code that both engines share has a default for each name that it uses.
"""

import pkgutil
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from rnn_track.errors import UnsupportedError

FORWARD_AD_LOCK = threading.RLock()
"""Held around `torch.func.jvp`, because torch's forward-mode level is process-wide."""


@cache
def find_private_name(path: str) -> Any:
    """Return the object at `path`, in the form "module:attribute", or None if it is missing."""
    try:
        return pkgutil.resolve_name(path)
    except ImportError, AttributeError:
        return None


def load_private_name(path: str) -> Any:
    """Return the object at `path`, or raise `UnsupportedError` if it is missing."""
    if (value := find_private_name(path)) is None:
        raise _make_missing_name_error(path.replace(":", "."))
    return value


def get_private_attribute(owner: Any, name: str) -> Any:
    """Return the attribute `name` of a torch object, or raise `UnsupportedError`."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _make_missing_name_error(f"{type(owner).__name__}.{name}") from None


def is_registered_operation(target: Any) -> bool:
    """Return whether `target` is an overload in `torch.ops`, such as `aten.add.Tensor`."""
    return isinstance(target, load_private_name("torch:_ops.OpOverload"))


def get_tensor_version(tensor: torch.Tensor) -> int:
    """Return the counter that each in-place change of `tensor` increments."""
    return 0 if tensor.is_inference() else get_private_attribute(tensor, "_version")


def disable_function_modes() -> AbstractContextManager[Any]:
    """Return a context whose torch calls bypass each `TorchFunctionMode`, if torch provides one."""
    return (find_private_name("torch:_C.DisableTorchFunction") or nullcontext)()


def is_function_transform_active() -> bool:
    """Return whether forward-mode AD or a `torch.func` transform is known to be active."""
    with FORWARD_AD_LOCK:
        dual_level = getattr(torch.autograd.forward_ad, "_current_level", -1)
    peek_transform = find_private_name("torch:_C._functorch.peek_interpreter_stack")
    return dual_level >= 0 or bool(peek_transform and peek_transform())


def _make_missing_name_error(name: str) -> UnsupportedError:
    return UnsupportedError(f"the compiler needs {name}, which torch {torch.__version__} lacks")

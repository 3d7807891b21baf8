"""Keep the values of a function's captured scalar tensors out of its trace.

Torch converts a tensor that is passed as a number, as in `x.clamp(0, self.top)` or
`torch.tensor([self.a, 1])`, and the graph would freeze that number. `CallRecorder` cannot detect
such a conversion.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from rnn_track.compiler.torch_internals import load_private_name

PYTHON_CONVERSIONS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.item}
PYTHON_CONVERSIONS |= {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}
PYTHON_CONVERSIONS |= {Tensor.equal, torch.equal, Tensor.allclose, torch.allclose}
"""The explicit conversions. `CallRecorder` records them, and the uses of their results."""

AUTOGRAD_FUNCTIONS = {torch.autograd.grad, Tensor.backward, Tensor.register_hook}
_ALIAS = torch.ops.aten.alias.default


class CapturedScalarMode(TorchFunctionMode):
    """Passes torch an alias of each captured scalar, which has no data during tracing."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in PYTHON_CONVERSIONS or func in AUTOGRAD_FUNCTIONS or _is_attribute_access(func):
            return func(*args, **kwargs)
        return func(
            *_alias_scalars(args), **{key: _alias_scalars(value) for key, value in kwargs.items()}
        )


def remove_constant_aliases(module: fx.GraphModule) -> None:
    """Remove the aliases that `CapturedScalarMode` inserted into the graph."""
    for node in module.graph.find_nodes(op="call_function", target=_ALIAS):
        if node.args[0].op == "get_attr":
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def _is_attribute_access(func: Any) -> bool:
    return getattr(func, "__name__", "") in ("__get__", "__set__")


def _alias_scalars(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_fake = load_private_name("torch._subclasses.fake_tensor:is_fake")
        return _ALIAS(value) if not is_fake(value) and value.numel() == 1 else value
    if type(value) in (list, tuple):
        return type(value)(map(_alias_scalars, value))
    if isinstance(value, slice):
        return slice(*_alias_scalars((value.start, value.stop, value.step)))
    return value

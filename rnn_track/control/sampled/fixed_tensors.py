"""Detection of changes to the tensors whose values a compiled system cannot reread."""

import torch
from torch import nn

from rnn_track.control.sampled.state_space import DeadTimeModel
from rnn_track.errors import InputError
from rnn_track.networks import Features


class FixedTensors:
    """The values at compilation of each `get_fixed_tensors` within `system`."""

    def __init__(self, system: nn.Module) -> None:
        fixed_ids = {
            id(tensor)
            for module in system.modules()
            if isinstance(module, DeadTimeModel | Features)
            for tensor in module.get_fixed_tensors()
        }
        self._tensors = [
            (name, tensor, tensor.detach().clone())
            for name, tensor in (*system.named_parameters(), *system.named_buffers())
            if id(tensor) in fixed_ids
        ]

    def check_unchanged(self) -> None:
        """Raise `InputError` if one of the tensors has another value now."""
        for name, tensor, compiled_value in self._tensors:
            if not torch.equal(tensor, compiled_value):
                raise InputError(
                    f"{name} has changed, and the compiled code depends on its value at "
                    "construction. Construct the controller or the loop again"
                )

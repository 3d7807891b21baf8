"""Run a single loop on a GPU, with the torchdiffeq engine."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.control import ClosedLoop
from rnn_track.control.inputs import StateDict
from rnn_track.errors import ArgumentError
from rnn_track.solve import Past
from rnn_track.validation import check_choice


def check_device(name: Any) -> torch.device:
    """Return the argument `device` as a torch device, if it is available."""
    if check_choice("device", name, ("cpu", "cuda")) == "cuda" and not torch.cuda.is_available():
        raise ArgumentError(
            "device", "must be cpu here: device=cuda needs a GPU and a CUDA build of torch"
        )
    return torch.device(name)


class DeviceField:
    """A copy of `loop` on `device`, as a vector field. The original stays on the CPU for reports.

    Unlike `Module.to`, it also moves tensors that are plain attributes, keeps shared tensors
    shared, and makes `device` the default for new tensors such as `torch.arange(n)`.
    """

    def __init__(self, loop: ClosedLoop, device: torch.device) -> None:
        self.device = device
        copies_by_id = {}
        for module in loop.modules():
            for value in (
                *vars(module).values(),
                *module.buffers(recurse=False),
                *module.parameters(recurse=False),
            ):
                if isinstance(value, Tensor):
                    tensor = value.detach().to(device)
                    is_parameter = type(value) is nn.Parameter
                    copies_by_id[id(value)] = nn.Parameter(tensor) if is_parameter else tensor
        for feature_map in loop.network.maps.values():
            for tensor in feature_map.get_fixed_tensors():  # Python reads them at each evaluation
                copies_by_id.pop(id(tensor), None)
        self.loop = copy.deepcopy(loop, copies_by_id)
        self.observe = self._bind_device(self.loop.observe)
        if hasattr(loop, "diffusion"):
            self.diffusion = self._bind_device(self.loop.diffusion)

    def __call__(self, t: Tensor, state: StateDict, past: Past) -> StateDict:
        with self.device:
            return self.loop(t, state, past)

    def get_solver_options(self, **overrides: Any) -> dict[str, Any]:
        """Return the loop's keywords of `Solver`, with events that run on the device."""
        events = [
            replace(
                event,
                reset=event.reset and self._bind_device(event.reset),
                condition=event.condition and self._bind_device(event.condition),
            )
            for event in self.loop.events
        ]
        return self.loop.get_solver_options(**overrides) | {"events": events}

    def _bind_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_on_device(t: Tensor, state: StateDict, past: Past) -> Any:
            with self.device:
                return function(t, state, past)

        return call_on_device

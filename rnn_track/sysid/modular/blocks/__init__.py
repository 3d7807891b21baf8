"""The blocks of a diagram. The interpreter is traced from these equations.

Inside the equations time is counted in samples, and a signal's value at sample k is its left limit,
just before the inputs change. Where possible a block has unit gain, so gains commute with it.
"""

from rnn_track.sysid.modular.blocks.base import BLOCKS, DiagramBlock, ParameterSpec, Tensors
from rnn_track.sysid.modular.blocks.curves import (
    DeadZone,
    Friction,
    Gain,
    Offset,
    Saturation,
    SummingJunction,
    Tanh,
    Threshold,
    WindowComparator,
)
from rnn_track.sysid.modular.blocks.dynamic import (
    Backlash,
    DeadTime,
    Integrator,
    RateLimiter,
    Relay,
    Stop,
)
from rnn_track.sysid.modular.blocks.linear import FirstOrder, SecondOrder, ThirdOrder

__all__ = [
    "BLOCKS",
    "Backlash",
    "DeadTime",
    "DeadZone",
    "DiagramBlock",
    "FirstOrder",
    "Friction",
    "Gain",
    "Integrator",
    "Offset",
    "ParameterSpec",
    "RateLimiter",
    "Relay",
    "Saturation",
    "SecondOrder",
    "Stop",
    "SummingJunction",
    "Tanh",
    "Tensors",
    "ThirdOrder",
    "Threshold",
    "WindowComparator",
]

"""Memoryless blocks. The keyword arguments of each are the parameters in its equation."""

import torch
from torch import Tensor, nn

from rnn_track.sysid.modular.blocks.base import CENTRE, DiagramBlock, ParameterSpec, Tensors


class StaticBlock(DiagramBlock):
    """A block whose output depends only on the present input."""

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        raise NotImplementedError

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        return cls.evaluate_curve(x, *coefficients), []


def clip_signal(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    x = torch.where(x < low, low, x)
    return torch.where(x > high, high, x)


def compute_soft_sign(x: Tensor, softness: Tensor) -> Tensor:
    """Return sign x, with a linear ramp over ±`softness`."""
    return (x / (softness + 1e-100)).clamp(-1.0, 1.0)


class SummingJunction(nn.Module):
    """y = a + b."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class Gain(StaticBlock):
    """y = gain · x."""

    kind = "gain"
    parameter_specs = (ParameterSpec("gain", "gain"),)

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        return coefficients[0] * x


class Offset(StaticBlock):
    """y = x + offset."""

    kind = "offset"
    parameter_specs = (ParameterSpec("offset", "level"),)

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        return x + coefficients[0]


class Threshold(StaticBlock):
    """y = 1 if x is above `centre`, and 0 if it is below."""

    kind = "threshold"
    parameter_specs = (CENTRE,)
    is_discontinuous = True
    is_dimensionless = True

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        centre, softness = coefficients
        return 0.5 + 0.5 * compute_soft_sign(x - centre, softness)


class WindowComparator(StaticBlock):
    """y = 1 if x is within `centre` ± `width`, and 0 otherwise."""

    kind = "window"
    parameter_specs = (ParameterSpec("width", "amplitude"), CENTRE)
    is_discontinuous = True
    is_dimensionless = True

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        width, centre, softness = coefficients
        return 0.5 + 0.5 * compute_soft_sign(width - (x - centre).abs(), softness)


class Saturation(StaticBlock):
    """y = clip(x, centre − limit, centre + limit)."""

    kind = "saturation"
    parameter_specs = (ParameterSpec("limit", "amplitude"), CENTRE)

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        limit, centre = coefficients
        return clip_signal(x, centre - limit, centre + limit)


class DeadZone(StaticBlock):
    """y = x − clip(x, centre − width, centre + width)."""

    kind = "dead_zone"
    parameter_specs = (ParameterSpec("width", "amplitude"), CENTRE)

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        return x - Saturation.evaluate_curve(x, *coefficients)


class Friction(StaticBlock):
    """Viscous and Coulomb friction at the velocity x: y = x + coulomb · sign x."""

    kind = "friction"
    parameter_specs = (ParameterSpec("coulomb", "amplitude"),)
    is_discontinuous = True

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        coulomb, softness = coefficients
        return x + coulomb * compute_soft_sign(x, softness)


class Tanh(StaticBlock):
    """y = limit · tanh((x − centre) / limit)."""

    kind = "tanh"
    parameter_specs = (ParameterSpec("limit", "amplitude"), CENTRE)

    @staticmethod
    def evaluate_curve(x: Tensor, *coefficients: Tensor) -> Tensor:
        limit, centre = coefficients
        return limit * torch.tanh((x - centre) / limit)

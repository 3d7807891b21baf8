"""Linear blocks of first to third order. The keyword arguments of each are its parameters."""

import math

import torch
from torch import Tensor

from rnn_track.sysid.modular.blocks.base import LEAD, DiagramBlock, ParameterSpec, Tensors


class LinearBlock(DiagramBlock):
    """y = (1 + lead·s) w with (1 + a₁s + … + aₙsⁿ) w = x, exact for zero- and first-order holds.

    The state is w, its derivatives and the previous input. Its deviation from the steady response
    to the current ramp is multiplied by exp(A) in each sample.
    """

    is_smoothing = True
    has_fading_memory = True

    @staticmethod
    def compute_denominator(*values: Tensor) -> Tensors:
        """Return a₁ … aₙ for the parameters other than `lead`."""
        raise NotImplementedError

    @classmethod
    def compute_coefficients(cls, mode: Tensor, values: Tensors) -> Tensors:
        *pole_parameters, lead = values
        a = cls.compute_denominator(*pole_parameters)
        return [mode, a[0], lead, 1 / pole_parameters[0], *_compute_transition_matrix(a)]

    @classmethod
    def compute_initial_state(cls, coefficients: Tensors, x: Tensor, offsets: Tensors) -> Tensors:
        bandwidth = coefficients[3]
        w = x + offsets[0]
        return [w, *(offset * bandwidth**i for i, offset in enumerate(offsets) if i), x]

    @classmethod
    def compute_step(
        cls, coefficients: Tensors, state: Tensors, x: Tensor
    ) -> tuple[Tensor, Tensors]:
        is_continuous, ramp_delay, lead, bandwidth, *transition = coefficients
        n = cls.state_count
        slope = is_continuous * (x - state[-1])
        steady = [x - ramp_delay * slope, slope][:n]
        deviation = [state[0] - steady[0] + slope, state[1] - slope, state[-2]][:n]
        w = []
        for i in range(n):
            terms = [transition[n * i + j] * deviation[j] for j in range(n)] + steady[i : i + 1]
            w.append(sum(terms[1:], terms[0]))
        derivative = w[1] if n > 1 else bandwidth * (x - w[0])
        return w[0] + lead * derivative, [*w, x]


def _compute_transition_matrix(a: Tensors, squaring_count: int = 10) -> Tensors:
    """Return the entries of exp(A) for the companion matrix of `a`, by scaling and squaring."""
    n = len(a)
    zero = torch.zeros_like(a[0])
    if n == 1:
        return [torch.exp(-1 / a[0])]

    def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
        return (left[:, :, None] * right).sum(1)

    one = zero + 1
    shift_rows = [one if j == i + 1 else zero for i in range(n - 1) for j in range(n)]
    entries = torch.stack([*shift_rows, *(-value / a[-1] for value in (one, *a[:-1]))])
    scaled = math.ldexp(1, -squaring_count) * entries.reshape(n, n, *zero.shape)
    square = multiply_matrices(scaled, scaled)
    # Squaring exp − I, not exp, preserves the precision of the slow modes.
    expm1 = scaled + square / 2 + multiply_matrices(square, scaled) / 6
    for _ in range(squaring_count):
        expm1 = 2 * expm1 + multiply_matrices(expm1, expm1)
    flat = expm1.reshape(n * n, *zero.shape)
    return [flat[i] if i % (n + 1) else flat[i] + 1 for i in range(n * n)]


class FirstOrder(LinearBlock):
    """The transfer function (1 + lead·s) / (1 + time·s)."""

    kind = "first_order"
    parameter_specs = (ParameterSpec("time", "time"), LEAD)
    state_count = 1

    @staticmethod
    def compute_denominator(*values: Tensor) -> Tensors:
        return values


class SecondOrder(LinearBlock):
    """The transfer function (1 + lead·s) / (1 + 2·damping·time·s + time²s²)."""

    kind = "second_order"
    state_count = 2
    parameter_specs = ParameterSpec("time", "time"), ParameterSpec("damping", "damping"), LEAD

    @staticmethod
    def compute_denominator(*values: Tensor) -> Tensors:
        time, damping = values
        return [2 * damping * time, time * time]


class ThirdOrder(LinearBlock):
    """The transfer function of `SecondOrder`, times 1 / (1 + lag·s)."""

    kind = "third_order"
    state_count = 3
    parameter_specs = (
        ParameterSpec("time", "time"),
        ParameterSpec("damping", "damping"),
        ParameterSpec("lag", "time"),
        LEAD,
    )

    @staticmethod
    def compute_denominator(*values: Tensor) -> Tensors:
        a1, a2 = SecondOrder.compute_denominator(*values[:2])
        lag = values[2]
        return [a1 + lag, a2 + a1 * lag, a2 * lag]

"""The plants on which the defaults of `feedforward` and `least_squares` were chosen."""

import torch
from torch import Tensor, nn

from rnn_track.solve import Past


class DelayedPendulum(nn.Module):
    """The README's plant: q̈ = −9.8 sin q − 0.5 q̇(t − 0.5) + u."""

    history = (0.5, 0.0)
    order = 2

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        angle, speed = x
        return torch.stack([speed, -9.8 * angle.sin() - 0.5 * past(0.5)[1] + u[0]])


class WingRock(nn.Module):
    """The roll of a delta wing: unstable at rest, with damping that depends on |q| and |q̇|."""

    history = (0.5, 0.0)
    order = 2

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        roll, roll_rate = x
        damping = 0.6918 - 0.6245 * roll.abs() + 0.0095 * roll_rate.abs()
        moment = 0.8 + 0.2314 * roll + 0.0214 * roll**3 + damping * roll_rate
        return torch.stack([roll_rate, moment + u[0]])


class FrictionWithDeadZone(nn.Module):
    """A mass on a spring, with Coulomb and Stribeck friction and an input dead zone of ±0.3."""

    history = (0.5, 0.0)
    order = 2

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        position, speed = x
        friction = (0.5 + 0.25 * torch.exp(-((speed / 0.2) ** 2))) * torch.tanh(speed / 0.05)
        force = u[0] - u[0].clamp(-0.3, 0.3)
        return torch.stack([speed, force - friction - speed - 2 * position])


class StateDependentGain(nn.Module):
    """ẋ = x²/2 + sin 2x + (1 + 0.4 sin x) u. The controller assumes an input gain of 1."""

    history = (0.5,)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        return x**2 / 2 + torch.sin(2 * x) + (1 + 0.4 * x.sin()) * u

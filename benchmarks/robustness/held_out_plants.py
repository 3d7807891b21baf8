"""Plants that were written after the defaults were fixed. They must inform no default."""

import torch
from torch import Tensor, nn

from rnn_track.solve import Past


class Ikeda(nn.Module):
    """ẋ = −x + 4 sin x(t − 1.3) + u."""

    history = (0.5,)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        return -x + 4 * past(1.3).sin() + u


class Hutchinson(nn.Module):
    """The delayed logistic equation ẋ = 1.8 x (1 − x(t − 1)) + u."""

    history = (0.5,)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        return 1.8 * x * (1 - past(1.0)) + u


class FitzHughNagumo(nn.Module):
    """A neuron with a self-synapse that is delayed by 0.8."""

    history = (0.5, 0.5)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        voltage, recovery = x
        synapse = 0.6 * past(0.8)[0].tanh()
        voltage_rate = 3 * (voltage - voltage**3 / 3 - recovery + synapse)
        return torch.stack([voltage_rate, (voltage + 0.7 - 0.8 * recovery) / 3]) + u


class RigidBody(nn.Module):
    """Euler's equations for the inertias (1, 2, 3.5), with quadratic drag."""

    history = (0.5, 0.5, 0.5)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        p, q, r = x
        gyroscopic = torch.stack([-1.5 * q * r, 1.25 * r * p, -p * q / 3.5])
        return gyroscopic - 0.3 * x * x.abs() + u


class Thomas(nn.Module):
    """The cyclically symmetric attractor ẋᵢ = sin xᵢ₊₁ − 0.2 xᵢ + uᵢ."""

    history = (1.0, 1.0, 1.0)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        return x.roll(-1).sin() - 0.2 * x + u


class DelayedVanDerPol(nn.Module):
    """q̈ = 2 (1 − q²) q̇ − q + 0.8 q(t − 0.7) + u."""

    history = (0.5, 0.0)
    order = 2

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        q, speed = x
        return torch.stack([speed, 2 * (1 - q**2) * speed - q + 0.8 * past(0.7)[0] + u[0]])


class Chatter(nn.Module):
    """A lathe tool whose cutting force depends on the previous revolution, 1.7 earlier."""

    history = (0.5, 0.0)
    order = 2

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        q, speed = x
        chip = past(1.7)[0] - q
        return torch.stack([speed, -0.4 * speed - 4 * q + 1.5 * chip + 0.1 * chip**3 + u[0]])


class Crank(nn.Module):
    """A slider-crank, whose inertia and so input gain vary with the angle by a factor of 1.8."""

    history = (0.5, 0.0)
    order = 2

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        q, speed = x
        inertia = 0.75 + 0.6 * q.sin() ** 2
        torque = u[0] - 0.3 * torch.sin(2 * q) * speed**2 - 0.5 * speed - 3 * q.cos()
        return torch.stack([speed, torque / inertia])


class HydraulicValve(nn.Module):
    """A loaded piston with seal friction, and a valve overlap from −0.2 to 0.4."""

    history = (0.5, 0.0)
    order = 2

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        q, speed = x
        friction = 0.4 * torch.tanh(speed / 0.1) + 2 * speed
        return torch.stack([speed, u[0] - u[0].clamp(-0.2, 0.4) - friction - 1 - 0.5 * q**3])


class CoupledPendulums(nn.Module):
    """Two inverted pendulums that a spring joins, with quadratic drag."""

    history = (0.5, -0.5, 0.0, 0.0)
    order = 2

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor) -> Tensor:
        q, speed = x.chunk(2)
        spring = 2 * (q.roll(1).sin() - q.sin()) * q.cos()
        return torch.cat([speed, 6 * q.sin() + spring - 0.2 * speed * speed.abs() + u])

"""Second-order plants: x = (q, q̇) and q̈ = f(t, q, q̇) + G(q) u."""

import torch
from torch import Tensor

from rnn_track.errors import ArgumentError
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec
from rnn_track.systems.plant import Input, Plant
from rnn_track.typing import TensorLike
from rnn_track.validation import make_buffer

GRAVITY = 9.81


class Oscillator(Plant):
    """Base class of forced oscillators: q̈ = F(q, q̇) + amplitude · cos(frequency · t) + u."""

    order = 2
    history = (1.0, 0.0)

    def __init__(self, damping: float, amplitude: float, frequency: float) -> None:
        super().__init__()
        self.damping = make_buffer("damping", damping)
        self.amplitude = make_buffer("amplitude", amplitude)
        self.frequency = make_buffer("frequency", frequency)

    def compute_force(self, q: Tensor, velocity: Tensor) -> Tensor:
        """Return F(q, q̇)."""
        raise NotImplementedError

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        q, velocity = x.chunk(2, -1)
        forcing = self.amplitude * torch.cos(self.frequency * t)
        return torch.cat([velocity, self.compute_force(q, velocity) + forcing + u], -1)


class Duffing(Oscillator):
    """The double-well Duffing oscillator, which is chaotic at the defaults.

        q̈ = q − q³ − damping · q̇ + amplitude · cos(frequency · t) + u

    Args:
        damping: The viscous damping coefficient.
        amplitude: The amplitude of the periodic forcing.
        frequency: Its angular frequency.
    """

    def __init__(
        self, damping: float = 0.3, amplitude: float = 0.5, frequency: float = 1.2
    ) -> None:
        super().__init__(damping, amplitude, frequency)

    def compute_force(self, q: Tensor, velocity: Tensor) -> Tensor:
        return q - q**3 - self.damping * velocity


class Pendulum(Oscillator):
    """The damped, forced pendulum, which is chaotic at the defaults.

        q̈ = −sin q − damping · q̇ + amplitude · cos(frequency · t) + u

    Args:
        damping: The viscous damping coefficient.
        amplitude: The amplitude of the periodic forcing.
        frequency: Its angular frequency.
    """

    def __init__(
        self, damping: float = 0.5, amplitude: float = 1.2, frequency: float = 2 / 3
    ) -> None:
        super().__init__(damping, amplitude, frequency)

    def compute_force(self, q: Tensor, velocity: Tensor) -> Tensor:
        return -torch.sin(q) - self.damping * velocity


class VanDerPol(Oscillator):
    """The Van der Pol oscillator.

        q̈ = damping · (1 − q²) q̇ − q + amplitude · cos(frequency · t) + u

    Args:
        damping: The nonlinear damping coefficient.
        amplitude: The amplitude of the periodic forcing.
        frequency: Its angular frequency.
    """

    def __init__(
        self, damping: float = 1.0, amplitude: float = 0.0, frequency: float = 1.0
    ) -> None:
        super().__init__(damping, amplitude, frequency)

    def compute_force(self, q: Tensor, velocity: Tensor) -> Tensor:
        return self.damping * (1 - q**2) * velocity - q


class Helicopter(Plant):
    """Quanser's helicopter with two degrees of freedom: pitch θ, yaw ψ and two motor voltages V.

        (J_p + ml²) θ̈       = (KV)₁ − mgl cos θ − B_p θ̇ − ml² sin θ cos θ ψ̇²
        (J_y + ml² cos²θ) ψ̈ = (KV)₂ − B_y ψ̇ + 2ml² sin θ cos θ θ̇ ψ̇

    Args:
        payload: Added to `mass` to give m. The nominal input matrix G excludes it.
        mass: The nominal mass.
        length: l, the distance from the pitch axis to the centre of mass.
        inertia: (J_p, J_y).
        friction: (B_p, B_y).
        thrust: K, shape (2, 2).
    """

    order = 2
    history = (-0.7, 0.0, 0.0, 0.0)
    input_limit = (24.0, 15.0)
    labels = ("pitch", "yaw")

    def __init__(
        self,
        payload: float = 0.0,
        mass: float = 1.3872,
        length: float = 0.1857,
        inertia: TensorLike = (0.0384, 0.0432),
        friction: TensorLike = (0.8, 0.318),
        thrust: TensorLike = ((0.2041, 0.0068), (0.0219, 0.0720)),
    ) -> None:
        super().__init__()
        self.payload = make_buffer("payload", payload, minimum=0)
        self.mass = make_buffer("mass", mass, exclusive_minimum=0)
        self.length = make_buffer("length", length, exclusive_minimum=0)
        self.inertia = make_buffer("inertia", inertia, (2,), exclusive_minimum=0)
        self.friction = make_buffer("friction", friction, (2,))
        self.thrust = make_buffer("thrust", thrust, (2, 2))

    def _compute_inertias(self, x: Tensor, mass: Tensor) -> Tensor:
        cos = torch.cos(x[..., 0])
        squared_arm_ratio = torch.stack([torch.ones_like(cos), cos**2], -1)
        return self.inertia + mass * self.length**2 * squared_arm_ratio

    def input_matrix(self, x: Tensor) -> Tensor:
        """Return the nominal G at the state `x`, shape (..., 2, 2)."""
        return self.thrust / self._compute_inertias(x, self.mass).unsqueeze(-1)

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        pitch, _, pitch_rate, yaw_rate = x.unbind(-1)
        velocity = x[..., 2:]
        mass = self.mass + self.payload
        gravity_torque = mass * GRAVITY * self.length * torch.cos(pitch)
        coriolis_factor = mass * self.length**2 * torch.sin(pitch) * torch.cos(pitch) * yaw_rate
        torque = torch.stack(
            [-gravity_torque - coriolis_factor * yaw_rate, 2 * coriolis_factor * pitch_rate], -1
        )
        torque = (
            torque + matvec(self.thrust, torch.zeros_like(velocity) + u) - self.friction * velocity
        )
        return torch.cat([velocity, torque / self._compute_inertias(x, mass)], -1)


class Arm(Plant):
    """A planar two-link arm: M(q) q̈ + C(q, q̇) q̇ + friction ⊙ q̇ = u.

        M = [[p₁ + 2p₃ cos q₂, p₂ + p₃ cos q₂], [p₂ + p₃ cos q₂, p₂]]
        C = p₃ sin q₂ [[−q̇₂, −q̇₁ − q̇₂], [q̇₁, 0]]

    Args:
        inertia: (p₁, p₂, p₃), with p₂(p₁ − p₂) > p₃².
        friction: The viscous friction coefficient of each joint, shape (2,).
    """

    order = 2
    history = (0.0, 0.0, 0.0, 0.0)
    labels = ("shoulder", "elbow")

    def __init__(
        self, inertia: TensorLike = (3.473, 0.196, 0.242), friction: TensorLike = (5.3, 1.1)
    ) -> None:
        super().__init__()
        self.inertia = make_buffer("inertia", inertia, (3,), minimum=0)
        self.friction = make_buffer("friction", friction, (2,))
        p1, p2, p3 = self.inertia.tolist()
        if p2 * (p1 - p2) <= p3**2:
            raise ArgumentError(
                "inertia", "must have p₂(p₁ − p₂) > p₃², or M is not positive definite"
            )

    def input_matrix(self, x: Tensor) -> Tensor:
        """Return the nominal G = M⁻¹ at the state `x`, shape (..., 2, 2)."""
        p1, p2, p3 = self.inertia.unbind()
        elbow_inertia = p3 * torch.cos(x[..., 1])
        m11 = p1 + 2 * elbow_inertia
        m12 = p2 + elbow_inertia
        m22 = p2.expand_as(elbow_inertia)
        adjugate = torch.stack([m22, -m12, -m12, m11], -1).unflatten(-1, (2, 2))
        return adjugate / (m11 * m22 - m12**2)[..., None, None]

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        _, elbow, shoulder_rate, elbow_rate = x.unbind(-1)
        velocity = x[..., 2:]
        coriolis_factor = self.inertia[2] * torch.sin(elbow)
        coriolis = torch.stack(
            [
                -coriolis_factor * elbow_rate * (2 * shoulder_rate + elbow_rate),
                coriolis_factor * shoulder_rate**2,
            ],
            -1,
        )
        torque = u - coriolis - self.friction * velocity
        return torch.cat([velocity, matvec(self.input_matrix(x), torque)], -1)

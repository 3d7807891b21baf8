"""Discrete-time stability of a tracker's gains: the sample-time check and implicit-step gains."""

import torch
from torch import Tensor

from rnn_track.control.composite import Composite
from rnn_track.control.controllers import Lyapunov
from rnn_track.control.inputs import StateDict
from rnn_track.control.inverse_model import TINY
from rnn_track.control.least_squares import LeastSquares
from rnn_track.control.sampled.discrete_system import replace_members
from rnn_track.control.tracker import Tracker
from rnn_track.errors import ArgumentError
from rnn_track.systems.algebra import matvec
from rnn_track.systems.delays import Gamma

MAX_LOOP_GAIN = 1.5  # per sample; an integrator's loop is unstable from 2


def collect_filter_rates(tracker: Tracker) -> dict[str, Tensor | float]:
    """Return the explicitly integrated rates by name. A step must not exceed their inverses."""
    names = "bandwidth", "leakage", "forgetting", "drift"
    rates = {f"law.{name}": getattr(tracker.law, name, None) for name in names}
    kernels = [module for module in tracker.modules() if isinstance(module, Gamma)]
    if kernel_rates := [kernel.order / kernel.mean for kernel in kernels]:
        rates["the order/mean of a gamma kernel"] = torch.stack(kernel_rates).max()
    return {name: rate for name, rate in rates.items() if rate is not None}


def compute_max_step(tracker: Tracker) -> Tensor:
    """Return the longest step over which the filters are integrated, a scalar."""
    max_rate = tracker.surface.new_full((), TINY)
    for rate in collect_filter_rates(tracker).values():
        max_rate = max_rate.clamp(min=rate)
    return 1 / max_rate


@torch.no_grad()
def check_sample_time(tracker: Tracker, dt: float) -> None:
    """Raise `ArgumentError`, which suggests a valid value, if `dt` is too long for the gains."""
    initial_kappa = 0.0
    if isinstance(tracker.controller, Lyapunov):
        kappa = tracker.controller.compute_kappa(tracker.network, tracker.network.weights)
        initial_kappa = float(kappa.max())

    def find_sample_time_violation(dt: float) -> str | None:
        loop_gain = float(_compute_loop_gain(tracker, dt)) + dt * initial_kappa
        if loop_gain > MAX_LOOP_GAIN:
            return (
                f"the feedback (controller.kp, ki and kd, κ, and surface) has a loop gain of "
                f"{loop_gain:.3g} per sample. It oscillates above {MAX_LOOP_GAIN} and diverges "
                "from 2"
            )
        for name, rate in collect_filter_rates(tracker).items():
            if dt * rate > 1 + 1e-12:
                return f"{name} = {float(rate):g} exceeds the sample rate 1/dt = {1 / dt:g}"
        return None

    if violation := find_sample_time_violation(dt):
        valid_dt = dt
        while find_sample_time_violation(valid_dt):
            valid_dt = float(f"{valid_dt * 0.9:.2g}")
        raise ArgumentError(
            "dt", f"= {dt:g} is too long: {violation}. Lower that, or dt to {valid_dt:g}"
        )


def compute_implicit_step_gains(
    tracker: Tracker, state: StateDict, step: Tensor, dt: float
) -> Tracker:
    """Return a copy of `tracker` with gains for which an Euler step of length `step` is stable.

    With ρ/(1 + hρ φ_fᵀPφ_f) in place of ρ, a step h of `composite` is exactly recursive least
    squares. κ grows with the weights, and is capped where the feedback would overshoot.
    """
    law = tracker.law
    controller = tracker.controller
    if isinstance(law, Composite):
        variance = _compute_quadratic_form(state["covariance"], state["filtered features"])
        trust = law.trust / (1 + step * law.trust * variance)
        gains = {"trust": trust}
        if law.ridge is not None:
            gains["ridge"] = law.ridge / (1 + step * law.trust * law.ridge * law.covariance)
        law = replace_members(law, **gains)
    if isinstance(controller, Lyapunov):
        max_kappa = (1 - _compute_loop_gain(tracker, dt)).clamp(min=0.1) / dt
        weights = law.estimate(state, tracker.network.weights)
        kappa = controller.compute_kappa(tracker.network, weights)
        beta = controller.beta * (max_kappa / kappa).clamp(max=1)
        controller = replace_members(controller, beta=beta)
    return replace_members(tracker, law=law, controller=controller)


def compute_integral_gain(tracker: Tracker, state: StateDict, features: Tensor) -> Tensor:
    """Return φᵀ(γ + P)φ, the gain with which the adaptation law integrates the tracking error."""
    if isinstance(tracker.law, LeastSquares):  # the tracking error drives none of its weights
        return torch.zeros_like(features[..., :1])
    gain = getattr(tracker.law, "gain", None)
    total = (0.0 if gain is None else gain) * features.square().sum(-1, keepdim=True)
    if "covariance" not in state:
        return total
    return total + _compute_quadratic_form(state["covariance"], features)


def _compute_loop_gain(tracker: Tracker, dt: float) -> Tensor:
    """Return the per-sample loop gain of the fixed gains, for an error at the Nyquist frequency."""
    controller = tracker.controller
    network = tracker.network
    surface_gain = tracker.surface.max() if network.outputs != network.size else 0
    loop_gain = dt * (controller.kp + surface_gain)
    if controller.ki is not None:
        loop_gain = loop_gain + dt**2 * controller.ki / 2
    if controller.kd is not None:
        loop_gain = loop_gain + 2 * dt * controller.kd / (2 * controller.filter_time + dt)
    return loop_gain


def _compute_quadratic_form(matrix: Tensor, vector: Tensor) -> Tensor:
    return (vector * matvec(matrix, vector)).sum(-1, keepdim=True)

"""One training step of a neural delay equation, on one core: python -m benchmarks.training_step.

ẋ = W₂ tanh(W₁[x, x(t − 1)] + b₁) + b₂, for a batch of 32 in float64, by 200 steps of RK4. The loss
is the mean square of the state at every step. The time is that of the loss and its gradient.
"""

from benchmarks.timing import SpeedupTable, measure_best_time, pin_to_one_core

pin_to_one_core()

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchdde
from torch import nn

from benchmarks.peers.jax_scans import step_rk4
from rnn_track import Solver

BATCH_SIZE = 32
LAG = 1.0
STEP_SIZE = 0.05
STEP_COUNT = 200
STEPS_PER_DELAY = 20
TIMES = STEP_SIZE * torch.arange(STEP_COUNT + 1, dtype=torch.float64)


class NeuralDelayField(nn.Module):
    def __init__(self, state_size, hidden_size):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2 * state_size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, state_size)
        )

    def forward(self, t, x, past):
        return self.net(torch.cat([x, past(LAG)], -1))


def make_native_step(model, history):
    solver = Solver(model, method="rk4", step_size=STEP_SIZE, engine="native")
    parameters = list(model.parameters())
    return lambda: torch.autograd.grad(solver(history, TIMES)[1:].square().mean(), parameters)


def make_jax_step(model, history, recompute):
    """With `recompute`, a step's activations are recomputed in the backward pass, not stored."""

    def compute_rate(t, x, delayed, weights):
        w1, b1, w2, b2 = weights
        return jnp.tanh(jnp.concatenate([x, delayed], -1) @ w1 + b1) @ w2 + b2

    def compute_loss(weights, start):
        def advance_step(x, delayed):
            x, stages = step_rk4(compute_rate, x, delayed, 0.0, STEP_SIZE, weights)
            return x, (jnp.stack(stages), x)

        def integrate_delay_interval(carry, _):
            step_function = jax.checkpoint(advance_step) if recompute else advance_step
            x, (stage_history, xs) = jax.lax.scan(step_function, *carry)
            return (x, stage_history), xs

        stage_history = jnp.broadcast_to(start, (STEPS_PER_DELAY, 4, *start.shape))
        delay_count = STEP_COUNT // STEPS_PER_DELAY
        _, xs = jax.lax.scan(integrate_delay_interval, (start, stage_history), length=delay_count)
        return jnp.mean(xs**2)

    weights = [jnp.asarray(p.detach().numpy().T) for p in model.parameters()]
    compute_gradient = jax.jit(jax.grad(compute_loss))
    start = jnp.asarray(history.numpy())
    return lambda: jax.block_until_ready(compute_gradient(weights, start))


def make_torchdde_step(model, start):
    class TorchddeField(nn.Module):
        def forward(self, t, x, arguments, *, history):
            return model(t, x, lambda lag: history[0])

    def compute_gradient():
        xs = torchdde.integrate(
            TorchddeField(),
            torchdde.RK4(),
            TIMES[0],
            TIMES[-1],
            TIMES,
            lambda t: start,
            None,
            dt0=TIMES[1],
            delays=torch.tensor([LAG], dtype=torch.float64),
            discretize_then_optimize=True,
        )
        return torch.autograd.grad(xs[:, 1:].square().mean(), list(model.parameters()))

    return compute_gradient


def main():
    warnings.filterwarnings("ignore", module="torchdde")
    table = SpeedupTable()
    for state_size, hidden_size in ((2, 32), (4, 64), (8, 32), (8, 64), (8, 256)):
        torch.manual_seed(0)
        model = NeuralDelayField(state_size, hidden_size).double()
        history = torch.randn(BATCH_SIZE, state_size, dtype=torch.float64)
        native_step = make_native_step(model, history)
        jax_steps = [make_jax_step(model, history, recompute) for recompute in (False, True)]
        np.testing.assert_allclose(native_step()[0].T, jax_steps[0]()[0], rtol=1e-3, atol=1e-5)
        case = f"{state_size} states, {hidden_size} units"
        seconds = measure_best_time(native_step)
        jax_seconds = min(map(measure_best_time, jax_steps))
        table.add_row(case, "JAX scan", jax_seconds, seconds, 1 if hidden_size > 64 else 2)
        if hidden_size <= 64:
            torchdde_seconds = measure_best_time(make_torchdde_step(model, history), 2)
            table.add_row(case, "torchdde", torchdde_seconds, seconds, 100)


if __name__ == "__main__":
    main()

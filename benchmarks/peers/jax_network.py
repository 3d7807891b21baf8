"""The pinned network in JAX: RK4, with the coupling as a gather and a sorted segment sum.

Delays are integer multiples of the step, so each stage reads a stored stage value without
interpolation, and one gather serves all four stages. Nodes are the last axis of the state. Padded
neighbour lists, one array for each component, and a Python sum over the features were all slower.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.peers.jax_scans import step_rk4

UNCHECKED = "promise_in_bounds"


def make_pinned_network_runner(loop, step_size, duration):
    """Return a function that solves with the graph and gains of `loop`, for the final state."""
    coupling = loop.plant.coupling
    history = loop.history()
    node_count = coupling.nodes
    order = np.argsort(coupling.targets.numpy(), kind="stable")
    sources = coupling.sources.numpy()[order]
    targets = coupling.targets.numpy()[order]
    delay_steps = np.rint(coupling.delay.lags.numpy()[order] / step_size).astype(int)
    strength = coupling.strength.item()
    ring_length = delay_steps.max()
    degrees = strength * np.bincount(targets, minlength=node_count)
    pinned = loop.tracker.pinned.numpy()[:, 0]
    scale = loop.network.scale[0].item()
    kp = loop.controller.kp.item()
    gain = loop.law.gain.item()
    start_step = round(loop.start / step_size)
    # Lorenz and Chen share one form, so all nodes are one batch.
    p, q, s, d = np.resize([[10, 28, -1, 8 / 3]] + [[35, -7, 28, 3]] * 3, (node_count, 4)).T

    def compute_node_dynamics(x):
        a, b, c = x
        return jnp.stack([p * (b - a), q * a + s * b - a * c, a * b - d * c])

    def compute_rate(t, state, delayed_sums, is_enabled):
        x, r, w = state
        a, b, c = x / scale
        products = a * a, a * b, a * c, b * b, b * c, c * c
        features = jnp.stack([jnp.ones(node_count), a, b, c, *products])[:, None]
        coupling_term = delayed_sums[:3] - degrees * x
        rate = compute_node_dynamics(r) + delayed_sums[3:] - degrees * r
        error = x - r
        mask = is_enabled * pinned
        model = coupling_term + (w * features).sum(0)
        u = mask * (rate - model - kp * error)
        return compute_node_dynamics(x) + coupling_term + u, rate, features * (gain * mask * error)

    def sum_delayed_neighbours(ring, step_index):
        indices = (step_index - delay_steps) % ring_length * node_count + sources
        delayed_values = ring.at[indices].get(mode=UNCHECKED)
        sums = jax.ops.segment_sum(
            delayed_values, targets, node_count, indices_are_sorted=True, mode=UNCHECKED
        )
        return strength * sums.T.reshape(4, 6, node_count)

    def advance_step(carry, step_index):
        state, ring, delayed_sums = carry
        state, stages = step_rk4(
            compute_rate, state, delayed_sums, 0.0, step_size, step_index >= start_step
        )
        latest = jnp.concatenate([part for stage in stages for part in stage[:2]]).T
        ring = lax.dynamic_update_slice(ring, latest, (step_index % ring_length * node_count, 0))
        # Reading after the write lets XLA update the ring in place.
        return (state, ring, sum_delayed_neighbours(ring, step_index + 1)), None

    @jax.jit
    def solve_network(x, r):
        ring = jnp.tile(jnp.concatenate([x, r]).T, (ring_length, 4))
        state = x, r, jnp.zeros((10, 3, node_count))
        carry = state, ring, sum_delayed_neighbours(ring, 0)
        (state, _, _), _ = lax.scan(advance_step, carry, jnp.arange(round(duration / step_size)))
        return state[0].T

    x, r = (jnp.array(history[name].numpy().T) for name in ("plant", "reference"))
    return lambda: solve_network(x, r).block_until_ready()

"""The experiments written directly in JAX, in the fastest known form: RK4 in a nested scan.

The inner scan covers one delay. Its scanned input is the stage values of the previous delays, so
it needs no interpolation and no search. Each `make_*_runner` returns a function without arguments
that solves, and returns the plant state at each multiple of the delay.
"""

import jax
import jax.numpy as jnp
from jax import lax

jax.config.update("jax_enable_x64", True)


def step_rk4(compute_rate, state, delayed, t, h, *arguments):
    """Return the next state and the stage states. `delayed[i]` is the delayed input of stage i."""

    def extrapolate_state(length, slope):
        return jax.tree.map(lambda x, k: x + length * k, state, slope)

    stages = [state]
    slopes = [compute_rate(t, state, delayed[0], *arguments)]
    for i, length in enumerate((h / 2, h / 2, h), 1):
        stages.append(extrapolate_state(length, slopes[-1]))
        slopes.append(compute_rate(t + length, stages[-1], delayed[i], *arguments))
    total = jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, *slopes)
    return extrapolate_state(h / 6, total), stages


def integrate_rk4(compute_rate, select_delayed, state, lag, step_size, delay_count, tap_count=1):
    """Return the states at lag, 2·lag, ….

    `compute_rate` receives `select_delayed(state)` at the first `tap_count` multiples of `lag`.
    """
    steps = round(lag / step_size)

    def integrate_delay_interval(carry, delay_index):
        def advance_step(carry, delayed):
            state, t = carry
            state, stages = step_rk4(compute_rate, state, delayed, t, step_size, delay_index)
            return (state, t + step_size), jnp.stack([select_delayed(stage) for stage in stages])

        (state, _), latest = lax.scan(advance_step, (carry[0], delay_index * lag), carry[1])
        stage_history = jnp.concatenate([latest[:, :, None], carry[1][:, :, :-1]], 2)
        return (state, stage_history), state

    first = select_delayed(state)
    stage_history = jnp.broadcast_to(first, (steps, 4, tap_count, *first.shape))
    return lax.scan(integrate_delay_interval, (state, stage_history), jnp.arange(delay_count))[1]


def make_mackey_glass_runner(step_size, delay_count):
    def compute_rate(t, x, delayed, delay_index):
        return 0.2 * delayed[0] / (1 + delayed[0] ** 10) - 0.1 * x

    compiled_solve = jax.jit(
        lambda x: integrate_rk4(compute_rate, lambda x: x, x, 17.0, step_size, delay_count)
    )
    return lambda: compiled_solve(jnp.array(1.2)).block_until_ready()


EDGE_WEIGHTS = {(0, 1): 1.3, (0, 2): 2.7, (0, 3): 1.0, (1, 3): 2.1, (2, 3): 1.5}
TRUE_WEIGHTS = [[1.0, 2.0, 0.0], [-3.0, 4.0, 0.0], [0.0, 2.0, 3.0]]
REFERENCE_HISTORY = [[10.0, 0.0, 10.0]] + [[-10.0, 0.0, 37.0]] * 3
PLANT_HISTORY = [[10.0, 0.0, 10.0]] + [[20.0, 20.0, -10.0]] * 3


def make_chaotic_network_runner(step_size, delay_count, plant_histories=None):
    """With `plant_histories`, the runner solves an ensemble under `vmap`."""
    edges = tuple(zip(*EDGE_WEIGHTS, strict=True))
    upper_triangle = jnp.zeros((4, 4)).at[edges].set(list(EDGE_WEIGHTS.values()))
    adjacency = upper_triangle + upper_triangle.T
    coupling = adjacency - jnp.diag(adjacency.sum(1))
    true_weights = jnp.array(TRUE_WEIGHTS)
    # Lorenz and Chen share one form, so the four nodes are one batch.
    p, q, s, d = jnp.array([[10, 28, -1, 8 / 3]] + [[35, -7, 28, 3]] * 3).T

    def apply_coupling(x):  # faster than a product of such small matrices
        return (coupling[:, :, None] * x).sum(1)

    def compute_rate(t, state, delayed, delay_index):
        x, r, w = state
        a, b, c = r.T
        plant_activations, reference_activations = jnp.tanh(delayed[0])
        rate = jnp.stack([p * (b - a), q * a + s * b - a * c, a * b - d * c], 1)
        error = x - r
        is_enabled = delay_index >= 2
        gain = 1 + (w * w).sum((1, 2))[:, None]
        u = rate + r - (w * reference_activations[:, None]).sum(2) - gain * error
        delayed_term = (true_weights * plant_activations[:, None]).sum(2)
        plant_rate = -x + delayed_term + apply_coupling(x) + is_enabled * u
        weight_rate = is_enabled * 100.0 * error[:, :, None] * plant_activations[:, None]
        return plant_rate, rate + apply_coupling(r), weight_rate

    def solve_network(plant):
        state = plant, jnp.array(REFERENCE_HISTORY), jnp.zeros((4, 3, 3))
        return integrate_rk4(
            compute_rate, lambda s: jnp.stack(s[:2]), state, 1.0, step_size, delay_count
        )[0]

    compiled_solve = jax.jit(solve_network if plant_histories is None else jax.vmap(solve_network))
    start = jnp.array(PLANT_HISTORY if plant_histories is None else plant_histories)
    return lambda: compiled_solve(start).block_until_ready()


def _convert_to_jax_array(tensor):
    return jnp.asarray(tensor.detach().numpy())


def _make_feature_map(network):
    """Return the features of network=universal, with the centres and scales of `network`."""
    centre, scale, normaliser = map(
        _convert_to_jax_array, (network.centre, network.scale, network.normaliser)
    )
    first, second = jnp.triu_indices(network.size)
    radial_maps = [
        feature_map for feature_map in network.maps.values() if hasattr(feature_map, "centres")
    ]
    radial_maps = [
        (_convert_to_jax_array(feature_map.centres), -0.5 / feature_map.width.item() ** 2)
        for feature_map in radial_maps
    ]

    def compute_features(x, delayed):
        z = (x - centre) / scale
        inputs = z, ((delayed - centre) / scale).ravel()
        bumps = [
            jnp.exp((v[:, None] - c) ** 2 * k).ravel()
            for v, (c, k) in zip(inputs, radial_maps, strict=False)
        ]
        return normaliser * jnp.concatenate([jnp.ones(1), z, z[first] * z[second], *bumps])

    return compute_features


def _make_composite_law(law):
    settings = law.gain, law.leakage, law.trust, law.covariance, law.drift, law.bandwidth
    gain, leakage, trust, prior, drift, bandwidth = (value.item() for value in settings)

    ridge = trust * law.ridge.item()
    radius = law.radius.item()

    def compute_law_rates(state, error, features, output, model_output):
        slow = state["slow weights"]
        covariance = state["covariance"]
        filtered = state["filtered features"]
        output_rate = bandwidth * (output - state["filtered output"])
        target = output_rate - state["filtered model"]
        residual = slow @ filtered - target
        centred_target = target - 0.9 * state["offset"]
        residual_fraction = (
            residual @ residual / (residual @ residual + abs(state["power"]) + 1e-30)
        )
        leakage_rate = (
            jnp.maximum((slow**2).sum() / radius**2 - 1, 0) / prior + ridge * residual_fraction
        )
        weight_gradient = (
            jnp.outer(error, features) - jnp.outer(trust * residual, filtered) - leakage_rate * slow
        )
        direction = covariance @ filtered
        covariance_drift = drift * (prior * jnp.eye(len(features)) - covariance)
        return {
            "filtered output": output_rate,
            "filtered model": bandwidth * (model_output - state["filtered model"]),
            "filtered features": bandwidth * (features - filtered),
            "offset": bandwidth / 200 * (target - state["offset"]),
            "power": bandwidth / 200 * (centred_target @ centred_target - state["power"]),
            "slow weights": weight_gradient @ covariance,
            "covariance": covariance_drift - jnp.outer(trust * direction, direction),
            "fast weights": jnp.outer(gain * error, features) - leakage * state["fast weights"],
        }

    return compute_law_rates


def _make_sine_reference(signal):
    amplitudes, frequencies, phases = map(
        _convert_to_jax_array, (signal.amplitudes, signal.frequencies, signal.phases)
    )

    def compute_derivatives(t):
        angle = frequencies * t + phases[:, None]
        sine = amplitudes * jnp.sin(angle)
        cosine = amplitudes * jnp.cos(angle)
        return sine.sum(0), (frequencies * cosine).sum(0), -(frequencies**2 * sine).sum(0)

    return compute_derivatives


def _make_adaptive_loop_runner(compute_rate, loop, step_size, delay_count):
    # Without delayed features the stage history is never read, and JAX removes it.
    tap_count = 6 if "universal_past" in loop.network.maps else 1
    compiled_solve = jax.jit(
        lambda x: integrate_rk4(
            compute_rate, lambda s: s["plant"], x, 0.5, step_size, delay_count, tap_count
        )["plant"]
    )
    start = {name: _convert_to_jax_array(value) for name, value in loop.history().items()}
    return lambda: compiled_solve(start).block_until_ready()


def make_unknown_lorenz_runner(loop, step_size, delay_count):
    compute_features = _make_feature_map(loop.network)
    compute_law_rates = _make_composite_law(loop.law)
    compute_reference = _make_sine_reference(loop.reference)

    def compute_rate(t, state, delayed, delay_index):
        x = state["plant"]
        r, rate, _ = compute_reference(t)
        phi = compute_features(x, delayed)
        error = x - r
        u = rate - (state["slow weights"] + state["fast weights"]) @ phi - 20.0 * error
        a, b, c = x
        lorenz = jnp.stack([10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c])
        return {"plant": lorenz + u} | compute_law_rates(state, error, phi, x, u)

    return _make_adaptive_loop_runner(compute_rate, loop, step_size, delay_count)


def make_helicopter_runner(loop, step_size, delay_count):
    compute_features = _make_feature_map(loop.network)
    compute_law_rates = _make_composite_law(loop.law)
    compute_reference = _make_sine_reference(loop.reference)
    plant = loop.plant
    limit = _convert_to_jax_array(loop.actuator.limit)
    thrust, inertia, friction = map(
        _convert_to_jax_array, (plant.thrust, plant.inertia, plant.friction)
    )
    inverse_thrust = jnp.linalg.inv(thrust)
    mass = plant.mass.item()
    loaded_mass = (plant.mass + plant.payload).item()
    length = plant.length.item()

    def compute_rate(t, state, delayed, delay_index):
        x = state["plant"]
        r, rate, acceleration = compute_reference(t)
        speed = x[2:]
        sin = jnp.sin(x[0])
        cos = jnp.cos(x[0])
        squared_radii = length**2 * jnp.stack([1.0, cos**2])
        phi = compute_features(x, delayed)
        sliding = speed - rate + 5.0 * (x[:2] - r)
        error = sliding - state["cutoff"]
        error_rate = (error - state["filtered error"]) / 0.01
        desired_acceleration = acceleration - 5.0 * (speed - rate) - 10.0 * sliding
        desired_acceleration -= (state["slow weights"] + state["fast weights"]) @ phi
        desired_acceleration -= 25.0 * state["integral"] + 0.5 * error_rate
        nominal_inertia = inertia + mass * squared_radii
        applied_torque = thrust @ jnp.clip(
            inverse_thrust @ (nominal_inertia * desired_acceleration), -limit, limit
        )
        coriolis = loaded_mass * length**2 * sin * cos * speed[1]
        torque = jnp.stack(
            [-loaded_mass * 9.81 * length * cos - coriolis * speed[1], 2 * coriolis * speed[0]]
        )
        net_torque = torque + applied_torque - friction * speed
        nominal_acceleration = applied_torque / nominal_inertia
        rates = {
            "plant": jnp.concatenate([speed, net_torque / (inertia + loaded_mass * squared_radii)]),
            "cutoff": -10.0 * state["cutoff"] + nominal_acceleration - desired_acceleration,
            "integral": error,
            "filtered error": error_rate,
        }
        return rates | compute_law_rates(state, error, phi, speed, nominal_acceleration)

    return _make_adaptive_loop_runner(compute_rate, loop, step_size, delay_count)

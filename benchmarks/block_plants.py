"""Block-structured plants for benchmarks/modular.py, simulated by SciPy and plain Python.

None of this uses the blocks under test. Random plants are continuous: they run at ten times the
sample rate, so no diagram reproduces them exactly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.signal import cont2discrete, lfilter

from rnn_track.sysid import Log

OVERSAMPLING = 10
StepFunction = Callable[[float], float]


class PlantDataset(NamedTuple):
    train: Log
    test: Log
    noise_rms: float  # of the scored test samples
    name: str = ""


def _make_dataset(inputs, outputs, noise_std, rng, dt=1.0, name="") -> PlantDataset:
    noises = [noise_std * rng.normal(size=len(y)) for y in outputs]
    logs = (Log.from_arrays(u, y + e, dt) for u, y, e in zip(inputs, outputs, noises, strict=True))
    return PlantDataset(*logs, float(np.sqrt(np.mean(noises[1][20:] ** 2))), name)


def compute_motor_steady_state(v: np.ndarray) -> np.ndarray:
    v = v.clip(-8, 8)
    return 0.89 * (v - v.clip(-1.5, 1.5))


def make_dc_motor(seed: int) -> PlantDataset:
    """Saturation at 8, a dead zone of 1.5, and 0.89 / (0.15 s + 1).

    40 % of the input levels saturate, and 40 % lie in the dead zone. Two standard deviations of the
    noise are 1.5 % of the maximum output.
    """
    rng = np.random.default_rng([1, seed])
    pole = np.exp(-0.02 / 0.15)

    def generate_voltage() -> np.ndarray:
        ranges = np.array([(8, 12), (8, 12), (0, 1.5), (0, 1.5), (1.5, 8)] * 12)
        levels = rng.permutation(rng.uniform(*ranges.T)) * rng.choice([-1, 1], 60)
        return np.append(0.0, np.repeat(levels, 10))

    inputs = generate_voltage(), generate_voltage()
    outputs = [lfilter([0, 1 - pole], [1, -pole], compute_motor_steady_state(v)) for v in inputs]
    return _make_dataset(inputs, outputs, 0.0075 * 0.89 * 6.5, rng, 0.02)


def make_hysteresis_plant(seed: int) -> PlantDataset:
    """A sampled hysteresis, with 1,000 samples to fit and select, and 1,000 to validate."""
    rng = np.random.default_rng([2, seed])
    inputs = rng.uniform(-1, 1, (2, 1000))
    outputs = np.zeros((2, 1000))
    for u, y in zip(inputs, outputs, strict=True):
        x1 = x2 = z = 0.0
        for k in range(1000):
            h = min(max(x1 - 0.2 * np.sign(x2), -1), 1)
            y[k] = np.tanh(z + h)
            next_x1 = 0.1 * x1 - 0.2 * x2
            x2 = x1 + 0.3 * x2 + u[k]
            x1 = next_x1
            z = 0.7 * z + h
    return _make_dataset(inputs, outputs, 0.01, rng)


def _sample_linear_block(rng: np.random.Generator) -> tuple[str, Callable[[], StepFunction]]:
    order = rng.choice([1, 2, 3], p=[0.5, 0.35, 0.15])
    time = 2 * 6 ** rng.random()
    denominator = [time, 1] if order == 1 else [time**2, 2 * rng.uniform(0.25, 1) * time, 1]
    denominator = (
        np.polymul(denominator, [time * rng.uniform(0.3, 1), 1]) if order == 3 else denominator
    )
    b, a, _ = cont2discrete(([1], denominator), 1 / OVERSAMPLING)
    b = b[0, 1:].tolist()
    a = a[1:].tolist()

    def make_step_function() -> StepFunction:
        state = [0.0] * (order + 1)

        def step_block(x: float) -> float:
            y = state[0]
            for i in range(order):
                state[i] = state[i + 1] + b[i] * x - a[i] * y
            return state[0]

        return step_block

    return f"order {order}", make_step_function


def _sample_nonlinear_block(
    rng: np.random.Generator, input_std: float
) -> tuple[str, Callable[[], StepFunction]]:
    """Return a random nonlinearity, scaled to the standard deviation of its input."""
    limit = input_std * rng.uniform(0.7, 1.3)
    width = input_std * rng.uniform(0.2, 0.5)
    equations = {
        "saturation": lambda x, y: min(max(x, -limit), limit),
        "dead zone": lambda x, y: x - min(max(x, -width), width),
        "tanh": lambda x, y: np.tanh(x / limit) * limit,
        "friction": lambda x, y: x + width * np.sign(x),
        "backlash": lambda x, y: min(max(y, x - width), x + width),
        "rate limiter": lambda x, y: (
            y + min(max(x - y, -width / 3 / OVERSAMPLING), width / 3 / OVERSAMPLING)
        ),
    }
    name = str(rng.choice(list(equations)))

    def make_step_function() -> StepFunction:
        previous = [0.0]

        def step_block(x: float) -> float:
            previous[0] = equations[name](x, previous[0])
            return previous[0]

        return step_block

    return name, make_step_function


def _sample_dead_time(rng: np.random.Generator) -> tuple[str, Callable[[], StepFunction]]:
    steps = int(rng.integers(OVERSAMPLING, 8 * OVERSAMPLING))

    def make_step_function() -> StepFunction:
        delay_line = [0.0] * steps

        def step_block(x: float) -> float:
            delay_line.append(x)
            return delay_line.pop(0)

        return step_block

    return "dead time", make_step_function


def make_random_plant(seed: int) -> PlantDataset:
    """N is a nonlinear block, L a linear one and D a dead time. The noise is 2 % of the std."""
    rng = np.random.default_rng([3, seed])
    topology = str(rng.choice(["NL", "LN", "NLN", "LNL", "NNL", "NDL", "DLN", "sum", "loop"]))
    levels = rng.uniform(-2, 2, (2, 1000))
    holds = rng.integers(3, 30, (2, 1000))
    inputs = [np.append(0, np.repeat(*pair))[:1000] for pair in zip(levels, holds, strict=True)]
    weight = rng.uniform(0.4, 0.9)
    factories = []
    names = []

    def simulate_plant(u: np.ndarray, is_complete: bool = True) -> np.ndarray:
        steps = [make_step_function() for make_step_function in factories]
        y = 0.0
        oversampled = [0.0]
        for x in np.repeat(u, OVERSAMPLING).tolist():
            if topology == "sum" and is_complete:
                y = steps[1](steps[0](x)) - weight * steps[2](x)
            elif topology == "loop" and is_complete:
                y = steps[0](x - weight * steps[1](y))
            else:
                y = x
                for step_block in steps:
                    y = step_block(y)
            oversampled.append(y)
        return np.array(oversampled[:-1:OVERSAMPLING])

    for letter in {"sum": "NLL", "loop": "LN"}.get(topology, topology):
        if letter == "N":
            name, make_step_function = _sample_nonlinear_block(
                rng, simulate_plant(inputs[0], is_complete=False).std()
            )
        else:
            name, make_step_function = (
                _sample_linear_block if letter == "L" else _sample_dead_time
            )(rng)
        names.append(name)
        factories.append(make_step_function)
    outputs = [simulate_plant(u) for u in inputs]
    layout = {"sum": "({} > {} | {})", "loop": "[{} < {}]"}.get(
        topology, " > ".join(["{}"] * len(names))
    )
    return _make_dataset(inputs, outputs, 0.02 * outputs[0].std(), rng, name=layout.format(*names))

"""Position error on RotorPy: python -m benchmarks.quadrotor [--retune] [CONTROLLER ...].

The scenario is that of examples/rotorpy_quadrotor.py. A flight takes about 4 s of CPU time, so
--retune searches on a linear model of the vehicle, and then refines the result on RotorPy.
"""

import argparse
import functools

import numpy as np
from rotorpy.controllers.quadrotor_control import SE3Control
from rotorpy.vehicles.hummingbird_params import quad_params
from rotorpy.wind.default_winds import ConstantWind
from rotorpy.wind.dryden_winds import DrydenGust
from scipy.linalg import expm
from scipy.optimize import differential_evolution

from examples import rotorpy_quadrotor as example
from examples.rotorpy_quadrotor import CIRCLE, DT, GRAVITY, PI_GAINS, make_controller
from rnn_track import control

DURATION = 20.0
SAMPLE_COUNT = round(DURATION / DT)
LAP_SAMPLES = 500
WIND_SPEED = 5.0
GUST_INTENSITY = 60.0  # RotorPy's sig_wind; gives a standard deviation of about 1 m/s
REPORT_SEEDS = range(5)
TUNING_SEED = 100
CONDITIONS = {"Steady wind": {}, "20 ms latency": {"latency": 0.02}, "Gusts": {"gusts": True}}
REQUIRED_LATENCY = 0.08
REQUIRED_CONDITIONS = [{"latency": REQUIRED_LATENCY}, {"mass_ratio": 0.8}, {"mass_ratio": 1.2}]

BASELINES = {"ADRC": control.ADRC, "L1": control.L1}
GAIN_RANGES = {
    "kp": (0.2, 40.0),
    "bandwidth": (0.2, 60.0),
    "input_gain": (0.3, 5.0),
    "surface": (0.2, 20.0),
}
STRUCTURES = {
    "ADRC": [
        {"extended_states": count, "reduced_order": reduced}
        for reduced in (True, False)
        for count in (1, 2, 3)
    ],
    "L1": [{"filter_order": order} for order in (1, 2, 3)],
}
TUNED = {
    "ADRC": {"kp": 0.724, "bandwidth": 2.79, "input_gain": 1.28, "surface": 3.25}
    | {"extended_states": 2, "reduced_order": True},
    "L1": {"kp": 0.358, "bandwidth": 3.02, "input_gain": 1.63, "surface": 4.68, "filter_order": 2},
}


class SE3PositionLoop:
    """RotorPy's SE(3) controller behind the `step` interface. The attitude loop is the same."""

    def __init__(self):
        self._controller = SE3Control(quad_params)

    def reset(self):
        pass

    def step(self, t, measurement, reference, rate):
        # cmd_acc depends on neither the attitude nor the body rates.
        state = {"x": measurement[:3], "v": measurement[3:], "q": [0, 0, 0, 1], "w": np.zeros(3)}
        return self._controller.update(t, state, CIRCLE.update(t))["cmd_acc"] - GRAVITY


@functools.cache
def compile_baseline(name, **structure):
    return make_controller(BASELINES[name](**structure), control.Frozen())


def get_baseline(name, settings):
    """Return the compiled controller of this structure, with the gains in `settings`."""
    structure = {key: value for key, value in settings.items() if key not in GAIN_RANGES}
    controller = compile_baseline(name, **structure)
    for key in GAIN_RANGES:
        owner = controller.tracker if key == "surface" else controller.tracker.controller
        getattr(owner, key).fill_(settings[key])
    return controller


FACTORIES = {
    "SE3": SE3PositionLoop,
    "PI": lambda: make_controller(control.Linear(**PI_GAINS), control.Frozen()),
    "ADRC": lambda: get_baseline("ADRC", TUNED["ADRC"]),
    "L1": lambda: get_baseline("L1", TUNED["L1"]),
    "default": example.make_default_controller,
}


def sample_offset_and_wind(seed):
    """Return the initial offset in m and the mean wind in m/s, each of shape (3,)."""
    generator = np.random.default_rng(seed)
    direction = generator.uniform(0, 2 * np.pi)
    wind = WIND_SPEED * np.array([np.cos(direction), np.sin(direction), 0.0])
    return generator.uniform(-0.2, 0.2, 3), wind


def simulate_rotorpy(controller, seed, gusts=False, **condition):
    offset, mean_wind = sample_offset_and_wind(seed)
    np.random.seed(seed)  # noqa: NPY002 (RotorPy draws gusts from the global generator)
    intensity = np.full(3, GUST_INTENSITY)
    wind = DrydenGust(DT, mean_wind, intensity) if gusts else ConstantWind(*mean_wind)
    controller.reset()
    return example.simulate_flight(controller, wind, DURATION, offset, **condition)


@functools.cache
def build_linear_model():
    """Discretize the vehicle about hover, with the nonlinear forces taken along the reference.

    The state is position, velocity, thrust acceleration and its rate, 3 components each.

    Returns:
        A (12, 12), B (12, 3), the forcing (samples, 12), and (r, ṙ, r̈) of shape (samples, 9).
    """
    mass = quad_params["mass"]
    rotor_speed_sum = 4 * np.sqrt(mass * GRAVITY[2] / (4 * quad_params["k_eta"]))
    drag = rotor_speed_sum / mass * np.array([quad_params[key] for key in ("k_d", "k_d", "k_z")])
    # The vertical axis has only the motor lag, here as a double pole.
    motor_pole = 2 / quad_params["tau_m"]
    stiffness = np.diag([quad_params["kp_att"]] * 2 + [motor_pole**2])
    damping = np.diag([quad_params["kd_att"]] * 2 + [2 * motor_pole])
    system = np.zeros((18, 18))  # the last 6 columns are the command and the external force
    system[:9, 3:12] = np.eye(9)
    system[3:6, 3:6] = -np.diag(drag)
    system[3:6, 15:] = np.eye(3)
    system[9:12, 6:15] = np.hstack([-stiffness, -damping, stiffness])
    discrete = expm(DT * system)[:12]

    targets = [CIRCLE.update(t) for t in DT * np.arange(SAMPLE_COUNT)]
    reference = np.array(
        [[*target["x"], *target["x_dot"], *target["x_ddot"]] for target in targets]
    )
    wind = sample_offset_and_wind(TUNING_SEED)[1]
    airspeed = reference[:, 3:6] - wind
    speed = np.linalg.norm(airspeed, axis=1, keepdims=True)
    force = drag * wind - quad_params["c_Dx"] / mass * speed * airspeed
    force[:, 2:] += 4 * quad_params["k_h"] / mass * speed**2
    return discrete[:, :12], discrete[:, 12:15], force @ discrete[:, 15:].T, reference


def simulate_linear_model(controller, latency=0.0):
    """Return the position errors, as `simulate_flight` does."""
    transition, input_matrix, forcing, reference = build_linear_model()
    delay_samples = round(latency / DT)
    commands = np.zeros((SAMPLE_COUNT + delay_samples, 3))
    states = np.zeros((SAMPLE_COUNT + 1, 12))
    states[0, :3] = reference[0, :3] + sample_offset_and_wind(TUNING_SEED)[0]
    controller.reset()
    for k, row in enumerate(reference):
        commands[k + delay_samples] = controller.step(k * DT, states[k, :6], row[:6], row[6:])
        states[k + 1] = transition @ states[k] + input_matrix @ commands[k] + forcing[k]
    return states[:-1, :3] - reference[:, :3]


def compute_rms(errors):
    return float(np.sqrt(np.mean(np.sum(errors**2, axis=1))))


def compute_final_error(errors):
    """Return the RMS error of the last two laps, or infinity if the flight ended early."""
    return compute_rms(errors[-2 * LAP_SAMPLES :]) if len(errors) == SAMPLE_COUNT else np.inf


def compute_instability_score(errors):
    """Return at most 1 if the last lap is within 1 m of the circle and 2 cm of the lap before."""
    if len(errors) < SAMPLE_COUNT:
        return np.inf
    last_lap = errors[-LAP_SAMPLES:]
    change = last_lap - errors[-2 * LAP_SAMPLES : -LAP_SAMPLES]
    return max(compute_rms(last_lap), compute_rms(change) / 0.02)


def is_stable_in_required_conditions(controller):
    """Return whether the loop is stable in each of REQUIRED_CONDITIONS."""
    flights = (
        simulate_rotorpy(controller, TUNING_SEED, **condition) for condition in REQUIRED_CONDITIONS
    )
    return all(compute_instability_score(errors) <= 1 for errors in flights)


def optimize_settings_on_linear_model(name):
    """Minimize the error without latency, among the settings stable at REQUIRED_LATENCY."""

    def decode_settings(point):
        gains = dict(zip(GAIN_RANGES, np.exp(point[1:]).tolist(), strict=True))
        return gains | STRUCTURES[name][round(point[0])]

    def compute_cost(point):
        controller = get_baseline(name, decode_settings(point))
        instability = compute_instability_score(simulate_linear_model(controller, REQUIRED_LATENCY))
        if instability > 1:
            return 10 + instability
        return compute_final_error(simulate_linear_model(controller))

    bounds = [(0, len(STRUCTURES[name]) - 1), *np.log(list(GAIN_RANGES.values()))]
    integrality = [True] + [False] * len(GAIN_RANGES)
    options = {"popsize": 8, "maxiter": 30, "polish": False, "rng": TUNING_SEED}
    return decode_settings(
        differential_evolution(compute_cost, bounds, integrality=integrality, **options).x
    )


def tune_baseline(name):
    """Return the searched settings with the highest loop gain that is robust on RotorPy."""
    searched = optimize_settings_on_linear_model(name)
    for factor in 1.06 ** np.arange(2, -12, -1):
        gains = {key: searched[key] for key in GAIN_RANGES}
        gains["input_gain"] /= factor
        settings = searched | {key: float(f"{value:.3g}") for key, value in gains.items()}
        if is_stable_in_required_conditions(get_baseline(name, settings)):
            return settings
    raise RuntimeError(f"No setting of {name} near {searched} is stable in {REQUIRED_CONDITIONS}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("controllers", nargs="*", choices=list(FACTORIES), help="default: all")
    parser.add_argument("--retune", action="store_true", help="search the baselines' gains again")
    arguments = parser.parse_args()
    names = arguments.controllers or list(FACTORIES)
    if arguments.retune:
        for name in filter(BASELINES.__contains__, names):
            TUNED[name] = tune_baseline(name)
            print(f"{name}: {TUNED[name]}", flush=True)
    print("RMS position error in cm, over the last 10 s: mean (minimum to maximum) of the seeds\n")
    print("| Controller |", " | ".join(CONDITIONS), "| Stable in the required conditions |")
    print("|---" * (len(CONDITIONS) + 2) + "|")
    for name in names:
        controller = FACTORIES[name]()
        cells = [name]
        for condition in CONDITIONS.values():
            flights = (simulate_rotorpy(controller, seed, **condition) for seed in REPORT_SEEDS)
            errors = 100 * np.array([compute_final_error(flight) for flight in flights])
            cells.append(f"{errors.mean():.3g} ({errors.min():.3g} to {errors.max():.3g})")
        cells.append("yes" if is_stable_in_required_conditions(controller) else "no")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

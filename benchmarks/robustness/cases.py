"""The plants and references of the benchmark, as configs of `train`."""

import math
from typing import Any

import hydra
import numpy as np

from rnn_track.cli import CONF, plain

REFERENCES = ("sines", "aperiodic", "steps")
SINUSOIDAL_REFERENCES = ("sines", "aperiodic")
SINUSOID_COUNT = 12
STEP_PERIOD = 7.0

_DEVELOPMENT = "experiment=custom plant._target_=benchmarks.robustness.development_plants."
_HELD_OUT = "experiment=custom plant._target_=benchmarks.robustness.held_out_plants."
PLANTS = {
    "development": {
        "lorenz": "experiment=unknown_lorenz",
        "chua": "experiment=unknown_chua",
        "hopfield": "experiment=unknown_hopfield",
        "mackey_glass": "experiment=unknown_mackey_glass",
        "delayed_pendulum": f"{_DEVELOPMENT}DelayedPendulum",
        "wing_rock": f"{_DEVELOPMENT}WingRock",
        "friction_dead_zone": f"{_DEVELOPMENT}FrictionWithDeadZone",
        "state_dependent_gain": f"{_DEVELOPMENT}StateDependentGain",
        "mackey_glass_off_grid": "experiment=unknown_mackey_glass lag=2.125",
        "forced_duffing": "experiment=custom plant=duffing plant.history=[0.5,0]",
    },
    "held out": {
        "ikeda": f"{_HELD_OUT}Ikeda",
        "hutchinson": f"{_HELD_OUT}Hutchinson",
        "fitzhugh_nagumo": f"{_HELD_OUT}FitzHughNagumo",
        "rigid_body": f"{_HELD_OUT}RigidBody",
        "thomas": f"{_HELD_OUT}Thomas amplitude=2",
        "delayed_van_der_pol": f"{_HELD_OUT}DelayedVanDerPol",
        "chatter": f"{_HELD_OUT}Chatter",
        "crank": f"{_HELD_OUT}Crank",
        "hydraulic_valve": f"{_HELD_OUT}HydraulicValve",
        "coupled_pendulums": f"{_HELD_OUT}CoupledPendulums",
    },
}
OVERRIDES = {name: overrides for group in PLANTS.values() for name, overrides in group.items()}


def compose_config(plant: str, overrides: str = "") -> dict[str, Any]:
    """Return the config of `plant` under the default controller, for 100 s."""
    with hydra.initialize_config_dir(str(CONF)):
        return plain(hydra.compose("train", f"{OVERRIDES[plant]} duration=100 {overrides}".split()))


def make_reference(kind: str, config: dict[str, Any], size: int, seed: int) -> dict[str, Any]:
    """Return the config of a reference with `size` components, at the plant's amplitude."""
    generator = np.random.default_rng([seed, REFERENCES.index(kind)])
    amplitude = config["amplitude"]
    if kind == "steps":
        times = np.append(0.0, np.arange(STEP_PERIOD - 2, 100, STEP_PERIOD))
        values = amplitude * generator.uniform(-1, 1, (len(times), size))
        settings = {"times": times.tolist(), "values": values.tolist(), "rise": 1.0}
        return {"_target_": "rnn_track.systems.Steps", **settings}
    phases = generator.uniform(0, 2 * math.pi, SINUSOID_COUNT).tolist()
    if kind == "sines":  # the shipped pair, padded so that both kinds share compiled code
        padding = [0.0] * (SINUSOID_COUNT - 2)
        settings = {"ratios": [1.0, 0.37, *padding], "shares": [1.0, 0.5, *padding]}
    else:  # incommensurate frequencies, with the power of the shipped pair
        settings = {
            "frequency": [1.0, 1.07, 0.93],
            "ratios": generator.uniform(0.2, 2.5, SINUSOID_COUNT).tolist(),
            "shares": [math.sqrt(1.25 / SINUSOID_COUNT)] * SINUSOID_COUNT,
        }
    settings |= {"amplitude": amplitude, "phases": phases}
    return {"_target_": "rnn_track.systems.Sines", **settings}

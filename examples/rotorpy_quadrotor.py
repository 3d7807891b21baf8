"""Fly RotorPy's Hummingbird quadrotor on a circle of 1.5 m at 0.2 Hz, in 5 m/s of wind.

The controller is the position loop. It commands an acceleration, which RotorPy's attitude loop
and motors produce with a phase lag. It is given the mass and gravity, but no model of drag or wind.
"""

from collections import deque

import numpy as np
from rotorpy.trajectories.circular_traj import ThreeDCircularTraj
from rotorpy.vehicles.hummingbird_params import quad_params
from rotorpy.vehicles.multirotor import Multirotor
from rotorpy.wind.default_winds import ConstantWind

from rnn_track import control
from rnn_track.control.sampled import SampledController
from rnn_track.networks import Chebyshev, Model

DT = 0.01
RADIUS = 1.5
GRAVITY = np.array([0.0, 0.0, 9.81])
CIRCLE = ThreeDCircularTraj(radius=np.array([RADIUS, RADIUS, 0.0]), freq=np.full(3, 0.2))
MAX_ACCELERATION = 9.0  # m/s² on each axis; below gravity, so the thrust stays positive
MAX_ERROR = 5.0  # m; a flight ends here
# The linear loop has three poles at −BANDWIDTH, a sixth of the attitude loop's 12 rad/s.
BANDWIDTH = 2.0
PI_GAINS = {"kp": 2 * BANDWIDTH, "ki": BANDWIDTH**2}


def make_controller(controller, law, surface=BANDWIDTH):
    """Return a position loop that takes (position, velocity) and gives an acceleration."""
    network = Model(Chebyshev(6, lags=[]), scale=RADIUS, order=2)
    actuator = control.Actuator(inputs=(3,), limit=MAX_ACCELERATION)
    tracker = control.Tracker(network, controller, law, actuator, surface=surface)
    return SampledController(tracker, DT)


def make_default_controller():
    # kp + surface is the loop's crossover. With kp alone, the law detects the circle as ringing.
    law = control.LeastSquares(bandwidth=PI_GAINS["kp"] + BANDWIDTH)
    return make_controller(control.Feedforward(**PI_GAINS), law)


def simulate_flight(controller, wind, duration=20.0, offset=0.0, latency=0.0, mass_ratio=1.0):
    """Return the position errors in m, shape (samples, 3). The flight ends early at MAX_ERROR.

    Args:
        controller: Has the `step` of a `SampledController`.
        wind: A wind profile of RotorPy.
        duration: In seconds.
        offset: The initial position error in m, shape (3,). The vehicle starts at rest.
        latency: Added delay of the command in seconds, a multiple of DT.
        mass_ratio: The true mass over the mass that the controller is given.
    """
    mass = mass_ratio * quad_params["mass"]
    vehicle = Multirotor(quad_params | {"mass": mass}, control_abstraction="cmd_acc")
    hover_speed = np.sqrt(mass * GRAVITY[2] / (4 * quad_params["k_eta"]))
    state = {
        "x": CIRCLE.update(0.0)["x"] + offset,
        "v": np.zeros(3),
        "q": np.array([0.0, 0.0, 0.0, 1.0]),
        "w": np.zeros(3),
        "rotor_speeds": np.full(4, hover_speed),
    }
    commands = deque([np.zeros(3)] * round(latency / DT))
    errors = []
    for t in DT * np.arange(round(duration / DT)):
        target = CIRCLE.update(t)
        errors.append(state["x"] - target["x"])
        if np.linalg.norm(errors[-1]) > MAX_ERROR:
            break
        measurement = np.concatenate([state["x"], state["v"]])
        reference = np.concatenate([target["x"], target["x_dot"]])
        commands.append(controller.step(t, measurement, reference, target["x_ddot"]))
        state["wind"] = wind.update(t, state["x"])
        # RotorPy multiplies cmd_acc by the true mass.
        state = vehicle.step(state, {"cmd_acc": (commands.popleft() + GRAVITY) / mass_ratio}, DT)
    return np.array(errors)


if __name__ == "__main__":
    errors = simulate_flight(make_default_controller(), ConstantWind(5.0, 0.0, 0.0))
    rms_error = np.sqrt(np.mean(np.sum(errors[-1000:] ** 2, axis=1)))
    print(f"RMS position error over the last 10 s: {100 * rms_error:.2f} cm")

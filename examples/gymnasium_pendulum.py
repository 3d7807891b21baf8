"""Track a sinusoid about the upright with Gymnasium's Pendulum-v1, given only the input gain.

The torque limit can balance gravity only within 0.41 rad of the upright, so the episode starts
inside that range.
"""

import gymnasium
import numpy as np

from rnn_track.control import Actuator, Feedforward, LeastSquares, Tracker
from rnn_track.control.sampled import SampledController
from rnn_track.networks import Bias, Linear, Model, Polynomial

AMPLITUDE = 0.25
FREQUENCY = 1.0


def simulate_tracking(law, seconds=40, seed=0):
    """Return rows of (t, reference, angle, torque) under the adaptation `law`."""
    env = gymnasium.make("Pendulum-v1", max_episode_steps=-1)
    dt = env.unwrapped.dt
    features = [Bias(2), Linear(2), Polynomial(2, degree=3, lowest=3)]
    network = Model(features, scale=AMPLITUDE, order=2)
    actuator = Actuator(inputs=(1,), matrix=[[3.0]], limit=2.0)
    tracker = Tracker(network, Feedforward(kp=10.0, ki=25.0), law, actuator)
    controller = SampledController(tracker, dt)

    (cos, sin, velocity), _ = env.reset(seed=seed, options={"x_init": 0.2, "y_init": 0.2})
    rows = []
    for t in np.arange(0, seconds, dt):
        angle = np.arctan2(sin, cos)
        phase = FREQUENCY * t
        r = AMPLITUDE * np.sin(phase)
        rate = AMPLITUDE * FREQUENCY * np.cos(phase)
        torque = controller.step(t, [angle, velocity], [r, rate], -(FREQUENCY**2) * r)
        rows.append((t, r, angle, torque[0]))
        (cos, sin, velocity), *_ = env.step(torque)
    return np.array(rows)


if __name__ == "__main__":
    _, reference, angle, torque = simulate_tracking(LeastSquares()).T
    error = np.sqrt(np.mean((angle - reference)[-200:] ** 2))
    print(f"RMS error {error:.1e} rad, peak torque {abs(torque).max():.2f}")

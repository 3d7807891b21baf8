"""A log as the reference of a closed loop, and as a replayed plant."""

import numpy as np
import torch

from rnn_track.experiment import build_loop
from rnn_track.sysid.replay import log_reference


def test_log_reference_interpolates_the_logged_output(compose_config, log_path):
    settings = f"reference=log reference.path={log_path} reference.output=y reference.time=t"
    loop = build_loop(compose_config(f"experiment=unknown_mackey_glass {settings}"))
    t, _, y, _ = np.loadtxt(log_path, delimiter=",", skiprows=1).T
    np.testing.assert_allclose(loop.reference(torch.from_numpy(t))[:, 0], y, atol=1e-9)


def test_smoothing_attenuates_a_sine_by_the_gaussian_response(tmp_path):
    t = np.arange(2000) / 100
    np.savetxt(tmp_path / "sine.txt", np.sin(3 * t))
    reference = log_reference(1, smoothing=0.2, path=tmp_path / "sine.txt", output=0, dt=0.01)
    expected = np.exp(-((3 * 0.2) ** 2) / 2) * np.sin(3 * t[100:-100])
    np.testing.assert_allclose(reference(torch.from_numpy(t[100:-100]))[:, 0], expected, atol=2e-4)


def test_identifier_learns_the_plant_from_a_replayed_log(compose_config, log_path):
    settings = f"plant.path={log_path} plant.input=u plant.output=y plant.time=t"
    loop = build_loop(compose_config(f"experiment=replay {settings}"))
    weights = loop.simulate(torch.tensor([0.0, 100.0]).double())["weights"][-1]
    gains = weights[:, 1:] * loop.network.normaliser / loop.network.scale
    np.testing.assert_allclose(gains, [[-0.5, 1.5], [0, 0]], rtol=0.1, atol=1e-9)

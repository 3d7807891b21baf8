"""Loading a network from a checkpoint."""

import pytest
import torch

from rnn_track.errors import InputError
from rnn_track.networks import Activations, Model
from rnn_track.training.checkpoints import load_network


def make_version_1_checkpoint(**overrides):
    """Return a checkpoint as the first release wrote it, which later releases must load."""
    network = {
        "weights": torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.float64),
        "centre": torch.zeros(2, dtype=torch.float64),
        "scale": torch.ones(2, dtype=torch.float64),
        "normaliser": torch.tensor(1.0, dtype=torch.float64),
        "maps.0.delays.0.lag": torch.tensor(1.5, dtype=torch.float64),
    }
    return {"format_version": 1, "network": network, "time": 40.0, "config": {}} | overrides


def test_version_1_checkpoint_loads_weights_and_learned_delay(tmp_path):
    torch.save(make_version_1_checkpoint(), tmp_path / "checkpoint.pt")
    network = Model(Activations(2, delay=1.0))
    shared_lag = network.delays[0].lag
    load_network(network, tmp_path)
    assert network.weights.tolist() == [[1, 2], [3, 4]]
    assert network.delays[0].lag == network.delays[0].longest == 1.5
    assert shared_lag == 1.0


@pytest.mark.parametrize(
    ("content", "size", "message"),
    [
        (make_version_1_checkpoint(), 3, "different network"),
        (make_version_1_checkpoint(format_version=2), 2, "newer"),
        (make_version_1_checkpoint(network=None), 2, "no network"),
        (
            make_version_1_checkpoint(config=print),
            2,
            "not a checkpoint",
        ),  # only unsafe loading gives a function
        ([1, 2], 2, "not a checkpoint"),
    ],
)
def test_load_rejects_invalid_checkpoint(tmp_path, content, size, message):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match=message):
        load_network(Model(Activations(size, delay=1.0)), tmp_path)


@pytest.mark.parametrize("byte_count", [0, 10, 700])
def test_load_rejects_truncated_checkpoint(tmp_path, byte_count):
    path = tmp_path / "checkpoint.pt"
    torch.save(make_version_1_checkpoint(), path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match="corrupt"):
        load_network(Model(Activations(2, delay=1.0)), path)

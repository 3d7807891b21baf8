"""Tests that each option in conf/ runs, with equal results on native and torchdiffeq."""

import functools
import logging

import numpy as np
import pytest
import torch

from rnn_track import stability
from rnn_track.config.factory import instantiate_targets
from rnn_track.errors import UnsupportedError
from rnn_track.experiment import build_loop
from rnn_track.experiment.dead_time import prepare_dead_time_run
from rnn_track.experiment.single_run import prepare_run
from rnn_track.systems import Graph
from rnn_track.systems.past import ConstantStatePast

TESTED_CONFIGS = set()


def simulate_signals(config, engine, directory):
    simulation = prepare_run({**config, "engine": engine}, directory / engine).simulation
    chunks = list(simulation)
    assert simulation.engine == engine
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def test_option_gives_finite_state_derivatives(option, make_valid_config):
    config = make_valid_config(option)
    if "plant" not in config or "trial" in config:  # `config` has no continuous loop
        return
    loop = build_loop(config)
    state = loop.history()
    rates = loop(
        torch.tensor(3.0, dtype=torch.float64), state, functools.partial(ConstantStatePast, state)
    )
    assert {name: tensor.shape for name, tensor in rates.items()} == {
        name: tensor.shape for name, tensor in state.items()
    }
    assert all(rate.isfinite().all() for rate in rates.values())


def test_native_and_torchdiffeq_results_match_for_option(
    option, make_valid_config, tmp_path, caplog
):
    command = option[0]
    config = make_valid_config(option)
    # Several options give the same config, such as the default option of each group.
    if repr(config) in TESTED_CONFIGS:
        return
    if command == "certify":
        assert_stability_analysis_succeeds(instantiate_targets(config["system"], "system", {}))
    elif "trial" in config:
        assert np.isfinite(prepare_dead_time_run(config, tmp_path).execute(False)["rms_error"])
    else:
        native, eager = (
            simulate_signals(config, item, tmp_path) for item in ("native", "torchdiffeq")
        )
        assert native["t"][-1] == config["duration"]
        assert native.keys() == eager.keys()
        # The engines differ in step sizes and in the RK4 variant. An offline fit uses RK4 too.
        uses_rk4 = config["solver"]["method"] == "rk4" or config["trainer"]["mode"] == "offline"
        tolerance = 5e-4 if uses_rk4 else 1e-5
        for name, signal in eager.items():
            np.testing.assert_allclose(
                native[name], signal, 0, tolerance * abs(signal).max() + 1e-9, err_msg=name
            )
    # A survey or a fit ignores `engine`, and logs a warning if it falls back to torchdiffeq.
    assert not [item.message for item in caplog.records if item.levelno >= logging.WARNING]
    TESTED_CONFIGS.add(repr(config))


def assert_stability_analysis_succeeds(system):
    if isinstance(system, Graph):
        assert stability.pin(system).certified
    else:
        bracket = stability.certify_delay(system, order=0, functional="plain", tolerance=0.3)
        assert bracket.witness or bracket.certificate.check() > 0


def test_native_engine_refuses_uncompilable_plant(compose_with_requirements, tmp_path):
    config = compose_with_requirements("train", "experiment=custom network=linear duration=0.004")
    config["plant"]["_target_"] = f"{__file__}:Branching"
    with pytest.raises(UnsupportedError):
        simulate_signals(config, "native", tmp_path)


class Branching(torch.nn.Module):
    history = (1.0,)

    def forward(self, t, x, past, u):
        return u + float(np.tanh(x.item()))

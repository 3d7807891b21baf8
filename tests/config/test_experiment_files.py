"""Tests of user-written experiment files and plant modules, and of their error messages."""

import math
import sys

import pytest

from rnn_track import ddeint, train
from rnn_track.experiment import build_loop

EXPERIMENT_HEADER = "# @package _global_\ndefaults: [unknown_chua, _self_]\n"


@pytest.fixture
def run_experiment_file(tmp_path, monkeypatch, capsys):
    """Return a function that runs `train` on YAML text, and returns its error text or None."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    (tmp_path / "experiment").mkdir()

    def run_experiment_file(text, *overrides):
        (tmp_path / "experiment/mine.yaml").write_text(text, "latin-1")
        options = "hydra.run.dir=out", "--config-dir=."
        monkeypatch.setattr(sys, "argv", ["train", "experiment=mine", *overrides, *options])
        try:
            train.main()
        except SystemExit as exit_error:
            assert not (tmp_path / "out").exists()
            return f"{exit_error.code} {capsys.readouterr().err}"

    return run_experiment_file


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{EXPERIMENT_HEADER}durration: 3", "of this command. Did you mean duration?"),
        (f"{EXPERIMENT_HEADER}noise: {{precent: 3}}", "Did you mean noise.percent?"),
        (f"{EXPERIMENT_HEADER}law: gradient", "- override /law: NAME"),
        (f"{EXPERIMENT_HEADER}lag: ${{nothing}}", "lag: Interpolation key 'nothing' not found"),
        (f"{EXPERIMENT_HEADER}lag: ${{noise.interval}}\ninterval: 3", "interval is not a setting"),
        ("duration: 3", "# @package _global_"),
        ("defaults: 3", "defaults must be a list"),
        ("\xff", "cannot use this config"),
    ],
)
def test_invalid_experiment_file_gives_specific_error(text, message, run_experiment_file):
    assert message in run_experiment_file(text)


@pytest.mark.parametrize("name", ["span", "dt"])  # dt is also a setting of export
def test_interpolation_variable_is_accepted(name, run_experiment_file):
    text = f"{EXPERIMENT_HEADER}{name}: 0.01\nduration: ${{{name}}}\nfigures: false"
    assert run_experiment_file(text, "network=linear", "law=gradient") is None


def test_plant_may_have_unresolvable_annotations(compose_with_requirements, tmp_path):
    (tmp_path / "hinted.py").write_text(
        "import torch\n"
        "class Leak(torch.nn.Module):\n"
        "    history = (1.0,)\n"
        "    def __init__(self, rate: Rate = 2.0):\n"
        "        super().__init__()\n"
        "        self.rate = rate\n"
        "    def forward(self, t: Tensor, x: Tensor, past: Past, u: Tensor = 0.0) -> Tensor:\n"
        "        return u - self.rate * x\n"
    )
    config = compose_with_requirements("train", "experiment=custom network=linear network.scale=1")
    config["plant"]["_target_"] = f"{tmp_path / 'hinted.py'}:Leak"
    plant = build_loop(config).plant
    assert ddeint(plant, 1.0, [0, 1])[-1].item() == pytest.approx(math.exp(-2), rel=1e-5)

"""The `certify` command: its metrics, its output and its errors."""

from math import acos, sqrt

import pytest
import torch

from rnn_track import networks
from rnn_track.cli import CONF
from rnn_track.stability import Certificate
from rnn_track.training.checkpoints import make_checkpoint

SCALAR_SYSTEM = ["system=hopfield", "system.decay=[1]", "system.weight=[[0]]", "system.slope=[1]"]
SCALAR_SYSTEM += ["system.delayed_weight=[[-2]]"]
DELAY_MARGIN = acos(-0.5) / sqrt(3)


@pytest.fixture
def run_certify(run_command):
    """Return a function that runs the command, and asserts that it succeeds."""

    def run_certify_command(*overrides, directory="out"):
        result = run_command(*overrides, name="certify", directory=directory)
        assert result.status == 0, result.err
        return result

    return run_certify_command


def test_search_writes_bracket_and_valid_certificate(run_certify):
    metrics = run_certify(*SCALAR_SYSTEM, "delay.rate=0.5", "order=1", "tolerance=0.01").metrics
    certified_delay = metrics["certified_delay"]
    assert 0.8 * DELAY_MARGIN < certified_delay < metrics["unstable_delay"] < 1.0001 * DELAY_MARGIN
    checked = run_certify("check=out", directory="check").metrics
    assert (checked["certified_delay"], checked["delay_rate"]) == (certified_delay, 0.5)


def test_fixed_delay_reports_decay_rate_and_gain(run_certify):
    result = run_certify(*SCALAR_SYSTEM, "delay.at=0.5", "decay_rate=true", "disturbance_gain=true")
    metrics = result.metrics
    assert metrics["certified_delay"] == metrics["bounds_delay"] == 0.5
    assert result.out.count("at a delay of 0.5; a member") == 2
    assert 0 < metrics["decay_rate"] < metrics["decay_rate_attained"]
    assert metrics["disturbance_gain"] > metrics["disturbance_gain_attained"]
    assert Certificate.load(result.directory / "decay_rate.npz").check() > 0


def test_delay_above_margin_reports_unstable_delay(run_certify):
    metrics = run_certify(*SCALAR_SYSTEM, "delay.at=2").metrics
    assert metrics["certified_delay"] is None
    assert metrics["unstable_delay"] == pytest.approx(DELAY_MARGIN, rel=1e-4)


def test_delay_independent_proof_reports_finite_delay(run_certify):
    horizon = run_certify("system=two_neurons").metrics["certified_delay"]
    assert horizon > 100
    assert run_certify("check=out", directory="check").metrics["certified_delay"] == horizon
    metrics = run_certify("system=two_neurons", "delay.at=inf", directory="at").metrics
    assert metrics["certified_delay"] == horizon


def test_undelayed_system_reports_zero_certified_delay(run_certify):
    metrics = run_certify("system=hopfield", "system.weight=[[-2]]", "delay.at=5").metrics
    assert metrics["certified_delay"] == 0
    assert run_certify("check=out", directory="check").metrics["certified_delay"] == 0


def test_witness_summary_includes_amplification(run_certify):
    overrides = "system=cohen_grossberg", "system.delayed_weight=[[-2]]", "functional=m_matrix"
    assert "slopes [1.] and amplifications [2.]" in run_certify(*overrides).out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("system=hopfield system.weight=[[-2]] system.delay=5", "delay acts on delayed_weight"),
        ("system=linear system.matrix=[[-1]] system.window=5", "acts on distributed_matrix"),
        ("system=cohen_grossberg system.weight=[[-2]] system.damped=no", "true or false"),
        ("system=lorenz_chen delay.at=3", "delay.at does not apply"),
        ("system=lorenz_chen pinning.nodes=0", "no gains on nodes [0]"),
    ],
)
def test_inapplicable_setting_is_rejected(run_command, overrides, message):
    result = run_command(*overrides.split(), name="certify")
    assert result.status != 0
    assert message in result.err


def test_missing_proof_is_not_reported_as_instability(run_certify):
    result = run_certify("system=static_two", "system.gain=1.9999")
    assert (result.metrics["certified"], result.metrics["unstable_delay"]) == (False, None)
    assert "not certified, and not shown unstable" in result.out


@pytest.mark.parametrize(("delay", "expected"), [(1.2, True), (1.21, False)])
def test_metrics_report_whether_nominal_delay_is_certified(run_certify, delay, expected):
    metrics = run_certify(*SCALAR_SYSTEM, f"system.delay={delay}").metrics
    assert metrics["own_delay_certified"] is expected


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONF / "system").glob("*.yaml")))
def test_every_system_option_is_certified(run_certify, name):
    overrides = {
        "hopfield": ["system.weight=[[0.5]]"],
        "cohen_grossberg": ["system.delayed_weight=[[0.5]]"],
        "static": ["system.weight=[[0.5]]"],
        "linear": ["system.matrix=[[-1]]"],
        "linear_window": ["delay.min=0.5"],
        "lorenz_chen": ["pinning.duration=0.5", "delay.at=null"],
    }
    assert run_certify(f"system={name}", "delay.at=1", *overrides.get(name, [])).metrics[
        "certified"
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("system.decay=[1,2]", "system.decay must have shape"),
        ("system.weight=[[1,2]]", "system.weight must be a square"),
        ("system.slope=-1", "system.slope must be at least"),
        ("system.delayed_weight=[[nan]]", "must be finite"),
        ("delay.rate=-1", "delay.rate must be"),
        ("delay.rate=fast", "delay.rate must be"),
        ("order=1.5", "order must be"),
        ("lmi_solver=osqp", "lmi_solver must be one of structured, clarabel"),
        ("decay_rate=true", "set delay.at"),
        ("check=absent.npz", "absent.npz"),
        ("checkpoint=absent", "absent"),
    ],
)
def test_invalid_setting_error_names_key(run_command, override, message):
    result = run_command(*SCALAR_SYSTEM, override, name="certify")
    assert result.status != 0
    assert message in result.err


def test_checkpoint_is_certified_without_instantiating_config(run_certify, tmp_path):
    model = networks.Model(networks.Activations(1, delay=1.0), decay=1.0, weights=-2.0)
    config = {"network": {"_target_": "sys.exit"}}
    torch.save(make_checkpoint(model, 0.0, config), tmp_path / "checkpoint.pt")
    metrics = run_certify(f"checkpoint={tmp_path / 'checkpoint.pt'}").metrics
    certified_delay = metrics["certified_delay"]
    assert 0.999 * DELAY_MARGIN < certified_delay < DELAY_MARGIN < metrics["unstable_delay"]
    assert metrics["own_delay_certified"]

"""SIGTERM ends every command with status 143, and saves what Ctrl-C saves."""

import signal
import sys

import pytest
import torch

from rnn_track.report.interrupts import (
    TerminationInterrupt,
    defer_interrupt,
    interrupt_on_termination,
)
from rnn_track.training.module import ShootingModule
from rnn_track.training.offline import fit
from rnn_track.training.recording import Recording

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

SHORT_RUN = "experiment=unknown_mackey_glass law=gradient network=linear duration=1 figures=false"
OFFLINE_FIT = "trainer=offline trainer.enable_progress_bar=false trainer.max_epochs=2 survey=5"


def send_sigterm(*_, **__):
    assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL  # it would end the test process
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("command", "function"),
    [
        ("tune", "rnn_track.tune.run_tuning"),
        ("compare", "rnn_track.compare.run_comparison"),
        ("identify", "rnn_track.identify.parse_composed_config"),
        ("certify", "rnn_track.certify.parse_composed_config"),
        ("export", "rnn_track.export.get_override_keys"),
    ],
)
def test_terminated_command_exits_with_143(run_command, monkeypatch, command, function):
    monkeypatch.setattr(function, send_sigterm)
    result = run_command(name=command)
    assert (result.status, result.err) == (143, "Terminated.\n")
    assert not result.directory.exists()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_run_resumes_after_sigterm_in_fit_and_in_simulation(run_command, monkeypatch):
    overrides = f"{SHORT_RUN} {OFFLINE_FIT}".split()
    expected = run_command(*overrides, directory="expected")
    with monkeypatch.context() as patch:
        patch.setattr(ShootingModule, "on_train_epoch_end", send_sigterm)
        result = run_command(*overrides)
    assert result.status == 143 and "resume=out" in result.err
    with monkeypatch.context() as patch:
        patch.setattr("rnn_track.report.tensorboard.TensorBoardWriter.add_curves", send_sigterm)
        assert run_command("resume=out", directory=None).status == 143
    assert (result.metrics["status"], result.metrics["reason"]) == ("interrupted", "SIGTERM")
    assert run_command("resume=out", directory=None).status == 0
    result.assert_identical(expected)


def test_terminated_fit_exits_with_143_from_python(monkeypatch):
    class Decay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

        def forward(self, t, x, past, u):
            return u - self.rate * x

    states = torch.exp(-0.01 * torch.arange(300.0, dtype=torch.float64))[:, None]
    monkeypatch.setattr(ShootingModule, "on_train_epoch_end", send_sigterm)
    options = {"enable_progress_bar": False}
    with pytest.raises(SystemExit, match="143"):
        fit(Decay(), Recording(states, 0 * states, 0.01), engine="torchdiffeq", trainer=options)


def test_repeated_sigterm_does_not_abort_saving():
    stages = []
    with pytest.raises(TerminationInterrupt), interrupt_on_termination():
        try:
            with defer_interrupt():
                send_sigterm()
                send_sigterm()
                stages.append("chunk")
        finally:
            send_sigterm()
            stages.append("checkpoint")
    assert stages == ["chunk", "checkpoint"]

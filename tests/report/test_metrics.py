"""Metrics and downsampled curves of stored signals, against closed forms."""

import numpy as np
import pytest

from rnn_track.report import reductions
from rnn_track.report.curves import compute_curves
from rnn_track.report.metrics import compute_tracking_metrics
from rnn_track.report.trajectory import TrajectoryWriter, open_trajectory

from .signals import TIMES, make_signals, split_into_chunks


@pytest.fixture
def store_signals(tmp_path, monkeypatch):
    """Write signals and their curves to disk, to be read in blocks of 100 samples."""
    monkeypatch.setattr(reductions, "_BLOCK_ENTRIES", 100)

    def write_and_open_trajectory(signals):
        writer = TrajectoryWriter(tmp_path, len(TIMES))
        for chunk in split_into_chunks(signals):
            writer.append_chunk(chunk | compute_curves(chunk))
        writer.pack_files()
        return open_trajectory(tmp_path)

    return write_and_open_trajectory


def test_metrics_match_closed_form_for_exponential_recovery(store_signals):
    error = 0.01 + np.where(TIMES >= 10, np.exp(10 - TIMES), 0)
    changes = {"step": 10.0, "after the end": 50.0}
    metrics = compute_tracking_metrics(store_signals(make_signals(error)), 0.0, changes)
    assert metrics["control_effort"] == pytest.approx(5)
    assert metrics["control_energy"] == pytest.approx(25 * 20)
    assert metrics["weight_norm"] == pytest.approx(2 * 20)
    (change,) = metrics["changes"].values()
    assert change["rms_error_before"] == pytest.approx(0.01)
    assert change["peak_error"] == pytest.approx(1.01)
    assert change["recovery_time"] == pytest.approx(np.log(100), abs=0.01)  # where |e| = 0.02


def test_lyapunov_increase_spans_blocks_and_starts_with_control(store_signals):
    # t = 1 is before control starts, and t = 5 is the first sample of a block.
    lyapunov = np.exp(-TIMES) + 7 * (TIMES >= 1) + 0.5 * (TIMES >= 5)
    signals = store_signals(make_signals(TIMES, lyapunov=lyapunov))
    metrics = compute_tracking_metrics(signals, 2.0, {})
    assert metrics["lyapunov_max_increase"] == pytest.approx(0.5, abs=1e-3)


def test_peak_and_energy_include_transients_between_samples(store_signals):
    transients = np.array([[0.993, 5.0], [0.994, 105.0], [0.995, 5.0]])  # between two blocks
    metrics = compute_tracking_metrics(store_signals(make_signals(TIMES)), 0.0, {}, transients)
    assert metrics["peak_control"] == 105
    assert metrics["control_energy"] == pytest.approx(25 * 20 + 0.001 * (105**2 - 25))


def test_envelope_preserves_single_sample_peak(store_signals):
    signals = store_signals(make_signals(1.0 * (TIMES == 12.34)))
    t, error = reductions.compute_envelope(signals["t"], signals["error"], max_points=50)
    np.testing.assert_array_equal(t, TIMES[::41])
    np.testing.assert_allclose(error, t == TIMES[1234 // 41 * 41])

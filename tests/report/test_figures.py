"""The plotted data agree with the metrics and the trajectory, whatever the decimation."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from rnn_track.report.plots.ensemble import SettingAxis, draw_error_map
from rnn_track.report.plots.identification import FreeRunColumn, draw_free_runs
from rnn_track.report.plots.nodes import draw_node_errors
from rnn_track.report.weight_subsample import WeightSubsample


@pytest.fixture
def figures(monkeypatch):
    """The list of saved figures, which are not rendered."""
    saved_figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved_figures.append(figure))
    monkeypatch.setattr(Figure, "get_layout_engine", lambda _: None)
    return saved_figures


def get_line_peaks(figures, label):
    (axes,) = (axes for figure in figures for axes in figure.axes if label in axes.get_ylabel())
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    return [np.nanmax(np.abs(line.get_ydata())) for line in lines]


def test_effort_figure_and_curve_reach_peak_control(run_command, figures):
    result = run_command("duration=2.5")
    expected = result.metrics["peak_control"]
    assert expected > 4 * result.trajectory["effort"].max()  # the peak is between two samples
    assert get_line_peaks(figures, "effort") == [expected]
    assert max(value for _, value in result.load_curves()["control/peak"]) == pytest.approx(
        expected
    )


def test_weight_figure_shows_largest_weights(run_command, figures):
    overrides = "experiment=unknown_lorenz", "law=gradient", "duration=1", "sample_time=0.0004"
    weights = run_command(*overrides).trajectory["weights"]
    expected = np.sort(np.abs(weights).max(0), axis=None)[::-1]
    assert len(expected) > 400
    np.testing.assert_allclose(get_line_peaks(figures, "weights Ŵ"), expected[:40], rtol=1e-6)


def test_weight_curves_do_not_depend_on_chunks_or_extension():
    t = np.arange(5000.0)
    weights = np.random.default_rng(0).standard_normal((len(t), 300)).cumsum(0)
    whole = WeightSubsample(len(t), 300)
    whole.append_weights(0, weights)
    short = WeightSubsample(1500, 300)
    for start in range(0, 1500, 75):
        short.append_weights(start, weights[start : start + 75])
    extended = WeightSubsample(len(t), 300)
    extended.restore_snapshot(short.get_snapshot(), 1500)
    extended.append_weights(1500, weights[1500:])
    np.testing.assert_equal(extended.make_curves(t), whole.make_curves(t))

    times, values = whole.make_curves(t)[0]
    expected = weights[:, np.abs(weights).max(0).argmax()]
    np.testing.assert_allclose(values, expected[times.astype(int)], rtol=1e-6)
    assert np.abs(values).max() == np.abs(expected).max()


def test_node_figure_preserves_single_sample_peak(tmp_path, figures):
    plant = np.ones((4001, 10, 1))
    plant[1234, 3] = 500.0
    signals = {"t": np.arange(4001.0), "plant": plant, "reference": 0 * plant}
    draw_node_errors(tmp_path / "nodes.png", signals, None, {})
    assert figures[0].axes[1].collections[0].get_array().max() == 500


def test_error_map_shows_diverged_members_beyond_the_stable_ones(tmp_path, figures):
    setting = SettingAxis(label="latency", values=np.arange(4.0), scale="linear", is_grid=True)
    errors = np.array([1, 2, np.nan, np.nan])
    draw_error_map(tmp_path / "map.png", [setting], errors, np.isnan(errors))
    assert figures[0].axes[0].get_xlim()[1] > 3


def test_free_run_figure_preserves_single_sample_peak(tmp_path, figures):
    t = np.arange(100_001.0)
    simulated = np.sin(t / 1000)[:, None]
    measured = simulated.copy()
    measured[12_347] -= 9
    inputs = 7.0 * (t == 777)[:, None]
    column = FreeRunColumn("test", t, inputs, measured, simulated, 10)
    draw_free_runs(tmp_path / "fit.png", [column], ["pump"], ["level"])
    assert get_line_peaks(figures, "residual") == [pytest.approx(9)]
    assert get_line_peaks(figures, "pump") == [7]

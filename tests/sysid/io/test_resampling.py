"""Missing values, dropped rows, non-uniform steps and pauses."""

import numpy as np
import pytest

from .example_log import (
    ROWS,
    U,
    Y,
    replace_row,
)


def test_empty_inputs_are_forward_filled_and_empty_outputs_are_nan(read_text):
    log = read_text(replace_row(4, "2.0,,"))
    assert log.u[4, 0] == U[3]
    assert np.isnan(log.y[:, 0]).tolist() == [i == 4 for i in range(12)]
    assert all("line 6" in note for note in log.notes) and len(log.notes) == 2


def test_dropped_rows_become_missing_outputs(read_text):
    log = read_text(replace_row(5, "").replace(ROWS[6], ""))
    assert (log.rows_read, log.dt) == (10, 0.5)
    np.testing.assert_array_equal(log.y[:, 0], np.where(np.isin(range(12), [5, 6]), np.nan, Y))


def test_resampling_preserves_the_input_switching_time(read_text):
    t = np.cumsum(np.random.default_rng(0).uniform(0.3, 1.0, 200))
    text = "\n".join(f"{s},{int(k >= 100)},{3 * s}" for k, s in enumerate(t))
    log = read_text(text, 1, 2, time=0, dt=0.7)
    np.testing.assert_allclose(log.y[:-1, 0], 3 * (t[0] + 0.7 * np.arange(log.samples - 1)))
    assert (1 - log.u).sum() * 0.7 == pytest.approx(t[100] - t[0])
    assert np.count_nonzero(np.diff(log.u[:, 0])) == 2


def test_resampling_keeps_the_values_of_a_slower_sensor(read_text):
    t = np.cumsum(np.random.default_rng(0).uniform(0.3, 1.7, 200))
    text = "\n".join(f"{s},{k % 7},{'' if k % 5 else 3 * s}" for k, s in enumerate(t))
    log = read_text(text, 1, 2, time=0, dt=1)
    observed = np.flatnonzero(~np.isnan(log.y[:, 0]))
    assert len(observed) == 40
    np.testing.assert_allclose(log.y[observed[:-1], 0], 3 * (t[0] + observed[:-1]))


def test_long_pause_starts_a_new_record(read_text):
    log = read_text(
        "\n".join(f"{k + 500 * (k >= 30)},{k % 3},{k}" for k in range(50)), 1, 2, time=0
    )
    assert [(len(record), record.start) for record in log.records] == [(30, 0), (20, 530)]
    assert "line 31" in log.notes[0]

"""The output, error and input of a run under output feedback."""

from pathlib import Path

from rnn_track.report.reductions import StoredSignals, compute_envelope
from rnn_track.report.style import RESULT_STYLE, TARGET_STYLE, open_figure

_MAX_DRAWN_SAMPLES = 20_000


def draw_output_tracking(path: Path, signals: StoredSignals) -> None:
    """Draw the whole error, and the last `_MAX_DRAWN_SAMPLES` of the output and the input."""
    tail = {name: signal[-_MAX_DRAWN_SAMPLES:] for name, signal in signals.items()}
    is_whole_run = len(signals["t"]) <= _MAX_DRAWN_SAMPLES
    with open_figure(path, height=4.5) as figure:
        output_axes, error_axes, input_axes = figure.subplots(
            3, sharex=is_whole_run, height_ratios=(2, 1, 1)
        )
        handles = [
            output_axes.plot(tail["t"], tail["reference"], **TARGET_STYLE)[0],
            output_axes.plot(tail["t"], tail["plant"], **RESULT_STYLE)[0],
        ]
        figure.legend(handles, ["reference", "plant"], ncols=2, loc="outside upper right")
        t, error = compute_envelope(signals["t"], signals["error"])
        error_axes.semilogy(t, error.clip(min=1e-4 * error.max() + 1e-300), **RESULT_STYLE)
        input_axes.plot(tail["t"], tail["control"], drawstyle="steps-post", **RESULT_STYLE)
        output_axes.set(ylabel="output")
        error_axes.set(ylabel="|error|")
        input_axes.set(ylabel="input", xlabel="time")

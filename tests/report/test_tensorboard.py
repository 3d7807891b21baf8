"""The event files, as TensorBoard's Python loader and HParams backend read them."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.backend_context import Context
from tensorboard.util.tensor_util import make_ndarray

from rnn_track.report.tensorboard import TensorBoardWriter


def write_run(directory, sample_count, config, **options):
    t = np.arange(sample_count) / 100
    writer = TensorBoardWriter(directory, sample_count, **options)
    writer.add_curves({"t": t, "error": t, "effort": np.ones_like(t)})
    writer.add_results([], config, {"status": "finished", "rms_error": 1.0})
    writer.close()


def load_runs(directory):
    return EventMultiplexer(tensor_size_guidance={"scalars": 0}).AddRunsFromDirectory(
        str(directory)
    )


def read_points(multiplexer, tag):
    events = multiplexer.Reload().Tensors("run", tag)
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events]


def read_hyperparameter_columns(directory):
    provider = MultiplexerDataProvider(load_runs(directory).Reload(), str(directory))
    backend = Context(TBContext(data_provider=provider))
    request = RequestContext()
    metadata = backend.hparams_metadata(request, "")
    experiment = backend.experiment_from_metadata(request, "", True, metadata, [])
    assert "result/rms_error" in {metric.name.tag for metric in experiment.metric_infos}
    return {column.name: column for column in experiment.hparam_infos}


def test_running_loader_follows_resumed_run(tmp_path):
    write_run(tmp_path / "run", 40, {"duration": 0.39})
    multiplexer = load_runs(tmp_path)
    assert len(read_points(multiplexer, "error/total")) == 40
    for sample_count in 100, 120:
        write_run(tmp_path / "run", sample_count, {"duration": 1.19}, replace=True)
        expected = [(10 * index, index / 100) for index in range(sample_count)]
        for loader in multiplexer, load_runs(tmp_path):
            np.testing.assert_allclose(read_points(loader, "error/total"), expected, rtol=1e-6)
    assert read_hyperparameter_columns(tmp_path)["duration"].domain_interval.max_value == 1.19


def test_hyperparameter_columns_cover_all_runs(tmp_path):
    write_run(tmp_path / "a", 2, {"law": {"gain": 1.0}})
    write_run(tmp_path / "b", 2, {"law": {"covariance": 2.0}})
    assert read_hyperparameter_columns(tmp_path).keys() == {"law.gain", "law.covariance"}


def test_peak_curves_include_transients(tmp_path):
    write_run(tmp_path / "run", 2000, {}, get_transients=lambda: np.array([[0.045, 70.0]]))
    multiplexer = load_runs(tmp_path)
    assert read_points(multiplexer, "control/peak")[:3] == [(40, 1), (90, 70), (140, 1)]
    assert read_points(multiplexer, "error/peak")[0] == (40, pytest.approx(0.04))

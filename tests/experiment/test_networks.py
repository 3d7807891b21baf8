"""Closed loops on graphs: per-edge delays, pinning control and scaling with the node count."""

import networkx
import numpy as np
import pytest
import torch

from rnn_track import ddeint
from rnn_track.experiment import build_loop
from rnn_track.experiment.families import LoopTrace
from rnn_track.solve import Solver
from rnn_track.systems import Coupling
from rnn_track.systems.coupling import PerEdge, select_pinned_nodes


@pytest.mark.parametrize("delay_own", [False, True])
@pytest.mark.parametrize("levels", [None, 3])
def test_coupling_uses_per_edge_delays(engine_name, delay_own, levels):
    """With xⱼ = aⱼ·t in the past, node i gets Σⱼ (aⱼ − aᵢ·delay_own)(−τᵢⱼ) at t = 0."""
    graph = networkx.barabasi_albert_graph(30, 2, seed=0)
    coupling = Coupling(graph=graph, delay=PerEdge(0.5, 1.5, levels), delay_own=delay_own)
    lags = np.zeros((30, 30))
    slopes = torch.linspace(1, 2, 30).double()[:, None]
    lags[coupling.targets, coupling.sources] = coupling.delay.lags
    assert (lags == lags.T).all() and len(np.unique(lags)) == (levels or len(graph.edges)) + 1
    assert lags[lags > 0].min() >= 0.5 and lags.max() <= 1.5

    options = {"observe": coupling, "engine": engine_name}
    actual = ddeint(coupling, lambda t: slopes * t, [0.0, 0.01], **options)[0]
    expected = -(lags * (slopes.T - delay_own * slopes).numpy()).sum(1)
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-12)


@pytest.fixture(params=["native", "torchdiffeq"])
def engine_name(request):
    return request.param


def test_pinning_selects_highest_degree_nodes():
    graph = networkx.barabasi_albert_graph(200, 2, seed=0)
    pinned_nodes = select_pinned_nodes(Coupling(graph=graph), fraction=0.07).tolist()
    degrees = sorted(dict(graph.degree).values())
    assert sorted(graph.degree[node] for node in pinned_nodes) == degrees[-14:]


@pytest.mark.parametrize("experiment", ["small_world", "scale_free"])
def test_pinning_control_synchronizes_unpinned_nodes(run_command, compose_config, experiment):
    overrides = f"experiment={experiment}", "nodes=60", "pinning.fraction=0.2"
    result = run_command(*overrides, f"figures={experiment == 'scale_free'}")
    pinned = build_loop(compose_config(*overrides)).tracker.pinned.flatten().bool().numpy()
    with np.load(result.directory / "trajectory.npz") as run:
        t = run["t"]
        control = run["control"]
        errors = np.linalg.norm(run["plant"] - run["reference"], axis=-1)
    assert pinned.sum() == 12 == result.metrics["nodes"]["pinned"]
    assert control[:, pinned].any((0, 2)).all() and not control[:, ~pinned].any()
    final_rms = np.sqrt((errors[t >= 15] ** 2).mean(0))
    assert final_rms.max() < 0.05 * errors[t < 4].mean()
    assert result.metrics["nodes"]["worst_rms_error"] == pytest.approx(final_rms.max())
    assert (result.directory / "figures/nodes.png").exists() == (experiment == "scale_free")

    uncontrolled = run_command(*overrides, "start=30", "figures=false", directory="uncontrolled")
    assert uncontrolled.metrics["nodes"]["median_rms_error"] > 20 * final_rms.max()


def test_trace_length_is_constant_and_buffers_are_linear_in_node_count(compose_config):
    def measure_sizes(node_count):
        loop = build_loop(compose_config("experiment=scale_free", f"nodes={node_count}"))
        trace = LoopTrace(loop, loop.history(), 1.0, Solver(loop).settings)
        return len(trace.calls), max(tensor.numel() for tensor in loop.buffers())

    small_call_count, _ = measure_sizes(100)
    large_call_count, max_buffer_size = measure_sizes(2000)
    assert small_call_count == large_call_count
    assert max_buffer_size < 10 * 2000


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("pinning.fraction=2", "pinning.fraction must be at most 1"),
        ("pinning.nodes=[4]", "pinning.nodes must be at most 3"),
        ("pinning.nodes=[0.5]", "must contain integer node indices"),
        ("pinning.nodes=[0] pinning.fraction=0.5", "both set"),
        ("pinning.fraction=0.5 pinning.by=luck", "pinning.by must be one of"),
        ("experiment=unknown_lorenz pinning.fraction=0.5", "pinning.fraction needs a graph"),
    ],
)
def test_invalid_pinning_setting_is_named_in_error(run_command, overrides, message):
    result = run_command(*overrides.split())
    assert result.status == 1 and message in result.err

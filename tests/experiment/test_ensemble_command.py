"""Ensembles of the train command, against closed forms and single runs."""

import importlib.util
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from rnn_track.config.sweeps import SweepDesign, SweepPoint
from rnn_track.experiment import build_loop, members
from rnn_track.experiment.ensemble import run_ensemble
from rnn_track.report.ensemble import QuantileHistogram
from rnn_track.report.plots.bands import QUANTILES
from rnn_track.solve.native import ensemble_cpu
from rnn_track.training.device import DeviceField

_path = Path(__file__).parents[1] / "solve/conftest.py"
_spec = importlib.util.spec_from_file_location("solver_ensembles", _path)
_solver_tests = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_solver_tests)
emulated_gpu = _solver_tests.emulated_gpu


def compute_max_error(rate):
    """Return the maximum of exp(−rate·t) over the last quarter of a run of 1 s."""
    return math.exp(-0.75 * rate)


def collect_results(outcomes):
    return {outcome.member_index: outcome.compute_metrics() for outcome in outcomes}


def test_tensor_values_share_compilation_and_python_numbers_recompile(
    run_command, decay_overrides, read_column
):
    result = run_command(
        *decay_overrides, "controller.kp={linspace:[1,3,3]}", "+plant.rate={grid:[0.5,2]}"
    )
    rates = np.add(read_column(result, "controller.kp"), read_column(result, "plant.rate"))
    assert sorted(rates) == [1.5, 2.5, 3, 3.5, 4, 5]
    assert read_column(result, "max_error") == pytest.approx(
        [*map(compute_max_error, rates)], rel=1e-6
    )
    assert (result.metrics["compiles"], result.metrics["engine"]) == (2, "native")
    assert result.metrics["best"]["settings"] == {"controller.kp": 3, "plant.rate": 2}
    assert result.metrics["solve_seconds"] > 0


def test_sweep_varies_unregistered_tensor(run_command, decay_overrides, read_column):
    result = run_command(*decay_overrides, "+plant.drift={grid:[2,4]}")
    expected = [drift / 2 + (1 - drift / 2) * math.exp(-2) for drift in (2, 4)]
    assert read_column(result, "max_error") == pytest.approx(expected, rel=1e-6)


def test_sweep_varies_setting_of_untraceable_plant(run_command, decay_overrides, read_column):
    target = decay_overrides[1].replace(":LinearDecay", ":UntracedStep")
    result = run_command(*decay_overrides, target, "solver.rtol=1e-6", "+plant.step={grid:[0,20]}")
    step_error = math.exp(-2) + 10 * (1 - math.exp(-1))
    assert read_column(result, "max_error") == pytest.approx(
        [compute_max_error(2), step_error], rel=1e-4
    )
    assert result.metrics["engine"] == "torchdiffeq"


def test_members_with_different_jump_times_share_compilation(
    run_command, decay_overrides, read_column
):
    starts = [0.125, 0.3125, 0.5]
    result = run_command(*decay_overrides, "controller.kp=4", f"start={{grid:{starts}}}")
    expected = [compute_max_error(5) * math.exp(4 * start) for start in starts]
    assert read_column(result, "max_error") == pytest.approx(expected, rel=1e-7)
    assert result.metrics["compiles"] == 1


@pytest.mark.parametrize("override", ["ensemble.size=1", "controller.kp={grid:[2000]}"])
def test_effort_metrics_include_start_transient(override, run_command, decay_overrides):
    """From the start, ẍ + kp·ẋ + ki·x = 0 with u = ẋ. It has decayed by the next sample."""
    kp = 2000
    ki = 1e8
    overrides = "+plant.rate=0", f"controller.kp={kp}", f"controller.ki={ki}", "start=0.053"
    metrics = run_command(*decay_overrides, *overrides, "duration=0.1", override).metrics
    t = np.linspace(0, 0.01, 100_001)
    roots = np.roots([1, kp, ki])
    u = ((roots**2 * np.exp(np.outer(t, roots))) @ [1, -1] / (roots[0] - roots[1])).real
    assert metrics["peak_control"] == pytest.approx(abs(u).max(), rel=0.005)
    assert metrics["control_energy"] == pytest.approx(np.trapezoid(u**2, t), rel=0.02)


def test_sampled_effort_metrics_include_peak_between_saved_samples(run_command, decay_overrides):
    """From the start, u[k] = −kp (1 − kp·dt)^k."""
    overrides = "+plant.rate=0", "controller.kp=2000", "sampling.dt=1e-4", "start=0.05305"
    metrics = run_command(*decay_overrides, *overrides, "duration=0.1").metrics
    assert metrics["peak_control"] == pytest.approx(2000)
    assert metrics["control_energy"] == pytest.approx(2000**2 * 1e-4 / (1 - 0.8**2), rel=0.01)


def test_sweep_varies_solver_step_size(run_command, decay_overrides, read_column):
    result = run_command(
        *decay_overrides[:-2], "solver=euler", "solver.step_size={grid:[0.25,0.125]}"
    )
    assert read_column(result, "max_error") == pytest.approx([0.5**3, 0.75**6])


def test_interpolated_sweep_is_one_axis(run_command, compose_config, read_table):
    shared = "duration=6", "solver.rtol=1e-9"
    result = run_command(*shared, "lag={grid:[0.5,3]}", "law.gain={geomspace:[10,1000,2]}")
    assert (result.metrics["members"], result.metrics["compiles"]) == (4, 1)
    assert {path.name for path in result.directory.glob("figures/*")} == {"bands.png", "map.png"}
    for row in read_table(result.directory)[1:3]:
        loop = build_loop(
            compose_config(*shared, f"lag={row['lag']}", f"law.gain={row['law.gain']}")
        )
        run = loop.simulate(torch.arange(601).double() / 100, rtol=1e-9)
        squares = (run["plant"] - run["reference"])[450:].square().sum((1, 2))
        assert float(row["rms_error"]) == pytest.approx(squares.mean().sqrt().item(), rel=1e-5)


def test_history_perturbations_depend_on_seed_but_not_sweep_point(
    run_command, decay_overrides, read_column
):
    def infer_histories(*overrides):
        grid = "controller.kp={grid:[1,2]}"
        result = run_command(*decay_overrides, grid, *overrides, directory="_".join(overrides))
        decays = [compute_max_error(1 + kp) for kp in read_column(result, "controller.kp")]
        return np.divide(read_column(result, "max_error"), decays).reshape(2, -1)

    histories = infer_histories("ensemble.size=400")
    np.testing.assert_allclose(histories[0], histories[1], rtol=1e-6)
    assert histories[0, 0] == pytest.approx(1) and histories[0].std() == pytest.approx(
        0.1, rel=0.15
    )
    np.testing.assert_allclose(infer_histories("ensemble.size=5"), histories[:, :5], rtol=1e-6)
    assert not np.allclose(
        infer_histories("ensemble.size=5", "seed=1"), histories[:, :5], rtol=1e-3
    )


def test_filters_and_kernels_start_from_perturbed_history(compose_config):
    config = compose_config("delay=gamma", "law=composite", "controller=direct", "diagnose=false")
    loop = build_loop(config)
    stacked = members.Members(config)._perturb_history(loop, loop.history(), 0, range(3))
    config["plant"]["history"] = stacked["plant"][2].tolist()
    expected = build_loop(config).history()
    assert sum(not torch.equal(part[0], part[2]) for part in stacked.values()) > 2
    torch.testing.assert_close({name: part[2] for name, part in stacked.items()}, expected)


def test_copies_have_distinct_noise_paths(run_command, read_column):
    overrides = "experiment=hes1_langevin", "duration=1", "figures=false", "ensemble.spread=0"
    errors = read_column(
        run_command(*overrides, "ensemble.size=3", directory="copies"), "rms_error"
    )
    assert len(set(errors)) == 3
    assert errors[0] == pytest.approx(run_command(*overrides).metrics["rms_error"], rel=1e-6)


def test_distributions_are_drawn_for_each_copy(run_command, decay_overrides, read_column):
    result = run_command(
        *decay_overrides, "controller.kp={uniform:[1,3]}", "ensemble={size:6,spread:0}"
    )
    gains = read_column(result, "controller.kp")
    assert len(set(gains)) == 6 and min(gains) > 1 and max(gains) < 3
    assert read_column(result, "max_error") == pytest.approx(
        [compute_max_error(1 + k) for k in gains], rel=1e-6
    )

    axes = SweepDesign({"a": {"normal": [3, 2]}, "b": {"loguniform": [1, 100]}}, 4000).axes
    normal = np.array(axes["a"].values)
    exponents = np.log10(axes["b"].values)
    moments = [normal.mean(), normal.std(), exponents.mean(), exponents.var()]
    assert moments == pytest.approx([3, 2, 1, 1 / 3], rel=0.05)


def test_diverged_members_are_flagged_and_excluded_from_statistics(
    run_command, decay_overrides, read_table
):
    """−1000 overflows, and −21 grows as exp(20 t), which passes 1000 at t = 0.345."""
    result = run_command(*decay_overrides, "figures=true", "+plant.rate={grid:[-1000,1,-21]}")
    assert result.status == 0 and result.metrics["diverged"] == 2
    assert [row["diverged_at"] for row in read_table(result.directory)] == ["0.01", "", "0.35"]
    assert result.metrics["max_error"] == pytest.approx(compute_max_error(2), rel=1e-6)
    with np.load(result.directory / "bands.npz") as bands:
        np.testing.assert_allclose(bands["error"], [np.exp(-2 * bands["t"])] * 7, rtol=1e-6)


def test_bands_match_numpy_quantiles():
    curves = np.exp(3 * np.random.default_rng(0).normal(size=(999, 5)))
    band = QuantileHistogram(5)
    for curve in curves:
        band.add_curve(curve)
    expected = np.quantile(curves, QUANTILES, axis=0, method="inverted_cdf")
    np.testing.assert_allclose(band.compute_quantiles(), expected, rtol=0.024)


class BlockingExecutor(ThreadPoolExecutor):
    """Finishes each job in `submit`, so that peak memory does not depend on thread scheduling."""

    def submit(self, job):
        future = super().submit(job)
        future.exception()
        return future


def test_peak_memory_is_independent_of_member_count(
    compose_config, decay_overrides, tmp_path, monkeypatch
):
    monkeypatch.setattr(ensemble_cpu, "ThreadPoolExecutor", BlockingExecutor)
    peaks = []
    # The first size compiles, and is not traced. The second fills the queue with batches of 8.
    for size in (8, 40, 420):
        config = compose_config(
            *decay_overrides, "sample_time=1e-4", f"ensemble={{size:{size},threads:1}}"
        )
        if peaks:
            tracemalloc.start()
        run_ensemble(config, tmp_path / str(size), progress=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.05 * 380 * 10_000 * 8


@pytest.mark.parametrize(
    ("sweeps", "expected_build_count"),
    [
        (["law.gain={geomspace:[10,1000,9]}"], 1),
        (
            [
                "law.gain={uniform:[10,1000]}",
                "ensemble.size=3",
                "lag={linspace:[0.5,1,3],name:lag}",
            ],
            3,
        ),
        (["law.gain={grid:[10,30,50]}", "start={grid:[0.25,0.5]}"], 2),
        (["law.leakage={grid:[0,1,2]}"], 3),
    ],
)
def test_tensor_bindings_skip_loop_builds_without_changing_results(
    sweeps, expected_build_count, compose_config, monkeypatch
):
    config = compose_config("duration=1.5", "start=0.5", *sweeps)
    design = SweepDesign(config)
    runner = members.Members(config)
    expected = collect_results(runner.run(design))
    runner.analyze_ranges({name: axis.bounds for name, axis in design.axes.items()})
    build_spy = Mock(wraps=build_loop)
    monkeypatch.setattr("rnn_track.experiment.kinds.build_loop", build_spy)
    assert collect_results(runner.run(design)) == expected
    assert len({results["rms_error"] for results in expected.values()}) == design.member_count
    assert build_spy.call_count == expected_build_count


def test_member_indices_are_independent_of_batch_size(compose_config, decay_overrides, monkeypatch):
    config = compose_config(*decay_overrides)
    points = [SweepPoint({}, range(7))]
    expected = collect_results(members.Members(config).run(points))
    monkeypatch.setattr(members, "_MAX_PENDING_BYTES", 24)
    assert collect_results(members.Members(config).run(points)) == expected


def test_interrupt_saves_finished_members(run_command, decay_overrides, monkeypatch, read_column):
    make_outcome = members.Members._make_outcome

    def interrupt_fourth_member(self, member, *arguments):
        if member.number == 3:
            raise KeyboardInterrupt
        return make_outcome(self, member, *arguments)

    monkeypatch.setattr(members.Members, "_make_outcome", interrupt_fourth_member)
    result = run_command(*decay_overrides, "ensemble.size=8")
    assert (result.status, result.metrics["status"]) == (130, "interrupted")
    assert read_column(result, "member") == [0, 1, 2]


def test_emulated_cuda_ensemble_matches_closed_form(
    run_command, decay_overrides, emulated_gpu, read_column
):
    result = run_command(*decay_overrides, "device=cuda", "controller.kp={grid:[1,2,3]}")
    assert read_column(result, "max_error") == pytest.approx(
        [*map(compute_max_error, (2, 3, 4))], rel=1e-6
    )
    assert result.metrics["device"] == "cuda"


def test_sampled_ensemble_runs_on_emulated_gpu(
    run_command, decay_overrides, emulated_gpu, read_column
):
    """With a latency of one sample and kp·dt = 1/4, x[k] = (k + 1)/2ᵏ. With none, (3/4)ᵏ."""
    sampling = "sampling.dt=0.25", "sample_time=0.25", "sampling.latency={grid:[0,0.25]}"
    result = run_command(*decay_overrides, "+plant.rate=0", "device=cuda", *sampling)
    assert read_column(result, "max_error") == pytest.approx([0.75**3, 4 / 2**3])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_runs_match_closed_form(run_command, decay_overrides, read_column):
    single = run_command(*decay_overrides, "device=cuda")
    assert single.metrics["max_error"] == pytest.approx(compute_max_error(2), rel=1e-6)
    assert single.metrics["engine"] == "torchdiffeq"
    result = run_command(
        *decay_overrides, "device=cuda", "controller.kp={grid:[1,2,3]}", directory="grid"
    )
    assert read_column(result, "max_error") == pytest.approx(
        [*map(compute_max_error, (2, 3, 4))], rel=1e-6
    )


@pytest.mark.parametrize(
    "overrides",
    [
        "delay=per_connection controller=direct noise.std=0.1 failure.at=1 change.at=2",
        "delay=gamma law=composite disturbance=steps",
        "experiment=helicopter",
        "experiment=hes1_langevin network.scale=1",
        "experiment=small_world nodes=20",
        "experiment=unknown_chua reference=spline",
    ],
)
def test_loop_on_device_uses_no_cpu_tensor(compose_config, overrides):
    """The device "meta" substitutes for a GPU: it too rejects CPU tensors as operands."""
    from rnn_track.systems.past import ConstantStatePast

    loop = build_loop(compose_config(*overrides.split()))
    meta = torch.device("meta")
    state = {name: part.to(meta) for name, part in loop.history().items()}
    field = DeviceField(loop, meta)
    t = torch.zeros((), dtype=torch.float64, device=meta)
    for function in (field, field.observe, getattr(field, "diffusion", field)):
        values = function(t, state, lambda lag, index=None: ConstantStatePast(state, lag, index))
        assert {value.device for value in values.values()} == {meta}
    assert {tensor.device.type for tensor in loop.buffers()} == {"cpu"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lag={grid:[1,2]}", "lag has no effect"),
        ("+plant.unused={grid:[1,2]}", "plant.unused has no effect"),
        ("duration={grid:[1,2]}", "duration must be the same for all members"),
        ("ensemble.spread={grid:[1,2]}", "ensemble.spread must be the same"),
        ("controller.kp={grid:[1,-2]}", "the member with controller.kp=-2"),
        ("controller.kp={uniform:[1,2]}", "set ensemble.size"),
        ("controller.kp={linspace:[1,2]}", "must read {linspace: [first, last, count]}"),
        ("controller.kp={geomspace:[0,2,3]}", "controller.kp.geomspace must be above 0"),
        ("controller.kp={grid:[a]}", "controller.kp.grid must be a number"),
        ("controller.kp={linspace:[1,2,999]} start={linspace:[1,2,999]}", "the limits are"),
        ("ensemble.size=0", "ensemble.size must be at least 1"),
        ("ensemble.size=2 +ensemble.sise=2", "Did you mean ensemble.size"),
        ("ensemble.size=2 +solver.rtoll=2", "Did you mean solver.rtol"),
        ("sampling.latency={grid:[0,0.1]}", "sampling.latency needs sampling.dt"),
        ("ensemble.size=2 trainer=offline", "pretrained"),
        ("ensemble.size=2 device=tpu", "device must be one of cpu, cuda"),
        ("device=tpu", "device must be one of cpu, cuda"),
    ],
)
def test_invalid_ensemble_setting_is_named_in_error(
    run_command, decay_overrides, overrides, message
):
    result = run_command(*decay_overrides, *overrides.split())
    assert result.status == 1 and message in result.err and not result.directory.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("size", [1, 2])
def test_cuda_without_gpu_is_rejected(run_command, decay_overrides, size):
    result = run_command(*decay_overrides, "device=cuda", f"ensemble.size={size}")
    assert result.status == 1 and "device=cuda" in result.err

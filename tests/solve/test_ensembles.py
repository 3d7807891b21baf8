"""Ensembles in SIMD lanes, on threads, on an emulated GPU and on a real one."""

import logging
import math
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from rnn_track import Ensemble, InputError, Solver, UnsupportedError, ddeint
from rnn_track.solve.native import ensemble_cpu, ensemble_gpu
from rnn_track.solve.native.masked_batch import MaskedBatch

RK4 = {"method": "rk4", "step_size": 0.01}


class DelayedFeedback(nn.Module):
    """ẋ = −gain·x(t − τ) + growth·x². Without growth, x = h(1 − gt + g²(t − τ)²/2) on (τ, 2τ)."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.lag = nn.Buffer(torch.tensor(1.0, dtype=torch.float64))
        self.growth = nn.Buffer(torch.tensor(0.0, dtype=torch.float64))

    def forward(self, t, x, past):
        return -self.gain * past(self.lag) + self.growth * x**2


class MixedOperations(nn.Module):
    """Gathers, scatters, libm and a large tensor, to cover each in the vectorized code."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 70)
        self.table = nn.Buffer(torch.randn(300))

    def forward(self, t, x, past):
        hidden = self.layer(past([0.3, 0.5])["v"].sum(0)).tanh()
        fractional_index = x["v"].sigmoid() * 299
        interpolated = torch.lerp(
            self.table[fractional_index.long()],
            self.table[fractional_index.long() + 1],
            fractional_index.frac(),
        )
        scattered = torch.zeros(3).index_add(0, (t + torch.arange(3)).long() % 3, x["v"].sin())
        return {
            "v": 0.01 * interpolated + scattered - x["v"] + hidden[:3],
            "s": torch.log1p(hidden @ hidden),
        }


def assert_matches_closed_form(options, **ensemble_options):
    histories = torch.linspace(-1, 2, 42, dtype=torch.float64).reshape(21, 2)
    gains = torch.linspace(0.5, 1.5, 21, dtype=torch.float64)
    lags = torch.tensor([0.8, 1.0, 1.0] * 6 + [0.9, 0.95, 1.1], dtype=torch.float64)
    ensemble = Ensemble(histories=True, parameters={"gain": gains, "lag": lags}, **ensemble_options)
    xs = ddeint(DelayedFeedback(), histories, [0, 1.5], ensemble=ensemble, **options)
    factor = 1 - 1.5 * gains + (gains * (1.5 - lags)) ** 2 / 2
    torch.testing.assert_close(xs, torch.stack([histories, histories * factor[:, None]], 1))


@pytest.mark.parametrize("options", [{}, RK4])
def test_members_match_closed_form(options, device):
    assert_matches_closed_form({"engine": "native", **options}, device=device)


@pytest.mark.parametrize(("options", "atol"), [({}, 1e-7), ({"step_size": 0.01}, 1e-5)])
def test_fractional_members_match_closed_form(options, atol, device):
    gains = torch.linspace(0.5, 1.5, 21, dtype=torch.float64)
    lags = torch.tensor([0.8, 1.0, 1.0] * 7, dtype=torch.float64)
    ensemble = Ensemble(parameters={"gain": gains, "lag": lags}, device=device)
    solver = Solver(DelayedFeedback(), fractional_order=[0.5, 1], engine="native", **options)
    xs = solver([1.0, 1.0], [0, 1.5], ensemble=ensemble)[:, -1]
    half_order = 1 - gains * 1.5**0.5 / math.gamma(1.5) + gains**2 * (1.5 - lags)
    first_order = 1 - 1.5 * gains + (gains * (1.5 - lags)) ** 2 / 2
    torch.testing.assert_close(xs, torch.stack([half_order, first_order], 1), rtol=0, atol=atol)


def test_torchdiffeq_members_match_closed_form():
    assert_matches_closed_form({"engine": "torchdiffeq"})


@pytest.mark.parametrize("options", [{"rtol": 1e-10, "atol": 1e-10}, RK4])
def test_members_match_single_runs(options, device, monkeypatch):
    torch.manual_seed(0)
    model = MixedOperations().requires_grad_(False)
    times = [0, 0.2, 0.9]
    histories = {"v": torch.randn(9, 3).double(), "s": torch.zeros(9).double()}
    biases = torch.randn(9, 70)
    solver = Solver(model, engine="native", **options)
    for owner, name in ((ensemble_cpu, "_solve_single_member"), (MaskedBatch, "_resume_member")):
        monkeypatch.setattr(
            owner, name, lambda *_: pytest.fail("a member fell back to a single run")
        )
    ensemble_outputs = solver(
        histories, times, ensemble=Ensemble(True, {"layer.bias": biases}, device=device)
    )
    for index in (0, 4, 8):
        model.layer.bias.copy_(biases[index])
        single_outputs = solver({name: part[index] for name, part in histories.items()}, times)
        torch.testing.assert_close(
            {name: part[index] for name, part in ensemble_outputs.items()},
            single_outputs,
            rtol=0,
            atol=1e-6,
        )


@pytest.mark.parametrize("options", [{}, RK4])
def test_diverged_member_is_reported_and_isolated(options, device, caplog):
    def solve_ensemble(growth):
        ensemble = Ensemble(
            parameters={"growth": [growth] + [0.01 * n for n in range(11)]}, device=device
        )
        return ddeint(DelayedFeedback(), [1.0, 1.0], [0, 0.05, 3], ensemble=ensemble, **options)

    with caplog.at_level(logging.WARNING, "rnn_track"):
        stable = solve_ensemble(0.0)
        unstable = solve_ensemble(9.0)
    assert torch.equal(stable[1:], unstable[1:])
    assert unstable[0].isnan().all(1).tolist() == [False, False, True]
    assert "1 of 12 members diverged. The first is member 0: The state diverged" in caplog.text


@pytest.mark.parametrize("options", [{}, RK4])
def test_masked_lane_result_is_independent_of_other_lanes(options):
    """Lags of 0, within a step, and beyond the initial ring capacity cover every branch."""
    lags = np.array([0.0, 1e-3, 0.3, 0.7, 1.0, 1.3, 2.0, 40.0, 0.05, 0.5, 0.02])
    gains = 1.2 / np.maximum(lags, 0.01)
    times = np.linspace(0, 60, 50)
    solver = Solver(DelayedFeedback(), **options)
    order = np.random.default_rng(0).permutation(len(lags))

    def solve_ensemble(indices):
        parameters = {"lag": lags[indices], "gain": gains[indices]}
        return solver([1.0, 2.0], times, ensemble=Ensemble(parameters=parameters))

    ensemble_outputs = solve_ensemble(np.arange(len(lags)))
    assert torch.equal(ensemble_outputs[order], solve_ensemble(order))
    for index in range(len(lags)):
        torch.testing.assert_close(
            ensemble_outputs[index], solve_ensemble([index])[0], rtol=0, atol=1e-5
        )


def test_stiff_member_is_reported_and_others_finish():
    ensemble = Ensemble(parameters={"gain": [1e9] + [1.0] * 8, "lag": [0.0] * 9})
    stiff, *others = sorted(Solver(DelayedFeedback()).members([1.0, 1.0], [0, 1e-9, 50], ensemble))
    assert "projected step count" in str(stiff.error)
    assert stiff.outputs[1, 0] == pytest.approx(1 / math.e, rel=1e-5)
    assert all(member.error is None and member.outputs[-1].abs().max() < 1e-7 for member in others)


@pytest.mark.parametrize("options", [{}, RK4])
def test_closing_iterator_cancels_running_members(options):
    """The last eight members need an hour, so this test hangs unless they are cancelled."""

    def evaluate_field(t, x, past):
        return torch.where(x[0] > 0, x[0] * (1e3 * t).cos(), torch.nan) * torch.tensor([0, 1])

    initial_states = torch.tensor([[-1.0, 0.0]] * 8 + [[1.0, 0.0]] * 8).double()
    solver = Solver(evaluate_field, max_steps=1e13, **options)
    members = solver.members(initial_states, [0, 1e8], Ensemble(histories=True, threads=2))
    assert next(members).error is not None
    members.close()


def test_member_seeds_determine_noise_paths(engine):
    class NoisyFeedback(DelayedFeedback):
        def diffusion(self, t, x, past):
            return 0.3 * x

    options = {"method": "euler", "step_size": 0.1, "engine": engine}
    paths = ddeint(
        NoisyFeedback(), [1.0, 2.0], [0, 2], ensemble=Ensemble(seeds=range(5, 14)), **options
    )
    with torch.no_grad():
        torch.testing.assert_close(
            paths[3], ddeint(NoisyFeedback(), [1.0, 2.0], [0, 2], seed=8, **options)
        )
    assert len(paths[:, -1, 0].unique()) == 9


def test_x0_varies_with_shared_history_function():
    initial_states = torch.arange(9.0).double()
    xs = ddeint(
        lambda t, x, past: -past(1.0),
        torch.exp,
        [0, 1],
        x0=initial_states,
        ensemble=Ensemble(True),
        **RK4,
    )
    torch.testing.assert_close(xs[:, -1], initial_states - (1 - 1 / math.e))


def test_history_function_uses_member_parameters(engine):
    """ẋ = −g·x(t − 1) from the history g gives g − g²t. A plain tensor is the same for all."""
    model = DelayedFeedback()
    gains = torch.linspace(2, 3, 9, dtype=torch.float64)
    solver = Solver(model, engine=engine, **RK4)
    ensemble = Ensemble(parameters={"gain": gains})
    for history, start in ((lambda t: model.gain + 0 * t, gains), (model.gain, gains**0)):
        xs = solver(history, [0, 0.1], ensemble=ensemble)[:, :, 0]
        torch.testing.assert_close(xs, torch.stack([start, start * (1 - 0.1 * gains)], 1))


@pytest.mark.parametrize(
    "read_value", [lambda m: m.lag.tolist(), lambda m: m.lag * m.order[m.order][0]]
)
def test_specialized_values_vary_between_members(read_value):
    class SpecializedField(DelayedFeedback):
        def forward(self, t, x, past):
            return x[self.order] * 0 + read_value(self)

    model = SpecializedField()
    model.order = nn.Buffer(torch.tensor([1, 1]))
    parameters = {"lag": [2.0, 3.0], "order": [[1, 1], [0, 1]]}
    xs = ddeint(model, [0.0, 0.0], [0, 1], ensemble=Ensemble(parameters=parameters))
    model.lag.fill_(3)
    model.order.copy_(torch.tensor([0, 1]))
    assert xs[:, -1, 0].tolist() == pytest.approx([2, float(read_value(model))])


def test_members_iterator_uses_bounded_memory():
    solver = Solver(DelayedFeedback(), **RK4)
    times = np.linspace(0, 5, 5000)
    peaks = []
    for size in (16, 64, 640):  # the first call compiles
        tracemalloc.start()
        ensemble = Ensemble(parameters={"gain": np.linspace(0, 1, size)}, threads=1)
        assert sum(1 for _ in solver.members([1.0, 1.0], times, ensemble)) == size
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{"rtol": 1e-9, "atol": 1e-9}, RK4])
def test_torchdiffeq_solves_and_differentiates_on_cuda(options):
    model = DelayedFeedback().cuda()
    xs = ddeint(model, torch.ones(2, dtype=torch.float64, device="cuda"), [0, 1.5], **options)
    xs[-1].sum().backward()
    assert xs.is_cuda and xs[-1].tolist() == pytest.approx([1 - 1.5 + 0.5**2 / 2] * 2)
    assert model.gain.grad.tolist() == pytest.approx([-1.5 + 0.5**2] * 2)


def evaluate_clamped_field(t, x, past):
    return torch.tensor([math.inf, 1.0, -math.inf])[x.long() % 3].clamp(-2, 2) - past(1.0)


@pytest.mark.parametrize(
    "case",
    [(MixedOperations(), {"v": torch.ones(3), "s": 0.0}), (evaluate_clamped_field, [1.0] * 90)],
)
def test_generated_cuda_source_compiles(case):
    """Compile with NVRTC, as CuPy does. Torch's CUDA build includes it, and it needs no GPU."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    run = Solver(case[0], engine="native").start(case[1], 0, 1)
    source = ensemble_gpu.generate_cuda_program(run.kernel, run.equation).source
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])[1]
    (status,) = nvrtc.nvrtcCompileProgram(program, 0, [])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()


@pytest.mark.usefixtures("emulated_gpu")
def test_gpu_launches_adapt_to_measured_time(monkeypatch):
    """With a simulated clock at 1 ms per step, a launch should take 50 of the 1,000 steps."""
    step_counts = [0]
    launch_kernel = ensemble_gpu._CudaBatch._launch_kernel

    def record_launch(batch, status):
        steps = batch._get_scalars(batch._workspace.step_count)
        monkeypatch.setattr(ensemble_gpu, "perf_counter", lambda: steps[0] / 1000)
        launch_kernel(batch, status)
        step_counts.append(int(steps[0]))

    monkeypatch.setattr(ensemble_gpu._CudaBatch, "_launch_kernel", record_launch)
    ensemble = Ensemble(histories=True, device="cuda")
    xs = ddeint(
        lambda t, x, past: -x, [1.0, 2.0], [0, 1], method="rk4", step_size=1e-3, ensemble=ensemble
    )
    assert xs[:, -1].tolist() == pytest.approx([1 / math.e, 2 / math.e])
    assert 50 <= np.diff(step_counts).max() <= 51
    assert len(step_counts) < 27


class WideNetwork(nn.Module):
    """ẋ = growth·x² − x(t − 1) for 200 states. Scalar loops keep `count` in scratch memory."""

    def __init__(self):
        super().__init__()
        self.growth = nn.Buffer(torch.tensor(0.0, dtype=torch.float64))

    def forward(self, t, x, past):
        count = (x[:30] > -math.inf).long().cumsum(0)[-1] + (t > -torch.arange(1, 9)).long() ** 2
        return self.growth * x**2 - past(1.0) * (count * count).amax() / 31**2


@pytest.mark.usefixtures("emulated_gpu")
def test_large_system_runs_on_gpu_with_scalar_loops():
    history = torch.linspace(1, 2, 200, dtype=torch.float64)
    solver = Solver(WideNetwork(), engine="native")
    ensemble = Ensemble(parameters={"growth": [0.0, 50.0]}, device="cuda")
    stable, unstable = solver.members(history, [0, 1.5], ensemble)
    torch.testing.assert_close(stable.outputs[-1], -0.375 * history)
    assert unstable.error is not None
    run = solver.start(history, 0, 1.5)
    source = ensemble_gpu.generate_cuda_program(run.kernel, run.equation).source
    assert source.count("\n") < 4000
    assert source.count("#pragma unroll 1") == source.count("for (;;)")


@pytest.mark.usefixtures("emulated_gpu")
def test_gpu_rejects_source_above_line_limit(monkeypatch):
    monkeypatch.setattr(ensemble_gpu, "MAX_SOURCE_LINES", 100)
    with pytest.raises(UnsupportedError, match=r"limit is 100\. Use device=cpu"):
        ddeint(lambda t, x, past: -x, 1.0, [0, 1], ensemble=Ensemble(seeds=[0], device="cuda"))


@pytest.mark.parametrize(
    ("ensemble", "message"),
    [
        ({}, "must vary the histories, parameters or seeds"),
        ({"parameters": {"gian": [1.0]}}, "no parameter or buffer 'gian'. It has gain, lag"),
        ({"parameters": {"gain": torch.ones(4, 3)}}, r"shape \(members, 2\), got \(4, 3\)"),
        ({"parameters": {"gain": [1, 2], "lag": [1, 2, 3]}}, "gain has 2, lag has 3"),
        ({"parameters": {"lag": 1.0}}, "leading axis"),
        ({"parameters": {"lag": [1.0, -1.0]}}, "Member 1 .* lag is -1"),
        ({"parameters": {"lag": [1.0] * 8 + [-1.0]}}, "Member 8 .* lag is -1"),
        ({"parameters": [1.0]}, "parameters must be a dict"),
        ({"histories": torch.ones(3, 2)}, "histories must be True or False"),
        ({"seeds": [0.5]}, "integers"),
        ({"seeds": [True]}, "integers"),
        ({"seeds": [1], "device": "tpu"}, "device must be one of cpu, cuda"),
        ({"seeds": [1], "threads": 0}, "threads"),
        (8, "must be an Ensemble"),
    ],
)
def test_input_error_describes_invalid_ensemble(ensemble, message):
    with pytest.raises(InputError, match=message):
        argument = Ensemble(**ensemble) if isinstance(ensemble, dict) else ensemble
        ddeint(DelayedFeedback(), [1.0, 1.0], [0, 1], ensemble=argument)

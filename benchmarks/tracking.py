"""Tracking accuracy, as Markdown tables: python -m benchmarks.tracking [STUDY ...] [--seeds N].

The loops are continuous, with an ideal actuator; `benchmarks.robustness` adds the hardware.
Errors and control efforts are the RMS of the norm over the last quarter of a run.
"""

import argparse
import functools
import statistics
from pathlib import Path
from typing import NamedTuple

import hydra
import torch
from omegaconf import OmegaConf
from torch import Tensor

from rnn_track.cli import CONF
from rnn_track.control import ClosedLoop
from rnn_track.experiment import build_loop

PLANTS = ("lorenz", "chua", "hopfield", "mackey_glass")
PI = "controller=linear law=frozen"
COMPOSITE = "controller=direct law=composite_high_gain"
FIRST_SEED = 1000


class Summary(NamedTuple):
    """Statistics over seeds. The weight norms are the maxima in each half of the runs."""

    median_error: float
    max_error: float
    median_effort: float
    early_weight_norm: float
    late_weight_norm: float


def build_experiment(overrides: str) -> tuple[ClosedLoop, float]:
    """Return the loop and the duration that these command-line overrides describe."""
    with hydra.initialize_config_dir(str(CONF)):
        config = OmegaConf.to_container(hydra.compose("train", overrides.split()), resolve=True)
    return build_loop(config), config["duration"]


@functools.lru_cache(maxsize=4)
def simulate_experiment(
    overrides: str, tolerance: float = 1e-6, sample_count: int = 2000
) -> dict[str, Tensor]:
    loop, duration = build_experiment(overrides)
    t = torch.linspace(0, duration, sample_count + 1, dtype=torch.float64)
    run = loop.simulate(t, rtol=tolerance, atol=tolerance)
    return run | {"t": t, "error": run["plant"] - run["reference"]}


def compute_final_rms(values: Tensor) -> float:
    return values[3 * len(values) // 4 :].flatten(1).square().sum(1).mean().sqrt().item()


def summarize_runs_over_seeds(seeds: range, overrides: str, **options: float) -> Summary:
    errors = []
    efforts = []
    early_norms = []
    late_norms = []
    for seed in seeds:
        run = simulate_experiment(f"{overrides} seed={seed}", **options)
        errors.append(compute_final_rms(run["error"]))
        efforts.append(compute_final_rms(run["control"]))
        early, late = run["weights"].flatten(1).norm(dim=1).chunk(2)
        early_norms.append(early.max().item())
        late_norms.append(late.max().item())
    return Summary(
        median_error=statistics.median(errors),
        max_error=max(errors),
        median_effort=statistics.median(efforts),
        early_weight_norm=max(early_norms),
        late_weight_norm=max(late_norms),
    )


def print_row(*cells: object) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")


def format_error_ratios(baseline: Summary, result: Summary) -> str:
    """Format the baseline's median error over the result's median and maximum errors."""
    error = baseline.median_error
    return f"{error / result.median_error:.3g}x, {error / result.max_error:.3g}x"


def measure_unknown_plants(seeds: range) -> None:
    """The default controller against its PI loop. These runs are deterministic."""
    cases = [(plant, f"experiment=unknown_{plant}") for plant in PLANTS]
    cases += [(name, f"experiment={name}") for name in ("arm", "helicopter")]
    other_plants = ("rossler", "cohen_grossberg", "static", "duffing")
    cases += [(plant, f"experiment=custom plant={plant}") for plant in other_plants]
    cases.append(("chen, K_p = 40", "experiment=custom plant=chen controller.kp=40"))
    off_grid = "experiment=unknown_mackey_glass lag=2.25"
    narrow = "network.features.universal.lags=[2.0,2.1,2.2,2.3,2.4]"
    cases += [("mackey_glass, delay 2.25", off_grid), ("the same, narrow", f"{off_grid} {narrow}")]
    print_header("Case", "PI error", "Error", "Below PI", "PI effort", "Effort")
    for name, overrides in cases:
        runs = simulate_experiment(f"{overrides} {PI}"), simulate_experiment(overrides)
        pi_error, error = (compute_final_rms(run["error"]) for run in runs)
        efforts = (compute_final_rms(run["control"]) for run in runs)
        print_row(name, pi_error, error, f"{pi_error / error:,.1f}x", *efforts)


def measure_exact_features(seeds: range) -> None:
    """Features that span the plant, at tolerance 1e-11. The targets are 1e-8 and 1e-6."""
    print_header("Overrides", "Error", "Weight error", "Largest rise of V", "Effort")
    for overrides in (
        "experiment=chaotic_network",
        "experiment=chaotic_network_pid",
        "experiment=chaotic_network_known",
        "experiment=chaotic_network law=composite_high_gain",
        f"experiment=unknown_lorenz network=polynomial {COMPOSITE}",
        f"experiment=unknown_hopfield network=hopfield {COMPOSITE}",
        f"experiment=unknown_hopfield network=lag_bank {COMPOSITE} law.ridge=0",
        "experiment=lorenz_follows_chen",
        "experiment=identify_lorenz",
    ):
        run = simulate_experiment(overrides, 1e-11)
        print_row(
            f"`{overrides}`",
            compute_final_rms(run["error"]),
            run["weight_error"][-1].item(),
            run["lyapunov"][run["t"] >= 2].diff().max().item(),
            compute_final_rms(run["control"]),
        )


def measure_noise_rejection(seeds: range) -> None:
    """1 % measurement noise for 1,000 s. This takes about a minute for each seed."""
    print_header(
        "Plant",
        "PI error",
        "Median error",
        "Worst",
        "Below PI: median, worst",
        "PI effort",
        "Effort",
        "Largest ‖Ŵ‖: first half, second",
    )
    for plant in PLANTS:
        overrides = f"experiment=unknown_{plant} noise.percent=1 duration=1000"
        baseline = summarize_runs_over_seeds(seeds, f"{overrides} {PI}", tolerance=1e-4)
        result = summarize_runs_over_seeds(seeds, overrides, tolerance=1e-4)
        print_row(
            plant,
            baseline.median_error,
            result.median_error,
            result.max_error,
            format_error_ratios(baseline, result),
            baseline.median_effort,
            result.median_effort,
            f"{result.early_weight_norm:.4g}, {result.late_weight_norm:.4g}",
        )


def measure_fault_tolerance(seeds: range) -> None:
    """Faults, against PI under the same fault. A change or a failure occurs at t = 50."""
    faults = "disturbance=sines", "change.at=50", "failure.at=50"
    print_header("Plant", *(f"`{fault}`" for fault in faults))
    for plant in PLANTS:
        cells = []
        for fault in faults:
            overrides = f"experiment=unknown_{plant} {fault}"
            baseline = summarize_runs_over_seeds(seeds[:1], f"{overrides} {PI}")
            result = summarize_runs_over_seeds(seeds, overrides)
            effort_ratio = result.median_effort / baseline.median_effort
            cells.append(f"{format_error_ratios(baseline, result)} ({effort_ratio:.2f})")
        print_row(plant, *cells)


def measure_inner_adaptation(seeds: range) -> None:
    """A hidden layer of 12 units on x and two delays: median error for each inner gain."""
    gains = (0, 10, 1000)
    layer = "network.features.hidden"
    gain_columns = (f"Gain {gain}" for gain in gains)
    print_header("Plant", "Law", *gain_columns, "Effort", "Its K_i", "PI at that K_i")
    for plant in PLANTS:
        for law in ("leakage", "composite_high_gain"):
            prefix = f"experiment=unknown_{plant} controller=direct law={law} network=hidden"
            prefix += f" {layer}.units=12 {layer}.delay=[0,1,2] {layer}.gain="
            results = [summarize_runs_over_seeds(seeds, f"{prefix}{gain}") for gain in gains]
            ki = 100 + estimate_inner_integral_gain(f"{prefix}{gains[-1]} seed={seeds[-1]}")
            pi_run = simulate_experiment(f"experiment=unknown_{plant} {PI} controller.ki={ki}")
            pi_error = compute_final_rms(pi_run["error"])
            errors = (result.median_error for result in results)
            print_row(plant, f"`{law}`", *errors, results[-1].median_effort, ki, pi_error)


def estimate_inner_integral_gain(overrides: str) -> float:
    """Return the inner law's integral gain γ_v ‖∂f̂/∂V‖²/n, averaged over the last quarter."""
    loop, _ = build_experiment(overrides)
    run = simulate_experiment(overrides)

    def compute_model_output(index: int, inner_weights: Tensor) -> Tensor:
        t = run["t"][index]
        features = loop.network.compute_features(
            t, loop.reference(t), lambda lag, index=None: loop.reference(t - lag), inner_weights
        )
        return run["weights"][index] @ features

    gains = []
    for index in range(1500, 2001, 10):
        function = functools.partial(compute_model_output, index)
        jacobian = torch.autograd.functional.jacobian(function, run["inner_weights"][index])
        gains.append(jacobian.square().sum().item() / len(jacobian))
    return loop.network.adaptive_layer.gain * statistics.mean(gains)


def plot_recovery(seeds: range) -> None:
    """Draw docs/images/recovery.png."""
    from rnn_track.report.style import EVENT_STYLE, open_figure

    base = f"experiment=unknown_hopfield seed={seeds[0]} duration=150 change.at=50 failure.at=100"
    with open_figure(Path("docs/images/recovery.png"), height=2.8) as fig:
        axes = fig.subplots()
        for label, overrides in (("PI", PI), ("gradient", "law=gradient"), ("least_squares", "")):
            run = simulate_experiment(f"{base} {overrides}", sample_count=3000)
            windowed_rms = run["error"].square().sum(-1)[1:].reshape(-1, 20).mean(1).sqrt()
            axes.semilogy(run["t"][10::20], windowed_rms, label=label)
        for time, label in ((50, " plant changes"), (100, " 30 % of neurons fail")):
            axes.axvline(time, **EVENT_STYLE)
            axes.text(time, 0.97, label, transform=axes.get_xaxis_transform(), va="top")
        axes.set(xlabel="time (s)", ylabel="RMS error over 1 s", xlim=(0, 150), ylim=(None, 0.5))
        fig.legend(loc="outside upper center", ncols=3)


STUDIES = {
    "unknown": measure_unknown_plants,
    "exact": measure_exact_features,
    "noise": measure_noise_rejection,
    "faults": measure_fault_tolerance,
    "inner": measure_inner_adaptation,
    "recovery": plot_recovery,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown_names := set(arguments.studies) - set(STUDIES):
        parser.error(f"no such study: {', '.join(unknown_names)}")
    torch.set_num_threads(1)
    for name in arguments.studies or ("unknown", "exact"):
        print(f"\n{STUDIES[name].__doc__}\n")
        STUDIES[name](range(FIRST_SEED, FIRST_SEED + arguments.seeds))


if __name__ == "__main__":
    main()

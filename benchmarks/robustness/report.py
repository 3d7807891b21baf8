"""The tables and the figure of docs/robustness.md, from stored measurements."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.robustness.cases import PLANTS, REFERENCES, SINUSOIDAL_REFERENCES
from rnn_track.experiment.baselines import BASELINES
from rnn_track.experiment.conditions import HARDWARE_CONDITIONS
from rnn_track.report.style import open_figure

SINUSOIDAL = [REFERENCES.index(kind) for kind in SINUSOIDAL_REFERENCES]
NOISE_FREE = [
    index
    for index, overrides in enumerate(HARDWARE_CONDITIONS.values())
    if "noise.percent" not in overrides
]
MAX_ERROR_RATIOS = (1.2, 1.5, 1.5)  # of the default to PI, for each field of ErrorMetrics


def load_results(directory: Path, plants: Iterable[str], controller: str, key: str) -> np.ndarray:
    """Return "errors" (plant, reference, seed, condition, 3), or "margins" (plant, seed)."""
    paths = (directory / f"{plant}.{controller}.json" for plant in plants)
    return np.array([json.loads(path.read_text())[key] for path in paths])


@np.errstate(invalid="ignore", divide="ignore")
def compute_mean_ratio(numerator: np.ndarray, denominator: np.ndarray) -> float:
    """Return the geometric mean of the ratio, over the runs in which neither diverged."""
    logarithms = np.log(numerator / denominator)
    finite = logarithms[np.isfinite(logarithms)]
    return float(np.exp(finite.mean())) if len(finite) else np.nan


def select_best_baselines(directory: Path, plants: Sequence[str]) -> list[str]:
    """Return, for each plant, the baseline with the lowest error relative to the default's."""
    best = []
    for plant in plants:
        errors = {
            name: load_results(directory, [plant], name, "errors")[..., 0]
            for name in ("default", *BASELINES)
        }
        ratios = [compute_mean_ratio(errors[name], errors["default"]) for name in BASELINES]
        best.append(list(BASELINES)[np.nanargmin(ratios)])
    return best


def load_best_baseline(directory: Path, plants: Sequence[str], key: str) -> np.ndarray:
    """Return `load_results` of each plant's best baseline."""
    pairs = zip(plants, select_best_baselines(directory, plants), strict=True)
    return np.concatenate([load_results(directory, [plant], name, key) for plant, name in pairs])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(map(format_cell, row)), "|")
    print()


def format_cell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    if cell >= 10:
        return f"{cell:.0f}"
    return f"{cell:.2g}" if cell >= 2 else f"{cell:.2f}"


def print_report(directory: Path, plants: Sequence[str], controllers: Sequence[str]) -> None:
    has_baselines = set(BASELINES) <= set(controllers)
    for group, group_plants in PLANTS.items():
        if selected := [plant for plant in group_plants if plant in plants]:
            print(f"## {group}\n")
            print_condition_table(directory, selected, has_baselines)
            print_plant_table(directory, selected, has_baselines)
            print_violations(directory, selected)


def print_condition_table(directory: Path, plants: Sequence[str], has_baselines: bool) -> None:
    """Print the ratio of each other controller's RMS error to the default's, by condition."""
    default = load_results(directory, plants, "default", "errors")[..., 0]
    others = {"PI": load_results(directory, plants, "pi", "errors")[..., 0]}
    if has_baselines:
        others["Best tuned"] = load_best_baseline(directory, plants, "errors")[..., 0]
    rows = []
    for name, errors in others.items():
        for label, kinds in (("sinusoidal", SINUSOIDAL), ("steps", [REFERENCES.index("steps")])):
            ratios = [
                compute_mean_ratio(errors[:, kinds, :, index], default[:, kinds, :, index])
                for index in range(len(HARDWARE_CONDITIONS))
            ]
            total = compute_mean_ratio(errors[:, kinds], default[:, kinds])
            rows.append([f"{name}, {label}", *ratios, total])
    print_table(["Over the default", *HARDWARE_CONDITIONS, "All"], rows)
    for name, errors in others.items():
        print(f"{name} over the default, all runs: {compute_mean_ratio(errors, default):.3g}\n")


def print_plant_table(directory: Path, plants: Sequence[str], has_baselines: bool) -> None:
    """Print the error ratios, failure counts and failure latencies of each plant."""
    header = ["Plant", "PI, sinusoidal", "Worst RMS, peak", "Failed runs", "Fails at, ms"]
    rows = []
    for plant in plants:
        default, pi = (load_results(directory, [plant], n, "errors")[0] for n in ("default", "pi"))
        sinusoidal = (errors[SINUSOIDAL][:, :, NOISE_FREE, 0] for errors in (pi, default))
        is_stable = np.isfinite(pi[..., 0])
        worst = (default[is_stable] / pi[is_stable]).max(0)
        names = ["default", "pi", *select_best_baselines(directory, [plant] * has_baselines)]
        failures = (np.isinf(load_results(directory, [plant], n, "errors")[..., 0]) for n in names)
        margins = (1000 * np.median(load_results(directory, [plant], n, "margins")) for n in names)
        row = [
            plant,
            compute_mean_ratio(*sinusoidal),
            f"{worst[0]:.2f}, {worst[2]:.2f}",
            ", ".join(str(mask.sum()) for mask in failures),
            ", ".join(f"{margin:.0f}" for margin in margins),
        ]
        if has_baselines:
            best = load_best_baseline(directory, [plant], "errors")[0, ..., 0]
            row += [names[-1], compute_mean_ratio(best, default[..., 0])]
        rows.append(row)
    print_table(header + ["Best tuned", "Its error"] * has_baselines, rows)


def print_violations(directory: Path, plants: Sequence[str]) -> None:
    """List each run that is stable under PI and in which the default exceeds a limit."""
    default, pi = (load_results(directory, plants, name, "errors") for name in ("default", "pi"))
    is_stable = np.isfinite(pi[..., 0])
    with np.errstate(invalid="ignore"):
        ratios = default / pi
    violations = np.argwhere(is_stable & (ratios > MAX_ERROR_RATIOS).any(-1))
    margins = [load_results(directory, plants, name, "margins") for name in ("default", "pi")]
    print(f"Lowest delay margin, as a fraction of PI's: {(margins[0] / margins[1]).min():.2f}")
    print(
        f"{len(violations)} of the {is_stable.sum()} runs that are stable under PI exceed a limit\n"
    )
    for plant, kind, seed, condition in violations:
        rms, final_peak, peak = ratios[plant, kind, seed, condition]
        print(
            f"- {plants[plant]}, {REFERENCES[kind]}, seed index {seed}, "
            f"{list(HARDWARE_CONDITIONS)[condition]}: RMS {rms:.2f}, peak {peak:.2f}, "
            f"peak in the last quarter {final_peak:.2f}"
        )
    print()


def draw_figure(directory: Path, plants: Sequence[str], path: Path) -> None:
    """Draw each controller's error relative to PI's, on sinusoidal references without noise."""
    errors = {
        "PI": load_results(directory, plants, "pi", "errors"),
        "best tuned PID, ADRC or L1": load_best_baseline(directory, plants, "errors"),
        "default": load_results(directory, plants, "default", "errors"),
    }
    errors = {
        name: values[:, SINUSOIDAL][:, :, :, NOISE_FREE, 0] for name, values in errors.items()
    }
    pi = errors.pop("PI")
    labels = [plant + " (held out)" * (plant not in PLANTS["development"]) for plant in plants]
    with open_figure(path, height=5.0, width=6.5) as drawing:
        axes = drawing.subplots()
        for (name, values), marker in zip(errors.items(), "so", strict=True):
            ratios = list(map(compute_mean_ratio, pi, values, strict=True))
            axes.plot(ratios, labels, marker, label=name)
        axes.axvline(1, color="gray", linewidth=0.8)
        axes.set(xscale="log", xlabel="PI's RMS error over this controller's", xmargin=0.05)
        axes.invert_yaxis()
        drawing.legend(loc="outside upper center", ncols=2)

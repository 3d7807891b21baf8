"""A frozen offline model against PI control, and delays learned from a guess that is 30 % off.

python -m benchmarks.offline [--seeds N]
"""

import argparse
import statistics

from benchmarks.process import measure_train_command

PLANTS = ("lorenz", "chua", "hopfield", "mackey_glass")

# The targets.
MIN_ERROR_RATIO = 3.0
MAX_SECONDS = 60.0
MAX_DELAY_ERROR = 0.01

OFFLINE = "trainer=offline", "controller=direct", "network=gaussian_bumps"

# The true delay, and templates of the overrides that give the network one delay, at a guess.
DELAYS = {
    "mackey_glass": (2.0, ["network=gaussian_bumps", "network.features.universal.lags=[{}]"]),
    "hopfield": (1.0, ["network=hopfield", "network.features.delayed.delay={}"]),
}


def print_row(*cells: str, meets_target: bool) -> None:
    print("|", " | ".join([*cells, "met" if meets_target else "missed"]), "|", flush=True)


def compare_with_pi(seed_count: int) -> None:
    print(
        "| Plant | PI error | Offline error, median (worst) | PI / worst | Effort, PI / offline ",
        end="",
    )
    print("| Slowest run: wall (processor), s | Target |\n" + "|---" * 7 + "|")
    for plant in PLANTS:
        experiment = f"experiment=unknown_{plant}"
        _, pi_metrics = measure_train_command(
            experiment, "controller=linear", "law=frozen", "figures=false"
        )
        runs = [
            measure_train_command(experiment, *OFFLINE, f"seed={seed}")
            for seed in range(seed_count)
        ]
        errors = [metrics["rms_error"] for _, metrics in runs]
        effort = statistics.median(metrics["control_effort"] for _, metrics in runs)
        slowest = max(cost for cost, _ in runs)
        ratio = pi_metrics["rms_error"] / max(errors)
        print_row(
            plant,
            f"{pi_metrics['rms_error']:.1e}",
            f"{statistics.median(errors):.1e} ({max(errors):.1e})",
            f"{ratio:,.0f}",
            f"{pi_metrics['control_effort']:.4g} / {effort:.4g}",
            f"{slowest.wall_seconds:.0f} ({slowest.cpu_seconds:.0f})",
            meets_target=ratio >= MIN_ERROR_RATIO and slowest.wall_seconds < MAX_SECONDS,
        )


def measure_delay_learning(noise_percent: float) -> None:
    print(
        "\n| Plant | Noise | True delay | Guess | Learned | Error | Target |\n" + "|---" * 7 + "|"
    )
    fit_overrides = (
        "trainer=offline",
        "trainer.fit.learn=[weights,lags]",
        "duration=1",
        "figures=false",
    )
    for plant, (true_delay, templates) in DELAYS.items():
        for guess in (f"{0.7 * true_delay:g}", f"{1.3 * true_delay:g}"):
            overrides = [template.format(guess) for template in templates]
            _, metrics = measure_train_command(
                f"experiment=unknown_{plant}",
                *fit_overrides,
                *overrides,
                f"noise.percent={noise_percent}",
            )
            (learned_delay,) = metrics["offline"]["lags"]
            error = abs(learned_delay / true_delay - 1)
            cells = (
                f"{noise_percent:g} %",
                f"{true_delay:g}",
                guess,
                f"{learned_delay:.5f}",
                f"{100 * error:.2g} %",
            )
            print_row(plant, *cells, meets_target=error < MAX_DELAY_ERROR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="0 skips the comparison with PI")
    parser.add_argument("--noise", type=float, default=1.0, help="in %%, for learning the delays")
    arguments = parser.parse_args()
    if arguments.seeds:
        compare_with_pi(arguments.seeds)
    measure_delay_learning(arguments.noise)


if __name__ == "__main__":
    main()

"""Latency and tracking error of the sampled controllers.

python -m benchmarks.sampled [step|dead_time|tclab]
"""

from benchmarks.timing import pin_to_one_core

pin_to_one_core()

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hydra
import numpy as np
import torch

from rnn_track import ddeint
from rnn_track.cli import CONF, plain
from rnn_track.control.sampled import (
    PIDController,
    PredictiveController,
    SampledController,
    SampledLoop,
    write_c,
)
from rnn_track.experiment import build_loop
from rnn_track.experiment.dead_time import DeadTimeExperiment
from rnn_track.sysid import fit_linear

CALL_COUNT = 20_000
C_TIMING_PROGRAM = """
#include <stdio.h>
#include <time.h>
#include "controller.h"
static controller_state state;
static controller_real rows[%d][3][CONTROLLER_RATE_SIZE], u[CONTROLLER_U_SIZE];
int main(void) {
  if (!fread(rows, sizeof rows, 1, stdin)) return 1;
  double best = 1e9;
  int count = sizeof rows / sizeof *rows;
  for (int repeat = 0; repeat < 15; repeat++) {
    controller_init(&state);
    clock_t start_time = clock();
    for (int k = 0; k < count; k++)
      if (controller_step(&state, k * CONTROLLER_DT, rows[k][0], rows[k][1], rows[k][2], u))
        return 2;
    double microseconds = 1e6 * (clock() - start_time) / CLOCKS_PER_SEC / count;
    best = microseconds < best ? microseconds : best;
  }
  printf("%%.2f us, state %%zu bytes", best, sizeof state);
}
"""


def compose_config(overrides=""):
    with hydra.initialize_config_dir(str(CONF)):
        return plain(hydra.compose("train", overrides.split()))


def record_controller_inputs(loop):
    """Return (measurement, reference, rate) of each of CALL_COUNT closed-loop samples."""
    field = loop.field

    def observe_inputs(t, state, past):
        return field.sample_inputs(t, state, past)[0]

    times = np.arange(CALL_COUNT) * field.dt
    with torch.no_grad():
        options = field.get_solver_options()
        inputs = ddeint(field, field.history(), times, observe=observe_inputs, **options)
    columns = (inputs[name].numpy() for name in ("measurement", "reference", "rate"))
    return list(zip(*columns, strict=True))


def time_exported_step(controller, rows, real):
    """Compile the export with the floating-point type `real`, and print its time per call."""
    data = np.array(rows, np.float64 if real == "double" else np.float32).tobytes()
    with tempfile.TemporaryDirectory() as directory:
        write_c(controller, directory, real)
        Path(directory, "main.c").write_text(C_TIMING_PROGRAM % CALL_COUNT)
        subprocess.run(["cc", "-O2", "main.c", "controller.c", "-lm"], cwd=directory, check=True)
        print(f"  C, {real}: ", end="", flush=True)
        print("", subprocess.run([Path(directory, "a.out")], input=data).returncode or "")


def benchmark_step():
    """Replay the inputs of a closed loop. The targets are 10 us from Python, and 1 us in C."""
    for overrides in ("start=0", "start=0 law=composite", "experiment=unknown_lorenz"):
        loop = SampledLoop(build_loop(compose_config(overrides)), 0.001)
        rows = record_controller_inputs(loop)
        controller = SampledController(loop.loop.tracker, 0.001)
        nanoseconds = []
        for index, (measurement, reference, rate) in enumerate(rows):
            start_time = time.perf_counter_ns()
            controller.step(index / 1000, measurement, reference, rate)
            nanoseconds.append(time.perf_counter_ns() - start_time)
        median, tail = np.percentile(nanoseconds, [50, 99]) / 1000
        print(f"{overrides}: Python {median:.2f} us, 99th percentile {tail:.2f} us")
        for real in ("double", "float"):
            time_exported_step(controller, rows, real)


def benchmark_dead_time():
    """Tune each baseline on the run that scores it. The target is a third of the PID's error."""
    nominal, short_delay, long_delay = (
        DeadTimeExperiment(
            compose_config(f"experiment=dead_time trial.plant.dead_time={dead_time}")
        )
        for dead_time in (1, 0.8, 1.2)
    )
    predictive = nominal.build_predictive_controller(nominal.identify_model())
    linear = fit_linear(nominal.record_step_test(), order=2)
    ranges = nominal.settings.pid
    preview_range = {"preview": (0.1, predictive.preview[-1])}
    controllers = {
        "predictive": predictive,
        "predictive, linear model": nominal.build_predictive_controller(linear),
    }
    for name, model, extra_ranges in (
        ("PID", None, {}),
        ("PID, preview", None, preview_range),
        ("Smith, preview", linear, preview_range),
    ):
        controllers[name] = pid = nominal.build_pid(model)
        print(name, pid.tune(nominal.compute_rms_error, ranges | extra_ranges), file=sys.stderr)
    print("| Controller | RMS error | Ratio | Std of Δu | Dead time 0.8 | Dead time 1.2 |")
    for name, controller in controllers.items():
        errors = [
            setting.compute_rms_error(controller) for setting in (nominal, short_delay, long_delay)
        ]
        input_variation = np.diff(
            nominal.run_controller(controller)["control"][nominal.sample_count // 4 :, 0]
        ).std()
        cells = (
            errors[0],
            errors[0] / nominal.compute_rms_error(predictive),
            input_variation,
            *errors[1:],
        )
        print(f"| {name} |", " | ".join(f"{cell:.3g}" for cell in cells), "|")


def compute_ramp_setpoint(t):
    return np.interp(t % 800, [0, 150, 400, 550, 800], [45, 57, 57, 45, 45])


def benchmark_tclab():
    """Tune each PID on the run that scores it. The target is half the PID's error."""
    from examples import tclab_tutorial as tutorial

    model = tutorial.identify_heater()
    predictive = PredictiveController(model, tutorial.DT, **tutorial.SETTINGS)
    untuned = PredictiveController(model, tutorial.DT, limits=(0, 100))
    ranges = {"kp": (1, 300), "ki": (1e-3, 30), "kd": (1, 1e4), "filter_time": (0.1, 100)}
    pid_ranges = {
        "PID": ranges,
        "PID, preview": ranges | {"preview": (0.1, predictive.preview[-1])},
    }
    references = {"profile": tutorial.compute_setpoint, "ramps": compute_ramp_setpoint}
    print("| Reference | Controller | RMS error, °C | Ratio | Measured RMS | Std of Δu, % |")
    for reference_name, reference in references.items():
        controllers = {"predictive": predictive, "predictive, defaults": untuned}
        simulate = functools.partial(tutorial.simulate_tracking, reference=reference)

        def compute_error(controller, simulate=simulate):
            return simulate(controller)[1]

        for name, gain_ranges in pid_ranges.items():
            controllers[name] = pid = PIDController(tutorial.DT, (0, 100))
            print(name, pid.tune(compute_error, gain_ranges, rounds=15), file=sys.stderr)
        for name, controller in controllers.items():
            rows, error = simulate(controller)
            t, heater, measurement, _ = rows[len(rows) // 4 :].T
            measured_error = np.sqrt(np.mean((measurement - reference(t)) ** 2))
            cells = error, error / compute_error(predictive), measured_error, np.diff(heater).std()
            row = " | ".join(f"{cell:.3g}" for cell in cells)
            print(f"| {reference_name} | {name} | {row} |")


if __name__ == "__main__":
    benchmarks = {
        "step": benchmark_step,
        "dead_time": benchmark_dead_time,
        "tclab": benchmark_tclab,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()

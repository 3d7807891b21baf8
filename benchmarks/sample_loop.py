"""CPU time of one sample of `SampledLoop.run`, and of `reset`. The target is 2 us for a PI loop.

python -m benchmarks.sample_loop
"""

import time

from benchmarks.sampled import compose_config
from rnn_track.control.sampled import SampledLoop
from rnn_track.experiment import build_loop

SAMPLE_COUNT = 50_000
REPEAT_COUNT = 5
PI = "controller=linear law=frozen"
HARDWARE = "input.lag=0.005 input.delay=0.003 sensor.delay=0.002 sensor.filter=0.002 noise.std=0.01"
CASES = {
    "Lorenz, PI": f"experiment=unknown_lorenz {PI}",
    "Mackey-Glass, PI": f"experiment=unknown_mackey_glass {PI}",
    "Two-link arm, PI": f"experiment=arm {PI}",
    "Lorenz, PI, all hardware": f"experiment=unknown_lorenz {PI} {HARDWARE}",
    "Lorenz, default controller": "experiment=unknown_lorenz",
}


def main():
    for name, overrides in CASES.items():
        sampled = SampledLoop(build_loop(compose_config(overrides)), 0.01)
        sampled.run(SAMPLE_COUNT, record_weights=False)  # compiles
        reset_seconds = []
        run_seconds = []
        for _ in range(REPEAT_COUNT):
            start_time = time.process_time()
            sampled.reset()
            reset_seconds.append(time.process_time() - start_time)
            start_time = time.process_time()
            sampled.run(SAMPLE_COUNT, record_weights=False)
            run_seconds.append(time.process_time() - start_time)
        sample_microseconds = 1e6 * min(run_seconds) / SAMPLE_COUNT
        print(f"{name}: {sample_microseconds:.2f} us, reset {1e3 * min(reset_seconds):.2f} ms")


if __name__ == "__main__":
    main()

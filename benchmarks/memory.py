"""Peak memory of whole runs, including their figures, as the duration grows in steps of 10×.

python -m benchmarks.memory

The longest run has 10 million samples, and needs 8 GB in the temporary directory.
"""

from itertools import pairwise
from typing import NamedTuple

from benchmarks.process import measure_train_command
from benchmarks.timing import print_table_header, print_table_row


class MemoryCase(NamedTuple):
    overrides: str
    sample_time: float
    max_samples: int


MAX_GROWTH = 1.25  # for ten times the duration
CASES = {
    "default": MemoryCase("save_weights=false", 0.01, 10**7),
    "sampled controller": MemoryCase("experiment=unknown_lorenz sampling.dt=0.005", 0.005, 10**6),
    "dead time": MemoryCase("experiment=dead_time", 0.1, 10**6),
}
SAMPLE_COUNTS = (10**4, 10**5, 10**6, 10**7)


def measure_peak_megabytes(case: MemoryCase, sample_count: int) -> float:
    cost, _ = measure_train_command(
        *case.overrides.split(),
        f"sample_time={case.sample_time}",
        f"duration={sample_count * case.sample_time}",
    )
    return cost.peak_megabytes


def main() -> None:
    print_table_header("Peak MB at samples", *(f"{n:,}" for n in SAMPLE_COUNTS), "Worst growth")
    for name, case in CASES.items():
        measure_peak_megabytes(case, 100)  # fills the cache, so that compilation is not measured
        peaks = [measure_peak_megabytes(case, n) for n in SAMPLE_COUNTS if n <= case.max_samples]
        growth = max(longer / shorter for shorter, longer in pairwise(peaks))
        cells = [f"{peak:.0f}" for peak in peaks] + [""] * (len(SAMPLE_COUNTS) - len(peaks))
        status = f"{growth:.2f}x" + (", missed" if growth >= MAX_GROWTH else "")
        print_table_row(name, *cells, status)


if __name__ == "__main__":
    main()

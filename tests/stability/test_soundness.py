"""Random networks at the boundary of what is certified, against an independent simulation."""

import numpy as np
import pytest

from rnn_track import stability
from rnn_track.stability import Claim, witness
from rnn_track.stability.knots import Criterion
from rnn_track.stability.prover import Prover
from rnn_track.stability.sawtooth import find_sawtooth_witness

RUN_COUNT = 48
STEPS_PER_DELAY = 100


def make_random_network(seed):
    """Return two neurons whose delayed feedback is strong enough to be unstable at a long delay."""
    rng = np.random.default_rng(seed)
    decay, slope = rng.uniform(0.5, 1.5, (2, 2))
    weight, delayed = 0.3 * rng.normal(size=(2, 2, 2))
    delayed -= 2.5 * np.eye(2)
    return [
        lambda: stability.hopfield(decay, weight, delayed, slope),
        lambda: stability.static(decay, delayed, slope),
        lambda: stability.cohen_grossberg(decay, weight, delayed, slope, amplification=(0.6, 1.5)),
        lambda: stability.hopfield(decay, weight, delayed, slope, least_slope=-0.1),
        lambda: stability.hopfield(decay, weight, distributed_weight=3 * delayed, slope=slope),
        lambda: stability.linear(-np.diag(decay), [delayed / 2, delayed.T / 2], delay=[1, 0.4]),
    ][seed % 6]()


def simulate_growth_ratio(system, longest, rate, seed):
    """Return the maximum ratio of late to early amplitude, over extreme delays and activations."""
    rng = np.random.default_rng(seed)
    step = longest / STEPS_PER_DELAY
    count = 50 * STEPS_PER_DELAY
    period = longest * rng.uniform(0.3, 6, (RUN_COUNT, 1))
    signs = np.where(np.arange(count) * step % period < period / 2, 1.0, -1.0)
    delay = np.full(RUN_COUNT, longest)
    rows = np.arange(RUN_COUNT)
    frequency = rng.choice([0, 0, 1, 10], (RUN_COUNT, 1))

    def apply_activation(x):
        z = x @ system.readout.T
        fraction = np.where(frequency > 0, (1 + np.sinc(frequency * z)) / 2, 1.0)
        return z * (system.low + (system.high - system.low) * fraction)

    x = np.zeros((count + STEPS_PER_DELAY + 1, RUN_COUNT, system.size))
    x[: STEPS_PER_DELAY + 1] = 3 * rng.normal(size=(RUN_COUNT, system.size))
    f = apply_activation(x)
    integral = np.zeros((len(x), RUN_COUNT, system.neuron_count))
    integral[: STEPS_PER_DELAY + 1] = np.cumsum(f[: STEPS_PER_DELAY + 1], axis=0)
    previous = None
    for i in range(STEPS_PER_DELAY, len(x) - 1):
        delay = np.clip(delay + signs[:, i - STEPS_PER_DELAY] * min(rate, 1e3) * step, 0, longest)
        rhs = x[i] @ system.linear.T + f[i] @ system.weight.T
        for term in system.delayed:
            delay_steps = np.rint(delay * term.lag / system.max_lag / step).astype(int)
            delayed_f = f[i - delay_steps, rows]
            if term.start is not None:
                window_sum = integral[i] - integral[i - delay_steps, rows] + (delayed_f - f[i]) / 2
                delayed_f = window_sum / np.maximum(delay_steps, 1)[:, None]
                delayed_f[delay_steps == 0] = f[i, delay_steps == 0]
            rhs += x[i - delay_steps, rows] @ term.linear.T + delayed_f @ term.weight.T
        lower, upper = system.amplification_bounds
        rhs *= lower + (upper - lower) * np.cos(frequency * x[i]) ** 2
        x[i + 1] = x[i] + step * (rhs if previous is None else 1.5 * rhs - 0.5 * previous)
        f[i + 1] = apply_activation(x[i + 1])
        previous = rhs
        integral[i + 1] = integral[i] + f[i + 1]
    peaks = np.abs(x[-count:]).reshape(2, -1, RUN_COUNT, system.size).max(axis=(1, 3))
    return (peaks[1] / peaks[0]).max()


@pytest.mark.parametrize("seed", range(12))
def test_certified_networks_converge_and_witnesses_diverge(seed):
    system = make_random_network(seed)
    rate = [0.0, 0.3, 0.9, 2.0, np.inf][seed % 5]
    bracket = stability.certify_delay(
        system, rate, simulate=False, order=1, functional="knots", tolerance=0.02
    )
    assert 0.3 * bracket.unstable_delay < bracket.certified_delay < bracket.unstable_delay
    assert simulate_growth_ratio(system, 0.99 * bracket.certified_delay, rate, seed) < 0.95
    # Negative control: the simulation detects the witness's instability.
    assert simulate_growth_ratio(system, 1.3 * bracket.unstable_delay, 0.0, seed) > 1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rate", [0.0, 1e-3])
def test_prover_rejects_claims_that_exceed_witness_bounds(seed, rate):
    """A search is bounded by these values, so only a direct attempt can exceed one."""
    system = make_random_network(seed)
    prover = Prover(system)
    criterion = Criterion(2, False, True)
    limit = witness.find_first_instability(system, 0.0)[0].delay
    delay = limit / 2
    decay = -witness.find_rightmost_root(system, delay)[0].real
    gain = witness.find_peak_gain(system, delay)
    for factor, is_proved in ((1.001, False), (0.6, True)):
        for claim in (
            Claim(factor * limit, 0.99 * factor * limit, rate),
            Claim(delay, 0.99 * delay, rate, decay=factor * decay),
            Claim(delay, 0.99 * delay, rate, gain=gain / factor),
        ):
            assert bool(prover.prove_with_criterion(claim, criterion)) == is_proved, claim


@pytest.mark.parametrize(("rate", "max_delay"), [(0.5, 4.52), (np.inf, 4.35)])
def test_sawtooth_witness_is_admissible_and_diverges_in_simulation(make_system, rate, max_delay):
    system = make_system("four_neurons")
    constant, member = witness.find_first_instability(system, 0.0)
    result = find_sawtooth_witness(member, Claim(constant.delay, rate=rate), 4.0)
    shortest, rise, dwell, fall = result.sawtooth
    assert result.delay < max_delay
    assert 0 < (result.delay - shortest) / min(rise, fall) <= rate * (1 + 1e-12)

    step = 0.05
    breakpoints = np.cumsum([0, rise, dwell, fall])
    t = step * np.arange(40_000)
    delay_steps = (
        np.interp(
            t % breakpoints[-1], breakpoints, [shortest, result.delay, result.delay, shortest]
        )
        / step
    )
    undelayed = system.linear + system.weight * result.slopes
    delayed = system.delayed[0].weight * result.slopes
    x = np.ones((len(t), 4))
    previous = 0.0
    for i in range(100, len(t) - 1):
        whole_steps = int(delay_steps[i])
        fraction = delay_steps[i] % 1
        rhs = undelayed @ x[i] + delayed @ (
            (1 - fraction) * x[i - whole_steps] + fraction * x[i - whole_steps - 1]
        )
        x[i + 1] = x[i] + step * (1.5 * rhs - 0.5 * previous)
        previous = rhs
    peaks = np.abs(x).reshape(4, -1).max(axis=1)
    assert np.log(peaks[3] / peaks[2]) / 500 == pytest.approx(result.root.real, rel=0.3)

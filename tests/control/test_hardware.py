"""Actuator lag, input delay, sensor delay and the sensor filter, against closed forms."""

import numpy as np
import pytest
import torch
from scipy.integrate import cumulative_simpson
from scipy.linalg import expm

from rnn_track.config.sweeps import SweepDesign
from rnn_track.control import ClosedLoop, Direct, Frozen, Linear, Noise
from rnn_track.control.sampled import SampledLoop
from rnn_track.errors import InputError
from rnn_track.experiment import build_loop
from rnn_track.experiment.members import Members
from rnn_track.networks import Bias, Model
from rnn_track.networks import Linear as LinearFeatures
from rnn_track.systems import Sines
from rnn_track.systems.delays import Constant, Gamma
from rnn_track.training.recording import record
from rnn_track.training.resume_checks import check_config_unchanged

HARDWARE = {"input_lag": 0.04, "input_delay": 0.033, "sensor_delay": 0.027, "sensor_filter": 0.02}
OVERRIDES = "input.lag=0.01 input.delay=0.0131 sensor.delay=0.0123 sensor.filter=0.01"
FREQUENCY = 3.0
KP = 4.0
KI = 4.0


class FirstOrderPlant(torch.nn.Module):
    history = (1.0,)

    def __init__(self, decay):
        super().__init__()
        self.decay = decay

    def forward(self, t, x, past, u):
        return u - self.decay * x


def make_sine_reference(amplitude=1.0):
    return Sines(1, amplitude, FREQUENCY, ratios=[1.0], shares=[1.0], phases=[0.0])


def make_pi_loop(decay=1.0, kp=KP, ki=KI, amplitude=1.0, **options):
    parts = (
        FirstOrderPlant(decay),
        make_sine_reference(amplitude),
        Model(Bias(1)),
        Linear(kp, ki),
        Frozen(),
    )
    return ClosedLoop(*parts, **options)


def compute_steady_state(times, hardware, model_response=0.0):
    """Return x for ẋ = −x + A u, u = ṙ − M y − C (y − r), y = H x and r = sin ωt."""
    s = 1j * FREQUENCY
    values = dict.fromkeys(HARDWARE, 0.0) | hardware
    actuator = np.exp(-s * values["input_delay"]) / (1 + s * values["input_lag"])
    sensor = np.exp(-s * values["sensor_delay"]) / (1 + s * values["sensor_filter"])
    controller = KP + KI / s
    gain = actuator * (s + controller) / (s + 1 + actuator * (controller + model_response) * sensor)
    return (gain * np.exp(s * np.asarray(times))).imag


@pytest.mark.parametrize("names", [*([name] for name in HARDWARE), list(HARDWARE)], ids="+".join)
def test_frequency_response_matches_transfer_function(names, simulate_loop):
    hardware = {name: HARDWARE[name] for name in names}
    loop = make_pi_loop(**hardware)
    times, run = simulate_loop(loop, 25.0, step=0.1, engine="native")
    expected = compute_steady_state(times, hardware)
    np.testing.assert_allclose(run["plant"][-20:, 0], expected[-20:], atol=1e-7)
    assert abs(expected - compute_steady_state(times, {})).max() > 0.02
    assert not loop.process.is_ideal
    sampled = SampledLoop(loop, 1e-4, substeps=1).run(121, 1000)
    np.testing.assert_allclose(sampled["plant"][-20:, 0], expected[101:121], atol=5e-4)


@pytest.mark.parametrize("sensor_filter", [0.0, 0.02])
@pytest.mark.parametrize(
    ("delay", "response"),
    [(Constant(0.3), np.exp(-0.3j * FREQUENCY)), (Gamma(0.3, 2), (1 + 0.15j * FREQUENCY) ** -2)],
    ids=["constant", "gamma"],
)
def test_delayed_features_read_measurement_history(delay, response, sensor_filter, simulate_loop):
    hardware = HARDWARE | {"sensor_filter": sensor_filter}
    network = Model(LinearFeatures(1, delay), weights=0.7)
    parts = FirstOrderPlant(1.0), make_sine_reference(), network, Direct(KP, KI), Frozen()
    times, run = simulate_loop(ClosedLoop(*parts, **hardware), 25.0, step=0.1, engine="native")
    expected = compute_steady_state(times, hardware, 0.7 * response)
    np.testing.assert_allclose(run["plant"][-20:, 0], expected[-20:], atol=1e-7)


@pytest.mark.parametrize("name", ["input_delay", "sensor_delay"])
@pytest.mark.parametrize("factor", [0.97, 1.03])
def test_stability_changes_at_the_analytic_delay_margin(name, factor, simulate_loop):
    """L = (K_p s + K_i)/s² crosses over at ω⁴ = K_p² ω² + K_i²."""
    crossover = np.sqrt((KP**2 + np.sqrt(KP**4 + 4 * KI**2)) / 2)
    margin = np.arctan(KP * crossover / KI) / crossover
    loop = make_pi_loop(decay=0.0, amplitude=0.0, **{name: factor * margin})
    continuous = simulate_loop(loop, 60.0)[1]["plant"].numpy()
    sampled = SampledLoop(loop, 0.002).run(6001, 5)["plant"]
    for states in (continuous, sampled):
        growth = abs(states[-1000:]).max() / abs(states[1000:2000]).max()
        assert growth > 3 if factor > 1 else growth < 1 / 3


@pytest.mark.parametrize("engine", ["native", "torchdiffeq"])
def test_the_plant_receives_the_recorded_command_after_the_delay(engine, simulate_loop):
    """For ẋ = u(t − θ), x(t + θ) − x(0) is the integral of the recorded control."""
    noise = Noise((1,), 0.05, interval=0.1)
    options = {"start": 0.2, "input_limit": 2.5, "noise": noise, "sensor_delay": 0.04}
    loop = make_pi_loop(decay=0.0, kp=8.0, input_delay=0.1, **options)
    _, run = simulate_loop(loop, 1.1, step=0.001, tolerance=1e-7, engine=engine)
    states = run["plant"][:, 0].numpy()
    commands = run["control"][:, 0].numpy()
    assert abs(commands).max() == 2.5 and abs(commands[200:]).min() < 1
    np.testing.assert_allclose(states[:301], 1.0, atol=1e-12)
    expected = 1 + cumulative_simpson(commands[200:-100], dx=0.001, initial=0)
    np.testing.assert_allclose(states[300:], expected, atol=1e-4)


def test_sensor_filter_is_applied_after_noise(simulate_loop):
    """With a plant that stays at 1, u = −y gives y(t + d) = 1 + Q[noise](t)."""
    noise = Noise((1,), 0.1, interval=0.05)
    options = {"sensor_filter": 0.05, "sensor_delay": 0.025, "input_gain": 1e-30, "noise": noise}
    loop = make_pi_loop(decay=0.0, kp=1.0, ki=0.0, amplitude=0.0, **options)
    times = np.arange(10_001) * 1e-4
    values = noise(torch.from_numpy(times))[:, 0].numpy()
    integral = cumulative_simpson(np.exp(times / 0.05) * values / 0.05, x=times, initial=0)
    filtered = np.exp(-times / 0.05) * (values[0] + integral)
    expected = 1 + filtered[(np.arange(101) * 100 - 250).clip(0)]
    np.testing.assert_allclose(-simulate_loop(loop, 1.0)[1]["control"][:, 0], expected, atol=1e-7)
    np.testing.assert_allclose(
        -SampledLoop(loop, 0.01).run(101)["control"][:, 0], expected, atol=2e-5
    )


@pytest.mark.parametrize("time_constant", [1e-7, 1e-3, 0.02, 0.3, 50.0])
def test_sampled_loop_matches_the_matrix_exponential(time_constant):
    """The state is (x, a, s, u). Delays are whole steps of 1 ms, but not whole samples of 20 ms."""
    options = {"input_lag": time_constant, "sensor_filter": time_constant}
    loop = make_pi_loop(ki=0.0, amplitude=0.0, input_delay=0.023, sensor_delay=0.047, **options)
    run = SampledLoop(loop, 0.02, latency=0.004).run(60)
    rate = 1 / time_constant
    matrix = np.array([[-1, 1, 0, 0], [0, -rate, 0, rate], [rate, 0, -rate, 0], [0, 0, 0, 0]])
    transition = expm(0.001 * matrix)
    states = [np.array([1.0, 0.0, 1.0, 0.0])]
    commands = []
    for step in range(1200):
        if step % 20 == 0:
            commands.append(-KP * states[max(step - 47, 0)][2])
        command = commands[(step - 27) // 20] if step >= 27 else 0.0
        states.append(transition @ [*states[-1][:3], command])
    np.testing.assert_allclose(run["plant"][:, 0], np.array(states)[:1200:20, 0], atol=2e-5)
    np.testing.assert_allclose(run["control"][:, 0], commands, atol=2e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        "start=0.05 controller=direct controller.kp=10 law.gain=1 input.limit=150 delay=gamma",
        "experiment=arm noise.std=0.001 noise.interval=0.05",
    ],
    ids=["graph", "second_order"],
)
def test_engines_agree_and_the_sampled_loop_converges(overrides, build_experiment, simulate_loop):
    loop = build_experiment(f"{overrides} {OVERRIDES}")
    expected = simulate_loop(loop, 1.0, step=0.05, tolerance=1e-8, engine="native")[1][
        "plant"
    ].numpy()
    eager = simulate_loop(loop, 0.15, step=0.05, tolerance=1e-4, engine="torchdiffeq")[1]["plant"]
    np.testing.assert_allclose(eager, expected[:4], atol=2e-3 * abs(expected).max())
    coarse_error, fine_error = (
        abs(SampledLoop(loop, 0.05 / stride, substeps=1).run(21, stride)["plant"] - expected).max()
        for stride in (125, 500)
    )
    assert fine_error < min(coarse_error / 3, 0.01 * abs(expected).max())


def test_zero_or_missing_hardware_settings_add_no_state(compose_config):
    config = compose_config("")
    older = {key: value for key, value in config.items() if key != "sensor"}
    older["input"] = {"gain": 1.0, "limit": None}
    for loop in map(build_loop, (config, older)):
        assert loop.process.is_ideal
        assert all(getattr(loop.process, name) is None for name in HARDWARE)
        assert not {"actuator", "sensor"} & loop.history().keys()
    check_config_unchanged(older, config)
    with pytest.raises(InputError, match=r"input\.lag was 0\.0"):
        check_config_unchanged(older, compose_config("input.lag=0.01"))


def test_max_delay_and_jumps_include_the_delays(build_experiment):
    loop = build_experiment(
        "start=2 failure.at=3 change.at=4 +change.plant.decay=2 input.delay=0.25"
    )
    assert loop.jumps == [0.25, 2, 2.25, 3, 3.25, 4]
    base_delay = build_experiment().max_delay
    assert build_experiment("input.delay=0.25 sensor.delay=0.5").max_delay == pytest.approx(
        base_delay + 0.75
    )


@pytest.mark.parametrize("key", ["input.lag", "input.delay", "sensor.delay", "sensor.filter"])
def test_each_setting_is_validated_and_can_be_swept(key, compose_config):
    for value in ("-0.1", "nan", "[1,2]", "true"):
        with pytest.raises(InputError, match=f"^{key} must"):
            build_loop(compose_config(f"{key}={value}"))
    config = compose_config(
        "experiment=custom controller=linear law=frozen network=linear duration=20"
    )
    config["plant"] = {"_target_": f"{__file__}:FirstOrderPlant", "decay": 1.0}
    config["reference"] |= {"frequency": FREQUENCY, "ratios": [1], "shares": [1], "phases": [0]}
    config["controller"] |= {"kp": KP, "ki": KI}
    config["solver"] |= {"rtol": 1e-8, "atol": 1e-8}
    section, name = key.split(".")
    config[section][name] = {"grid": [0.0, 0.02, 0.05, 0.08]}
    members = Members(config)
    members.analyze_ranges({key: (0.0, 0.08)})
    outcomes = list(members.run(SweepDesign(config, 1)))
    assert len(outcomes) == 4 and members.compile_count == 2
    for outcome in outcomes:
        times = outcome.curves["t"][-200:]
        states = compute_steady_state(times, {f"{section}_{name}": outcome.values[key]})
        expected = abs(states - np.sin(FREQUENCY * times))
        np.testing.assert_allclose(outcome.curves["error"][-200:], expected, atol=1e-5)


def test_an_offline_recording_has_the_measurement_and_the_command():
    """They are related by Y = H P A U, whatever the controller."""
    recording = record(make_pi_loop(**HARDWARE), 20.0, 0.01, excitation=0.0, kp=KP, ki=KI)
    times = np.arange(1800, 2001) * 0.01
    basis = np.column_stack([np.sin(FREQUENCY * times), np.cos(FREQUENCY * times)])
    output, command = (
        complex(*np.linalg.lstsq(basis, signal[1800:, 0].numpy())[0])
        for signal in (recording.states, recording.inputs)
    )
    s = 1j * FREQUENCY
    expected = np.exp(-0.06 * s) / ((1 + 0.04 * s) * (1 + 0.02 * s) * (1 + s))
    assert output / command == pytest.approx(expected, abs=1e-4)

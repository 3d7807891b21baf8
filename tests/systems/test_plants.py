"""Plants, networks and signals, against values derived from their equations."""

import math

import pytest
import torch

from rnn_track import ddeint, networks, systems
from rnn_track.control import Actuator

T = torch.tensor(0.0, dtype=torch.float64)
W = [[1.0, 2.0], [3.0, 4.0]]
TANH = math.tanh


def make_vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def evaluate_rate(plant, x, u=0.0):
    """Return ẋ for a history that equals 2x at every earlier time."""
    return plant(T, x, lambda lag, index=None: 2 * x, u)


@pytest.mark.parametrize(
    ("plant", "x", "expected"),
    [
        (systems.Lorenz(), (1, 2, 3), (10, 23, -6)),
        (systems.Chen(), (1, 2, 3), (35, 46, -7)),
        (systems.Rossler(), (1, 2, 3), (-5, 1.4, -13.9)),
        (systems.Chua(), (2, 1, 3), (15.6 * (1 - 4 / 7 + 3 / 7), 4, -28)),
        (systems.Chua(), (0.5, 1, 3), (15.6 * (1 - 1 / 7 + 3 / 14), 2.5, -28)),
        (systems.MackeyGlass(), (-1,), (-4 / (1 + 2**9.65) + 1,)),
        (systems.Duffing(), (2, 1), (1, -6 - 0.3 + 0.5)),
        (systems.Pendulum(), (1, 2), (2, -math.sin(1) - 1 + 1.2)),
        (systems.VanDerPol(), (2, 1), (1, -5)),
        (systems.Hes1(), (3, 100), (1 / 33 - 0.09, 0)),
        (systems.Repressilator(), (1, 1, 1, 1, 2, 3), (49.5, 249.5, 99.5, 0, -5, -10)),
        (
            networks.Hopfield([1, 2], W, [W, W], [1.0, 2.0], bias=1.0, slope=0.5),
            (1, 0),
            (TANH(1) / 2 + TANH(2), 3 * TANH(1) / 2 + 3 * TANH(2) + 1),
        ),
        (
            networks.CohenGrossberg(1.0, None, W, amplification=[1, 3], cubic=2.0),
            (1, 0),
            (2 * (TANH(2) - 3), 9 * TANH(2)),
        ),
        (networks.Static(2.0, W, bias=[1, -1]), (1, 0), (TANH(3) - 2, TANH(5))),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else type(value).__name__,
)
def test_rate_matches_equation_with_and_without_batch(plant, x, expected):
    torch.testing.assert_close(evaluate_rate(plant, make_vector(*x)), make_vector(*expected))
    torch.testing.assert_close(
        evaluate_rate(plant, make_vector(*x).expand(5, -1))[3], make_vector(*expected)
    )


def test_helicopter_hovers_at_its_published_trim():
    level = make_vector(0, 0, 0, 0)
    trim = make_vector(12.51, -3.80)
    assert evaluate_rate(systems.Helicopter(), level, trim).abs().max() < 0.01
    loaded = systems.Helicopter(payload=0.3)
    assert evaluate_rate(loaded, level, trim)[2] < -5
    torch.testing.assert_close(loaded.input_matrix(level), systems.Helicopter().input_matrix(level))


def compute_helicopter_energy(pitch, yaw, pitch_rate, yaw_rate):
    point_mass_inertia = 1.3872 * 0.1857**2
    kinetic = (0.0384 + point_mass_inertia) * pitch_rate**2 + (
        0.0432 + point_mass_inertia * pitch.cos() ** 2
    ) * yaw_rate**2
    return kinetic / 2 + 1.3872 * 9.81 * 0.1857 * pitch.sin()


def compute_arm_energy(shoulder, elbow, shoulder_rate, elbow_rate):
    elbow_inertia = 0.242 * elbow.cos()
    return (
        (3.473 + 2 * elbow_inertia) * shoulder_rate**2
        + 2 * (0.196 + elbow_inertia) * shoulder_rate * elbow_rate
        + 0.196 * elbow_rate**2
    )


@pytest.mark.parametrize(
    ("module_class", "compute_energy"),
    [(systems.Helicopter, compute_helicopter_energy), (systems.Arm, compute_arm_energy)],
)
def test_mechanism_conserves_energy_and_matches_input_matrix(module_class, compute_energy):
    plant = module_class(friction=0.0)
    x = make_vector(0.3, 0.5, 1.0, 2.0)
    u = make_vector(1.5, -2.0)
    states = ddeint(plant, x, torch.linspace(0, 2, 21), rtol=1e-11, atol=1e-11)
    assert compute_energy(*states.T).diff().abs().max() < 1e-8
    torch.testing.assert_close(
        (evaluate_rate(plant, x, u) - evaluate_rate(plant, x))[2:], plant.input_matrix(x) @ u
    )


@pytest.mark.parametrize("matrix", [W, [[1.0, 2.0, 0.5], [3.0, 4.0, 0.0]]], ids=["square", "wide"])
def test_actuator_returns_minimum_norm_input(matrix):
    matrix = make_vector(*matrix)
    effect = make_vector(1, -2)
    expected = torch.linalg.lstsq(matrix, effect[:, None], driver="gelsd").solution[:, 0]
    for input_matrix in (matrix, lambda x: matrix):
        torch.testing.assert_close(
            Actuator(expected.shape, input_matrix).compute_input(effect, effect), expected
        )


def test_langevin_diffusion_includes_production_and_loss():
    assert not hasattr(systems.Hes1(), "diffusion")
    x = make_vector(3, 100)
    actual = systems.Hes1(volume=4.0).diffusion(T, x, lambda lag: x)
    torch.testing.assert_close(actual, make_vector((0.5 + 0.09) / 4, 6 / 4).sqrt())


POINTS = {"times": [1.0, 2.0, 4.0], "values": [[0.0, 1.0], [2.0, -1.0], [1.0, 0.0]]}


@pytest.mark.parametrize(
    "signal",
    [systems.Sines(2), systems.Steps(2, **POINTS, rise=0.7), systems.Spline(2, **POINTS)],
    ids=["sines", "steps", "spline"],
)
def test_signal_derivatives_match_finite_differences(signal):
    t = torch.linspace(0.013, 6, 50, dtype=torch.float64)
    for order in (1, 2):
        slope = (signal(t + 1e-6, order - 1) - signal(t - 1e-6, order - 1)) / 2e-6
        torch.testing.assert_close(signal(t, order), slope, atol=1e-6, rtol=0)


def test_signals_interpolate_waypoints():
    values = make_vector(*POINTS["values"])
    spline = systems.Spline(2, **POINTS)
    steps = systems.Steps(2, **POINTS, rise=1.0)
    torch.testing.assert_close(spline(make_vector(-5, 1, 2, 4, 9)), values[[0, 0, 1, 2, 2]])
    torch.testing.assert_close(steps(make_vector(0, 2, 3, 4, 5)), values[[0, 0, 1, 1, 2]])
    discontinuous = systems.Steps(2, **POINTS, rise=0.0)
    torch.testing.assert_close(discontinuous(make_vector(1.999, 2)), values[:2])
    assert discontinuous.jumps == (2.0, 4.0) and not discontinuous.continuous
    expected = 10 * (math.sin(1.7 * 2) + math.sin(0.37 * 1.7 * 2 + 1) / 2)
    assert systems.Sines(3, 10.0)(T + 2)[1].item() == pytest.approx(expected)


def test_polynomial_features_are_all_monomials():
    actual = networks.Polynomial(2, degree=3)(T, make_vector(2, 3), None)
    assert actual.tolist() == [2, 3, 4, 6, 9, 8, 12, 18, 27]


@pytest.mark.parametrize(
    "module_class", [networks.Activations, networks.Hidden, networks.Radial, networks.Additive]
)
def test_lipschitz_constant_bounds_the_jacobian(module_class):
    model = networks.Model([networks.Bias(3), module_class(3)], scale=[0.5, 1.0, 2.0])
    points = torch.randn(300, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    jacobians = torch.vmap(torch.func.jacrev(lambda x: model.compute_features(T, x, None)))(points)
    max_jacobian_norm = torch.linalg.matrix_norm(jacobians, 2).max()
    assert model.lipschitz() / 10 < max_jacobian_norm <= model.lipschitz()

"""Particular changes of a parameter or buffer, with known results."""

import math

import pytest
import torch
from torch import nn

from rnn_track import Ensemble, control, ddeint, stability
from rnn_track.control.sampled import PIDController, SampledController
from rnn_track.control.sampled.c_export import write_c
from rnn_track.errors import InputError
from rnn_track.networks import Activations, Bias, Hopfield, Linear, Model, Polynomial
from rnn_track.systems import Coupling, Graph, Lorenz, Sines, Spline, Steps, delays
from rnn_track.systems.coupling import PerEdge
from rnn_track.systems.tank import Tank

ENGINES = "native", "torchdiffeq"


def make_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def make_loop(network=None, controller=None, law=None, **arguments):
    network = network or Model(Activations(1, 1.0), decay=1.0)
    plant = Hopfield(delayed_weight=[[-2.0]])
    controller = controller or control.Direct()
    law = law or control.Gradient()
    return control.ClosedLoop(plant, Sines(1), network, controller, law, **arguments)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_ensemble_sweeps_a_slope_that_was_one(engine):
    network = Hopfield(delayed_weight=[[-2.0]], delay=3.0)
    ensemble = Ensemble(parameters={"activation.slope": [0.2, 0.5, 1.0]})
    options = {"method": "rk4", "step_size": 0.25, "engine": engine, "ensemble": ensemble}
    xs = ddeint(network, make_tensor([0.5]), [0.0, 50.0], **options)
    assert xs[:, -1, 0].tolist() == pytest.approx([2.5e-8, -0.01256, 0.25632], rel=0.03)


def test_a_certificate_agrees_with_the_simulation_after_an_edit():
    """ẋ = −x − 2s tanh x(t − 3) is stable for every delay if 2s < 1."""
    network = Hopfield(delayed_weight=[[-2.0]], delay=3.0)
    times = torch.linspace(0, 300, 301)
    assert stability.certify(network) is None
    assert ddeint(network, make_tensor([0.5]), times)[-20:].abs().max() > 1
    network.activation.slope.fill_(0.4)
    assert stability.certify(network) is not None
    assert ddeint(network, make_tensor([0.5]), times)[-20:].abs().max() < 1e-6


@pytest.mark.parametrize("scale", [1.0, "auto"])
def test_a_model_applies_a_loaded_scaling(scale):
    trained = Model([Bias(3), Polynomial(3, degree=2)], scale="auto")
    loop = control.ClosedLoop(
        Lorenz(), Sines(3, 9.0, offset=5.0), trained, control.Direct(), control.Frozen()
    )
    loop.history()
    with torch.no_grad():
        trained.weights.copy_(loop.ideal_weights)
    model = Model([Bias(3), Polynomial(3, degree=2)], scale=scale)
    model.load_state_dict(trained.state_dict())
    # A new loop must keep the loaded scaling, although its reference is another.
    control.ClosedLoop(Lorenz(), Sines(3), model, control.Direct(), control.Frozen())
    rate = model(make_tensor(0.0), make_tensor([1.0, 2.0, 3.0]), None)
    assert rate.tolist() == pytest.approx([10.0, 23.0, -6.0])


def test_a_loop_calibrates_only_a_scaling_that_was_never_set():
    untouched, loaded, edited = (Model(Linear(1), scale="auto") for _ in range(3))
    loaded.load_state_dict(Model(Linear(1), weights=2.0).state_dict())
    edited.scale.fill_(3.0)
    for network in untouched, loaded, edited:
        make_loop(network)
    assert untouched.scale.item() == pytest.approx(math.sqrt(1.25 / 2), rel=0.01)
    assert (loaded.scale.item(), edited.scale.item()) == (1.0, 3.0)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_ensemble_sweeps_a_feature_delay_that_was_zero(engine):
    model = Model(Linear(1), weights=-1.0)
    ensemble = Ensemble(parameters={"maps.0.delays.0.lag": [0.0, 1.0]})
    xs = ddeint(model, make_tensor([1.0]), [0.0, 2.0], engine=engine, ensemble=ensemble)
    assert xs[:, -1, 0].tolist() == pytest.approx([math.exp(-2), -0.5], abs=1e-6)


def test_a_plant_and_a_network_with_equal_delays_do_not_share_them(build_experiment):
    loop = build_experiment("experiment=unknown_hopfield network=lag_bank")
    network_lags = [delay.longest for delay in loop.network.delays]
    assert loop.plant.delays[0].longest in network_lags
    loop.plant.delays[0].lag.fill_(1.234)
    assert [delay.lag.item() for delay in loop.network.delays] == network_lags


def test_an_edited_window_is_certified_with_its_new_delays():
    """ẋ = −2 tanh x(t − τ) loses stability at τ = π/4."""
    window = delays.Window(0.0, 0.5, points=2)
    network = Hopfield(0.1, delayed_weight=[[-2.0]], delay=window)
    assert stability.certify(network) is not None
    window.lags.fill_(1.0)
    assert (window.shortest, window.longest) == (1.0, 1.0)
    assert stability.as_system(network).delay == 1.0
    assert stability.certify(network) is None


def test_the_bound_of_delays_per_edge_follows_an_edit():
    coupling = Coupling([[0, 1]], delay=PerEdge(0.0, 1.0))
    coupling.delay.unique_lags.fill_(2.5)
    assert coupling.delay.longest == 2.5


def test_edited_shares_of_a_mixture_are_normalized(make_exponential_past):
    mixture = delays.Mixture([1.0, 2.0])
    mixture.shares.copy_(make_tensor([1.0, 3.0]))
    x = make_tensor([1.0])
    value = mixture(make_tensor(0.0), x, make_exponential_past(x))
    assert value.item() == pytest.approx(0.25 * math.exp(-1) + 0.75 * math.exp(-2))


def test_a_signal_reports_the_discontinuities_of_edited_coefficients():
    spline = Spline(1, [0, 1, 2, 3], [0, 1, -1, 2])
    steps = Steps(1, [0, 1], [0, 1], rise=0.5)
    assert spline.jumps == (0, 3) and spline.continuous and steps.continuous
    spline.coefficients[2, 0] += 0.1
    steps.coefficients[-1, 0] = 2.0
    assert spline.jumps == (0, 1, 2, 3) and not spline.continuous and not steps.continuous


def test_the_noise_buffer_seed_is_the_argument_seed():
    noise = control.Noise((2,), 1.0)
    noise.seed.fill_(5)
    t = make_tensor(0.3)
    assert noise(t).equal(control.Noise((2,), 1.0, seed=5)(t))


def test_a_gain_that_is_a_parameter_keeps_its_term_at_zero():
    law = control.Gradient(leakage=nn.Parameter(make_tensor(0.0)))
    rate = law(make_tensor([[3.0]]), make_tensor([0.0]), make_tensor([1.0]))
    assert torch.autograd.grad(rate.sum(), law.leakage)[0] == -3.0


def test_a_dead_zone_that_is_edited_to_zero_is_absent():
    law = control.Gradient(2.0, dead_zone=0.1)
    law.dead_zone.zero_()
    rate = law(make_tensor([[[3.0]]] * 2), make_tensor([[0.0], [0.01]]), make_tensor([1.0]))
    assert rate.flatten().tolist() == [0.0, 0.02] and law.monotone


def test_values_that_fix_the_structure_are_not_buffers():
    graph = Graph([Lorenz(), Lorenz()], Coupling([[0, 1], [1, 2]]))
    assert [name for name, _ in graph.named_buffers() if "row" in name or "perm" in name] == []
    assert control.Composite(ridge=0.0).ridge is None


def test_a_loop_refuses_edits_that_its_constructor_would_treat_differently():
    loop = make_loop(input_lag=0.1)
    loop.process.input_lag.zero_()
    with pytest.raises(InputError, match="input_lag must stay above 0"):
        loop.simulate(make_tensor([0.0, 1.0]))
    delay = delays.Varying(1.0, 0.5, 1.0)
    loop = make_loop(Model(Activations(1, delay), decay=1.0), control.Lyapunov())
    delay.frequency.fill_(4.0)
    with pytest.raises(InputError, match="rate τ̇ reaches 2"):
        loop.simulate(make_tensor([0.0, 1.0]))


def test_a_compiled_controller_refuses_edits_that_it_cannot_reread(tmp_path):
    loop = make_loop(Model(Linear(1)))
    controller = SampledController(loop.tracker, 0.01)
    loop.network.delays[0].lag.fill_(0.5)
    with pytest.raises(InputError, match=r"delays\.0\.lag has changed"):
        controller.reset()
    with pytest.raises(InputError, match=r"delays\.0\.lag has changed"):
        write_c(controller, tmp_path)
    tank = Tank()
    controller = PIDController(0.1, (0, 1), model=tank)
    tank.dead_time.fill_(2.0)
    with pytest.raises(InputError, match=r"plant\.dead_time has changed"):
        controller.reset()

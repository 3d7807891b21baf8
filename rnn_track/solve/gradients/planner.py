"""Run a differentiable solve, after the passes that select its steps and find its switches."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnn_track.compiler.precision import Float64Promotion
from rnn_track.errors import Error, InputError, UnsupportedError
from rnn_track.mappings import map_leaves
from rnn_track.solve.dense import DenseSolution
from rnn_track.solve.engines import EngineSelector
from rnn_track.solve.equation import Equation
from rnn_track.solve.evaluation import make_probe_point
from rnn_track.solve.fractional.support import check_gradient
from rnn_track.solve.gradients.crossings import CrossingFinder
from rnn_track.solve.gradients.event_times import has_ambiguous_times, make_event_time_equation
from rnn_track.solve.gradients.saltation import make_saltation_equation
from rnn_track.solve.gradients.survey import SwitchSurvey, SwitchTracer
from rnn_track.solve.gradients.tangent import ParameterCollector, make_tangent_equation
from rnn_track.solve.integration import Integration
from rnn_track.solve.jump_sensitivity import find_state_jumps
from rnn_track.solve.native.engine import NativeIntegration
from rnn_track.solve.state import State, Vector

_SWITCH_ADVICE = "Smooth the switch, or detach its condition to ignore how its time moves."
_AMBIGUOUS_TIMES = (
    "an event's time has no unique derivative. Either its condition jumps across zero or is a "
    "tie of several entries, or it coincides with another event, or two lags deliver jumps at "
    "the same time."
)


class _Dependencies(NamedTuple):
    """What the gradient of an equation passes through."""

    parameters: list[Tensor]
    lags_require_grad: bool
    neutral_lags_require_grad: bool
    switches: SwitchSurvey


class GradientPlanner:
    """Holds the compiled code of one solver's auxiliary equations."""

    def __init__(self) -> None:
        self._tangent = EngineSelector("the sensitivities of func")
        self._search = EngineSelector("the switches of func")
        self._saltation = EngineSelector("the switching times of func")
        self._event_times = EngineSelector("the times of the events")

    def solve_run(self, run: Integration, times: Vector) -> tuple[State, Integration]:
        """Return the outputs of `run` at `times`, and the integration that computed them.

        If their gradient would be wrong, the backward pass raises `InputError`. The outputs
        themselves stay usable, since many solves are never differentiated.
        """
        equation = run.equation
        if not run.may_record_gradients or len(times) == 1:
            return run.solve(times), run
        is_adaptive = equation.settings.tableau.is_adaptive
        kernel = run.kernel if isinstance(run, NativeIntegration) else None
        is_plain = not is_adaptive and not equation.settings.events and not equation.is_neutral
        if kernel is not None and is_plain and not kernel.may_have_switches:
            return run.solve(times), run
        dependencies = _find_dependencies(equation, equation.start, equation.initial_state)
        states = *equation.initial_state, *equation.history_end_state
        if not dependencies.parameters and not any(part.requires_grad for part in states):
            return run.solve(times), run
        try:
            _check_neutral_lags(equation, dependencies)
            if equation.settings.is_fractional:
                check_gradient(dependencies.lags_require_grad, bool(dependencies.switches.sizes))
            timed_run = self._add_event_time_terms(run)
        except UnsupportedError as error:
            return _reject_backward(run.solve(times), dependencies, f"{error}."), run
        if timed_run is run:
            return self._solve_with_switches(run, times, dependencies)
        timed = timed_run.equation
        dependencies = _find_dependencies(timed, timed.start, timed.initial_state)
        outputs, timed_run = self._solve_with_switches(timed_run, times, dependencies)
        if has_ambiguous_times(timed_run.state):
            outputs = _reject_backward(outputs, dependencies, _AMBIGUOUS_TIMES)
        problem = "create_graph=True is not supported through the times of events."
        _add_backward_check(outputs, torch.is_grad_enabled, problem)
        offset = len(timed.settings.events) - len(equation.settings.events)
        timed_run.event_times = {
            index: timed_run.event_times[index + offset]
            for index, event in enumerate(equation.settings.events)
            if event.condition is not None
        }
        return outputs, timed_run

    def _add_event_time_terms(self, run: Integration) -> Integration:
        """Return `run`, or its replacement if an event or the arrival of its jump can move."""
        if not run.equation.settings.events:
            return run
        is_auto = run.equation.settings.engine == "auto" and run.engine == "native"
        replacement = make_event_time_equation(run.equation, "auto" if is_auto else run.engine)
        return run if replacement is None else self._event_times.create_integration(replacement)

    def _solve_with_switches(
        self, run: Integration, times: Vector, dependencies: _Dependencies
    ) -> tuple[State, Integration]:
        """Solve on steps that resolve the sensitivities, with the terms of the field's switches."""
        equation = run.equation
        is_adaptive = equation.settings.tableau.is_adaptive
        kernel = run.kernel if isinstance(run, NativeIntegration) else None
        engine = "auto" if run.engine == "native" else run.engine
        problem = None
        mesh = np.empty(0)
        if is_adaptive:
            try:
                mesh = self._select_steps(equation, dependencies, times, engine)
            except (Error, RuntimeError) as error:  # torch raises the latter for a second backward
                if equation.settings.max_step is None:
                    cause = str(error.__cause__ or error).rstrip(".")
                    problem = (
                        f"solving for its sensitivities failed: {cause}. To use the solution's own "
                        "steps, pass a max_step that resolves its fastest dynamics."
                    )
        run.add_stops(mesh)
        try:
            run = self._add_saltation_terms(run, dependencies.switches, mesh, engine)
        except Error as error:
            problem = problem or f"{str(error).rstrip('.')}. {_SWITCH_ADVICE}"
        if kernel is not None:  # a training loop surveys its function only once
            kernel.may_have_switches = bool(dependencies.switches.sizes or problem)
        outputs = run.solve(times)
        if problem is not None:
            outputs = _reject_backward(outputs, dependencies, problem)
        elif run.equation is not equation:
            problem = f"create_graph=True is not supported through a switch. {_SWITCH_ADVICE}"
            _add_backward_check(outputs, torch.is_grad_enabled, problem)
        return outputs, run

    def _select_steps(
        self, equation: Equation, dependencies: _Dependencies, times: Vector, engine: str
    ) -> Vector:
        """Return the end times of steps that resolve the solution and its sensitivities."""
        # A lag's tangent is omitted, so a perturbed history excites the dynamics instead.
        parameters, perturb_history, *_ = dependencies
        tangent = make_tangent_equation(equation, parameters, perturb_history, engine)
        with torch.no_grad():
            return self._tangent.create_integration(tangent).record_steps(times)

    def _add_saltation_terms(
        self, run: Integration, survey: SwitchSurvey, mesh: Vector, engine: str
    ) -> Integration:
        """Return `run`, or its replacement if a switch moves with a differentiable tensor."""
        equation = run.equation
        _check_history_switches(equation)
        if run.engine != "native":
            _check_branches(equation, survey)
        if survey.unsupported_name:
            raise UnsupportedError(f"func uses the indices of {survey.unsupported_name}")
        if not survey.sizes:
            return run
        finder = CrossingFinder(equation, survey, self._search, engine, mesh)
        crossings = finder.find_crossings()
        if not crossings:
            return run

        def create_run(engine: str) -> Integration:
            replacement, steps = make_saltation_equation(equation, survey, crossings, engine)
            run = self._saltation.create_integration(replacement)
            run.breakpoints.add_stops(finder.mesh)
            run.breakpoints.remove_stops(steps)  # each must be a single step
            run.add_stops(steps.ravel())
            return run

        if equation.settings.engine == "auto" and run.engine == "native":
            with suppress(UnsupportedError):
                return create_run("native")
            return create_run("torchdiffeq")
        return create_run(run.engine)


def _find_dependencies(equation: Equation, time: float, x: list[Tensor]) -> _Dependencies:
    """Evaluate the field once, with a state and a past that require a gradient."""
    layout = equation.layout
    recorder = SwitchTracer()
    collector = ParameterCollector()
    zero = x[0].new_zeros((), requires_grad=True)
    moving_parts: set[int] = set()  # those that a lag which requires a gradient reads

    def read_constant_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
        moving_parts.update([part] * lag.requires_grad)
        recorder.mark_used([lag, index])
        value = solution.read_past(t, state, part, lag.detach(), index)
        collector.exclude_tensors([value])
        return value + zero

    def read_event_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
        value = solution.read_past(t, state, part, lag, index).detach()
        collector.exclude_tensors([value])
        return value

    solution = DenseSolution(equation)
    t = equation.make_time_tensor(time + equation.resolution)
    state = [part.detach() for part in x]
    collector.exclude_tensors([zero, *equation.history_end_state])
    with Float64Promotion(), collector:
        equation.evaluate_history(equation.make_time_tensor(equation.start))
        arguments = t.clone(), layout.join_parts([part + zero for part in state])
        with recorder:
            rates = equation.func(*arguments, recorder.make_past(layout, read_constant_past))
            # A rate may be a parameter itself, which this call shows to the collector.
            recorder.mark_used(layout.split_state(rates, "the result of func"))
        for index in range(len(equation.settings.events)):
            for part in equation.evaluate_reset(index, t, state, read_event_past):
                part.clone()  # shows a part that is a parameter itself to the collector
        equation.evaluate_conditions(t, state, read_event_past)
    is_neutral = max(moving_parts, default=0) >= len(layout.names)
    return _Dependencies(
        collector.parameters, bool(moving_parts), is_neutral, recorder.make_survey()
    )


def _check_neutral_lags(equation: Equation, dependencies: _Dependencies) -> None:
    """Raise `UnsupportedError` if a jump of the derivative moves with a differentiable tensor."""
    if dependencies.neutral_lags_require_grad:
        raise UnsupportedError("the lag of past.derivative depends on a tensor that requires one")
    if equation.is_neutral and dependencies.lags_require_grad and find_state_jumps(equation):
        raise UnsupportedError("past.derivative repeats a jump whose lag requires one")


def _check_branches(equation: Equation, survey: SwitchSurvey) -> None:
    """Raise `UnsupportedError` if a Python branch hides a switch at the start time."""
    for fraction in (0.37, 0.81):
        try:
            switches = _find_dependencies(equation, *make_probe_point(equation, fraction)).switches
        except Exception:  # the field may be undefined at the probe point
            continue
        if switches.sizes != survey.sizes:
            raise UnsupportedError("a Python branch changes the switches of func")


def _check_history_switches(equation: Equation) -> None:
    """Raise `UnsupportedError` if a switch of the history function moves with a parameter."""
    if equation.history_function is None:
        return
    with SwitchTracer() as tracer:
        tracer.mark_used(equation.evaluate_history(equation.make_time_tensor(equation.start)))
    if tracer.make_survey().sizes:
        raise UnsupportedError("a switch in the history depends on a tensor that requires one")


def _reject_backward(outputs: State, dependencies: _Dependencies, problem: str) -> State:
    """Return `outputs` with a failing backward pass, also for parameters that only move a time."""
    zero = sum(parameter.flatten()[:0].sum().cpu() for parameter in dependencies.parameters)
    outputs = map_leaves(lambda output: (output + zero).to(output.dtype), outputs)
    _add_backward_check(outputs, lambda: True, problem)
    return outputs


def _add_backward_check(outputs: State, is_rejected: Callable[[], bool], problem: str) -> None:
    def check_backward(cotangent: Tensor) -> None:
        if is_rejected():
            raise InputError(f"The solution has no reliable gradient: {problem}")

    for output in outputs.values() if isinstance(outputs, Mapping) else [outputs]:
        if output.requires_grad:
            output.register_hook(check_backward)

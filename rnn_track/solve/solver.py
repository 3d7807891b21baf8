"""The public entry points: `ddeint`, and `Solver`, which reuses its compiled code."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rnn_track.errors import ArgumentError, UnsupportedError
from rnn_track.solve.arguments import check_callable, is_float32
from rnn_track.solve.engines import EngineSelector
from rnn_track.solve.ensemble import (
    Ensemble,
    EnsembleInputs,
    Member,
    MemberResults,
    run_member,
    stack_outputs,
)
from rnn_track.solve.equation import Equation, VectorField
from rnn_track.solve.event_schedule import snap_output_times
from rnn_track.solve.events import Event, select_events
from rnn_track.solve.fractional.support import check_output_times
from rnn_track.solve.gradients.planner import GradientPlanner
from rnn_track.solve.integration import Integration
from rnn_track.solve.native import ensemble_cpu, ensemble_gpu
from rnn_track.solve.native.batches import BatchLoader, MemberBatch
from rnn_track.solve.native.engine import NativeIntegration
from rnn_track.solve.settings import SolverSettings, check_time_span
from rnn_track.solve.state import State, Vector, convert_to_tensor


class Solver:
    """A reusable solver for ẋ = func(t, x, past), where past(τ) = x(t − τ).

    The function is traced and compiled at the first call. Its tensors are read again at every
    call, and it is traced again if anything else about it has changed.

    Args:
        func: The vector field, a module or function of (t, x, past).
        method: "dopri5" or "radau" (adaptive), or "rk4" or "euler" with a `step_size`.
        rtol: The relative tolerance of an adaptive method.
        atol: The absolute tolerance of an adaptive method, or None to follow each component.
        max_step: The largest adaptive step, or None to follow the output times.
        step_size: The step size of a fixed-step method.
        jumps: The times of discontinuities in the field or the history, or "steps".
        max_delay: An upper bound on variable lags.
        engine: "native", "torchdiffeq" or "auto".
        observe: A function of (t, x, past) to return instead of the state.
        seed: The seed of an Itô equation's noise.
        max_steps: The step limit.
        events: Resets of the state, each an `Event`.
        fractional_order: The order of a Caputo derivative. `ddeint` describes all options in full.

    Attributes:
        engine: The engine that the last call used, or None before the first call.
        event_times: For each event with a condition, by index, its times in the last call.
        termination_time: The time at which a terminal event ended the last call, or None.
    """

    def __init__(
        self,
        func: VectorField,
        *,
        method: str = "dopri5",
        rtol: float = 1e-7,
        atol: Any = None,
        max_step: float | None = None,
        step_size: float | None = None,
        jumps: Any = (),
        max_delay: float | None = None,
        engine: str = "auto",
        observe: VectorField | None = None,
        seed: int = 0,
        max_steps: float | None = None,
        events: Sequence[Event] = (),
        fractional_order: Any = None,
    ) -> None:
        check_callable("func", func, "t", "x", "past")
        self.func = func
        self.observe = observe
        self.settings = _make_settings(
            method=method,
            rtol=rtol,
            atol=atol,
            max_step=max_step,
            step_size=step_size,
            jumps=jumps,
            max_delay=max_delay,
            engine=engine,
            observe=observe,
            seed=seed,
            max_steps=max_steps,
            events=select_events(func, events),
            fractional_order=(
                getattr(func, "fractional_order", None)
                if fractional_order is None
                else fractional_order
            ),
        )
        self.engine: str | None = None
        self.event_times: dict[int, torch.Tensor] = {}
        self.termination_time: float | None = None
        self._selector = EngineSelector()
        self._gradient_planner = GradientPlanner()

    def __call__(
        self, history: Any, t: Any, x0: State | None = None, ensemble: Ensemble | None = None
    ) -> State:
        """Solve the equation from t[0].

        Args:
            history: The state up to t[0]: a tensor, a dict of tensors, or a torch function of time.
            t: Strictly increasing output times.
            x0: The state at t[0], if it differs from the history's final value.
            ensemble: The values that differ between the members of an ensemble.

        Returns:
            A tensor of shape (len(t), *x.shape), or a dict of such tensors. An ensemble adds a
            leading member axis, and a member's outputs are NaN after it diverges.
        """
        times = self._check_output_times(t)
        if ensemble is None:
            outputs, run = self._solve_equation(history, times, x0, self.settings)
            self.event_times = run.event_times
            self.termination_time = run.termination_time
            return outputs
        inputs = EnsembleInputs(ensemble, self.func, history, x0)
        results = self._solve_ensemble(inputs, times, stored_count=inputs.member_count)
        return stack_outputs(results, inputs.member_count)

    def members(
        self, history: Any, t: Any, ensemble: Ensemble, x0: State | None = None
    ) -> Iterator[Member]:
        """Solve an ensemble without storing the outputs of all members.

        Args:
            history: The state up to t[0], with a member axis if `ensemble.histories` is True.
            t: Strictly increasing output times.
            ensemble: The values that differ between the members.
            x0: The state at t[0], if it differs from the history's final value.

        Returns:
            An iterator over the members, in the order in which they finish.
        """
        inputs = EnsembleInputs(ensemble, self.func, history, x0)
        results = self._solve_ensemble(inputs, self._check_output_times(t))
        return (member for result in results for member in result.iterate_members())

    def start(self, history: Any, start: float, end: float, x0: State | None = None) -> Integration:
        """Start an integration whose outputs are computed in chunks, without gradients.

        Args:
            history: The state up to `start`: a tensor, a dict of tensors, or a function of time.
            start: The start time.
            end: The end time.
            x0: The state at `start`, if it differs from the history's final value.

        Returns:
            The integration at `start`. Its method `advance` returns the outputs.
        """
        span = convert_to_tensor(start, "start"), convert_to_tensor(end, "end")
        start, end = check_time_span("(start, end)", span).tolist()
        with torch.no_grad():
            return self._create_integration(history, start, end, x0, self.settings)

    def _check_output_times(self, t: Any) -> Vector:
        """Validate `t`, and clear the previous call's events."""
        self.event_times = {}
        self.termination_time = None
        times = check_time_span("t", t)
        if events := self.settings.events:
            return snap_output_times(times, times[0], events, is_float32(t))
        return times

    @torch.no_grad()
    def _solve_ensemble(
        self, inputs: EnsembleInputs, times: Vector, stored_count: int = 1
    ) -> Iterator[MemberResults]:
        """Yield the members' results. The caller stores the outputs of `stored_count` members."""
        run = self._create_integration(
            inputs.get_history(0),
            float(times[0]),
            float(times[-1]),
            inputs.get_x0(0),
            self.settings,
        )
        run.equation.check_output_size(stored_count * len(times))
        if self.settings.is_fractional:
            check_output_times(run.equation, times)
        is_cuda = inputs.device == "cuda"
        batches: Iterable[MemberBatch | range] = [range(inputs.member_count)]
        can_substitute = self._selector.kernel_cache.can_substitute_tensors(
            inputs.original_tensors.values()
        )
        if isinstance(run, NativeIntegration) and can_substitute:
            if is_cuda:
                batch_size = ensemble_gpu.compute_batch_size(run, times)
            else:
                batch_size = ensemble_cpu.compute_batch_size(run, inputs.thread_count)
            batches = BatchLoader(run, inputs).iterate_batches(batch_size)
        for batch in batches:
            if isinstance(batch, range):
                if is_cuda:
                    raise UnsupportedError(
                        "device=cuda needs members that one native kernel can run"
                    )
                yield from (self._solve_member(inputs, index, times) for index in batch)
            elif is_cuda:
                yield from ensemble_gpu.solve_batch(batch, times)
            else:
                yield from ensemble_cpu.solve_batch(batch, times, inputs.thread_count)

    def _solve_member(self, inputs: EnsembleInputs, index: int, times: Vector) -> MemberResults:
        """Solve one member by an ordinary call, which supports any function and both engines."""
        settings = self.settings
        if inputs.seeds is not None:
            settings = replace(settings, seed=int(inputs.seeds[index]))
        history = inputs.get_history(index)

        def solve_member() -> State:
            return self._solve_equation(history, times, inputs.get_x0(index), settings)[0]

        return run_member(
            index, partial(inputs.call_with_parameters, index, solve_member), len(times)
        )

    def _solve_equation(
        self, history: Any, times: Vector, x0: State | None, settings: SolverSettings
    ) -> tuple[State, Integration]:
        run = self._create_integration(history, float(times[0]), float(times[-1]), x0, settings)
        run.equation.check_output_size(len(times))
        outputs, run = self._gradient_planner.solve_run(run, times)
        self.engine = run.engine
        return outputs, run

    def _create_integration(
        self, history: Any, start: float, end: float, x0: State | None, settings: SolverSettings
    ) -> Integration:
        equation = Equation(self.func, self.observe, history, x0, start, end, settings)
        integration = self._selector.create_integration(equation)
        self.engine = integration.engine
        return integration


def check_solver_options(**options: Any) -> None:
    """Validate solver options without a function to solve.

    Args:
        **options: Any keyword options of `Solver`. Omitted ones take their defaults.

    Raises:
        ArgumentError: If an option is unknown or invalid, or `step_size` does not suit `method`.
            Its `argument` is the option's name.
    """
    defaults = Solver.__init__.__kwdefaults__ or {}
    for name in options:
        if name not in defaults:
            raise ArgumentError(name, f"is not one of the solver options {', '.join(defaults)}")
    _make_settings(**defaults | options)


def _make_settings(observe: VectorField | None, **options: Any) -> SolverSettings:
    """Validate all keyword options of `Solver`, and return those other than `observe`."""
    if observe is not None:
        check_callable("observe", observe, "t", "x", "past")
    return SolverSettings.from_options(**options)


def ddeint(
    func: VectorField,
    history: Any,
    t: Any,
    *,
    method: str = "dopri5",
    rtol: float = 1e-7,
    atol: Any = None,
    max_step: float | None = None,
    step_size: float | None = None,
    x0: State | None = None,
    jumps: Any = (),
    max_delay: float | None = None,
    engine: str = "auto",
    observe: VectorField | None = None,
    seed: int = 0,
    max_steps: float | None = None,
    events: Sequence[Event] = (),
    fractional_order: Any = None,
    ensemble: Ensemble | None = None,
) -> State:
    """Solve the delay differential equation ẋ = func(t, x, past), where past(τ) = x(t − τ).

    >>> xs = ddeint(lambda t, x, past: -past(1.0), torch.tensor(1.0), [0.0, 2.0])  # 1, -0.5

    Args:
        func: The vector field, a module or function. If it has a method `diffusion(t, x, past)`,
            it is the drift of the Itô equation dx = func dt + diffusion ⊙ dW. Its attributes
            `events` and `fractional_order`, if any, are the defaults of those options.
        history: The state up to t[0]: a tensor, a dict of tensors, or a torch function of time.
        t: Strictly increasing output times, shape (times,). The integration starts at t[0].
        method: "dopri5" (adaptive), "radau" (adaptive and implicit, for stiff equations), or
            "rk4" or "euler" with a `step_size`.
        rtol: The relative tolerance. The root mean square of a step's local error, divided by
            atol + rtol·|x|, is at most 1.
        atol: The absolute tolerance: a number, values that broadcast to the state, or a dict of
            them by part. By default, it is rtol/100 of each component's largest magnitude so far.
        max_step: The largest adaptive step. By default, a step spans less than two intervals
            between output times, and at most 1/50 of the duration.
        step_size: The step size of a fixed-step method.
        x0: The state at t[0], if it differs from the history's final value.
        jumps: The times of discontinuities in the field or the history, or "steps" for every
            multiple of `step_size`, as with a zero-order hold input.
        max_delay: An upper bound on variable lags, so that older history can be discarded.
        engine: "native" compiles `func`, "torchdiffeq" calls it from Python, and "auto" uses the
            native engine if it supports `func`.
        observe: A function of (t, x, past) to return at the output times instead of the state.
        seed: The seed of an Itô equation's noise.
        max_steps: A run whose projected step count exceeds this stops early. The default depends
            on the cost of `func`.
        events: Resets of the state, each an `Event`. Simultaneous ones fire in this order.
        fractional_order: An order α in (0, 1], which makes the left side the Caputo derivative
            Dᵅx from t[0]: a number, values that broadcast to the state, or a dict of them by part.
        ensemble: The values that differ between the members of an ensemble. The result gains a
            leading member axis.

    Returns:
        A tensor of shape (len(t), *x.shape) in the history's dtype, or a dict of such tensors.

    Raises:
        InputError: If an argument or a lag is invalid.
        DivergenceError: If the solution is unbounded or the equation is too stiff.
        UnsupportedError: If `engine` is "native" and `func` cannot be compiled.
    """
    solver = Solver(
        func,
        method=method,
        rtol=rtol,
        atol=atol,
        max_step=max_step,
        step_size=step_size,
        jumps=jumps,
        max_delay=max_delay,
        engine=engine,
        observe=observe,
        seed=seed,
        max_steps=max_steps,
        events=events,
        fractional_order=fractional_order,
    )
    return solver(history, t, x0, ensemble)

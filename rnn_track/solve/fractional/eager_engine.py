"""The step of `fractional.collocation` in torch, for any function and with gradients."""

import math
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rnn_track.solve.dense import DenseSegment
from rnn_track.solve.eager import EagerIntegration
from rnn_track.solve.fractional import collocation, exponentials
from rnn_track.solve.fractional.collocation import NODES, POINTS, STAGE_COUNT, StepWeights
from rnn_track.solve.fractional.eager_anderson import ImplicitGradient, find_fixed_point
from rnn_track.solve.fractional.snapshot import StoredMemory, extend_horizon
from rnn_track.solve.fractional.support import check_equation
from rnn_track.solve.snapshot import Snapshot
from rnn_track.solve.state import flatten_parts


class EagerFractionalIntegration(EagerIntegration):
    """An integration of Dᵅx = f that calls the user's function from Python."""

    def _reset_solution(self) -> None:
        super()._reset_solution()
        equation = self.equation
        check_equation(equation)
        make_tensor = self._state.new_tensor
        orders, indices = np.unique(equation.orders, return_inverse=True)
        weights = [*map(StepWeights.from_order, orders)]
        mode_weights = np.stack([*map(exponentials.compute_mode_weights, orders)])
        self._orders = make_tensor(equation.orders)
        self._is_fractional = self._orders < 1
        self._integrals = make_tensor(np.stack([entry.integral for entry in weights])[indices])
        self._defects = make_tensor([entry.defect for entry in weights])[indices]
        self._mode_weights = make_tensor(mode_weights[indices[equation.orders < 1]])
        self._rates = make_tensor(exponentials.RATES)

        self._memory_time = equation.start
        self._horizon = exponentials.compute_horizon(equation.resolution)
        self._modes = torch.zeros_like(self._mode_weights)
        self._origin = self._state
        self._slopes = self._state.new_zeros(STAGE_COUNT, len(self._state))
        self._is_resolved = False
        self._error_ratio = make_tensor(0.0)  # which disables the Runge–Kutta methods' probe

    def _get_engine_snapshot(self) -> Snapshot:
        modes, origin, slopes = (
            tensor.detach().cpu().numpy().copy()
            for tensor in (self._modes, self._origin, self._slopes)
        )
        stored = StoredMemory(
            time=float(self._memory_time),
            horizon=self._horizon,
            modes=modes,
            origin=origin,
            slopes=slopes,
            is_resolved=self._is_resolved,
        )
        return {**super()._get_engine_snapshot(), "memory": stored}

    def _restore_engine_snapshot(self, snapshot: Snapshot) -> None:
        super()._restore_engine_snapshot(snapshot)
        stored = extend_horizon(snapshot["memory"], self.equation.resolution)
        self._memory_time = stored["time"]
        self._horizon = stored["horizon"]
        self._modes = self._state.new_tensor(stored["modes"])
        self._origin = self._state.new_tensor(stored["origin"])
        self._slopes = self._state.new_tensor(stored["slopes"])
        self._is_resolved = stored["is_resolved"]

    def _run_odeint(self) -> None:
        """Try one step."""
        if len(self._outputs) == len(self._output_times):
            return
        equation = self.equation
        is_adaptive = equation.settings.tableau.is_adaptive
        self._stop = self.breakpoints.get_next_stop(self._time)
        if self._first_stage is None:
            self._evaluate_first_stage()
        if is_adaptive:
            end = min(self._time + self._get_step_length(), self._stop)
        else:
            end = self._select_fixed_step_end()
        length = end - self._time
        is_final = not is_adaptive or collocation.is_minimal_step(length, equation.resolution)
        self._update_modes()
        error_ratio, iteration_count = self._solve_stages(end, is_final)
        check_equation(equation)
        if is_final and error_ratio == math.inf:
            raise self._make_step_failure_error(length)
        proposal = 0.0
        if is_adaptive:
            values = self._state.new_tensor([length, error_ratio, iteration_count])
            proposal = float(
                collocation.propose_step_size(
                    torch.where, torch.pow, *values, resolution=equation.resolution
                )
            )
        if not is_final and error_ratio > 1:
            self._retry_step(proposal)
        self._is_resolved = error_ratio <= 1
        previous_state = self._state
        self._finish_step(end, proposal)
        if not is_adaptive:
            self._update_tolerance(previous_state, length)

    def _solve_stages(self, end: float, is_final: bool) -> tuple[float, int]:
        """Solve for the step. Return its error ratio, infinite on failure, and its iterations."""
        length = end - self._time
        is_minimal = collocation.is_minimal_step(length, self.equation.resolution)
        self._step_powers = length**self._orders
        self._baseline = self._compute_baseline(length)
        guess = self._predict_stages(length, is_minimal)
        result = find_fixed_point(partial(self._compute_image, end), guess)
        states = result.solution
        self._trial_state = states[-1]
        error_ratio = self._estimate_error_ratio(states)
        is_valid = result.has_converged and error_ratio < math.inf
        if is_minimal and error_ratio > 1:
            moves = (torch.stack([result.first_image[-1], states[-1]]) - self._state) / self._scale
            is_valid &= bool(moves[0] @ moves[1] >= 0)
        if not is_valid:
            return math.inf, result.iteration_count
        needs_gradient = self._slopes.requires_grad or self._baseline.requires_grad
        if needs_gradient and (is_final or error_ratio <= 1):
            states = self._attach_gradient(end, states)
        self._stage_states = states
        self._stages[-1] = self._stages[-1]._replace(state=states[-1], slope=self._slopes[-1])
        return error_ratio, result.iteration_count

    def _update_modes(self) -> None:
        """Integrate the modes exactly over the last accepted step."""
        if self._memory_time == self._time:
            return
        length = (self._time - self._memory_time) / self._horizon
        exponent = length * self._rates
        decay = _compute_decay(exponent)
        moments = exponentials.compute_moments(torch.where, exponent, decay, STAGE_COUNT)
        matrix = self._state.new_tensor(collocation.SLOPE_COEFFICIENTS)
        coefficients = matrix @ self._slopes[:, self._is_fractional]
        self._modes = decay * self._modes + length * coefficients.T @ torch.stack(moments)
        self._memory_time = self._time

    def _compute_baseline(self, length: float) -> Tensor:
        """Return b at each of `POINTS`, shape (points, size)."""
        is_fractional = self._is_fractional
        decay = _compute_decay(
            self._rates.new_tensor(POINTS * length / self._horizon).outer(self._rates)
        )
        memory = decay @ (self._mode_weights * self._modes).T
        baseline = self._state.repeat(len(POINTS), 1)
        scale = self._horizon ** self._orders[is_fractional]
        baseline[:, is_fractional] = self._origin[is_fractional] + scale * memory
        return baseline

    def _compute_collocation_states(self, slopes: Tensor) -> Tensor:
        """Return b + hᵅ Σ A F at each of `POINTS`, shape (points, size)."""
        integral = (self._integrals * slopes.T[:, :, None]).sum(1).T
        return self._baseline + self._step_powers * integral

    @torch.no_grad()
    def _predict_stages(self, length: float, is_minimal: bool) -> Tensor:
        """Start from the last step's interpolant if that is reliable, or else from the state."""
        segments = self._solution.segments
        if segments and self._is_resolved and not is_minimal:
            last = segments[-1]
            if self._time + length - last.start <= collocation.MAX_PREDICTION_THETA * last.length:
                times = self._state.new_tensor(self._time + NODES * length)
                return last.interpolate_state(times[:, None])
        return self._state.repeat(STAGE_COUNT, 1).detach()

    def _evaluate_stages(self, end: float, states: Tensor) -> Tensor:
        """Return F, with `states` as the current step's interpolant, which a short lag reads."""
        assert self._first_stage is not None
        length = end - self._time
        self._discard_iterate()
        self._stage_states = states
        self._solution.append_segment(self._make_segment(length))
        self._iteration_count = 1
        times = [*(self._time + NODES[:-1] * length).tolist(), end]
        stages = [*map(self._evaluate_stage, times, states, strict=True)]
        self._stages = [self._first_stage, *stages]
        return torch.stack([stage.slope for stage in stages])

    def _compute_image(self, end: float, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the right side of the collocation equation, and each component's tolerance."""
        self._slopes = self._evaluate_stages(end, states)
        with torch.no_grad():
            image = self._compute_collocation_states(self._slopes)[:STAGE_COUNT]
            increment = (end - self._time) * self._stages[0].slope
            self._scale = collocation.compute_error_scale(
                torch.where,
                self._tolerance,
                self.equation.settings.rtol,
                self._state,
                torch.cat([image, states]).abs().amax(0),
                torch.where(self._is_fractional, 0.0, increment),
                [self._step_powers * slope for slope in self._evaluate_probe()],
            )
        return image, self._scale

    def _evaluate_probe(self) -> list[Tensor]:
        """Return the field at `PROBE_STAGE`, and at two perturbed points."""
        equation = self.equation
        stage = self._stages[1 + collocation.PROBE_STAGE]
        index = torch.arange(len(stage.state)).to(stage.state)
        slopes = [stage.slope] * 3
        with suppress(Exception):  # the field may be undefined at a perturbed point
            for row, point in enumerate(collocation.PROBE_POINTS, 1):
                time = collocation.perturb_time(stage.time, point, equation.resolution)
                state = collocation.perturb_state(stage.state, index, point, torch.floor)
                t = equation.make_time_tensor(time)
                x = equation.layout.unflatten_parts(state)
                reader = partial(self._solution.read_past, t, x)
                slopes[row] = flatten_parts(equation.evaluate_field(t, x, reader))
        return slopes

    @torch.no_grad()
    def _estimate_error_ratio(self, states: Tensor) -> float:
        """Return the root mean square of the local error, divided by the tolerance."""
        checks = self._compute_collocation_states(self._slopes)[STAGE_COUNT:]
        error = collocation.estimate_error(
            (states - self._state).unbind(),
            (checks - self._state).unbind(),
            self._stages[0].slope,
            self._slopes.unbind(),
            self._step_powers * self._defects,
        )
        return (error / self._scale).square().mean().sqrt().item()

    def _attach_gradient(self, end: float, states: Tensor) -> Tensor:
        """Return the solved `states` with their derivative, and give `_slopes` its derivative."""
        # With F held constant, X depends on the baseline alone.
        baseline = self._baseline[:STAGE_COUNT]
        inputs = states.detach().requires_grad_() + (baseline - baseline.detach())
        slopes = self._evaluate_stages(end, inputs)
        if slopes.requires_grad:
            weights = self._step_powers[:, None, None] * self._integrals[..., :STAGE_COUNT]

            def compute_vjp(cotangent: Tensor) -> Tensor:
                (state_bar,) = torch.autograd.grad(
                    slopes, inputs, cotangent, retain_graph=True, materialize_grads=True
                )
                return torch.einsum("njp,pn->jn", weights, state_bar)

            self._slopes = ImplicitGradient.apply(slopes, compute_vjp)
        image = self._compute_collocation_states(self._slopes)[:STAGE_COUNT]
        return states + (image - image.detach())

    def _make_segment(self, length: float) -> DenseSegment:
        matrix = self._state.new_tensor(collocation.STATE_COEFFICIENTS)
        increments = matrix @ (self._stage_states - self._state)
        return DenseSegment(self._time, length, torch.cat([self._state[None], increments]))

    def _has_overlap(self) -> bool:
        return False  # the iteration of the stages includes the lookups


def _compute_decay(exponent: Tensor) -> Tensor:
    return torch.exp(-exponent.clamp_max(exponentials.MAX_EXPONENT))

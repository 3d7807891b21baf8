"""Compute the kernel inputs of an ensemble's members, in batches."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from threading import Event

import numpy as np
import torch
from torch import Tensor

from rnn_track.errors import InputError
from rnn_track.solve.ensemble import EnsembleInputs
from rnn_track.solve.equation import Equation
from rnn_track.solve.native.engine import NativeIntegration
from rnn_track.solve.native.kernel import KernelInputs, SolverKernel
from rnn_track.solve.native.programs import ProgramIndex
from rnn_track.solve.state import State, flatten_parts


@dataclass(frozen=True)
class MemberBatch:
    """Consecutive members from `first_index`. Every tensor has a leading member axis.

    The methods take indices within the batch.
    """

    first_index: int
    equation: Equation
    kernel: SolverKernel
    kernel_inputs: KernelInputs
    initial_states: Tensor
    cancel_event: Event = field(default_factory=Event)

    def create_integration(self, index: int) -> NativeIntegration:
        """Return the integration of one member."""
        equation = copy.copy(self.equation)
        layout = equation.layout
        x0 = layout.join_parts(layout.unflatten_parts(self.initial_states[index]))
        equation.set_initial_state(x0, "x0")
        return _CancellableIntegration(self, equation, self._get_member_inputs(index))

    def create_lockstep_integration(self, indices: Sequence[int]) -> NativeIntegration:
        """Return the integration of members with equal lags, one per SIMD lane."""
        kernel_inputs = self._get_member_inputs(indices[0])._replace(
            floats=self.kernel_inputs.floats[indices].T, ints=self.kernel_inputs.ints[indices].T
        )
        run = _CancellableIntegration(self, self.equation, kernel_inputs, len(indices))
        run.set_state(self.equation.start, self.initial_states[indices].T)
        return run

    def raise_if_cancelled(self) -> None:
        """Stop a worker thread between time slices, since only the main thread gets Ctrl-C."""
        if self.cancel_event.is_set():
            raise CancelledError

    def group_by_lags(self, indices: Sequence[int]) -> list[list[int]]:
        """Return groups of indices into `indices`, with equal constant lags and so breakpoints."""
        groups = defaultdict(list)
        field_lags = self.kernel_inputs.field_lags.numpy()[indices]
        output_lags = self.kernel_inputs.output_lags.numpy()[indices]
        for list_index, lags in enumerate(np.hstack([field_lags, output_lags])):
            groups[lags.tobytes()].append(list_index)
        return list(groups.values())

    def _get_member_inputs(self, index: int) -> KernelInputs:
        return KernelInputs(*(values[index] for values in self.kernel_inputs))


class _CancellableIntegration(NativeIntegration):
    def __init__(
        self,
        batch: MemberBatch,
        equation: Equation,
        kernel_inputs: KernelInputs,
        lane_count: int = 1,
    ) -> None:
        super().__init__(equation, batch.kernel, kernel_inputs, lane_count=lane_count)
        self._batch = batch

    def _check_step_budget(self) -> None:
        self._batch.raise_if_cancelled()
        super()._check_step_budget()


class BatchLoader:
    """Substitutes each member's tensors for the constants of a traced function.

    Args:
        run: An integration from the first member's history, with the function's own tensors.
        ensemble: The values of all members.
    """

    def __init__(self, run: NativeIntegration, ensemble: EnsembleInputs) -> None:
        self._run = run
        self._ensemble = ensemble
        equation = run.equation
        self._substitutions = {  # the id of a tensor → its stacked values
            id(ensemble.original_tensors[name]): values
            for name, values in ensemble.parameters.items()
        }
        if ensemble.seeds is not None:
            self._substitutions[id(equation.seed)] = ensemble.seeds.long()
        if ensemble.histories is not None:
            parts = self._split_stacked_state(ensemble.histories)
            self._substitutions |= zip(map(id, equation.history_end_state), parts, strict=True)
        self._initial_states = self._stack_initial_states()
        for index in (~self._initial_states.isfinite()).any(1).nonzero()[:1]:
            raise InputError(f"Member {int(index)} of the ensemble has a non-finite initial state")

    def iterate_batches(self, batch_size: int) -> Iterator[MemberBatch | range]:
        """Yield batches, or a range for members that the kernel cannot run.

        That is the case if they differ in integers that are compiled into the code.
        """
        run = self._run
        for start in range(0, self._ensemble.member_count, batch_size):
            members = slice(start, start + batch_size)
            states = self._initial_states[members]
            values = [stacked[members] for stacked in self._substitutions.values()]
            try:
                kernel_inputs = KernelInputs(*torch.vmap(self._pack_member_inputs)(states, values))
            except RuntimeError:  # an operation on the parameters that vmap cannot batch
                kernel_inputs = None
            if kernel_inputs is not None and run.kernel.is_valid_for(kernel_inputs):
                yield MemberBatch(start, run.equation, run.kernel, kernel_inputs, states)
            else:
                yield range(start, start + len(states))

    def _stack_initial_states(self) -> Tensor:
        """Return the flattened initial states, shape (members, state size)."""
        ensemble = self._ensemble
        has_x0 = ensemble.get_x0(0) is not None
        stacked = ensemble.initial_states if has_x0 else ensemble.histories
        if stacked is not None:
            parts = self._split_stacked_state(stacked)
            return torch.cat([part.reshape(len(part), -1) for part in parts], 1)
        if not has_x0 and self._has_member_dependent_history():
            return torch.stack([*map(self._evaluate_history_end, range(ensemble.member_count))])
        return flatten_parts(self._run.equation.initial_state).expand(ensemble.member_count, -1)

    def _has_member_dependent_history(self) -> bool:
        """Return whether the history function reads a tensor that differs between members."""
        history_constants = self._run.constants[ProgramIndex.HISTORY]
        return any(id(tensor) in self._substitutions for tensor in history_constants)

    def _evaluate_history_end(self, index: int) -> Tensor:
        equation = self._run.equation
        evaluate = partial(equation.evaluate_history, equation.make_time_tensor(equation.start))
        return flatten_parts(self._ensemble.call_with_parameters(index, evaluate))

    def _pack_member_inputs(self, state: Tensor, values: list[Tensor]) -> tuple[Tensor, ...]:
        """Return one member's kernel inputs. `state` gives vmap an axis if `values` is empty."""
        replacements = dict(zip(self._substitutions, values, strict=True))
        kernel = self._run.kernel
        constants = [
            [replacements.get(id(tensor), tensor) for tensor in tensors]
            for tensors in self._run.constants
        ]
        return tuple(kernel.pack_inputs(kernel.programs.prepare_inputs(constants)))

    def _split_stacked_state(self, stacked: State) -> list[Tensor]:
        layout = self._run.equation.layout
        split = torch.vmap(lambda state: layout.split_state(state, "history", broadcast=True))
        return [part.contiguous() for part in split(stacked)]

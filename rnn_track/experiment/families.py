"""Families of closed loops that share one compiled solver.

Two loops belong to one family if the native engine runs the first, and an evaluation of each makes
the same torch calls with the same Python arguments. A `Solver` validates its trace by the same
test. The loops then differ only in parameters and buffers, which an `Ensemble` substitutes. A loop
that the native engine cannot run may use a value that no torch call shows, so it shares no solver.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from rnn_track.analysis.divergence import compute_projections
from rnn_track.compiler.call_recorder import CallRecorder
from rnn_track.control.inputs import StateDict
from rnn_track.experiment.kinds import LoopField
from rnn_track.solve import Past, Solver
from rnn_track.solve.equation import Equation
from rnn_track.solve.evaluation import evaluate_equation
from rnn_track.solve.settings import SolverSettings

OUTPUT_NAMES = (
    "error",
    "effort",
    "reference",
    "weight_norm",
    "error_projection",
    "reference_projection",
)


def compute_outputs(loop: LoopField, t: Tensor, state: StateDict, past: Past) -> Tensor:
    """Return `OUTPUT_NAMES`: |e|, |u|, |r|, ‖Ŵ‖ and two projections, for a loop of any size."""
    signals = loop.observe(t, state, past)
    error = signals["plant"] - signals["reference"]
    weights = signals.get("weights", t.new_zeros(()))  # a trial has none
    vectors = error, signals["control"], signals["reference"], weights
    norms = torch.stack([vector.square().sum() for vector in vectors]).sqrt()
    return torch.cat([norms, compute_projections(signals)])


class LoopTrace:
    """The torch calls of one evaluation of a loop.

    Attributes:
        tensors: The parameters and buffers that the calls read, by dotted name.
        calls: The recorded calls, which do not contain the values of `tensors`.
    """

    def __init__(
        self, loop: LoopField, history: StateDict, end_time: float, settings: SolverSettings
    ) -> None:
        observe = partial(compute_outputs, loop)
        equation = Equation(loop, observe, history, None, 0.0, end_time, settings)
        recording = CallRecorder()
        with equation.translate_shape_errors():
            evaluate_equation(equation, 0.0, equation.initial_state, recording)
        named_tensors = (*loop.named_parameters(), *loop.named_buffers())
        names = {id(tensor): name for name, tensor in named_tensors}
        solver_ids = {id(tensor) for tensor in (*equation.history_end_state, equation.seed)}
        inputs = [tensor for tensor in recording.external_tensors if id(tensor) not in solver_ids]
        self.tensors = {
            names[id(tensor)]: tensor.detach() for tensor in inputs if id(tensor) in names
        }
        self.calls = recording.calls
        self._triggers = [
            (event.times, event.period, event.direction, event.terminal)
            for event in settings.events
        ]
        self._fractional_order = settings.fractional_order
        self._input_names = [names.get(id(tensor)) for tensor in inputs]
        self._unnamed_inputs = [tensor for tensor in inputs if id(tensor) not in names]

    def is_compatible(self, other: LoopTrace) -> bool:
        """Return whether the two traces differ at most in the values of `tensors`."""
        return (
            self.calls == other.calls
            and self._triggers == other._triggers
            and self._fractional_order == other._fractional_order
            and self._input_names == other._input_names
            and all(map(torch.equal, self._unnamed_inputs, other._unnamed_inputs, strict=False))
        )


class LoopFamily:
    """The solver of a family, compiled for its first loop during construction."""

    def __init__(
        self,
        loop: LoopField,
        trace: LoopTrace,
        history: StateDict,
        end_time: float,
        settings: SolverSettings,
    ) -> None:
        self.loop = loop
        self.trace = trace
        self.solver = Solver(loop, observe=partial(compute_outputs, loop))
        self.solver.settings = settings
        self._kernel = getattr(self.solver.start(history, 0.0, end_time), "kernel", None)
        self.is_native = self._kernel is not None

    @property
    def is_stochastic(self) -> bool:
        """Whether the loop is an Itô equation, whose path depends on the solver's seed."""
        return hasattr(self.loop, "diffusion")

    @property
    def simd_compile_seconds(self) -> float:
        """The time spent so far on the SIMD kernels, which are compiled on first use."""
        return self._kernel.lane_compile_seconds if self._kernel else 0.0

    def find_changed_tensors(self, trace: LoopTrace) -> Mapping[str, Tensor]:
        """Return the tensors of a compatible `trace` that differ from the first loop's."""
        return {
            name: tensor
            for name, tensor in trace.tensors.items()
            if not torch.equal(tensor, self.trace.tensors[name])
        }

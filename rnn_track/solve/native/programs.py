"""Trace an equation's field, observer and history into graphs, with `past` as a custom operator."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from rnn_track.compiler.trace import TracedProgram, get_op_name
from rnn_track.compiler.trace_cache import trace_with_cache
from rnn_track.solve.equation import Equation
from rnn_track.solve.state import flatten_parts

type ProgramTensors = Sequence[Sequence[Tensor]]
"""A list of tensors for each of the `EquationPrograms`: its constants, or its prepared inputs."""

_COPY_OPS = ("clone", "alias")
_SCHEMA = (
    "Tensor t, Tensor x, Tensor lag, Tensor? index, int part, bool is_variable, bool needs_grad"
)
_library = torch.library.Library("rnn_track", "DEF")
_library.define(f"past({_SCHEMA}) -> Tensor")
_library.define(f"past_vjp(Tensor cotangent, {_SCHEMA}) -> (Tensor, Tensor)")
PAST = torch.ops.rnn_track.past.default
PAST_VJP = torch.ops.rnn_track.past_vjp.default


class LookupArguments(NamedTuple):
    """The arguments of a `PAST` node. `label_lookups` sets the last two, which describe the lag."""

    t: fx.Node
    x: fx.Node
    lag: fx.Node
    row_index: fx.Node | None
    part: int
    is_variable: bool
    needs_grad: bool


@torch.library.register_fake(PAST, lib=_library)
def _make_fake_result(t: Tensor, x: Tensor, lag: Tensor, index: Tensor | None, *_: Any) -> Tensor:
    return x.new_empty((*lag.shape, *x.shape[index is not None :]))


@torch.library.register_fake(PAST_VJP, lib=_library)
def _make_fake_gradients(cotangent: Tensor, t: Tensor, x: Tensor, lag: Tensor, *_: Any) -> Any:
    return x.new_empty(x.shape), lag.new_empty(lag.shape)


def _save_arguments(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.arguments = inputs


def _compute_past_gradients(ctx: Any, cotangent: Tensor) -> Any:
    """Call `PAST_VJP`, which also adds to the stored solution's cotangent as a side effect."""
    state_bar, lag_bar = PAST_VJP(cotangent, *ctx.arguments)
    return None, state_bar, lag_bar, None, None, None, None


torch.library.register_autograd(
    PAST, _compute_past_gradients, setup_context=_save_arguments, lib=_library
)


class ProgramIndex(IntEnum):
    """An index into `EquationPrograms` and `ProgramTensors`."""

    FIELD = 0
    OBSERVER = 1
    HISTORY = 2


@dataclass(frozen=True)
class EquationPrograms(Sequence[TracedProgram]):
    """The traces of field(t, *x), observer(t, *x) and history(t), followed by any others.

    Attributes:
        reset_indices: By event index, the index of reset(t, *x) for each event that has one.
        conditions_index: The index of conditions(t, *x), which returns all of them, or None.
        slope_index: The index of the history function's derivative, if a lookup reads it.
    """

    traces: list[TracedProgram]
    event_count: int
    reset_indices: dict[int, int]
    conditions_index: int | None
    slope_index: int | None

    def __getitem__(self, index: Any) -> Any:
        return self.traces[index]

    def __len__(self) -> int:
        return len(self.traces)

    @property
    def field(self) -> TracedProgram:
        return self.traces[ProgramIndex.FIELD]

    @property
    def observer(self) -> TracedProgram:
        return self.traces[ProgramIndex.OBSERVER]

    @property
    def history(self) -> TracedProgram:
        return self.traces[ProgramIndex.HISTORY]

    @staticmethod
    def from_equation(equation: Equation) -> EquationPrograms:
        t = equation.make_time_tensor(equation.start)
        x = [torch.empty(shape, dtype=torch.float64) for shape in equation.layout.shapes]
        traces = list[TracedProgram]()

        def add_trace(function: Callable[..., list[Tensor]], *arguments: Tensor) -> int:
            traces.append(trace_with_past(function, list(arguments)))
            return len(traces) - 1

        def add_state_trace(function: Callable[..., list[Tensor]]) -> int:
            def call_function(t: Tensor, *x: Tensor) -> list[Tensor]:
                def read_past(part: int, lag: Tensor, index: Tensor | None) -> Tensor:
                    return PAST(t, x[part % len(x)], lag, index, part, True, False)

                return function(t, x, read_past)

            return add_trace(call_function, t, *x)

        add_state_trace(equation.evaluate_field)
        add_state_trace(equation.evaluate_observer)
        add_trace(equation.evaluate_history, t)
        events = equation.settings.events
        reset_indices = {
            index: add_state_trace(partial(equation.evaluate_reset, index))
            for index, event in enumerate(events)
            if event.reset is not None
        }
        has_conditions = any(event.condition is not None for event in events)
        needs_slope = equation.is_neutral and equation.history_function is not None
        return EquationPrograms(
            traces,
            len(events),
            reset_indices,
            add_state_trace(equation.evaluate_conditions) if has_conditions else None,
            add_trace(equation.evaluate_history_slope, t) if needs_slope else None,
        )

    def find_changed_parts(self) -> list[list[int]]:
        """Return for each event the parts that its reset does not merely copy."""
        changed_parts: list[list[int]] = [[] for _ in range(self.event_count)]
        for event_index, index in self.reset_indices.items():
            pairs = enumerate(zip(self[index].arguments[1:], self[index].outputs, strict=True))
            changed_parts[event_index] = [
                part for part, (old, new) in pairs if _skip_operations(new, _COPY_OPS) is not old
            ]
        return changed_parts

    def find_held_parts(self) -> list[int]:
        """Return the parts whose rate is zero by construction."""
        return [part for part, rate in enumerate(self.field.outputs) if _is_zero_tensor(rate)]

    def prepare_inputs(self, constants: ProgramTensors) -> ProgramTensors:
        """Compute each program's inputs from its constants."""
        return [
            program.compute_inputs(tensors)
            for program, tensors in zip(self, constants, strict=True)
        ]


def _skip_operations(node: fx.Node, names: Collection[str]) -> fx.Node:
    """Return the first operand of a chain of the operations `names` that ends in `node`."""
    while get_op_name(node) in names:
        node = node.all_input_nodes[0]
    return node


def _is_zero_tensor(node: fx.Node) -> bool:
    node = _skip_operations(node, (*_COPY_OPS, "expand", "view", "_to_copy"))
    name = get_op_name(node)
    if name in ("mul", "full", "full_like", "new_full"):
        return isinstance(node.args[-1], int | float) and node.args[-1] == 0
    return name in ("zeros", "zeros_like", "new_zeros")


def trace_with_past(
    function: Callable[..., Sequence[Tensor]], arguments: list[Tensor]
) -> TracedProgram:
    """Trace a function that may call `PAST`."""
    return trace_with_cache(function, arguments, {PAST: _make_fake_result})


def find_lookups(program: TracedProgram) -> list[fx.Node]:
    """Return the `PAST` nodes of `program`."""
    return program.graph.find_nodes(op="call_function", target=PAST)


def get_lookup_arguments(program: TracedProgram) -> list[LookupArguments]:
    """Return the arguments of each `PAST` node of `program`."""
    return [LookupArguments._make(node.args) for node in find_lookups(program)]


def list_lookup_parts(program: TracedProgram, is_variable: bool) -> NDArray[np.int64]:
    """Return the part that each entry of the variable lags reads, or each of the constant ones."""
    lookups = [item for item in get_lookup_arguments(program) if item.is_variable == is_variable]
    sizes = [lookup.lag.meta["val"].numel() for lookup in lookups]
    return np.repeat(np.array([lookup.part for lookup in lookups], np.int64), sizes)


def find_dependents(program: TracedProgram, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """Return `sources` and the nodes that depend on them. A lookup does not depend on x."""
    dependents = set(sources)
    for node in program.graph.nodes:
        operands: Sequence[fx.Node | None] = node.all_input_nodes
        if node.target is PAST:
            lookup = LookupArguments._make(node.args)
            operands = [lookup.t, lookup.lag, lookup.row_index]
        if not dependents.isdisjoint(operands):
            dependents.add(node)
    return dependents


def label_lookups(program: TracedProgram, gradient_inputs: Sequence[fx.Node] | None) -> None:
    """Set `is_variable` and `needs_grad` of each lookup.

    Args:
        program: The program, which is modified in place.
        gradient_inputs: The inputs that require a gradient, or None if no gradient is computed.
    """
    variable = find_dependents(program, program.arguments)
    differentiable: set[fx.Node] = set()
    if gradient_inputs is not None:
        sources = [*program.arguments[1:], *find_lookups(program), *gradient_inputs]
        differentiable = find_dependents(program, sources)
    for node in find_lookups(program):
        lookup = LookupArguments._make(node.args)
        lag = lookup.lag
        labeled = lookup._replace(is_variable=lag in variable, needs_grad=lag in differentiable)
        node.args = tuple(labeled)


def evaluate_constant_lags(program: TracedProgram, inputs: Sequence[Tensor]) -> Tensor:
    """Return the flattened lags that depend on neither time nor state, for these `inputs`."""
    input_values = dict(zip(program.inputs, inputs, strict=True))

    def evaluate_node(node: fx.Node) -> Tensor:
        if node in input_values:
            return input_values[node]
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), evaluate_node)
        return node.target(*arguments, **keywords)  # type: ignore[operator]

    lookups = get_lookup_arguments(program)
    lags = [evaluate_node(lookup.lag) for lookup in lookups if not lookup.is_variable]
    return flatten_parts([torch.empty(0, dtype=torch.float64), *lags])

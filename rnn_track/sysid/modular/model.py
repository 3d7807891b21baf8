"""The fitted model: one block diagram for each output."""

from typing import Any

import numpy as np

from rnn_track.errors import ArgumentError
from rnn_track.sysid.model import Model
from rnn_track.sysid.modular.blocks.base import MAX_DELAY_SAMPLES
from rnn_track.sysid.modular.diagram import (
    Chain,
    Node,
    count_parameters,
    deserialize_chain,
    iterate_nodes,
    make_gain,
    map_nodes,
    normalize_chain,
    rescale_time,
)
from rnn_track.sysid.modular.equations import format_equations
from rnn_track.sysid.modular.estimation import FitData
from rnn_track.sysid.modular.program import Diagram
from rnn_track.sysid.records import Record
from rnn_track.typing import Array
from rnn_track.validation import check_integer


class ModularModel(Model):
    """A block diagram for each output, as `fit_modular` returns it.

    Args:
        dt: The sample time.
        inputs: The names of the inputs.
        outputs: The names of the outputs.
        diagrams: One serialized chain for each output, for scaled signals and time in samples.
    """

    kind = "modular"

    def __init__(self, dt: float, inputs: list[str], outputs: list[str], diagrams: list[Any]):
        super().__init__(dt, inputs, outputs, diagrams=diagrams)
        try:
            self.chains = [deserialize_chain(entries) for entries in diagrams]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ArgumentError("diagrams", f"must be lists of serialized nodes: {error}") from None
        if len(self.chains) != len(outputs) or not all(self.chains):
            raise ArgumentError("diagrams", f"must contain one chain for each of {outputs}")
        for chain in self.chains:
            if any(not 0 <= node.channel < len(inputs) for node in iterate_nodes(chain)):
                raise ArgumentError("diagrams", f"must read only the inputs {inputs}")
            delays = _list_delays(chain)
            if len(delays) * max(delays, default=0) > MAX_DELAY_SAMPLES:
                raise ArgumentError(
                    "diagrams", f"must have at most {MAX_DELAY_SAMPLES:,} samples of delay lines"
                )

    def get_diagram(self, output: int = 0) -> Chain:
        """Return the chain of nodes for the output with index `output`, in the log's units."""
        check_integer("output", output, 0, len(self.outputs) - 1)
        u_scale = self.u_scale.tolist()
        y_scale = float(self.y_scale[output])

        def scale_input(node: Node) -> list[Node]:
            return [node, make_gain(1 / u_scale[node.channel])] if node.kind == "input" else [node]

        chain = rescale_time(map_nodes(self.chains[output], scale_input), self.dt)
        if chain[-1].kind != "offset":
            return normalize_chain((*chain, make_gain(y_scale)))
        offset = Node("offset", (chain[-1].parameters["offset"] * y_scale,))
        return normalize_chain((*chain[:-1], make_gain(y_scale), offset))

    def module(self, output: int = 0) -> Diagram:
        """Convert a diagram to torch blocks, for further training or reuse.

        Args:
            output: The index of the output.

        Returns:
            A module whose parameters are in the log's units.
        """
        return Diagram(self.get_diagram(output), self.dt)

    def equations(self) -> list[str]:
        """Return the equations of all outputs, one line for each block, in the log's units."""
        lines: list[str] = []
        for j, name in enumerate(self.outputs):
            signal_count = len(lines) - j
            lines += format_equations(self.get_diagram(j), self.inputs, name, signal_count + 1)
        return lines

    @property
    def parameter_count(self) -> int:
        return sum(map(count_parameters, self.chains))

    @property
    def dead_time(self) -> Array:
        """For each input, the minimum dead time over all paths to an output, or 0 if none."""
        delays = [
            min(_compute_min_delay(chain, channel, np.inf) for chain in self.chains)
            for channel in range(len(self.inputs))
        ]
        return self.dt * np.nan_to_num(delays, posinf=0.0)

    @property
    def memory(self) -> int:
        return int(np.ceil(max(sum(_list_delays(chain)) for chain in self.chains)))

    def free_run(self, u: Array, y_start: Array) -> Array:
        columns = []
        for j, chain in enumerate(self.chains):
            max_delay = max(_list_delays(chain), default=0.0)
            warmup_record = Record(u[: len(y_start)], y_start[:, j : j + 1])
            warmup_data = FitData([warmup_record], max_delay=max_delay)
            data = FitData([Record(u, np.zeros((len(u), 1)))], max_delay=max_delay)
            columns.append(data.simulate_chain(warmup_data.estimate_initial_states(chain)))
        y = np.column_stack(columns)
        return np.where(np.logical_and.accumulate(np.isfinite(y)), y, np.nan)


def _list_delays(chain: Chain) -> list[float]:
    return [node.parameters["delay"] for node in iterate_nodes(chain) if node.kind == "dead_time"]


def _compute_min_delay(chain: Chain, channel: int, delay: float) -> float:
    """Return the dead time from input `channel` to the end of `chain`, given that to its start."""
    for node in chain:
        if node.kind == "input":
            delay = 0.0 if node.channel == channel else np.inf
        elif node.kind == "dead_time":
            delay += node.parameters["delay"]
        elif node.kind == "parallel":
            delay = min(_compute_min_delay(branch, channel, delay) for branch in node.branches)
        elif node.kind == "feedback":
            forward_path, feedback_path = node.branches
            feedback_delay = _compute_min_delay(feedback_path, channel, np.inf)
            delay = _compute_min_delay(forward_path, channel, min(delay, feedback_delay))
    return delay

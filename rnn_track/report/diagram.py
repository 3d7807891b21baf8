"""Lay out and draw the block diagram of a modular model."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rnn_track.report.plots.annotations import shorten_name
from rnn_track.report.style import COLORS, open_figure
from rnn_track.sysid.modular import BLOCKS, ModularModel
from rnn_track.sysid.modular.diagram import Chain, Node
from rnn_track.sysid.modular.equations import format_number, format_transfer_function

# Lengths are in inches.
_GAP = 0.24
_BLOCK_HEIGHT = 0.74
_JUNCTION_RADIUS = 0.075
_CHARACTER_WIDTH = 0.062
_ARROWHEAD_LENGTH = 0.06
_WIRE_STYLE: dict[str, Any] = {"color": "0.15", "linewidth": 0.8}
_TEXT_STYLE: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": 7.5, "parse_math": False}


class _AxesCall(NamedTuple):
    """A call of an `Axes` method, deferred until the size of the figure is known."""

    method: str
    arguments: tuple[Any, ...]
    style: dict[str, Any]


def draw_diagram(path: Path, model: ModularModel) -> None:
    """Draw the block diagram of each output, one below the other."""
    layout = _DiagramLayout(model.inputs)
    y = 0.0
    width = 0.0
    for index, name in enumerate(model.outputs):
        x, bottom = layout.add_chain(model.get_diagram(index), 0.0, y)
        layout.add_wire([x, x + _GAP], [y, y])
        width = max(width, layout.add_label(name, x + _GAP, y))
        y = bottom - _GAP - _BLOCK_HEIGHT / 2
    top = _BLOCK_HEIGHT / 2 + 0.1
    bottom = y + _BLOCK_HEIGHT / 2
    with open_figure(path, height=top - bottom, width=width + 0.2) as figure:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.1, width + 0.1), ylim=(bottom, top))
        axes.set_axis_off()
        for call in layout.calls:
            getattr(axes, call.method)(*call.arguments, **call.style)


class _DiagramLayout:
    """Lays out a diagram from left to right, with each further branch below the previous one.

    An element starts at (x, y). `direction` is 1, or −1 on a feedback path. A method returns the x
    of the element's output, and for a compound element also the y of its bottom edge.
    """

    def __init__(self, input_names: list[str]) -> None:
        self.input_names = input_names
        self.calls: list[_AxesCall] = []

    def add_chain(
        self, chain: Chain, x: float, y: float, direction: int = 1
    ) -> tuple[float, float]:
        bottom = y - (_BLOCK_HEIGHT / 2 if chain else _JUNCTION_RADIUS)
        for node in chain:
            if node.kind == "input":
                name = self.input_names[node.channel] + ("⁺" if node.direct else "")
                x = self.add_label(name, x, y, direction)
            elif node.branches:
                add_node = (
                    self._add_parallel_branches
                    if node.kind == "parallel"
                    else self._add_feedback_loop
                )
                x, node_bottom = add_node(node, x, y, direction)
                bottom = min(bottom, node_bottom)
            else:
                self.add_wire([x, x + direction * _GAP], [y, y])
                add_block = self._add_gain if node.kind == "gain" else self._add_box
                x = add_block(node, x + direction * _GAP, y, direction)
        return x, bottom

    def add_label(self, name: str, x: float, y: float, direction: int = 1) -> float:
        text = shorten_name(name)
        width = direction * (0.12 + 1.2 * _CHARACTER_WIDTH * len(text))
        self._add_text(x + width / 2, y, text, fontsize=9)
        return x + width

    def add_wire(self, xs: list[float], ys: list[float], arrowhead: bool = True) -> None:
        self.calls.append(_AxesCall("plot", (xs, ys), _WIRE_STYLE))
        if arrowhead:
            dx = _ARROWHEAD_LENGTH * np.sign(xs[-1] - xs[-2])
            dy = _ARROWHEAD_LENGTH * np.sign(ys[-1] - ys[-2])
            along = np.array([0, 1, 1])
            across = np.array([0, 0.4, -0.4])
            corners = xs[-1] - dx * along + dy * across, ys[-1] - dy * along + dx * across
            self.calls.append(_AxesCall("fill", corners, _WIRE_STYLE))

    def _add_parallel_branches(
        self, node: Node, x: float, y: float, direction: int
    ) -> tuple[float, float]:
        is_connected = [_has_incoming_wire(branch) for branch in node.branches]
        fork_x = x + direction * _GAP / 2 if any(is_connected) else x
        branch_y = y
        end_xs = []
        branch_ys = []
        for branch, has_wire in zip(node.branches, is_connected, strict=True):
            if has_wire:
                self.add_wire([x, fork_x, fork_x], [y, y, branch_y], arrowhead=False)
            start_x = fork_x if has_wire else fork_x + direction * _GAP / 3
            end_x, bottom = self.add_chain(branch, start_x, branch_y, direction)
            end_xs.append(end_x)
            branch_ys.append(branch_y)
            branch_y = bottom - _GAP / 2 - _BLOCK_HEIGHT / 2

        radius = _JUNCTION_RADIUS
        sum_x = direction * (max(direction * end_x for end_x in end_xs) + _GAP + radius)
        self.add_wire([end_xs[0], sum_x - direction * radius], [y, y])
        for index in range(1, len(end_xs)):
            upper_y = branch_ys[index - 1]
            branch_y = branch_ys[index]
            self._add_junction(sum_x, upper_y)
            if index < len(end_xs) - 1:
                self.add_wire([end_xs[index], sum_x - direction * radius], [branch_y, branch_y])
                self.add_wire([sum_x, sum_x], [branch_y + radius, upper_y - radius])
            else:
                self.add_wire([end_xs[index], sum_x, sum_x], [branch_y, branch_y, upper_y - radius])
        return sum_x + direction * radius, bottom

    def _add_feedback_loop(
        self, node: Node, x: float, y: float, direction: int
    ) -> tuple[float, float]:
        forward_path, feedback_path = node.branches
        radius = _JUNCTION_RADIUS
        sum_x = x + direction * (_GAP + radius)
        self.add_wire([x, sum_x - direction * radius], [y, y])
        self._add_junction(sum_x, y)
        end_x, bottom = self.add_chain(forward_path, sum_x + direction * radius, y, direction)
        feedback_width, _ = _DiagramLayout(self.input_names).add_chain(feedback_path, 0.0, 0.0)
        turn_x = direction * (max(direction * end_x, direction * sum_x + feedback_width) + _GAP / 2)
        feedback_y = bottom - _GAP / 2 - _BLOCK_HEIGHT / 2
        self.add_wire([end_x, turn_x], [y, y], arrowhead=False)
        if _has_incoming_wire(feedback_path):
            self.add_wire([turn_x, turn_x], [y, feedback_y], arrowhead=False)
        end_x, bottom = self.add_chain(feedback_path, turn_x, feedback_y, -direction)
        self.add_wire([end_x, sum_x, sum_x], [feedback_y, feedback_y, y - radius])
        return turn_x, bottom

    def _add_junction(self, x: float, y: float) -> None:
        angles = np.linspace(0, 2 * np.pi, 40)
        xs = x + _JUNCTION_RADIUS * np.cos(angles)
        ys = y + _JUNCTION_RADIUS * np.sin(angles)
        self.add_wire(list(xs), list(ys), arrowhead=False)
        self._add_text(x, y, "+")

    def _add_gain(self, node: Node, x: float, y: float, direction: int) -> float:
        text = format_number(node.parameters["gain"])
        tip_x = x + direction * (0.26 + _CHARACTER_WIDTH * len(text))
        self.add_wire([x, x, tip_x, x], [y - 0.2, y + 0.2, y, y - 0.2], arrowhead=False)
        self._add_text(x + direction * (0.04 + _CHARACTER_WIDTH * len(text) / 2), y, text)
        return tip_x

    def _add_box(self, node: Node, x: float, y: float, direction: int) -> float:
        """Add a transfer function, or else the block's name, characteristic and parameters."""
        fraction = format_transfer_function(node)
        if fraction:
            upper_text, lower_text = fraction
        else:
            upper_text = node.kind.replace("_", " ")
            lower_text = ", ".join(
                f"{name} {format_number(value)}" for name, value in node.parameters.items()
            )
        width = max(0.2 + _CHARACTER_WIDTH * max(len(upper_text), len(lower_text)), 0.6)
        end_x = x + direction * width
        centre_x = x + direction * width / 2
        top = y + _BLOCK_HEIGHT / 2
        bottom = y - _BLOCK_HEIGHT / 2
        corners = [x, end_x, end_x, x], [bottom, bottom, top, top]
        style = {"facecolor": "white" if fraction else "#E8F2F8", "edgecolor": "0.15", "lw": 0.8}
        self.calls.append(_AxesCall("fill", corners, style))
        if fraction:
            bar_xs = [centre_x - width / 2 + 0.07, centre_x + width / 2 - 0.07]
            self._add_text(centre_x, y + 0.1, upper_text)
            self.add_wire(bar_xs, [y, y], arrowhead=False)
            self._add_text(centre_x, y - 0.11, lower_text)
        else:
            self._add_text(centre_x, top - 0.1, upper_text)
            self._add_text(centre_x, bottom + 0.1, lower_text)
            icon_xs, icon_ys = _compute_icon_curve(node.kind)
            curve = centre_x + 0.2 * icon_xs, y + 0.13 * icon_ys
            self.calls.append(_AxesCall("plot", curve, {"color": COLORS[0], "linewidth": 1.1}))
        return end_x

    def _add_text(self, x: float, y: float, text: str, **style: Any) -> None:
        self.calls.append(_AxesCall("text", (x, y, text), _TEXT_STYLE | style))


def _has_incoming_wire(chain: Chain) -> bool:
    """Return whether `chain` reads the preceding signal, and not only a model input."""
    if chain and chain[0].kind == "parallel":
        return any(map(_has_incoming_wire, chain[0].branches))
    return not chain or chain[0].kind != "input"


@torch.no_grad()
def _compute_icon_curve(kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a curve within ±1: the block's step response, or its output over an input cycle."""
    ramp = torch.linspace(-1, 1, 200, dtype=torch.float64)
    block_type = BLOCKS[kind]
    if kind in ("dead_time", "rate_limiter"):
        block = block_type(
            **{block_type.parameter_specs[0].name: 80 if kind == "dead_time" else 0.012}
        )
        x = ramp
        y = block((ramp > -0.7).double())
    else:
        block = block_type(
            **{slot.name: 0.4 for slot in block_type.parameter_specs if slot.name != "centre"}
        )
        cycle = torch.cat([ramp, -ramp, ramp])  # the first ramp initializes a hysteresis
        x = cycle[len(ramp) :]
        y = block(cycle)[len(ramp) :]
    return x.numpy(), (2 * (y - y.min()) / (y.max() - y.min()) - 1).numpy()

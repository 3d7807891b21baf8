"""A block diagram as a chain of nodes, and the algebra that reduces it to its normal form."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rnn_track.errors import InputError
from rnn_track.sysid.modular.blocks import BLOCKS


class Node(NamedTuple):
    """An element of a series connection.

    Attributes:
        kind: A key of `BLOCKS`, or one of three others. "input" replaces the incoming signal by an
            input. "parallel" sums its branches. "feedback" has a forward path and a feedback path,
            and adds the second's output to the first's input one sample later.
        values: The parameters, in the order of the block's `parameter_specs`. None omits one.
        branches: The subchains of a "parallel" or "feedback" node.
        initial_offsets: For a block, its deviations from the steady state at the start of each
            record. For an input, they mark the plant as initially at rest, and give the earlier
            level of the input relative to its first sample. Missing entries are zero.
        channel: The index of the input that an "input" node reads.
        direct: Whether that node reads the value just after a change (direct feedthrough).
    """

    kind: str
    values: tuple[float | None, ...] = ()
    branches: tuple[Chain, ...] = ()
    initial_offsets: tuple[float, ...] = ()
    channel: int = 0
    direct: bool = False

    @property
    def parameters(self) -> dict[str, float]:
        """The values of a block by name, without the omitted ones."""
        pairs = zip(BLOCKS[self.kind].parameter_specs, self.values, strict=True)
        return {spec.name: value for spec, value in pairs if value is not None}


type Chain = tuple[Node, ...]
type ChainPath = tuple[tuple[int, int], ...]  # (node index, branch index) at each level


def make_block(kind: str, **values: float) -> Node:
    return Node(kind, tuple(values.get(spec.name) for spec in BLOCKS[kind].parameter_specs))


def make_gain(value: float) -> Node:
    return Node("gain", (value,))


def make_input(channel: int = 0, direct: bool = False) -> Node:
    return Node("input", channel=channel, direct=direct)


def make_parallel(*branches: Sequence[Node]) -> Node:
    return Node("parallel", branches=tuple(map(tuple, branches)))


def make_feedback(forward_path: Sequence[Node], feedback_path: Sequence[Node]) -> Node:
    return Node("feedback", branches=(tuple(forward_path), tuple(feedback_path)))


def iterate_nodes(chain: Chain) -> Iterator[Node]:
    """Yield every node, those of the branches included, in pre-order."""
    for node in chain:
        yield node
        for branch in node.branches:
            yield from iterate_nodes(branch)


def iterate_subchains(chain: Chain, path: ChainPath = ()) -> Iterator[tuple[ChainPath, Chain]]:
    """Yield `chain` and every nested branch, each with its path."""
    yield path, chain
    for i, node in enumerate(chain):
        for j, branch in enumerate(node.branches):
            yield from iterate_subchains(branch, (*path, (i, j)))


def splice_nodes(
    chain: Chain, path: ChainPath, start: int, stop: int, replacement: Sequence[Node]
) -> Chain:
    """Return `chain` with `replacement` for the nodes [start:stop] of the subchain at `path`."""
    if not path:
        return (*chain[:start], *replacement, *chain[stop:])
    i, j = path[0]
    branches = list(chain[i].branches)
    branches[j] = splice_nodes(branches[j], path[1:], start, stop, replacement)
    return (*chain[:i], chain[i]._replace(branches=tuple(branches)), *chain[i + 1 :])


def map_nodes(chain: Chain, transform: Callable[[Node], Sequence[Node]]) -> Chain:
    """Replace each block and input by its `transform`, in the order of `iterate_nodes`."""
    result: list[Node] = []
    for node in chain:
        if node.branches:
            branches = tuple(map_nodes(branch, transform) for branch in node.branches)
            result.append(Node(node.kind, (), branches))
        else:
            result += transform(node)
    return tuple(result)


def count_parameters(chain: Chain) -> int:
    return sum(len(node.values) - node.values.count(None) for node in iterate_nodes(chain))


def format_structure(chain: Chain) -> str:
    """Return the structure without values, such as "u0 > (saturation | gain) > first_order"."""
    tokens = []
    for node in chain:
        if node.kind == "input":
            tokens.append(f"u{node.channel}" + "+" * node.direct)
        elif node.kind == "parallel":
            tokens.append(f"({' | '.join(map(format_structure, node.branches))})")
        elif node.kind == "feedback":
            tokens.append(f"[{' < '.join(map(format_structure, node.branches))}]")
        else:
            pairs = zip(BLOCKS[node.kind].parameter_specs, node.values, strict=True)
            optional = [
                spec.name for spec, value in pairs if spec.is_optional and value is not None
            ]
            tokens.append("+".join([node.kind, *optional]))
    return " > ".join(tokens) or "1"


def fold_gains(chain: Chain, factor: float = 1.0) -> tuple[Chain, float]:
    """Return (reduced, g) such that g · reduced(x) = chain(factor · x).

    Gains move downstream through the blocks and merge, so that one remains only in each additional
    branch and each feedback path. Nodes that cannot affect the output are removed.
    """
    reduced: list[Node] = []
    for node in chain:
        if node.kind == "gain":
            factor = _clamp_magnitude(factor * (node.values[0] or 0.0))
            continue
        if node.kind == "input":
            replacement = [node]
            factor = 1.0
        elif node.kind == "parallel":
            replacement, factor = _fold_parallel(node, factor)
        elif node.kind == "feedback":
            forward_path, forward_gain = fold_gains(node.branches[0], factor)
            feedback_path, loop_gain = fold_gains(node.branches[1], forward_gain)
            loop = make_feedback(forward_path, (*feedback_path, make_gain(loop_gain / factor)))
            replacement = list(forward_path) if _is_source_chain(forward_path) else [loop]
            factor = forward_gain
        elif node.kind == "threshold" and factor < 0:  # the only block without a symmetry in x
            replacement = [make_gain(factor), node]
            factor = 1.0
        else:
            replacement = [node if factor == 1 else _absorb_input_gain(node, factor)]
            if BLOCKS[node.kind].is_dimensionless:
                factor = math.copysign(1.0, factor) if node.kind == "relay" else 1.0
        if _is_source_chain(tuple(replacement[:1])):
            reduced.clear()
        elif reduced and reduced[-1].kind == node.kind == "offset":
            total = (reduced.pop().values[0] or 0.0) + (replacement[0].values[0] or 0.0)
            replacement = [Node("offset", (total,))]
        reduced += replacement
    return tuple(reduced), factor


def normalize_chain(chain: Chain) -> Chain:
    """Return the equivalent folded chain, which ends in its gain and its offset, if it has one."""
    offset = chain[-1:] if chain[-1].kind == "offset" else ()
    reduced, factor = fold_gains(chain[: len(chain) - len(offset)])
    return (*reduced, make_gain(factor), *offset)


def rescale_time(chain: Chain, scale: float) -> Chain:
    """Return the equivalent chain in a new time unit, in which the current unit is `scale` long."""

    def rescale_node(node: Node) -> list[Node]:
        if node.kind == "input":
            return [node]
        if node.kind == "integrator":
            return [make_gain(1 / scale), node]
        pairs = zip(BLOCKS[node.kind].parameter_specs, node.values, strict=True)
        values = tuple(value and value * scale**spec.time_exponent for spec, value in pairs)
        return [node._replace(values=values)]

    return map_nodes(chain, rescale_node)


def is_at_rest(chain: Chain) -> bool:
    """Return whether the chain starts in the steady state of earlier input levels."""
    return any(node.kind == "input" and node.initial_offsets for node in iterate_nodes(chain))


def reset_initial_states(chain: Chain, at_rest: bool = False) -> Chain:
    """Zero the initial offsets, as those of a plant `at_rest` or else of one in a transient."""

    def reset_node(node: Node) -> list[Node]:
        return [node._replace(initial_offsets=(0.0,) if at_rest and node.kind == "input" else ())]

    return map_nodes(chain, reset_node)


def count_free_states(chain: Chain) -> int:
    """Return the number of initial offsets of blocks that a fit estimates for each record."""
    blocks = [BLOCKS[node.kind] for node in iterate_nodes(chain) if node.kind in BLOCKS]
    at_rest = is_at_rest(chain)
    return sum(block.state_count for block in blocks if not (at_rest and block.has_fading_memory))


def serialize_chain(chain: Chain) -> list[dict[str, Any]]:
    """Return the stored form: lists, dicts and numbers, with parameters by name."""
    entries = []
    for node in chain:
        entry: dict[str, Any] = {"kind": node.kind}
        if node.kind == "input":
            entry |= {"channel": node.channel, "direct": node.direct}
        elif node.branches:
            entry["branches"] = [serialize_chain(branch) for branch in node.branches]
        else:
            entry |= node.parameters
        if node.initial_offsets:
            entry["starts"] = list(node.initial_offsets)
        entries.append(entry)
    return entries


def deserialize_chain(entries: list[dict[str, Any]]) -> Chain:
    """Invert `serialize_chain`, and validate the parameters."""
    chain = []
    for entry in entries:
        offsets = tuple(map(float, entry.get("starts", ())))
        kind = entry["kind"]
        if kind == "input":
            node = make_input(int(entry["channel"]), bool(entry["direct"]))
            chain.append(node._replace(initial_offsets=offsets))
        elif kind == "parallel":
            if not entry["branches"]:
                raise InputError("a parallel node must have at least one branch")
            chain.append(make_parallel(*map(deserialize_chain, entry["branches"])))
        elif kind == "feedback":
            chain.append(make_feedback(*map(deserialize_chain, entry["branches"])))
        else:
            values = {key: float(entry[key]) for key in entry if key not in ("kind", "starts")}
            BLOCKS[kind].check_parameters(values)
            chain.append(make_block(kind, **values)._replace(initial_offsets=offsets))
    return tuple(chain)


def _is_source_chain(chain: Chain) -> bool:
    """Return whether a folded chain ignores the signal that enters it."""
    if chain and chain[0].kind == "parallel":
        return all(map(_is_source_chain, chain[0].branches))
    return bool(chain) and chain[0].kind == "input"


def _clamp_magnitude(factor: float) -> float:
    return math.copysign(min(max(abs(factor), 1e-60), 1e60), factor)


def _absorb_input_gain(node: Node, factor: float) -> Node:
    """Return the block whose response to x is that of `node` to factor · x, up to a gain."""
    block = BLOCKS[node.kind]
    scales = {"amplitude": abs(factor), "rate": abs(factor), "level": factor}
    pairs = zip(block.parameter_specs, node.values, strict=True)
    values = tuple(value and value / scales.get(spec.unit, 1) for spec, value in pairs)
    state_scale = math.copysign(1.0, factor) if block.is_dimensionless else factor
    offsets = tuple(offset / state_scale for offset in node.initial_offsets)
    return Node(node.kind, values, (), offsets)


def _fold_parallel(node: Node, factor: float) -> tuple[list[Node], float]:
    """Apply `fold_gains` to a sum: flatten nested sums, merge equal terms and drop zero ones."""
    weights: dict[Chain, float] = {}
    for branch in node.branches:
        reduced, weight = fold_gains(branch, factor)
        is_nested = len(reduced) == 1 and reduced[0].kind == "parallel"
        terms = map(fold_gains, reduced[0].branches) if is_nested else [(reduced, 1.0)]
        for term, term_weight in terms:
            weights[term] = weights.get(term, 0.0) + weight * term_weight
    first, *others = sorted(weights, key=lambda term: (not weights[term], format_structure(term)))
    scale = _clamp_magnitude(weights[first])
    branches = [
        (*term, make_gain(weights[term] / scale)) for term in others if abs(weights[term]) > 1e-50
    ]
    return [make_parallel(first, *branches)] if branches else list(first), scale

"""Mutation and crossover of diagrams. New parameters are sampled from the block's input signal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from rnn_track.sysid.modular.blocks import BLOCKS, ParameterSpec
from rnn_track.sysid.modular.diagram import (
    Chain,
    ChainPath,
    Node,
    fold_gains,
    is_at_rest,
    iterate_nodes,
    iterate_subchains,
    make_block,
    make_feedback,
    make_gain,
    make_input,
    make_parallel,
    reset_initial_states,
    splice_nodes,
)
from rnn_track.sysid.modular.estimation import FitData
from rnn_track.sysid.modular.simplify import iterate_reductions
from rnn_track.typing import Array

CONNECTIONS = ("parallel", "feedback")
# The relative probability of each kind of new block. The default is 1.
_BLOCK_WEIGHTS = {"first_order": 3.0, "second_order": 2.0, "saturation": 1.5}
_BLOCK_WEIGHTS |= dict.fromkeys(("threshold", "window", "offset", "integrator", "third_order"), 0.4)
_MAX_NODES = 40


@dataclass(frozen=True)
class SearchSpace:
    """The admissible diagrams, and prior estimates of their parameters.

    Attributes:
        allowed_kinds: The kinds of node that a diagram may contain.
        time_constants: Approximate time constants, in samples.
        delays: Approximate dead times, in samples.
        has_user_time_constants: Whether `time_constants` comes from the user, not from the data.
        max_dynamic_parameters: The limit on integrators and parameters of time or damping.
    """

    allowed_kinds: frozenset[str]
    time_constants: tuple[float, ...]
    delays: tuple[float, ...]
    has_user_time_constants: bool
    max_dynamic_parameters: float = math.inf

    def is_admissible(self, chain: Chain) -> bool:
        nodes = list(iterate_nodes(chain))
        limit = self.max_dynamic_parameters
        return (
            len(nodes) <= _MAX_NODES
            and all(n.kind in self.allowed_kinds or n.kind in ("input", "gain") for n in nodes)
            # A loop without dynamics would model them by its one sample of delay.
            and all(_has_dynamics((node,)) for node in nodes if node.kind == "feedback")
            and (limit == math.inf or sum(map(_count_dynamic_parameters, nodes)) <= limit)
        )


def _count_dynamic_parameters(node: Node) -> int:
    if node.kind not in BLOCKS:
        return 0
    pairs = zip(BLOCKS[node.kind].parameter_specs, node.values, strict=True)
    values = [value for spec, value in pairs if spec.time_exponent or spec.unit == "damping"]
    return len(values) - values.count(None) + (node.kind == "integrator")


def _has_dynamics(chain: Chain) -> bool:
    return any(n.kind in BLOCKS and BLOCKS[n.kind].is_smoothing for n in iterate_nodes(chain))


class _MutationSite(NamedTuple):
    """The insertion point before node `node_index` of `subchain`, which is at `path`."""

    path: ChainPath
    subchain: Chain
    node_index: int


class MutationOperator:
    """Generates random diagrams and mutates them. `donors` are the partners for crossover.

    Each mutation takes the chain and a random site. Those that act on an existing node ignore the
    site, and select the node themselves.
    """

    def __init__(self, data: FitData, space: SearchSpace, rng: Random, donors: Sequence[Chain]):
        self.data = data
        self.space = space
        self.rng = rng
        self.donors = donors
        allowed = space.allowed_kinds
        self.kinds = [kind for kind in BLOCKS if kind in allowed and kind != "gain"]
        self.kind_weights = [_BLOCK_WEIGHTS.get(kind, 1.0) for kind in self.kinds]
        self.mutation_weights: dict[Callable[[Chain, _MutationSite], Chain], float] = {
            self._insert_block: 5,
            self._replace_block: 3,
            self._apply_reduction: 2.5,
            self._move_block: 2,
            self._resample_parameters: 1.5,
            self._extend_block: 1.5,
            self._insert_filter_pair: 1.5 * ("first_order" in allowed),
            self._add_branch: 3 * ("parallel" in allowed),
            self._add_feedback: 1.5 * ("feedback" in allowed),
            self._apply_crossover: 1.5,
            self._reassign_input: 0.4,
            self._toggle_rest_condition: 0.7,
        }

    def generate_chain(self) -> Chain:
        """Return an input, or a weighted sum of all inputs, followed by up to four blocks."""
        rng = self.rng
        input_count = self.data.input_count
        chain: Chain = (make_input(rng.randrange(input_count)),)
        if input_count > 1 and "parallel" in self.space.allowed_kinds and rng.random() < 0.5:
            branches = (
                [make_input(j), make_gain(self._sample_signed_gain(0.1, 1))]
                for j in range(input_count)
            )
            chain = (make_parallel(*branches),)
        for _ in range(rng.randrange(5)):
            chain = (*chain, self._sample_block(chain, (), len(chain)))
        folded, _ = fold_gains(chain)
        return reset_initial_states(folded, at_rest=rng.random() < 0.6)

    def mutate_chain(self, chain: Chain) -> Chain:
        """Apply one to three random mutations."""
        rng = self.rng
        weights = self.mutation_weights
        (count,) = rng.choices((1, 2, 3), (6, 3, 1))
        for mutation in rng.choices(list(weights), list(weights.values()), k=count):
            # No node is inserted before an input, or after the gain that ends a branch.
            sites = [
                (path, subchain, i)
                for path, subchain in iterate_subchains(chain)
                for i in range(len(subchain) + 1)
                if (path or i)
                and not (i < len(subchain) and subchain[i].kind == "input")
                and not (i and subchain[i - 1].kind == "gain")
            ]
            folded, _ = fold_gains(mutation(chain, _MutationSite(*rng.choice(sites))))
            chain = folded or chain
        return chain

    def _insert_block(self, chain: Chain, site: _MutationSite) -> Chain:
        path, _, i = site
        return splice_nodes(chain, path, i, i, [self._sample_block(chain, path, i)])

    def _replace_block(self, chain: Chain, site: _MutationSite) -> Chain:
        path, i, old = self._select_node(chain)
        if old is None:
            return chain
        new = self._sample_block(chain, path, i)
        if self.rng.random() < 0.6:  # keep the parameters that the two have in common
            common = {
                name: value for name, value in old.parameters.items() if name in new.parameters
            }
            new = make_block(new.kind, **new.parameters | common)
        return splice_nodes(chain, path, i, i + 1, [new])

    def _apply_reduction(self, chain: Chain, site: _MutationSite) -> Chain:
        edits = list(iterate_reductions(chain))
        return splice_nodes(chain, *self.rng.choice(edits)) if edits else chain

    def _move_block(self, chain: Chain, site: _MutationSite) -> Chain:
        """Move a block to `site`, with its parameters or with new ones."""
        path, _, i = site
        source_path, j, node = self._select_node(chain)
        if node is None:
            return chain
        if self.rng.random() < 0.5:
            node = self._sample_block(chain, path, i, node.kind)
        chain = splice_nodes(chain, source_path, j, j + 1, [make_gain(1.0)])  # keeps `site` valid
        return splice_nodes(chain, path, i, i, [node])

    def _resample_parameters(self, chain: Chain, site: _MutationSite) -> Chain:
        path, i, old = self._select_node(chain)
        if old is None:
            return chain
        return splice_nodes(chain, path, i, i + 1, [self._sample_block(chain, path, i, old.kind)])

    def _extend_block(self, chain: Chain, site: _MutationSite) -> Chain:
        """Add an omitted parameter to a block, or increase its order."""
        path, i, old = self._select_node(chain)
        if old is None:
            return chain
        values = old.parameters
        kind = old.kind
        omitted = [spec for spec in BLOCKS[kind].parameter_specs if spec.name not in values]
        if kind == "first_order" and self.rng.random() < 0.5:
            kind = "second_order"
            time = values["time"] * self._sample_log_uniform_value(0.1, 0.7)
            values |= {"time": time, "damping": values["time"] / time / 2}
        elif kind == "second_order" and self.rng.random() < 0.4:
            kind = "third_order"
            values["lag"] = values["time"] * self._sample_log_uniform_value(0.1, 1)
        elif omitted:
            spec = self.rng.choice(omitted)
            value = self._sample_parameter(spec, self.data.probe_signal(chain, path, i), values)
            values[spec.name] = value * self.rng.choice((0.01, 0.3, 1))
        new = make_block(kind, **values)._replace(initial_offsets=old.initial_offsets)
        return splice_nodes(chain, path, i, i + 1, [new])

    def _insert_filter_pair(self, chain: Chain, site: _MutationSite) -> Chain:
        """Insert a lead-lag filter before some nodes or a new block, and its inverse after."""
        path, subchain, i = site
        time = self._sample_time_constant()
        lead = self._sample_time_constant()
        prefilter = make_block("first_order", time=time, lead=lead)
        inverse = make_block("first_order", time=lead, lead=time)
        stop = self._sample_stop_index(subchain, i)
        chain = splice_nodes(chain, path, i, stop, [prefilter, *subchain[i:stop], inverse])
        return self._insert_block(chain, site._replace(node_index=i + 1)) if stop == i else chain

    def _add_branch(self, chain: Chain, site: _MutationSite) -> Chain:
        """Add a new branch in parallel to some nodes."""
        path, subchain, i = site
        rng = self.rng
        stop = self._sample_stop_index(subchain, i)
        branch: Chain = ()
        if rng.random() < (0.5 if self.data.input_count > 1 else 0.15):
            branch = (make_input(rng.randrange(self.data.input_count)),)
        for _ in range(rng.choice((0, 1, 1, 1, 2)) or int(stop == i and not branch)):
            extended = splice_nodes(chain, path, i, i, branch)
            branch = (*branch, self._sample_block(extended, path, i + len(branch)))
        node = make_parallel(subchain[i:stop], (*branch, make_gain(self._sample_gain(branch))))
        return splice_nodes(chain, path, i, stop, [node])

    def _add_feedback(self, chain: Chain, site: _MutationSite) -> Chain:
        """Close a feedback loop around some nodes."""
        path, subchain, i = site
        stop = self._sample_stop_index(subchain, i)
        forward_path = subchain[i:stop]
        feedback_path: Chain = ()
        if self.rng.random() < 0.8:
            feedback_path = (self._sample_block(chain, path, stop),)
        if not _has_dynamics((*forward_path, *feedback_path)):
            time = self._sample_time_constant()
            forward_path = (*forward_path, make_block("first_order", time=time))
        gain = self._sample_gain(feedback_path)
        gain = -abs(gain) if self.rng.random() < 0.6 else gain
        node = make_feedback(forward_path, [*feedback_path, make_gain(gain)])
        return splice_nodes(chain, path, i, stop, [node])

    def _apply_crossover(self, chain: Chain, site: _MutationSite) -> Chain:
        """Replace some nodes by consecutive nodes of a donor."""
        path, subchain, i = site
        donor = self.rng.choice(self.donors or [chain])
        _, donor_subchain = self.rng.choice(list(iterate_subchains(donor)))
        donor_start = self.rng.randrange(len(donor_subchain) + 1)
        stop = self._sample_stop_index(subchain, i)
        donor_stop = self._sample_stop_index(donor_subchain, donor_start)
        return splice_nodes(chain, path, i, stop, donor_subchain[donor_start:donor_stop])

    def _reassign_input(self, chain: Chain, site: _MutationSite) -> Chain:
        path, i, old = self._select_node(chain, ["input"])
        if old is None:
            return chain
        new = make_input(self.rng.randrange(self.data.input_count), self.rng.random() < 0.5)
        return splice_nodes(chain, path, i, i + 1, [new])

    def _toggle_rest_condition(self, chain: Chain, site: _MutationSite) -> Chain:
        return reset_initial_states(chain, at_rest=not is_at_rest(chain))

    def _select_node(
        self, chain: Chain, kinds: Sequence[str] | None = None
    ) -> tuple[ChainPath, int, Node | None]:
        """Return a random node of `kinds` (default: any mutable block) with its path and index."""
        kinds = self.kinds if kinds is None else kinds
        candidates = [
            (path, i, node)
            for path, subchain in iterate_subchains(chain)
            for i, node in enumerate(subchain)
            if node.kind in kinds
        ]
        return self.rng.choice(candidates) if candidates else ((), 0, None)

    def _sample_stop_index(self, subchain: Chain, start: int) -> int:
        return min(start + self.rng.choice((0, 0, 1, 1, 1, 2, 2, 3, 9)), len(subchain))

    def _sample_block(
        self, chain: Chain, path: ChainPath, index: int, kind: str | None = None
    ) -> Node:
        """Return a random block, scaled to the signal at `index` of the subchain at `path`."""
        rng = self.rng
        if not self.kinds:
            return make_gain(1.0)
        x = self.data.probe_signal(chain, path, index)
        kind = kind or rng.choices(self.kinds, self.kind_weights)[0]
        is_unipolar = not x.min() < 0 < x.max()
        probabilities = {"centre": 0.85 if is_unipolar else 0.2, "lead": 0.25, "width": 0.6}
        values: dict[str, float] = {}
        # A level comes first, since amplitudes are measured from it.
        for spec in sorted(BLOCKS[kind].parameter_specs, key=lambda spec: spec.unit != "level"):
            if not spec.is_optional or rng.random() < probabilities[spec.name]:
                values[spec.name] = self._sample_parameter(spec, x, values)
        if kind in ("backlash", "stop"):  # these respond only to changes of x
            values["width"] = (
                self._sample_signal_difference(x) * self._sample_log_uniform_value(0.05, 1) + 1e-6
            )
        elif kind in ("dead_zone", "friction", "relay"):
            for name in values:
                if name != "centre":
                    values[name] *= self._sample_log_uniform_value(0.1, 1)
        return make_block(kind, **values)

    def _sample_parameter(self, spec: ParameterSpec, x: Array, values: dict[str, float]) -> float:
        """Return a value for `spec`, given the input `x` and the block's other `values`."""
        if spec.unit == "level":
            return (
                -self._sample_signal_value(x)
                if spec.name == "offset"
                else self._sample_signal_value(x)
            )
        if spec.unit == "amplitude":
            centre = values.get("centre", 0)
            return max(abs(self._sample_signal_value(x) - centre) for _ in range(2)) + 1e-6
        if spec.unit == "rate":
            return self._sample_signal_difference(x) / (1 + self._sample_time_constant()) + 1e-6
        if spec.unit == "damping":
            return self._sample_log_uniform_value(0.15, 1.5)
        if spec.unit == "delay" and self.space.delays and self.rng.random() < 0.4:
            return self.rng.choice(self.space.delays) * self._sample_log_uniform_value(0.8, 1.2)
        if spec.unit == "lead":
            return values.get("time", 1.0) * self._sample_signed_gain(0.1, 2)
        return self._sample_time_constant()

    def _sample_time_constant(self) -> float:
        estimate = self.rng.choice(self.space.time_constants)
        if self.space.has_user_time_constants and self.rng.random() < 0.85:
            return estimate * self._sample_log_uniform_value(0.5, 2)
        upper = estimate * (3 if self.rng.random() < 0.9 else 50)
        return self._sample_log_uniform_value(max(0.3, estimate / 100), upper)

    def _sample_signal_value(self, x: Array) -> float:
        value = float(x[self.rng.randrange(len(x))])
        return value if abs(value) < 1e20 else 1.0

    def _sample_signal_difference(self, x: Array) -> float:
        return abs(self._sample_signal_value(x) - self._sample_signal_value(x))

    def _sample_gain(self, branch: Chain) -> float:
        has_integrator = any(node.kind == "integrator" for node in branch)
        scale = 10 * max(self.space.time_constants) if has_integrator else 1
        return self._sample_signed_gain(0.03, 1.5) / scale

    def _sample_log_uniform_value(self, low: float, high: float) -> float:
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def _sample_signed_gain(self, low: float, high: float) -> float:
        return self.rng.choice((-1, 1)) * self._sample_log_uniform_value(low, high)

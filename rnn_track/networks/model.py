"""The adaptive model f̂ = f₀ + Ŵφ, which is linear in its weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnn_track.errors import ArgumentError
from rnn_track.networks.features import MAX_FEATURES, Features, Hidden
from rnn_track.networks.recurrent import check_amplification, compute_amplification
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec, outer
from rnn_track.systems.coupling import Coupling
from rnn_track.systems.delays import Delay
from rnn_track.systems.past import make_derived_past
from rnn_track.systems.plant import call_with_cloned_arguments
from rnn_track.typing import TensorLike
from rnn_track.validation import check_integer, check_shape, check_tensor, check_type, make_buffer

type FeatureMaps = Features | Sequence[Features] | Mapping[str, Features | None]
_NON_TENSOR_SETTINGS = (
    "activation",
    "order",
)  # the settings of features and delays that are not tensors
_PLAIN_TYPES = str, int, float, list


class Model(nn.Module):
    """f̂(x) = −decay · x + coupling + Ŵ φ((x − centre)/scale).

    x has shape (..., size), or (..., nodes, size) with a coupling, which gives one Ŵ per node.

    Args:
        features: A feature map, or a list or mapping of them. φ is their concatenation.
        decay: The known decay rate, a number or shape (n,). For `order` 2 it acts on q̇.
        weights: The initial Ŵ: a number, shape (n, count), (nodes, n, count) or "identity".
        centre: A number or shape (size,).
        scale: A number, shape (size,) or "auto". With "auto", a closed loop sets centre and scale
            from its reference, and normalizes φ so that the mean of |φ|² along the reference is 1.
            A law's gain is then an integral gain.
        coupling: The known coupling of a graph.
        order: The plant's order. For 2, x = (q, q̇), f̂ is q̈, and n = size/2. Otherwise n = size.
    """

    def __init__(
        self,
        features: FeatureMaps,
        decay: TensorLike = 0.0,
        weights: TensorLike = 0.0,
        centre: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        coupling: Coupling | None = None,
        order: int = 1,
    ) -> None:
        super().__init__()
        maps = _name_feature_maps(features)
        self.maps: Any = nn.ModuleDict(maps)
        self.size = next(iter(maps.values())).size
        self.outputs, remainder = divmod(self.size, check_integer("order", order, maximum=2))
        if remainder:
            raise ArgumentError("order", f"2 needs a state (q, q̇) of even size, got {self.size}")
        self.coupling = check_type("coupling", coupling, Coupling | None)
        self.decay = make_buffer("decay", decay, (self.outputs,))

        self.has_auto_scale = isinstance(scale, str) and scale == "auto"
        self._is_scaling_set = not self.has_auto_scale
        scale = 1.0 if self.has_auto_scale else scale
        self.centre = nn.Buffer(check_tensor("centre", centre, (self.size,)))
        self.scale = nn.Buffer(check_tensor("scale", scale, (self.size,), exclusive_minimum=0))
        self.normaliser = nn.Buffer(torch.ones((), dtype=torch.float64))
        self.register_load_state_dict_pre_hook(Model._keep_loaded_scaling)

        nodes = () if coupling is None else (coupling.nodes,)
        feature_count = check_integer("features", self.count, maximum=MAX_FEATURES)
        shape = check_shape("features", (*nodes, self.outputs, feature_count))
        if isinstance(weights, str) and weights == "identity":
            weights = torch.eye(*shape[-2:])
        self.weights = nn.Parameter(check_tensor("weights", weights, shape))

        adaptive_names = [
            name
            for name, feature_map in maps.items()
            if isinstance(feature_map, Hidden) and feature_map.gain
        ]
        if len(adaptive_names) > 1:
            raise ArgumentError(
                "features", f"may have only one hidden layer with gain > 0, got {adaptive_names}"
            )
        self.adaptive_map_name = adaptive_names[0] if adaptive_names else None
        if layer := self.adaptive_layer:
            shape = check_shape("features", (*nodes, *layer.weight.shape))
            layer.weight = nn.Parameter(layer.weight.detach().expand(shape).clone())

    @property
    def count(self) -> int:
        """The number of features."""
        return sum(feature_map.count for feature_map in self.maps.values())

    @property
    def is_calibrated(self) -> bool:
        """Whether the scaling was given, calibrated, loaded or edited, so that a loop keeps it."""
        return self._is_scaling_set or bool(
            self.centre.any() or (self.scale != 1).any() or self.normaliser != 1
        )

    def _keep_loaded_scaling(self, state_dict: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        """Non-zero weights are valid only with the scaling that they come with, even 1."""
        weights = state_dict.get(f"{prefix}weights")
        if f"{prefix}scale" in state_dict and weights is not None and weights.any():
            self._is_scaling_set = True

    @property
    def adaptive_layer(self) -> Hidden | None:
        """The hidden layer whose inner weights adapt, if any."""
        return None if self.adaptive_map_name is None else self.maps[self.adaptive_map_name]

    @property
    def delays(self) -> list[Delay]:
        """The delays of all feature maps, with repetitions."""
        return [delay for feature_map in self.maps.values() for delay in feature_map.delays]

    @property
    def is_redundant(self) -> bool:
        """Whether the features are nearly collinear, so that many weights fit equally well."""
        return any(feature_map.is_redundant for feature_map in self.maps.values())

    def describe_structure(self) -> dict[str, Any]:
        """Return the settings that determine the meaning of Ŵ, as plain values by name."""
        structure = {
            "class": type(self).__name__,
            "features": list(self.maps),
            "scale": "auto" if self.has_auto_scale else self.scale.tolist(),
            "centre": "auto" if self.has_auto_scale else self.centre.tolist(),
        }
        for name, module in self.maps.named_modules(prefix="maps", remove_duplicate=False):
            structure[name] = type(module).__name__
            structure |= {
                f"{name}.{key}": getattr(module, key)
                for key in _NON_TENSOR_SETTINGS
                if hasattr(module, key)
            }
        learned_keys = self.state_dict().keys()
        for name, value in self.named_buffers(remove_duplicate=False):
            if name not in learned_keys and not name.startswith("coupling."):
                structure[name] = value.tolist()
        return {name: value for name, value in structure.items() if isinstance(value, _PLAIN_TYPES)}

    def forward(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        """Return f̂(x), shape (..., n)."""
        return self.compute_known_dynamics(t, x, past) + matvec(
            self.weights, self.compute_features(t, x, past)
        )

    def compute_known_dynamics(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        """Return f₀(x) = −decay · x + coupling, shape (..., n)."""
        decay_term = self.compute_decay_term(x)
        return (
            decay_term
            if self.coupling is None
            else decay_term + self.compute_coupling_term(t, x, past)
        )

    def compute_decay_term(self, x: Tensor) -> Tensor:
        """Return −decay · x, shape (..., n)."""
        return -self.decay * self.select_outputs(x)

    def compute_coupling_term(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        """Return the coupling's part of f₀, shape (..., nodes, n)."""
        assert self.coupling is not None
        return self.select_outputs(self.coupling(t, x, past))

    def select_outputs(self, x: Tensor) -> Tensor:
        """Return the n components of x whose derivative f̂ is: all of them, or q̇."""
        return x if self.outputs == self.size else x[..., self.outputs :]

    def compute_features(
        self, t: Tensor, x: Tensor, past: Past, inner_weights: Tensor | None = None
    ) -> Tensor:
        """Return φ, shape (..., count). `inner_weights` replaces those of `adaptive_layer`."""
        x, past = self.normalize_input(x, past)
        blocks = [
            feature_map(t, x, past, inner_weights)
            if name == self.adaptive_map_name
            else call_with_cloned_arguments(feature_map, t, x, past)
            for name, feature_map in self.maps.items()
        ]
        features = blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)
        return self.normaliser * features

    def normalize_input(self, x: Tensor, past: Past) -> tuple[Tensor, Past]:
        """Return (x − centre)/scale and its history."""
        centre = self.centre
        inverse_scale = 1 / self.scale

        def read_past(lag: Any, index: Tensor | None) -> Tensor:
            if index is None:
                return (past(lag) - centre) * inverse_scale
            if x.ndim == 1:
                return (past(lag, index=index) - centre[index]) * inverse_scale[index]
            return (past(lag, index=index) - centre) * inverse_scale

        return (x - centre) * inverse_scale, make_derived_past(past, "rescaled", read_past)

    def lipschitz(self) -> Tensor:
        """Return an L with |φ(x) − φ(r)|² ≤ L² Σₖ Dₖ[|x − r|²] over `delays`, or infinity."""
        bounds = [self.normaliser * feature_map.lipschitz() for feature_map in self.maps.values()]
        return functools.reduce(torch.maximum, bounds) / self.scale.min()

    @torch.no_grad()
    def calibrate_scaling(self, t: Tensor, x: Tensor, past: Past, initial_state: Tensor) -> None:
        """Set centre, scale and normaliser from a batch of typical states x and their history."""
        states = x.reshape(-1, self.size)
        centre = states.mean(0)
        # A nearly constant component takes its scale from the plant's initial state, or else 1.
        distance = (initial_state.reshape(-1, self.size) - centre).abs().amax(0)
        scale = torch.maximum(states.std(0), 0.1 * torch.maximum(distance, centre.abs()))
        self.centre.copy_(centre)
        self.scale.copy_(torch.where(scale > 1e-12, scale, 1.0))
        self.normaliser.fill_(1)
        power = self.compute_features(t, x, past).square().sum(-1).mean()
        self.normaliser.copy_(torch.where(power > 1e-12, power.rsqrt(), 1.0))
        self._is_scaling_set = True


class CohenGrossbergModel(Model):
    """f̂(x) = d(x) ⊙ [−decay · x + Wφ] + coupling, with a known d as in `CohenGrossberg`.

    Its features are the products dᵢ(x) φⱼ, so every adaptation law applies unchanged.

    Args:
        features: The maps of φ, as in `Model`. Their inner weights cannot adapt.
        amplification: (low, high) in d(x) = low + (high − low)/(1 + x²).
        decay: As in `Model`.
        weights: The initial weights of the products, as in `Model`.
        centre: As in `Model`.
        scale: As in `Model`.
        coupling: As in `Model`.
        order: As in `Model`.
    """

    def __init__(
        self,
        features: FeatureMaps,
        amplification: TensorLike = (1.0, 2.0),
        decay: TensorLike = 0.0,
        weights: TensorLike = 0.0,
        centre: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        coupling: Coupling | None = None,
        order: int = 1,
    ) -> None:
        super().__init__(features, decay, weights, centre, scale, coupling, order)
        self.amplification = check_amplification(amplification)
        if self.adaptive_map_name:
            raise ArgumentError("features", "of a Cohen–Grossberg model must have gain=0")

    @property
    def count(self) -> int:
        return self.outputs * super().count

    def compute_decay_term(self, x: Tensor) -> Tensor:
        return compute_amplification(
            self.amplification, self.select_outputs(x)
        ) * super().compute_decay_term(x)

    def compute_features(
        self, t: Tensor, x: Tensor, past: Past, inner_weights: Tensor | None = None
    ) -> Tensor:
        gains = compute_amplification(self.amplification, self.select_outputs(x))
        return outer(gains, super().compute_features(t, x, past)).flatten(-2)

    def lipschitz(self) -> Tensor:
        return torch.full_like(self.normaliser, torch.inf)


def _name_feature_maps(features: FeatureMaps) -> dict[str, Features]:
    """Return the argument `features` of `Model` as a flat mapping, without None entries."""
    if isinstance(features, Features):
        features = [features]
    if isinstance(features, list | tuple):
        features = {str(index): feature_map for index, feature_map in enumerate(features)}
    if not isinstance(features, Mapping):
        raise ArgumentError("features", f"must be feature maps, got {features!r:.60}")
    maps: dict[str, Any] = {}
    for name, feature_map in features.items():
        check_type(f"features.{name}", feature_map, Features | Mapping[str, Features] | None)
        if isinstance(feature_map, Mapping):  # such as the result of `universal`
            maps |= {f"{name}_{member_name}": member for member_name, member in feature_map.items()}
        elif feature_map is not None:
            maps[name] = feature_map
    if not maps:
        raise ArgumentError("features", "must contain at least one feature map")
    if len({feature_map.size for feature_map in maps.values()}) > 1:
        raise ArgumentError("features", "must all have the same size")
    return maps

"""The adaptation law for the inner weights of a hidden layer."""

from torch import Tensor, nn

from rnn_track.control.laws import project_rate
from rnn_track.networks import Model
from rnn_track.networks.activations import ACTIVATION_FUNCTIONS
from rnn_track.solve import Past
from rnn_track.systems.algebra import matvec, outer
from rnn_track.validation import make_buffer


class InnerLaw(nn.Module):
    """dV̂/dt = Proj(γ (σ′ ⊙ Ŵᵀe) [z, 1]ᵀ) for φ = σ(V̂ [z, 1]).

    It cancels the part of V̇ that is linear in V̂ − V*. The projection keeps V̂ near its initial
    value, which bounds the remainder. docs/laws.md has the proof.
    """

    def __init__(self, network: Model) -> None:
        super().__init__()
        layer = network.adaptive_layer
        assert layer is not None
        self.gain = make_buffer("gain", layer.gain)
        self.radius = make_buffer("radius", layer.radius)
        index = list(network.maps).index(network.adaptive_map_name)
        offset = sum(feature_map.count for feature_map in list(network.maps.values())[:index])
        self.columns = slice(offset, offset + layer.count)

    def forward(
        self,
        network: Model,
        t: Tensor,
        x: Tensor,
        past: Past,
        inner_weights: Tensor,
        weights: Tensor,
        error: Tensor,
    ) -> Tensor:
        layer = network.adaptive_layer
        assert layer is not None
        layer_input = layer.read_augmented_input(t, *network.normalize_input(x, past))
        activation = ACTIVATION_FUNCTIONS[layer.activation]
        slope = network.normaliser * activation.slope(matvec(inner_weights, layer_input))
        backpropagated_error = slope * matvec(weights[..., self.columns].mT, error)
        rate = outer(self.gain * backpropagated_error, layer_input)
        return project_rate(rate, inner_weights - layer.weight, self.radius)

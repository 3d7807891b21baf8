# f̂ = −decay · x + Ŵ tanh(x(t − τ)): the published network.
_target_: rnn_track.networks.Model
features:
  delayed:
    _target_: rnn_track.networks.Activations
    activation: tanh
    delay: ${delay}
decay: 1.0
weights: 0.0
centre: 0.0
scale: 1.0

# f̂ = −decay · x + Ŵ₀ tanh(x) + Ŵ₁ tanh(x(t − τ))
_target_: rnn_track.networks.Model
features:
  instant: {_target_: rnn_track.networks.Activations, activation: tanh}
  delayed:
    _target_: rnn_track.networks.Activations
    activation: tanh
    delay: ${delay}
decay: 1.0
weights: 0.0
centre: 0.0
scale: 1.0

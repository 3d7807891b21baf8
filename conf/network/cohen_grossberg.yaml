# f̂ = d(x) ⊙ [−decay · x + Ŵ₀ tanh(x) + Ŵ₁ tanh(x(t − τ))], with d known.
_target_: rnn_track.networks.CohenGrossbergModel
features:
  instant: {_target_: rnn_track.networks.Activations, activation: tanh}
  delayed:
    _target_: rnn_track.networks.Activations
    activation: tanh
    delay: ${delay}
amplification: [1.0, 2.0]
decay: 1.0
weights: 0.0
centre: 0.0
scale: 1.0

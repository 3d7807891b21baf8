# f̂ = −decay · x + Ŵ tanh(V̂ x(t − τ) + b̂), with Ŵ = I initially. V̂ and b̂ adapt at `gain`.
_target_: rnn_track.networks.Model
features:
  static:
    _target_: rnn_track.networks.Hidden
    units: null # one for each state
    delay: ${delay}
    spread: 0.1
    activation: tanh
    gain: 100.0
    radius: 10.0
decay: 1.0
weights: identity
centre: 0.0
scale: 1.0

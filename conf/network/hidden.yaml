# A random hidden layer. With a gain above 0 its inner weights adapt too.
_target_: rnn_track.networks.Model
features:
  bias: {_target_: rnn_track.networks.Bias}
  linear: {_target_: rnn_track.networks.Linear, delay: 0.0}
  hidden:
    _target_: rnn_track.networks.Hidden
    units: 48
    delay: 0.0
    spread: 1.0
    activation: tanh
    gain: 0.0
    radius: 10.0
decay: 0.0
weights: 0.0
centre: 0.0
scale: auto

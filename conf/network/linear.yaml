# ADALINE.
_target_: rnn_track.networks.Model
features:
  bias: {_target_: rnn_track.networks.Bias}
  linear: {_target_: rnn_track.networks.Linear, delay: 0.0}
decay: 0.0
weights: 0.0
centre: 0.0
scale: auto

# Radial basis functions.
_target_: rnn_track.networks.Model
features:
  bias: {_target_: rnn_track.networks.Bias}
  linear: {_target_: rnn_track.networks.Linear, delay: 0.0}
  radial: {_target_: rnn_track.networks.Radial, units: 48, delay: 0.0, reach: 2.0, overlap: 1.0}
decay: 0.0
weights: 0.0
centre: 0.0
scale: auto

# A high-order network: all products of the states up to a degree.
_target_: rnn_track.networks.Model
features:
  bias: {_target_: rnn_track.networks.Bias}
  polynomial: {_target_: rnn_track.networks.Polynomial, degree: 2, lowest: 1, delay: 0.0}
decay: 0.0
weights: 0.0
centre: 0.0
scale: auto

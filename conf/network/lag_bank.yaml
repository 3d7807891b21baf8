# Activations at a bank of delays, for a plant whose delay is unknown.
_target_: rnn_track.networks.Model
features:
  bias: {_target_: rnn_track.networks.Bias}
  linear: {_target_: rnn_track.networks.Linear, delay: 0.0}
  bank:
    _target_: rnn_track.networks.Activations
    activation: tanh
    delay: [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0]
decay: 0.0
weights: 0.0
centre: 0.0
scale: 1.0 # auto would rescale the activations, which then differ from the plant's

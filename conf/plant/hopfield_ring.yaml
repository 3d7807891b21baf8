# Six delayed neurons in a ring, each inhibiting the next.
_target_: rnn_track.networks.Hopfield
decay: 1.0
weight: null
delayed_weight:
  - [0.5, 0.0, 0.0, 0.0, 0.0, -2.0]
  - [-2.0, 0.5, 0.0, 0.0, 0.0, 0.0]
  - [0.0, -2.0, 0.5, 0.0, 0.0, 0.0]
  - [0.0, 0.0, -2.0, 0.5, 0.0, 0.0]
  - [0.0, 0.0, 0.0, -2.0, 0.5, 0.0]
  - [0.0, 0.0, 0.0, 0.0, -2.0, 0.5]
delay: ${delay}
bias: null
activation: tanh
slope: 1.0
history: [0.5, 0.0, 0.0, 0.0, 0.0, 0.0]

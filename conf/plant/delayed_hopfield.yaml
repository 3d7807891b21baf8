# ẋ = −decay · x + delayed_weight σ(x(t − τ)) + u, with three neurons.
_target_: rnn_track.networks.Hopfield
decay: 1.0
weight: null
delayed_weight: [[1.0, 2.0, 0.0], [-3.0, 4.0, 0.0], [0.0, 2.0, 3.0]]
delay: ${delay}
bias: null
activation: tanh
slope: 1.0
history: 0.5

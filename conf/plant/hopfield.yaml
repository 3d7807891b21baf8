# ẋ = −decay · x + weight σ(x) + delayed_weight σ(x(t − τ)) + bias + u. Chaotic at lag=1.
_target_: rnn_track.networks.Hopfield
decay: 1.0
weight: [[2.0, -0.1], [-5.0, 3.0]]
delayed_weight: [[-1.5, -0.1], [-0.2, -2.5]]
delay: ${delay}
bias: null
activation: tanh
slope: 1.0
history: 0.5

# ẋ = −decay · x + σ(weight x(t − τ) + bias) + u
_target_: rnn_track.networks.Static
decay: 1.0
weight: [[1.0, -2.0], [2.29, 0.5]]
delay: ${delay}
bias: null
activation: tanh
slope: 1.0
history: 0.5

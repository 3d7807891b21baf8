# ẋ = gain · y/(1 + |y|^power) − decay · x, with y = x(t − τ). Chaotic at lag=2.
_target_: rnn_track.systems.MackeyGlass
gain: 2.0
power: 9.65
decay: 1.0
delay: ${delay}
history: [0.5]

# q̈ = damping · (1 − q²) q̇ − q + amplitude · cos(frequency · t) + u
_target_: rnn_track.systems.VanDerPol
damping: 1.0
amplitude: 0.0
frequency: 1.0
history: [1.0, 0.0]

# q̈ = q − q³ − damping · q̇ + amplitude · cos(frequency · t) + u
_target_: rnn_track.systems.Duffing
damping: 0.3
amplitude: 0.5
frequency: 1.2
history: [1.0, 0.0]

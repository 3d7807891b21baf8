# q̈ = −sin q − damping · q̇ + amplitude · cos(frequency · t) + u
_target_: rnn_track.systems.Pendulum
damping: 0.5
amplitude: 1.2
frequency: 0.6666666666666666
history: [1.0, 0.0]

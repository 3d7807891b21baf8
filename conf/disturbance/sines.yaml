# Added to ẋ, or to q̈.
_target_: rnn_track.systems.Sines
amplitude: ${amplitude}
frequency: [3.1, 4.3, 5.9]
offset: 0.0

# τ = mean + amplitude · sin(frequency · t)
_target_: rnn_track.systems.delays.Varying
mean: ${lag}
amplitude: 0.5
frequency: 1.0

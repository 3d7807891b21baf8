# τ = shortest + (longest − shortest) |x|²/(scale² + |x|²)
_target_: rnn_track.systems.delays.StateDependent
shortest: 0.5
longest: ${lag}
scale: 1.0

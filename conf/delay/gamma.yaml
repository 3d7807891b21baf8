# A gamma kernel over the entire history. A higher order is narrower.
_target_: rnn_track.systems.delays.Gamma
mean: ${lag}
order: 2

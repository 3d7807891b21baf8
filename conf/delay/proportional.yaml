# x(ratio · t)
_target_: rnn_track.systems.delays.Proportional
ratio: 0.5

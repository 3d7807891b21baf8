_target_: rnn_track.systems.delays.Constant
lag: ${lag}

# A uniformly distributed delay: the mean over a window.
_target_: rnn_track.systems.delays.Window
shortest: 0.0
longest: ${lag}
points: 8

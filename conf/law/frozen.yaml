# Ŵ stays at network.weights.
_target_: rnn_track.control.Frozen

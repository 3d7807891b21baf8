# Neuron i receives xⱼ(t − lags[i][j]). The matrix must have the plant's size.
_target_: rnn_track.systems.delays.PerConnection
lags: [[1.0, 0.6, 0.8], [0.7, 1.2, 0.5], [0.9, 0.4, 1.1]]

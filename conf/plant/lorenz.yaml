# The Lorenz attractor.
_target_: rnn_track.systems.Lorenz
sigma: 10.0
rho: 28.0
beta: 2.6666666666666665
history: [10.0, 0.0, 10.0]

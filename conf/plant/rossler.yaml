# The Rössler attractor.
_target_: rnn_track.systems.Rossler
a: 0.2
b: 0.2
c: 5.7
history: [1.0, -6.0, 0.0]

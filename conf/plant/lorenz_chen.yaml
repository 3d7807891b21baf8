# Heterogeneous nodes on the graph of `coupling`. The layout repeats to fill it.
_target_: rnn_track.systems.Graph
nodes:
  lorenz: {_target_: rnn_track.systems.Lorenz, sigma: 10.0, rho: 28.0, beta: 2.6666666666666665}
  chen: {_target_: rnn_track.systems.Chen, a: 35.0, b: 3.0, c: 28.0}
layout: [lorenz, chen, chen, chen]
history: null # null uses each node's history

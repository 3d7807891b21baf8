# One Lorenz and three Chen nodes, to be pinned to the origin.
_target_: rnn_track.systems.Graph
nodes:
  lorenz: {_target_: rnn_track.systems.Lorenz}
  chen: {_target_: rnn_track.systems.Chen}
layout: [lorenz, chen, chen, chen]
coupling:
  _target_: rnn_track.systems.Coupling
  edges: [[0, 1, 1.3], [0, 2, 2.7], [0, 3, 1.0], [1, 3, 2.1], [2, 3, 1.5]]
  strength: 1.0

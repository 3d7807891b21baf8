# A weighted mean of point and distributed delays.
_target_: rnn_track.systems.delays.Mixture
parts:
  - ${lag}
  - {_target_: rnn_track.systems.delays.Window, shortest: 0.0, longest: 2.0, points: 8}
shares: [0.5, 0.5]

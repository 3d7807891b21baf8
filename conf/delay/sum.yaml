# Delays in series.
_target_: rnn_track.systems.delays.Sum
parts:
  - {_target_: rnn_track.systems.delays.Varying, mean: 0.6, amplitude: 0.3, frequency: 1.0}
  - {_target_: rnn_track.systems.delays.Varying, mean: 0.4, amplitude: 0.1, frequency: 2.7}

# Chen's attractor.
_target_: rnn_track.systems.Chen
a: 35.0
b: 3.0
c: 28.0
history: [-10.0, 0.0, 37.0]

# The cubic spline through these points. A value is one number, or one for each component.
_target_: rnn_track.systems.Spline
times: [0.0, 5.0, 10.0, 20.0, 30.0, 40.0]
values: [0.0, 0.5, 0.2, -0.5, 0.4, 0.0]

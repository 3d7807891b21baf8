# A transition to values[i] starts at times[i]. A value is one number, or one for each component.
_target_: rnn_track.systems.Steps
times: [0.0, 5.0, 15.0, 25.0, 35.0]
values: [0.0, 0.5, -0.3, 0.3, 0.0]
rise: 2.0 # seconds for each transition; 0 is a discontinuity

# A step load disturbance, added to ẋ, or to q̈.
_target_: rnn_track.systems.Steps
times: [0.0, 20.0, 30.0]
values: [0.0, 1.0, 0.0]
rise: 0.0

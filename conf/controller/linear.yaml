# u = G⁺[ṙ − PID terms]: the baseline with no network. It ignores `law`.
_target_: rnn_track.control.Linear
kp: 20.0
ki: 100.0
kd: 0.0
filter_time: 0.01

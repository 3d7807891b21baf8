# u = G⁺[ṙ − f̂(r) − PID terms]: the network is evaluated along the reference, and adds no feedback.
_target_: rnn_track.control.Feedforward
kp: 20.0
ki: 100.0
kd: 0.0
filter_time: 0.01

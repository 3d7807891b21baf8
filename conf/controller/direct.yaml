# u = G⁺[ṙ − f̂(x) − kp · e]
_target_: rnn_track.control.Direct
kp: 20.0
ki: 0.0
kd: 0.0
filter_time: 0.01

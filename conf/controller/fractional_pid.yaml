# `direct` with the feedback kp + ki/s^λ + kd s^μ/(filter_time s^μ + 1). See docs/fractional-control.md.
_target_: rnn_track.control.FractionalPID
kp: 10.0
ki: 10.0
kd: 0.5
filter_time: 0.1
integral_order: 0.9 # λ
derivative_order: 0.9 # μ

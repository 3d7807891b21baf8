# `lyapunov` with PID terms. A second-order plant gets `direct` with the same terms.
_target_: rnn_track.control.pid
beta: 2.0
kp: 10.0
ki: 25.0
kd: 0.5
filter_time: 0.01

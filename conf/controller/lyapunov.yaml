# u = G⁺[ṙ − f̂(r) − κe], κ = (β/2)(Σ 1/(1 − μ) + L²‖Ŵ‖²)
_target_: rnn_track.control.Lyapunov
beta: 2.0
kp: 0.0
ki: 0.0
kd: 0.0
filter_time: 0.01

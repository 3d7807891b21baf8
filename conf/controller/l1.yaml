# u = G⁺[ṙ − kp · e − C(s) σ̂]/b₀: L1 adaptive control. See docs/baselines.md.
_target_: rnn_track.control.L1
kp: 10.0 # the bandwidth of the reference model, in rad/s
bandwidth: 10.0 # ω, of the low-pass filter C(s) = 1 − (s/(s + ω))ᵐ
input_gain: 1.0 # b₀
filter_order: 1 # m, 1 to 3
predictor_gain: 0.1 # a, the pole of the prediction error
adaptation_time: 0.005 # T of a continuous loop; a sampled loop uses its sample interval

# u = G⁺[ṙ − kp · e − f̂]/b₀, with f̂ from an extended state observer. See docs/baselines.md.
_target_: rnn_track.control.ADRC
kp: 10.0 # the controller bandwidth, in rad/s
bandwidth: 5.0 # ω, of the observer
input_gain: 1.0 # b₀
extended_states: 2 # 1 to 3: f and its derivatives
reduced_order: true # false also estimates the output, and feeds that estimate back

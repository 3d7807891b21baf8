# Ŵ˙ = gain · e φᵀ. The four modifications can be combined.
_target_: rnn_track.control.Gradient
gain: 100.0
leakage: 0.0
e_modification: 0.0
radius: null
dead_zone: 0.0

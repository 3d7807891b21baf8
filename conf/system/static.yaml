# ẋ = −decay·x + σ(gain · weight x(t − τ))
_target_: rnn_track.stability.static
decay: 1.0
weight: ???
slope: 1.0
least_slope: 0.0
delay: null # 0 if there is none
gain: 1.0

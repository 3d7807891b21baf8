# ẋ = −decay·x + weight σ(x) + delayed_weight σ(x(t − τ)) + distributed_weight · mean of σ(x)
_target_: rnn_track.stability.hopfield
decay: 1.0
weight: null
delayed_weight: null # one matrix, or a list of them with a list of delays
slope: 1.0 # the slopes of σ lie in [least_slope, slope]
least_slope: 0.0
delay: null # the network's own delays; a search keeps their proportions
distributed_weight: null
window: null

# D^β Ŵ = gain · e φᵀ, with Caputo's derivative. See docs/fractional-control.md.
_target_: rnn_track.control.FractionalGradient
gain: 20.0
fractional_order: 0.9 # β

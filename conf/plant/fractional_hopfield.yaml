# `hopfield` with the Caputo derivative Dᵅx in place of ẋ.
defaults:
  - hopfield
  - _self_

_target_: rnn_track.networks.FractionalHopfield
fractional_order: 0.9 # α, a number or one for each neuron

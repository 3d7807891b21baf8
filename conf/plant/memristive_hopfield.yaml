# `hopfield` whose row i has the outer weights where |xᵢ| > threshold. See docs/switched.md.
defaults:
  - hopfield
  - _self_

_target_: rnn_track.networks.MemristiveHopfield
outer_weight: [[1.6, -0.2], [-4.5, 2.0]]
outer_delayed_weight: [[-1.6, -0.1], [-0.3, -2.0]]
threshold: [0.5, 1.0]
width: 1.0e-3 # of the transition layer, relative to the threshold

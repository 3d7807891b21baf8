# @package _global_
# chaotic_network with the ideal weights, frozen.
defaults:
  - chaotic_network
  - _self_
  - override /law: frozen

network:
  weights: ${plant.delayed_weight}

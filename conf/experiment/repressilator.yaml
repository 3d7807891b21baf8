# @package _global_
# A Hopfield network of six neurons with unknown weights tracks the repressilator.
defaults:
  - override /plant: hopfield_ring
  - override /reference: repressilator
  - override /network: hopfield
  - override /controller: lyapunov
  - override /law: gradient

duration: 100.0
change:
  plant: {decay: 2.0}

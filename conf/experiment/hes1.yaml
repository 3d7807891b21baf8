# @package _global_
# A Hopfield network with unknown weights tracks the Hes1 gene. Time is in minutes.
defaults:
  - override /plant: hopfield
  - override /reference: hes1
  - override /network: hopfield
  - override /controller: lyapunov
  - override /law: gradient

duration: 500.0
sample_time: 0.1
change:
  plant: {weight: [[1.0, 0.5], [-3.0, 4.0]]}

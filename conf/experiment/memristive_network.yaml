# @package _global_
# A memristive Hopfield network with unknown weights synchronizes with another one.
defaults:
  - override /plant: memristive_hopfield
  - override /reference: memristive_hopfield
  - override /network: hopfield
  - override /controller: direct
  - override /law: gradient

duration: 40.0
start: 2.0
plant:
  history: [-1.0, 2.0]
